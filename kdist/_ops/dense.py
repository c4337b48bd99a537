"""The ops for the solvers, which hold the points of one item in one array.

Tiles and `multiply_sets` have no derivative; `dense_derivatives` gives tiles one. Outside a trace,
a product runs in several calls.
"""

from dataclasses import replace
from functools import partial, reduce
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.tree_util import Partial
from jaxtyping import Float, Int, PyTree, UInt32

from kdist._core.devices import get_step_flops
from kdist._core.indexing import ceil_div, round_to_power_of_2
from kdist._core.kernel_forms import has_gram_form
from kdist._core.numerics import dot, is_traced
from kdist._ops import sorted_1d
from kdist._ops.cancellation import choose_centres
from kdist._ops.loops import gather_rows, run_steps, split_rows, sum_terms, take_rows
from kdist._ops.matvec import compute_matvec, compute_means, compute_product
from kdist._ops.primitives import call_on_platform
from kdist._ops.problem import Problem, Product
from kdist._ops.segments import Segments, Table
from kdist._ops.tile import (
    Columns,
    Edge,
    Target,
    Tiles,
    create_edge,
    evaluate_by_definition,
    prepare_table,
)
from kdist.kernels import LOW_DIMENSION, BaseKernel, Extras, Radial, Sum
from kdist.measures import Measure
from kdist.settings import Settings

MAX_DIFFERENCE_COUNT = 4
"""Against up to this many points, differences are as fast as a Gram matrix."""


def count_flops(entry_count: float, dim: int, column_count: int = 1) -> float:
    """Estimate the operations to evaluate and weight `entry_count` entries of a kernel matrix."""
    return 2.0 * entry_count * (dim + column_count + 12)


class _ByDefinition(Sum):
    """A kernel whose tiles take differences."""


def adapt_kernel(kernel: BaseKernel, dim: int, count: int) -> BaseKernel:
    """Return the fastest form of `kernel` for tiles that have only `count` rows or columns."""
    is_narrow = dim > LOW_DIMENSION and count <= MAX_DIFFERENCE_COUNT
    return _ByDefinition(1.0, (kernel,)) if is_narrow and isinstance(kernel, Radial) else kernel


class Points(NamedTuple):
    """Points with what tiles need of each. Every leaf has one row for each point."""

    values: Float[Array, "n d"]
    ids: UInt32[Array, " n"]
    norms: Float[Array, " n"]
    coordinates: tuple[Array, ...]
    extras: Extras


def choose_centre(mu: Measure) -> Float[Array, " d"]:
    """Return an origin for `embed_points` near the points of `mu`."""
    segments = Segments.create_dense(mu.points, mu.weights[:, None])
    return choose_centres(segments, segments).gather(jnp.int32(0))


@jax.jit
def embed_points(
    kernel: BaseKernel, points: Float[Array, "n d"], centre: Float[Array, " d"]
) -> Points:
    """Prepare points for `compute_tile`. The two sets of a tile need the same `centre`."""
    _, projected, ids = prepare_table(kernel, points)
    edge = create_edge(kernel, jnp.zeros((1, 0)), projected[None], ids[None], centre[None])
    return Points(points, *take_rows(edge[1:], 0))


def compute_tile(kernel: BaseKernel, x: Points, y: Points) -> Float[Array, "n m"]:
    """Return h for all pairs."""
    if has_gram_form(kernel):
        return _evaluate_batch(kernel, *take_rows((x, y), None))[0]
    if len(x.values) > len(y.values):  # the loops are far faster with the short side first
        return compute_tile(kernel, y, x).T
    return evaluate_by_definition(kernel, x.values, y.values)


def create_tiles(
    kernel: BaseKernel, target: Target, x: Points, y: Points
) -> tuple[Tiles, Edge, Columns]:
    """Return `Tiles` and the operands of its methods, for leaves with a leading axis."""
    dim = x.values.shape[2]
    x_table, y_table = (Table(s.values.reshape(-1, dim), s.values, s.ids) for s in (x, y))
    rows, columns = (
        Edge(jnp.arange(s.ids.size, dtype=jnp.int32).reshape(s.ids.shape), *s[1:]) for s in (x, y)
    )
    tiles = Tiles(kernel, target, x_table, y_table, x.values[:, 0])
    return tiles, rows, tiles.pair(rows, columns)


def _evaluate_tiles(kernel: BaseKernel, x: Points, y: Points) -> Float[Array, "b n m"]:
    """Do `compute_tile` for leaves with a leading axis."""
    settings = Settings.get_current()

    def evaluate(platform: str, kernel: BaseKernel, *sets: Points) -> Array:
        tiles, rows, columns = create_tiles(kernel, Target.create(platform, settings), *sets)
        return tiles.evaluate(rows, columns)

    like = jnp.zeros((*x.ids.shape, y.ids.shape[1]), x.values.dtype)
    return call_on_platform(evaluate, like, kernel, x, y)


_evaluate_batch = jax.custom_batching.custom_vmap(_evaluate_tiles)


