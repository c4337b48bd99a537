"""A batch of point sets of unequal size: rows of one table, end to end."""

import struct
from dataclasses import dataclass, field, replace
from functools import reduce
from math import isqrt
from operator import attrgetter, iconcat
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Int, Real

from kdist._core.devices import is_remote
from kdist._core.indexing import (
    expand_ranges,
    get_starts,
    mask_prefixes,
    round_to_power_of_2,
    round_up,
    take_windows,
)
from kdist._core.inputs import (
    Columns,
    as_array,
    as_points,
    as_weights,
    check_weights,
    get_column_names,
    get_column_order,
    has_jax_array,
    require,
    with_columns,
)
from kdist._core.numerics import is_traced
from kdist._core.options import check_count
from kdist._core.types import AnyArray, ArrayInput, Namespace
from kdist.measures import Measure, normalize_weights


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False, repr=False)
class Ragged:
    """A batch of measures of unequal size. Build one with `kdist.ragged`.

    It has a `len`. An integer index gives a `Measure`; a slice or an index array, a `Ragged`.
    It is a pytree whose shapes are rounded up, so that batches of like size share a compilation.

    Attributes:
        table: `[v, d]`, the points that the sets draw on.
        rows: All sets' row indices, end to end, and then padding.
        weights: Their weights, or None if they are equal.
        starts: Where each set begins in `rows`.
        lengths: The size of each set.
        width: A size that no set exceeds.
        columns: The names of the table's columns, if it was a data frame.
    """

    table: Any
    rows: Any
    weights: Any
    starts: Any
    lengths: Any
    width: int = field(metadata={"static": True})
    columns: Columns = field(default=None, metadata={"static": True})

    def __len__(self) -> int:
        return len(self.lengths)

    @property
    def dim(self) -> int:
        """The dimension of the points."""
        return int(self.table.shape[1])

    def __repr__(self) -> str:
        points = "" if is_traced(self.lengths) else f" {self.lengths.sum()} points,"
        return f"Ragged({len(self)} sets,{points} dim={self.dim})"

    def __getitem__(self, index: Any) -> Any:
        if is_traced((index, self.lengths)):
            raise ValueError("under a trace, index a ragged batch's `padded()` form")
        starts, lengths = np.asarray(self.starts)[index], np.asarray(self.lengths)[index]
        entries = expand_ranges(np.atleast_1d(starts), np.atleast_1d(lengths))
        rows = self.rows[entries]
        weights = None if self.weights is None else self.weights[entries]
        if np.ndim(lengths):
            return assemble_batch(self.table, rows, weights, lengths, self.columns)
        weights = np.ones(len(rows)) if weights is None else weights
        xp = jnp if has_jax_array([weights]) else np
        return Measure(
            with_columns(take_rows(self.table, rows), self.columns), normalize_weights(xp, weights)
        )

    def with_table(self, table: Real[AnyArray, "v d"]) -> Ragged:
        """Return the same sets over another table, such as the traced one of a training step."""
        if np.ndim(table) != 2 or len(table) != len(self.table):
            shapes = f"[{len(self.table)}, d], not {list(np.shape(table))}"
            raise ValueError(f"table must have shape {shapes}")
        return replace(self, table=table, columns=None)

    def padded(self) -> Measure:
        """Return the sets as one measure `[p, n, d]`, with weight 0 on the padding.

        n is the size of the largest set or, where the sizes are traced, `width`.

        Example:
            >>> ragged([[5.0], [1.0, 3.0]]).padded().weights.tolist()
            [[1.0, 0.0], [0.5, 0.5]]
        """
        xp = jnp if has_jax_array([self.rows, self.weights, self.lengths]) else np
        width = self.width if is_traced(self.lengths) else int(np.max(self.lengths, initial=1))
        rows, weights, mask = self.pad(xp, slice(None), width)
        rows = xp.where(mask, rows, rows[:, :1])
        return Measure(
            with_columns(take_rows(self.table, rows), self.columns), normalize_weights(xp, weights)
        )

    def pad(
        self,
        xp: Namespace,
        sets: Int[np.ndarray, " s"] | slice,
        width: int,
        skip: Int[np.ndarray, " s"] | int = 0,
    ) -> tuple[Any, Any, Any]:
        """Lay some sets out in rows `[sets, width]`, each after `skip` entries.

        Return their row indices, which outside a set are arbitrary; their weights, which there
        are 0; and which entries are inside. `xp` is NumPy or jax.numpy.
        """
        starts = xp.asarray(self.starts)[sets] - skip
        lengths = xp.asarray(self.lengths)[sets]
        mask = mask_prefixes(xp, skip + lengths, width)
        mask = mask if isinstance(skip, int) else mask & ~mask_prefixes(xp, skip, width)
        rows = take_windows(xp, self.rows, starts, width)
        if self.weights is None:
            return rows, mask, mask
        return rows, xp.where(mask, take_windows(xp, self.weights, starts, width), 0), mask

    def get_members(self, item: int) -> tuple[Any, Any]:
        """Return the points of one set on the host, and their weights as given, or None."""
        span = slice(self.starts[item], self.starts[item] + self.lengths[item])
        return self.table[self.rows[span]], None if self.weights is None else self.weights[span]

    def view(self, sets: np.ndarray) -> Ragged:
        """Return some sets without copying their row indices, which then are not end to end."""
        return replace(self, starts=self.starts[sets], lengths=self.lengths[sets])


