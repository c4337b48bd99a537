"""Sums over scalars on the host, where NumPy sorts far faster than XLA."""

from math import prod

import numpy as np
from jaxtyping import Float

from kdist._batching import precision
from kdist._batching.call import Call
from kdist._core.devices import Placement
from kdist._ops import sorted_1d
from kdist.batches import Ragged
from kdist.kernels import Kernel, is_euclidean
from kdist.measures import Measure


def should_sort_on_host(call: Call) -> bool:
    """Tell whether all of a call's items are sets of scalars that are best sorted on the host."""
    if call.dim > 1 or call.is_on_device or not prod(call.shape):
        return False
    return sorted_1d.should_sort(
        call.kernel, sum(int(call.get_lengths(name).min()) for name in call.measures), 1
    )


def sum_signed_distances(call: Call) -> np.ndarray:
    """Return the mean of |x − y| under μ − ν, for each item of a call that sorts on the host."""
    call = call.move_to_host()
    sums = []
    mus, nus = map(call.flatten, call.measures)
    for i, j in zip(*map(call.get_item_indices, call.measures), strict=True):
        (x, a), (y, b) = _sort_set(mus, i), _sort_set(nus, j)
        positions = np.concatenate([x, y])
        order = np.argsort(positions, kind="stable")  # merges the two sorted runs
        positions = positions[order]
        with np.errstate(all="ignore"):
            if positions.dtype.kind != "f":
                positions = precision.subtract_origin(positions, positions[[len(positions) // 2]])
            sums.append(
                sorted_1d.sum_gaps(
                    np, positions.astype(float, copy=False), np.concatenate([a, -b])[order]
                )
            )
    if not np.isfinite(sums).all():
        raise call.create_error()
    return np.array(sums, call.result_dtype).reshape(call.shape)


def _sort_set(batch: Ragged, item: int) -> Measure:
    points, weights = batch.get_members(item)
    points = points[:, 0]
    if weights is None:
        return Measure(np.sort(points), np.full(len(points), 1 / len(points)))
    entries = np.flatnonzero(weights)
    order = entries[np.argsort(points[entries])]
    return Measure(points[order], weights[order] / weights.sum(dtype=float))


def can_score_by_sorting(kernel: Kernel, members: Float[np.ndarray, "... m d"]) -> bool:
    """Tell whether ensembles `[..., m, d]` are scalars in plain floats, under |x − y|."""
    is_plain = members.dtype in (np.float32, np.float64) and members.size > 0
    return is_euclidean(kernel) and members.shape[-1] == 1 < members.shape[-2] <= 2048 and is_plain


def score_by_sorting(
    members: Float[np.ndarray, "... m"], observed: Float[np.ndarray, "..."], fair: bool
) -> Float[np.ndarray, "..."]:
    """Return the CRPS of ensembles `[..., m]` of equal weights, from their order statistics."""
    size = members.shape[-1]
    shape = observed.shape
    members, observed = members.reshape(-1, size), observed.reshape(-1, 1)
    dtype = np.result_type(members, observed)
    # A member's share in the mean of |x − x′|: it lies above so many others, and below the rest.
    ranks = (2 * (2 * np.arange(size) + 1 - size) / (size * (size - fair))).astype(dtype)
    step = max(2**17 // size, 1)
    weights = np.full(size, 1 / size, dtype)

    def score_block(start: int) -> np.ndarray:
        with np.errstate(invalid="ignore"):
            errors = members[start : start + step] - observed[start : start + step]
            errors.sort(axis=1)
            within = np.einsum("ij,j->i", errors, ranks)
            return np.asarray(
                np.einsum("ij,j->i", np.abs(errors, out=errors), weights) - within / 2
            )

    starts = range(0, len(members), step)
    return np.concatenate(Placement.get_current().map(score_block, starts)).reshape(shape)
