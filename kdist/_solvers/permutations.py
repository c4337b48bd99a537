"""The statistic of energy tests under random relabellings.

Each method here returns a row of statistics for the observed labelling, and then for a permutation
for each of `indices`.
"""

from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.tree_util import Partial
from jaxtyping import Bool, Float, Int, Integer, PyTree, UInt32

from kdist._core.indexing import ceil_div
from kdist._core.kernel_forms import group_kernels, remove_diagonal, split_kernel
from kdist._core.numerics import compute_gram, dot, get_tolerance, one_minus_exp
from kdist._core.sampling import shuffle_indices
from kdist._ops import sorted_1d
from kdist._ops.dense import count_flops, multiply_pool, multiply_sets
from kdist._ops.loops import compute_if, iterate, split_rows, stack_terms, take_rows
from kdist._ops.matvec import compute_product
from kdist._ops.problem import Problem
from kdist._ops.segments import Layout, Segments, gather
from kdist._solvers.columns import Columns, fit_columns
from kdist._solvers.grouped import Groups, group_samples
from kdist._solvers.intervals import compute_interval
from kdist._solvers.labels import Labels, count_labels, draw_labels, draw_row
from kdist._solvers.maximum import (
    Ranking,
    Standardization,
    fit_scales,
    list_kernels,
    merge_passes,
    rank_statistics,
)
from kdist._solvers.outliers import contract_outliers
from kdist.kernels import BaseKernel, Energy, Kernel, Laplace, Radial
from kdist.measures import Measure, is_uniform, join_measures
from kdist.settings import get_default_platform, get_tile_size


class Outcome(NamedTuple):
    """The result of one test.

    Attributes:
        statistic: That of the first kernel.
        ranking: Of each kernel, and then of each column.
        scales: The result of `fit_scales`.
        interval: A confidence interval for d² between two samples, if it was requested.
        is_unresolved: Whether under a kernel of the caller's all the permutations lie within the
            rounding error of each other.
        is_saturated: Whether that is because every kernel is at its maximum for nearly all pairs.
        pvalue: Added outside the program, in the host's precision.
    """

    statistic: Float[Array, "..."]
    ranking: Ranking
    scales: Float[Array, "... s"]
    interval: Float[Array, "... 2"] | None
    is_unresolved: Bool[Array, "..."]
    is_saturated: Bool[Array, "..."]
    pvalue: Any = None


def is_sortable(kernel: Kernel, size: int, dim: int) -> bool:
    """Tell whether a test is best done by sorting, which serves `Energy()` and then `Laplace`."""
    first, *others = split_kernel(kernel)
    is_countable = size <= 2**24 and all(type(other) is Laplace for other in others)  # in float32
    return is_countable and sorted_1d.should_sort(first, size, dim)


