"""The Pallas:Mosaic GPU kernel that fuses a Gram tile, the profile and the weighted sum.

One warpgroup owns a block of rows, and streams blocks of columns through shared memory, as flash
attention does. A product is three float16 products of high and low parts, which hold 22 bits. A
tile with a cancelled entry is computed again from differences, as is every tile in low dimension.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial, reduce
from operator import add
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Float, Float16, Int, PyTree

from kdist._core.indexing import ceil_div, round_up
from kdist._ops.problem import Product, add_compensated
from kdist._ops.profile_mosaic_gpu import Profile
from kdist.kernels import LOW_DIMENSION

BLOCK_SIZE = 64
"""The rows and the columns of a tile."""

CHUNK_SIZE = 64
"""The coordinates in one product. Tensor cores truncate as they accumulate, so it is short."""

MAX_CACHED_CHUNKS = 2
"""Up to this many chunks, the rows stay in shared memory and the gradient in registers."""

STAGE_COUNT = 2

_TILE = (BLOCK_SIZE, BLOCK_SIZE)
_MATRIX = plgpu.Layout.WGMMA
_ROW, _COLUMN = _MATRIX.reduce(1), _MATRIX.reduce(0)
_SWIZZLED = (plgpu.TilingTransform((8, 64)), plgpu.SwizzleTransform(128))

Ref = Any
"""A reference to memory in the kernel; outside it, an array."""


class Operand(NamedTuple):
    """The n rows or columns of the kernel matrix. The last three are None in low dimension.

    Attributes:
        exact: The coordinates for differences. A second set, if any, is for sums.
        labels: Each point's fingerprint and its segment.
        sizes: The squared norm of each centred point, and its scale.
        high: With `low`, it adds up to the centred point divided by its scale.
    """

    exact: Float[Ref, "g d n"]
    weights: Float[Ref, "k n"]
    labels: Int[Ref, "2 n"]
    sizes: Float[Ref, "2 n"]
    high: Float16[Ref, "n padded_d"]
    low: Float16[Ref, "n padded_d"]


@dataclass(frozen=True)
class Plan:
    """The static parameters of the kernel.

    Attributes:
        gram_profile: Maps r² to h and, `with_gradient`, to its derivative.
        exact_profile: Likewise, from one square for each set of exact coordinates.
        threshold: The fraction of ‖x‖² + ‖y‖² below which r² has cancelled.
        max_r2: The r² above which `gram_profile` has cancelled.
    """

    gram_profile: Profile
    exact_profile: Profile
    dim: int
    threshold: float
    max_r2: float
    has_segments: bool
    is_triangular: bool
    with_gradient: bool

    @property
    def uses_gram(self) -> bool:
        """Whether tiles come from tensor cores."""
        return self.dim > LOW_DIMENSION

    @property
    def chunk_size(self) -> int:
        """The coordinates in one chunk of the gradient."""
        return CHUNK_SIZE if self.uses_gram else LOW_DIMENSION

    @property
    def chunk_count(self) -> int:
        """The number of chunks in a point."""
        return ceil_div(self.dim, self.chunk_size)

    @property
    def is_cached(self) -> bool:
        """See `MAX_CACHED_CHUNKS`."""
        return self.chunk_count <= MAX_CACHED_CHUNKS


def launch(
    plan: Plan, x: Operand, y: Operand, first_block: Array, bounds: Int[Array, "2 parts b"]
) -> Product:
    """Multiply b blocks of x, from `first_block`, by the blocks of y between their `bounds`.

    The parts of a block's columns run in parallel, and their results are added.
    """
    if plan.with_gradient and len(y.weights) > 1:  # the registers hold one column's gradient
        columns = [y._replace(weights=weights[None]) for weights in y.weights]
        products = [launch(plan, x, column, first_block, bounds) for column in columns]
        return jax.tree.map(lambda *arrays: jnp.concatenate(arrays, axis=1), *products)
    _, part_count, block_count = bounds.shape
    row_blocks = first_block + lax.broadcasted_iota(jnp.int32, (1, part_count, block_count), 2)
    tasks = jnp.concatenate([row_blocks, bounds]).reshape(3, -1)
    size = part_count * block_count * BLOCK_SIZE
    shapes: list[tuple[int, ...]] = [(len(y.weights), size)]
    shapes += [(size,), (size, round_up(plan.dim, plan.chunk_size))] * plan.with_gradient
    constants = [*plan.gram_profile.constants, *plan.exact_profile.constants, 0.0]
    inputs = x, y, tasks, jnp.array(constants, jnp.float32)
    leaves, structure = jax.tree.flatten(inputs)

    def run_block(*refs: Ref) -> None:
        _RowBlock(
            plan, *jax.tree.unflatten(structure, refs[: len(leaves)]), *refs[len(leaves) :]
        ).run()

    sums, *outputs = plgpu.kernel(
        run_block,
        out_type=[jax.ShapeDtypeStruct(shape, jnp.float32) for shape in shapes],
        grid=(part_count * block_count,),
        grid_names=("block",),
        compiler_params=plgpu.CompilerParams(approx_math=True),
    )(*leaves)
    sums, *outputs = (
        array.reshape(part_count, -1, *array.shape[1:]).sum(axis=0) for array in (sums.T, *outputs)
    )
    if not plan.with_gradient:
        return Product(sums, None)
    factors, gradient = outputs
    if plan.uses_gram:
        points = x.high.astype(jnp.float32) + x.low.astype(jnp.float32)
        points = lax.dynamic_slice_in_dim(points, first_block * BLOCK_SIZE, len(sums))
        gradient += factors[:, None] * points
    return Product(sums, gradient[:, None, : plan.dim])


class _Gradient(NamedTuple):
    """A block's gradient: `factors` times its points' halves, plus `chunks`.

    Unless the plan `is_cached`, `chunks` is empty and stands for the output in global memory.
    """

    factors: Array
    chunks: list[Array]


class _RowBlock:
    """The program of one block of rows. Its operands are references to global memory.

    A column of `tasks` holds a block of rows, and the start and stop of its blocks of columns.
    """

    def __init__(
        self,
        plan: Plan,
        x: Operand,
        y: Operand,
        tasks: Ref,
        constants: Ref,
        sums: Ref,
        factors: Ref = None,
        gradient: Ref = None,
    ) -> None:
        self.plan, self.x, self.y = plan, x, y
        self.sums_ref, self.factors_ref, self.gradient_ref = sums, factors, gradient
        block = lax.axis_index("block")
        self.output_rows = pl.ds(block * BLOCK_SIZE, BLOCK_SIZE)
        self.row_block = tasks[0, block]
        self.rows = pl.ds(self.row_block * BLOCK_SIZE, BLOCK_SIZE)
        self.first_column_block = tasks[1, block]
        self.tile_count = tasks[2, block] - self.first_column_block
        values = [constants[index] for index in range(constants.shape[0] - 1)]
        split = len(plan.gram_profile.constants)
        self.gram_profile = partial(plan.gram_profile, values[:split])
        self.exact_profile = partial(plan.exact_profile, values[split:])

    def run(self) -> None:
        """Compute and store the block's results."""
        plan, x = self.plan, self.x
        self.x_ids, self.x_segments = (_load_rows(x.labels.at[i, self.rows]) for i in range(2))
        if plan.uses_gram:
            self.x_norms, self.x_scales = (_load_rows(x.sizes.at[i, self.rows]) for i in range(2))
        else:
            groups, coordinates = range(x.exact.shape[0]), range(plan.dim)
            self.x_exact = [[self._load_x(group, c) for c in coordinates] for group in groups]
        if not (plan.uses_gram and plan.is_cached):
            self._process_tiles()
            return

        def process_with_rows(high: Ref, low: Ref, barrier: Ref) -> None:
            plgpu.copy_gmem_to_smem(x.high.at[self.rows], high, barrier)
            plgpu.copy_gmem_to_smem(x.low.at[self.rows], low, barrier)
            plgpu.barrier_wait(barrier)
            self.x_halves = high, low
            self._process_tiles()

        half = plgpu.SMEM((BLOCK_SIZE, x.high.shape[1]), jnp.float16, transforms=_SWIZZLED)
        pl.run_scoped(process_with_rows, half, half, plgpu.Barrier(num_arrivals=2))

    def _process_tiles(self) -> None:
        plan, y, first = self.plan, self.y, self.first_column_block
        # What is not streamed here is read from global memory, or streamed chunk by chunk.
        streamed = y._replace(exact=None) if plan.uses_gram else y
        streamed = streamed if plan.is_cached else streamed._replace(high=None, low=None)
        refs, structure = jax.tree.flatten(streamed)

        def create_spec(ref: Ref) -> plgpu.BlockSpec:
            if ref.dtype == jnp.float16:
                shape = BLOCK_SIZE, ref.shape[1]
                return plgpu.BlockSpec(shape, lambda j: (first + j, 0), transforms=_SWIZZLED)
            leading = ref.shape[:-1]
            return plgpu.BlockSpec(
                (*leading, BLOCK_SIZE), lambda j: (0,) * len(leading) + (first + j,)
            )

        def process_tile(indices: tuple[Array], *arguments: Any) -> PyTree:
            *refs, (totals, gradient) = arguments
            tile = _Tile(self, first + indices[0], jax.tree.unflatten(structure, refs))
            sums, gradient = tile.process(gradient)
            if plan.is_triangular:
                factor = jnp.where(tile.column_block > self.row_block, 2.0, 1.0)
                sums = [factor * values for values in sums]
            totals = [
                add_compensated(total, term) for total, term in zip(totals, sums, strict=True)
            ]
            plgpu.commit_smem()  # order the loads before the copies that overwrite their buffers
            return totals, gradient

        zeros = _create_zeros((BLOCK_SIZE,), _ROW)
        chunk_zeros = _create_zeros((BLOCK_SIZE, plan.chunk_size), _MATRIX)
        chunks = [chunk_zeros] * plan.chunk_count * plan.is_cached
        gradient = _Gradient(zeros, chunks) if plan.with_gradient else None
        if plan.with_gradient and not plan.is_cached:
            pl.loop(0, plan.chunk_count)(lambda chunk: self.store_gradient(chunk, chunk_zeros))
        totals, gradient = plgpu.emit_pipeline(
            process_tile,
            grid=(self.tile_count,),
            in_specs=list(map(create_spec, refs)),
            max_concurrent_steps=STAGE_COUNT,
            init_carry=([(zeros, zeros)] * y.weights.shape[0], gradient),
        )(*refs)
        for column, (total, _) in enumerate(totals):
            self.sums_ref[column, self.output_rows] = total
        if plan.with_gradient:
            self.factors_ref[self.output_rows] = gradient.factors
            for chunk, values in enumerate(gradient.chunks):
                self.store_gradient(chunk, values)

    def _load_x(self, group: int, coordinate: Array | int) -> Array:
        return _load_rows(self.x.exact.at[group, coordinate, self.rows])

    def get_x(self, group: int, coordinate: Any) -> Array:
        """Return one exact coordinate of the rows."""
        if self.plan.uses_gram:
            return self._load_x(group, coordinate)
        return self.x_exact[group][coordinate]

    def store_gradient(self, chunk: Array | int, values: Array) -> None:
        """Write one chunk of the gradient."""
        self.gradient_ref[self.output_rows, self._get_coordinates(chunk)] = values

    def add_to_gradient(self, gradient: _Gradient, chunk: Any, values: Array) -> _Gradient:
        """Add to one chunk of the gradient, which is in `gradient` or else in global memory."""
        if self.plan.is_cached:
            chunks = list(gradient.chunks)
            chunks[chunk] += values
            return gradient._replace(chunks=chunks)
        ref = self.gradient_ref.at[self.output_rows, self._get_coordinates(chunk)]
        self.store_gradient(chunk, plgpu.load(ref, layout=_MATRIX, optimized=False) + values)
        return gradient

    def _get_coordinates(self, chunk: Array | int) -> pl.Slice:
        return pl.ds(chunk * self.plan.chunk_size, self.plan.chunk_size)


