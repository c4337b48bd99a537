"""Choose the programs that give d² for each item of a call, and combine their means."""

from math import prod
from operator import mul
from typing import Any

import jax.numpy as jnp
import numpy as np
from jaxtyping import ArrayLike, Float

from kdist._batching.call import Call, count_items
from kdist._batching.host_sorting import should_sort_on_host, sum_signed_distances
from kdist._batching.items import map_items
from kdist._batching.means import (
    compute_cross_mean,
    compute_joint_means,
    compute_sorted_means,
    compute_within_mean,
)
from kdist._batching.program import Program
from kdist._core.inputs import require
from kdist._core.types import AnyArray, Namespace
from kdist._ops import sorted_1d

MAX_JOINED_LENGTH = 512
"""A pair of sets is one segment, so that one pass gives its three means. Under a trace, sets of
more points in all stay apart, so that a fixed one takes no part in the gradient's pass."""

MAX_REPEATED_LENGTH = 32
"""A measure of up to this many points is joined to every item that it meets."""


CROSS_MEAN = Program(compute_cross_mean, mul)


def combine_means(
    xp: Namespace,
    cross: Float[AnyArray, "..."],
    within_mu: Float[AnyArray, "..."] | float,
    within_nu: Float[AnyArray, "..."] | float,
    *,
    unbiased: bool = False,
    offset: Float[ArrayLike, ""] | None = None,
) -> Any:
    """Return d² from the means of h between and within two measures (eq. 2.37).

    With a kernel's `offset` c, return 2 − 2 cos for the measures' angle under c − h instead.
    """
    value = cross - (within_mu / 2 + within_nu / 2)
    if offset is not None:  # by the law of cosines, which keeps the digits of a small angle
        a, b = (xp.sqrt(xp.maximum(offset - m, 1e-6 * offset)) for m in (within_mu, within_nu))
        value = (value - (a - b) ** 2 / 2) * (2 / a) / b
    if unbiased:
        return value
    return xp.maximum(value, 0) if xp is np else xp.where(value < 0, 0, value)


def require_two_points(call: Call) -> None:
    """Refuse measures that have no unbiased estimate."""
    for name in call.measures:
        message = "needs two points of positive weight for an unbiased estimate"
        require(call.count_weighted_points(name) >= 2, name, message)


def compute_squared_distances(
    call: Call,
    unbiased: tuple[bool, bool] = (False, False),
    offset: Float[ArrayLike, ""] | None = None,
) -> Any:
    """Return `combine_means` for each item of a call of two measures."""
    lengths = {name: call.get_mean_length(name) for name in call.measures}
    is_plain = offset is None and not any(unbiased)
    xp = jnp if call.is_on_device else np
    if is_plain and should_sort_on_host(call):
        return combine_means(np, -sum_signed_distances(call) / 2, 0, 0)
    total_length = sum(lengths.values())
    count = prod(call.shape)
    repeated = [n for name, n in lengths.items() if count_items(call.measures[name]) < count]
    sorted_length = min(lengths.values()) if repeated else total_length
    is_joinable = total_length <= MAX_JOINED_LENGTH or not call.is_traced
    if offset is None and sorted_1d.should_sort(call.kernel, sorted_length, call.dim):
        options: tuple = (("unbiased", unbiased),)
        program = Program(
            compute_sorted_means, _count_sorting_cost, options, joins=True, is_shareable=False
        )
        means = xp.unstack(map_items(program, call), axis=-1)
    elif is_joinable and max(repeated, default=0) <= MAX_REPEATED_LENGTH:
        # The host needs the mean between the sets, to tell whether it may round wide points.
        is_signed = is_plain and (call.is_traced or not call.is_wide)
        options = ("unbiased", unbiased), ("is_signed", is_signed)
        program = Program(compute_joint_means, _count_joint_pairs, options, joins=True)
        means = xp.unstack(map_items(program, call), axis=-1)
    else:
        cross = map_items(CROSS_MEAN, call)[..., 0]
        within = [compute_within_means(call, *pair) for pair in zip(lengths, unbiased, strict=True)]
        means = cross, *within
    return combine_means(xp, *means, unbiased=any(unbiased), offset=offset)


def compute_within_means(call: Call, name: str, unbiased: bool = False) -> Any:
    """Return the mean of h within each item of one of a call's measures."""
    by_sorting = sorted_1d.should_sort(call.kernel, call.get_mean_length(name), call.dim)
    options = ("unbiased", unbiased), ("by_sorting", by_sorting)
    count_pairs = _count_sorting_cost if by_sorting else _count_joint_pairs
    program = Program(compute_within_mean, count_pairs, options, is_shareable=not by_sorting)
    return map_items(program, call.select(name))[..., 0]


def _count_joint_pairs(*lengths: float) -> float:
    return sum(lengths) ** 2 / 2


def _count_sorting_cost(*lengths: float) -> float:
    return 256 * sum(lengths)
