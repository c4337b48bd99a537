"""The best k-subset, by scoring every one."""

from functools import cache
from itertools import combinations
from math import comb
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jaxtyping import Float, Int

from kdist._core.numerics import find_first_minimum
from kdist._ops.segments import gather
from kdist.settings import get_tile_size

AUTO_BUDGET, EXACT_BUDGET = 2**19, 2**32
"""Budgets of table look-ups for one measure; a subset takes about k² of them."""

BATCH_BLOCK_SIZE = 560
"""The most subsets in one step for a batch: as many as 16 candidates have triplets."""

MAX_CANDIDATES = 8192
"""An exact search holds h for all pairs of candidates."""


@cache
def get_max_candidates(k: int, budget: int) -> int:
    """Return the maximum number of candidates whose k-subsets fit in the budget."""
    count = k
    while count < MAX_CANDIDATES and comb(count + 1, k) * k * k <= budget:
        count += 1
    return count


def _tabulate_binomials(k: int, size: int) -> np.ndarray:
    """Tabulate C(i, j) for j = k, ..., 1 and i = 0, ..., size, capped to fit 32 bits."""
    rows = [np.ones(size + 1, np.int64)]
    for _ in range(k):
        rows.append(np.minimum(np.cumsum(rows[-1]) - rows[-1], 2**31 - 1))
    return np.array(rows[:0:-1], np.int32)


@cache
def _list_subsets(k: int, size: int) -> np.ndarray:
    """Return all subsets in colexicographic order, `[subsets, k]`, greatest member first."""
    return np.array([*combinations(range(size - 1, -1, -1), k)][::-1], np.int32)


def _unrank(ranks: Array, count: Array, k: int, size: int) -> Array:
    """Return the subsets of `count` items that have these lexicographic ranks, `[k, ...]`.

    Their mirror images come in reverse colexicographic order, which does not depend on `count`.
    """

    def find_member(rest: Array, row: Array) -> tuple[Array, Array]:
        method = "compare_all" if len(row) <= 129 else "scan"
        mirrored = jnp.searchsorted(row, rest, side="right", method=method) - 1
        return rest - row[mirrored], mirrored

    binomials = jnp.asarray(_tabulate_binomials(k, size))
    rest = jnp.maximum(gather(binomials[0], count) - 1 - ranks, 0)
    if size <= get_max_candidates(k, AUTO_BUDGET):  # a look-up compiles far faster
        return count - 1 - jnp.moveaxis(gather(jnp.asarray(_list_subsets(k, size)), rest), -1, 0)
    return count - 1 - lax.scan(find_member, rest, binomials)[1]


def _search(
    k: int,
    costs: Float[Array, "m ..."],
    pairs: Float[Array, "m m ..."],
    count: Int[Array, "*batch"],
    tolerance: Float[Array, "*batch"],
) -> Array:
    """Do `find_best_subset` for any trailing batch axes, which keeps every look-up contiguous."""
    size = len(costs)
    batch = costs.shape[1:]
    pairs = pairs.reshape(size * size, *batch)
    total = comb(size, k)
    item_count = costs[0].size
    max_block = get_tile_size() ** 2 // (k * k * min(max(item_count // 2, 16), 256))
    if item_count >= 64:  # short items then skip the blocks that only longer ones would need
        max_block = min(max_block, BATCH_BLOCK_SIZE)
    block = min(total, max(16, max_block))
    first, second = np.triu_indices(k, 1)
    count = jnp.int32(size) if block == total else jnp.clip(count.max(), k, size)

    def step(i: Array | int, best: tuple[Array, Array]) -> tuple[Array, Array]:
        members = _unrank(i * block + jnp.arange(block, dtype=jnp.int32), count, k, size)
        scores: Any
        if k <= 4:  # written out, the look-ups fuse into one loop
            scores = sum(gather(costs, m) for m in members)
            scores -= sum(gather(pairs, a * size + b) for a, b in combinations(members, 2))
        else:
            scores = gather(costs, members).sum(0)
            scores -= gather(pairs, members[first] * size + members[second]).sum(0)
        min_score = scores.min(axis=0)
        rank = i * block + find_first_minimum(scores, tolerance[None], axis=0)
        better = min_score < best[0] - tolerance
        return jnp.where(better, min_score, best[0]), jnp.where(better, rank, best[1])

    best = (jnp.full(batch, jnp.inf, costs.dtype), jnp.zeros(batch, jnp.int32))
    if block == total:
        return _unrank(step(0, best)[1], count, k, size)
    blocks = (gather(jnp.asarray(_tabulate_binomials(k, size)[0]), count) - 1) // block + 1
    return _unrank(lax.fori_loop(jnp.int32(0), blocks, step, best)[1], count, k, size)


def find_best_subset(
    k: int,
    costs: Float[Array, "m ..."],
    pairs: Float[Array, "m m ..."],
    count: Int[Array, "*batch"],
    tolerance: Float[Array, "*batch"],
) -> Array:
    """Return the k items that minimise Σ costs[s] − Σ_{s<t} pairs[s, t].

    Those beyond the first `count` have infinite cost. Among subsets within `tolerance` of each
    other, the lexicographically first wins.
    """

    @jax.custom_batching.custom_vmap
    def search(*arrays: Array) -> Array:
        return _search(k, *arrays)

    @search.def_vmap
    def _(size: int, batched: list[bool], *arrays: Array) -> tuple[Array, bool]:
        last = [
            jnp.moveaxis(array if has_axis else lax.broadcast(array, (size,)), 0, -1)
            for array, has_axis in zip(arrays, batched, strict=True)
        ]
        return jnp.moveaxis(search(*last), -1, 0), True

    return search(costs, pairs, count.astype(jnp.int32), tolerance)
