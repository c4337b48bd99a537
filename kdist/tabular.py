"""Turn tables with mixed units, categories and empty cells into points."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import polars as pl
from jaxtyping import ArrayLike, Float

from kdist._tables.categories import CategoryEncoder, fit_category_encoder
from kdist._tables.columns import (
    cast_to_category,
    check_same_kind,
    choose_common_type,
    convert_to_frame,
    find_column,
    get_kind,
    is_categorical,
    match_columns,
    normalize_empty_cells,
)
from kdist._tables.numbers import NumberEncoder, fit_number_encoder
from kdist._tables.vectors import VectorEncoder, fit_vector_encoder

Encoder = NumberEncoder | CategoryEncoder | VectorEncoder

ColumnReader = Callable[[int, str], Iterable[pl.Series]]
"""Returns the chunks of a column, from the index of its table and its name there."""


@dataclass(frozen=True)
class Prepared:
    """The result of `kdist.prepare`.

    Attributes:
        points: One array `[n_i, d]` for each table.
        summary: One line that says what was done with each column.
    """

    points: list[Float[np.ndarray, "_ d"]]
    summary: str
    _encoders: list[Encoder]

    @property
    def rounds(self) -> bool:
        """Whether `decode` moves a point to its nearest categories, outliers or empty cells."""
        return any(encoder.rounds for encoder in self._encoders)

    @property
    def columns(self) -> dict[str, slice]:
        """Which coordinates each column has become."""
        edges = np.cumsum([0, *self.widths.values()]).tolist()
        return {name: slice(*edges[i : i + 2]) for i, name in enumerate(self.widths)}

    @property
    def widths(self) -> dict[str, int]:
        """How many coordinates each column has become."""
        return {encoder.name: encoder.width for encoder in self._encoders}

    def encode(self, table: Any) -> Float[np.ndarray, "n d"]:
        """Return the points of further rows, with the same columns.

        A new category lies at 0. An empty cell, in a column that had none, lies below its values.
        """
        return _encode_frame(self._encoders, convert_to_frame(table))

    def decode(self, points: Float[ArrayLike, "n d"]) -> pl.DataFrame:
        """Return points as rows in the tables' own units, each with its nearest categories."""
        pairs = zip(self._encoders, self.columns.values(), strict=True)
        return pl.DataFrame(
            [encoder.decode(np.asarray(points)[:, span]) for encoder, span in pairs]
        )


def prepare(
    *tables: Any,
    columns: Sequence[str] | None = None,
    categorical: Sequence[str] = (),
    standardize: bool = True,
) -> Prepared:
    """Turn the rows of some tables into points on one scale, as the commands do.

    Everything is computed from the pooled rows, so a permutation test on the points stays exact.

    - A column of numbers gets variance 1. If it has outliers, its tails are compressed first.
    - Two levels of a category lie √2 apart, as two such numbers typically do; up to twice as far
      if it has many levels.
    - A column of vectors keeps its shape, and is rescaled only if it would hide the other columns,
      or they would hide it.
    - An empty cell is a fact about its row: one more level of a category, or one more coordinate.

    Args:
        *tables: pandas or Polars data frames, or dicts of columns. Names match in any case.
        columns: The columns to use. By default all but identifiers, dates and free text.
        categorical: Columns to use as categories, beside those whose type says so.
        standardize: Whether to put the columns on one scale.

    Example:
        >>> old = {"cm": [150, 170], "city": ["Rome", "Rome"]}
        >>> new = {"cm": [150, None], "city": ["Oslo", "Rome"]}
        >>> prepare(old, new).summary
        'standardized: cm; categories: city; 1 empty cell marked in: cm'
    """
    if not tables:
        raise ValueError("prepare needs at least one table")
    frames = list(map(convert_to_frame, tables))
    categorical = [categorical] if isinstance(categorical, str) else categorical
    return prepare_frames(frames, columns, categorical, standardize)


