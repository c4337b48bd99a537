"""A confidence interval for d² between the distributions that two samples were drawn from."""

import jax.numpy as jnp
from jax import Array
from jaxtyping import ArrayLike, Float

from kdist._ops.dense import multiply_pool
from kdist.kernels import BaseKernel
from kdist.measures import Measure

NORMAL_QUANTILE = 1.96


def compute_interval(
    kernel: BaseKernel, pool: Measure, error: Float[ArrayLike, ""] = 0.0
) -> Float[Array, " 2"]:
    """Return a 95% interval from two columns of weights. `error` is a further standard error.

    The jackknife gives the variance: that of the witness over each sample. It grows with d², so the
    interval is taken for d, whose variance is stable, and then corrected for the bias of d².
    """
    potentials = multiply_pool(kernel, pool)
    weights = pool.weights
    sizes = (pool.weights > 0).sum(axis=0, keepdims=True)
    degrees = jnp.maximum(sizes - 1, 1).astype(weights.dtype)  # of freedom
    witness = potentials[:, ::-1] - potentials  # at each sample's own points
    biased = jnp.sum(weights * witness) / 2
    bias = jnp.sum(weights * potentials / degrees) / 2
    witness -= potentials / degrees
    witness -= jnp.sum(weights * witness, axis=0, keepdims=True)
    variance = jnp.sum(weights * witness**2 / degrees)
    root = jnp.sqrt(jnp.maximum(biased, 0))
    derivative = 1 / (2 * jnp.where(root > 0, root, jnp.inf))
    # With few points the variance is itself uncertain, as Student's quantile allows for.
    quantile = NORMAL_QUANTILE * (1 + 1.5 / degrees.min())
    margin = quantile * jnp.sqrt(variance + error**2) * derivative
    # In few dimensions the bias is that same noise, which the upper end must not count twice.
    low = jnp.maximum(root - margin, 0) ** 2 - bias
    high = (root + margin) ** 2 - jnp.maximum(bias - 8 * variance * derivative**2, 0)
    ends = jnp.maximum(jnp.stack([low, high]), 0)
    return jnp.where(sizes.min() > 1, ends, jnp.array([0, jnp.inf], ends.dtype))
