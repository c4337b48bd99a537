"""Pick the few points that best represent a measure."""

from collections.abc import Iterator
from operator import mul
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.sharding import Mesh
from jaxtyping import Float, Int

from kdist._batching.call import Call
from kdist._batching.items import map_items
from kdist._batching.program import Arrays, ItemProgram
from kdist._core.choices import SelectMethod, check_choice
from kdist._core.inputs import require
from kdist._core.kernel_forms import remove_diagonal
from kdist._core.numerics import attach_derivative, find_first_minimum, is_traced
from kdist._core.options import check_count
from kdist._core.types import ArrayInput
from kdist._ops.dense import compute_pair_distance, compute_potentials, sum_by_label
from kdist._ops.loops import compute_if, take_rows
from kdist._ops.segments import gather
from kdist._ops.top_k import assign_points
from kdist._solvers import thinning
from kdist._solvers.outliers import contract_outliers
from kdist._solvers.search import MAX_TABLE_SIZE, Candidates, choose_subset, weight_indices
from kdist._solvers.subsets import AUTO_BUDGET, EXACT_BUDGET, get_max_candidates
from kdist.estimation import estimate
from kdist.kernels import BaseKernel, Energy, Kernel
from kdist.measures import Measure, MeasureLike


class Selection(NamedTuple):
    """The result of `kdist.select`.

    Attributes:
        indices: `[..., k]`, ascending positions among the candidates; −1 marks a shortfall.
        squared_distance: d² from the measure to equal weights on the chosen points.
        exact: Whether no other subset is nearer.
        shares: `[..., k]`, the weight of the points that lie nearest to each chosen one.
    """

    indices: Any
    squared_distance: Any
    exact: Any
    shares: Any


def select(
    mu: MeasureLike,
    k: int,
    *,
    candidates: MeasureLike = None,
    distinct: bool = False,
    kernel: Kernel = Energy(),
    method: SelectMethod = "auto",
    init: Int[ArrayInput, "*#batch k"] | None = None,
    mesh: Mesh | None = None,
) -> Selection:
    """Choose the k rows whose uniform measure is nearest to `mu` (section 3.5).

    Args:
        mu: A measure, or a batch of them.
        k: How many rows to choose.
        candidates: The rows to choose from: one set for all, or one an item. By default they
            are the measure's own. Rows of weight 0 are never chosen.
        distinct: Choose different points. By default a point may come as often as it occurs.
        kernel: As in `squared_distance`.
        method: "exact" scores every subset. "greedy" adds the best row k times. "swap" then
            exchanges rows while that helps. "auto" is "exact" for each item where that is
            cheap (3 of up to 71 candidates, 5 of 21), and "swap" for the others. From one set of
            over 50,000 rows, or 10,000 for k over 2,048, it first thins the set in near-linear
            time, and d² is then an `estimate`.
        init: Indices `[..., k]` for "swap" to start from; the result is no worse than they are.
            A −1 is filled greedily.
        mesh: As in `squared_distance`.

    Example:
        >>> select([0.0, 0.0, 0.0, 0.0, 9.0, 10.0], 3).indices.tolist()
        [0, 1, 4]
        >>> select([0.0, 0.0, 0.0, 0.0, 9.0, 10.0], 3, distinct=True).indices.tolist()
        [0, 4, 5]
    """
    k = check_count(k, "k")
    check_choice("method", method, SelectMethod)
    named = {"mu": mu} if candidates is None else {"mu": mu, "candidates": candidates}
    call = Call.create(kernel, mesh, named, init)
    pool = list(named)[-1]
    if method == "auto" and candidates is init is None and thinning.should_thin(call, k):
        return _select_by_thinning(call, k, distinct)
    if method == "exact" and k > 1:
        _require_feasible_search(call, pool, k, distinct)
    limit = get_max_candidates(k, AUTO_BUDGET)
    is_large = not call.is_on_device and (call.get_lengths(pool) > limit).all()
    if method == "auto" and is_large and all(_check_pool_sizes(call, pool, limit, distinct)):
        method = "swap"  # the same result, without compiling an exact search
    options = {"k": k, "method": method, "distinct": bool(distinct), "may_have_outliers": True}
    program = ItemProgram(_select_rows, _count_pairs, tuple(options.items()), stops_early=True)
    arrays = Arrays({}, {} if init is None else {"start": _check_init(call, pool, init, k)})
    return call.transfer_results(map_items(program, call, arrays))


def shares(
    mu: MeasureLike, points: MeasureLike, *, kernel: Kernel = Energy(), mesh: Mesh | None = None
) -> Any:
    """Return the weight of `mu` that lies nearest to each of the points, `[..., k]`.

    Ties go to the lowest index. For ragged `points`, short rows are filled with 0.

    Example:
        >>> shares([0, 1, 2, 10], [1, 9]).tolist()
        [0.75, 0.25]
    """
    call = Call.create(kernel, mesh, {"mu": mu, "points": points})
    k = int(call.get_lengths("points").max(initial=1))
    program = ItemProgram(_compute_shares, mul, (("k", k), ("may_have_outliers", True)))
    return call.transfer_results(map_items(program, call))


