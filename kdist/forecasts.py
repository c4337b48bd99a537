"""Proper scoring rules for ensemble forecasts."""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh
from jaxtyping import Real

from kdist._batching.call import Call
from kdist._batching.host_sorting import can_score_by_sorting, score_by_sorting
from kdist._batching.pair_distances import compute_squared_distances
from kdist._core.inputs import (
    as_array,
    as_weights,
    check_weights,
    get_column_names,
    get_column_order,
    has_jax_array,
)
from kdist._core.numerics import is_traced
from kdist._core.types import ArrayInput
from kdist.kernels import Energy, Kernel
from kdist.measures import Measure


def energy_score(
    forecast: Real[ArrayInput, "*batch m d"] | Measure,
    observed: Real[ArrayInput, "*batch d"],
    *,
    weights: Real[ArrayInput, "*#batch m"] | None = None,
    kernel: Kernel = Energy(),
    fair: bool = False,
    mesh: Mesh | None = None,
) -> Any:
    """Return E h(X, y) − ½ E h(X, X′): d² between an ensemble and the observation. Lower is better.

    A member with a NaN or a masked entry is left out. An item whose observation has one, or that
    has no member left, scores NaN.

    Args:
        forecast: `[..., m, d]`, or a `Measure` of that shape.
        observed: `[..., d]`, with the same batch axes. They do not broadcast.
        weights: The members' weights, `[m]` or `[..., m]`; equal by default.
        kernel: As in `squared_distance`.
        fair: Leave out each member's pair with itself, so that a small ensemble is not penalised.
            An item then needs two members.
        mesh: As in `squared_distance`.

    Example:
        >>> float(energy_score([[0, 0], [6, 8]], [3, 4]))
        2.5

    References:
        T. Gneiting and A. E. Raftery, "Strictly proper scoring rules, prediction, and estimation",
        Journal of the American Statistical Association 102(477), 2007.
    """
    forecast, weights = _split_measure(forecast, weights)
    order = get_column_order(
        get_column_names(observed), get_column_names(forecast), ("observed", "forecast")
    )
    members, observed = _fill_masked(forecast, "forecast"), _fill_masked(observed, "observed")
    if members.ndim < 2 or observed.shape != members.shape[:-2] + members.shape[-1:]:
        shapes = f"{list(members.shape)} and {list(observed.shape)}"
        raise ValueError(
            f"forecast and observed must have shapes [..., m, d] and [..., d], not {shapes}"
        )
    return _compute_scores(
        members, observed[..., order or slice(None)], weights, kernel, bool(fair), mesh
    )


def crps(
    forecast: Real[ArrayInput, "*batch m"] | Measure,
    observed: Real[ArrayInput, "*batch"],
    *,
    weights: Real[ArrayInput, "*#batch m"] | None = None,
    fair: bool = False,
    mesh: Mesh | None = None,
) -> Any:
    """Return the continuous ranked probability score: the `energy_score` of scalars.

    Args:
        forecast: `[..., m]`, or a `Measure` on scalars.
        observed: `[...]`, with the same batch axes.
        weights: As in `energy_score`.
        fair: Likewise.
        mesh: Likewise.

    Example:
        >>> crps([[0, 4], [1, 1]], [2, 0]).tolist()
        [1.0, 1.0]
    """
    is_measure = isinstance(forecast, Measure)
    forecast, weights = _split_measure(forecast, weights)
    members, observed = _fill_masked(forecast, "forecast"), _fill_masked(observed, "observed")
    members = members[..., 0] if is_measure and members.shape[-1] == 1 else members
    if members.ndim < 1 or observed.shape != members.shape[:-1]:
        shapes = f"{list(members.shape)} and {list(observed.shape)}"
        raise ValueError(f"forecast and observed must have shapes [..., m] and [...], not {shapes}")
    return _compute_scores(
        members[..., None], observed[..., None], weights, Energy(), bool(fair), mesh
    )


def _split_measure(forecast: ArrayInput | Measure, weights: ArrayInput | None) -> tuple[Any, Any]:
    if isinstance(forecast, Measure) and weights is not None:
        raise ValueError("weights cannot be given for a forecast that is a measure already")
    forecast, weights = forecast if isinstance(forecast, Measure) else (forecast, weights)
    return forecast, None if weights is None else as_weights(weights, "weights")


def _fill_masked(value: ArrayInput, name: str) -> Any:
    array, masked = as_array(value, name)
    return array if masked is None else np.where(masked, np.nan, array)


def _compute_scores(
    members: Real[Any, "*batch m d"],
    observed: Real[Any, "*batch d"],
    weights: Real[Any, "*#batch m"] | None,
    kernel: Kernel,
    fair: bool,
    mesh: Mesh | None,
) -> Any:
    shape, size = members.shape[:-2], members.shape[-2]
    if weights is not None and weights.shape not in ((size,), (*shape, size)):
        raise ValueError(
            f"weights must have shape {[size]} or {[*shape, size]}, not {list(weights.shape)}"
        )
    if weights is not None and not is_traced(weights):
        check_weights(np.asarray(weights).min(-1), np.asarray(weights).max(-1), "weights")
    xp = jnp if has_jax_array([members, observed, weights]) else np
    if xp is np and weights is None and mesh is None and can_score_by_sorting(kernel, members):
        scores = score_by_sorting(members[..., 0], observed[..., 0], fair)
        if np.isfinite(scores).all():
            return scores[()]
    has_score: Any = np.broadcast_to(size > fair, shape)
    if (
        xp is jnp
        or weights is not None
        or not has_score.all()
        or np.isnan(members.sum() + observed.sum())
    ):
        weights = xp.where(xp.isnan(members).any(axis=-1), 0, True if weights is None else weights)
        has_score = ((weights > 0).sum(axis=-1) > fair) & ~xp.isnan(observed).any(axis=-1)
        if not is_traced(has_score):  # an item with no score would raise an error
            placeholder = np.asarray(
                0.5 / members.shape[-1] if members.dtype.kind == "f" else 1, members.dtype
            )
            members = xp.where(has_score[..., None, None], members, placeholder)
            observed = xp.where(has_score[..., None], observed, placeholder)
            weights = xp.where(has_score[..., None], weights, 1)
    call = Call.create(
        kernel, mesh, {"forecast": Measure(members, weights), "observed": observed[..., None, :]}
    )
    scores = call.transfer_results(compute_squared_distances(call, (fair and size > 1, False)))
    xp = np if isinstance(scores, np.ndarray | np.generic) else jnp
    return xp.where(has_score, scores, np.nan)[()]