def ragged(
    sets: Any,
    weights: Any = None,
    *,
    table: Real[ArrayInput, "v d"] | None = None,
    lengths: Int[ArrayInput, " s"] | None = None,
    max_length: int | None = None,
    capacity: int | None = None,
) -> Ragged:
    """Make a batch from sets of unequal size. It refers to `table`, and copies all else.

    Args:
        sets: Arrays `[n_i, d]` or `[n_i]`, or `Measure`s; or, with `table`, lists of row indices.
        weights: One array `[n_i]` a set; equal by default. Each is normalized. They may be traced.
        table: Points `[v, d]` that the sets share, such as word vectors. It may be traced.
        lengths: If given, `sets` and `weights` are single arrays that hold all the sets end to
            end, and these are the sets' sizes. This is the fastest way in.
        max_length: A size that no set exceeds. By default the largest size, rounded up.
        capacity: A number that the sum of the sizes does not exceed. By default that sum, rounded
            up. Batches of as many sets with the same `max_length` and `capacity` have the same
            shapes, and so share one compilation.

    Example:
        >>> ragged([[0, 1], [2, 0, 1]], table=np.eye(3))
        Ragged(2 sets, 5 points, dim=3)
    """
    if isinstance(sets, Ragged) and table is not None and weights is lengths is None:
        return _resize(sets.with_table(table), max_length, capacity)
    if lengths is None:
        sets, weights, lengths = _flatten_sets(sets, weights, table is None)
    elif is_traced(lengths):
        raise ValueError("lengths must be known: build the batch outside jit, and pass it in")
    else:
        lengths = np.array(_check_integers(lengths, "lengths"), np.int64)
        require(lengths > 0, "sets", "has no points")
        if lengths.sum() != len(sets):
            raise ValueError(f"lengths add up to {lengths.sum()}, but sets has {len(sets)} entries")
    if not len(lengths):
        return assemble_batch(np.zeros((0, 0), np.float32), lengths, None, lengths)
    points, present, columns = as_points(sets if table is None else table, None, "table")
    if points.ndim != 2:
        raise ValueError(f"table must have shape [rows, d], not {list(points.shape)}")
    rows = np.arange(lengths.sum()) if table is None else _check_rows(sets, lengths, len(points))
    if weights is not None:
        weights = as_weights(weights, "weights")
        if weights.shape != rows.shape:
            raise ValueError(f"weights must have one entry for each of the {len(rows)} points")
    if present is not None:
        weights = take_rows(present, rows) * (1 if weights is None else weights)
    batch = assemble_batch(points, rows, normalize_flat_weights(weights, lengths), lengths, columns)
    batch = _resize(batch, max_length, capacity)
    if table is None and capacity is not None:
        batch = replace(batch, table=_resize_array(batch.table, capacity))
    return batch


