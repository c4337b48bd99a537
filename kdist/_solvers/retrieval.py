"""Search a corpus: average the queries' potentials at its distinct points over each set."""

from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.tree_util import Partial
from jaxtyping import Float, Int, Shaped, UInt32, UInt64

from kdist._batching.all_pairs import Offset
from kdist._batching.buckets import round_coarsely, round_finely
from kdist._batching.pair_distances import combine_means
from kdist._core.devices import Placement, compile_function, is_top_level
from kdist._core.indexing import ceil_div, compact_indices, round_to_power_of_2
from kdist._core.kernel_forms import as_kernel
from kdist._core.sets import NO_FINGERPRINT, Sets, split_sets
from kdist._ops.dense import Points, choose_centre, compute_tile, embed_points
from kdist._ops.loops import map_rows, split_rows
from kdist._ops.windows import Windows, build_windows, count_windows, multiply_windows
from kdist._solvers.corpus import Corpus, Page, PointTable
from kdist.kernels import BaseKernel, Kernel
from kdist.measures import create_uniform
from kdist.settings import get_tile_size

CHUNK_SIZES = (1, 8, 64, 256, 1024)
"""The numbers of queries that share their kernel values. Each size is compiled once."""

MAX_COLUMN_COUNT = 32
"""The queries that share one pass over a page."""

type Summaries = tuple[Float[Any, " s"], UInt32[Any, "s 2"]]
"""Each set's mean of h with itself, which is NaN if it is empty, and its fingerprint."""


