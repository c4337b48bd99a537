"""A measure's potential, and the witness between two."""

from dataclasses import replace
from operator import mul, sub
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh

from kdist._batching.call import Call
from kdist._batching.host import Part, map_slices
from kdist._batching.items import map_items
from kdist._batching.means import compute_potential, compute_self_potential
from kdist._batching.program import Program
from kdist._core.indexing import expand_ranges, get_starts, mask_prefixes
from kdist._core.numerics import is_traced
from kdist.batches import Ragged
from kdist.kernels import Energy, Kernel
from kdist.measures import Measure, MeasureLike

_POTENTIAL = Program(compute_potential, mul)
_SELF_POTENTIAL = Program(compute_self_potential, lambda length: length**2)


def potential(
    mu: MeasureLike, points: MeasureLike, *, kernel: Kernel = Energy(), mesh: Mesh | None = None
) -> Any:
    """Return φ(y) = Σ a_i h(x_i, y), the mean of h from the measure, at each of the points.

    Args:
        mu: A measure, or a batch of them.
        points: `[..., m, d]`, or a ragged batch.
        kernel: As in `squared_distance`.
        mesh: As in `squared_distance`.

    Returns:
        `[..., m]`. For ragged `points`, a list of arrays; if their sizes are traced, one array
        that is filled with 0.

    Example:
        >>> potential([-1, 1], [0, 3]).tolist()
        [1.0, 3.0]
    """
    if isinstance(points, Measure | Ragged):
        points = points.points if isinstance(points, Measure) else replace(points, weights=None)
    call = Call.create(kernel, mesh, {"mu": mu, "points": points})
    if not isinstance(points, Ragged):
        count = call.measures["points"].points.shape[-2]
        return call.transfer_results(map_items(_POTENTIAL, call)[..., :count])
    if is_traced(points.lengths):
        return map_items(_POTENTIAL, call)
    lengths = np.broadcast_to(points.lengths, call.shape).ravel()
    if call.is_on_device:
        rows = map_items(_POTENTIAL, call)
        rows = rows.reshape(len(lengths), rows.shape[-1])
        return [row[:length] for row, length in zip(rows, lengths, strict=True)]
    values = _concatenate_parts(map_slices(_POTENTIAL, call), lengths)
    values = values.astype(call.result_dtype, copy=False)
    return call.transfer_results(np.split(values, np.cumsum(lengths))[:-1])


def witness(
    mu: MeasureLike,
    nu: MeasureLike,
    points: MeasureLike,
    *,
    kernel: Kernel = Energy(),
    mesh: Mesh | None = None,
) -> Any:
    """Return φ_ν − φ_μ at each of the points: positive where `mu` has more mass than `nu`.

    Its mean under μ, less its mean under ν, is 2d². The arguments and shapes are as in `potential`.

    Example:
        >>> witness([0], [4], [0, 2, 4]).tolist()
        [4.0, 0.0, -4.0]
    """
    first, second = (potential(argument, points, kernel=kernel, mesh=mesh) for argument in (nu, mu))
    if isinstance(first, list):  # which broadcast, as batches do
        count = max(len(first), len(second))
        first, second = (
            argument * (count // max(len(argument), 1)) for argument in (first, second)
        )
    return jax.tree.map(sub, first, second)


def compute_self_potentials(batch: Ragged, kernel: Kernel) -> np.ndarray:
    """Return each set's potential at its own points, end to end. The weights must be positive."""
    call = Call.create(kernel, None, {"mu": batch})
    return _concatenate_parts(map_slices(_SELF_POTENTIAL, call), batch.lengths)


def _concatenate_parts(parts: list[Part], lengths: np.ndarray) -> np.ndarray:
    """Return the values of all items end to end."""
    result = np.empty(lengths.sum())
    starts = get_starts(lengths)
    for items, values in parts:
        mask = mask_prefixes(np, lengths[items], values.shape[1])
        result[expand_ranges(starts[items], lengths[items])] = values[mask]
    return result