def prepare_frames(
    frames: Sequence[pl.DataFrame],
    columns: Sequence[str] | None,
    categorical: Sequence[str],
    standardize: bool,
    read_column: ColumnReader | None = None,
) -> Prepared:
    """Do `prepare`. Given `read_column`, fit on the larger tables of which `frames` are samples."""
    schemas = [frame.schema for frame in frames]
    categorical = [find_column(name, schemas[0]) for name in categorical]
    if columns:
        names = [find_column(name, schemas[0]) for name in [*columns, *categorical]]
        matches = {name: [find_column(name, schema) for schema in schemas] for name in names}
    else:
        matches = match_columns(schemas, categorical)
    read_column = read_column or (lambda index, name: [frames[index][name]])
    encoders = dict[str, Encoder]()
    empty_counts = dict.fromkeys(matches, 0)

    def read_chunks(name: str) -> Iterable[pl.Series]:
        for index, alias in enumerate(matches[name]):
            for cells in map(normalize_empty_cells, read_column(index, alias)):
                empty_counts[name] += cells.null_count()
                yield (cast_to_category(cells) if name in categorical else cells).alias(name)

    for name, aliases in matches.items():
        is_required = bool(columns) or name in categorical
        dtypes = [schemas[index][alias] for index, alias in enumerate(aliases)]
        if vector_types := [dtype for dtype in dtypes if get_kind(dtype) == "vector"]:
            encoder: Encoder | None = fit_vector_encoder(name, vector_types[0], read_chunks(name))
        else:
            encoder = _fit_encoder(name, list(read_chunks(name)), is_required, standardize)
        if isinstance(encoder, CategoryEncoder):
            empty_counts[name] = encoder.empty_count
        if encoder is not None:
            encoders[name] = encoder
        elif is_required:
            raise ValueError(f"column {name!r} holds no numbers, vectors or categories")
    if not encoders:
        raise ValueError(f"no column holds coordinates; the columns are {frames[0].columns}")
    for name, encoder in encoders.items():  # a weight only balances a column against others
        if not (isinstance(encoder, NumberEncoder) or (standardize and len(encoders) > 1)):
            encoders[name] = encoder._replace(weight=1.0)
    points = [_encode_frame(encoders.values(), frame) for frame in frames]
    return Prepared(points, _summarize(encoders, empty_counts, standardize), [*encoders.values()])


def _fit_encoder(
    name: str, parts: list[pl.Series], is_required: bool, standardize: bool
) -> Encoder | None:
    dtypes = [part.dtype for part in parts if part.count()]
    if not dtypes or any(dtype.is_nested() for dtype in dtypes):
        return None
    dtype = choose_common_type(name, dtypes)
    if dtype == pl.String or is_categorical(dtype):
        return fit_category_encoder(name, parts, is_required)
    is_used = is_required or not dtype.is_temporal()
    return fit_number_encoder(name, parts, standardize) if is_used else None


def _encode_frame(encoders: Iterable[Encoder], frame: pl.DataFrame) -> Float[np.ndarray, "n d"]:
    schema = frame.schema
    blocks = []
    for encoder in encoders:
        cells = normalize_empty_cells(frame[find_column(encoder.name, schema)])
        if not isinstance(encoder, CategoryEncoder) and cells.count():
            expected = (
                pl.List(encoder.dtype) if isinstance(encoder, VectorEncoder) else encoder.dtype
            )
            check_same_kind(encoder.name, [expected, cells.dtype])
        blocks.append(encoder.encode(cells))
    return np.hstack(blocks)


def _summarize(
    encoders: dict[str, Encoder], empty_counts: dict[str, int], standardize: bool
) -> str:
    def describe(encoder: Encoder) -> str:
        if isinstance(encoder, CategoryEncoder):
            return "categories"
        if isinstance(encoder, VectorEncoder):
            return "as they are" if encoder.weight == 1 else "rescaled"
        return "standardized" if standardize else "as they are"

    notes = {
        label: [name for name, encoder in encoders.items() if describe(encoder) == label]
        for label in ("standardized", "rescaled", "as they are", "categories")
    }
    notes["outliers bounded in"] = [
        n for n, e in encoders.items() if len(getattr(e, "outliers", ()))
    ]
    count = sum(empty_counts[name] for name in encoders)
    notes[f"{count:,} empty cell{'s' * (count > 1)} marked in"] = list(
        filter(empty_counts.get, encoders)
    )
    notes["not used"] = [name or "row names" for name in empty_counts if name not in encoders]
    return "; ".join(f"{label}: {_join_names(names)}" for label, names in notes.items() if names)


def _join_names(names: list[str]) -> str:
    return ", ".join(names if len(names) <= 8 else [*names[:6], f"and {len(names) - 6} more"])
