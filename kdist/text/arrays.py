"""Small tools for flat arrays that hold many sequences end to end."""

from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import Any

import numpy as np

from kdist._core.indexing import get_starts


def mask_strings(test: Callable[[str], Any], strings: Sequence[str]) -> np.ndarray:
    """Whether each string passes the test."""
    return np.fromiter(map(test, strings), bool, len(strings))


def split_list(values: list[Any], counts: np.ndarray) -> list[list[Any]]:
    """Flat values as one list for each sequence."""
    return [values[start:stop] for start, stop in pairwise([0, *np.cumsum(counts).tolist()])]


def mask_changes(values: np.ndarray) -> np.ndarray:
    """Whether each value differs from the one before it. The first does."""
    changed = np.ones(len(values), bool)
    np.not_equal(values[1:], values[:-1], out=changed[1:])
    return changed


def shift_right(values: np.ndarray) -> np.ndarray:
    """Each value's predecessor, or 0."""
    return np.concatenate([np.zeros_like(values[:1]), values[:-1]])


def shift_left(values: np.ndarray) -> np.ndarray:
    """Each value's successor, or 0."""
    return np.concatenate([values[1:], np.zeros_like(values[:1])])


def group_within_texts(text: np.ndarray, key: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Group the entries that share a text and a key. `text` must ascend.

    Returns each group's first entry, ascending, and each entry's group.
    """
    # One plain sort of packed integers is several times faster than an argsort.
    packed = np.sort(key << 32 | np.arange(len(key)))
    order = packed & 0xFFFFFFFF
    opens = mask_changes(packed >> 32) | mask_changes(text[order])
    leader = np.empty_like(order)
    leader[order] = order[opens][np.cumsum(opens) - 1]
    is_first = leader == np.arange(len(key))
    return np.flatnonzero(is_first), (np.cumsum(is_first) - 1)[leader]


def find_modal_entries(first: np.ndarray, group: np.ndarray, key: np.ndarray) -> np.ndarray:
    """For each group, the first entry with its commonest key, given its `first` entry."""
    is_mixed = np.zeros(len(first), bool)
    first = first.copy()
    is_mixed[group[key != key[first][group]]] = True
    if (entries := np.flatnonzero(is_mixed[group])).size:
        pairs = group[entries] << 32 | key[entries] & 0xFFFFFFFF
        _, firsts, counts = np.unique(pairs, return_index=True, return_counts=True)
        ranked = entries[firsts[np.lexsort((firsts, -counts, group[entries[firsts]]))]]
        first[is_mixed] = ranked[mask_changes(group[ranked])]
    return first


def mask_heaviest(text: np.ndarray, weight: np.ndarray, max_count: int) -> np.ndarray:
    """Mark each text's `max_count` heaviest entries, the earlier in a tie. `text` must ascend."""
    counts = np.bincount(text)
    if counts.max(initial=0) <= max_count:
        return np.ones(len(text), bool)
    # The bits of a positive float sort as it does, so one plain sort ranks every text's entries.
    key = (text << 32) - weight.astype(np.float32).view(np.int32)
    last = np.sort(key)[get_starts(counts) + np.minimum(counts, max_count) - 1][text]
    kept = key < last
    tied = np.flatnonzero(key == last)
    rank = np.arange(len(tied)) - np.searchsorted(text[tied], text[tied])
    kept[tied] = rank < max_count - np.bincount(text[kept], minlength=len(counts))[text[tied]]
    return np.asarray(kept)
