"""Fit k free Diracs to one measure: their start, their step sizes, and the final d²."""

from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import Array, lax
from jaxtyping import Bool, Float, PyTree, UInt32

from kdist._core.kernel_forms import remove_diagonal
from kdist._core.numerics import attach_derivative, find_first_minimum, inner
from kdist._core.sampling import draw_sample, invert_cdf
from kdist._ops import sorted_1d
from kdist._ops.cancellation import compute_fingerprints
from kdist._ops.dense import compute_pair_distance, sum_by_label
from kdist._ops.loops import compute_if, take_rows
from kdist._ops.segments import gather
from kdist._ops.top_k import assign_points
from kdist._solvers.descent import Objective, minimize
from kdist._solvers.outliers import Contraction, contract_outliers
from kdist._solvers.projections import estimate_pair
from kdist._solvers.search import MAX_TABLE_SIZE, Candidates, choose_subset
from kdist._solvers.thinning import MAX_EXACT_SIZE
from kdist.kernels import BaseKernel, Kernel, is_euclidean
from kdist.measures import Measure, create_uniform

OUTLIER_RATIO = 2.0**8
"""An outlier is brought this near, so that its part of d² does not hide other progress."""


class Compression(NamedTuple):
    """The result of `kdist.compress`.

    Attributes:
        points: `[..., k, d]`, the best iterate.
        weights: `[..., k]`, summing to 1.
        squared_distance: d² from the measure to these Diracs.
        losses: d² at the start and after each step; the last value repeats after convergence.
    """

    points: Float[Any, "... k d"]
    weights: Float[Any, "... k"]
    squared_distance: Float[Any, "..."]
    losses: Float[Any, "... steps"]


def should_sample(kernel: Kernel, size: int) -> bool:
    """Tell whether a measure of `size` points starts from a sample, and has its d² estimated."""
    return size > MAX_EXACT_SIZE and is_euclidean(kernel)


def get_sample_size(k: int) -> int:
    """Return the size of the sample from which the k starting points are chosen."""
    return min(max(4096, 8 * k), MAX_EXACT_SIZE)


def fit_diracs(
    kernel: BaseKernel,
    *measures: Measure,
    key: UInt32[Array, " 2"],
    k: int,
    may_have_outliers: bool,
    **options: PyTree,
) -> Compression:
    """Compress the first measure, from the second if there is one. Only d² has a derivative."""
    h = lax.stop_gradient(remove_diagonal(kernel))
    fixed = lax.stop_gradient((measures[0], *take_rows(measures[1:], slice(k))))
    fixed = tuple(Measure(h.project(points), weights) for points, weights in fixed)
    (mu, *init), contraction = contract_outliers(h, fixed, may_have_outliers, OUTLIER_RATIO)
    is_sampled = should_sample(kernel, len(mu.points)) and not init
    compute_distance = partial(_compute_distance, key if is_sampled else None)
    is_solved = mu.points.shape[1] == 1 and is_euclidean(kernel) and not init
    is_solved &= not any(options.values())
    pool = draw_sample(mu, key, 2**30, get_sample_size(k)) if is_sampled else mu
    if init:
        start = init[0]
        loss = compute_distance(h, mu, init[0])
    else:
        if is_solved:
            points = _compute_quantiles(mu, k)
        else:
            points, loss = _select_points(h, pool, k, options["fit_weights"])
        start, is_lossless = _create_start(mu, points)
        # The descent needs its initial d² to within a fraction of its final one, or it stops early.
        loss = compute_distance(h, mu, start) if is_solved or is_sampled else loss
        loss = jnp.where(is_lossless, 0, loss)
    diracs = start
    losses = loss[None]
    if not is_solved:
        objective = Objective(h, mu, start, _compute_radii(h, pool, start.points, contraction))
        diracs, losses = minimize(objective, loss, key, **options)
    value = losses.min()
    if contraction:
        diracs = Measure(contraction.invert(diracs.points), diracs.weights)
    if contraction or is_sampled:
        is_stale = (is_sampled & (loss > 0)) | (contraction.is_active if contraction else False)
        value = compute_if(is_stale, lambda: compute_distance(h, fixed[0], diracs), value)
        losses = jnp.where(is_stale, losses - losses.min() + value, losses)
    value = attach_derivative(value, compute_distance, kernel, measures[0], diracs)
    return Compression(diracs.points, diracs.weights, value, losses)


