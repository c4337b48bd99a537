"""The functions that the batching layer maps over items, and what it must know of them."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.tree_util import Partial
from jaxtyping import ArrayLike, Bool, PyTree

from kdist._batching.length_classes import ChunkedMap, map_classes
from kdist._core.indexing import ceil_div, round_to_power_of_2
from kdist._core.kernel_forms import is_dissimilarity
from kdist._ops.dense import count_flops
from kdist._ops.loops import count_free_devices, take_rows
from kdist._ops.matvec import Share
from kdist._ops.segments import Segments, gather
from kdist.kernels import BaseKernel
from kdist.measures import Measure
from kdist.settings import get_tile_size

SAMPLE_SIZE = 256
"""The number of points on which a user's kernel is checked to be a dissimilarity."""

CHUNKS_PER_CALL = 8


class Arrays(NamedTuple):
    """Further arguments by name: those that all items share, and those with a row for each."""

    shared: dict[str, Any]
    by_item: dict[str, Any]


NO_ARRAYS = Arrays({}, {})


@jax.tree_util.register_static
@dataclass(frozen=True)
class Program:
    """A function of `Segments` that returns means of the kernel for each item.

    Attributes:
        function: `(kernel, *segments, share, **options) -> [items, c]`. An operand has a segment
            for each item, or one that all share. Its weights are normalized.
        count_pairs: Its cost in entries of the kernel matrix, from the lengths of the operands.
        options: Its static arguments.
        joins: Whether it takes all measures as one operand, with a column of weights for each.
        is_shareable: Whether the results of disjoint shares add up. If not, it gets the whole.
    """

    function: Callable[..., PyTree]
    count_pairs: Callable[..., float] = field(compare=False)
    options: tuple[tuple[str, Any], ...] = ()
    joins: bool = False
    is_shareable: bool = True

    def __call__(
        self, kernel: BaseKernel, operands: Sequence[Segments], share: Share, arrays: Arrays
    ) -> PyTree:
        values = self._evaluate(kernel, operands, share, arrays)
        return values if kernel.is_builtin else mask_items(check_sign(kernel, *operands), values)

    def _evaluate(
        self, kernel: BaseKernel, operands: Sequence[Segments], share: Share, arrays: Arrays
    ) -> PyTree:
        return self.function(kernel, *operands, share=share, **dict(self.options))

    def count_flops(self, dim: int, lengths: Sequence[float]) -> float:
        """Estimate the operations for one item."""
        return count_flops(self.count_pairs(*lengths) + 16 * sum(lengths), dim, 0)

    def get_max_item_count(self, dim: int, lengths: Sequence[int], tile_size: int) -> float:
        """Return the number of items beyond which one call from the host gains nothing."""
        return math.inf


