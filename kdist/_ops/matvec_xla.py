"""The kernel matrix-vector product in XLA operations, for CPUs, TPUs and any GPU.

Each segment is cut into blocks of rows. One step takes a batch of blocks that need a similar number
of tiles, and loops over those tiles. So one tile shape serves segments of every length.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Int, PyTree

from kdist._core.indexing import ceil_div, round_up
from kdist._core.kernel_forms import has_gram_form
from kdist._ops.cancellation import choose_centres
from kdist._ops.problem import Problem, Product, add_compensated
from kdist._ops.segments import Layout, gather, scatter
from kdist._ops.tile import Columns, Edge, Target, Tiles, prepare_table

MAX_UNCOMPENSATED_TERMS = 16


class _Blocks(NamedTuple):
    """Blocks of rows. Those with no tiles are padding."""

    tile_counts: Int[Array, " b"]
    segment_ids: Int[Array, " b"]
    starts: Int[Array, " b"]


def compute_matvec(problem: Problem, target: Target) -> Product:
    """Compute the problem's share of the product."""
    kernel, x, y = problem.kernel, problem.x, problem.columns
    batch_size, row_count, column_count = _choose_tile_shape(problem, target)
    x_table = x.prepared or prepare_table(kernel, x.table)
    y_table = x_table if y is x else y.prepared or prepare_table(kernel, y.table)
    centres = choose_centres(x, y)
    block_count, get_blocks = _schedule_blocks(problem, row_count, column_count)
    if target.platform == "cpu" and not x.layout.is_dense:
        # A step takes as long as its longest block, and the last step is partly padding.
        batch_size = min(batch_size, max(block_count // 8, 16))
    step_count = ceil_div(block_count, batch_size * problem.share_count)
    batch_size = ceil_div(block_count, step_count * problem.share_count)

    def process_blocks(state: tuple[Array, Product]) -> tuple[Array, Product]:
        first_block, product = state
        blocks = get_blocks(first_block + jnp.arange(batch_size, dtype=jnp.int32))
        stops = x.layout.get_bounds(blocks.segment_ids)[1]
        entries, clipped = _enumerate_entries(blocks.starts, stops, row_count)
        mask = (entries == clipped) & (blocks.tile_counts > 0)[:, None]
        origins = centres.gather_for_blocks(problem, blocks.segment_ids, blocks.starts)
        tolerances = None if problem.tolerances is None else gather(problem.tolerances, clipped)
        tables = x_table, y_table
        tiles = Tiles(kernel, target, *tables, origins, centres.is_typical, tolerances, mask)
        rows = tiles.gather_edge(x_table, gather(x.rows, clipped))
        values = _multiply_blocks(problem, tiles, blocks, rows, column_count)
        entries = jnp.where(mask, entries, x.layout.size).ravel()
        product = jax.tree.map(lambda old, new: scatter(old, entries, new), product, values)
        return first_block + batch_size * problem.share_count, product

    def has_blocks(state: tuple[Array, Product]) -> Array:
        return get_blocks(state[0][None]).tile_counts[0] > 0

    first_block = problem.share * batch_size if problem.share_count > 1 else jnp.int32(0)
    state = first_block, problem.create_zeros()
    if step_count == 1:
        return process_blocks(state)[1]
    return lax.while_loop(has_blocks, process_blocks, state)[1]


def _multiply_blocks(
    problem: Problem, tiles: Tiles, blocks: _Blocks, rows: Edge, column_count: int
) -> Product:
    """Return the product for a batch of blocks, whose rows are flattened."""
    y = problem.columns
    starts, stops = y.layout.get_bounds(blocks.segment_ids)

    def find_tile_starts(index: Array | int) -> Array:
        if not problem.is_triangular:
            return starts + index * column_count
        # From the diagonal, a block visits half of the columns, and wraps around at their end.
        shifted = blocks.starts + index * column_count
        period = _count_tiles(starts, stops, column_count) * column_count
        wrapped = jnp.where(shifted < stops, shifted, shifted - period)
        return jnp.where(index < blocks.tile_counts, wrapped, stops)

    def multiply_tiles(index: Array | int) -> Product:
        entries, clipped = _enumerate_entries(find_tile_starts(index), stops, column_count)
        factor = 1 + jnp.minimum(index, 1) if problem.is_triangular else 1
        factors = jnp.where(entries == clipped, factor, 0)[..., None]
        weights = lax.optimization_barrier(gather(y.weights, clipped) * factors).mT

        def gather_columns() -> Columns:
            return tiles.pair(rows, tiles.gather_edge(tiles.y_table, gather(y.rows, clipped)))

        edge = rows
        if is_single and problem.y is None:
            edge, _ = columns = tiles.pair_with_itself(rows)
        elif problem.is_triangular and not y.layout.is_dense:  # most tiles lie on the diagonal
            columns = lax.cond(index > 0, gather_columns, lambda: tiles.pair(rows, rows))
        else:
            columns = gather_columns()
        product = tiles.multiply(edge, columns, weights, with_gradient=problem.with_gradient)
        return jax.tree.map(lambda array: lax.collapse(array, 0, 2), Product(*product))

    def add_tiles(index: Array, state: PyTree) -> PyTree:
        total, error = state[0]
        sums, gradient = multiply_tiles(index)
        summation = (total + sums, None) if error is None else add_compensated(state[0], sums)
        return summation, jax.tree.map(jnp.add, state[1], gradient)

    if is_single := y.layout.max_length <= column_count:
        return multiply_tiles(0)
    sums, gradient = problem.create_zeros(rows.rows.size)
    error = sums if y.layout.max_length > MAX_UNCOMPENSATED_TERMS * column_count else None
    state = lax.fori_loop(0, blocks.tile_counts[0], add_tiles, ((sums, error), gradient))
    return Product(state[0][0], state[1])


def _schedule_blocks(
    problem: Problem, row_count: int, column_count: int
) -> tuple[int, Callable[[Int[Array, " b"]], _Blocks]]:
    """Return the number of blocks, and a function that finds them by descending tile count."""
    x, y = problem.x.layout, problem.columns.layout

    def create_blocks(segment_ids: Array, starts: Array, is_valid: Array) -> _Blocks:
        column_starts, column_stops = y.get_bounds(segment_ids)
        tile_counts = _count_tiles(column_starts, column_stops, column_count)
        if problem.is_triangular:  # of two opposite blocks, the first takes their tile
            is_first_half = 2 * (starts - column_starts) < tile_counts * column_count
            tile_counts = (tile_counts + 1 + is_first_half) >> 1
        return _Blocks(jnp.where(is_valid, tile_counts, 0), segment_ids, starts)

    if x.is_dense and y.is_dense:
        count = len(x) * ceil_div(x.max_length, row_count)

        def compute_blocks(indices: Array) -> _Blocks:
            ranks = lax.div(indices, jnp.int32(len(x)))
            segment_ids = lax.rem(indices, jnp.int32(len(x)))
            starts = segment_ids * x.max_length + ranks * row_count
            return create_blocks(segment_ids, starts, indices < count)

        return count, compute_blocks
    starts, lengths, segment_ids, _ = x.split(row_count)
    blocks = create_blocks(segment_ids, starts, lengths > 0)
    if len(x) > 1:
        keys, *values = lax.sort((-blocks.tile_counts, *blocks[1:]), is_stable=False)
        blocks = _Blocks(-keys, *values)

    def gather_blocks(indices: Array) -> _Blocks:
        tile_counts, *values = (gather(array, indices) for array in blocks)
        return _Blocks(jnp.where(indices < len(starts), tile_counts, 0), *values)

    return len(starts), gather_blocks


def _count_tiles(starts: Array, stops: Array, column_count: int) -> Array:
    """Return the number of tiles that cover the columns from each start to its stop."""
    return lax.div(stops - starts + (column_count - 1), jnp.int32(column_count))


def _enumerate_entries(starts: Array, stops: Array, count: int) -> tuple[Array, Array]:
    """Return `count` entries from each start, as they are and clipped to the last valid one."""
    entries = starts[:, None] + jnp.arange(count, dtype=jnp.int32)[None]
    return entries, jnp.minimum(entries, stops[:, None] - 1)


def _choose_tile_shape(problem: Problem, target: Target) -> tuple[int, int, int]:
    """Return the number of tiles in a step, and the rows and columns of each."""
    dim = problem.x.table.shape[1]
    x = problem.x.layout
    y = problem.columns.layout
    weight_count = problem.columns.weights.shape[1]
    # An entry that is computed by the definition may hold d numbers.
    entry_size = 1 if has_gram_form(problem.kernel) else ceil_div(dim, 8)
    capacity = target.tile_size**2 // 2 // entry_size
    max_size = max(math.isqrt(capacity // 2), 8)
    row_count, column_count = (_choose_block_size(layout, max_size) for layout in (x, y))
    if problem.y is not None:  # only the columns must fill whole vectors
        row_count = min(row_count, x.max_length)
    tile_size = row_count * column_count + (row_count + column_count) * (dim + weight_count)
    return max(round(capacity / tile_size), 1), row_count, column_count


def _choose_block_size(layout: Layout, max_size: int) -> int:
    """Balance the padding of large blocks against the overhead of small ones."""
    mean_length = min(layout.size / len(layout), layout.max_length)
    size = min(math.ceil(math.sqrt(32 * mean_length)), max_size)
    if layout.max_length <= 1.25 * mean_length:  # cut equal lengths into equal blocks
        size = ceil_div(layout.max_length, ceil_div(layout.max_length, min(2 * size, max_size)))
    return round_up(size, 8) if size > 4 else size
