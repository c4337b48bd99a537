"""A statistic for each column of a table by itself, of the kind of Anderson and Darling's.

It adds up the squared differences of the distribution functions at a few quantiles, over the
column's coordinates. So it is a sum of squares of linear features, and ignores units and outliers.
"""

from collections.abc import Callable
from dataclasses import dataclass, field, replace

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jaxtyping import Float, UInt32

from kdist._core.numerics import dot
from kdist._core.sampling import draw_rows
from kdist._ops.dense import sum_by_label
from kdist._ops.segments import gather
from kdist.measures import Measure

QUANTILES = np.array([0.03, 0.12, 0.3, 0.5, 0.7, 0.88, 0.97])
SAMPLE_SIZE = 512


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Columns:
    """The features of a table's columns.

    Attributes:
        thresholds: The `QUANTILES` of each coordinate.
        origins: What is subtracted from each feature.
        widths: How many consecutive coordinates each column has.
    """

    thresholds: Float[Array, "q d"]
    origins: Float[Array, "q d"]
    widths: tuple[int, ...] = field(metadata={"static": True})

    def compute_features(self, points: Float[Array, "n d"], level: Array) -> Float[Array, "n d"]:
        """Return each coordinate's side of one threshold. One that is a rounding away is on it."""
        factor = jnp.asarray((QUANTILES * (1 - QUANTILES)) ** -0.5, points.dtype)[level]
        slopes = 1 / jnp.maximum((self.thresholds[-1] - self.thresholds[0]) * 2**-10, 1e-30)
        sides = jnp.clip((points - self.thresholds[level][None]) * slopes[None], -1, 1)
        return factor * sides - self.origins[level][None]

    def centre_on(self, mu: Measure) -> Columns:
        """Return the columns whose features have mean 0 under `mu`."""
        levels = jnp.arange(len(QUANTILES))
        means = lax.map(
            lambda i: dot(mu.weights[None], self.compute_features(mu.points, i)), levels
        )
        return replace(self, origins=self.origins + means[:, 0])

    def sum_levels(self, compute_terms: Callable[[Array], Array]) -> Float[Array, "p c"]:
        """Add up `compute_terms(level)` `[p, d]` over the levels and each column's coordinates."""
        zeros = jnp.zeros_like(jax.eval_shape(compute_terms, 0))
        terms = lax.fori_loop(0, len(QUANTILES), lambda i, total: total + compute_terms(i), zeros)
        ids = np.repeat(np.arange(len(self.widths), dtype=np.int32), self.widths)
        return terms if max(self.widths) == 1 else sum_by_label(ids, terms.T, len(self.widths)).T

    @jax.jit
    def compute_statistics(
        self, points: Float[Array, "n d"], weights: Float[Array, "n p"]
    ) -> Float[Array, "p c"]:
        """Return the statistics for each column of signed weights, which add up to 0."""
        return self.sum_levels(lambda i: dot(weights.T, self.compute_features(points, i)) ** 2)


@jax.jit(static_argnums=2)
def fit_columns(key: UInt32[Array, " 2"], pool: Measure, widths: tuple[int, ...]) -> Columns | None:
    """Take the thresholds from random rows of positive weight. Return None without columns."""
    if not widths:
        return None
    sample = jnp.sort(gather(pool.points, draw_rows(key, pool.weights, (SAMPLE_SIZE,))), axis=0)
    thresholds = sample[(QUANTILES * SAMPLE_SIZE).astype(np.int32)]
    return Columns(thresholds, jnp.zeros_like(thresholds), widths)
