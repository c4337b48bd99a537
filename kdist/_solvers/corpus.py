"""The contents of an index: a table of distinct points, and the sets on it in pages.

Every object is immutable and caches its copies on devices. A change shares the pages that it does
not touch, so it costs little and cannot disturb a search that is running.
"""

from collections.abc import Sequence, Set
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Float, Int, Shaped, UInt64

from kdist._batching.precision import has_outliers
from kdist._core.sets import hash_rows, split_sets
from kdist._ops.windows import count_windows

PAGE_SIZE = 2**16
"""The windows of a page, unless one set has more."""

MAX_FLOAT32_LENGTH = 4096
"""A set's windows are added one by one, which drifts in float32 over more points than these."""


class Records(NamedTuple):
    """The fields of `Sets` but its table, with each set's mean of h with itself, and its id."""

    rows: Int[np.ndarray, " n"]
    weights: Float[np.ndarray, " n"]
    lengths: Int[np.ndarray, " s"]
    fingerprints: UInt64[np.ndarray, " s"]
    within: Float[np.ndarray, " s"]
    ids: Shaped[np.ndarray, " s"]


def concatenate_records(parts: Sequence[Records]) -> Records:
    """Return the sets of all `parts`, which share a table."""
    return Records(*map(np.concatenate, zip(*parts, strict=True)))


class DeviceCopies(dict[Any, Any]):
    """A cache of arrays by dtype and device. A copy or a pickle of it is empty."""

    def __reduce__(self) -> tuple[type, tuple]:
        return DeviceCopies, ()


@dataclass(frozen=True)
class Page:
    """Sets that one call of the device searches."""

    records: Records
    device_copies: DeviceCopies = field(default_factory=DeviceCopies)


@dataclass
class PointTable:
    """Distinct points. Rows are only appended, so pages stay valid.

    Attributes:
        hashes: `hash_rows` of the values, or None until a merge needs them.
    """

    values: Float[np.ndarray, "v d"]
    hashes: UInt64[np.ndarray, " v"] | None = None
    device_copies: DeviceCopies = field(default_factory=DeviceCopies)

    def merge(self, points: Float[np.ndarray, "m d"]) -> tuple[PointTable, Int[np.ndarray, " m"]]:
        """Return the table with the `points` that it lacks, and the row of each point."""
        if self.hashes is None:
            self.hashes = hash_rows(self.values)
        size = len(self.values)
        hashes = np.append(self.hashes, hash_rows(points))
        _, firsts, inverse = np.unique(hashes, return_index=True, return_inverse=True)
        matches = firsts[inverse[size:]]
        is_stored = matches < size
        originals = points[np.maximum(matches - size, 0)].astype(
            np.result_type(points, self.values)
        )
        if is_stored.any():
            originals[is_stored] = self.values[matches[is_stored]]
        is_equal = (originals == points).all(axis=1)  # hashes may collide
        matches = np.where(is_equal, matches, np.arange(size, len(hashes)))
        is_kept = np.arange(len(hashes)) < size
        is_kept[matches] = True
        rows = (np.cumsum(is_kept, dtype=np.int32) - 1)[matches]
        if not len(points := points[is_kept[size:]]):
            return self, rows
        values = np.concatenate([self.values, points]) if size else points
        return PointTable(values, hashes[is_kept]), rows

    @cached_property
    def needs_float64(self) -> bool:
        """Whether float32 would lose digits of the distances."""
        return self.values.dtype != np.float32 or has_outliers(self.values)


@dataclass(frozen=True)
class Corpus:
    """A table, and pages of sets in order of addition."""

    table: PointTable = field(default_factory=lambda: PointTable(np.zeros((0, 0), np.float32)))
    pages: tuple[Page, ...] = ()

    @cached_property
    def needs_float64(self) -> bool:
        """Whether a search must run in float64."""
        is_long = any(page.records.lengths.max() > MAX_FLOAT32_LENGTH for page in self.pages)
        return is_long or (len(self.table.values) > 1 and self.table.needs_float64)

    @property
    def has_string_ids(self) -> bool:
        """Whether there are sets, and their ids are strings."""
        return bool(self.pages) and self.pages[0].records.ids.dtype.kind == "O"

    def add(self, points: Float[np.ndarray, "m d"], records: Records) -> Corpus:
        """Return the corpus with further sets, whose rows index `points`."""
        table, rows = self.table.merge(points) if len(points) else (self.table, records.rows)
        parts = [page.records for page in self.pages[-1:]]
        parts.append(records._replace(rows=rows.take(records.rows)))
        return Corpus(table, (*self.pages[:-1], *split_into_pages(concatenate_records(parts))))

    def remove(self, ids: Set[int | str]) -> Corpus:
        """Return the corpus without the sets that have these `ids`."""
        pages = []
        for page in self.pages:
            records = page.records
            is_kept = ~np.fromiter(map(ids.__contains__, records.ids.tolist()), bool)
            if is_kept.all():
                pages.append(page)
            elif is_kept.any():
                entries = (values[is_kept.repeat(records.lengths)] for values in records[:2])
                pages.append(Page(Records(*entries, *(values[is_kept] for values in records[2:]))))
        return Corpus(self.table, tuple(pages))


def split_into_pages(records: Records) -> tuple[Page, ...]:
    """Cut the sets into pages, without copying them."""
    ends = np.append(0, count_windows(records.lengths).cumsum())
    bounds = [0]
    while (start := bounds[-1]) < len(records.lengths):
        stop = int(np.searchsorted(ends, ends[start] + PAGE_SIZE, side="right")) - 1
        bounds.append(max(stop, start + 1))
    return tuple(Page(Records(*part)) for part in split_sets(records, bounds))
