"""The mean product of two doubly centred kernel matrices: by tiles, or by sorting scalars.

Both variables have the same rows. `mask` is 1 for a row, and 0 for padding.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.tree_util import Partial
from jaxtyping import Bool, Float, Int, PyTree, UInt32

from kdist._core.indexing import ceil_div
from kdist._core.kernel_forms import (
    evaluate_terms,
    group_kernels,
    has_gram_form,
    remove_diagonal,
    split_kernel,
)
from kdist._core.numerics import dot, get_tolerance, partial_jvp, sum_rows
from kdist._core.sampling import shuffle_indices
from kdist._core.types import AnyArray, Namespace
from kdist._ops import sorted_1d
from kdist._ops.dense import (
    Points,
    choose_centre,
    compute_potentials,
    count_flops,
    embed_points,
)
from kdist._ops.dense_derivatives import compute_differentiable_tile
from kdist._ops.loops import choose_block_size, gather_rows, map_blocks, split_rows, stack_terms
from kdist._ops.segments import gather
from kdist._solvers.maximum import Ranking, fit_scales, list_kernels, merge_passes, rank_statistics
from kdist.kernels import BaseKernel
from kdist.measures import Measure
from kdist.progress import track
from kdist.settings import get_tile_size


class _Centred(NamedTuple):
    """A variable's matrix h_ij − offset_i − offset_j for each of k kernels. Its rows sum to 0."""

    kernel: BaseKernel
    points: Points
    offsets: list[Float[Array, " n"]]

    @classmethod
    def create(cls, kernel: BaseKernel, x: Measure, offsets: list[Array]) -> _Centred:
        constant = lax.stop_gradient(x)
        points = embed_points(lax.stop_gradient(kernel), constant.points, choose_centre(constant))
        return cls(kernel, points._replace(values=x.points), offsets)

    @property
    def tile_size(self) -> int:
        """The side of a tile. An entry that is computed by the definition may hold d numbers."""
        size = get_tile_size() // 2
        dim = self.points.values.shape[1]
        return size if has_gram_form(self.kernel) else min(size, max(32, int(2 * size / dim**0.5)))

    @jax.jit
    def compute_tiles(self, rows: Int[Array, " i"], columns: Int[Array, " j"]) -> list[Array]:
        x, y = gather_rows(self.points, rows), gather_rows(self.points, columns)
        tiles = evaluate_terms(self.kernel, partial(compute_differentiable_tile, x=x, y=y))
        return [
            h - gather(offsets, rows)[:, None] - gather(offsets, columns)[None]
            for h, offsets in zip(tiles, self.offsets, strict=True)
        ]


def compute_offsets(
    row_sums: Float[AnyArray, " n"], mask: Float[AnyArray, " n"], unbiased: bool
) -> PyTree:
    """Return the offsets that centre a matrix with h_ii = 0; if `unbiased`, off its diagonal."""
    count = mask.sum()
    return (row_sums - (row_sums * mask).sum() / (2 * (count - unbiased))) / (count - 2 * unbiased)


def _compute_all_offsets(unbiased: bool, kernel: BaseKernel, x: Measure) -> list[Array]:
    potentials = (compute_potentials(h, x) for h in split_kernel(kernel))
    return [compute_offsets(row_sums, x.weights, unbiased) for row_sums in potentials]


def _count_pairs(count: PyTree, unbiased: bool) -> PyTree:
    return count * (count - 3.0 * unbiased)


def compute_covariances(
    kernels: Sequence[BaseKernel], x: Measure, y: Measure, *, unbiased: bool
) -> Float[Array, " 3"]:
    """Return the squared covariance and the two variances. The weights are the `mask`."""
    return _compute_covariances(unbiased, list(map(remove_diagonal, kernels)), [x, y])


def _average_products(
    unbiased: bool, primals: PyTree, kernels: list[BaseKernel], variables: list[Measure]
) -> Float[Array, " 3"]:
    """Do `compute_covariances`, with the offsets of the same arguments in `primals`."""
    offsets = [_compute_all_offsets(unbiased, *pair) for pair in zip(*primals, strict=True)]
    a, b = (_Centred.create(*parts) for parts in zip(kernels, variables, offsets, strict=True))
    mask = variables[0].weights
    return _sum_products(a, b, mask, unbiased) / _count_pairs(mask.sum(), unbiased)


