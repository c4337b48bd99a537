"""Search for the k candidates whose uniform measure is nearest to μ.

With φ the potential of μ, a set S of k candidates has

    k² d² = k Σ_{s∈S} φ(s) − Σ_{s<t} h(s, t) + a constant,

so every search works on φ and on rows of h, never on coordinates.
"""

from dataclasses import dataclass, field
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.tree_util import Partial
from jax.typing import DTypeLike
from jaxtyping import Bool, Float, Int, PyTree

from kdist._core.numerics import dot, find_first_minimum, find_first_true, get_tolerance
from kdist._ops.dense import (
    Points,
    adapt_kernel,
    choose_centre,
    compute_potentials,
    compute_tile,
    count_flops,
    embed_points,
)
from kdist._ops.loops import compute_if, gather_rows, is_any_in_batch, iterate
from kdist._ops.segments import gather
from kdist._solvers import subsets
from kdist.kernels import BaseKernel
from kdist.measures import Measure
from kdist.settings import get_tile_size

MAX_TABLE_SIZE = 1024
"""Up to this many candidates, h is tabulated for all their pairs."""

MAX_SWEEP_COUNT = 50


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Candidates:
    """The points to choose from. An index equal to their number stands for none.

    Attributes:
        mask: Which of them are not padding.
        table: h between all of them, if they are few.
        potentials: φ at each.
        distinct: Whether a choice excludes the duplicates of its point, or only its row.
    """

    kernel: BaseKernel
    points: Points
    mask: Bool[Array, " m"]
    table: Float[Array, "m m"] | None
    potentials: Float[Array, " m"]
    k: int = field(metadata={"static": True})
    distinct: bool = field(metadata={"static": True})

    @classmethod
    def create(
        cls, kernel: BaseKernel, mu: Measure, pool: Measure | None, k: int, distinct: bool
    ) -> Candidates:
        """Prepare the points of `pool`, or else of `mu`, under a kernel with h(x, x) = 0."""
        values, weights = pool or mu
        has_table = len(values) <= MAX_TABLE_SIZE
        row_kernel = kernel
        if not (has_table or pool):  # whereas the items of a batch may share a pool's product
            row_kernel = adapt_kernel(kernel, values.shape[1], 1)
        points = embed_points(row_kernel, values, choose_centre(pool or mu))
        table = compute_tile(kernel, points, points) if has_table else None
        if pool or table is None:
            potentials = compute_potentials(kernel, mu, pool.points if pool else None)
        else:
            potentials = dot(table, weights)
        return cls(row_kernel, points, weights > 0, table, potentials, k, distinct)

    def __len__(self) -> int:
        return len(self.mask)

    def get_costs(self) -> tuple[Float[Array, " m"], Float[Array, ""]]:
        """Return φ with infinity for padding, and the gap under which two subsets are tied."""
        costs = jnp.where(self.mask, self.potentials, jnp.inf)
        return costs, get_tolerance(costs.dtype) * self.k * abs(costs.min())

    def get_row(self, index: Int[Array, ""]) -> Float[Array, " m"]:
        """Return h from one candidate to all."""
        if self.table is not None:
            return gather(self.table, index)
        return compute_tile(self.kernel, gather_rows(self.points, index[None]), self.points)[0]

    def get_submatrix(self, indices: Int[Array, " j"]) -> Float[Array, "j j"]:
        """Return h between some candidates."""
        if self.table is not None:
            indices = jnp.clip(indices, 0, len(self) - 1)
            return gather(self.table.ravel(), indices[:, None] * len(self) + indices[None])
        points = gather_rows(self.points, indices)
        return compute_tile(self.kernel, points, points)

    def compute_distance(self, indices: Int[Array, " k"], within: Float[Array, ""]) -> Array:
        """Return d² from μ, whose own mean of h is `within`, to the candidates at `indices`."""
        weights = weight_indices(indices, within.dtype)
        if self.k <= MAX_TABLE_SIZE:
            sums = dot(self.get_submatrix(indices), weights)
        else:
            chosen = Measure(gather(self.points.values, indices), weights)
            sums = compute_potentials(self.kernel, chosen)
        value = jnp.sum(weights * (gather(self.potentials, indices) - sums / 2)) - within / 2
        return jnp.maximum(value, 0)

    def find_eligible(self) -> Bool[Array, " m"]:
        """Tell which have weight and, if `distinct`, repeat no earlier one that has."""
        mask = self.mask
        indices = jnp.arange(len(self))
        if not self.distinct:
            return mask
        if self.table is not None:
            repeats = (self.table == 0) & mask[:, None] & (indices[:, None] < indices[None])
            return mask & (dot(jnp.ones_like(self.table[0]), repeats.astype(self.table.dtype)) == 0)
        order = jnp.lexsort((self.points.ids, ~mask))
        values = self.points.values
        is_repeat = (values[order[1:]] == values[order[:-1]]).all(axis=1)
        return mask & ~jnp.zeros_like(mask).at[order[1:]].set(is_repeat, unique_indices=True)