def search_corpus(
    corpus: Corpus,
    queries: Sets,
    kernel: Kernel,
    offset: Offset,
    k: int,
    placement: Placement,
) -> tuple[Shaped[np.ndarray, "p j"], Float[np.ndarray, "p j"]]:
    """Return the ids and distances of up to k nearest sets of each query; inf marks a shortfall.

    The table and the pages are divided among the local devices of the placement's mesh.
    """
    devices = placement.mesh.local_devices if placement.mesh else [placement.device]
    placement, dtype = replace(placement, mesh=None), placement.dtype
    table = corpus.table if len(corpus.table.values) else PointTable(np.ones((1, 1)))
    with jax.enable_x64(placement.float64):
        traced_kernel = as_kernel(kernel, table.values.shape[1], dtype)
    max_size = max(32 * placement.tile_size**2 // len(table.values), 1)
    sizes = [size for size in CHUNK_SIZES if size <= max_size]
    size = next((size for size in sizes if size >= len(queries.lengths)), sizes[-1])

    bounds = [*range(0, len(queries.lengths), size), len(queries.lengths)]
    chunks = [Sets(queries.table, *part) for part in split_sets(queries[1:], bounds)]
    # All chunks have the same shapes. Most sentences have from 10 to 30 pieces.
    point_count = max(16, *(len(np.unique(chunk.rows)) for chunk in chunks))
    point_count = round_finely(point_count) if point_count < 32 else round_coarsely(point_count)
    window_count = max(point_count // 4, *(count_windows(chunk.lengths).sum() for chunk in chunks))

    def search_chunk(chunk: Sets) -> tuple[np.ndarray, np.ndarray]:
        used, rows = compact_indices(chunk.rows, len(chunk.table))
        points = chunk.table[used] if len(used) and table is corpus.table else table.values[:1]
        points = np.resize(points, (point_count, points.shape[1])).astype(dtype, copy=False)
        windows = build_windows(rows, chunk.weights, chunk.lengths, dtype, window_count)
        outputs = [
            compile_function(_compute_potentials, 0)(size, traced_kernel, *part, points, windows)
            for part in _transfer_table(table, traced_kernel, dtype, devices)
        ]
        inputs = {device: _gather_parts(outputs, device) for device in devices[: len(corpus.pages)]}
        fingerprints = _pad_fingerprints(chunk.fingerprints, size)
        results = []
        for index, page in enumerate(corpus.pages):
            device = devices[index % len(devices)]
            operands = *_transfer_page(page, dtype, device), *inputs[device], fingerprints, offset
            results.append(compile_function(_search_page, 0)(round_to_power_of_2(k, 16), *operands))
        return _merge_pages(corpus.pages, results, len(chunk.lengths), k)

    with jax.set_mesh(None) if is_top_level() else nullcontext():  # else it runs on a new thread
        results = placement.map(search_chunk, chunks)
    ids, squares = map(np.concatenate, zip(*results, strict=True))
    return ids, np.sqrt(squares)


def _transfer_table(
    table: PointTable, kernel: BaseKernel, dtype: Any, devices: list[jax.Device]
) -> list[tuple[Points, Float[Array, " d"]]]:
    """Return a part of the table on each device, with the centre that it is measured from."""
    if (key := (dtype, *devices)) not in table.device_copies:
        size = round_coarsely(ceil_div(len(table.values), len(devices)))
        dim = table.values.shape[1]
        parts = np.resize(table.values.astype(dtype, copy=False), (len(devices), size, dim))
        table.device_copies[key] = [
            compile_function(_embed_part)(kernel, jax.device_put(part, device))
            for part, device in zip(parts, devices, strict=True)
        ]
    return table.device_copies[key]


def _embed_part(kernel: BaseKernel, points: Float[Array, "v d"]) -> tuple[Points, Array]:
    centre = choose_centre(create_uniform(points))
    return embed_points(kernel, points, centre), centre


def _transfer_page(page: Page, dtype: Any, device: jax.Device) -> tuple[Windows, Summaries]:
    if (key := (dtype, device)) not in page.device_copies:
        records = page.records
        windows = build_windows(records.rows, records.weights, records.lengths, dtype, 1024)
        size = round_to_power_of_2(len(records.ids), 256)
        within = np.append(records.within, np.full(size - len(records.ids), np.nan)).astype(dtype)
        summaries = within, _pad_fingerprints(records.fingerprints, size)
        page.device_copies[key] = jax.device_put((windows, summaries), device)
    return page.device_copies[key]


def _pad_fingerprints(fingerprints: UInt64[np.ndarray, " s"], size: int) -> np.ndarray:
    padded = np.full(size, NO_FINGERPRINT, np.uint64)
    padded[: len(fingerprints)] = fingerprints
    return padded.view(np.uint32).reshape(size, 2)


def _gather_parts(outputs: list[tuple[Array, Array]], device: jax.Device) -> tuple[Array, Array]:
    """Join the results of `_compute_potentials` for all parts of the table on one device."""
    if len(outputs) == 1:
        return outputs[0]
    potentials, within = zip(*jax.device_put(outputs, device), strict=True)
    return jnp.concatenate(potentials, axis=1), within[0]


def _compute_potentials(
    count: int,
    kernel: BaseKernel,
    table: Points,
    centre: Float[Array, " d"],
    points: Float[Array, "m d"],
    queries: Windows,
) -> tuple[Float[Array, "b v c"], Float[Array, " count"]]:
    """Return the queries' potentials at the table's points, in blocks, and their within means."""

    def compute_block(kernel: BaseKernel, x: Points, queries: Windows, y: Points) -> Array:
        # A row that has cancelled is recomputed whole, so the short side makes the columns.
        tile = lax.optimization_barrier(compute_tile(kernel, y, x).T)
        return multiply_windows(queries, tile, count).T

    x = embed_points(kernel, points, centre)
    max_size = max(get_tile_size() ** 2 // max(len(points), len(queries.set_indices)), 8)
    compute = partial(map_rows, Partial(compute_block, kernel, x, queries), max_size=max_size)
    within = jnp.diagonal(multiply_windows(queries, compute(x), count))
    is_empty = multiply_windows(queries, jnp.ones_like(points[:, :1]), count)[:, 0] == 0
    blocks = compute(table).reshape(len(table.ids), -1, min(count, MAX_COLUMN_COUNT))
    return blocks.swapaxes(0, 1), jnp.where(is_empty, jnp.nan, within)


def _search_page(
    k: int,
    windows: Windows,
    sets: Summaries,
    potentials: Float[Array, "b v c"],
    query_means: Float[Array, " count"],
    query_fingerprints: UInt32[Array, "count 2"],
    offset: Offset,
) -> tuple[Float[Array, "b c k"], Int[Array, "b c k"]]:
    """Return the negated squared distances and the indices of each query's best sets."""

    def search_block(block: tuple[Array, ...]) -> Any:
        potentials, within, fingerprints = block
        cross = multiply_windows(windows, potentials, len(sets[0])).T
        squares = combine_means(jnp, cross, within[:, None], sets[0][None], offset=offset)
        low, high = (fingerprints[:, i, None] == sets[1][None, :, i] for i in (0, 1))
        is_copy = low & high & fingerprints.any(axis=1, keepdims=True)
        scores = jnp.where(is_copy, 0, jnp.where(jnp.isnan(squares), -jnp.inf, -abs(squares)))
        return lax.top_k(scores, min(k, len(sets[0])))

    blocks = split_rows((query_means, query_fingerprints), len(potentials))
    return lax.map(search_block, (potentials, *blocks))


def _merge_pages(
    pages: tuple[Page, ...], results: list[tuple[Array, Array]], count: int, k: int
) -> tuple[np.ndarray, np.ndarray]:
    """Return the ids and squared distances of the k best results of the first `count` queries."""
    ids, squares = [], []
    for page, result in zip(pages, results, strict=True):
        scores, indices = (np.asarray(x).reshape(-1, x.shape[-1])[:count, :k] for x in result)
        ids.append(page.records.ids.take(indices, mode="clip"))
        squares.append(abs(scores))
    order = np.arange(count)[:, None], np.argsort(np.hstack(squares), kind="stable")[:, :k]
    return np.hstack(ids)[order], np.hstack(squares)[order]