class _Tile:
    """One block of rows against one block of columns, of which `y` is in shared memory."""

    def __init__(self, block: _RowBlock, column_block: Array, y: Operand) -> None:
        self.block = block
        self.plan = block.plan
        self.column_block = column_block
        self.y = y

    def process(self, gradient: _Gradient) -> tuple[list[Array], _Gradient]:
        """Return the row sums for each column of weights, and the gradient with this tile's."""
        plan, block = self.plan, self.block
        if not plan.uses_gram:
            return self._process_by_differences(gradient)

        def add_product(chunk: Any, halves: Sequence[Ref], gram: Array) -> Array:
            product = _multiply_split(*halves[2:], *(y.transpose((1, 0)) for y in halves[:2]))
            return product if isinstance(chunk, int) and chunk == 0 else gram + product

        gram = self._fold_chunks(add_product, _create_zeros(_TILE, _MATRIX), with_rows=True)
        norms = _spread_rows(block.x_norms) + _load_columns(self.y.sizes.at[0])
        r2 = norms - _spread_rows(2 * block.x_scales) * (gram * _load_columns(self.y.sizes.at[1]))
        # The margin is negative where r² has cancelled.
        margins = r2 - plan.threshold * norms
        is_close = margins <= 0
        margins = jnp.where(self._find_duplicates(), 0, margins)
        if plan.max_r2 < math.inf:
            margins = jnp.minimum(margins, plan.max_r2 - r2)
        has_cancelled = self._mask(margins).min(axis=1).min() < 0
        process_by_gram = partial(self._process_by_gram, jnp.where(is_close, 0, r2))
        return lax.cond(has_cancelled, self._process_by_differences, process_by_gram, gradient)

    def _process_by_gram(self, r2: Array, gradient: _Gradient) -> tuple[list[Array], _Gradient]:
        h, *derivative = self.block.gram_profile(r2)
        sums = self._apply_weights(h)
        if not derivative:
            return sums, gradient
        # The gradient is 2 Σ_j p_ij (x_i − y_j), to which a duplicate adds nothing.
        p = self._mask(jnp.where(r2 > 0, derivative[0], 0)) * _load_columns(self.y.weights.at[0])
        factors = gradient.factors + 2 * p.sum(axis=1) * self.block.x_scales
        p *= _load_columns(self.y.sizes.at[1])
        scales = jnp.maximum(abs(p).max(axis=1), 2.0**-100) * 2.0**-14
        p *= _spread_rows(1 / scales)
        high = p.astype(jnp.float16)
        low = (p - high.astype(jnp.float32)).astype(jnp.float16)

        def add_product(chunk: Any, halves: Sequence[Ref], gradient: _Gradient) -> _Gradient:
            values = _spread_rows(-2 * scales) * _multiply_split(high, low, *halves)
            return self.block.add_to_gradient(gradient, chunk, values)

        return sums, self._fold_chunks(add_product, gradient._replace(factors=factors))

    def _process_by_differences(self, gradient: _Gradient) -> tuple[list[Array], _Gradient]:
        plan = self.plan
        groups = range(self.block.x.exact.shape[0])

        def add_squares(coordinate: Any, squares: list[Array]) -> list[Array]:
            differences = (self._subtract(group, coordinate) for group in groups)
            return [
                total + value * value for total, value in zip(squares, differences, strict=True)
            ]

        squares = [_create_zeros(_TILE, _MATRIX)] * len(groups)
        squares = _fold(plan.dim, add_squares, squares, is_unrolled=not plan.uses_gram)
        if len(groups) > 1:  # duplicates may be embedded a rounding apart
            squares[0] = jnp.where(self._find_duplicates() & (squares[0] < 2**-30), 0, squares[0])
        h, *derivatives = self.block.exact_profile(*squares)
        sums = self._apply_weights(h)
        if not derivatives:
            return sums, gradient
        weights = _load_columns(self.y.weights.at[0])
        factors = [self._mask(derivative) * weights for derivative in derivatives]
        shape = BLOCK_SIZE, plan.chunk_size

        def add_chunk(chunk: Any, gradient: _Gradient) -> _Gradient:
            def set_coordinate(index: Any, values: Array) -> Array:
                coordinate = chunk * plan.chunk_size + index
                terms = (factors[group] * self._subtract(group, coordinate) for group in groups)
                column = _spread_rows(2 * reduce(add, terms).sum(axis=1), shape)
                indices = plgpu.layout_cast(lax.broadcasted_iota(jnp.int32, shape, 1), _MATRIX)
                return jnp.where(indices == index, column, values)

            remaining = plan.dim - chunk * plan.chunk_size
            count = (min if plan.is_cached else jnp.minimum)(remaining, plan.chunk_size)
            values = _fold(count, set_coordinate, _create_zeros(shape, _MATRIX), not plan.uses_gram)
            return self.block.add_to_gradient(gradient, chunk, values)

        return sums, _fold(plan.chunk_count, add_chunk, gradient, plan.is_cached)

    def _fold_chunks(
        self, function: Callable[..., PyTree], carry: PyTree, with_rows: bool = False
    ) -> PyTree:
        """Apply `function(chunk, halves, carry)` to each chunk of coordinates.

        `halves` holds that chunk of y's halves in shared memory and then, `with_rows`, of x's.
        """
        block = self.block
        count = 4 if with_rows else 2
        if self.plan.is_cached:
            halves = [self.y.high, self.y.low, *block.x_halves][:count]
            for chunk in range(self.plan.chunk_count):
                coordinates = pl.ds(chunk * CHUNK_SIZE, CHUNK_SIZE)
                carry = function(chunk, [half.at[:, coordinates] for half in halves], carry)
            return carry

        def process_chunk(indices: tuple[Array], *arguments: Any) -> PyTree:
            return function(indices[0], arguments[:-1], arguments[-1])

        def create_spec(index: Array) -> plgpu.BlockSpec:
            shape = BLOCK_SIZE, CHUNK_SIZE
            return plgpu.BlockSpec(shape, lambda chunk: (index, chunk), transforms=_SWIZZLED)

        specs = [create_spec(self.column_block)] * 2 + [create_spec(block.row_block)] * 2
        return plgpu.emit_pipeline(
            process_chunk,
            grid=(self.plan.chunk_count,),
            in_specs=specs[:count],
            max_concurrent_steps=STAGE_COUNT,
            init_carry=carry,
        )(*[block.y.high, block.y.low, block.x.high, block.x.low][:count])

    def _subtract(self, group: int, coordinate: Array | int) -> Array:
        """Return x − y in one coordinate of the first group, or x + y in the second."""
        if self.plan.uses_gram:
            columns = pl.ds(self.column_block * BLOCK_SIZE, BLOCK_SIZE)
            y = _load_columns(self.block.y.exact.at[group, coordinate, columns])
        else:
            y = _load_columns(self.y.exact.at[group, coordinate])
        x = _spread_rows(self.block.get_x(group, coordinate))
        return x + y if group else x - y

    def _find_duplicates(self) -> Array:
        return _spread_rows(self.block.x_ids) == _load_columns(self.y.labels.at[0])

    def _mask(self, values: Array) -> Array:
        """Set the entries between different segments to 0."""
        if not self.plan.has_segments:
            return values
        is_inside = _spread_rows(self.block.x_segments) == _load_columns(self.y.labels.at[1])
        return jnp.where(is_inside, values, 0)

    def _apply_weights(self, h: Array) -> list[Array]:
        h = self._mask(h)
        weights = self.y.weights
        return [(h * _load_columns(weights.at[k])).sum(axis=1) for k in range(weights.shape[0])]


