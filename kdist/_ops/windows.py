"""Products of a sparse matrix with dense ones, as weighted sums over windows of a few entries."""

from collections.abc import Sequence
from functools import reduce
from operator import add
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import DTypeLike
from jaxtyping import Float, Int

from kdist._core.indexing import expand_ids, expand_ranges, get_starts, round_to_power_of_2
from kdist._core.types import AnyArray
from kdist._ops.segments import Segments, gather

WINDOW_SIZE = 8


class Windows(NamedTuple):
    """The entries of some sets, in windows that each belong to one set. Padding has weight 0."""

    rows: Int[AnyArray, "8 w"]
    weights: Float[AnyArray, "8 w"]
    set_indices: Int[AnyArray, " w"]


def count_windows(lengths: Int[np.ndarray, " s"]) -> np.ndarray:
    """Return the number of windows of each set. An empty set has one."""
    return np.maximum(-(-lengths // WINDOW_SIZE), 1)


def build_windows(
    rows: Int[np.ndarray, " n"],
    weights: Float[np.ndarray, " n"],
    lengths: Int[np.ndarray, " s"],
    dtype: DTypeLike,
    min_count: int,
) -> Windows:
    """Lay sets out on the host, in at least `min_count` windows. Their number is a power of 2."""
    counts = count_windows(lengths)
    count = round_to_power_of_2(int(max(counts.sum(), min_count)))
    entries = expand_ranges(WINDOW_SIZE * get_starts(counts), lengths)
    padded_rows = np.zeros((count, WINDOW_SIZE), np.int32)
    padded_weights = np.zeros((count, WINDOW_SIZE), dtype)
    padded_rows.ravel()[entries], padded_weights.ravel()[entries] = rows, weights
    set_indices = np.full(count, len(lengths) - 1, np.int32)
    set_indices[: counts.sum()] = expand_ids(counts)
    return Windows(padded_rows.T.copy(), padded_weights.T.copy(), set_indices)


def multiply_windows(
    windows: Windows, matrix: Float[Array, "v m"], set_count: int
) -> Float[Array, "set_count m"]:
    """Return each set's weighted sum of the rows of `matrix`."""
    sums = _sum_windows(windows, matrix)
    return jax.ops.segment_sum(sums, windows.set_indices, set_count, indices_are_sorted=True)


def plan_levels(segments: Segments) -> list[Windows]:
    """Lay segments out under a trace, as a tree. Each level sums the windows of the one before."""
    layout = segments.layout
    levels = list[Windows]()
    while not levels or layout.max_length > 1:
        starts, lengths, segment_ids, next_layout = layout.split(WINDOW_SIZE)
        offsets = jnp.arange(min(WINDOW_SIZE, layout.max_length), dtype=jnp.int32)[:, None]
        rows = starts[None] + jnp.minimum(offsets, lengths[None] - 1)
        weights = (offsets < lengths[None]).astype(segments.weights.dtype)
        if not levels:
            weights *= gather(segments.weights[:, 0], rows)
            rows = gather(segments.rows, rows)
        levels.append(Windows(rows, weights, segment_ids))
        layout = next_layout
    return levels


def multiply_levels(levels: Sequence[Windows], matrix: Float[Array, "v m"]) -> Float[Array, "s m"]:
    """Do `multiply_windows` for the result of `plan_levels`, in a fixed order on every device."""
    for windows in levels:
        # Without a barrier, XLA computes each index again for every column.
        matrix = _sum_windows(*lax.optimization_barrier((windows, matrix)))
    return matrix


def _sum_windows(windows: Windows, matrix: Float[Array, "v m"]) -> Float[Array, "w m"]:
    pairs = zip(windows.rows, windows.weights, strict=True)
    return reduce(add, (gather(matrix, rows) * weights[:, None] for rows, weights in pairs))
