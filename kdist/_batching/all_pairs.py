"""The matrix of distances between two batches: whole on a device, or tile by tile on the host."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import product
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import ArrayLike, Float

from kdist._batching import precision
from kdist._batching.angles import has_offset
from kdist._batching.call import Batch, Call, count_items, get_points, with_points
from kdist._batching.host_sorting import should_sort_on_host, sum_signed_distances
from kdist._batching.items import map_items
from kdist._batching.operands import build_segments
from kdist._batching.packing import find_used_rows
from kdist._batching.pair_distances import CROSS_MEAN, combine_means, compute_within_means
from kdist._batching.program import check_sign
from kdist._batching.rounding import round_batches
from kdist._batching.sparse_means import Emit, emit_cross_means
from kdist._core.devices import call_on_mesh
from kdist._core.kernel_forms import as_kernel
from kdist._core.numerics import take_root
from kdist._ops.all_pairs import compute_all_means
from kdist.batches import Ragged
from kdist.kernels import BaseKernel
from kdist.progress import track

Offset = Float[ArrayLike, ""] | None
"""A kernel's `offset` if the distances are normalized."""

LENGTH_CLASSES = (256, 2**16)
"""The host treats sets in classes between these lengths, as long ones may share no rows."""

PAIR_BLOCK_SIZE = 512
"""The side of a block of long sets whose pairs make one call."""


def uses_device(call: Call) -> bool:
    """Tell whether to use `compute_distance_matrix`, and not `emit_tiles`."""
    if call.is_on_device:
        return True
    placement = call.get_placement()
    is_rounded = call.is_wide and not call.requires_float64
    return not is_rounded and (placement.mesh is not None or not placement.is_cpu)


def compute_distance_matrix(call: Call, offset: Offset) -> Float[Array, "p q"]:
    """Return the distances between a call's two batches, or within its only one, in JAX."""
    counts = list(map(count_items, call.measures.values()))
    if not all(counts):
        return jnp.zeros((counts[0], counts[-1]))
    kernel = as_kernel(call.kernel, call.dim, np.float64 if call.requires_float64 else np.float32)
    arguments = kernel, *round_batches(call)[0]
    cross = call_on_mesh(lambda arguments: _compute_cross_means(*arguments), arguments, call.mesh)
    within = [compute_within_means(call, name).ravel() for name in call.measures if len(counts) > 1]
    distances = _convert_to_distances(cross, within, offset)
    if offset is not None and call.is_traced:
        is_valid = has_offset(call)
        is_valid = is_valid[0].reshape(-1, 1) & is_valid[-1].reshape(1, -1)
        distances = jnp.where(is_valid, distances, jnp.nan)
    if not call.is_traced and jnp.isnan(distances).any():
        raise call.create_error()
    return distances


@jax.jit
def _compute_cross_means(kernel: BaseKernel, *batches: Batch) -> Float[Array, "p q"]:
    operands = [build_segments(kernel, batch) for batch in batches]
    (x, is_x_valid), (y, is_y_valid) = operands[0], operands[-1]
    is_valid = is_x_valid[:, None] & is_y_valid[None] & check_sign(kernel, x, y)
    return jnp.where(is_valid, compute_all_means(kernel, *(sets for sets, _ in operands)), jnp.nan)


@jax.jit
def _convert_to_distances(cross: Float[Array, "p q"], within: list[Array], offset: Offset) -> Array:
    if not within:  # one batch, whose matrix must be symmetric
        cross, within = (cross + cross.T) / 2, [jnp.diagonal(cross)]
    first, last = (means.astype(cross.dtype) for means in (within[0], within[-1]))
    return take_root(combine_means(jnp, cross, first[:, None], last[None], offset=offset))


