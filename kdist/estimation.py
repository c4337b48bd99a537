"""d² in linear time, from random projections."""

from jax.sharding import Mesh

from kdist._batching.call import Call
from kdist._batching.items import map_items
from kdist._batching.pair_distances import require_two_points
from kdist._batching.program import Arrays, ItemProgram
from kdist._core.options import as_key, check_count
from kdist._core.types import Key
from kdist._ops.features import require_features
from kdist._solvers.projections import BIN_COUNT, DEFAULT_PROJECTIONS, Estimate, estimate_pair
from kdist.kernels import Energy, Gaussian, Kernel, Laplace
from kdist.measures import MeasureLike

MAX_PROJECTIONS = 2**16


def estimate(
    mu: MeasureLike,
    nu: MeasureLike,
    *,
    kernel: Kernel = Energy(),
    unbiased: bool = False,
    projections: int = DEFAULT_PROJECTIONS,
    key: Key = None,
    mesh: Mesh | None = None,
) -> Estimate:
    """Estimate d² in time and memory linear in the number of points.

    Under `Energy()`, with F and G the distribution functions along a random direction θ,

        d²(μ, ν) = C_d · E_θ ∫ (F_θ − G_θ)²        (Lemma 1 and Theorem 1 of the thesis)

    Args:
        mu: As in `squared_distance`.
        nu: Likewise.
        kernel: `Energy()`, `Geodesic()`, `Gaussian` or `Laplace`.
        unbiased: As in `squared_distance`.
        projections: How many directions. Four times as many halve the error.
        key: A JAX key or an integer seed. In a training loop, give each step its own.
        mesh: As in `squared_distance`.

    Example:
        >>> round(float(estimate([[0, 0]], [[3, 4]]).squared_distance), 1)
        5.0
    """
    require_features(kernel)
    count = check_count(projections, "projections", MAX_PROJECTIONS)
    key = as_key(key)
    if count < 4:
        raise ValueError(f"projections must be at least 4 to give a standard error; got {count}")
    call = Call.create(kernel, mesh, {"mu": mu, "nu": nu}, key)
    if unbiased:
        require_two_points(call)
    options = (("projections", count), ("unbiased", bool(unbiased)))

    program = ItemProgram(
        estimate_pair,
        lambda *lengths: count * (8 * sum(lengths) + 4 * BIN_COUNT),
        options,
        column_count=count * BIN_COUNT // 64,
        # The phases of outliers need float64.
        rejects_outliers=bool(unbiased) or isinstance(kernel, Gaussian | Laplace),
    )
    return call.transfer_results(map_items(program, call, Arrays({"key": key}, {})))
