"""Weighted point sets."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Float, Real

from kdist._core.inputs import as_points, check_finite, has_jax_array, with_columns
from kdist._core.numerics import is_traced
from kdist._core.types import AnyArray, ArrayInput, Namespace


class Measure(NamedTuple):
    """A weighted sum of Diracs, or a batch of them. Build one with `kdist.measure`.

    Attributes:
        points: `[..., n, d]`.
        weights: `[..., n]`, non-negative and summing to 1. Weight 0 marks padding.
    """

    points: Any
    weights: Any


MeasureLike = Any
"""An array `[..., n, d]` or `[n]`, a data frame, a `Measure` or a `Ragged`."""


def measure(
    points: Real[ArrayInput, "... n d"], weights: Real[ArrayInput, "... n"] | None = None
) -> Measure:
    """Make a measure, or a batch of them, from points and weights.

    Args:
        points: `[..., n, d]`, or `[n]` for n scalars. A row with a masked entry weighs 0.
        weights: `[..., n]`, non-negative; equal by default. They are normalized to sum to 1.
            A row of weight 0 is padding, and may hold anything.

    Returns:
        A pytree. NumPy input stays in NumPy, at its own precision.

    Example:
        >>> measure([0.0, 8.0], [3, 1]).weights
        array([0.75, 0.25])
    """
    points, weights, columns = as_points(points, weights, "points")
    if not is_traced((points, weights)):
        check_finite(points, weights, "points")
    if weights is None:
        weights = np.ones(points.shape[:-1])
    xp = jnp if has_jax_array([points, weights]) else np
    return Measure(with_columns(points, columns), normalize_weights(xp, xp.asarray(weights, float)))


def normalize_weights(xp: Namespace, weights: Real[AnyArray, "... n"]) -> Any:
    """Scale weights to sum to 1. Invalid ones, which a trace cannot refuse, become NaN."""
    total = weights.sum(axis=-1, keepdims=True)
    valid = (total > 0) & (total < xp.inf) & (weights >= 0).all(axis=-1, keepdims=True)
    # Selecting before the division keeps an invalid item out of every gradient.
    return xp.where(valid, xp.where(valid, weights, 0) / xp.where(valid, total, 1), xp.nan)


def create_uniform(points: Float[jax.Array, "n d"]) -> Measure:
    """Return the uniform measure on one set of points."""
    return Measure(points, jnp.full(len(points), 1 / len(points), points.dtype))


def join_measures(measures: Sequence[Measure]) -> Measure:
    """Return the points of all the measures, with a column of weights for each."""
    weights = jax.scipy.linalg.block_diag(*(mu.weights[:, None] for mu in measures))
    return Measure(jnp.concatenate([mu.points for mu in measures]), weights)


def is_uniform(weights: Float[AnyArray, "n ..."] | None) -> Any:
    """Tell whether weights `[n]`, or each column of `[n, k]`, are equal apart from padding."""
    return weights is None or ((weights == 0) | (weights == weights.max(0, keepdims=True))).all()