def run_exact_test(
    kernel: BaseKernel,
    pool: Measure,
    *,
    key: UInt32[Array, " 2"],
    permutations: int,
    subset_size: int,
    column_widths: tuple[int, ...],
    with_interval: bool,
    may_have_outliers: bool,
) -> Outcome:
    """Test the samples of `pool`, which has a column of weights for each.

    Given `subset_size`, a bound of the points outside the largest sample, only those are drawn.
    Given `column_widths`, each column of a table with two samples has a statistic too.
    """
    kernel, pool = lax.stop_gradient((kernel, pool))
    scales = fit_scales(kernel, key, pool)
    columns = fit_columns(key, pool, column_widths)
    kernels: list[Any] = list(map(remove_diagonal, list_kernels(kernel, scales)))
    size, dim = pool.points.shape
    sample_count = pool.weights.shape[1]
    dtype = pool.points.dtype
    mask = pool.weights > 0
    tile_size = get_tile_size()
    observed = jnp.sum(mask * np.arange(1, sample_count + 1, dtype=np.int32)[None], axis=1)
    sizes = mask.sum(axis=0).astype(dtype)
    labels = Labels(observed.astype(np.min_scalar_type(sample_count)), sizes, key)
    is_sorted = is_sortable(kernel, size, dim) and not columns
    is_cpu = get_default_platform() == "cpu"

    ((points, _),), contraction = contract_outliers(kernels[0], [pool], may_have_outliers)
    score = Partial(_score_labellings, groups := group_kernels(kernels), columns, points, labels)
    if is_sorted:
        order = jnp.argsort(points[:, 0])
        sorted_labels = labels._replace(observed=labels.observed[order])
        score = Partial(
            _score_sorted if is_cpu else score_prefixes,
            weigh_gaps(kernels, points[order, 0]),
            sorted_labels,
        )
    elif subset_size:
        uniform = (observed[:, None] > 0) / sizes.sum()
        potentials = [multiply_sets(h, None, points, uniform).sums for h in groups]
        positions = jnp.arange(subset_size, dtype=jnp.int32)
        arguments = groups, columns, points, jnp.hstack(potentials), positions, labels
        score = Partial(_score_subsets, *arguments)

    def score_observed() -> Array:
        weights = _compute_signed_weights(labels.observed[:, None], sizes)
        sums = multiply_pool(kernels[0], Measure(pool.points, weights[:, :, 0]))
        return jnp.maximum(-_contract_weights(weights, sums[:, :, None], sizes)[0], 0)

    # A pass takes enough permutations to repay its kernel values, within a budget for the weights.
    max_count = min(max(8 * dim, tile_size), max(16 * tile_size**2 // size, tile_size // 8))
    if is_sorted:
        max_count = tile_size if is_cpu else tile_size**2 // size
    elif subset_size:
        max_count = max(tile_size**2 // subset_size, 16 * sample_count)
    pass_count = ceil_div(permutations, max(max_count // (sample_count - 1), 1))
    column_count = ceil_div(permutations, pass_count) * (sample_count - 1)
    flop_count = count_flops(subset_size**2 * column_count or size**2 / 2, dim, column_count)
    flop_count = len(kernels) * (256 * size * column_count if is_sorted else flop_count)

    values = _score_permutations(score, permutations, pass_count, flop_count)
    statistic = values[0, 0]
    noise = _estimate_noise(values, sizes)
    if contraction:
        statistic = compute_if(contraction.is_active, score_observed, statistic)
    is_unresolved = (jnp.ptp(values, axis=0) < 64 * noise) & (sizes.sum() > sample_count)
    is_unresolved = is_unresolved[: len(split_kernel(kernel))] & (permutations >= 16)
    is_saturated = jnp.array(False)
    if isinstance(kernel, Radial):  # the mean statistic is about the mean of h, for each pair
        ceilings = jnp.stack([h.profile(jnp.array(1e30, dtype)) for h in kernels])
        means = values[1:, : len(kernels)].mean(axis=0) / (sample_count * (sample_count - 1) / 2)
        is_saturated = is_unresolved.all() & ((means > 0.9 * ceilings) & (means > 0)).all()
    ranking = rank_statistics(values, noise, len(column_widths))
    interval = compute_interval(kernels[0], pool) if with_interval else None
    outcome = Outcome(statistic, ranking, scales, interval, is_unresolved.any(), is_saturated)
    return _mask_outcome(outcome, is_uniform(pool.weights))


def run_estimated_test(
    kernel: BaseKernel,
    *samples: Measure,
    key: UInt32[Array, " 2"],
    min_size: int,
    **options: PyTree,
) -> Outcome:
    """Do `run_exact_test` on the mean features of random groups of each sample's points."""
    kernel, samples = lax.stop_gradient((kernel, samples))
    scales = fit_scales(kernel, key, *samples)
    groups = [group_samples(h, key, samples, min_size) for h in list_kernels(kernel, scales)]
    is_valid = jnp.stack([is_uniform(mu.weights) for mu in samples]).all()
    return _mask_outcome(permute_groups(groups, scales, key, **options), is_valid)


def _mask_outcome(outcome: Outcome, is_valid: Bool[Array, ""]) -> Outcome:
    statistic, ranking = jax.tree.map(lambda a: jnp.where(is_valid, a, jnp.nan), outcome[:2])
    return outcome._replace(statistic=statistic, ranking=ranking)


@jax.jit(static_argnames=("permutations", "with_interval"))
def permute_groups(
    groups_by_kernel: Sequence[Groups],
    scales: Float[Array, " s"],
    key: UInt32[Array, " 2"],
    permutations: int,
    with_interval: bool,
) -> Outcome:
    """Relabel whole groups, between whose mean features d² is a squared distance."""
    groups = groups_by_kernel[0]  # the others differ in their features only
    sizes = groups.sizes
    dtype = groups.sizes.dtype
    slot_counts = [s.shape[1] for s in groups.sums]
    observed = jnp.concatenate(
        [(jnp.arange(n - 1) < groups.counts[i]) * (i + 1) for i, n in enumerate(slot_counts)]
    )
    labels = Labels(observed.astype(jnp.int32), groups.counts.astype(dtype), key)
    masses = jnp.concatenate([(observed > 0).astype(dtype), sizes / groups.size - labels.sizes])
    grams = []
    for parts in map(Groups.embed, groups_by_kernel):
        vectors = jnp.concatenate([part[:-1] for part in parts] + [part[-1:] for part in parts])
        vectors -= masses[:, None] * (vectors.sum(axis=0, keepdims=True) / masses.sum())
        grams.append(compute_gram(vectors, vectors))

    def score_groups(indices: Int[Array, " p"]) -> Float[Array, "1+p k"]:
        fixed = jnp.tile(jnp.arange(1, len(sizes) + 1)[:, None], (1, len(indices) + 1))
        drawn = jnp.concatenate([draw_labels(labels, indices), fixed])
        weights = _compute_signed_weights(drawn, sizes / groups.size)
        sums = [dot(gram, lax.collapse(weights, 1)).reshape(weights.shape) for gram in grams]
        return 2 * jnp.stack([_contract_weights(weights, part, sizes) for part in sums], axis=1)

    pass_count = ceil_div(permutations, max(2**22 // (len(masses) * len(sizes)), 16))
    values = _score_permutations(Partial(score_groups), permutations, pass_count)
    ranking = rank_statistics(values, _estimate_noise(values, labels.sizes))
    statistic, error = groups.estimate_statistic()
    interval = None
    if with_interval:
        pool = join_measures(groups.get_measures())
        interval = compute_interval(Energy(2), pool, error * jnp.sum(1 / sizes) / 2)
    return Outcome(statistic, ranking, scales, interval, jnp.array(False), jnp.array(False))


@jax.jit(static_argnums=(3, 4))
def count_column_extremes(
    points: Float[Array, "n d"],
    observed: Integer[Array, " n"],
    key: UInt32[Array, " 2"],
    widths: tuple[int, ...],
    permutations: int,
) -> tuple[Int[Array, " c"], Int[Array, " c"]]:
    """Count the labellings that reach each column's statistic, the observed one among them.

    Also return the counts that are adjusted by Westfall and Young's step-down maximum.
    """
    sizes = jnp.stack([observed == 1, observed == 2]).sum(axis=1, dtype=points.dtype)
    columns = fit_columns(key, Measure(points, observed.astype(points.dtype)), widths)
    labels = Labels(observed, sizes, key)
    values = _score_labellings([], columns, points, labels, jnp.arange(permutations))
    noise = _estimate_noise(values, sizes)
    standardization = Standardization.fit(values, noise, 0)
    scores, limits = standardization.apply(values), standardization.apply(values[:1] - noise[None])
    order = jnp.argsort(limits[0])
    is_reached = lax.cummax(scores[:, order], axis=1) >= limits[:, order]
    adjusted = lax.cummax(is_reached.sum(axis=0), reverse=True)
    return (scores >= limits).sum(axis=0), adjusted[jnp.argsort(order)]


def _score_permutations(
    score: Partial, total: int, pass_count: int, flop_count: float = 0
) -> Float[Array, "1+total s"]:
    indices = jnp.arange(ceil_div(total, pass_count), dtype=jnp.int32)
    passes = stack_terms(Partial(_run_pass, score, indices), pass_count, flop_count)
    return merge_passes(passes, total)


def _run_pass(score: Partial, indices: Int[Array, " p"], index: Array) -> Float[Array, "1+p s"]:
    return score(indices + index * len(indices))


def _estimate_noise(values: Float[Array, "1+p s"], sizes: Float[Array, " g"]) -> Array:
    """Return the gap under which two values of each statistic count as tied."""
    scales = abs(values).max(axis=0) + values.mean(axis=0) * jnp.sqrt(sizes.sum())
    return 2 * get_tolerance(values.dtype) * scales


def _build_laplacian(sizes: Float[Array, " g"]) -> Float[Array, "g-1 g-1"]:
    """Return L, for which the statistic is −Σ L_gh (μ_g − μ_1)ᵀ H (μ_h − μ_1) over g, h > 1.

    It is the Laplacian of the graph whose edges weigh n_g n_h / (n_g + n_h).
    """
    edges = sizes[:, None] * sizes[None] / (sizes[:, None] + sizes[None])
    return (jnp.diag(edges.sum(axis=1)) - edges)[1:, 1:]


def _apply_laplacian(laplacian: Float[Array, "g-1 g-1"], values: Float[Array, "n g-1 p"]) -> Array:
    if len(laplacian) == 1:
        return values * laplacian[0, 0]
    return jax.vmap(partial(dot, laplacian))(values)


def _compute_signed_weights(
    labels: Integer[Array, "n p"], sizes: Float[Array, " g"]
) -> Float[Array, "n g-1 p"]:
    """Return the weights of μ_g − μ_1 for each later sample g, under each labelling."""
    sample_ids = jnp.arange(2, len(sizes) + 1, dtype=labels.dtype)[None, :, None]
    weights = jnp.where(labels[:, None] == sample_ids, 1 / sizes[None, 1:, None], 0)
    return jnp.where(labels[:, None] == 1, -1 / sizes[0], weights)


def _contract_weights(
    weights: Float[Array, "n g-1 p"], sums: Float[Array, "n g-1 p"], sizes: Float[Array, " g"]
) -> Float[Array, " p"]:
    """Return Σ L_gh weights_g · sums_h."""
    terms = lax.collapse(_apply_laplacian(_build_laplacian(sizes), weights) * sums, 0, 2)
    return dot(jnp.ones_like(terms[:, 0]), terms)


def _score_labellings(
    kernels: Sequence[BaseKernel],
    columns: Columns | None,
    points: Float[Array, "n d"],
    labels: Labels,
    indices: Int[Array, " p"],
) -> Float[Array, "1+p s"]:
    """Score the labellings by one product with a column of weights for each."""
    # Mixing the rows makes the observed labelling round as little as the random ones do.
    order = jnp.asarray(np.random.default_rng(0).permutation(len(points)), jnp.int32)
    weights = _compute_signed_weights(gather(draw_labels(labels, indices), order), labels.sizes)
    points = gather(points, order)
    flat = lax.collapse(weights, 1)
    values = []
    for kernel in kernels:
        sums = multiply_sets(kernel, None, points, flat, is_triangular=True).sums
        for part in jnp.split(sums, len(split_kernel(kernel)), axis=1):
            values.append(-_contract_weights(weights, part.reshape(weights.shape), labels.sizes))
    if columns:
        values.append(columns.compute_statistics(points, flat))
    return jnp.maximum(jnp.column_stack(values), 0)


def weigh_gaps(kernels: Sequence[Any], values: Float[Array, " n"]) -> Float[Array, "n 2 k"]:
    """Return for the gap after each sorted value the weight of u², and the share that u loses.

    The statistic is the integral of u², where u is the signed mass to the left. Under `Laplace`,
    each point's mass decays with the distance.
    """
    gaps = jnp.diff(values, append=values[-1])
    factors = [[2 * gaps, jnp.zeros_like(gaps)]]
    for kernel in kernels[1:]:
        losses = one_minus_exp(gaps / kernel.scale).at[-1].set(1)
        factors.append([losses * (2 - losses), losses])
    return jnp.array(factors).T


def score_prefixes(
    factors: Float[Array, "n 2 k"], labels: Labels, indices: Int[Array, " p"]
) -> Float[Array, "1+p k"]:
    """Score sorted scalars by a parallel scan, as an accelerator cannot take a step for each."""
    weights = _compute_signed_weights(draw_labels(labels, indices), labels.sizes)

    def join_runs(left: tuple[Array, Array], right: tuple[Array, Array]) -> tuple[Array, Array]:
        """Return the share of earlier mass that two runs lose, and the mass that they add."""
        return left[0] + right[0] * (1 - left[0]), left[1] - right[0] * left[1] + right[1]

    def score_kernel(factors: Float[Array, "2 n 1 1"]) -> Float[Array, " 1+p"]:
        masses = lax.associative_scan(join_runs, (jnp.roll(factors[1], 1), weights))[1]
        return _contract_weights(factors[0] * masses, masses, labels.sizes)

    return lax.map(score_kernel, factors.T[..., None, None]).T


def _score_sorted(
    factors: Float[Array, "n 2 k"], labels: Labels, indices: Int[Array, " p"]
) -> Float[Array, "1+p k"]:
    """Score sorted scalars, whose distribution functions follow from the labels that remain."""
    block_count = ceil_div(len(factors), 2048)
    blocks = split_rows((factors, labels.observed), block_count, mode="constant")
    lost = jnp.zeros((factors.shape[2], len(labels.sizes) - 1, 1 + len(indices)), factors.dtype)
    state = count_labels(labels.sizes, indices), lost, lost[:, 0]
    step = Partial(_add_gaps, blocks, labels, indices)
    return iterate(step, state, block_count, 2**19 * lost.size)[2].T


def _add_gaps(
    blocks: PyTree, labels: Labels, indices: Int[Array, " p"], index: Array, state: PyTree
) -> PyTree:
    sizes = labels.sizes
    laplacian = _build_laplacian(labels.sizes)

    def add_gap(state: PyTree, row: tuple[Array, Array]) -> tuple[PyTree, None]:
        (remaining, lost, sums), ((weights, losses), label) = state, row
        count, bounds = remaining = draw_row(labels.key, indices, remaining, label)[0]
        edges = [0, *bounds, count]
        tails = [(edges[g + 1] - edges[g]) / sizes[g] for g in range(len(sizes))]
        signed = jnp.stack([tail - tails[0] for tail in tails[1:]])[None] - lost
        sums += weights[:, None] * jnp.sum(signed * _apply_laplacian(laplacian, signed), axis=1)
        return (remaining, lost + losses[:, None, None] * signed, sums), None

    *new_state, sums = lax.scan(add_gap, (*state[:2], 0 * state[2]), take_rows(blocks, index))[0]
    return *new_state, state[2] + sums


def _score_subsets(
    kernels: Sequence[BaseKernel],
    columns: Columns | None,
    points: Float[Array, "n d"],
    potentials: Float[Array, "n k"],
    positions: Int[Array, " m"],
    labels: Labels,
    indices: Int[Array, " p"],
) -> Float[Array, "1+p s"]:
    """Score from the up to m rows outside the largest sample, and the potentials of the pool."""
    observed, sizes, key = labels
    largest = jnp.argmax(sizes)
    sample_ids = jnp.arange(len(sizes))
    mask = observed > 0
    count = sizes.sum().astype(jnp.int32)
    is_drawn = mask & (observed != largest + 1)
    subset = jnp.flatnonzero(is_drawn, size=len(positions))
    clipped = jnp.minimum(positions, count - 1)
    ranks = jax.vmap(lambda index: shuffle_indices(key, index, clipped, count))(indices)
    rows = jnp.concatenate([subset[None], jnp.flatnonzero(mask, size=len(points))[ranks]])
    member_ids = jnp.where(positions < is_drawn.sum(), observed[subset], 0)
    weights = (member_ids[:, None] == sample_ids[None] + 1) / sizes[None]
    layout = Layout.create_dense(*rows.shape)
    tiled = jnp.tile(weights, (len(rows), 1))
    subsets = Segments(points, rows.ravel().astype(jnp.int32), tiled, layout)
    products = [
        compute_product(Problem(h, subsets, None, jnp.int32(0), 1, False, True)) for h in kernels
    ]
    sums = jnp.hstack([part.sums for part in products]).reshape(*rows.shape, -1, len(sizes))
    # These are the means of h between the differences of the small samples from the pool.
    pool_means = jnp.sum(mask[:, None] * potentials, axis=0) / sizes.sum()
    offsets = dot((potentials - pool_means[None]).T[:, rows], weights)
    means = dot(sums.transpose(2, 0, 3, 1), weights) - pool_means[:, None, None, None]
    means -= offsets[..., None] + offsets[..., None, :]
    # The difference of the largest follows, as the differences times the sizes add up to 0.
    is_small = sample_ids != largest
    identity = jnp.eye(len(sizes), dtype=sizes.dtype)
    basis = jnp.where(is_small[:, None], identity, -sizes[None] / sizes[largest]) * is_small[None]
    basis = basis[1:] - basis[:1]
    form = dot(basis.T, dot(_build_laplacian(sizes), basis))
    values = jnp.maximum(-(form[None, None] * means).sum(axis=(2, 3)), 0).T
    if not columns:
        return values

    centred = columns.centre_on(Measure(points, mask / sizes.sum()))

    def square_differences(level: Array) -> Float[Array, "1+p d"]:
        features = centred.compute_features(points, level)
        return lax.map(lambda subset: dot(features[subset].T, weights.sum(axis=1)), rows) ** 2

    return jnp.hstack([values, columns.sum_levels(square_differences)])