@jax.tree_util.register_static
@dataclass(frozen=True)
class ItemProgram(Program):
    """A function of one item, which is vectorized over chunks of them.

    Attributes:
        function: `(kernel, *measures, **arrays, **options) -> pytree`. Each `Measure` keeps its
            rows of weight 0, and may have more of them at its end.
        column_count: How many further numbers it holds for each point.
        rejects_outliers: Whether the host runs an item with outliers in float64. It runs the others
            with the option `may_have_outliers`, if there is one, set to False.
        returns_points: Whether its result has `points`, which move with the input.
        requires_float64: Tells from float32 results on the host which items need float64.
        stops_early: Whether a chunk takes less time if its longest item is short.
        is_packed: Whether each operand's table holds just its entries, in order.
    """

    is_shareable: bool = False
    column_count: int = 0
    rejects_outliers: bool = True
    returns_points: bool = False
    requires_float64: Callable[[PyTree], Any] | None = field(default=None, compare=False)
    stops_early: bool = False
    is_packed: bool = False

    def without_outliers(self) -> ItemProgram:
        """Return the program for input that is known to have no outliers."""
        options = ((k, False if k == "may_have_outliers" else v) for k, v in self.options)
        return replace(self, options=tuple(options))

    def get_max_item_count(self, dim: int, lengths: Sequence[int], tile_size: int) -> float:
        return CHUNKS_PER_CALL * self._get_chunk_size(dim, lengths, tile_size)

    def _get_chunk_size(self, dim: int, lengths: Sequence[int], tile_size: int) -> int:
        """Return how many items fit in one step, if they have operands of these lengths."""
        size = min(self.count_pairs(*lengths), sum(lengths) ** 2)
        size += sum(lengths) * (dim + self.column_count)
        return round_to_power_of_2(int(tile_size**2 / size / 4) + 1)

    def _evaluate(
        self, kernel: BaseKernel, operands: Sequence[Segments], share: Share, arrays: Arrays
    ) -> PyTree:
        count = max(map(len, operands))
        dim = operands[0].table.shape[1]
        if count == 1 and self.is_packed:  # outside `jit`, each reshape below copies the points
            sets = [(segments.table, segments.weights) for segments in operands]
            item_arrays = arrays.shared | take_rows(arrays.by_item, 0)
            return take_rows(self._call_function(kernel, sets, item_arrays), None)
        plan = partial(self._plan_chunks, kernel, arrays.shared)
        lengths = [segments.layout.max_length for segments in operands]
        chunk_size = self._get_chunk_size(dim, lengths, get_tile_size())
        should_sort = self.stops_early and count > chunk_size
        return map_classes(
            plan, operands, arrays.by_item, partial(self.count_flops, dim), should_sort
        )

    def _plan_chunks(
        self, kernel: BaseKernel, arrays: dict, operands: Sequence[Segments], by_item: dict
    ) -> ChunkedMap:
        count = max(map(len, operands))
        dim = operands[0].table.shape[1]
        lengths = [segments.layout.max_length for segments in operands]
        padded = dict(enumerate(map(self._pad_segments, operands)))
        shared = {i: take_rows(padded.pop(i), 0) for i, x in enumerate(operands) if len(x) < count}
        tables = [segments.table for segments in operands]
        function = Partial(ItemProgram._map_chunk, self, kernel, tables, shared, arrays)
        chunk_count = ceil_div(count, self._get_chunk_size(dim, lengths, get_tile_size()))
        chunk_count = max(chunk_count, min(count_free_devices(), count))
        return ChunkedMap(function, (padded, by_item), chunk_count, self.count_flops(dim, lengths))

    def _map_chunk(
        self, kernel: BaseKernel, tables: list[Array], shared: dict, arrays: dict, chunk: PyTree
    ) -> PyTree:
        def evaluate_item(operands: dict, item_arrays: dict) -> PyTree:
            sets = []
            for index, (points, weights) in sorted((shared | operands).items()):
                # Fused into later loops, the slice of a chunk would stop their vectorization.
                if not self.is_packed:
                    points = gather(tables[index], lax.optimization_barrier(points))
                sets.append(lax.optimization_barrier((points, weights)))
            return self._call_function(kernel, sets, arrays | item_arrays)

        if len(jax.tree.leaves(chunk)[0]) == 1:  # whose own loops can then divide or interrupt
            return take_rows(evaluate_item(*take_rows(chunk, 0)), None)
        return jax.vmap(evaluate_item)(*chunk)

    def _call_function(
        self, kernel: BaseKernel, sets: list[tuple[Array, Array]], arrays: dict
    ) -> PyTree:
        measures = (Measure(x, weights if self.joins else weights[:, 0]) for x, weights in sets)
        return self.function(kernel, *measures, **arrays, **dict(self.options))

    def _pad_segments(self, segments: Segments) -> tuple[Array, Array]:
        """Return the rows `[s, n]`, or else the points, and the weights `[s, n, k]`."""
        layout = segments.layout
        weights = segments.layout.pad(segments.weights)
        if layout.is_dense:
            return layout.pad(segments.table if self.is_packed else segments.rows), weights
        offsets = jnp.minimum(jnp.arange(layout.max_length)[None], layout.lengths[:, None] - 1)
        return gather(segments.rows, layout.starts[:, None] + offsets), weights


def mask_items(is_valid: Bool[ArrayLike, "*items"], results: PyTree) -> PyTree:
    """Replace the results of invalid items by NaN, −1 and False."""

    def mask_leaf(leaf: Array) -> Array:
        mask = jnp.expand_dims(is_valid, range(jnp.ndim(is_valid), leaf.ndim))
        return jnp.where(mask, leaf, {"f": jnp.nan, "i": -1, "b": False}[leaf.dtype.kind])

    return jax.tree.map(mask_leaf, results)


def check_sign(kernel: BaseKernel, *operands: Segments) -> Array | bool:
    """Tell whether a user's kernel has the sign of a dissimilarity, on a sample of the points."""
    if kernel.is_builtin:
        return True
    samples = [
        gather(segments.table, segments.rows[:: max(segments.layout.size // SAMPLE_SIZE, 1)])
        for segments in operands
    ]
    return is_dissimilarity(*lax.stop_gradient((kernel, jnp.concatenate(samples))))