def _select_by_thinning(call: Call, k: int, distinct: bool) -> Selection:
    host_call = call.move_to_host()
    if error := host_call.find_invalid_point():
        raise error
    mu = host_call.measures["mu"]
    indices = thinning.thin_and_select(host_call, k, distinct, select).astype(np.int32)
    points = mu.points[indices[indices >= 0]]
    value = estimate(mu, points, kernel=call.kernel, mesh=call.mesh).squared_distance
    weights = np.pad(shares(mu, points, kernel=call.kernel, mesh=call.mesh), (0, k - len(points)))
    result = Selection(indices, value, np.False_, weights)
    return jax.device_put(result) if call.is_on_device else call.transfer_results(result)


def _select_rows(
    kernel: BaseKernel,
    *measures: Measure,
    k: int,
    method: str,
    distinct: bool,
    may_have_outliers: bool,
    start: Int[Array, " k"] | None = None,
) -> Selection:
    """Choose k rows of the last measure for the first. Only d² has a derivative."""
    h, fixed = lax.stop_gradient((remove_diagonal(kernel), measures))
    (mu, *others), contraction = contract_outliers(h, fixed, may_have_outliers)
    pool = Candidates.create(h, mu, others[0] if others else None, k, distinct)
    if method == "auto" and distinct and len(pool) > max(len(mu.points), 2**14):
        method = "swap"  # which avoids duplicates as it goes, so a vocabulary needs no sort
    indices, is_exact = choose_subset(pool, method, start)
    potentials = compute_potentials(h, mu) if others else pool.potentials
    value = pool.compute_distance(indices, jnp.sum(mu.weights * potentials))
    if others or pool.table is None:
        labels = assign_points(h, mu, gather(pool.points.values, indices), indices >= 0)[0]
    else:
        rows = jnp.where(indices[:, None] >= 0, gather(pool.table, indices), jnp.inf)
        labels = find_first_minimum(rows, axis=0)

    def compute_distance(
        kernel: BaseKernel, measures: tuple[Measure, ...], indices: Array
    ) -> Array:
        points = gather(measures[-1].points, indices)
        chosen = Measure(points, weight_indices(indices, points.dtype))
        return compute_pair_distance(kernel, measures[0], chosen)

    if contraction:
        value = compute_if(
            contraction.is_active, lambda: compute_distance(h, fixed, indices), value
        )
    value = attach_derivative(value, compute_distance, kernel, measures, indices)
    return Selection(indices, value, is_exact, sum_by_label(labels, mu.weights, k))


def _compute_shares(
    kernel: BaseKernel, mu: Measure, chosen: Measure, *, k: int, may_have_outliers: bool
) -> Float[Array, " k"]:
    """Return the weight of `mu` that lies nearest to each of the first k chosen points."""
    kernel, *fixed = lax.stop_gradient((remove_diagonal(kernel), mu, take_rows(chosen, slice(k))))
    x, y = contract_outliers(kernel, fixed, may_have_outliers)[0]
    labels, h = assign_points(kernel, x, y.points, y.weights > 0)
    return sum_by_label(labels, jnp.where(jnp.isnan(h), h, mu.weights), k)


def _count_pairs(size: int, candidate_count: int = 0) -> int:
    return size * (size + candidate_count) + min(candidate_count, MAX_TABLE_SIZE) ** 2


def _check_pool_sizes(call: Call, pool: str, limit: int, distinct: bool) -> Iterator[bool]:
    """Tell, for each item in turn, whether it has, or may have, over `limit` candidates."""
    batch = call.move_to_host().flatten(pool) if distinct and not call.is_traced else None
    for item, count in enumerate(call.count_weighted_points(pool).ravel().tolist()):
        if count <= limit or batch is None:
            yield count > limit
            continue
        points, weights = batch[item]
        points = points[weights > 0]
        # One column usually decides it, without sorting whole rows.
        yield len(np.unique(points[:, 0])) > limit or len(np.unique(points, axis=0)) > limit


def _require_feasible_search(call: Call, pool: str, k: int, distinct: bool) -> None:
    limit = get_max_candidates(k, EXACT_BUDGET)
    lengths = call.get_lengths(pool)
    if lengths.max(initial=0) <= limit:
        return
    sizes = enumerate(_check_pool_sizes(call, pool, limit, distinct))
    first = next((item for item, is_too_large in sizes if is_too_large), -1)
    require(
        np.arange(lengths.size).reshape(lengths.shape) != first,
        pool,
        f"has more than {limit} {'distinct points' if distinct else 'rows'}, too many for an "
        f'exact search of k={k}: use method="swap"',
    )


def _check_init(call: Call, pool: str, init: Int[ArrayInput, "*#batch k"], k: int) -> Any:
    """Return `init` with one row for each item."""
    shape = (*call.shape, k)
    if is_traced(init):
        return jnp.broadcast_to(init, shape).reshape(-1, k)
    init = np.asarray(init)
    if init.dtype.kind not in "iu" or init.shape not in ((k,), shape):
        raise ValueError(
            f"init must have an integer dtype and shape {list(shape)}; "
            f"got {init.dtype} and {list(init.shape)}"
        )
    is_inside = (init.min(axis=-1) >= -1) & (init.max(axis=-1) < call.get_lengths(pool))
    require(is_inside, "init", f"has an index outside {pool}")
    return np.broadcast_to(init.astype(np.int32), shape).reshape(-1, k)
