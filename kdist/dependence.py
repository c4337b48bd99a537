"""Distance covariance, distance correlation, and a test of independence."""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.sharding import Mesh
from jaxtyping import Real

from kdist._batching.variables import Variables
from kdist._core.devices import Placement, compile_function
from kdist._core.kernel_forms import Stack
from kdist._core.numerics import take_root
from kdist._core.options import as_key, check_count
from kdist._core.types import ArrayInput, Key
from kdist._solvers.covariance import (
    compute_covariances,
    compute_sorted_covariances,
    permute_rows,
    permute_sorted_rows,
)
from kdist._solvers.maximum import (
    AutoStack,
    KernelChoice,
    count_kernels,
    join_kernels,
    list_kernels,
)
from kdist.kernels import Energy, Kernel, is_euclidean
from kdist.significance import MAX_PERMUTATIONS, Significance, add_kernels, compute_pvalue

MIN_SORTED_SIZE = 8192
"""The number of scalars from which sorting beats tiles, on a device and in a test."""


def distance_covariance(
    x: Real[ArrayInput, "n ..."],
    y: Real[ArrayInput, "n ..."],
    *,
    kernel: Kernel = Energy(),
    unbiased: bool = False,
    mesh: Mesh | None = None,
) -> Any:
    """Return the distance covariance of paired rows, which is 0 only under independence.

    Its square is the mean product of the two doubly centred matrices of h. Under `Gaussian`, that
    is HSIC. Memory is linear in n; for two scalar variables under `Energy()`, time is n log n.

    Args:
        x: `[n, d]` or `[n]`. A row with a masked entry is left out of both.
        y: `[n, e]` or `[n]`.
        kernel: As in `squared_distance`.
        unbiased: Return the unbiased estimate of the square, as dcor's `u_distance_covariance_sqr`
            does. It can be negative, and so has no root. It needs four rows.
        mesh: As in `squared_distance`.

    Example:
        >>> float(distance_covariance([0, 2], [0, 8]))
        2.0

    References:
        G. J. Székely, M. L. Rizzo and N. K. Bakirov, "Measuring and testing dependence by
        correlation of distances", Annals of Statistics 35(6), 2007.
    """
    variables, scale = Variables.create(kernel, mesh, x, y, 4 if unbiased else 1).rescale()
    squared = _compute_covariances(variables, bool(unbiased))[0]
    return squared * scale * scale if unbiased else take_root(squared.clip(0)) * scale


def distance_correlation(
    x: Real[ArrayInput, "n ..."],
    y: Real[ArrayInput, "n ..."],
    *,
    kernel: Kernel = Energy(),
    unbiased: bool = False,
    mesh: Mesh | None = None,
) -> Any:
    """Return `distance_covariance` on a scale from 0 to 1. A constant variable gives 0.

    If `unbiased`, return the bias-corrected square, as dcor's `u_distance_correlation_sqr` does.

    Example:
        >>> round(float(distance_correlation([-2, -1, 0, 1, 2], [4, 1, 0, 1, 4])), 3)
        0.516
    """
    variables = Variables.create(kernel, mesh, x, y, 4 if unbiased else 1).rescale()[0]
    xy, xx, yy = _compute_covariances(variables, bool(unbiased))
    xp = jnp if isinstance(xy, Array) else np
    scale = take_root(xx.clip(0)) * take_root(yy.clip(0))
    squared = xp.minimum(xy / xp.where(scale == 0, xp.inf, scale), 1)
    return squared if unbiased else take_root(squared.clip(0))


def independence_test(
    x: Real[ArrayInput, "n ..."],
    y: Real[ArrayInput, "n ..."],
    *,
    kernel: KernelChoice = Energy(),
    unbiased: bool = False,
    permutations: int = 999,
    key: Key = None,
    mesh: Mesh | None = None,
) -> Significance:
    """Test whether paired rows are independent, by shuffling y's.

    The statistic is n times the squared `distance_covariance`, as in dcor and R's energy.
    `kernel`, `permutations` and `key` are as in `two_sample_test`. Under "auto" x and y have
    their own scales, so each of the result's kernels is a pair.

    Example:
        >>> float(independence_test(np.arange(-20, 20), np.arange(-20, 20) ** 2).pvalue) < 0.01
        True
    """
    permutations = check_count(permutations, "permutations", MAX_PERMUTATIONS)
    key = as_key(key)
    kernel = join_kernels(kernel)
    variables, scale = Variables.create(kernel, mesh, x, y, 4 if unbiased else 2, key).rescale()
    options = {"unbiased": bool(unbiased), "permutations": permutations}
    if _should_sort(variables, MIN_SORTED_SIZE) and not variables.is_on_device:
        x, y = (points[:, 0] for points in variables.get_points())
        values = permute_sorted_rows(x, y, np.asarray(key), bool(unbiased), permutations)
        statistic, count = variables.transfer_results(values)
        return Significance(statistic * scale * scale, compute_pvalue(count, permutations))
    pass_count = permutations / 2 * count_kernels(kernel)
    statistic, ranking, scales = variables.run(permute_rows, {"key": key}, options, pass_count)
    pvalue = compute_pvalue(ranking.extreme_counts.min(), permutations)
    kernels, y_kernels = (list_kernels(kernel, fitted) for fitted in scales)
    kernels = [*zip(kernels, y_kernels, strict=True)] if isinstance(kernel, AutoStack) else kernels
    result = Significance(statistic * scale * scale, pvalue)
    return add_kernels(result, kernels, ranking) if isinstance(kernel, Stack) else result


def _should_sort(variables: Variables, min_size: int) -> bool:
    is_scalar = all(call.dim == 1 for call in variables.calls)
    return is_euclidean(variables.kernel) and is_scalar and variables.size >= min_size


def _compute_covariances(variables: Variables, unbiased: bool) -> Any:
    """Return the squared covariance and the two variances."""
    if not _should_sort(variables, MIN_SORTED_SIZE if variables.is_on_device else 1):
        return variables.run(compute_covariances, {}, {"unbiased": unbiased}, 2)
    x, y = (points[:, 0] for points in variables.get_points())
    if variables.is_on_device:
        return compile_function(compute_sorted_covariances, 0, 3)(jnp, x, y, unbiased)
    map_jobs: Any = Placement.get_current().map if variables.size > 2**15 else map
    return variables.transfer_results(compute_sorted_covariances(np, x, y, unbiased, map_jobs))