def weight_indices(indices: Int[Array, " k"], dtype: DTypeLike) -> Float[Array, " k"]:
    """Return equal weights for the indices, with 0 for a shortfall."""
    mask = (indices >= 0).astype(dtype)
    return mask / mask.sum()


def choose_subset(
    pool: Candidates, method: str, start: Int[Array, " k"] | None = None
) -> tuple[Int[Array, " k"], Bool[Array, ""]]:
    """Return ascending indices, with −1 for a shortfall, and whether they are known to be best."""
    k = pool.k
    size = len(pool)
    budget = {"exact": subsets.EXACT_BUDGET, "auto": subsets.AUTO_BUDGET}.get(method, 0)
    max_count = min(size, subsets.get_max_candidates(k, budget)) if k > 1 and budget else 0
    indices = jnp.zeros(k, jnp.int32)
    is_exact = jnp.array(False)
    if max_count:
        indices, is_exact = _search_exhaustively(pool, max_count)
    if max_count < size and (method != "exact" or k == 1):
        swaps = method != "greedy" and k > 1
        result = _search_locally(pool, start if k > 1 else None, swaps, ~is_exact)
        indices = jnp.where(is_exact, indices, jnp.sort(result))
        is_exact |= (k == 1) | (indices[-1] == size) | (pool.mask.sum() <= k)
    return jnp.where(indices < size, indices, -1), is_exact


def _search_exhaustively(pool: Candidates, max_count: int) -> tuple[Array, Array]:
    """Score every subset, if at most `max_count` candidates are eligible."""
    k = pool.k
    size = len(pool)
    is_eligible = pool.find_eligible()
    count = is_eligible.sum()
    indices = find_first_true(is_eligible, k)
    costs = jnp.where(is_eligible, k * pool.potentials, jnp.inf)
    tolerance = pool.get_costs()[1]
    if k < max_count == size and pool.table is not None:
        span = jnp.max(jnp.where(is_eligible, jnp.arange(1, size + 1), 0))
        best = subsets.find_best_subset(k, costs, pool.table, span, tolerance)
        indices = jnp.where(count <= k, indices, best)
    elif k < max_count:
        kept = find_first_true(is_eligible, max_count)
        span = jnp.where(count <= max_count, count, 0)
        costs = costs.at[kept].get(mode="fill", fill_value=jnp.inf)
        pairs = pool.get_submatrix(kept)
        firsts = gather(costs, find_first_minimum(jnp.where(pairs == 0, 0.0, 1.0)))
        # Duplicates tie, however their sums round.
        costs = jnp.where(costs < jnp.inf, firsts, costs)
        best = gather(kept, subsets.find_best_subset(k, costs, pairs, span, tolerance))
        indices = jnp.where(count <= k, indices, best)
    return indices, count <= max(k, max_count)


class _State(NamedTuple):
    chosen: Int[Array, " k"]
    rows: Float[Array, "k m"] | None  # of h for the chosen, if they are cached
    sums: Float[Array, " m"]  # each candidate's sum of h to the chosen
    block_counts: Float[Array, " m"]  # how many of the chosen exclude each candidate
    idle_count: Int[Array, ""]  # the steps since the last change