@partial(jax.custom_jvp, nondiff_argnums=(0,))
def _compute_covariances(
    unbiased: bool, kernels: list[BaseKernel], variables: list[Measure]
) -> Float[Array, " 3"]:
    return _average_products(unbiased, (kernels, variables), kernels, variables)


@partial(_compute_covariances.defjvp, symbolic_zeros=True)
def _(unbiased: bool, primals: PyTree, tangents: PyTree) -> tuple[Array, Array]:
    # The offsets' tangents would meet rows that sum to 0, and so are left out.
    def average(kernels: list[BaseKernel], variables: list[Measure]) -> PyTree:
        return _average_products(unbiased, primals, kernels, variables), None

    return partial_jvp(average, primals, tangents)[:2]


def permute_rows(
    kernels: Sequence[BaseKernel],
    x: Measure,
    y: Measure,
    *,
    key: UInt32[Array, " 2"],
    unbiased: bool,
    permutations: int,
) -> tuple[Float[Array, ""], Ranking, list[Float[Array, " s"]]]:
    """Permute y's rows. Return the first kernel's statistic, the ranking, and both scales."""
    kernels, x, y = lax.stop_gradient((kernels, x, y))
    scales, matrices = [], []
    for kernel, variable in zip(kernels, (x, y), strict=True):
        scales.append(fit_scales(kernel, key, variable))
        terms = list(map(remove_diagonal, list_kernels(kernel, scales[-1])))
        matrices.append(
            [
                _Centred.create(h, variable, _compute_all_offsets(unbiased, h, variable))
                for h in group_kernels(terms)
            ]
        )
    size, dim = y.points.shape
    count = x.weights.sum()
    pass_count = ceil_div(permutations, max(8 * get_tile_size() ** 2 // size, 1))
    indices = jnp.arange(-1, ceil_div(permutations, pass_count))  # −1 is the observed order
    term = Partial(_run_pass, [*zip(*matrices, strict=True)], x.weights, key, indices, unbiased)
    flop_count = count_flops(size**2, dim) * len(indices) * len(terms)
    values = merge_passes(stack_terms(term, pass_count, flop_count), permutations)
    ranking = rank_statistics(values, 4 * get_tolerance(values.dtype) * abs(values).max(axis=0))
    return count * values[0, 0] / _count_pairs(count, unbiased), ranking, scales


def _run_pass(
    pairs: list[tuple[_Centred, _Centred]],
    mask: Float[Array, " n"],
    key: UInt32[Array, " 2"],
    indices: Int[Array, " p"],
    unbiased: bool,
    index: Int[Array, ""],
) -> Float[Array, "p k"]:
    indices = jnp.where(indices < 0, -1, indices + index * (len(indices) - 1))
    orders = _draw_orders(key, indices, mask)
    return jnp.hstack([_sum_products(a, b, mask, unbiased, orders) for a, b in pairs])


@jax.jit
def _draw_orders(
    key: UInt32[Array, " 2"], indices: Int[Array, " p"], mask: Float[Array, " n"]
) -> Int[Array, "p n"]:
    rows = jnp.arange(len(mask), dtype=jnp.int32)
    count = mask.sum().astype(jnp.int32)
    shuffle = partial(shuffle_indices, key, positions=jnp.minimum(rows, count - 1), count=count)
    return jnp.where(indices[:, None] < 0, rows[None], jax.vmap(shuffle)(indices))


def _sum_products(
    a: _Centred,
    b: _Centred,
    mask: Float[Array, " n"],
    unbiased: bool,
    orders: Int[Array, "p n"] | None = None,
) -> Array:
    """Return ΣAB, ΣAA and ΣBB; or ΣAB `[p, k]` with the rows of B in each of the `orders`."""
    size = len(mask)
    dims = [matrix.points.values.shape[1] for matrix in (a, b)]
    block_size = choose_block_size(
        size, min(a.tile_size, b.tile_size) // (1 + (orders is not None))
    )
    count = ceil_div(size, block_size)
    rows = jnp.arange(size, dtype=jnp.int32)
    table = None
    blocks = split_rows(rows, count, block_size), split_rows(mask, count, block_size, "constant")
    if orders is not None and dims[1] > 16 and size <= 4 * b.tile_size:
        table = b.compute_tiles(rows, rows)  # whose entries are cheaper to look up than to compute
    function = Partial(_sum_tile_products, a, b, table, blocks, jnp.array(unbiased), orders)
    flop_count = count_flops(block_size**2, sum(dims)) * (1 if orders is None else len(orders))
    pairs = jnp.asarray(np.transpose(np.triu_indices(count)), jnp.int32)
    return sum_rows(jnp.moveaxis(map_blocks(function, pairs, flop_count), 0, -1))


def _sum_tile_products(
    a: _Centred,
    b: _Centred,
    table: list[Float[Array, "n n"]] | None,
    blocks: tuple[Array, Array],
    unbiased: Bool[Array, ""],
    orders: Int[Array, "p n"] | None,
    pair: Int[Array, " 2"],
) -> Array:
    (rows, columns), (row_mask, column_mask) = gather_rows(blocks, pair)
    counts = jnp.where(pair[0] == pair[1], 1, 2) * row_mask[:, None] * column_mask[None]
    counts = jnp.where(unbiased & (rows[:, None] == columns[None]), 0, counts)

    def sum_tile(values: Float[Array, "i j"]) -> Array:
        return dot(sum_rows(values), jnp.ones_like(row_mask))

    left = a.compute_tiles(rows, columns)
    if orders is None:
        (u,) = left
        (v,) = b.compute_tiles(rows, columns)
        return jnp.stack([sum_tile(counts * product) for product in (u * v, u * u, v * v)])
    left = [counts * u for u in left]

    def sum_permuted(order: Int[Array, " n"]) -> Float[Array, " k"]:
        i, j = gather(order, rows), gather(order, columns)
        right = [gather(gather(h, i).T, j).T for h in table] if table else b.compute_tiles(i, j)
        return jnp.stack([sum_tile(u * v) for u, v in zip(left, right, strict=True)])

    return lax.map(sum_permuted, orders)


def _sort_variable(xp: Namespace, values: Float[AnyArray, " n"]) -> PyTree:
    """Return the order of scalars, them in that order and centred, and the row sums of h."""
    order = xp.argsort(values).astype(np.int32)
    ascending = xp.take(values, order)
    ascending = ascending - ascending[len(values) // 2]
    return order, ascending, sorted_1d.compute_row_sums(xp, ascending)


def _centre_product(
    xp: Namespace, total: PyTree, a: Float[AnyArray, " n"], b: Float[AnyArray, " n"], unbiased: bool
) -> PyTree:
    """Return the mean of AB, from the `total` of the uncentred products and the row sums."""
    offsets = compute_offsets(a, xp.ones_like(a), unbiased)
    return (total - 2 * xp.sum(offsets * b)) / _count_pairs(float(len(a)), unbiased)


def compute_sorted_covariances(
    xp: Namespace,
    x: Float[AnyArray, " n"],
    y: Float[AnyArray, " n"],
    unbiased: bool,
    map_jobs: Callable = map,
) -> PyTree:
    """Do `compute_covariances` for two scalar variables under `Energy()`, in n log n."""
    (x_order, x, a), (y_order, y, b) = map_jobs(partial(_sort_variable, xp), (x, y))
    ranks = xp.take(sorted_1d.invert_permutation(xp, y_order), x_order)
    total = sorted_1d.sum_distance_products(xp, x, xp.take(y, ranks), ranks, map_jobs)
    variances = [
        _centre_product(xp, 2.0 * len(z) * xp.sum((z - z.mean()) ** 2), sums, sums, unbiased)
        for z, sums in ((x, a), (y, b))
    ]
    return xp.stack([_centre_product(xp, total, a, xp.take(b, ranks), unbiased), *variances])


def permute_sorted_rows(
    x: Float[np.ndarray, " n"],
    y: Float[np.ndarray, " n"],
    key: UInt32[np.ndarray, " 2"],
    unbiased: bool,
    permutations: int,
) -> Float[np.ndarray, " 2"]:
    """Do `permute_rows` for two scalar variables under `Energy()`, on the host."""
    (x_order, x, a), (y_order, y, b) = _sort_variable(np, x), _sort_variable(np, y)

    def compute_statistic(ranks: Int[np.ndarray, " n"]) -> float:
        total = sorted_1d.sum_distance_products(np, x, y[ranks], ranks)
        return len(x) * float(_centre_product(np, total, a, b[ranks], unbiased))

    ranks = sorted_1d.invert_permutation(np, y_order)[x_order]
    rng = np.random.default_rng(key)
    observed = compute_statistic(ranks)
    steps = track(range(permutations), permutations)
    threshold = observed - 1e-12 * a.mean() * b.mean() / len(x)
    count = sum(compute_statistic(rng.permutation(ranks)) >= threshold for _ in steps)
    return np.array([observed, count])