def _resize(batch: Ragged, max_length: int | None, capacity: int | None) -> Ragged:
    """Give a batch the static sizes that the caller has chosen."""
    if max_length is not None:
        max_length = check_count(max_length, "max_length")
        longest = batch.lengths.max()
        if max_length < longest:
            index = batch.lengths.argmax()
            raise ValueError(f"max_length is {max_length}, but set {index} has {longest} points")
        batch = replace(batch, width=max_length)
    if capacity is not None:
        capacity = check_count(capacity, "capacity")
        count = batch.lengths.sum()
        if capacity < count:
            raise ValueError(f"capacity is {capacity}, but the sets have {count} points in all")
        weights = None if batch.weights is None else _resize_array(batch.weights, capacity)
        batch = replace(batch, rows=_resize_array(batch.rows, capacity), weights=weights)
    return batch


def _resize_array(values: Real[AnyArray, "n ..."], size: int) -> Any:
    """Return a copy whose first axis is truncated, or padded with 0, to `size`."""
    shape = max(size - len(values), 0), *values.shape[1:]
    xp = jnp if has_jax_array([values]) else np
    return xp.concatenate([values[:size], xp.zeros(shape, values.dtype)])  # `pad` is far slower


def assemble_batch(
    table: Real[AnyArray, "v d"],
    rows: Int[AnyArray, " n"],
    weights: Real[AnyArray, " n"] | None,
    lengths: Int[np.ndarray, " s"],
    columns: Columns = None,
) -> Ragged:
    """Make a batch from checked parts, in new arrays of rounded size."""
    size = _round_capacity(len(rows))
    lengths = lengths.astype(np.int32)
    rows = _resize_array(rows.astype(np.int32, copy=False), size)
    if weights is not None:
        weights = _resize_array(
            weights if has_jax_array([weights]) else weights.astype(float), size
        )
    starts = get_starts(lengths).astype(np.int32)
    return Ragged(table, rows, weights, starts, lengths, _round_max_length(lengths), columns)


def _round_capacity(count: int) -> int:
    """Round up in steps of some 20 standard deviations of the sum of a batch's lengths."""
    step = round_to_power_of_2(32 * isqrt(count))
    return min(round_up(count + 1, step), round_to_power_of_2(count, 16))


def _round_max_length(lengths: np.ndarray) -> int:
    """Round up to a power of 2; for a small batch, whose maximum varies most, to a power of 4."""
    width = round_to_power_of_2(int(lengths.max(initial=1)), 8)
    is_power_of_4 = width.bit_length() % 2
    return width if is_power_of_4 or width == 8 or len(lengths) > 1024 else 2 * width


def take_rows(table: Real[AnyArray, "v ..."], rows: Int[AnyArray, "..."]) -> Any:
    """Index a table, which stays in NumPy, with all its digits, unless the rows are JAX's."""
    return (jnp.asarray(table) if has_jax_array([rows]) else table)[rows]


def normalize_flat_weights(weights: Real[AnyArray, " n"] | None, lengths: np.ndarray) -> Any:
    """Refuse bad weights on the host, and normalize them, as likelihoods may lie beyond float32."""
    if weights is None or is_traced(weights) or is_remote(weights):
        return weights
    starts = get_starts(lengths)
    weights = np.asarray(weights)
    maxima = np.maximum.reduceat(weights, starts)
    check_weights(np.minimum.reduceat(weights, starts), maxima, "weights")
    return weights / np.repeat(np.add.reduceat(weights, starts, dtype=float), lengths)


