"""Sort a call's items on the host into slices of a few shapes, and pack each for the device."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from math import prod
from typing import Any, NamedTuple

import numpy as np
from jax.typing import DTypeLike
from jaxtyping import Float, Int

from kdist._batching.buckets import Widths, choose_widths, plan_buckets
from kdist._batching.call import Call, is_wide
from kdist._batching.packing import (
    allocate_aligned,
    find_used_rows,
    get_tables,
    pack_points,
    pack_rows,
)
from kdist._batching.precision import MaskedPoints
from kdist._batching.program import Program
from kdist._batching.rounding import Rounded, round_points
from kdist._core.devices import Placement, count_cores
from kdist._core.indexing import ceil_div, round_to_power_of_2
from kdist.batches import Ragged
from kdist.kernels import BaseKernel

MIN_SHARED_ENTRIES = 2**13
"""From this many points on, it pays to prepare once the rows that recur."""

MIN_PARTNER_COUNT = 1024
"""A call prepares all its points, so it should pair each with at least this many others."""

Group = list[Ragged]
"""Batches whose sets are joined into one segment. They have every item, or one that all share."""


def get_batch(call: Call, name: str, keeps_rows: bool) -> Ragged:
    """Return a batch in the order of the items; unless `keeps_rows`, without weights of 0."""
    batch = call.flatten(name)
    if not keeps_rows and _has_zero_weights(batch):
        has_weight = batch.weights != 0
        counts = np.append(0, np.cumsum(has_weight, dtype=np.int64))
        starts, stops = counts[batch.starts], counts[batch.starts + batch.lengths]
        if (starts == stops).any():
            raise call.create_error()
        rows, weights = batch.rows[has_weight], batch.weights[has_weight]
        batch = replace(batch, rows=rows, weights=weights, starts=starts, lengths=stops - starts)
    return batch.view(call.get_item_indices(name)) if 1 < len(batch) < prod(call.shape) else batch


def _has_zero_weights(batch: Ragged) -> bool:
    """Tell whether any weight is 0, apart from the padding after the last set."""
    weights = batch.weights
    return weights is not None and not weights[: (batch.starts + batch.lengths).max()].all()


class SharedTable(NamedTuple):
    """The rows that the sets use, which all slices read.

    Attributes:
        new_rows: For each of the sets' tables, by its `id`, the position here of each of its rows.
    """

    rounded: Rounded
    new_rows: dict[int, Int[np.ndarray, " v"]]


def share_table(
    kernel: BaseKernel, batches: Sequence[Ragged], dtype: DTypeLike, *, may_round: bool
) -> SharedTable | None:
    """Return one table for all slices, unless few rows recur or some need a check by item.

    `may_round` is for a program whose results show whether rounding was harmless. Any other needs a
    table that is exact in `dtype`, and free of outliers.
    """
    entry_count = sum(int(batch.lengths.sum()) for batch in batches)
    tables = get_tables(batches)
    if entry_count < MIN_SHARED_ENTRIES:
        return None
    used = [
        find_used_rows(*(batch for batch in batches if batch.table is table)) for table in tables
    ]
    row_count = sum(map(len, used))
    new_rows = {}
    start = 0
    if 2 * row_count > entry_count:
        return None
    for table, rows in zip(tables, used, strict=True):
        new_rows[id(table)] = np.zeros(len(table), np.int32)
        new_rows[id(table)][rows] = np.arange(start, start := start + len(rows))
    points = np.concatenate([table[rows] for table, rows in zip(tables, used, strict=True)])
    if not may_round and is_wide(points.dtype) and points.dtype != dtype:
        return None
    parts = [MaskedPoints(points[None], np.ones((1, row_count), bool))]
    rounded = round_points(kernel, parts, dtype, rejects_outliers=not may_round, is_shared=True)
    if not rounded.is_valid.all():
        return None
    # A round size lets other tables share the program.
    padded = allocate_aligned((1, round_to_power_of_2(row_count, 1024), points.shape[1]), dtype)
    padded[:, :row_count] = rounded.points[0]
    padded[:, row_count:] = rounded.points[0][:, :1]
    return SharedTable(rounded._replace(points=[padded]), new_rows)


class Slice(NamedTuple):
    """Items that run in one program.

    Attributes:
        size: The number of items with padding.
        widths: For each group, the length of its segments with padding.
        share_count: The number of calls among which to divide the work.
    """

    items: Int[np.ndarray, " p"]
    size: int
    widths: Widths
    share_count: int
    flop_count: float

    @property
    def padded_items(self) -> Int[np.ndarray, " size"]:
        """The items, repeated to fill the slice."""
        return self.items if len(self.items) == self.size else np.resize(self.items, self.size)


def plan_slices(
    program: Program,
    groups: Sequence[Group],
    items: Int[np.ndarray, " p"],
    placement: Placement,
    *,
    is_shared: bool,
) -> list[Slice]:
    """Sort the items into buckets by length, and cut each bucket into slices.

    A slice takes a bounded time, so that long work shows progress and can be interrupted.
    """
    dim = groups[0][0].dim
    tile_size = placement.tile_size
    step_flops = placement.step_flops
    max_entry_count = 2 * tile_size**2 // (16 if is_shared else dim + 16)
    min_call_count = count_cores() if placement.is_cpu and placement.mesh is None else 1
    lengths = [np.sum([b.lengths[items * (len(b) > 1)] for b in group], 0) for group in groups]
    count_flops = partial(program.count_flops, dim)
    if len(items) > 1:
        buckets = plan_buckets(lengths, count_flops)
    else:
        buckets = [(choose_widths([int(n) for (n,) in lengths], count_flops), np.zeros(1, int))]
    first_slices, slices = [], []
    for widths, positions in buckets:
        flop_count = count_flops(widths)
        count = len(positions)
        entry_count = sum(w for w, group in zip(widths, groups, strict=True) if len(group[0]) > 1)
        max_flops = max(
            step_flops, flop_count * MIN_PARTNER_COUNT / sum(widths) * program.is_shareable
        )
        max_size = min(max_entry_count / max(entry_count, 1), max_flops / flop_count)
        max_size = int(min(max_size, program.get_max_item_count(dim, widths, tile_size)))
        # Small buckets take a power of 8, so that few sizes are ever compiled.
        size = min(
            round_to_power_of_2(max_size // 2 + 1), 8 ** ceil_div((count // 2).bit_length(), 3)
        )
        share_count = round_to_power_of_2(int(size * flop_count / max_flops) + 1)
        if count * flop_count > step_flops / 64:  # then it pays to keep all cores busy
            share_count = round_to_power_of_2(
                ceil_div(min_call_count, ceil_div(count, size)), share_count
            )
        plan = size, widths, share_count if program.is_shareable else 1, size * flop_count
        first, *rest = (Slice(items[positions[i : i + size]], *plan) for i in range(0, count, size))
        first_slices.append(first)
        slices += rest
    return first_slices + slices  # so that the compilations of different shapes overlap


class Packed(NamedTuple):
    """The segments of one group in a slice: `points`, or else `rows` of the shared table."""

    points: Float[Any, "s w d"]
    rows: Int[Any, "s w"]
    weights: Float[Any, "s w k"]

    def with_rows(self) -> Packed:
        """Return the same segments as rows of a table that holds their `points` end to end."""
        shape = self.weights.shape[:2]
        return Packed(
            None, np.arange(shape[0] * shape[1], dtype=np.int32).reshape(shape), self.weights
        )


def pack_slice(
    kernel: BaseKernel,
    groups: Sequence[Group],
    part: Slice,
    shared: SharedTable | None,
    dtype: DTypeLike,
    rejects_outliers: bool,
) -> tuple[list[Packed], Rounded]:
    """Return a slice's segments, and how its points were rounded. Padding repeats a valid point."""
    supports = list[Any]()
    weights = []
    for group, width in zip(groups, part.widths, strict=True):
        items = part.padded_items if len(group[0]) > 1 else np.zeros(1, int)
        support, raw_weights = (pack_rows if shared else pack_points)(group, items, width)
        supports.append(support if shared else MaskedPoints(support, raw_weights.any(axis=1)))
        # Weights are normalized before they are rounded, as likelihoods may lie beyond float32.
        if raw_weights.dtype == bool:
            masses = np.stack([batch.lengths[items] for batch in group], axis=1).astype(dtype)
        else:
            masses = np.where(raw_weights.min(axis=2) < 0, np.nan, raw_weights.sum(2, float))
        weights.append(allocate_aligned((len(items), width, len(group)), dtype))
        np.divide(raw_weights, masses[..., None], weights[-1].mT, casting="same_kind")
    if shared is None:
        rounded = round_points(kernel, supports, dtype, rejects_outliers=rejects_outliers)
        return [Packed(p, None, w) for p, w in zip(rounded.points, weights, strict=True)], rounded
    rows = [
        np.concatenate([shared.new_rows[id(table)] for table in get_tables(group)]).take(support)
        for group, support in zip(groups, supports, strict=True)
    ]
    return [Packed(None, r, w) for r, w in zip(rows, weights, strict=True)], shared.rounded
