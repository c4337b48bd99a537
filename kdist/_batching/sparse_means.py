"""Means between all pairs of sets on a CPU, where SciPy's sparse product is far faster than XLA."""

import threading
from collections.abc import Callable, Iterator
from itertools import pairwise

import jax
import numpy as np
from jax.typing import DTypeLike

from kdist._batching import precision
from kdist._batching.buckets import choose_widths
from kdist._batching.call import is_wide
from kdist._batching.packing import find_used_rows
from kdist._core.devices import Placement, compile_function
from kdist._core.indexing import ceil_div, expand_ids, expand_ranges, get_starts
from kdist._core.kernel_forms import as_kernel
from kdist._ops.all_pairs import write_matrix
from kdist._ops.dense import count_flops
from kdist.batches import Ragged
from kdist.kernels import LOW_DIMENSION, Kernel, Radial

Emit = Callable[[np.ndarray, np.ndarray, np.ndarray], None]
"""Takes ascending row indices, ascending column indices and their values, on any thread."""

BLOCK_SIZE = 240
"""Sets or words in a block. Rows a power of 2 apart would evict each other in a transpose."""

MAX_TERM_COUNT = 256
"""A sparse product adds term by term, which drifts over more terms than these."""

MAX_ROW_WORDS = 2**18
MAX_COLUMN_WORDS = 2**15


def emit_cross_means(
    kernel: Kernel, mus: Ragged, nus: Ragged, placement: Placement, emit: Emit
) -> None:
    """Emit the mean of h from each of `mus` to each of `nus`, as A·H·Bᵀ with sparse A and B.

    h is evaluated once for each pair of distinct words. If the batches are one object, the tiles
    above the diagonal are left out.
    """
    # In few dimensions, unit vectors are too coarse in float32 to tell nearby sets apart.
    is_coarse = not isinstance(kernel, Radial) and mus.table.shape[1] <= LOW_DIMENSION
    if is_coarse or is_wide(mus.table.dtype) or is_wide(nus.table.dtype):
        placement = placement.with_float64()
    for band in _split_sets(mus, np.arange(len(mus)), MAX_ROW_WORDS, len(mus)):
        max_set_count = 128 * placement.tile_size**2 // len(find_used_rows(mus.view(band)))
        for strip in _split_sets(nus, np.arange(len(nus)), MAX_COLUMN_WORDS, max_set_count):
            lower_rows = band[band >= strip[0]] if mus is nus else band
            if len(lower_rows):
                _multiply(kernel, mus, lower_rows, nus, strip, placement, emit)


def _split_sets(
    batch: Ragged, sets: np.ndarray, max_word_count: int, max_set_count: int
) -> Iterator[np.ndarray]:
    """Cut sets into runs of whole blocks that keep within the limits."""
    half = ceil_div(len(sets), BLOCK_SIZE) // 2 * BLOCK_SIZE
    if not half or (
        len(sets) <= max_set_count and len(find_used_rows(batch.view(sets))) <= max_word_count
    ):
        yield sets
        return
    for part in (sets[:half], sets[half:]):
        yield from _split_sets(batch, part, max_word_count, max_set_count)


def _multiply(
    kernel: Kernel,
    mus: Ragged,
    rows: np.ndarray,
    nus: Ragged,
    columns: np.ndarray,
    placement: Placement,
    emit: Emit,
) -> None:
    """Tabulate each column's potential at the rows' words, then average it over each row."""
    is_symmetric = mus is nus
    blocks = ceil_div(len(columns), BLOCK_SIZE)
    row_words, words = find_used_rows(mus.view(rows)), find_used_rows(nus.view(columns))
    block_counts = np.full(len(row_words), blocks)
    firsts = np.zeros(len(words), int)
    if is_symmetric:  # a word meets only the blocks up to its last, and so only their words
        last = _find_last_blocks(mus, rows, columns[0])[row_words]
        row_words = row_words[np.argsort(last, kind="stable")]
        block_counts = np.minimum(np.sort(last) + 1, blocks)
        firsts = _find_last_blocks(nus, columns[::-1], columns[0])[words]
        words = words[np.argsort(firsts, kind="stable")]
        firsts = np.sort(firsts)
    evaluate = _build_evaluator(kernel, nus.table[words], mus.table[row_words], placement)
    average_columns = _build_averager(nus.view(columns), words, placement.dtype)
    table = np.empty((blocks, len(row_words), min(BLOCK_SIZE, len(columns))), placement.dtype)

    def tabulate(first: int) -> None:
        span = slice(first, first + BLOCK_SIZE)
        h = evaluate(int(np.searchsorted(firsts, count := block_counts[span][-1])), span)
        potentials = average_columns(slice(0, count * BLOCK_SIZE), h)
        for block, start in zip(table, range(0, len(potentials), BLOCK_SIZE), strict=False):
            part = potentials[start : start + BLOCK_SIZE, : len(row_words) - first]
            block[span, : len(part)] = part.T

    def average(job: tuple[int, slice]) -> None:
        block = columns[job[0] * BLOCK_SIZE :][:BLOCK_SIZE]
        emit(rows[job[1]], block, average_rows(job[1], table[job[0]])[:, : len(block)])

    table[-1, :, (len(columns) - 1) % BLOCK_SIZE + 1 :] = 0
    placement.map(tabulate, range(0, len(row_words), BLOCK_SIZE))
    average_rows = _build_averager(mus.view(rows), row_words, placement.dtype)
    jobs = []
    for block in range(blocks):
        start = int(np.searchsorted(rows, columns[block * BLOCK_SIZE])) if is_symmetric else 0
        cuts = [start, *range(start + BLOCK_SIZE, len(rows), 4 * BLOCK_SIZE), len(rows)]
        jobs += [(block, slice(a, b)) for a, b in pairwise(cuts) if a < b]
    placement.map(average, jobs)


