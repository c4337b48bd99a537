"""Project points onto the rows of a table, such as word vectors."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike
from jaxtyping import Real

from kdist._batching.buckets import choose_widths, round_coarsely
from kdist._batching.packing import allocate_aligned
from kdist._core.devices import Placement, compile_function, is_remote, is_x64_enabled
from kdist._core.indexing import ceil_div
from kdist._core.inputs import as_array, get_column_names, get_column_order, has_jax_array, require
from kdist._core.numerics import is_traced
from kdist._core.options import check_count
from kdist._core.types import ArrayInput
from kdist._ops.dense import count_flops
from kdist._ops.top_k import find_top_k


class Neighbours(NamedTuple):
    """The result of `kdist.nearest`.

    Attributes:
        indices: `[..., k]`, row indices from nearest to farthest; −1 marks a shortfall.
        cosines: `[..., k]`; NaN where the index is −1.
    """

    indices: Any
    cosines: Any


def nearest(
    points: Real[ArrayInput, "... d"], table: Real[ArrayInput, "v d"], k: int = 1
) -> Neighbours:
    """Project points onto a table: find the k rows of greatest cosine with each.

    Args:
        points: Non-zero vectors `[..., d]`.
        table: `[v, d]`, of any length. Its zero rows and masked rows are never chosen.
        k: How many rows to return for each point. Ties go to the lowest index.

    Example:
        >>> nearest([1, 3], [[5, 0], [0, 5], [1, 1]], k=2).indices.tolist()
        [1, 2]
    """
    k = check_count(k, "k")
    from_jax = has_jax_array((points, table))
    order = get_column_order(get_column_names(points), get_column_names(table), ("points", "table"))
    (points, missing), (table, masked) = as_array(points, "points"), as_array(table, "table")
    if table.ndim != 2 or 0 in table.shape or points.shape[-1:] != table.shape[1:]:
        shapes = f"{list(points.shape)} and {list(table.shape)}"
        raise ValueError(f"points and table must have shapes [..., d] and [v, d]; got {shapes}")
    require(missing is None or ~missing.any(axis=-1), "points", "is masked")
    table = table if masked is None else np.where(masked.any(axis=1, keepdims=True), 0, table)
    flat = points.reshape(-1, table.shape[1])[:, order or slice(None)]
    dtype = np.float64 if is_x64_enabled() and table.dtype == np.float64 else np.float32
    if not is_traced(points):
        with jax.ensure_compile_time_eval():
            xp, known = (jnp, points) if is_remote(points) else (np, np.asarray(points))
            require(
                xp.isfinite(known).all(-1) & known.any(-1), "points", "must be finite and not zero"
            )
    if not len(flat):
        result = Neighbours(np.zeros((0, k), int), np.zeros((0, k), dtype))
    elif is_traced((points, table)) or is_remote(points) or is_remote(table):
        arrays = jnp.asarray(flat, dtype), jnp.asarray(table, dtype)
        result = Neighbours(*compile_function(find_top_k, 2)(*arrays, k))
        if not is_traced(result):
            require(jnp.isfinite(table).all(axis=1), "table", "must be finite")
    else:
        result = _search_from_host(np.asarray(flat), np.asarray(table), k, dtype)
    result = jax.tree.map(lambda a: a.reshape(*points.shape[:-1], k), result)
    return jax.device_put(result) if from_jax and not has_jax_array(result) else result


def _search_from_host(
    points: Real[np.ndarray, "n d"], table: Real[np.ndarray, "v d"], k: int, dtype: DTypeLike
) -> Neighbours:
    """Search a table on the host, with a slice of it and a block of points in each call."""
    placement = Placement.get_current(float64=dtype == np.float64)
    dim = table.shape[1]
    tile_size = placement.tile_size

    def divide_evenly(size: int, max_size: int) -> int:
        return ceil_div(size, ceil_div(size, max_size))

    # The program holds two copies of a slice, which on a CPU must stay under 32 MiB together.
    width = round_coarsely(divide_evenly(len(table), max(tile_size, 3 * tile_size**2 // dim)))
    height = divide_evenly(len(points), 4 * tile_size)
    if height > 1:
        (height,) = choose_widths([height], lambda heights: count_flops(heights[0] * width, dim))
    scaled = points / abs(points.astype(float)).max(axis=1, keepdims=True)
    blocks = np.resize(scaled.astype(dtype), (ceil_div(len(points), height), height, dim))

    def search_slice(job: tuple[np.ndarray, int]) -> tuple[np.ndarray, np.ndarray]:
        block, start = job
        padded = allocate_aligned((width, dim), dtype)
        rows = table[start : start + width]
        padded[: len(rows)] = rows
        padded[len(rows) :] = 0
        return jax.device_get(compile_function(find_top_k, 2)(block, padded, k))

    starts = range(0, len(table), width)
    result = placement.map(search_slice, [(block, start) for start in starts for block in blocks])
    # The matches from all slices then stand side by side.
    indices, cosines = (
        np.reshape(part, (len(starts), -1, k))[:, : len(points)]
        for part in zip(*result, strict=True)
    )
    indices = np.where(indices < 0, -1, indices + np.array(starts)[:, None, None])
    if (indices < 0).any():
        require(np.isfinite(table).all(axis=1), "table", "must be finite")
    indices, cosines = np.concatenate(indices, axis=1), np.concatenate(cosines, axis=1)
    order = np.argsort(-cosines, axis=1, kind="stable")[:, :k]
    return Neighbours(*(np.take_along_axis(a, order, axis=1) for a in (indices, cosines)))
