"""Point sets stored end to end, which is the operand of the ops, and sums within each set."""

from dataclasses import dataclass, field, replace
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Bool, Float, Int, Shaped, UInt32

from kdist._core.indexing import ceil_div
from kdist._core.numerics import compute_prefix_sums

WINDOW_SIZE = 128
"""The maximum number of terms in one level of a sum."""


def gather(array: Shaped[Array, "n ..."], indices: Int[Array, "..."]) -> Shaped[Array, "..."]:
    """Index the first axis. An index out of range is clipped."""
    rank = indices.ndim
    dimensions = lax.GatherDimensionNumbers(tuple(range(rank, rank + array.ndim - 1)), (0,), (0,))
    return lax.gather(
        array, lax.expand_dims(indices, [rank]), dimensions, (1, *array.shape[1:]), mode="clip"
    )


def scatter(
    array: Shaped[Array, "n ..."], indices: Int[Array, " m"], values: Shaped[Array, "m ..."]
) -> Shaped[Array, "n ..."]:
    """Replace entries of the first axis. An index out of range is dropped."""
    dimensions = lax.ScatterDimensionNumbers(tuple(range(1, array.ndim)), (0,), (0,))
    return lax.scatter(array, lax.expand_dims(indices, [1]), values, dimensions, mode="drop")


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Layout:
    """Where each of s segments lies among n entries.

    Segments ascend from entry 0. The entries between them are padding.

    Attributes:
        starts: The first entry of each segment.
        lengths: The number of entries in each segment.
        size: n.
        max_length: An upper bound of `lengths`.
        is_dense: Whether every segment has `max_length` entries, with no padding.
    """

    starts: Int[Array, " s"]
    lengths: Int[Array, " s"]
    size: int = field(metadata={"static": True})
    max_length: int = field(metadata={"static": True})
    is_dense: bool = field(default=False, metadata={"static": True})

    @classmethod
    def create_dense(cls, count: int, length: int) -> Layout:
        """Return the layout of an array `[count, length]`."""
        starts = jnp.arange(count, dtype=jnp.int32) * length
        return cls(starts, jnp.full(count, length, jnp.int32), count * length, length, True)

    def __len__(self) -> int:
        return self.starts.shape[-1]

    @property
    def stops(self) -> Int[Array, " s"]:
        """The entry after the last of each segment."""
        return self.starts + self.lengths

    def get_bounds(self, segment_ids: Int[Array, " m"]) -> tuple[Array, Array]:
        """Return the starts and the stops of these segments."""
        if self.is_dense:
            return segment_ids * self.max_length, (segment_ids + 1) * self.max_length
        return gather(self.starts, segment_ids), gather(self.stops, segment_ids)

    def get_segment_ids(self) -> Int[Array, " n"]:
        """Return each entry's segment. Padding belongs to the segment before it."""
        if self.is_dense or len(self) == 1:
            return jnp.arange(self.size, dtype=jnp.int32) // (self.size // len(self))
        zeros = jnp.zeros(self.size, jnp.int32)
        counts = zeros.at[self.starts].add(1, mode="drop", wrap_negative_indices=False)
        return compute_prefix_sums(counts) - 1

    def get_mask(self) -> Bool[Array, " n"]:
        """Return which entries are not padding."""
        return jnp.arange(self.size, dtype=jnp.int32) < gather(self.stops, self.get_segment_ids())

    def split(self, block_size: int) -> Blocks:
        """Cut each segment into blocks of at most `block_size` entries."""
        counts = lax.div(self.lengths + (block_size - 1), jnp.int32(block_size))
        max_count = ceil_div(self.max_length, block_size)
        capacity = self.size // block_size + len(self)
        if len(self) * max_count <= capacity:
            layout = Layout.create_dense(len(self), max_count)
        else:  # these starts leave room for every block, and need no cumulative sum
            starts = lax.div(self.starts, jnp.int32(block_size))
            starts += jnp.arange(len(self), dtype=jnp.int32)
            layout = Layout(starts, counts, capacity, max_count)
        segment_ids = layout.get_segment_ids()
        indices = jnp.arange(layout.size, dtype=jnp.int32) - gather(layout.starts, segment_ids)
        starts = gather(self.starts, segment_ids) + indices * block_size
        lengths = jnp.clip(gather(self.stops, segment_ids) - starts, 0, block_size)
        return Blocks(starts, lengths, segment_ids, layout)

    def sum(self, values: Float[Array, "n ..."]) -> Float[Array, "s ..."]:
        """Sum the entries of each segment, in a fixed order and without the drift of a long sum."""
        # XLA sums slowly unless the entries lie along the last axis.
        columns = values.reshape(self.size, -1).T
        columns = lax.optimization_barrier(columns) if len(columns) > 1 else columns
        return jax.vmap(self._sum_vector, out_axes=1)(columns).reshape(len(self), *values.shape[1:])

    def _sum_vector(self, values: Float[Array, " n"]) -> Float[Array, " s"]:
        if self.is_dense:
            return self.pad(values).sum(axis=1)
        if len(self) == 1:
            return self.clear_padding(values).sum(keepdims=True)
        return _sum_ragged(self, values)

    def sum_unordered(self, values: Float[Array, "n ..."]) -> Float[Array, "s ..."]:
        """Do `sum` by a scatter, whose transpose is one gather. It suits tangents."""
        if self.is_dense or len(self) == 1:
            return self.sum(values)
        ids = self.get_segment_ids()
        values = self.clear_padding(values)
        return jax.ops.segment_sum(values, ids, len(self), indices_are_sorted=True)

    def pad(self, values: Float[Array, "n ..."]) -> Float[Array, "s max_length ..."]:
        """Return one row for each segment, filled with 0."""
        if self.is_dense:
            return values.reshape(len(self), self.max_length, *values.shape[1:])
        return _gather_windows(values, self.starts, self.lengths, self.max_length)

    def clear_padding(self, values: Float[Array, "n ..."]) -> Float[Array, "n ..."]:
        """Set the values between the segments to 0."""
        return values if self.is_dense else _mask_entries(self.get_mask(), values)


