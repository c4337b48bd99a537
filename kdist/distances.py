"""The distance between two measures."""

from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
from jax.sharding import Mesh
from jaxtyping import ArrayLike, Float

from kdist._batching.angles import get_offset, has_offset
from kdist._batching.call import Call
from kdist._batching.pair_distances import compute_squared_distances, require_two_points
from kdist._batching.small_pair import compute_small_pair
from kdist._core.numerics import take_root
from kdist.kernels import Energy, Kernel
from kdist.measures import MeasureLike


def squared_distance(
    mu: MeasureLike,
    nu: MeasureLike,
    *,
    kernel: Kernel = Energy(),
    unbiased: bool = False,
    mesh: Mesh | None = None,
) -> Any:
    """Return the squared kernel distance (eq. 2.37 and 2.40 of the thesis).

        d²(μ, ν) = Σ a_i b_j h(x_i, y_j) − ½ Σ a_i a_i' h(x_i, x_i') − ½ Σ b_j b_j' h(y_j, y_j')

    Memory is linear in the number of points, for the gradient too.

    Args:
        mu: Points `[n, d]`, a `Measure`, a batch of either, or a ragged batch.
        nu: Likewise. Batch axes broadcast.
        kernel: A built-in kernel, or your own function h(x, y) of two points.
        unbiased: Leave out each set's diagonal, to estimate d² between the distributions that
            the sets were drawn from. The estimate can be negative.
        mesh: Devices to spread the work over; by default the active mesh, if any.

    Returns:
        One number for each pair of measures: from NumPy for NumPy input, else from JAX.

    Example:
        >>> float(squared_distance([-1, 1], [0]))
        0.5
    """
    return _evaluate(kernel, mesh, {"mu": mu, "nu": nu}, lambda squared: squared, bool(unbiased))


def distance(
    mu: MeasureLike,
    nu: MeasureLike,
    *,
    kernel: Kernel = Energy(),
    normalize: bool = False,
    mesh: Mesh | None = None,
) -> Any:
    """Return the root of `squared_distance`, which obeys the triangle inequality.

    Args:
        mu: As in `squared_distance`.
        nu: Likewise.
        kernel: Likewise.
        normalize: Return √(2 − 2 cos), for the angle between the measures in the feature space of
            c − h. It is a metric too, under which a large set is no nearer to all others. It takes
            `Gaussian`, `Laplace`, `Geodesic`, or `Energy` on points of length at most 1.
        mesh: As in `squared_distance`.

    Example:
        >>> float(distance([[0, 0]], [[0, 9]]))
        3.0
        >>> round(float(distance([[1, 0]], [[0, 1]], normalize=True)) ** 2, 4)  # at right angles
        2.0
    """
    return _evaluate(kernel, mesh, {"mu": mu, "nu": nu}, take_root, normalize=bool(normalize))


def energy_distance(
    x: MeasureLike,
    y: MeasureLike,
    *,
    alpha: Float[ArrayLike, ""] = 1.0,
    unbiased: bool = False,
    mesh: Mesh | None = None,
) -> Any:
    """Return 2 E‖X − Y‖^α − E‖X − X'‖^α − E‖Y − Y'‖^α, as dcor does: twice `squared_distance`.

    Example:
        >>> float(energy_distance([10000], [10001]))
        2.0

    References:
        G. J. Székely and M. L. Rizzo, "Energy statistics: a class of statistics based on
        distances", Journal of Statistical Planning and Inference 143(8), 2013.
    """
    return _evaluate(Energy(alpha), mesh, {"x": x, "y": y}, lambda d2: 2 * d2, bool(unbiased))


def _evaluate(
    kernel: Kernel,
    mesh: Mesh | None,
    named: dict[str, Any],
    transform: Callable[[Any], Any],
    unbiased: bool = False,
    normalize: bool = False,
) -> Any:
    """Return `transform(d²)`. For input on the host it is applied there, and compiles nothing."""
    is_plain = mesh is None and not (unbiased or normalize)
    if is_plain and (value := compute_small_pair(kernel, *named.values())) is not None:
        return transform(value)
    call = Call.create(kernel, mesh, named)
    offset = get_offset(call) if normalize else None
    if unbiased:
        require_two_points(call)
    value = compute_squared_distances(call, (unbiased, unbiased), offset)
    if normalize and call.is_traced:
        value = jnp.where(jnp.logical_and(*has_offset(call)), value, jnp.nan)
    return call.transfer_results(transform(value))
