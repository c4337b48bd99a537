"""Compare labelled groups of points, pair by pair."""

from collections.abc import Hashable, Iterable, Mapping, Sequence
from itertools import combinations
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.sharding import Mesh
from jaxtyping import Float, Real

from kdist._core.choices import SignificanceMethod
from kdist._core.indexing import factorize
from kdist._core.inputs import as_labels, as_points, check_finite
from kdist._core.kernel_forms import Stack
from kdist._core.types import ArrayInput, Key
from kdist._solvers.maximum import KernelChoice, join_kernels, list_kernels
from kdist.batches import ragged
from kdist.kernels import Energy, Kernel
from kdist.significance import choose_method, choose_subset_size, run_test

MAX_COMPARISONS = 20_000
"""The permutations that Holm's correction needs grow with this, so the work grows as its square."""

STOPPING_COUNT = 10
"""A pair gets no further permutations once this many have reached its statistic."""


class Comparison(NamedTuple):
    """One pair of groups in the result of `kdist.compare_groups`.

    Attributes:
        first: One group's label; the control's, if there is one.
        second: The other's.
        distance: d between the two.
        statistic: As in `Significance`.
        pvalue: As in `Significance`.
        adjusted_pvalue: The p-value after Holm's correction for all the comparisons made.
        interval: The ends of a 95% confidence interval for d² between the groups' distributions.
        method: Which test ran: "exact" or "estimate".
        kernel: Of several kernels, the one that decided; the distance, the statistic and the
            interval are those of the first. None for a single kernel.
    """

    first: Any
    second: Any
    distance: float
    statistic: float
    pvalue: float
    adjusted_pvalue: float
    interval: tuple[float, float]
    method: str
    kernel: Any


def compare_groups(
    points: Real[ArrayInput, "n d"],
    labels: Iterable[Hashable],
    *,
    control: Hashable = None,
    kernel: KernelChoice = Energy(),
    permutations: int | None = None,
    method: SignificanceMethod = "auto",
    key: Key = None,
    mesh: Mesh | None = None,
) -> list[Comparison]:
    """Test every pair of labelled groups, or each group against a control.

    Args:
        points: `[n, d]`, one observation a row. Masked rows are left out.
        labels: Each row's group. Groups are taken in order of first appearance.
        control: The label to compare all the others with.
        kernel: As in `two_sample_test`.
        permutations: How many for each pair. By default 999, and for a pair that may differ, up
            to 50 for each comparison made, so that its adjusted p-value can fall to 0.02.
        method: As in `two_sample_test`. "auto" chooses for each pair.
        key: As in `two_sample_test`.
        mesh: As in `squared_distance`.

    Returns:
        One record a pair; `pandas.DataFrame` and `polars.DataFrame` take the list as it is.

    Example:
        >>> pairs = compare_groups([0, 0, 4, 4, 9], list("aabbc"), control="a")
        >>> [(pair.second, round(pair.distance, 3)) for pair in pairs]
        [('b', 2.0), ('c', 3.0)]
    """
    kernel = join_kernels(kernel)
    return run_comparisons(points, labels, control, kernel, permutations, method, key, mesh, {})


def run_comparisons(
    points: Real[ArrayInput, "n d"],
    labels: Iterable[Hashable],
    control: Hashable,
    kernel: Kernel,
    permutations: int | None,
    method: SignificanceMethod,
    key: Key,
    mesh: Mesh | None,
    column_widths: Mapping[str, int],
) -> list[Comparison]:
    """Do `compare_groups`. If one of a table's columns decides, its name is the `kernel`."""
    points, present, _ = as_points(points, None, "points")
    check_finite(points, present, "points")
    groups = _group_rows(labels, points.shape, present)
    pairs = list_pairs(list(groups), control, limited=permutations is None)
    sizes = np.array([[len(groups[label]) for label in pair] for pair in pairs])
    stages = plan_stages(len(pairs)) if permutations is None else [permutations]
    shapes = [(sum(pair), min(pair), points.shape[1]) for pair in sizes.tolist()]
    methods = [choose_method(method, kernel, *shape, stages[0]) for shape in shapes]
    # Pairs of very unequal sizes are tested apart, as a batch takes one algorithm.
    routes = [(m, choose_subset_size(kernel, *s) > 0) for m, s in zip(methods, shapes, strict=True)]
    values = np.zeros((len(pairs), 4))
    deciders = [None] * len(pairs)
    widths = tuple(column_widths.values())
    for route in sorted(set(routes)):
        route_method = route[0]
        undecided = np.flatnonzero([other == route for other in routes])
        # An estimate's permutations cost little beside its features, so it takes all at once.
        for stage_index, stage in enumerate(stages if route_method == "exact" else stages[-1:]):
            for start in range(0, len(undecided), 1024):
                part = undecided[start : start + 1024]
                samples = [
                    ragged([groups[pairs[i][side]] for i in part], table=points) for side in (0, 1)
                ]
                outcome, _ = run_test(
                    samples, kernel, stage, route_method, key, mesh, not stage_index, widths
                )
                values[part, :2] = np.column_stack([outcome.statistic, outcome.pvalue])
                values[part, 2:] = values[part, 2:] if stage_index else outcome.interval
                rows = zip(
                    part, *jax.device_get((outcome.scales, outcome.ranking.scores)), strict=True
                )
                for index, scales, scores in rows:
                    deciders[index] = get_decider(kernel, scales, scores, column_widths)
            undecided = undecided[values[undecided, 1] * (1 + stage) < STOPPING_COUNT + 0.5]
    return create_comparisons(pairs, sizes, values, methods, deciders)


