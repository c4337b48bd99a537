"""Bring outliers nearer, so that their distances do not round away those of the other points.

Under ‖x − y‖ an outlier affects the others by its direction alone. So if a few points lie beyond a
wide gap, the gap can shrink without changing which subset or labelling is the better one.
"""

from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jaxtyping import Bool, Float

from kdist._core.numerics import find_first_minimum, inner
from kdist.kernels import BaseKernel, is_euclidean
from kdist.measures import Measure


class Contraction(NamedTuple):
    """A map that scales the points beyond a gap by `factor` about `centre`.

    Attributes:
        radius: That of a sphere inside the gap, before and after.
    """

    centre: Float[Array, " d"]
    radius: Float[Array, ""]
    factor: Float[Array, ""]

    @property
    def is_active(self) -> Bool[Array, ""]:
        """Whether the map moves any point."""
        return self.factor < 1

    def find_outliers(self, points: Float[Array, "n d"]) -> Bool[Array, " n"]:
        """Tell which points the map moves."""
        offsets = points - self.centre[None]
        return (inner(offsets, offsets) > self.radius**2) & self.is_active

    def apply(self, points: Float[Array, "n d"]) -> Float[Array, "n d"]:
        """Bring the outliers nearer."""
        scaled = self.centre[None] + self.factor * (points - self.centre[None])
        return jnp.where(self.find_outliers(points)[:, None], scaled, points)

    def invert(self, points: Float[Array, "n d"]) -> Float[Array, "n d"]:
        """Return the outliers to their distances."""
        scaled = self.centre[None] + (points - self.centre[None]) / self.factor
        return jnp.where(self.find_outliers(points)[:, None], scaled, points)


def contract_outliers(
    kernel: BaseKernel, measures: Sequence[Measure], is_enabled: bool, ratio: float | None = None
) -> tuple[Sequence[Measure], Contraction | None]:
    """Narrow the gap in the measures to `ratio`. Also return the map, if there may be one."""
    if not (is_enabled and is_euclidean(kernel)):
        return measures, None
    points = jnp.concatenate([mu.points for mu in measures])
    weights = jnp.concatenate([mu.weights.reshape(len(mu.points), -1).sum(1) for mu in measures])
    # Half of the digits go to the gap, and half stay with the other points.
    ratio = ratio or float(jnp.finfo(points.dtype).eps) ** -0.5 / 4
    contraction = _fit_contraction(points, weights, ratio)
    return [Measure(contraction.apply(x), a) for x, a in measures], contraction


@jax.jit
def _fit_contraction(
    points: Float[Array, "n d"], weights: Float[Array, " n"], ratio: float
) -> Contraction:
    mass = jnp.cumsum(weights)
    quantiles = jnp.array([0.1, 0.3, 0.5, 0.7, 0.9], mass.dtype) * mass[-1]
    sample = points[find_first_minimum(jnp.where(mass[None] >= quantiles[:, None], 0.0, 1.0))]
    centre = _take_median(sample)
    radii = jnp.sqrt(inner(points - centre[None], points - centre[None]))
    factors = jnp.where(radii > 0, weights, 0)
    logs = jnp.log(jnp.where(radii > 0, radii, 1))
    typical = jnp.exp(jnp.sum(factors * logs) / jnp.maximum(factors.sum(), 1e-30))
    is_outlier = (radii > 16 * typical) & (radii > radii.max() / ratio)
    inside = jnp.max(jnp.where(~is_outlier & (weights > 0), radii, 0))
    outside = jnp.min(jnp.where(is_outlier & (weights > 0), radii, jnp.inf))
    has_gap = (inside > 0) & (outside > ratio * inside) & (outside < jnp.inf)
    return Contraction(centre, inside * ratio**0.5, jnp.where(has_gap, ratio * inside / outside, 1))


def _take_median(points: Float[Array, "5 d"]) -> Float[Array, " d"]:
    a, b, c, d, e = points  # by comparisons, as XLA's sort is scalar
    f = jnp.maximum(jnp.minimum(a, b), jnp.minimum(c, d))
    g = jnp.minimum(jnp.maximum(a, b), jnp.maximum(c, d))
    return jnp.maximum(jnp.minimum(e, f), jnp.minimum(jnp.maximum(e, f), g))
