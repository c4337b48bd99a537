"""Turning several files' rows into points of one space."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import polars as pl

from kdist._tables.columns import is_identifier, is_numeric
from kdist.cli.clouds import Cloud, PointReader
from kdist.cli.streams import prefix_errors
from kdist.tabular import ColumnReader, Prepared, prepare_frames


@dataclass(frozen=True)
class Space:
    """The files, and the options that say what their columns mean.

    Attributes:
        standardize: Whether to put named columns on one scale.
        geometric: Whether the kernel needs the numbers as they are, and nothing else.
        read_column: Reads the files' whole columns, if the clouds are samples of them.
    """

    clouds: Sequence[Cloud]
    reader: PointReader
    standardize: bool
    geometric: bool
    read_column: ColumnReader | None = None

    @cached_property
    def by_position(self) -> bool:
        """Whether columns are matched by their order, since some have no names."""
        return any(cloud.is_array for cloud in self.clouds)

    @cached_property
    def prepared(self) -> Prepared:
        """All the files' points."""
        tables = list(map(self._build_table, self.clouds))
        plain = self.by_position or self.geometric
        names = tables[0].columns if self.reader.columns or self.by_position else None
        categorical = () if plain else self.reader.categorical
        read_column = None if self.by_position else self.read_column
        with prefix_errors(", ".join(str(cloud.table.path) for cloud in self.clouds)):
            result = prepare_frames(
                tables, names, categorical, self.standardize and not plain, read_column
            )
        is_whole = self.by_position and not any(c.has_nulls() for t in tables for c in t)
        unused = {
            c.name or "row names": None
            for other in self.clouds
            for c in other.values
            if not self._is_used(c)
        }
        summary = "taken as they are" if is_whole else result.summary
        return replace(
            result, summary=summary + (f"; not used: {', '.join(unused)}" if unused else "")
        )

    @cached_property
    def pooled(self) -> np.ndarray:
        """All the files' points in one array."""
        return np.concatenate(self.prepared.points)

    def encode(self, cloud: Cloud) -> np.ndarray:
        """The points of further rows from one of the files."""
        return self.prepared.encode(self._build_table(cloud))

    def _is_used(self, column: pl.Series) -> bool:
        is_number = is_numeric(column.dtype) and (
            bool(self.reader.columns) or not is_identifier(column.name)
        )
        return is_number or not (self.by_position or self.geometric)

    def _build_table(self, cloud: Cloud) -> pl.DataFrame:
        if not self.by_position:
            return pl.DataFrame({c.name: c for c in cloud.values if self._is_used(c)})
        first, other = (
            [
                part
                for column in each.values
                if self._is_used(column)
                for part in _expand_vector_column(column)
            ]
            for each in (self.clouds[0], cloud)
        )
        if len(other) != len(first):
            raise ValueError(
                f"{self.clouds[0].table.path} has {len(first)} coordinates, "
                f"but {cloud.table.path} has {len(other)}"
            )
        return pl.DataFrame({name.name: column for name, column in zip(first, other, strict=True)})


def _expand_vector_column(column: pl.Series) -> list[pl.Series]:
    """A column of numbers, or one for each entry of a column of vectors."""
    if not column.dtype.is_nested():
        return [column]
    lists = column.arr.to_list() if column.dtype == pl.Array else column
    lengths = lists.list.len()
    if lengths.drop_nulls().n_unique() > 1:
        raise ValueError(f"the lists of {column.name!r} differ in length")
    return [
        lists.list.get(i).alias(f"{column.name} {i + 1}") for i in range(lengths.drop_nulls()[0])
    ]
