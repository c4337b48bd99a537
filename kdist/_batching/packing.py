"""Lay some items of ragged batches out in arrays of one width."""

from collections.abc import Sequence
from itertools import accumulate
from math import prod
from typing import Any

import numpy as np
from jax.typing import DTypeLike
from jaxtyping import Int, Real, Shaped

from kdist._core.indexing import expand_ranges
from kdist.batches import Ragged


def get_tables(batches: Sequence[Ragged]) -> tuple[np.ndarray, ...]:
    """Return the distinct tables of some batches."""
    return tuple({id(batch.table): batch.table for batch in batches}.values())


def find_used_rows(*batches: Ragged) -> Int[np.ndarray, " v"]:
    """Return the rows that have positive weight in batches over one table."""
    is_used = np.zeros(len(batches[0].table), bool)
    for batch in batches:
        starts = batch.starts
        lengths = batch.lengths
        size = batch.lengths.sum()
        is_contiguous = starts[-1] + lengths[-1] == size and (np.diff(starts) > 0).all()
        entries = slice(size) if is_contiguous else expand_ranges(starts, lengths)
        rows = batch.rows[entries]
        rows = rows if batch.weights is None else rows[batch.weights[entries] > 0]
        for start in range(0, len(rows), 2**16):  # in blocks, whose indices stay in the cache
            is_used[rows[start : start + 2**16]] = True
    return np.flatnonzero(is_used)


def pack_rows(
    batches: Sequence[Ragged], items: Int[np.ndarray, " s"], width: int
) -> tuple[Int[np.ndarray, "s width"], Real[np.ndarray, "s k width"]]:
    """Join each item's sets, as rows of `get_tables(batches)` end to end, with their weights."""
    tables = get_tables(batches)
    offsets = dict(zip(map(id, tables), accumulate(map(len, tables), initial=0), strict=False))
    rows: Any = None
    skip = 0
    columns = []
    for batch in batches:
        set_rows, weights, mask = batch.pad(np, items, width, skip)
        set_rows = set_rows + offset if (offset := offsets[id(batch.table)]) else set_rows
        rows = np.where(mask, set_rows, set_rows[:, :1] if rows is None else rows)
        skip = skip + batch.lengths[items]
        columns.append(weights)
    if any(batch.weights is not None for batch in batches):
        mask = np.logical_or.reduce(columns)  # a row of weight 0 may hold anything
        rows = np.where(mask, rows, rows[np.arange(len(mask)), mask.argmax(axis=1), None])
    return rows, np.stack(columns, axis=1)


def pack_points(
    batches: Sequence[Ragged], items: Int[np.ndarray, " s"], width: int
) -> tuple[Real[np.ndarray, "s width d"], Real[np.ndarray, "s k width"]]:
    """Do `pack_rows`, and gather the points, which keep their type."""
    first, *others = tables = get_tables(batches)
    dtype = np.result_type(*(table.dtype for table in tables))
    points = allocate_aligned((len(items), width, first.shape[1]), dtype)
    rows, weights = pack_rows(batches, items, width)
    if first.dtype == dtype and first.flags.c_contiguous:
        first.take(rows, 0, points, "clip")
    else:
        points[:] = first[np.minimum(rows, len(first) - 1)]
    for previous, table in zip(tables, others, strict=False):
        rows = rows.ravel() - len(previous)
        entries = np.flatnonzero((rows >= 0) & (rows < len(table)))
        points.reshape(len(rows), -1)[entries] = table[rows[entries]]
    return points, weights


def allocate_aligned(shape: tuple[int, ...], dtype: DTypeLike) -> Shaped[np.ndarray, "..."]:
    """Return an empty array on a 64-byte boundary, which JAX on the CPU reads without a copy."""
    size = prod(shape) * np.dtype(dtype).itemsize
    if size < 2**16:
        return np.empty(shape, dtype)
    buffer = np.empty(size + 64, np.uint8)
    start = -buffer.ctypes.data % 64
    return buffer[start : start + size].view(dtype).reshape(shape)
