"""Distances between all pairs of sets, and each set's nearest."""

from math import prod
from threading import Lock
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh

from kdist._batching.all_pairs import (
    Offset,
    compute_bands,
    compute_distance_matrix,
    emit_tiles,
    uses_device,
    widen_for_outliers,
)
from kdist._batching.angles import get_offset
from kdist._batching.call import Call, get_batch_shape
from kdist._batching.conversion import as_batch
from kdist._core.numerics import take_largest
from kdist._core.options import check_count
from kdist.kernels import Energy, Kernel
from kdist.measures import MeasureLike


class Matches(NamedTuple):
    """The result of `kdist.search`.

    Attributes:
        indices: `[p, k]`, positions in the corpus from nearest to farthest; −1 marks a shortfall.
        distances: `[p, k]`; NaN where the index is −1.
    """

    indices: Any
    distances: Any


def pairwise(
    mus: MeasureLike,
    nus: MeasureLike = None,
    *,
    kernel: Kernel = Energy(),
    normalize: bool = False,
    mesh: Mesh | None = None,
) -> Any:
    """Return the `[p, q]` matrix of `distance` between two batches, or within one.

    Each set's own term is computed once. Sets that share a table share their kernel values.

    Args:
        mus: A batch of p measures, ragged or not, or a list of arrays `[n_i, d]` or of `Measure`s.
        nus: A batch of q measures; by default `mus` again, which halves the work.
        kernel: As in `squared_distance`.
        normalize: As in `distance`.
        mesh: As in `squared_distance`.

    Example:
        >>> from kdist import ragged
        >>> pairwise(ragged([[0], [4], [0, 4]])).tolist()
        [[0.0, 2.0, 1.0], [2.0, 0.0, 1.0], [1.0, 1.0, 0.0]]
    """
    call = _create_call(kernel, mesh, {"mus": mus, "nus": nus})
    shapes = [get_batch_shape(value) for value in call.measures.values()]
    offset = get_offset(call) if normalize else None
    if call.is_on_device:
        return compute_distance_matrix(call, offset).reshape(shapes[0] + shapes[-1])
    matrix = np.empty((prod(shapes[0]), prod(shapes[-1])), call.result_dtype)

    def write_tile(rows: np.ndarray, columns: np.ndarray, tile: np.ndarray) -> None:
        i, j = (slice(n[0], n[-1] + 1) if n[-1] - n[0] < len(n) else n for n in (rows, columns))
        matrix[(i, j) if isinstance(i, slice) or isinstance(j, slice) else np.ix_(i, j)] = tile

    if uses_device(call := widen_for_outliers(call)):
        for start, band in compute_bands(call, offset):
            matrix[start : start + len(band)] = band
            if nus is None:  # bands round differently
                rows = slice(start, start + len(band))
                matrix[rows, rows] = (
                    np.tril(matrix[rows, rows], -1) + np.tril(matrix[rows, rows], -1).T
                )
                matrix[:start, rows] = matrix[rows, :start].T
    else:
        emit_tiles(call, offset, write_tile)
    return call.transfer_results(matrix.reshape(shapes[0] + shapes[-1]))


def search(
    queries: MeasureLike,
    corpus: MeasureLike = None,
    k: int = 5,
    *,
    kernel: Kernel = Energy(),
    normalize: bool = False,
    mesh: Mesh | None = None,
) -> Matches:
    """Find each query's k nearest sets, without ever holding the whole matrix of distances.

    Args:
        queries: A batch of measures, as in `pairwise`.
        corpus: The batch to search. By default the queries, none of which then matches itself.
        k: How many matches to return. Ties go to the lowest index.
        kernel: As in `squared_distance`.
        normalize: As in `distance`.
        mesh: As in `squared_distance`.

    Example:
        >>> from kdist import ragged
        >>> search(ragged([[0], [9], [1, 2]]), k=1).indices.tolist()
        [[2], [2], [0]]
    """
    k = check_count(k, "k")
    call = _create_call(kernel, mesh, {"queries": queries, "corpus": corpus})
    shape = get_batch_shape(call.measures["queries"])
    offset = get_offset(call) if normalize else None
    dtype = call.result_dtype
    if uses_device(call := widen_for_outliers(call)):
        best = jax.tree.map(lambda a: a.reshape(*shape, k), _search_on_device(call, offset, k))
        return best if call.is_traced or call.device else jax.tree.map(np.asarray, best)
    best = Matches(np.full((prod(shape), k), -1), np.full((prod(shape), k), np.inf, dtype))
    lock = Lock()

    def keep_best(rows: np.ndarray, columns: np.ndarray, tile: np.ndarray) -> None:
        if corpus is None and rows[0] == columns[0]:
            tile = np.where(rows[:, None] == columns, np.inf, tile)
        limits = best.distances[rows, -1]
        if len(columns) > k and np.isinf(limits).any():
            limits = np.minimum(limits, np.partition(tile, k - 1, axis=1)[:, k - 1])
        i, j = np.divmod(np.flatnonzero(tile <= limits[:, None]), len(columns))
        with lock:
            _merge_matches(best, rows[i], columns[j], tile[i, j])

    emit_tiles(call, offset, keep_best)
    best.distances[best.indices < 0] = np.nan
    return call.transfer_results(jax.tree.map(lambda a: a.reshape(*shape, k), best))


def _create_call(kernel: Kernel, mesh: Mesh | None, named: dict[str, MeasureLike]) -> Call:
    given = {name: as_batch(value) for name, value in named.items() if value is not None}
    call = Call.create(kernel, mesh, given, broadcast=False)
    if not any(map(get_batch_shape, call.measures.values())):
        raise ValueError(
            f"{next(iter(given))} is one measure, not a batch [p, n, d] or a ragged one"
        )
    return call


def _search_on_device(call: Call, offset: Offset, k: int) -> Matches:
    bands = []
    for start, matrix in compute_bands(call, offset):
        if len(call.measures) == 1:
            matrix = jnp.where(jnp.eye(len(matrix), matrix.shape[1], start, bool), jnp.inf, matrix)
        matrix = jnp.where(jnp.isnan(matrix), jnp.inf, matrix)
        bands.append(take_largest(-jnp.pad(matrix, ((0, 0), (0, k)), constant_values=jnp.inf), k))
    scores, indices = map(jnp.concatenate, zip(*bands, strict=True))
    is_valid = jnp.isfinite(scores)
    return Matches(jnp.where(is_valid, indices, -1), jnp.where(is_valid, -scores, jnp.nan))


def _merge_matches(
    best: Matches, rows: np.ndarray, columns: np.ndarray, distances: np.ndarray
) -> None:
    """Let new entries compete for their rows' k results."""
    touched = np.unique(rows)
    k = best.indices.shape[1]
    rows = np.concatenate([touched.repeat(k), rows])
    columns = np.concatenate([best.indices[touched].ravel(), columns])
    distances = np.concatenate([best.distances[touched].ravel(), distances])
    order = np.lexsort((columns, distances, rows))
    winners = order[np.searchsorted(rows[order], touched)[:, None] + np.arange(k)]
    best.indices[touched], best.distances[touched] = columns[winners], distances[winners]