def _flatten_sets(sets: Any, weights: Any, are_points: bool) -> tuple[Any, Any, np.ndarray]:
    """Return all sets' entries and weights in one array each, and the sets' sizes."""
    if isinstance(sets, jax.Array):
        lengths = np.full(len(sets), sets.shape[1])
        flat = None if weights is None else jnp.ravel(jnp.asarray(weights))
        return sets.reshape(-1, *sets.shape[2:]), flat, lengths
    sets = list(sets)
    kinds = set(map(type, sets))
    if Measure in kinds:
        if weights is not None:
            raise ValueError("weights cannot be given for sets that are measures already")
        pairs = [item if isinstance(item, Measure) else (item, np.ones(len(item))) for item in sets]
        return _flatten_sets(*zip(*pairs, strict=True), are_points)  # type: ignore[call-arg]
    lengths = _get_lengths(sets, "sets")
    require(lengths > 0, "sets", "has no points")
    if weights is not None and len(sets):
        weights = list(weights)
        if len(weights) != len(sets):
            raise ValueError(f"weights has {len(weights)} items, but sets has {len(sets)}")
        require(
            _get_lengths(weights, "weights") == lengths, "weights", "must have one entry a point"
        )
        weights = _concatenate(weights)
    if not len(sets):
        return sets, None, lengths
    if are_points:
        return _stack_points(sets, int(lengths.sum()), kinds == {np.ndarray}), weights, lengths
    if kinds <= {list, tuple}:
        try:  # four times as fast as NumPy's conversion
            packed = struct.pack(f"{lengths.sum()}i", *reduce(iconcat, sets, []))
            return np.frombuffer(packed, np.intc), weights, lengths
        except struct.error, TypeError:
            pass
    return _concatenate(sets), weights, lengths


def _concatenate(arrays: list[Any]) -> Any:
    kinds = set(map(type, arrays))
    if kinds != {np.ndarray} and _is_on_device(arrays):
        return jnp.concatenate(list(map(jnp.asarray, arrays)))
    return (np.ma if np.ma.MaskedArray in kinds else np).concatenate(arrays)


def _is_on_device(arrays: list[Any]) -> bool:
    return is_traced(arrays) or any(map(is_remote, arrays))


def _stack_points(sets: list[Any], count: int, plain: bool) -> Any:
    """Return the sets' points in one table, padded to a rounded size."""
    dtypes, ranks = (set(map(attrgetter(n), sets if plain else ())) for n in ("dtype", "ndim"))
    names = None if plain else next(filter(None, map(get_column_names, sets)), None)
    masked = False
    if ranks != {2} or any(dtype.kind not in "fiu" for dtype in dtypes):
        sets = [_convert_set(points, f"sets (item {i})", names) for i, points in enumerate(sets)]
        dtypes = {points.dtype for points in sets}
        masked = np.ma.MaskedArray in set(map(type, sets))
    shape = sets[0].shape[1:]
    try:
        if masked or (not plain and _is_on_device(sets)):
            return _concatenate(sets)
        table = np.zeros((_round_capacity(count), *shape), np.result_type(*dtypes))
        np.concatenate(sets, out=table[:count])
    except ValueError, TypeError:
        has_shape = [points.shape[1:] == shape for points in sets]
        require(has_shape, "sets", f"must have shape [n, {shape[-1]}], with one dimension for all")
        raise
    return with_columns(table, names)


def _convert_set(points: Any, name: str, names: Columns) -> Any:
    order = get_column_order(get_column_names(points), names, (name, "the first set"))
    points, masked = as_array(points, name)
    if points.ndim > 2 or 0 in points.shape:
        raise ValueError(f"{name} must have shape [n, d] or [n], not {list(points.shape)}")
    points = points if _is_on_device([points]) else np.asarray(points)
    points = points if masked is None else np.ma.array(points, mask=masked)
    return points.reshape(len(points), -1)[:, order or slice(None)]


def _check_rows(value: Any, lengths: np.ndarray, size: int) -> Any:
    rows = _check_integers(value, "sets")
    if not is_traced(rows):
        rows = np.asarray(rows)
        if not 0 <= rows.min() <= rows.max() < size:
            mask = np.logical_and.reduceat((rows >= 0) & (rows < size), get_starts(lengths))
            require(mask, "sets", f"has a row index outside the table's {size} rows")
    return rows


def _check_integers(value: Any, name: str) -> Any:
    array, masked = as_array(value, name)
    if array.ndim != 1 or masked is not None or (array.dtype.kind not in "iu" and len(array)):
        raise ValueError(f"{name} must hold plain lists of integers")
    return array


def _get_lengths(items: list[Any], name: str) -> np.ndarray:
    try:
        return np.fromiter(map(len, items), np.int64, len(items))
    except TypeError:
        raise ValueError(f"{name} must be a sequence of arrays, one for each set") from None