@_evaluate_batch.def_vmap
def _(size: int, is_batched: list[PyTree], *arguments: PyTree) -> tuple[Array, bool]:
    if [any(jax.tree.leaves(tree)) for tree in is_batched] != [False, True, True]:
        axes = jax.tree.map(lambda has_axis: 0 if has_axis else None, tuple(is_batched))
        return jax.vmap(_evaluate_tiles, axes)(*arguments), True

    # In one batch of tiles, only the rows that have cancelled are recomputed.
    def merge_axes(leaf: Array, has_axis: bool) -> Array:
        return lax.collapse(leaf if has_axis else lax.broadcast(leaf, (size,)), 0, 2)

    sets = jax.tree.map(merge_axes, arguments[1:], tuple(is_batched[1:]))
    tiles = _evaluate_batch(arguments[0], *sets)
    return tiles.reshape(size, -1, *tiles.shape[1:]), True


def multiply_sets(
    kernel: BaseKernel,
    x: Float[Array, "n d"] | None,
    y: Float[Array, "m d"],
    weights: Float[Array, "m k"],
    *,
    with_gradient: bool = False,
    is_triangular: bool = False,
    tolerances: Float[Array, " n"] | None = None,
) -> Product:
    """Return Σ_j h(x_i, y_j) W_jk, with the options of a `Problem`. x defaults to y."""
    columns = Segments.create_dense(y, weights)
    rows = columns if x is None else Segments.create_dense(x, x[:, :1])
    options = jnp.int32(0), 1, with_gradient, is_triangular, tolerances
    problem = Problem(kernel, rows, None if x is None else columns, *options)
    flop_count = count_flops(len(rows.rows) * len(y), y.shape[1], weights.shape[1])
    if is_traced(problem):
        return compute_product(problem)
    share_count = round_to_power_of_2(int(flop_count / get_step_flops() / 4) + 1)
    problem = replace(problem, share_count=share_count)
    products = run_steps(Partial(_multiply_share, problem), share_count)
    return reduce(partial(jax.tree.map, jnp.add), products)


def _multiply_share(problem: Problem, share: Int[Array, ""]) -> Product:
    return compute_product(replace(problem, share=share))


def multiply_pool(kernel: BaseKernel, pool: Measure) -> Float[Array, "n k"]:
    """Return the sums of `multiply_sets` at the points of `pool`, by sorting if that is faster."""
    if sorted_1d.should_sort(kernel, *pool.points.shape):
        return sorted_1d.compute_sorted_potentials(*pool)
    return multiply_sets(kernel, None, pool.points, pool.weights).sums


def compute_potentials(
    kernel: BaseKernel, mu: Measure, points: Float[Array, "m d"] | None = None
) -> Float[Array, " m"]:
    """Return the mean of h from `mu` to each of `points`; by default, to its own."""
    weights = mu.weights[:, None]
    if not is_traced((kernel, mu, points)):
        return multiply_sets(kernel, points, mu.points, weights).sums[:, 0]
    y = Segments.create_dense(mu.points, weights)
    x = y if points is None else Segments.create_dense(points, points[:, :1])
    return compute_matvec(kernel, x, y)[:, 0]


def compute_pair_distance(kernel: BaseKernel, mu: Measure, nu: Measure) -> Float[Array, ""]:
    """Return d² between two valid measures."""
    points = jnp.concatenate([mu.points, nu.points])
    weights = jnp.concatenate([mu.weights, -nu.weights])
    if sorted_1d.should_sort(kernel, *points.shape):
        mean = sorted_1d.sum_sorted_distances(points, weights)
    elif is_traced((kernel, points, weights)):
        mean = compute_means(kernel, Segments.create_dense(points, weights[:, None]))[0, 0, 0]
    else:
        product = multiply_sets(kernel, None, points, weights[:, None], is_triangular=True)
        mean = jnp.sum(weights * product.sums[:, 0])
    return jnp.where(mean > 0, 0, -mean / 2)


@jax.jit(static_argnums=2)
def sum_by_label(
    labels: Int[Array, " n"], values: Float[Array, "n ..."], count: int
) -> Float[Array, "count ..."]:
    """Sum the values under each of `count` labels, in a fixed order on every device."""
    block_count = ceil_div(len(labels), min(4096, max(8, 2**22 // count)))
    blocks = split_rows((labels, values), block_count, mode="constant")
    return sum_terms(
        Partial(_sum_block, jnp.arange(count, dtype=labels.dtype), blocks), block_count
    )


def _sum_block(ids: Int[Array, " count"], blocks: tuple[Array, Array], index: Array) -> Array:
    def multiply(labels: Int[Array, " n"], values: Float[Array, "n ..."]) -> Array:
        return dot((ids[:, None] == labels[None]).astype(values.dtype), values)

    def scatter(labels: Int[Array, " n"], values: Float[Array, "n ..."]) -> Array:
        return jax.ops.segment_sum(values, labels, len(ids))

    if len(ids) <= 128:
        return multiply(*gather_rows(blocks, index))
    # Only on a CPU does a scatter add in a fixed order.
    return lax.platform_dependent(*gather_rows(blocks, index), cpu=scatter, default=multiply)
