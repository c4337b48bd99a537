"""The encoder of a column of numbers or times."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import polars as pl
from jaxtyping import Float

from kdist._tables.columns import choose_common_type, get_time_unit

OUTLIER_LIMIT, FENCE, TAIL_WIDTH = 20, 6, 3
"""In median absolute deviations: a column with a value beyond the limit is linear only up to the
fence, and its tails are compressed into that width."""


class Tails(NamedTuple):
    """A map of deviations that is the identity up to ±`fence`, and logarithmic beyond."""

    fence: float = np.inf
    unit: float = 1.0
    gain: float = 1.0

    def compress(self, deviations: Float[np.ndarray, " n"]) -> Float[np.ndarray, " n"]:
        """Apply the map."""
        excess = np.log(np.maximum(abs(deviations) - self.fence, 0) + self.unit) - np.log(self.unit)
        return (
            np.clip(deviations, -self.fence, self.fence) + np.sign(deviations) * self.gain * excess
        )

    def expand(self, values: Float[np.ndarray, " n"]) -> Float[np.ndarray, " n"]:
        """Apply its inverse."""
        excess = np.expm1(np.minimum(np.maximum(abs(values) - self.fence, 0) / self.gain, 600))
        return np.clip(values, -self.fence, self.fence) + np.sign(values) * self.unit * excess


class NumberEncoder(NamedTuple):
    """Encodes a number as one coordinate, with another if the column has empty cells.

    Attributes:
        dtype: The type in which the values are compared. Times are counted in nanoseconds.
        mark: The second coordinate of an empty cell, or 0 if there is none.
        fill: The first coordinate of an empty cell: without a mark, below all fitted values.
        tolerance: Smaller deviations from the centre are rounding errors.
        outliers: The sorted values in the compressed tails, and those at the fences.
    """

    name: str
    dtype: Any
    centre: Any
    scale: float
    mark: float
    fill: float
    tolerance: float = 0.0
    tails: Tails = Tails()
    outliers: Float[np.ndarray, " m"] = np.zeros(0)

    @property
    def width(self) -> int:
        """The number of coordinates."""
        return 1 + (self.mark > 0)

    @property
    def rounds(self) -> bool:
        """Whether `decode` may move a point."""
        return self.mark > 0 or len(self.outliers) > 0

    def encode(self, cells: pl.Series) -> Float[np.ndarray, "n width"]:
        """Return the coordinates of the cells."""
        numbers = _convert_to_numbers(cells, self.dtype)
        deviations = _subtract(numbers, self.centre)
        deviations = np.where(abs(deviations) <= self.tolerance, 0, deviations)
        is_empty = np.isnan(deviations)
        values = np.where(is_empty, self.fill, self.tails.compress(deviations) / self.scale)
        points = np.column_stack([values, self.mark * is_empty][: self.width])
        is_unchanged = (self.centre, self.scale, self.mark) == (
            0,
            1,
            0,
        ) and self.dtype == pl.Float32
        return points.astype(np.float32) if is_unchanged else points

    def decode(self, points: Float[np.ndarray, "n width"]) -> pl.Series:
        """Return cells in the column's units. A point in a tail takes the nearest fitted value."""
        compressed = points[:, 0].astype(float) * self.scale
        values = self.tails.expand(compressed) + float(self.centre)
        if len(self.outliers):
            knots = self.tails.compress(self.outliers - float(self.centre))
            indices = np.interp(compressed, knots, np.arange(len(knots))).round().astype(int)
            values = np.where(abs(compressed) > self.tails.fence, self.outliers[indices], values)
        is_empty = points[:, 1] > self.mark / 2 if self.mark else points[:, 0] == self.fill
        cells = pl.Series(self.name, np.where(is_empty, np.nan, values), nan_to_null=True)
        if self.dtype.is_temporal():
            return (cells / get_time_unit(self.dtype)).round().cast(pl.Int64).cast(self.dtype)
        return cells