class Blocks(NamedTuple):
    """The blocks of segments. One of length 0 is padding.

    Attributes:
        layout: Where the blocks of each segment lie among the b blocks.
    """

    starts: Int[Array, " b"]
    lengths: Int[Array, " b"]
    segment_ids: Int[Array, " b"]
    layout: Layout


@jax.custom_jvp
def _sum_ragged(layout: Layout, values: Float[Array, " n"]) -> Float[Array, " s"]:
    window_size = min(layout.max_length, WINDOW_SIZE)
    blocks = layout.split(window_size)
    windows = _gather_windows(values, blocks.starts, blocks.lengths, window_size)
    return blocks.layout._sum_vector(windows.sum(axis=1))


@_sum_ragged.defjvp
def _(primals: tuple[Layout, Array], tangents: tuple[Layout, Array]) -> tuple[Array, Array]:
    return _sum_ragged(*primals), primals[0].sum_unordered(tangents[1])


def _gather_windows(values: Array, starts: Array, lengths: Array, size: int) -> Array:
    offsets = jnp.arange(size, dtype=jnp.int32)[None]
    return _mask_entries(offsets < lengths[:, None], gather(values, starts[:, None] + offsets))


def _mask_entries(mask: Bool[Array, "..."], values: Float[Array, "..."]) -> Float[Array, "..."]:
    return jnp.where(mask.reshape(mask.shape + (1,) * (values.ndim - mask.ndim)), values, 0)


class Table(NamedTuple):
    """Points, with what tiles need of each.

    Attributes:
        projected: The points; at length 1 for the Gram tiles of `Geodesic`.
        ids: Their fingerprints.
    """

    points: Float[Array, "v d"]
    projected: Float[Array, "v d"]
    ids: UInt32[Array, " v"]


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Segments:
    """Weighted point sets, end to end.

    Attributes:
        table: The points, which are finite and in the kernel's domain.
        rows: Each entry's row of `table`.
        weights: k columns of weights, of any sign.
        layout: Where each set lies among the entries.
        prepared: `prepare_table` of `table`, where many calls share it. It has no derivative.
    """

    table: Float[Array, "v d"]
    rows: Int[Array, " n"]
    weights: Float[Array, "n k"]
    layout: Layout
    prepared: Table | None = None

    @classmethod
    def create_dense(
        cls, points: Float[Array, "... d"], weights: Float[Array, "... k"]
    ) -> Segments:
        """Return one segment for points `[n, d]`, or s of them for `[s, n, d]`."""
        *_, length, dim = points.shape
        layout = Layout.create_dense(points.size // (length * dim), length)
        rows = jnp.arange(layout.size, dtype=jnp.int32)
        return cls(points.reshape(-1, dim), rows, weights.reshape(layout.size, -1), layout)

    def __len__(self) -> int:
        return len(self.layout)

    def gather_points(self) -> Float[Array, "n d"]:
        """Return each entry's point."""
        return gather(self.table, self.rows)

    def repeat(self, count: int) -> Segments:
        """Return `count` copies of all the segments, over the same table."""
        layout = self.layout
        offsets = jnp.arange(count, dtype=jnp.int32)[:, None] * layout.size
        starts = (offsets + layout.starts[None]).ravel()
        lengths = jnp.tile(layout.lengths, count)
        layout = replace(layout, starts=starts, lengths=lengths, size=count * layout.size)
        rows, weights = jnp.tile(self.rows, count), jnp.tile(self.weights, (count, 1))
        return replace(self, rows=rows, weights=weights, layout=layout)

    def with_weights(self, weights: Float[Array, "n j"]) -> Segments:
        """Return the same sets with other weights."""
        return replace(self, weights=weights)