def _compute_distance(
    key: UInt32[Array, " 2"] | None, kernel: BaseKernel, mu: Measure, diracs: Measure
) -> Float[Array, ""]:
    """Return d²; given a `key`, an estimate where that is faster."""
    if key is not None and not sorted_1d.should_sort(kernel, *mu.points.shape):
        return estimate_pair(kernel, mu, diracs, key=key).squared_distance
    return compute_pair_distance(kernel, mu, diracs)


def _compute_quantiles(mu: Measure, k: int) -> Float[Array, "k 1"]:
    """Return the k scalars that best represent a measure under |x − y|."""
    order = jnp.argsort(mu.points[:, 0])
    levels = (jnp.arange(k, dtype=mu.weights.dtype) + 0.5) / k
    return mu.points[order[invert_cdf(mu.weights[order], levels)]]


def _select_points(
    kernel: BaseKernel, mu: Measure, k: int, distinct: bool
) -> tuple[Float[Array, "k d"], Float[Array, ""]]:
    """Return k of the measure's points, and their d² from it."""
    pool = Candidates.create(kernel, mu, None, k, distinct)
    indices = choose_subset(pool, "auto" if len(pool) <= MAX_TABLE_SIZE else "greedy")[0]
    within = jnp.sum(mu.weights * pool.potentials)
    return gather(mu.points, indices), pool.compute_distance(indices, within)


@jax.jit
def _create_start(mu: Measure, points: Float[Array, "k d"]) -> tuple[Measure, Bool[Array, ""]]:
    """Return Diracs on `points`; or `mu` itself and True, if it has fewer distinct points."""
    k = len(points)
    ids = compute_fingerprints(mu.points)
    uniform = create_uniform(points)

    def take_point(weights: Float[Array, " n"], _: None) -> tuple[Array, tuple[Array, Array]]:
        index = find_first_minimum(jnp.where(weights > 0, 0.0, 1.0))
        duplicates = jnp.where(ids == gather(ids, index), weights, 0)
        return weights - duplicates, (index, duplicates.sum())

    def merge_duplicates() -> Measure:
        firsts, masses = lax.scan(take_point, mu.weights, length=k)[1]
        merged = Measure(gather(mu.points, jnp.where(masses > 0, firsts, firsts[0])), masses)
        return optax.tree.where(masses[-1] == 0, merged, uniform)

    if len(ids) > MAX_TABLE_SIZE:  # a hash table shows that most large measures have more
        slots = jnp.where(mu.weights > 0, ids % (64 * k), 64 * k)
        is_used = jnp.zeros(64 * k, bool).at[slots].set(True, mode="drop")
        start = compute_if(is_used.sum() < k, merge_duplicates, uniform)
    else:
        start = merge_duplicates()
    return start, start.weights[-1] == 0


@jax.jit
def _compute_radii(
    kernel: BaseKernel, mu: Measure, points: Float[Array, "k d"], contraction: Contraction | None
) -> Float[Array, " k"]:
    """Return the root mean square distance from each Dirac to the points nearest to it."""
    labels = assign_points(kernel, mu, points)[0]
    k = len(points)
    gaps = mu.points - gather(points, labels)
    weights = mu.weights
    is_outlier = jnp.zeros(k, bool)
    if contraction:  # an outlier widens no other point's cell, and a Dirac on one stays there
        is_outlier = contraction.find_outliers(points)
        is_alike = contraction.find_outliers(mu.points) == gather(is_outlier, labels)
        weights = jnp.where(is_alike, weights, 0)
    spread, mass = sum_by_label(labels, jnp.stack([weights * inner(gaps, gaps), weights], 1), k).T
    # A Dirac alone in its cell takes a small radius from the other cells, or from all the Diracs.
    variance = jnp.var(points, axis=0).sum()
    default = jnp.where(spread.sum() > 0, spread.sum() / 4, variance / (16 * k))
    default = jnp.where(is_outlier, 0, default)
    return jnp.sqrt(jnp.where(spread > 0, spread / jnp.where(mass > 0, mass, 1), default))
