"""Permutation tests of whether samples come from one distribution."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from operator import attrgetter
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh
from jax.tree_util import Partial
from jaxtyping import Float

from kdist._batching.buckets import round_coarsely, round_finely
from kdist._batching.call import Call, get_batch_shape
from kdist._batching.items import map_items
from kdist._batching.program import Arrays, ItemProgram
from kdist._core.choices import SignificanceMethod, check_choice
from kdist._core.indexing import round_to_power_of_2
from kdist._core.inputs import require
from kdist._core.kernel_forms import Stack, split_kernel
from kdist._core.numerics import is_traced
from kdist._core.options import as_key, check_count
from kdist._core.types import AnyArray, Key
from kdist._ops.features import has_features, require_features
from kdist._solvers.grouped import FEATURE_COUNT
from kdist._solvers.maximum import KernelChoice, Ranking, count_kernels, join_kernels, list_kernels
from kdist._solvers.permutations import Outcome, is_sortable, run_estimated_test, run_exact_test
from kdist.kernels import Energy, Kernel
from kdist.measures import MeasureLike

MAX_EXACT_SIZE, MAX_EXACT_COST = 8000, 2.5e11
"""The method "auto" is exact up to so many points, and else up to so many multiplications."""

MAX_PERMUTATIONS = 10**7


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Significance:
    """The result of `kdist.two_sample_test` and `kdist.independence_test`.

    Attributes:
        statistic: 2d²·nm/(n + m), summed over all pairs of samples, as in dcor and R's energy.
            Of several kernels, it is that of the first, which under "auto" is `Energy()`.
        pvalue: (1 + the number of permutations that reach the statistic) / (1 + permutations).
        method: Which test ran: "exact" or "estimate".
        kernel_index: Which of `kernels` had the highest score; None for a single kernel.
        kernels: Those of a list, or of "auto". In a batch, their scales have the batch's shape.
    """

    statistic: Any
    pvalue: Any
    method: str = field(default="exact", metadata={"static": True})
    kernel_index: Any = None
    kernels: tuple[Any, ...] = ()

    @property
    def kernel(self) -> Any:
        """The kernel that decided one test outside `jit`; None for a single kernel."""
        if np.ndim(self.kernel_index):
            raise ValueError(
                "each test of a batch has its own kernel: use kernel_index and kernels"
            )
        return self.kernels[int(self.kernel_index)] if self.kernels else None


def two_sample_test(
    *samples: MeasureLike,
    kernel: KernelChoice = Energy(),
    permutations: int = 999,
    method: SignificanceMethod = "auto",
    key: Key = None,
    mesh: Mesh | None = None,
) -> Significance:
    """Test whether two or more samples come from the same distribution.

    Args:
        *samples: Points `[n_i, d]`, or batches of them. Each point is one observation, so the
            weights of a `Measure` must be equal, apart from padding.
        kernel: As in `squared_distance`; or a list of kernels, whose statistics are standardized
            over the same permutations, and of which the maximum is tested. "auto" lists `Energy()`
            and two `Laplace` kernels, with scales from the pooled points. The level stays exact.
        permutations: How many random relabellings to compare with, up to 10,000,000.
        method: "estimate" takes linear time: it permutes random groups of points, and estimates
            the statistic as `estimate` does. Its level is exact too. "auto" is "exact" while that
            takes a few seconds for the largest item, and for a kernel that cannot be estimated.
        key: A JAX key or an integer seed.
        mesh: As in `squared_distance`.

    Example:
        >>> float(two_sample_test(np.arange(30), np.arange(30) + 40).pvalue)
        0.001
    """
    if len(samples) < 2:
        raise ValueError(f"two_sample_test needs at least two samples; got {len(samples)}")
    kernel = join_kernels(kernel)
    outcome, method = run_test(samples, kernel, permutations, method, key, mesh)
    result = Significance(outcome.statistic, outcome.pvalue, method)
    if not isinstance(kernel, Stack):
        return result
    return add_kernels(result, list_kernels(kernel, outcome.scales), outcome.ranking)


def add_kernels(result: Significance, kernels: Sequence[Any], ranking: Ranking) -> Significance:
    """Return the result with its `kernels`, and the index of the one that decided."""
    if is_traced(result):  # `jit` can return a plain function only as a pytree
        kernels = jax.tree.map(lambda leaf: Partial(leaf) if callable(leaf) else leaf, kernels)
    return replace(result, kernel_index=ranking.scores.argmax(axis=-1), kernels=tuple(kernels))


def run_test(
    samples: Sequence[MeasureLike],
    kernel: Kernel,
    permutations: int,
    method: SignificanceMethod,
    key: Key,
    mesh: Mesh | None,
    with_interval: bool = False,
    column_widths: tuple[int, ...] = (),
) -> tuple[Outcome, SignificanceMethod]:
    """Do `two_sample_test` for the result of `join_kernels`. Only an exact test uses columns."""
    permutations = check_count(permutations, "permutations", MAX_PERMUTATIONS)
    key = as_key(key)
    call = Call.create(kernel, mesh, {f"sample {i}": s for i, s in enumerate(samples, 1)}, key)
    for name in () if call.is_on_device else call.measures:
        _require_equal_weights(call.move_to_host(), name)
    counts = [np.broadcast_to(call.count_weighted_points(n), call.shape) for n in call.measures]
    size = int(np.sum(counts, 0).max(initial=0))
    column_count = permutations * (len(samples) - 1)
    minor_size = int((np.sum(counts, axis=0) - np.max(counts, axis=0)).max(initial=0))
    method = choose_method(method, kernel, size, minor_size, call.dim, column_count)
    options = ("permutations", permutations), ("with_interval", with_interval)
    if method == "estimate":
        min_size = round_coarsely(int(np.min(counts, axis=0).max(initial=0)))
        program = ItemProgram(
            run_estimated_test,
            _count_estimated_cost,
            (*options, ("min_size", min_size)),
            column_count=2**14,
        )
    else:
        subset_size = choose_subset_size(kernel, size, minor_size, call.dim)
        value_count = permutations * (count_kernels(kernel) + len(column_widths))
        # Rounded, as a program compiles again for each value of its fields.
        values_per_point = round_to_power_of_2(value_count // max(size, 1))
        count_cost = partial(_count_exact_cost, kernel, subset_size, call.dim, column_count)
        program = ItemProgram(
            run_exact_test,
            lambda length: count_cost(length) / (call.dim + 32),
            (
                *options,
                ("subset_size", subset_size),
                ("column_widths", column_widths),
                ("may_have_outliers", True),
            ),
            joins=True,
            column_count=max(min(column_count, 1024) * count_kernels(kernel), values_per_point),
            requires_float64=attrgetter("is_unresolved"),
        )
    outcome = map_items(program, call, Arrays({"key": key}, {}))
    pvalue = compute_pvalue(outcome.ranking.extreme_counts.min(axis=-1), permutations)
    if call.is_traced:
        pvalue = jnp.where(outcome.is_saturated, jnp.nan, pvalue)
    elif outcome.is_saturated.any():
        raise ValueError(
            f"the scale of kernel={kernel!r} is too small for these points: nearly all pairs count "
            "as equally far. Choose a scale near median_distance of the samples"
        )
    return call.transfer_results(outcome._replace(pvalue=pvalue)), method


def compute_pvalue(extreme_count: Float[AnyArray, "..."], permutations: int) -> Any:
    """Return the p-value, from the number of permutations that reach the statistic."""
    xp = jnp if isinstance(extreme_count, jax.Array) else np
    return (1 + xp.asarray(extreme_count, float)) / (1 + permutations)


def choose_method(
    method: SignificanceMethod,
    kernel: Kernel,
    size: int,
    minor_size: int,
    dim: int,
    column_count: int,
) -> SignificanceMethod:
    """Choose the method for `size` points, of which `minor_size` are outside the largest sample."""
    check_choice("method", method, SignificanceMethod)
    if method == "estimate":
        for term in split_kernel(kernel):
            require_features(term)
    if method != "auto":
        return method
    subset_size = choose_subset_size(kernel, size, minor_size, dim)
    cost = _count_exact_cost(kernel, subset_size, dim, column_count, size)
    is_slow = size > MAX_EXACT_SIZE and cost > MAX_EXACT_COST
    return "estimate" if is_slow and all(map(has_features, split_kernel(kernel))) else "exact"


def choose_subset_size(kernel: Kernel, size: int, minor_size: int, dim: int) -> int:
    """Return the rounded `minor_size` if drawing only so many points is cheaper, and else 0."""
    is_cheaper = size > 1024 and 2 * minor_size**2 * (dim + 32) < size**2
    return round_finely(minor_size) if is_cheaper and not is_sortable(kernel, size, dim) else 0


def _count_exact_cost(
    kernel: Kernel, subset_size: int, dim: int, column_count: int, size: int
) -> float:
    """Estimate the multiplications of an exact test."""
    column_count *= count_kernels(kernel)
    if is_sortable(kernel, size, dim):
        return 64 * size * (column_count + 512)
    if subset_size:
        return (size**2 + subset_size**2 * column_count / 2) * (dim + 32)
    return size**2 / 2 * (dim + 32 + column_count) + size * column_count * (dim + 32)


def _count_estimated_cost(*lengths: int) -> float:
    return 2048 * sum(lengths) + 1024 * FEATURE_COUNT


def _require_equal_weights(call: Call, name: str) -> None:
    if (
        call.measures[name].weights is None
        or call.is_on_device
        or not len(batch := call.flatten(name))
    ):
        return
    weights = batch.weights[: batch.lengths.sum()]
    greatest = np.repeat(np.maximum.reduceat(weights, batch.starts), batch.lengths)
    equal = np.logical_and.reduceat((weights == 0) | (weights == greatest), batch.starts)
    message = "has unequal weights: repeat a point to count it more than once"
    require(equal.reshape(get_batch_shape(call.measures[name])), name, message)
