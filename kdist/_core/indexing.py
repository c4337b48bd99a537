"""Index arithmetic for sequences that lie end to end in one array."""

from collections import defaultdict
from collections.abc import Hashable, Sequence
from itertools import count
from typing import TYPE_CHECKING, Any

import numpy as np

if TYPE_CHECKING:  # word vectors use this module, and load without JAX
    from jaxtyping import Int, Shaped

    from kdist._core.types import AnyArray, Namespace


def ceil_div(dividend: int, divisor: int) -> int:
    """Divide, and round the quotient up."""
    return -(-dividend // divisor)


def round_up(size: int, multiple: int) -> int:
    """Round `size` up to a multiple of `multiple`."""
    return ceil_div(size, multiple) * multiple


def round_to_power_of_2(size: int, minimum: int = 1) -> int:
    """Round `size` up to a power of 2, and to `minimum`."""
    return max(minimum, 1 << (size - 1).bit_length())


def factorize[T: Hashable](values: Sequence[T]) -> tuple[list[T], np.ndarray]:
    """Return the distinct values in order of appearance, and the index of each among them."""
    indices: defaultdict[T, int] = defaultdict(count().__next__)
    inverse = np.fromiter(map(indices.__getitem__, values), np.intp, len(values))
    return list(indices), inverse


def get_starts(lengths: Int[np.ndarray, " s"]) -> np.ndarray:
    """Return where each of the sequences starts."""
    return lengths.cumsum() - lengths


def expand_ranges(starts: np.ndarray, lengths: Int[np.ndarray, " s"]) -> np.ndarray:
    """Return `arange(start, start + length)` for each pair, end to end."""
    return np.repeat(starts - get_starts(lengths), lengths) + np.arange(lengths.sum())


def expand_ids(lengths: Int[np.ndarray, " s"]) -> np.ndarray:
    """Return the index of each entry's sequence."""
    return np.repeat(np.arange(len(lengths)), lengths)


def compact_indices(indices: Int[np.ndarray, " n"], size: int) -> tuple[np.ndarray, np.ndarray]:
    """Return the distinct `indices` below `size`, ascending, and each one's index among those."""
    is_used = np.zeros(size, bool)
    positions = np.empty(size, np.int32)
    is_used[indices] = True
    used = np.flatnonzero(is_used)
    positions[used] = np.arange(len(used))
    return used, positions.take(indices)


def take_windows(
    xp: Namespace, array: Shaped[AnyArray, " n"], starts: Int[AnyArray, " s"], width: int
) -> Any:
    """Return `array[start : start + width]` for each start, with anything beyond its ends."""
    if xp is np and len(starts) > 16 and 0 <= starts.min() <= starts.max() <= len(array) - width:
        # Whole windows are copied several times faster than their entries.
        return np.lib.stride_tricks.sliding_window_view(array, width)[starts]
    return xp.take(
        xp.asarray(array), starts[:, None] + xp.arange(width, dtype=starts.dtype)[None], mode="clip"
    )


def mask_prefixes(xp: Namespace, ends: Int[AnyArray, " s"], width: int) -> Any:
    """Return `arange(width) < end` for each end."""
    if xp is np and len(ends) > 16:
        return take_windows(np, np.arange(2 * width) < width, width - ends, width)
    return xp.arange(width, dtype=ends.dtype)[None] < ends[:, None]
