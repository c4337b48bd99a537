"""The encoder of a column of categories."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import polars as pl
from jaxtyping import Float, Int, Int8

from kdist._tables.columns import cast_to_category, is_categorical, normalize_empty_cells

MAX_WIDTH = 64
"""A category with more levels gets so many random coordinates, not one for each."""

_DATE = r"^(\d{4}[-/]\d\d?[-/]\d\d?|\d\d?[-/.]\d\d?[-/.]\d{2,4})([T ].*)?$"


class CategoryEncoder(NamedTuple):
    """Encodes each level as a vector, at the same distance from all others.

    Attributes:
        levels: The commonest spelling of each level.
        codes: Their vectors, up to a factor.
        weight: The length of each vector.
    """

    name: str
    levels: pl.Series
    codes: Int8[np.ndarray, "levels width"]
    weight: float
    empty_count: int

    @property
    def rounds(self) -> bool:
        """Whether `decode` may move a point."""
        return True

    @property
    def width(self) -> int:
        """The number of coordinates."""
        return int(self.codes.shape[1])

    def find_levels(self, cells: pl.Series) -> Int[np.ndarray, " n"]:
        """Return the index of each cell's level, or −1 for a new level."""
        cells = convert_to_text(cells)
        if self.levels.has_nulls() and "NA" not in self.levels:
            cells = cells.replace("NA", None)
        indices = pl.int_range(len(self.levels), eager=True)
        levels = _fold_spelling(self.levels)
        return _fold_spelling(cells).replace_strict(levels, indices, default=-1).to_numpy()

    def encode(self, cells: pl.Series) -> Float[np.ndarray, "n width"]:
        """Return the coordinates of the cells. A new level lies at 0."""
        indices = self.find_levels(cells)
        return self.codes[indices] * (
            self.weight / np.linalg.norm(self.codes[0]) * (indices[:, None] >= 0)
        )

    def decode(self, points: Float[np.ndarray, "n width"]) -> pl.Series:
        """Return the nearest level to each point."""
        return self.levels[(points @ self.codes.T).argmax(axis=1)].alias(self.name)


def fit_category_encoder(
    name: str, parts: Sequence[pl.Series], is_required: bool
) -> CategoryEncoder | None:
    """Fit on the cells of all tables. Return None for dates and free text, unless required."""
    cells = pl.concat([convert_to_text(part).alias("level") for part in parts])
    if cells.has_nulls():  # beside empty cells, NA is how R writes one. Alone it may be a country.
        cells = cells.replace("NA", None)
    counts = cells.value_counts().sort("count", "level", descending=[True, False])
    levels = counts.group_by(_fold_spelling(counts["level"]).alias("key"), maintain_order=True).agg(
        pl.first("level"), pl.sum("count")
    )
    level_count = levels["level"].count()
    is_declared = any(is_categorical(p.dtype) for p in parts)
    is_sparse = level_count > 10 and 2 * level_count >= cells.count() and not is_declared
    is_date = levels["level"].str.contains(_DATE).all()
    if not is_required and (is_sparse or is_date or level_count == len(cells) > 2):
        return None
    codes = np.eye(min(len(levels), MAX_WIDTH), dtype=np.int8)
    if len(levels) > MAX_WIDTH:
        codes = (
            2 * np.random.default_rng(0).integers(2, size=(len(levels), MAX_WIDTH), dtype=np.int8)
            - 1
        )
    # The sampling noise of L equally common levels falls as 1/√L. This weight makes up for it.
    effective_count = 1 / ((levels["count"].to_numpy() / len(cells)) ** 2).sum()
    weight = (np.clip(effective_count, 4, MAX_WIDTH) / 4) ** 0.25
    return CategoryEncoder(name, levels["level"], codes, float(weight), cells.null_count())


def convert_to_text(cells: pl.Series) -> pl.Series:
    """Return cells of any type as the strings that name their levels, or null."""
    return normalize_empty_cells(
        (cells if cells.dtype == pl.String else cast_to_category(cells)).cast(pl.String)
    )


def _fold_spelling(cells: pl.Series) -> pl.Series:
    """Make the spellings of a level alike. In short codes, such as Aa and aa, case matters."""
    cells = cells.str.normalize("NFKC").str.replace(r"^(-?\d+)\.0$", "$1")
    return cells.str.to_lowercase().zip_with(cells.str.len_chars().fill_null(0) > 2, cells)
