"""Mixtures of measures."""

from collections.abc import Iterable
from typing import Any

import jax.numpy as jnp
import numpy as np
from jaxtyping import Real

from kdist._batching.call import Call
from kdist._core.inputs import (
    as_weights,
    check_weights,
    get_column_names,
    has_jax_array,
    with_columns,
)
from kdist._core.numerics import is_traced
from kdist._core.types import ArrayInput
from kdist.batches import Ragged
from kdist.kernels import Energy
from kdist.measures import Measure, MeasureLike, measure, normalize_weights


def mixture(
    measures: Iterable[MeasureLike], weights: Real[ArrayInput, " k"] | None = None
) -> Measure:
    """Return Σ w_i μ_i. It is the measures' barycentre under d², which `compress` can summarise.

    Args:
        measures: A list of measures, whose batch axes broadcast; or a batch, whose items are mixed.
        weights: One for each measure; equal by default. They are normalized.

    Example:
        >>> mixture([[0.0], [4.0, 8.0]], [1, 3]).weights.tolist()
        [0.25, 0.375, 0.375]
    """
    if isinstance(measures, Ragged | Measure) or getattr(measures, "ndim", 0) > 2:
        return _mix_batch(measures, weights)
    items = [mu.padded() if isinstance(mu, Ragged) else mu for mu in measures]
    shares = _check_shares(weights, len(items))
    call = Call.create(Energy(), None, {f"measure {i}": mu for i, mu in enumerate(items)})
    xp = jnp if has_jax_array([shares]) or call.is_traced or call.device else np
    parts = [measure(*mu) for mu in call.measures.values()]
    points = [xp.broadcast_to(x, call.shape + x.shape[-2:]) for x, _ in parts]
    masses = [
        xp.broadcast_to(share * a, call.shape + a.shape[-1:])
        for share, (_, a) in zip(shares, parts, strict=True)
    ]
    names = (get_column_names(mu.points if isinstance(mu, Measure) else mu) for mu in items)
    joined = with_columns(xp.concatenate(points, -2), next(filter(None, names), None))
    return Measure(joined, xp.concatenate(masses, -1))


def _mix_batch(batch: MeasureLike, weights: ArrayInput | None) -> Measure:
    """Mix the items along the first axis."""
    batch = batch.padded() if isinstance(batch, Ragged) else batch
    x, a = measure(*batch) if isinstance(batch, Measure) else measure(batch)
    if x.ndim < 3:
        raise ValueError(f"measures is one measure of shape {list(x.shape)}, not a list or a batch")
    shares = _check_shares(weights, len(x))
    shape = x.shape[1:-2]
    xp = jnp if has_jax_array([x, a, shares]) else np
    points = xp.moveaxis(x, 0, -3).reshape(*shape, -1, x.shape[-1])
    masses = xp.moveaxis(a, 0, -2) * shares.reshape(*[1] * len(shape), -1, 1)
    return Measure(with_columns(points, get_column_names(x)), masses.reshape(*shape, -1))


def _check_shares(weights: ArrayInput | None, count: int) -> Any:
    if not count:
        raise ValueError("measures is empty")
    weights = np.ones(count) if weights is None else as_weights(weights, "weights")
    if weights.shape != (count,):
        raise ValueError(f"weights must have shape [{count}], not {list(weights.shape)}")
    if not is_traced(weights):
        check_weights(np.min(weights), np.max(weights), "weights")
    return normalize_weights(jnp if has_jax_array([weights]) else np, weights)
