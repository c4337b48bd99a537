"""Checked sets on the host as a sparse matrix of weights, with a fingerprint for each set."""

from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Int, UInt64

from kdist._core.indexing import get_starts
from kdist.batches import Ragged, assemble_batch

NO_FINGERPRINT = 0
"""The fingerprint of a set that equals no other."""

_GOLDEN_RATIO = np.uint64(0x9E3779B97F4A7C15)


class Sets(NamedTuple):
    """Sets end to end, as rows of one table. Unlike in a `Ragged`, a set may be empty.

    Attributes:
        weights: Positive, with a sum of 1 in each set, in the table's dtype.
        fingerprints: Equal for sets of the same points and weights, in any table and order.
    """

    table: Float[np.ndarray, "v d"]
    rows: Int[np.ndarray, " n"]
    weights: Float[np.ndarray, " n"]
    lengths: Int[np.ndarray, " s"]
    fingerprints: UInt64[np.ndarray, " s"]

    def to_batch(self) -> Ragged:
        """Return the sets that are not empty."""
        return assemble_batch(self.table, self.rows, self.weights, self.lengths[self.lengths > 0])


def create_sets(
    table: Float[np.ndarray, "v d"],
    rows: Int[np.ndarray, " n"],
    weights: Float[np.ndarray, " n"],
    lengths: Int[np.ndarray, " s"],
) -> Sets:
    """Normalize the positive `weights`, and compute the fingerprints."""
    has_points = lengths > 0
    starts = get_starts(lengths)[has_points]
    totals = np.add.reduceat(weights, starts, dtype=float)
    weights = (weights / totals.repeat(lengths[has_points])).astype(table.dtype)
    bits = weights.astype(np.float32, copy=False).view(np.uint32)
    fingerprints = np.full(len(lengths), NO_FINGERPRINT, np.uint64)
    fingerprints[has_points] = np.add.reduceat(hash_rows(table).take(rows) * bits, starts)
    rows, lengths = (indices.astype(np.int32, copy=False) for indices in (rows, lengths))
    return Sets(table, rows, weights, lengths, fingerprints)


def split_sets(fields: Sequence[np.ndarray], bounds: Sequence[int]) -> Iterator[list[np.ndarray]]:
    """Cut the rows, weights, lengths and further fields of sets at the sets' indices `bounds`."""
    offsets = np.append(0, fields[2].cumsum())
    for start, stop in pairwise(bounds):
        entries = [values[offsets[start] : offsets[stop]] for values in fields[:2]]
        yield entries + [values[start:stop] for values in fields[2:]]


def hash_rows(table: Float[np.ndarray, "v d"]) -> UInt64[np.ndarray, " v"]:
    """Return a hash of each row's values, whatever their dtype. Saved indexes depend on it."""
    factors = _mix_bits(_mix_bits(np.arange(1, table.shape[1] + 1, dtype=np.uint64))) | 1
    hashes = np.empty(len(table), np.uint64)
    step = 2**15 // (table.shape[1] + 1) + 1
    for start in range(0, len(table), step):  # in blocks that stay in the cache
        bits = table[start : start + step].astype(float).view(np.uint64)
        hashes[start : start + step] = _mix_bits(bits) @ factors
    return _mix_bits(hashes + 1)


def _mix_bits(bits: UInt64[np.ndarray, "..."]) -> np.ndarray:
    bits = (bits ^ (bits >> 32)) * _GOLDEN_RATIO
    return np.asarray(bits ^ (bits >> 32))
