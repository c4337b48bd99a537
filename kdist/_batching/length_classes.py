"""Divide traced items into classes by length, so that a long one does not pad all the others."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple, cast

import jax
import jax.numpy as jnp
from jax import Array
from jax.tree_util import Partial
from jaxtyping import Bool, Int, PyTree

from kdist._batching.buckets import COMPILATION_FLOPS
from kdist._core.indexing import ceil_div, round_to_power_of_2
from kdist._ops.loops import (
    compute_if,
    gather_rows,
    get_length,
    map_blocks,
    merge_rows,
    split_rows,
    take_rows,
)
from kdist._ops.segments import Layout, Segments, gather, scatter

WIDTH_RATIO = 8
"""The ratio between the widths of adjacent classes, each of which takes a compilation."""


class ChunkedMap(NamedTuple):
    """A function of a chunk of items, its arguments for all items, and the flops for one."""

    function: Partial
    items: PyTree
    chunk_count: int
    item_flops: float

    def run(self, checkpoint: bool = False) -> PyTree:
        """Return the results of all items."""
        count = get_length(self.items)
        flop_count = self.item_flops * ceil_div(count, self.chunk_count)
        chunks = split_rows(self.items, self.chunk_count)
        function = cast(Partial, self.function)  # which mypy takes for a bound method
        return merge_rows(map_blocks(function, chunks, flop_count, checkpoint), count)

    def run_where(self, mask: Bool[Array, " s"], defaults: PyTree) -> PyTree:
        """Do `run`, but return the `defaults` of each chunk that lies outside `mask`."""
        function = Partial(_map_if_needed, self.function)
        masked = self._replace(function=function, items=(mask, defaults, self.items))
        return masked.run(checkpoint=True)  # or a gradient stores the skipped chunks' residuals


def _map_if_needed(function: Partial, chunk: tuple[Array, PyTree, PyTree]) -> PyTree:
    mask, defaults, items = chunk
    return compute_if(mask.any(), partial(function, items), defaults)


class LengthClass(NamedTuple):
    """A static number of items that fit `width`. Only the members' results are needed."""

    width: int
    items: Int[Array, " p"]
    is_member: Bool[Array, " p"]

    def select(self, segments: Segments) -> Segments:
        """Return the segments of the items, in a layout that serves only to pad them."""
        if len(segments) == 1:
            return segments
        layout = segments.layout
        starts, lengths = gather(layout.starts, self.items), gather(layout.lengths, self.items)
        width = _get_width(layout, self.width)
        return replace(segments, layout=Layout(starts, lengths, layout.size, width))


def _is_ragged_batch(layout: Layout) -> bool:
    return len(layout) > 1 and not layout.is_dense


def _get_width(layout: Layout, class_width: int) -> int:
    return min(layout.max_length, class_width) if _is_ragged_batch(layout) else layout.max_length


def map_classes(
    plan: Callable[[Sequence[Segments], PyTree], ChunkedMap],
    operands: Sequence[Segments],
    by_item: PyTree,
    count_flops: Callable[[list[int]], float],
    should_sort: bool,
) -> PyTree:
    """Run `plan(operands, by_item)` for each class, and return the results in the items' order.

    `count_flops` estimates the cost of one item from the operands' widths. If `should_sort`, the
    items of a chunk have similar lengths even where there is only one class.
    """
    layouts = [segments.layout for segments in operands]
    widths = _choose_widths(layouts, count_flops)
    if len(widths) < (1 if should_sort else 2):
        return plan(operands, by_item).run()

    def plan_class(members: LengthClass) -> ChunkedMap:
        return plan(list(map(members.select, operands)), gather_rows(by_item, members.items))

    order, (first, *others) = _assign_items(list(filter(_is_ragged_batch, layouts)), widths)
    results = plan_class(first).run()
    for members in others:
        defaults = take_rows(results, slice(len(members.items)))
        values = plan_class(members).run_where(members.is_member, defaults)
        positions = jnp.where(members.is_member, jnp.arange(len(members.items)), len(order))
        results = jax.tree.map(lambda old, new, i=positions: scatter(old, i, new), results, values)
    return jax.tree.map(lambda leaf: scatter(leaf, order, leaf), results)


def _choose_widths(layouts: list[Layout], count_flops: Callable[[list[int]], float]) -> list[int]:
    """Return ascending widths, until a narrower class would not repay its compilation."""
    ragged = list(filter(_is_ragged_batch, layouts))
    if not ragged:
        return []
    count = len(ragged[0])
    mean_length = sum(layout.size for layout in ragged) // count
    min_width = round_to_power_of_2(2 * mean_length, 32)  # which the shortest item fits
    widths = [max(layout.max_length for layout in ragged)]
    while widths[0] >= 4 * min_width:
        if count * count_flops([_get_width(x, widths[0]) for x in layouts]) < COMPILATION_FLOPS:
            break
        widths.insert(0, max(widths[0] // WIDTH_RATIO, min_width))
    return widths


def _assign_items(layouts: list[Layout], widths: list[int]) -> tuple[Array, list[LengthClass]]:
    """Return the items by descending length, and for each width a class of the first of them."""
    lengths = jnp.stack([layout.lengths for layout in layouts]).max(axis=0)
    order = jnp.argsort(-lengths).astype(jnp.int32)
    lengths = gather(lengths, order)
    size = sum(layout.size for layout in layouts)
    classes: list[LengthClass] = []
    for min_length, width in zip([-1, *widths], widths, strict=False):
        count = size // min_length + 1 if classes else len(order)  # only so many can be longer
        is_member = ((lengths > min_length) & (lengths <= width))[:count]
        classes.append(
            LengthClass(width, jnp.where(is_member, order[:count], order[-1]), is_member)
        )
    return order, classes