def _find_last_blocks(batch: Ragged, sets: np.ndarray, start: int) -> np.ndarray:
    """Return the block, counted from set `start`, of the last of the sets that holds each word."""
    entries = expand_ranges(batch.starts[sets], batch.lengths[sets])
    blocks = np.zeros(len(batch.table), int)
    blocks[batch.rows[entries]] = (sets[expand_ids(batch.lengths[sets])] - start) // BLOCK_SIZE
    return blocks


def _build_averager(
    batch: Ragged, words: np.ndarray, dtype: DTypeLike
) -> Callable[[slice, np.ndarray], np.ndarray]:
    """Return a function that averages a matrix with a row for each word over some of the sets."""
    from scipy.sparse import csr_array  # which most programs never need

    entries = expand_ranges(batch.starts, batch.lengths)
    sets = expand_ids(batch.lengths)
    weights = (
        np.ones(len(entries)) if batch.weights is None else batch.weights[entries].astype(float)
    )
    weights /= np.bincount(sets, weights)[sets]
    indices = np.zeros(len(batch.table), np.int32)
    indices[words] = np.arange(len(words))
    mask = weights > 0
    weight_matrix = csr_array(
        (weights[mask], (sets[mask], indices[batch.rows[entries[mask]]])), (len(batch), len(words))
    )
    # Each piece of a long set is summed by itself first.
    counts = -(-np.diff(weight_matrix.indptr) // MAX_TERM_COUNT)
    firsts = np.append(get_starts(counts), counts.sum())
    cuts = np.append(
        weight_matrix.indptr[expand_ids(counts)]
        + MAX_TERM_COUNT * expand_ranges(0 * counts, counts),
        weight_matrix.nnz,
    )
    data, cuts = weight_matrix.data.astype(dtype), cuts.astype(weight_matrix.indices.dtype)

    def average_sets(sets_span: slice, matrix: np.ndarray) -> np.ndarray:
        pieces = firsts[sets_span.start : sets_span.stop + 1]
        bounds = cuts[pieces[0] : pieces[-1] + 1]
        entries = slice(bounds[0], bounds[-1])
        parts = data[entries], weight_matrix.indices[entries], bounds - bounds[0]
        # By columns, the product reads the matrix in order, and so waits far less for memory.
        sums = csr_array(parts, (len(bounds) - 1, len(matrix))).tocsc() @ matrix
        if len(sums) == len(pieces) - 1:
            return np.asarray(sums)
        return np.asarray(
            csr_array((np.ones(len(sums), dtype), np.arange(len(sums)), pieces - pieces[0])) @ sums
        )

    return average_sets


def _build_evaluator(
    kernel: Kernel, words: np.ndarray, row_words: np.ndarray, placement: Placement
) -> Callable[[int, slice], np.ndarray]:
    """Return a function for h from the first `words` to a block. Each call reuses one buffer."""
    if isinstance(kernel, Radial) and words.dtype.kind != "f":
        words, row_words = (
            precision.subtract_origin(points, words[[len(words) // 2]])
            for points in (words, row_words)
        )
    dtype = placement.dtype
    dim = words.shape[1]
    min_size = max(len(words), 512)
    (size,) = choose_widths([min_size], lambda sizes: count_flops(sizes[0] * BLOCK_SIZE, dim))
    table = placement.replicate(np.resize(words.astype(dtype, copy=False), (size, dim)))
    with jax.enable_x64(placement.float64):
        traced_kernel = as_kernel(kernel, dim, dtype)

    buffers = threading.local()  # a new one would take a page fault for every few rows

    def evaluate_block(count: int, span: slice) -> np.ndarray:
        points = np.resize(row_words[span].astype(dtype, copy=False), (BLOCK_SIZE, dim))
        if not hasattr(buffers, "tile"):
            buffers.tile = jax.device_put(np.zeros((size, BLOCK_SIZE), dtype), placement.device)
        run = compile_function(write_matrix, donated=4)
        buffers.tile = run(traced_kernel, table, points, np.int32(count), buffers.tile)
        return np.asarray(buffers.tile)

    return evaluate_block
