"""The means of a kernel between all pairs of segments, as A·H·Bᵀ with sparse A and B.

H holds h once for each pair of rows that are in use. It is computed for one block of y's rows at a
time, and a band of such blocks takes one product with B.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property, partial
from itertools import product
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Float, Int, PyTree

from kdist._core.indexing import ceil_div, round_up
from kdist._core.numerics import compute_prefix_sums, inner, is_perturbed
from kdist._core.types import AnyArray
from kdist._ops.loops import sum_over_mesh
from kdist._ops.matvec import differentiate_kernel
from kdist._ops.primitives import call_on_platform, define_derivatives
from kdist._ops.segments import Segments, Table, gather
from kdist._ops.tile import Target, Tiles, evaluate_by_definition, prepare_table
from kdist._ops.windows import multiply_levels, plan_levels
from kdist.kernels import BaseKernel
from kdist.settings import Settings, get_tile_size


class _Operand(NamedTuple):
    """Segments whose entries use the first `row_count` rows of their table."""

    segments: Segments
    row_count: Int[Array, ""]


def compute_all_means(
    kernel: BaseKernel, x: Segments, y: Segments | None = None
) -> Float[Array, "p q"]:
    """Return the mean of h between each segment of x and each of y, which defaults to x."""
    return _compute_means(kernel, _drop_unused_rows(x), None if y is None else _drop_unused_rows(y))


def write_matrix(
    kernel: BaseKernel,
    x: Float[Array, "n d"],
    y: Float[Array, "m d"],
    row_count: Int[Array, ""],
    buffer: Float[Array, "n m"],
) -> Float[Array, "n m"]:
    """Write h for the first `row_count` rows of x into a buffer that the caller can donate."""
    settings = Settings.get_current()

    def write(platform: str, kernel: BaseKernel, x: Array, *arguments: Array) -> Array:
        target = Target.create(platform, settings)
        return _write_rows(target, kernel, prepare_table(kernel, x), *arguments)

    return call_on_platform(write, buffer, kernel, x, y, row_count, buffer)


def _drop_unused_rows(segments: Segments) -> _Operand:
    size = len(segments.table)
    rows = jnp.where(segments.layout.get_mask(), segments.rows, segments.rows[0])
    ranks = compute_prefix_sums(jnp.zeros(size, jnp.int32).at[rows].set(1))
    new_rows = gather(ranks - 1, rows)
    table = gather(segments.table, jnp.full(size, rows[0]).at[new_rows].set(rows))
    weights = segments.layout.clear_padding(segments.weights)
    return _Operand(replace(segments, table=table, rows=new_rows, weights=weights), ranks[-1])


def _transpose(matrix: Float[Array, "n m"]) -> Float[Array, "m n"]:
    """Transpose in a loop of its own. Fused with its neighbours, it stops their vectorization."""

    def materialize(matrix: Array) -> Array:
        # A vector has only one layout. Given a choice, a GPU would gather columns in place of rows.
        return lax.optimization_barrier(matrix.ravel()).reshape(matrix.shape)

    return materialize(materialize(matrix).T)


def _write_rows(
    target: Target,
    kernel: BaseKernel,
    x: Table,
    y: Float[Array, "m d"],
    row_count: Int[Array, ""],
    result: Array,
    factors: Float[Array, "n m"] | None = None,
) -> Array:
    """Write h into `result`; or add to it the gradient in x of the sum of h times `factors`."""
    table = prepare_table(kernel, y)
    size = len(x.points)
    block_size = ceil_div(size, ceil_div(size, max(target.tile_size**2 // 4 // len(y), 8)))
    tiles = Tiles(kernel, target, x, table, y.mean(axis=0, keepdims=True))
    edge = tiles.gather_edge(table, jnp.arange(len(y), dtype=jnp.int32)[None])

    def write_block(index: Array, result: Array) -> Array:
        start = jnp.minimum(index * block_size, size - block_size)
        indices = start + jnp.arange(block_size, dtype=jnp.int32)
        rows = tiles.gather_edge(x, indices[None])
        columns = tiles.pair(rows, edge)
        if factors is None:
            return lax.dynamic_update_slice_in_dim(
                result, tiles.evaluate(rows, columns)[0], start, 0
            )
        block_factors = lax.dynamic_slice_in_dim(factors, start, block_size)[None]
        ones = jnp.ones((1, 1, len(y)), y.dtype)
        gradient = tiles.multiply(rows, columns, ones, with_gradient=True, factors=block_factors)[1]
        is_new = indices[:, None] >= index * block_size  # the last block overlaps the one before
        block = lax.dynamic_slice_in_dim(result, start, block_size)
        block += jnp.where(is_new, gradient[0, :, 0], 0)
        return lax.dynamic_update_slice_in_dim(result, block, start, 0)

    return lax.fori_loop(0, (row_count + (block_size - 1)) // block_size, write_block, result)


@dataclass(frozen=True)
class _Pass:
    """One device's share of the bands of y's rows."""

    target: Target
    kernel: BaseKernel
    x: _Operand
    y: _Operand
    share: Int[Array, ""]
    share_count: int

    def compute_means(self) -> Float[Array, "p q"]:
        """Return this share of the means."""
        x, x_count = self.x
        y = self.y.segments
        block_size, band_size = self._sizes
        table = prepare_table(self.kernel, x.table)
        x_levels = plan_levels(x)
        windows, *y_levels = x_levels if y is x else plan_levels(y)

        def write_block(offset: Array, points: Array, state: PyTree) -> PyTree:
            tile = _write_rows(self.target, self.kernel, table, points, x_count, state[0])
            block = _transpose(multiply_levels(x_levels, tile))
            return tile, lax.dynamic_update_slice_in_dim(state[1], block, offset, 0)

        def add_band(start: Array, state: PyTree) -> PyTree:
            _, potentials = buffers = self._fold_blocks(start, write_block, state[1])
            rows, weights = self._restrict_to_band(start, windows.rows, windows.weights)
            levels = windows._replace(rows=rows, weights=weights), *y_levels
            return state[0] + multiply_levels(levels, potentials), buffers

        shapes = (len(y), len(x)), (len(x.table), block_size), (band_size, len(x))
        means, *buffers = (jnp.zeros(shape, x.table.dtype) for shape in shapes)
        return self._fold_bands(add_band, (means, tuple(buffers)))[0].T

    def compute_gradient(self, cotangent: Float[Array, "p q"], name: str) -> Array:
        """Return this share of the gradient in x's "table" or "weights"."""
        x, x_count = self.x
        y = self.y.segments
        block_size, band_size = self._sizes
        write_rows = partial(
            _write_rows, self.target, self.kernel, prepare_table(self.kernel, x.table)
        )
        x_ids, y_ids = x.layout.get_segment_ids(), y.layout.get_segment_ids()
        zeros = jnp.zeros((len(x.table), block_size), x.table.dtype)
        by_y = _transpose(cotangent)

        def add_block(band: Array, offset: Array, points: Array, gradient: Array) -> Array:
            block = _transpose(lax.dynamic_slice_in_dim(band, offset, block_size))
            if name == "weights":
                tile = write_rows(points, x_count, zeros)
                return gradient + inner(gather(block, x_ids), gather(tile, x.rows))[:, None]
            factors = zeros.at[x.rows].add(x.weights * gather(block, x_ids))
            return write_rows(points, x_count, gradient, factors)

        def add_band(start: Array, gradient: Array) -> Array:
            rows, weights = self._restrict_to_band(start, y.rows, y.weights[:, 0])
            band = jax.ops.segment_sum(weights[:, None] * gather(by_y, y_ids), rows, band_size)
            return self._fold_blocks(start, partial(add_block, band), gradient)

        return self._fold_bands(add_band, jnp.zeros_like(getattr(x, name)))

    @cached_property
    def _sizes(self) -> tuple[int, int]:
        """The rows of a block, and of a band, which takes a few times the result's size."""
        x = self.x.segments
        y = self.y.segments
        step_size = self.target.tile_size**2
        band_count = ceil_div(len(y.table), max(4 * step_size // len(x), 2 * len(y)))
        band_size = ceil_div(len(y.table), round_up(band_count, self.share_count))
        block_count = ceil_div(band_size, max(2 * step_size // len(x.table), 64))
        block_size = round_up(ceil_div(band_size, block_count), 8)
        return block_size, block_count * block_size

    def _restrict_to_band(
        self, start: Array, rows: AnyArray, weights: AnyArray
    ) -> tuple[Array, Array]:
        _, band_size = self._sizes
        is_inside = (rows >= start) & (rows < start + band_size)
        return jnp.subtract(rows, start), jnp.where(is_inside, weights, 0)

    def _fold_bands(self, function: Callable[..., PyTree], state: PyTree) -> PyTree:
        """Apply `function(start, state)` for each band of this share that has rows in use."""
        _, band_size = self._sizes
        first = self.share * band_size
        stride = self.share_count * band_size
        count = (self.y.row_count - first + (stride - 1)) // stride
        return lax.fori_loop(0, count, lambda i, state: function(first + i * stride, state), state)

    def _fold_blocks(self, start: Array, function: Callable[..., PyTree], state: PyTree) -> PyTree:
        """Apply `function(offset, points, state)` for each block of a band that has rows in use."""
        block_size, band_size = self._sizes

        def process_block(index: Array, state: PyTree) -> PyTree:
            rows = start + index * block_size + jnp.arange(block_size, dtype=jnp.int32)
            return function(index * block_size, gather(self.y.segments.table, rows), state)

        count = (jnp.minimum(self.y.row_count - start, band_size) + (block_size - 1)) // block_size
        return lax.fori_loop(0, count, process_block, state)


def _run_pass(method: Callable[..., Array], like: Array, *arguments: PyTree) -> Array:
    """Call a method of `_Pass` on every device, given the kernel, x, y and its own arguments.

    Its result has the shape and dtype of `like`.
    """
    settings = Settings.get_current()

    def run_share(share: Array, share_count: int, *arguments: PyTree) -> Array:
        def run(platform: str, share: Array, kernel: BaseKernel, *rest: PyTree) -> Array:
            x, y, *others = rest
            target = Target.create(platform, settings)
            return method(_Pass(target, kernel, x, y or x, share, share_count), *others)

        return call_on_platform(run, like, share, *arguments)

    return sum_over_mesh(run_share, *arguments)


def _compute_reference(kernel: BaseKernel, x: _Operand, y: _Operand | None) -> Array:
    """Compute the means from differences: slowly, but JAX can differentiate them to any order."""
    rows, columns = x.segments, (y or x).segments

    def compute_potentials(point: Float[Array, " d"]) -> Float[Array, " q"]:
        h = evaluate_by_definition(kernel, point[None], columns.table)[0]
        return columns.layout.sum_unordered(columns.weights[:, 0] * gather(h, columns.rows))

    batch_size = max(get_tile_size() ** 2 // (columns.table.size + columns.rows.size), 1)
    potentials = lax.map(jax.checkpoint(compute_potentials), rows.table, batch_size=batch_size)
    return rows.layout.sum_unordered(rows.weights * gather(potentials, rows.rows))


def _contract_tangent(cotangent: Float[Array, "p q"], primals: PyTree, tangents: PyTree) -> Array:
    kernel, x, y = primals
    tangent = differentiate_kernel(
        lambda kernel: (cotangent * _compute_means(kernel, x, y)).sum(),
        lambda kernel: (cotangent * _compute_reference(kernel, x, y)).sum(),
        kernel,
        tangents[0],
    )
    if y is None:
        sides = [(tangents[1], cotangent + cotangent.T, x, x)]
    else:
        sides = [(tangents[1], cotangent, x, y), (tangents[2], cotangent.T, y, x)]
    for (side_tangent, factors, *sets), name in product(sides, ("table", "weights")):
        if is_perturbed(direction := getattr(side_tangent.segments, name)):
            method = partial(_Pass.compute_gradient, name=name)
            gradient = _run_pass(method, direction, kernel, *sets, factors)
            tangent += (gradient * direction).sum()
    return tangent


@partial(define_derivatives, reference=_compute_reference, contract_tangent=_contract_tangent)
def _compute_means(kernel: BaseKernel, x: _Operand, y: _Operand | None) -> Array:
    like = jnp.zeros((len(x.segments), len((y or x).segments)), x.segments.table.dtype)
    return _run_pass(_Pass.compute_means, like, kernel, x, y)
