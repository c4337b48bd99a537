"""Group a batch's items into few array shapes, since every new shape costs a compilation."""

from collections.abc import Callable, Sequence
from functools import cache
from operator import itemgetter

import numpy as np

from kdist._core.indexing import round_to_power_of_2, round_up

Widths = tuple[int, ...]

COMPILATION_FLOPS = 2**31
"""The operations that padding may waste to save one compilation."""

COMPILATION_FRACTION = 0.12
"""The fraction of a batch's operations that padding may waste instead, if that is more."""

CALL_FLOPS = 2**25
"""The operations that take as long as the fixed work of one call from the host."""

MAX_SLOWDOWN = 1.25
"""The factor by which padding may lengthen a short call, so that more calls share its program."""


def round_finely(size: int) -> int:
    """Round up to a multiple of 8, with 4 steps to each doubling, or 16 for large sizes."""
    step = max(8, 1 << max((size - 1).bit_length() - (3 if size <= 2048 else 5), 0))
    return round_up(size, step)


def round_coarsely(size: int) -> int:
    """Round up to a power of two, until the padding would cost more than compiling."""
    return 4 if size <= 4 else round_to_power_of_2(size, 32) if size <= 256 else round_finely(size)


def choose_widths(lengths: Sequence[int], count_flops: Callable[[Widths], float]) -> Widths:
    """Round one item's lengths to multiples of the largest powers of 2 within `MAX_SLOWDOWN`.

    The longest comes first. Sentences keep their width, for which the solvers have faster forms.
    """
    widths = tuple(map(round_coarsely, lengths))
    flop_count = count_flops(widths)
    allowance = min((MAX_SLOWDOWN - 1) * (flop_count + CALL_FLOPS), COMPILATION_FLOPS / 4)
    for index, width in sorted(enumerate(widths), key=itemgetter(1), reverse=True):
        step = round_to_power_of_2(width, 512) if width > 32 else 0
        while step:
            candidate = *widths[:index], round_up(width, step), *widths[index + 1 :]
            # A lower cost would mean that the padding has selected an approximate algorithm.
            if 0 <= count_flops(candidate) - flop_count <= allowance:
                widths = candidate
                break
            step //= 2
    return widths


def plan_buckets(
    lengths: Sequence[np.ndarray], count_flops: Callable[[Widths], float]
) -> list[tuple[Widths, np.ndarray]]:
    """Assign items to widths, given each argument's set sizes and the operations for one item."""
    count_flops = cache(count_flops)
    groups = _group_by_widths([_round_lengths(n) for n in lengths], lengths[0])
    total_flops = sum(count_flops(widths) * len(items) for widths, items in groups)
    allowance = max(COMPILATION_FRACTION * total_flops, COMPILATION_FLOPS)

    def count_waste(index: int) -> float:
        pair = groups[index : index + 2]
        merged_flops = count_flops(_merge_widths(pair))
        return sum((merged_flops - count_flops(widths)) * len(items) for widths, items in pair)

    wastes = list(map(count_waste, range(len(groups) - 1)))
    while wastes and (waste := min(wastes)) <= allowance:  # merge the cheapest adjacent pair
        index = wastes.index(waste)
        pair = groups[index : index + 2]
        groups[index : index + 2] = [(_merge_widths(pair), np.concatenate([i for _, i in pair]))]
        del wastes[index]
        for neighbour in range(max(index - 1, 0), min(index + 1, len(wastes))):
            wastes[neighbour] = count_waste(neighbour)

    # Where it costs little, take the widths that other small jobs will have compiled.
    shapes: dict[Widths, list[np.ndarray]] = {}
    for widths, items in groups:
        coarse = tuple(round_coarsely(int(n[items].max())) for n in lengths)
        waste = (count_flops(coarse) - count_flops(widths)) * len(items)
        shapes.setdefault(coarse if waste <= COMPILATION_FLOPS / 4 else widths, []).append(items)
    return [(widths, np.concatenate(parts)) for widths, parts in shapes.items()]


def _merge_widths(groups: list[tuple[Widths, np.ndarray]]) -> Widths:
    return tuple(map(max, zip(*(widths for widths, _ in groups), strict=True)))


def _round_lengths(lengths: np.ndarray) -> np.ndarray:
    sizes = np.flatnonzero(np.bincount(lengths))
    table = np.zeros(sizes[-1] + 1, np.int32)
    table[sizes] = [round_finely(size) for size in sizes.tolist()]
    return table[lengths]


def _group_by_widths(
    widths: list[np.ndarray], lengths: np.ndarray
) -> list[tuple[Widths, np.ndarray]]:
    """Split the items by their widths; within a group, they ascend by length."""
    # NumPy sorts 16-bit keys by radix, several times faster.
    keys = [
        key.astype(np.min_scalar_type(key.max())) for key in (lengths, *widths[:0:-1], widths[0])
    ]
    order = np.lexsort(keys)
    changes = np.flatnonzero(sum(np.diff(width[order]) != 0 for width in widths)) + 1
    return [(tuple(int(w[items[0]]) for w in widths), items) for items in np.split(order, changes)]
