"""Replace a measure by a few free points."""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np
import optax
from jax import Array
from jax.sharding import Mesh

from kdist._batching.call import Call
from kdist._batching.items import map_items
from kdist._batching.program import Arrays, ItemProgram
from kdist._core.inputs import require
from kdist._core.options import as_key, check_count
from kdist._core.types import Key
from kdist._solvers.diracs import Compression, fit_diracs, get_sample_size, should_sample
from kdist.kernels import Energy, Kernel, is_euclidean
from kdist.measures import MeasureLike


def compress(
    mu: MeasureLike,
    k: int,
    *,
    kernel: Kernel = Energy(),
    optimizer: optax.GradientTransformation | None = None,
    steps: int | None = None,
    init: MeasureLike = None,
    key: Key = None,
    fit_weights: bool = False,
    mesh: Mesh | None = None,
) -> Compression:
    """Find k Diracs, anywhere in space, whose measure is near `mu` (eq. 2.38).

    The result is the best iterate, so it is never worse than the start. A measure with fewer
    than k distinct points comes back as it is, with weight 0 on the other Diracs. For scalars
    under `Energy()`, the best Diracs are the quantiles at (2i − 1) / 2k, and need no search.

    Args:
        mu: A measure, or a batch of them; or a distribution, as a function `sampler(key, n)` that
            draws n points. Under `Energy()` and with no `init`, over 50,000 points take linear
            time, and d² is then an `estimate`.
        k: The number of Diracs.
        kernel: As in `squared_distance`. Under `Geodesic` the Diracs have length 1, and under
            `Poincare` they stay inside the ball.
        optimizer: Any optax optimizer. A step of 1 moves a Dirac by the radius of the points
            nearest to it, so `optax.adam(0.1)` suits data of any scale. Reuse the object: each
            new one compiles anew. The default has nothing to tune.
        steps: How many steps to take. By default, until d² stops falling.
        init: The k starting points, or a measure of them. By default, those of `select`.
        key: A JAX key or an integer seed, used to sample large sources.
        fit_weights: Fit the weights too, on the simplex.
        mesh: As in `squared_distance`.

    Example:
        >>> compress([0, 1, 2, 10, 11, 12], 2).points.round(2).tolist()
        [[1.0], [11.0]]
    """
    k = check_count(k, "k")
    steps = None if steps is None else check_count(steps, "steps")
    if optimizer is not None and not isinstance(optimizer, optax.GradientTransformation):
        raise ValueError(f"optimizer must be like optax.adam(0.1); got {optimizer!r}")
    key = as_key(key)
    if callable(mu):
        min_size = 2**16 if is_euclidean(kernel) else 2**15  # the former in linear time
        mu = _call_sampler(mu, jax.random.wrap_key_data(key), min(max(256 * k, min_size), 2**20))
    call = Call.create(kernel, mesh, {"mu": mu} | ({} if init is None else {"init": init}), key)
    if init is not None and not call.is_traced:
        require(call.get_lengths("init") == k, "init", f"must have k={k} points")
    options = {"k": k, "optimizer": optimizer, "steps": steps, "fit_weights": bool(fit_weights)}

    def count_pairs(size: int, init_size: int = 0) -> int:
        if should_sample(kernel, size) and not init_size:  # most steps are then taken on a sample
            return get_sample_size(k) ** 2 + (steps or 32) * k * (size + k)
        return size**2 + (steps or 64) * k * (size + k)

    program = ItemProgram(
        fit_diracs,
        count_pairs,
        (*options.items(), ("may_have_outliers", True)),
        column_count=2 * call.dim,
        returns_points=True,
        # A measure that is its own compression must come back with all its digits.
        requires_float64=lambda result: (result.squared_distance == 0) & call.is_wide,
    )
    return call.transfer_results(map_items(program, call, Arrays({"key": key}, {})))


def _call_sampler(sampler: Callable, key: Array, size: int) -> Any:
    points = sampler(key, size)
    if np.ndim(points) not in (1, 2) or len(points) != size:
        shape = list(np.shape(points))
        raise ValueError(f"sampler(key, n) must give [n] or [n, d], but for n={size} gives {shape}")
    return points