def _multiply_split(a_high: Any, a_low: Any, b_high: Ref, b_low: Ref) -> Array:
    def multiply(accumulator: Ref) -> Array:
        plgpu.wgmma(accumulator, a_low, b_high)  # the small terms first, which then lose least
        plgpu.wgmma(accumulator, a_high, b_low)
        plgpu.wgmma(accumulator, a_high, b_high)
        return accumulator[...]

    return pl.run_scoped(multiply, plgpu.ACC((BLOCK_SIZE, b_high.shape[1]), jnp.float32))


def _fold(count: Any, function: Callable[..., PyTree], carry: PyTree, is_unrolled: bool) -> PyTree:
    """Do `lax.fori_loop`; if `is_unrolled`, with Python's integers as indices."""
    if not is_unrolled:
        return lax.fori_loop(0, count, function, carry)
    return reduce(lambda carry, index: function(index, carry), range(count), carry)


def _create_zeros(shape: tuple[int, ...], layout: Any) -> Array:
    return plgpu.layout_cast(jnp.zeros(shape, jnp.float32), layout)


def _load_rows(ref: Ref) -> Array:
    return plgpu.load(ref, layout=_ROW, optimized=False)


def _spread_rows(vector: Array, shape: tuple[int, int] = _TILE) -> Array:
    return lax.broadcast_in_dim(vector, shape, (0,))


def _load_columns(ref: Ref) -> Array:
    return lax.broadcast_in_dim(plgpu.load(ref, layout=_COLUMN, optimized=False), _TILE, (1,))
