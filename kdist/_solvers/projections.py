"""Estimate d² from the sums of random features, with control variates."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.tree_util import Partial
from jaxtyping import Float, UInt32

from kdist._core.numerics import compute_gram, dot, inner
from kdist._core.sampling import invert_cdf
from kdist._ops.features import (
    Features,
    compute_max_radius,
    compute_mean_and_error,
    draw_features,
    prepare_points,
    sum_features,
)
from kdist._ops.segments import gather
from kdist.kernels import BaseKernel
from kdist.measures import Measure

DEFAULT_PROJECTIONS, BIN_COUNT = 256, 1024

MAX_COVARIANCE_DIMENSION = 512


class Estimate(NamedTuple):
    """The result of `kdist.estimate`.

    Attributes:
        squared_distance: An estimate of what `squared_distance` gives.
        standard_error: Its noise from the random projections, not from the sampling of the data.
    """

    squared_distance: Float[Any, "..."]
    standard_error: Float[Any, "..."]


def estimate_pair(
    kernel: BaseKernel,
    mu: Measure,
    nu: Measure,
    *,
    key: UInt32[Array, " 2"],
    projections: int = DEFAULT_PROJECTIONS,
    unbiased: bool = False,
) -> Estimate:
    """Estimate d² between one pair of measures."""
    measures = [Measure(prepare_points(kernel, x), a) for x, a in (mu, nu)]
    sample = jnp.concatenate(list(map(_take_sample, measures)))
    get_radius = Partial(compute_max_radius, [x for x, _ in measures])
    features = draw_features(kernel, key, sample, get_radius, projections, BIN_COUNT)
    sums = [sum_features(features, x, a) for x, a in measures]
    diagonals = [sum_features(features, x, a**2) for x, a in measures if unbiased]
    return _average_directions(features, measures, sums, diagonals)


@jax.jit
def _take_sample(mu: Measure) -> Float[Array, "31 d"]:
    quantiles = (jnp.arange(31, dtype=mu.weights.dtype) + 0.5) / 31
    return gather(mu.points, invert_cdf(mu.weights, quantiles))


@jax.jit
def _average_directions(
    features: Features, measures: list[Measure], sums: list[Array], diagonals: list[Array]
) -> Estimate:
    """Average over directions. `diagonals` are sums under squared weights, to leave those out."""
    squares = features.accumulate(sums[0] - sums[1]) ** 2
    for (_, a), total, diagonal in zip(measures, sums, diagonals, strict=False):
        overlap = jnp.sum(a**2)
        excess = overlap * features.accumulate(total) ** 2
        excess -= features.accumulate_squares(diagonal, overlap)
        # 1 − Σ a² would cancel where one weight is nearly 1.
        mass = jnp.sum(a * jnp.where(a > 0.5, jnp.sum(jnp.where(a > 0.5, 0, a)), 1 - a))
        squares += jnp.where(mass > 0, excess / jnp.where(mass > 0, mass, 1), jnp.nan)
    values = jnp.sum(features.get_cell_weights() * squares, axis=(1, 2))
    controls = _compute_controls(features, measures)
    dim = features.directions.shape[1]
    centred = lax.stop_gradient(controls - controls.mean(axis=1, keepdims=True))
    ridge = jnp.diag(1e-4 * inner(centred, centred) + 1e-9)
    inverse = jnp.linalg.solve(compute_gram(centred, centred) + ridge, centred)
    values -= dot(dot(inverse, lax.stop_gradient(values - values.mean())), controls)
    value = compute_mean_and_error(values, dim)[0]
    # A direction of high leverage would have had a larger residual if left out of the fit.
    leverage = jnp.minimum(jnp.sum(inverse * centred, axis=0), 0.9)
    bias, error = lax.stop_gradient(compute_mean_and_error((values - value) / (1 - leverage), dim))
    return Estimate(value if diagonals else jnp.maximum(value, 0), jnp.hypot(error, 2 * bias))


def _compute_controls(features: Features, measures: list[Measure]) -> Float[Array, "c p"]:
    """Return control variates: of mean 0, they explain much of each direction's value.

    They come from how far the first and the second moments differ along it.
    """
    directions = features.directions
    count, dim = features.directions.shape
    (x, a), (y, b) = ((features.embed(points), weights) for points, weights in measures)

    def rescale(moment: Array) -> Array:
        return moment / lax.stop_gradient(jnp.maximum(abs(moment).max(), 1e-30))

    shift = rescale(dot(a, x) - dot(b, y))
    controls = [dim * dot(directions, shift) ** 2 - jnp.sum(shift**2)]
    if 1 < dim <= MAX_COVARIANCE_DIMENSION and count >= 64:
        spread = lax.stop_gradient(rescale(dot(x.T * a[None], x) - dot(y.T * b[None], y)))
        spread = spread - jnp.trace(spread) / dim * jnp.eye(dim, dtype=spread.dtype)
        along = dim * inner(dot(directions, spread), directions)
        controls += [along, along**2 - 2 * jnp.sum(spread**2) * dim / (dim + 2)]
    return jnp.stack(controls)
