"""The means of a kernel between and within the measures of each item, as programs on the ops."""

from dataclasses import replace

import jax
import jax.numpy as jnp
from jax import Array
from jaxtyping import Float

from kdist._ops import sorted_1d
from kdist._ops.matvec import Share, compute_matvec, compute_means, compute_product
from kdist._ops.problem import Problem
from kdist._ops.segments import Layout, Segments, gather
from kdist.kernels import BaseKernel


def compute_joint_means(
    kernel: BaseKernel,
    pairs: Segments,
    *,
    share: Share,
    unbiased: tuple[bool, bool],
    is_signed: bool,
) -> Float[Array, "s 3"]:
    """Return the means of h between μ and ν, within μ and within ν, from one segment for both.

    If `is_signed`, return those of μ − ν and the zero measure, which have the same d² and need one
    column of weights.
    """
    if is_signed:
        means = compute_means(kernel, _subtract_measures(pairs), share=share)[:, 0]
        return jnp.pad(means, ((0, 0), (1, 1)))
    matrix = compute_means(kernel, pairs, share=share)
    within = jnp.diagonal(matrix, axis1=1, axis2=2)
    within += _compute_bias(kernel, pairs, within, unbiased, share)
    return jnp.concatenate([matrix[:, 0, 1:], within], axis=1)


def compute_sorted_means(
    kernel: BaseKernel, pairs: Segments, *, share: Share, unbiased: tuple[bool, bool]
) -> Float[Array, "s 3"]:
    """Return three terms with the d² of `compute_joint_means`, by sorting scalars."""
    bias = jnp.zeros((len(pairs), 2), pairs.table.dtype)
    if any(unbiased):
        bias += _compute_bias(kernel, pairs, _sum_sorted(pairs), unbiased, share)
    return jnp.concatenate([-_sum_sorted(_subtract_measures(pairs)) / 2, bias], axis=1)


def compute_within_mean(
    kernel: BaseKernel, mu: Segments, *, share: Share, unbiased: bool, by_sorting: bool
) -> Float[Array, "s 1"]:
    """Return the mean of h over pairs from μ; if `unbiased`, over pairs of different rows."""
    means = _sum_sorted(mu) if by_sorting else compute_means(kernel, mu, share=share)[:, 0]
    return means + _compute_bias(kernel, mu, means, (unbiased,), share)


def compute_cross_mean(
    kernel: BaseKernel, mu: Segments, nu: Segments, *, share: Share
) -> Float[Array, "s 1"]:
    """Return the mean of h between μ and ν."""
    if len(mu) == len(nu):
        return compute_means(kernel, mu, nu, share)[:, 0]
    single, many = sorted((mu, nu), key=len)
    return many.layout.sum(many.weights * _multiply_by_one_set(kernel, many, single, share))


def compute_potential(
    kernel: BaseKernel, mu: Segments, points: Segments, *, share: Share
) -> Float[Array, "s m"]:
    """Return the mean of h from μ to each point, with 0 after the end of a ragged set."""
    if len(points) < len(mu):
        points = points.repeat(len(mu))
    multiply = compute_matvec if len(points) == len(mu) else _multiply_by_one_set
    return points.layout.pad(multiply(kernel, points, mu, share)[:, 0])


def compute_self_potential(
    kernel: BaseKernel, mu: Segments, *, share: Share
) -> Float[Array, "s m"]:
    """Do `compute_potential` at the points of μ, which are gathered once. It has no derivative."""
    product = compute_product(Problem(kernel, mu, None, jnp.int32(share.index), share.count))
    return mu.layout.pad(product.sums[:, 0])


def _multiply_by_one_set(
    kernel: BaseKernel, x: Segments, y: Segments, share: Share
) -> Float[Array, "n 1"]:
    """Return `compute_matvec` against y's only segment, for each of x's entries or table rows."""
    count = len(x.table)
    if count >= x.layout.size or not kernel.is_builtin:  # whose domain may exclude unused rows
        return compute_matvec(
            kernel, replace(x, layout=Layout.create_dense(1, x.layout.size)), y, share
        )
    rows = jnp.arange(count, dtype=jnp.int32)
    table = replace(x, rows=rows, weights=x.weights[:count], layout=Layout.create_dense(1, count))
    return gather(compute_matvec(kernel, table, y, share), x.rows)


def _sum_sorted(sets: Segments) -> Float[Array, "s k"]:
    """Return Σ w_i w_j |z_i − z_j| within each set of scalars, for each column of weights."""
    points, weights = sets.layout.pad(sets.gather_points()), sets.layout.pad(sets.weights)
    return jax.vmap(jax.vmap(sorted_1d.sum_sorted_distances, (None, 1)))(points, weights)


def _subtract_measures(pairs: Segments) -> Segments:
    return pairs.with_weights(pairs.weights[:, :1] - pairs.weights[:, 1:])


def _compute_bias(
    kernel: BaseKernel,
    sets: Segments,
    within: Float[Array, "s k"],
    unbiased: tuple[bool, ...],
    share: Share,
) -> Float[Array, "s k"] | int:
    """Return what the `unbiased` means gain if each row's pair with itself is left out."""
    if not any(unbiased):
        return 0
    weights = sets.weights
    # 1 − Σ a² would cancel where one weight is nearly 1, so that weight follows from the others.
    small = jnp.where(weights > 0.5, 0, weights).T
    small_mass, small_squares = jnp.hsplit(sets.layout.sum(jnp.vstack([small, small**2]).T), 2)
    squares = small_squares + (1 - small_mass) ** 2
    mass = small_mass * (2 - small_mass) - small_squares
    bias = within * squares
    if not kernel.is_builtin:
        points = sets.gather_points()
        diagonal = jax.vmap(kernel)(points, points)
        bias -= sets.layout.sum(weights**2 * diagonal[:, None]) / share.count
    bias = jnp.where(mass > 0, bias / jnp.where(mass > 0, mass, 1), jnp.nan)
    return jnp.where(jnp.array([unbiased]), bias, 0)