def fit_number_encoder(name: str, parts: Sequence[pl.Series], standardize: bool) -> NumberEncoder:
    """Fit on the cells of all tables, of which some are not empty."""
    dtype = choose_common_type(name, [part.dtype for part in parts if part.count()])
    cells = pl.concat([_convert_to_numbers(part, dtype) for part in parts])
    numbers = cells.drop_nulls().sort()
    centre, unit = _measure_bulk(numbers)
    deviations = _subtract(numbers, centre)
    tolerance = 0.0
    outliers = np.zeros(0)
    extent = float(abs(deviations).max())
    tails = Tails(OUTLIER_LIMIT * unit, unit, unit)
    if extent <= 2**-24 * abs(centre) < 2**-4 and numbers.n_unique() == 2:
        tolerance, deviations = extent, 0 * deviations  # a constant, at two precisions
    elif extent > tails.fence:
        tails = Tails(FENCE * unit, unit, TAIL_WIDTH * unit / (np.log(extent) - np.log(unit)))
        fences = float(centre) + np.array([-1, 1]) * tails.fence
        outliers = np.union1d(numbers.filter(abs(deviations) > tails.fence).cast(float), fences)
    spread = float((tails.compress(deviations) / unit).std() * unit) or 1.0
    mark = 2**0.5 * cells.has_nulls()
    if standardize:
        fill = 0.0 if mark else tails.compress(deviations[:1])[0] / spread - 2**0.5
        return NumberEncoder(name, dtype, centre, spread, mark, fill, tolerance, tails, outliers)
    # Only long integers, and columns whose empty cells stand at the median, need a new origin.
    scale = get_time_unit(dtype)
    origin = centre if mark or abs(centre) > 2**53 * scale else 0
    fill = 0.0 if mark else (float(numbers[0] - origin) - 2**0.5 * spread) / scale
    return NumberEncoder(name, dtype, origin, scale, mark * spread / scale, fill)


def _measure_bulk(numbers: pl.Series) -> tuple[Any, float]:
    """Return the median of sorted numbers, and the median of their deviations that are not 0."""
    median = numbers[len(numbers) // 2]
    sizes = abs(_subtract(numbers, median))
    unit = float(np.quantile(sizes[sizes > 0], 0.5, method="lower")) if sizes.any() else 1.0
    # A sentinel that fills over a third of the cells would move both.
    for value in {numbers[len(numbers) // 3], numbers[2 * len(numbers) // 3]}:
        others = numbers.filter(numbers != pl.Series([value], dtype=numbers.dtype))
        if 3 * len(others) < 2 * len(numbers) and others.n_unique() > 2:
            centre, other_unit = _measure_bulk(others)
            if abs(value - centre) > OUTLIER_LIMIT * other_unit:
                return centre, other_unit
    return median, unit


def _convert_to_numbers(cells: pl.Series, dtype: pl.DataType) -> pl.Series:
    """Return the cells as Int128 or Float64, rounded to `dtype` where it can hold them."""
    if dtype.is_temporal():
        return cells.to_physical().cast(pl.Int128) * pl.Series(
            [get_time_unit(cells.dtype)], dtype=pl.Int128
        )
    if dtype.is_integer() and not (cells.count() and not cells.dtype.is_integer()):
        return cells.cast(pl.Int128)
    numbers = cells.cast(pl.Float64).fill_nan(None)
    if (is_infinite := numbers.is_infinite()).any():
        raise ValueError(
            f"row {is_infinite.arg_true()[0] + 1} of column {cells.name!r} holds infinity"
        )
    if dtype in (pl.Float16, pl.Float32):
        rounded = numbers.cast(dtype).cast(pl.Float64)
        return rounded.zip_with(rounded.is_finite().fill_null(True), numbers)
    return numbers


def _subtract(numbers: pl.Series, centre: Any) -> Float[np.ndarray, " n"]:
    """Return `numbers − centre` as floats, exactly for long integers, and NaN for empty cells."""
    if numbers.dtype.is_float():
        return numbers.to_numpy() - float(centre)
    return (numbers - pl.Series([centre], dtype=pl.Int128)).cast(pl.Float64).to_numpy()