def get_decider(
    kernel: Kernel,
    scales: Float[np.ndarray, " s"],
    scores: Float[np.ndarray, " k"],
    columns: Iterable[str] = (),
) -> Any:
    """Return the kernel or the column's name with the highest score; None for a single kernel."""
    candidates = [*list_kernels(kernel, scales), *columns]
    return candidates[scores.argmax()] if isinstance(kernel, Stack) else None


def list_pairs(labels: list[Any], control: Hashable, limited: bool) -> list[tuple[Any, Any]]:
    """Return every pair of labels, or the control with each of the others."""
    if control is not None and control not in labels:
        raise ValueError(f"control {control!r} is none of the labels: {labels[:20]}")
    count = len(labels) - 1 if control is not None else len(labels) * (len(labels) - 1) // 2
    if count > MAX_COMPARISONS and limited:
        raise ValueError(
            f"{len(labels):,} groups make {count:,} comparisons, but the limit is "
            f"{MAX_COMPARISONS:,}: name a control, or merge groups"
        )
    if control is None:
        return list(combinations(labels, 2))
    return [(control, label) for label in labels if label != control]


def create_comparisons(
    pairs: Sequence[tuple[Any, Any]],
    sizes: np.ndarray,
    values: np.ndarray,
    methods: Sequence[str],
    deciders: Sequence[Any],
) -> list[Comparison]:
    """Return the records of pairs of these sizes, from rows of statistic, p-value and interval."""
    distances = np.sqrt(values[:, 0] * (1 / sizes).sum(axis=1) / 2)
    rows = np.column_stack([distances, values[:, :2], adjust_pvalues(values[:, 1]), values[:, 2:]])
    return [
        Comparison._make((*pair, *row[:4], tuple(row[4:]), method, decider))
        for pair, row, method, decider in zip(pairs, rows.tolist(), methods, deciders, strict=True)
    ]


def _group_rows(
    labels: Iterable[Hashable], shape: tuple[int, ...], present: np.ndarray | None
) -> dict[Any, np.ndarray]:
    """Return each label's row indices."""
    if len(shape) != 2:
        raise ValueError(f"points must have shape [n, d], not {list(shape)}")
    labels = as_labels(labels, "labels", shape[0], present)
    rows = np.arange(shape[0]) if present is None else np.flatnonzero(present)
    names, indices = factorize(labels if present is None else [labels[row] for row in rows])
    if len(names) < 2:
        raise ValueError(f"labels must name at least two groups, but all are {labels[0]!r}")
    cuts = np.cumsum(np.bincount(indices))[:-1]
    return dict(zip(names, np.split(rows[np.argsort(indices, kind="stable")], cuts), strict=True))


def plan_stages(comparisons: int) -> list[int]:
    """Return rising numbers of permutations. Stopping at `STOPPING_COUNT` keeps a p-value valid."""
    stages = [1000]
    max_count = 1000 * -(-comparisons // 20)
    while stages[-1] < max_count:
        stages.append(min(16 * stages[-1], max_count))
    return [stage - 1 for stage in stages]


def adjust_pvalues(pvalues: np.ndarray) -> np.ndarray:
    """Return p-values adjusted for their number, by Holm's method."""
    order = np.argsort(pvalues)
    adjusted = np.empty_like(pvalues)
    adjusted[order] = np.maximum.accumulate(pvalues[order] * np.arange(len(order), 0, -1))
    return np.minimum(adjusted, 1)