def compute_bands(call: Call, offset: Offset) -> Iterator[tuple[int, Float[Array, "rows q"]]]:
    """Yield the first row and the values of each band of the matrix; one if it is traced."""
    first_name, *_, last_name = [*call.measures] * 2
    rows, columns = call.flatten(first_name), call.flatten(last_name)
    step_size = 4 * call.get_placement().tile_size ** 2
    band_size = max(step_size // max(len(columns), 1), 1)
    if call.is_traced or band_size >= len(rows):
        yield 0, compute_distance_matrix(call, offset)
        return
    starts = range(0, len(rows), band_size)
    for start in track(starts, len(starts)):
        band = {first_name: rows[start : start + band_size], f"{last_name} ": columns}
        try:
            yield start, compute_distance_matrix(replace(call, measures=band), offset)
        except ValueError:
            raise call.create_error() from None  # which names the caller's item


class _Sets(NamedTuple):
    """Some sets of a batch, with their indices in it and their own means of h."""

    batch: Ragged
    indices: np.ndarray
    within: np.ndarray

    def select(self, positions: np.ndarray) -> _Sets:
        return _Sets(self.batch.view(positions), self.indices[positions], self.within[positions])


def emit_tiles(call: Call, offset: Offset, emit: Emit) -> None:
    """Emit each distance between the batches of a call on the host, or within its one, once."""
    if not all(map(count_items, call.measures.values())):
        return
    call = call.move_to_host()
    is_symmetric = len(call.measures) == 1
    classes = []
    for name in call.measures:
        batch = call.flatten(name)
        within = compute_within_means(call, name).ravel()
        class_ids = np.searchsorted(LENGTH_CLASSES, batch.lengths)
        members = [np.flatnonzero(class_ids == class_id) for class_id in np.unique(class_ids)]
        classes.append(
            [_Sets(batch.view(indices), indices, within[indices]) for indices in members]
        )
    for first, second in product(classes[0], classes[-1]):
        if not is_symmetric or first.indices[0] >= second.indices[0]:
            _emit_classes(call, first, second, offset, emit)


def _emit_classes(call: Call, first: _Sets, second: _Sets, offset: Offset, emit: Emit) -> None:
    is_symmetric = len(call.measures) == 1
    # The smaller class makes the columns, whose potentials are tabulated.
    is_transposed = len(second.indices) > len(first.indices)
    rows, columns = (second, first) if is_transposed else (first, second)

    def emit_means(i: np.ndarray, j: np.ndarray, cross: np.ndarray) -> None:
        within = rows.within[i, None], columns.within[None, j]
        tile = np.sqrt(combine_means(np, cross, *within, offset=offset))
        if np.isnan(tile.max()):
            raise call.create_error()
        i = rows.indices[i]
        j = columns.indices[j]
        if rows is columns and i[0] == j[0]:
            emit(i, j, np.tril(tile, -1) + np.tril(tile, -1).T)
            return
        if is_symmetric or not is_transposed:
            emit(i, j, tile)
        if is_symmetric or is_transposed:
            emit(j, i, tile.T)

    mus, nus = rows.batch, columns.batch
    if _gains_from_shared_rows(mus, nus):
        placement = call.get_placement()
        emit_cross_means(call.kernel, mus, nus, replace(placement, mesh=None), emit_means)
        return
    for top, left in product(*(range(0, len(batch), PAIR_BLOCK_SIZE) for batch in (mus, nus))):
        if rows is not columns or left <= top:
            i = np.arange(len(mus))[top : top + PAIR_BLOCK_SIZE]
            j = np.arange(len(nus))[left : left + PAIR_BLOCK_SIZE]
            is_diagonal = rows is columns and left == top
            emit_means(
                i, j, _compute_each_pair(call, rows.select(i), columns.select(j), is_diagonal)
            )


def _gains_from_shared_rows(mus: Ragged, nus: Ragged) -> bool:
    """Tell whether to evaluate h on distinct rows. Two long sets fill tiles by themselves."""
    shortest, longest = sorted((mus.lengths[0], nus.lengths[0]))
    if longest > LENGTH_CLASSES[-1]:
        return False
    pair_count = int(mus.lengths.sum()) * int(nus.lengths.sum())
    is_short = shortest <= LENGTH_CLASSES[0]
    return bool(is_short or 4 * len(find_used_rows(mus)) * len(find_used_rows(nus)) <= pair_count)


def _compute_each_pair(call: Call, rows: _Sets, columns: _Sets, is_diagonal: bool) -> np.ndarray:
    """Return the means between the sets; if `is_diagonal`, only those below the diagonal."""
    mus, nus = rows.batch, columns.batch
    shape = len(mus), len(nus)
    i, j = np.tril_indices(len(mus), -1) if is_diagonal else np.indices(shape).reshape(2, -1)
    pairs = Call.create(call.kernel, call.mesh, {"mus": mus.view(i), "nus": nus.view(j)})
    cross = np.zeros(shape, call.result_dtype)
    try:
        if should_sort_on_host(pairs):
            cross[i, j] = (rows.within[i] + columns.within[j] - sum_signed_distances(pairs)) / 2
        else:
            cross[i, j] = map_items(CROSS_MEAN, pairs)[:, 0]
    except ValueError:
        raise call.create_error() from None  # which names the caller's item, not the pair
    return cross


def widen_for_outliers(call: Call) -> Call:
    """Widen float32 tables on the host that hold outliers, whose sets' distances would cancel."""
    if call.is_wide or call.is_on_device:
        return call
    host_call = call.move_to_host()
    batches = [batch for batch in map(host_call.flatten, call.measures) if len(batch)]
    with np.errstate(all="ignore"):
        has_outliers = any(
            precision.has_outliers(batch.table[find_used_rows(batch)]) for batch in batches
        )
    if not has_outliers:
        return call
    items = host_call.measures.items()
    return replace(
        call, measures={k: with_points(v, get_points(v).astype(float)) for k, v in items}
    )
