"""The encoder of a column of vectors."""

from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np
import polars as pl
from jaxtyping import Float

from kdist._tables.columns import check_same_kind, choose_common_type

MAX_SPREAD = 4
"""Beside other columns, the root of a vector's total variance is kept within this factor of 1."""


class VectorEncoder(NamedTuple):
    """Encodes a vector as its entries, and one more coordinate if the column has empty cells.

    Attributes:
        fill: What replaces an empty entry: with a mark the mean, and else a value far from it.
        mark: The last coordinate of a cell with an empty entry, or 0 if there is none.
        weight: The factor of all coordinates.
    """

    name: str
    dtype: Any
    fill: Float[np.ndarray, " d"]
    mark: float
    weight: float

    @property
    def width(self) -> int:
        """The number of coordinates."""
        return len(self.fill) + (self.mark > 0)

    @property
    def rounds(self) -> bool:
        """Whether `decode` may move a point."""
        return self.mark > 0

    def encode(self, cells: pl.Series) -> Float[np.ndarray, "n width"]:
        """Return the coordinates of the cells."""
        values = _convert_to_array(cells, self.dtype, len(self.fill))
        is_empty = np.isnan(values)
        values = np.where(is_empty, self.fill.astype(values.dtype), values)
        if self.mark:
            values = np.column_stack([values, self.mark * is_empty.any(axis=1)])
        return values * self.weight

    def decode(self, points: Float[np.ndarray, "n width"]) -> pl.Series:
        """Return the vectors in the column's units."""
        points = points / self.weight
        cells = pl.Series(self.name, points[:, : len(self.fill)]).arr.to_list()
        is_present = pl.Series((points[:, -1] <= self.mark / 2) | (self.mark == 0))
        return pl.select(pl.when(is_present).then(cells)).to_series()


def fit_vector_encoder(
    name: str, vector_type: pl.DataType, chunks: Iterable[pl.Series]
) -> VectorEncoder | None:
    """Fit in one pass over the cells of all tables. Return None if all are empty."""
    dtypes = [vector_type]
    moments = np.zeros((3, 1))
    has_empty_cells = False
    origin = None
    for cells in chunks:
        has_empty_cells |= cells.has_nulls()
        if not cells.count():
            continue
        dtypes.append(cells.dtype)
        check_same_kind(name, dtypes)
        dtype = choose_common_type(name, dtypes)
        origin = (
            np.nan_to_num(cells.drop_nulls()[0].cast(float).to_numpy())
            if origin is None
            else origin
        )
        offsets = _convert_to_array(cells, dtype, len(origin)) - origin
        is_present = ~np.isnan(offsets)
        has_empty_cells |= not is_present.all()
        offsets[~is_present] = 0
        moments = moments + np.stack([is_present.sum(0), offsets.sum(0), (offsets**2).sum(0)])
    if origin is None:
        return None
    means, squares = moments[1:] / np.maximum(moments[0], 1)
    centre = origin + means
    spread = float(np.maximum(squares - means**2, 0).sum() ** 0.5)
    if spread <= 2**-23 * np.linalg.norm(centre) and spread < 1:  # a constant, up to rounding
        spread = 1.0
    weight = float(np.clip(spread, 1 / MAX_SPREAD, MAX_SPREAD)) / spread
    fill = centre if has_empty_cells else centre - MAX_SPREAD * spread / len(centre) ** 0.5
    return VectorEncoder(name, dtype, fill, 2**0.5 * spread * has_empty_cells, weight)


def _convert_to_array(cells: pl.Series, dtype: pl.DataType, dim: int) -> Float[np.ndarray, "n dim"]:
    """Return the cells rounded to `dtype`, with NaN for what is empty."""
    if not cells.count():
        return np.full((len(cells), dim), np.nan)
    lengths = cells.arr.len() if cells.dtype == pl.Array else cells.list.len()
    if (is_odd := lengths != dim).any():
        raise ValueError(
            f"row {is_odd.arg_true()[0] + 1}: the lists of {cells.name!r} differ in length"
        )
    values = cells.cast(pl.Array(dtype, dim)).to_numpy()
    if (is_infinite := np.isinf(values).any(axis=1)).any():
        raise ValueError(f"row {is_infinite.argmax() + 1} of column {cells.name!r} holds infinity")
    return values.astype(np.promote_types(values.dtype, np.float32), copy=False)
