"""k-means, in Euclidean space or on the sphere (section 2.3)."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.sharding import Mesh
from jax.tree_util import Partial
from jaxtyping import Bool, Float, Int, UInt32

from kdist._batching.call import Call
from kdist._batching.items import map_items
from kdist._batching.program import Arrays, ItemProgram
from kdist._core.numerics import dot, find_first_minimum, get_tolerance, inner, normalize_rows
from kdist._core.options import as_key, check_count
from kdist._core.sampling import draw_uniform, invert_cdf
from kdist._core.types import Key
from kdist._ops.dense import (
    Points,
    choose_centre,
    compute_tile,
    count_flops,
    embed_points,
    sum_by_label,
)
from kdist._ops.loops import gather_rows, iterate
from kdist._ops.segments import gather
from kdist._ops.top_k import find_nearest
from kdist.kernels import BaseKernel, Energy, Geodesic
from kdist.measures import Measure, MeasureLike

MAX_STEP_COUNT = 300
TOLERANCE = 1e-5
"""The search stops when a step lowers the inertia by less than this share."""


class Clustering(NamedTuple):
    """The result of `kdist.kmeans`.

    Attributes:
        points: `[..., k, d]`, the centres.
        weights: `[..., k]`, the weight of each cluster; 0 marks a shortfall of distinct points.
        inertia: The weighted mean of the squared distance, or angle, to the nearest centre.
    """

    points: Any
    weights: Any
    inertia: Any


def kmeans(
    mu: MeasureLike, k: int, *, geodesic: bool = False, key: Key = None, mesh: Mesh | None = None
) -> Clustering:
    """Cluster a measure by Lloyd's algorithm, from greedy k-means++ seeds (eq. 2.41).

    Args:
        mu: A measure, or a batch of them.
        k: The number of centres.
        geodesic: Measure angles, and put the centres on the unit sphere.
        key: A JAX key or an integer seed.
        mesh: As in `squared_distance`.

    Example:
        >>> sorted(kmeans([0, 2, 10, 12], 2).points.ravel().tolist())
        [1.0, 11.0]
    """
    k = check_count(k, "k")
    key = as_key(key)
    call = Call.create(Geodesic() if geodesic else Energy(2), mesh, {"mu": mu}, key)
    program = ItemProgram(_run_lloyd, lambda n: 16 * n * k, (("k", k),), returns_points=True)
    return call.transfer_results(map_items(program, call, Arrays({"key": key}, {})))


class _Problem(NamedTuple):
    """One measure under `Energy(2)` or `Geodesic()`, embedded about `origin`."""

    kernel: BaseKernel
    points: Points
    weights: Float[Array, " n"]
    origin: Float[Array, " d"]


class _State(NamedTuple):
    centres: Float[Array, "k d"]
    labels: Int[Array, " n"]
    means: Float[Array, "k d"]
    inertia: Float[Array, ""]
    is_improving: Bool[Array, ""]


def _run_lloyd(kernel: BaseKernel, mu: Measure, *, key: UInt32[Array, " 2"], k: int) -> Clustering:
    """Cluster one measure. Only the inertia has a derivative."""
    fixed = lax.stop_gradient(Measure(kernel.project(mu.points), mu.weights))
    size, dim = mu.points.shape
    origin = choose_centre(fixed)
    problem = _Problem(kernel, embed_points(kernel, fixed.points, origin), fixed.weights, origin)
    seeds = _choose_seeds(problem, key, k)
    infinity = jnp.array(jnp.inf, mu.points.dtype)
    state = _State(seeds, jnp.zeros(size, jnp.int32), seeds, infinity, jnp.array(True))
    step = Partial(_update_centres, problem)
    flop_count = 2 * count_flops(size * k, dim)
    centres, labels, *_ = iterate(step, state, MAX_STEP_COUNT, flop_count, _is_improving)
    costs = _compute_costs(kernel, jax.vmap(kernel)(mu.points, gather(centres, labels)))
    return Clustering(centres, sum_by_label(labels, fixed.weights, k), jnp.sum(mu.weights * costs))


def _compute_costs(kernel: BaseKernel, h: Float[Array, "..."]) -> Float[Array, "..."]:
    return h**2 if isinstance(kernel, Geodesic) else h


def _is_improving(state: _State) -> Bool[Array, ""]:
    return state.is_improving


def _update_centres(problem: _Problem, _: Array, state: _State) -> _State:
    """Label the points, and move each centre to its cluster's mean; on the sphere, towards it."""
    kernel, x, weights, origin = problem
    centres = state.means
    labels, h = find_nearest(kernel, x, embed_points(kernel, centres, origin))
    inertia = jnp.sum(weights * _compute_costs(kernel, h))
    is_spherical = isinstance(kernel, Geodesic)
    factors = weights / jnp.maximum(jnp.sinc(h / jnp.pi), 1e-3) if is_spherical else weights
    mass = sum_by_label(labels, weights, len(centres))[:, None]
    offsets = factors[:, None] * (x.values - gather(centres, labels))
    shifts = sum_by_label(labels, offsets, len(centres)) / jnp.where(mass > 0, mass, 1)
    means = centres + shifts
    if is_spherical:
        means = normalize_rows(means - inner(shifts, centres)[:, None] * centres)
    return _State(centres, labels, means, inertia, inertia < state.inertia * (1 - TOLERANCE))


def _choose_seeds(problem: _Problem, key: UInt32[Array, " 2"], k: int) -> Float[Array, "k d"]:
    """Choose seeds by greedy k-means++: each is the best of a few draws."""
    trials = jnp.arange(4 + 2 * k.bit_length())
    points = problem.points.values
    state = jnp.full_like(problem.weights, jnp.inf), jnp.zeros(k, jnp.int32)
    flop_count = count_flops(len(points) * len(trials), points.shape[1])
    return gather(
        points, iterate(Partial(_add_seed, problem, key, trials), state, k, flop_count)[1]
    )


def _add_seed(
    problem: _Problem,
    key: UInt32[Array, " 2"],
    trials: Int[Array, " t"],
    index: Int[Array, ""],
    state: tuple[Array, Array],
) -> tuple[Array, Array]:
    (kernel, x, weights, _), (costs, seeds) = problem, state
    # The first seed is a plain draw: the most central of several would split a cluster.
    quantiles = draw_uniform(key, index, jnp.where(index == 0, 0, trials), costs.dtype)
    drawn = invert_cdf(weights * jnp.where(index == 0, 1, costs), quantiles)
    h = compute_tile(kernel, gather_rows(x, drawn), x)
    costs = jnp.minimum(costs[None], _compute_costs(kernel, h))
    inertias = dot(costs, weights)
    best = find_first_minimum(inertias, get_tolerance(inertias.dtype) * inertias.min())
    is_current = jnp.arange(len(seeds), dtype=index.dtype) == index
    return gather(costs, best), jnp.where(is_current, gather(drawn, best), seeds)
