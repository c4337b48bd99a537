"""Checking the caller's texts, and cutting them into blocks that keep memory flat."""

from collections.abc import Iterable, Iterator, Mapping
from itertools import pairwise, starmap
from typing import Any

import numpy as np
import polars as pl

from kdist.text.arrays import mask_changes
from kdist.text.limits import BLOCK_CHARACTERS, check_length
from kdist.text.tokens import Text, as_string

_TOKEN_LISTS = (list, tuple, np.ndarray, pl.Series)


def as_texts(texts: Any, argument: str = "texts") -> list[Text]:
    """A list of strings, or of token lists. None, NaN and pandas' NA are empty."""
    if isinstance(texts, str):
        return [texts]
    if (
        not isinstance(texts, Iterable)
        or isinstance(texts, bytes | Mapping)
        or hasattr(texts, "columns")
    ):
        raise ValueError(
            f"{argument} must be a string or a list of them, not {type(texts).__name__}"
        )
    items = list(texts)
    if set(map(type, items)) <= {str}:
        return items
    is_split = any(isinstance(item, _TOKEN_LISTS) for item in items)
    for index, item in enumerate(items):
        if (
            item is None
            or (isinstance(item, float) and np.isnan(item))
            or type(item).__name__ == "NAType"
        ):
            items[index] = [] if is_split else ""
        elif isinstance(item, _TOKEN_LISTS) and all(isinstance(token, str) for token in item):
            items[index] = list(map(str, item))
        elif isinstance(item, str) and not is_split:
            items[index] = str(item)
        else:
            raise ValueError(
                f"{argument} must be all strings or all lists of strings, but item {index} is "
                f"{item!r:.40}"
            )
    return items


def split_into_blocks(*columns: list[Text], scale: float = 1) -> Iterator[slice]:
    """Cut equally long lists of texts at the same indices, `scale` usual blocks apart."""
    strings = [
        column if column and isinstance(column[0], str) else map(as_string, column)
        for column in columns
    ]
    sizes = np.array([list(map(len, column)) for column in strings], int)
    check_length(sizes.max(initial=0))
    block_ids = np.cumsum(sizes.sum(axis=0) + 1) // (BLOCK_CHARACTERS * scale)
    starts = np.flatnonzero(mask_changes(block_ids)).tolist()
    return starmap(slice, pairwise([*starts, None]))
