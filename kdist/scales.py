"""A scale for the kernels that need one."""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jaxtyping import Float, Int, Real

from kdist._batching import precision
from kdist._batching.call import Call, get_batch_shape
from kdist._core.numerics import inner, take_root
from kdist._core.types import AnyArray, Namespace
from kdist.kernels import Energy
from kdist.measures import MeasureLike, measure

MAX_PAIR_COUNT = 2**17


def median_distance(*samples: MeasureLike) -> Any:
    """Return the median distance between two of the pooled points: a scale for `Gaussian`.

    Pairs of equal points do not count, so the result is positive unless all points are equal.
    Beyond 512 points it comes from a fixed random choice of 131,072 pairs.

    Args:
        *samples: Sets of points, or measures, whose weights then count within each.

    Example:
        >>> float(median_distance([0, 1], [4]))
        3.0
    """
    call = Call.create(Energy(), None, {f"sample {i}": s for i, s in enumerate(samples, 1)})
    if not samples or any(map(get_batch_shape, call.measures.values())):
        raise ValueError("median_distance takes one or more sets of points, not batches: use vmap")
    xp: Any = jnp if call.is_on_device else np
    parts = [
        measure(*mu)
        for mu in (call if call.is_on_device else call.move_to_host()).measures.values()
    ]
    points = xp.concatenate([x for x, _ in parts])
    weights = xp.concatenate([a * (a > 0).sum() for _, a in parts])
    if xp is np and not weights.all():
        points, weights = points[weights > 0], weights[weights > 0]
    if (size := len(points)) ** 2 <= 2 * MAX_PAIR_COUNT:
        first, second = np.triu_indices(size, int(size > 1))
        pair_weights = weights[first] * weights[second]
    else:
        first, second, pair_weights = _draw_pairs(xp, points, weights)

    values = _compute_squares(xp, xp.where(weights[:, None] > 0, points, 0), first, second)
    order = xp.argsort(values)
    mass = xp.cumsum((pair_weights * (values > 0))[order])
    # Where the mass splits evenly, the two distances on either side count alike.
    middle = xp.searchsorted(mass, mass[-1] / 2 * xp.array([1 - 1e-6, 1 + 1e-6]))
    return call.transfer_results(take_root(values[order[middle]]).mean())


def _compute_squares(
    xp: Namespace,
    points: Real[AnyArray, "n d"],
    first: Int[AnyArray, " p"],
    second: Int[AnyArray, " p"],
) -> Any:
    """Return the squared distances between the rows `first` and the rows `second`."""
    block_size = 2**16 if xp is np else 2**22  # on the host, a block stays in the cache
    step = max(block_size // points.shape[1], 1)
    blocks = []
    for start in range(0, len(first), step):
        x, y = (xp.take(points, rows[start : start + step], axis=0) for rows in (first, second))
        gaps = precision.subtract_origin(x, y, xp)
        blocks.append(
            precision.compute_squared_norms(gaps.astype(float)) if xp is np else inner(gaps, gaps)
        )
    return xp.concatenate(blocks)


def _draw_pairs(
    xp: Namespace, points: Real[AnyArray, "n d"], weights: Float[AnyArray, " n"]
) -> tuple[Any, Any, Any]:
    """Draw pairs of rows by weight, with their multiplicities, so that most pairs are distinct.

    The first of a pair is never the point that holds most of the weight, if there is one.
    """
    quantiles = np.random.default_rng(0).random((2, MAX_PAIR_COUNT))

    def draw_rows(weights: AnyArray, quantiles: np.ndarray) -> Any:
        mass = xp.cumsum(weights)
        return xp.searchsorted(mass, mass[-1] * (1 - np.sort(quantiles)[::-1]))

    mode = xp.sort(points[draw_rows(weights, quantiles[0, :63])], axis=0)[31]
    is_other = (points != mode[None]).any(axis=1)
    first = draw_rows(weights * is_other, quantiles[0])
    second = draw_rows(weights, quantiles[1])[np.argsort(quantiles[1])]
    return first, second, xp.where(is_other[second], 1.0, 2.0)
