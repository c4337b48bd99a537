"""The fused kernel matrix-vector product for Hopper GPUs: its operands and its launches.

XLA gathers, centres and splits the points. `kernel_mosaic_gpu` does the rest. Segments need no
padding: a block of rows visits the blocks of columns that any of its segments touches.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Float, Int

from kdist._core.indexing import ceil_div, round_up
from kdist._core.kernel_forms import Stack
from kdist._core.numerics import inner, normalize_rows
from kdist._ops import kernel_mosaic_gpu
from kdist._ops.cancellation import Centres, choose_centres, get_threshold
from kdist._ops.kernel_mosaic_gpu import BLOCK_SIZE, CHUNK_SIZE, Operand, Plan
from kdist._ops.problem import Problem, Product
from kdist._ops.profile_mosaic_gpu import Profile, UnsupportedProfileError
from kdist._ops.segments import Segments, gather
from kdist._ops.tile import Target, prepare_table
from kdist.kernels import LOW_DIMENSION, Geodesic, GramKernel, Radial
from kdist.settings import BYTES_PER_ENTRY

MAX_DIMENSION, MAX_WEIGHT_COLUMNS = 4096, 8

MIN_GRID_SIZE = 512
"""About the concurrent thread blocks of an H100. A smaller grid is divided along its columns."""

MIN_PART_SIZE = 2
"""The minimum number of column blocks in each part of such a grid."""


def is_interpreter_active() -> bool:
    """Tell whether Pallas interprets kernels, in which case even an empty one has effects."""
    launch = plgpu.kernel(lambda _: None, out_type=jax.ShapeDtypeStruct((1,), jnp.float32))
    return bool(jax.make_jaxpr(launch)().effects)


def compute_matvec(problem: Problem, target: Target, *, is_interpreted: bool) -> Product | None:
    """Compute the problem's share of the product, or return None if it is not supported."""
    kernel, x, y = problem.kernel, problem.x, problem.columns
    dim, column_count = x.table.shape[1], y.weights.shape[1]
    if not isinstance(kernel, Radial | Geodesic) or x.table.dtype != jnp.float32:
        return None
    if dim > MAX_DIMENSION or column_count > MAX_WEIGHT_COLUMNS or isinstance(kernel, Stack):
        return None
    try:
        profiles = _translate_profiles(kernel, problem.with_gradient, is_interpreted)
    except UnsupportedProfileError:
        return None
    centres = choose_centres(x, y)
    plan = Plan(
        *profiles,
        dim=dim,
        threshold=get_threshold(kernel, dim, is_typical=centres.is_typical),
        max_r2=kernel.farthest,
        has_segments=len(x) > 1,
        is_triangular=problem.is_triangular,
        with_gradient=problem.with_gradient,
    )

    # One launch takes a range of rows, so that the gathered points fit the memory limit.
    bytes_per_row = 4 * round_up(dim, CHUNK_SIZE) * (2 + problem.with_gradient * column_count)
    max_row_count = max(BYTES_PER_ENTRY * target.tile_size**2 // bytes_per_row, BLOCK_SIZE)
    launch_count = ceil_div(x.layout.size, max_row_count * problem.share_count)
    row_count = round_up(ceil_div(x.layout.size, launch_count * problem.share_count), BLOCK_SIZE)
    margin = round_up(x.layout.max_length, BLOCK_SIZE)
    padded_size = row_count * launch_count * problem.share_count
    max_part_count = y.layout.max_length // (MIN_PART_SIZE * BLOCK_SIZE)
    grid_row_count = min(MIN_GRID_SIZE * BLOCK_SIZE, max_row_count)
    part_count = max(min(grid_row_count // row_count, max_part_count), 1)
    rows = _Source.create(kernel, centres, x)
    if problem.y is not None:
        columns = _Source.create(kernel, centres, y).gather(0, round_up(y.layout.size, BLOCK_SIZE))

    def launch(index: Array, product: Product) -> Product:
        first_row = (index * problem.share_count + problem.share) * row_count
        bounds = _find_column_blocks(problem, rows.segment_ids, first_row, row_count)
        if problem.y is None:  # the rows lie within the columns, and are gathered once
            size = min(row_count + 2 * margin, padded_size)
            start = jnp.clip(first_row - margin, 0, padded_size - size)
            window = rows.gather(start, size)
            bounds = jnp.clip(bounds - start // BLOCK_SIZE, 0, size // BLOCK_SIZE)
            arguments = window, window, (first_row - start) // BLOCK_SIZE
        else:
            arguments = rows.gather(first_row, row_count), columns, jnp.int32(0)
        result = kernel_mosaic_gpu.launch(plan, *arguments, _divide_ranges(bounds, part_count))
        update = partial(lax.dynamic_update_slice_in_dim, start_index=first_row, axis=0)
        return jax.tree.map(update, product, result)

    product = jax.tree.map(
        lambda array: jnp.zeros((padded_size, *array.shape[1:]), array.dtype),
        problem.create_zeros(),
    )
    product = lax.fori_loop(0, launch_count, launch, product, unroll=launch_count == 1)
    sums, gradient = jax.tree.map(lambda a: x.layout.clear_padding(a[: x.layout.size]), product)
    if gradient is not None and isinstance(kernel, Geodesic):
        pull_back = jax.vjp(normalize_rows, x.gather_points())[1]
        (gradient,) = jax.vmap(pull_back, 1, 1)(gradient)
    return Product(sums, gradient)


def _translate_profiles(
    kernel: GramKernel, with_gradient: bool, is_interpreted: bool
) -> tuple[Profile, Profile]:
    """Return h as a function of a Gram tile's r², and of the squares that differences give."""

    def translate(function: Callable[..., Array], input_count: int) -> Profile:
        def evaluate(*squares: Array) -> Sequence[Array]:
            if not with_gradient:
                return [function(*squares)]
            h, derivatives = jax.value_and_grad(function, range(input_count))(*squares)
            return [h, *derivatives]

        return Profile(evaluate, input_count, is_interpreted=is_interpreted)

    profile = translate(lambda r2: kernel.from_squared(r2, (), ()), 1)
    return profile, translate(kernel.from_chords, 2) if isinstance(kernel, Geodesic) else profile


class _Source(NamedTuple):
    """Segments, with what all launches need to gather their operands."""

    kernel: GramKernel
    centres: Centres
    segments: Segments
    segment_ids: Int[Array, " n"]
    fingerprints: Int[Array, " v"]

    @classmethod
    def create(cls, kernel: GramKernel, centres: Centres, segments: Segments) -> _Source:
        table = segments.prepared or prepare_table(kernel, segments.table)
        fingerprints = table.ids.astype(jnp.int32)
        return cls(kernel, centres, segments, segments.layout.get_segment_ids(), fingerprints)

    def gather(self, start: Array | int, size: int) -> Operand:
        """Gather `size` entries. Padding repeats a point, with weight 0 and no segment."""
        segments = self.segments
        entries = start + jnp.arange(size, dtype=jnp.int32)
        segment_ids = gather(self.segment_ids, entries)
        clipped = jnp.minimum(entries, gather(segments.layout.stops, segment_ids) - 1)
        weights = jnp.where((entries == clipped)[None], gather(segments.weights, clipped).T, 0)
        # Without a barrier, XLA computes each index again for every coordinate.
        rows, centre_rows = lax.optimization_barrier(
            (gather(segments.rows, clipped), gather(self.centres.rows, segment_ids))
        )
        labels = gather(self.fingerprints, rows), jnp.where(entries == clipped, segment_ids, -1)
        points, centres = gather(segments.table, rows), gather(self.centres.table, centre_rows)
        embedded = jax.vmap(self.kernel.embed)(points[:, None], centres)[:, 0]
        exact = (
            [embedded, normalize_rows(points)] if isinstance(self.kernel, Geodesic) else [points]
        )
        split = _split_points(embedded) if points.shape[1] > LOW_DIMENSION else (None,) * 3
        return Operand(jnp.stack(exact).mT, weights, jnp.stack(labels), *split)


def _split_points(points: Float[Array, "n d"]) -> tuple[Array, Array, Array]:
    """Return the `sizes`, `high` and `low` of an `Operand`."""
    # A power of 2 for each row brings its norm to about 2**14, near the top of float16's range.
    norms = inner(points, points)
    exponents = jnp.frexp(norms)[1] // 2 - 14
    scaled = points * jnp.ldexp(1.0, -exponents)[:, None]
    scaled = jnp.pad(scaled, ((0, 0), (0, -scaled.shape[1] % CHUNK_SIZE)))
    high = lax.reduce_precision(scaled, 5, 10)  # XLA may remove a pair of casts
    sizes = jnp.stack([norms, jnp.ldexp(1.0, exponents)])
    return sizes, high.astype(jnp.float16), (scaled - high).astype(jnp.float16)


def _find_column_blocks(
    problem: Problem, segment_ids: Int[Array, " n"], first_row: Array, row_count: int
) -> Int[Array, "2 b"]:
    """Return the start and the stop of the blocks of columns that each block of rows needs."""
    x, y = problem.x.layout, problem.columns.layout
    starts = first_row + jnp.arange(0, row_count, BLOCK_SIZE, dtype=jnp.int32)
    first, last = (gather(segment_ids, starts + offset) for offset in (0, BLOCK_SIZE - 1))
    first_blocks = (starts if problem.is_triangular else gather(y.starts, first)) // BLOCK_SIZE
    stop_blocks = (gather(y.stops, last) + (BLOCK_SIZE - 1)) // BLOCK_SIZE
    is_padding = (first == last) & (starts >= gather(x.stops, first))
    return jnp.stack([first_blocks, jnp.where(is_padding, first_blocks, stop_blocks)])


def _divide_ranges(bounds: Int[Array, "2 b"], part_count: int) -> Int[Array, "2 parts b"]:
    """Cut each range into `part_count` ranges of about the same length."""
    starts, stops = bounds[:, None]
    sizes = (stops - starts + (part_count - 1)) // part_count
    cuts = jnp.minimum(starts + sizes * jnp.arange(part_count + 1, dtype=jnp.int32)[:, None], stops)
    return jnp.stack([cuts[:-1], cuts[1:]])
