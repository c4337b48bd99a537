"""Select from a large set in near-linear time, by selecting within blocks of nearby points.

Each round keeps a share of every block, as Compress++ does (Shetty, Dwivedi and Mackey, 2022).
The blocks come from a k-d tree, so that each needs to get only its own neighbourhood right.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
from jaxtyping import Int, Real

from kdist._batching import precision
from kdist._batching.call import Call
from kdist._core.indexing import ceil_div
from kdist._ops.features import has_features
from kdist.batches import ragged
from kdist.kernels import Geodesic, Kernel
from kdist.measures import is_uniform

MAX_EXACT_SIZE, MAX_SEARCHED_K = 50_000, 2048
CORESET_SIZE, BLOCK_SIZE, MAX_RATIO = 12_288, 512, 10
"""The points of a last search; the size of a block; and at most how many a round thins to one."""


def should_thin(call: Call, k: int) -> bool:
    """Tell whether a call is for one large set, from which thinning can choose k rows."""
    mu = call.measures["mu"]
    if call.is_traced or call.shape or not has_features(call.kernel):
        return False
    size = len(mu.points) if mu.weights is None else int(np.count_nonzero(mu.weights))
    if k <= MAX_SEARCHED_K:
        return size > MAX_EXACT_SIZE and k > 1
    return size > max(10_000, k)


def thin_and_select(call: Call, k: int, distinct: bool, select: Callable[..., Any]) -> np.ndarray:
    """Return k rows in order, or −1 for a shortfall. `select` is the public function."""
    points, weights = call.measures["mu"]
    rng = np.random.default_rng(0)
    select = partial(select, kernel=call.kernel, mesh=call.mesh)
    rows = weighted_rows = np.arange(len(points)) if weights is None else np.flatnonzero(weights)
    target_count = k if k > MAX_SEARCHED_K else CORESET_SIZE
    if not is_uniform(weights):
        mass = np.cumsum(weights, dtype=float)
        count = max(MAX_RATIO * CORESET_SIZE, 4 * k)
        rows = np.searchsorted(mass, (np.arange(count) + rng.random(count)) * (mass[-1] / count))
    elif len(rows) > 32 * target_count:  # beyond this, a plain sample's error is lost in the others
        rows = np.sort(rng.choice(rows, 32 * target_count, replace=False))
    while len(rows) > target_count:
        count = (
            target_count
            if len(rows) <= MAX_RATIO * target_count
            else int((len(rows) * target_count) ** 0.5)
        )
        # The errors of small blocks add up, which only a last search would correct.
        block = 2 * BLOCK_SIZE if count == k else BLOCK_SIZE
        rows = rows[_order_by_tree(call.kernel, points[rows], block // 4)]
        rows = _thin(points, rows, max(count, len(rows) // MAX_RATIO), block, select)
    if k > MAX_SEARCHED_K:
        is_unique = not distinct and is_uniform(weights)
        return (
            np.sort(rows)
            if is_unique
            else _separate_repeats(call.kernel, points, rows, weighted_rows, distinct)
        )
    pool = np.unique(rows)
    candidates = None if len(pool) == len(rows) else points[pool]
    indices = select(
        points[np.sort(rows)], k, candidates=candidates, distinct=distinct, method="swap"
    ).indices
    if indices[-1] >= 0:
        return np.asarray(pool[indices])
    # Too few distinct rows have been kept, so the rest must be searched too.
    indices = select(
        points[rows], k, candidates=points[weighted_rows], distinct=distinct, method="greedy"
    ).indices
    return np.where(indices < 0, -1, weighted_rows[indices])


def _separate_repeats(
    kernel: Kernel,
    points: Real[np.ndarray, "n d"],
    rows: Int[np.ndarray, " m"],
    pool: np.ndarray,
    distinct: bool,
) -> np.ndarray:
    """Move repeated rows, or if `distinct` repeated points, to free ones nearby in the `pool`."""
    from scipy.optimize import isotonic_regression

    members = np.searchsorted(pool, rows)
    if distinct:
        _, firsts, inverse = np.unique(points[pool] + 0, True, True, axis=0)
        pool = pool[firsts]
        members = inverse[members]
    if len(pool) <= len(rows):
        return np.pad(np.sort(pool), (0, len(rows) - len(pool)), constant_values=-1)
    order = _order_by_tree(kernel, points[pool], BLOCK_SIZE // 32)
    steps = np.arange(len(rows))
    # Ranks are distinct if, less their index, they do not decrease.
    gaps = isotonic_regression(np.sort(np.argsort(order)[members]) - steps).x.round().astype(int)
    return np.sort(pool[order[gaps.clip(0, len(pool) - len(rows)) + steps]])


def _order_by_tree(kernel: Kernel, points: Real[np.ndarray, "n d"], leaf: int) -> np.ndarray:
    """Return an order in which nearby points stand together."""
    from scipy.spatial import KDTree

    points = precision.subtract_origin(points, points[:1]) if points.dtype.kind != "f" else points
    points = precision.normalize_rows(points) if isinstance(kernel, Geodesic) else points
    return np.asarray(KDTree(points, leaf, compact_nodes=False).indices)


def _thin(
    points: Real[np.ndarray, "n d"],
    rows: Int[np.ndarray, " m"],
    count: int,
    block: int,
    select: Callable[..., Any],
) -> np.ndarray:
    """Keep `count` of the rows: as many from each block."""
    max_count = (block - 1) * count // len(rows)
    kept_count = min(
        range(max_count, max_count * 3 // 4, -1), key=lambda kept_count: -count % kept_count
    )
    blocks = ceil_div(count, kept_count)
    cuts = np.arange(blocks + 1) * len(rows) // blocks
    batch = ragged(rows, table=points, lengths=np.diff(cuts))
    indices = select(batch, kept_count, method="swap").indices
    kept = rows[(cuts[:-1, None] + indices)[indices >= 0]]
    return np.delete(kept, np.arange(len(kept) - count) * len(kept) // max(len(kept) - count, 1))