def _search_locally(
    pool: Candidates, start: Int[Array, " k"] | None, swaps: bool, is_needed: Bool[Array, ""]
) -> Int[Array, " k"]:
    """Fill the k slots greedily. If `swaps`, refill each in turn, until none gains."""
    size, dim = pool.points.values.shape
    k = pool.k
    zeros = jnp.zeros_like(pool.potentials)
    caches_rows = pool.table is None and swaps and k * size <= 32 * get_tile_size() ** 2
    rows = jnp.zeros((k, size), zeros.dtype) if caches_rows else None
    idle_count = jnp.where(is_needed, 0, k).astype(jnp.int32)
    state = _State(jnp.full(k, size, jnp.int32), rows, zeros, zeros, idle_count)
    step = Partial(_swap_slot if swaps else _fill_slot, pool, *pool.get_costs(), start)
    count, condition = (k * MAX_SWEEP_COUNT, _is_changing) if swaps else (k, None)
    return iterate(step, state, count, 8 * count_flops(size, dim), condition).chosen


def _is_changing(state: _State) -> Bool[Array, ""]:
    # Further steps leave a converged item as it is, so a batch can share one counter.
    return is_any_in_batch(state.idle_count < len(state.chosen))


def _add_candidate(
    pool: Candidates, state: _State, index: Int[Array, ""], h: Float[Array, " m"], sign: int
) -> _State:
    """Add a candidate's effect on the others; with `sign` −1, remove it."""
    factor = jnp.where(index < len(pool), sign, 0).astype(h.dtype)
    excludes = h == 0 if pool.distinct else jnp.arange(len(pool), dtype=index.dtype) == index
    block_counts = state.block_counts + jnp.where(excludes, factor, 0)
    return state._replace(sums=state.sums + factor * h, block_counts=block_counts)


def _swap_slot(pool: Candidates, *arguments: PyTree) -> _State:
    """Empty the slot of a step, and then do `_fill_slot`."""
    potentials, tolerance, start, step, state = arguments
    old = gather(state.chosen, step % pool.k)
    h = pool.get_row(old) if state.rows is None else gather(state.rows, step % pool.k)
    return _fill_slot(
        pool, potentials, tolerance, start, step, _add_candidate(pool, state, old, h, -1), h
    )


def _fill_slot(
    pool: Candidates,
    potentials: Float[Array, " m"],
    tolerance: Float[Array, ""],
    start: Int[Array, " k"] | None,
    step: Int[Array, ""],
    state: _State,
    old_row: Float[Array, " m"] | None = None,
) -> _State:
    """Give a slot its best candidate; at first, the one in `start` if that is free."""
    k = pool.k
    size = len(pool)
    slot = step % pool.k
    old = gather(state.chosen, slot)
    count = jnp.minimum(step + 1, k).astype(tolerance.dtype)
    costs = jnp.where(state.block_counts > 0, jnp.inf, count * potentials - state.sums)

    def get_cost(index: Int[Array, ""]) -> Array:
        return costs.at[index].get(mode="fill", fill_value=jnp.inf, wrap_negative_indices=False)

    new = find_first_minimum(costs, tolerance * count / k)
    if start is not None:
        initial = gather(start, slot).astype(new.dtype)
        new = jnp.where((step < k) & (get_cost(initial) < jnp.inf), initial, new)
    new = jnp.where(get_cost(new) < get_cost(old) - tolerance, new, old)
    if old_row is None or pool.table is not None:
        h = pool.get_row(new)
    else:
        h = compute_if(new != old, lambda: pool.get_row(new), old_row)
    # Long sums round too unevenly to decide the tie between duplicates.
    first_duplicate = find_first_minimum(jnp.where((h == 0) & (costs < jnp.inf), 0.0, 1.0))
    new = jnp.where(new < size, first_duplicate, new)
    return _add_candidate(pool, state, new, h, 1)._replace(
        chosen=jnp.where(jnp.arange(k, dtype=slot.dtype) == slot, new, state.chosen),
        rows=None
        if state.rows is None
        else lax.dynamic_update_index_in_dim(state.rows, h, slot, 0),
        idle_count=jnp.where(new == old, state.idle_count + 1, 0),
    )
