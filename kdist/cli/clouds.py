"""Reading sets of points from arrays and tables."""

import re
import zipfile
from collections.abc import Sequence
from dataclasses import dataclass, replace
from io import BytesIO
from itertools import cycle
from pathlib import Path

import numpy as np
import polars as pl

from kdist._tables.columns import cast_to_category, find_column, is_identifier, is_numeric
from kdist.cli.cells import parse_text, read_labels
from kdist.cli.options import InputKind
from kdist.cli.streams import get_extension, open_bytes, prefix_errors
from kdist.cli.tables import Table, get_input_kind


@dataclass(frozen=True)
class Cloud:
    """One file's rows.

    Attributes:
        cells: The rows as they stand in the file.
        values: The columns that may be coordinates, with their text parsed.
        indices: The rows' indices in the file, if they are a sample of it.
        texts: The texts that `values` embeds, if it does.
    """

    table: Table
    cells: pl.DataFrame
    values: pl.DataFrame
    indices: np.ndarray | None = None
    texts: pl.Series | None = None

    @property
    def is_array(self) -> bool:
        """Whether the columns of numbers have no names, and so share one unit."""
        names = [n for n, t in self.values.schema.items() if is_numeric(t) and not is_identifier(n)]
        indices = range(len(names) or 1)
        return names in ([f"column {i + 1}" for i in indices], [*map(str, indices)])

    def get_source_rows(self, rows: np.ndarray) -> np.ndarray:
        """Where some rows stand in the file, from 1."""
        return 1 + (rows if self.indices is None else self.indices[rows])

    def get_labels(self, column: str) -> pl.Series:
        """The group that `column` names for each point."""
        labels = read_labels(self.cells[find_column(column, self.cells.columns)], column)
        if "" in labels:
            row = (labels == "").arg_true()[0] + 1
            raise ValueError(f"{self.table.path}: row {row} has no {column}")
        return labels


@dataclass(frozen=True)
class PointReader:
    """The command-line options that say where a file's points are.

    Attributes:
        columns: The coordinates, or in a .npz file the arrays. By default, any.
        categorical: The columns that are categories, whatever they hold.
        label: A column that is not a coordinate, and must be there.
        sheets: The sheet of all workbooks, or one for each.
        reads_all_columns: Whether `cells` must hold the unused columns too.
    """

    columns: Sequence[str] = ()
    categorical: Sequence[str] = ()
    label: str | None = None
    kind: InputKind | None = None
    encoding: str | None = None
    sheets: Sequence[str] = ()
    reads_all_columns: bool = False

    def read(self, paths: Sequence[Path]) -> list[Cloud]:
        """Read one point a row from each .npy file, .npz file or table."""
        if len(self.sheets) not in (0, 1, len(paths)):
            raise ValueError(f"give --sheet once, or once for each of the {len(paths)} files")
        sheets = cycle(self.sheets)
        clouds = [self._read_file(path, next(sheets, None)) for path in paths]
        texts = [cloud.values[:, self.find_text(cloud.values.schema)] for cloud in clouds]
        parsed = parse_text([cloud.table for cloud in clouds], texts)
        clouds = [
            replace(c, values=c.values.with_columns(p)) for c, p in zip(clouds, parsed, strict=True)
        ]
        for cloud in clouds:
            _require_header(cloud)
        return clouds

    def select(self, table: Table, cells: pl.DataFrame) -> pl.DataFrame:
        """Return the columns that may be coordinates."""
        with prefix_errors(table.path):
            categorical = [find_column(name, cells.columns) for name in self.categorical]
            excluded = [*table.index, self.label and find_column(self.label, cells.columns)]
            names = [find_column(name, cells.columns) for name in self.columns]
            names = names or [name for name in cells.columns if name not in excluded]
            categories = {name: cast_to_category(cells[name]) for name in categorical}
        return pl.DataFrame({name: cells[name] for name in names} | categories)

    def find_text(self, schema: pl.Schema) -> list[str]:
        """Return the names of the selected columns that are to be parsed."""
        names = [name for name, dtype in schema.items() if dtype == pl.String]
        return [name for name in names if self.columns or not is_identifier(name)]

    def _read_file(self, path: Path, sheet: str | None) -> Cloud:
        if get_extension(path) in ("npy", "npz"):
            return _read_arrays(path, self.columns, self.label)
        required = [*self.columns, *self.categorical, *filter(None, [self.label])]
        required = required if self.columns and not self.reads_all_columns else []
        table = Table(
            path, self.kind or get_input_kind(path), self.encoding, self.label, required, sheet
        )
        cells = table.read_all()
        with prefix_errors(path):
            _require_points(table, cells)
        return Cloud(table, cells, self.select(table, cells))


def _require_points(table: Table, cells: pl.DataFrame) -> None:
    if not len(cells):
        raise ValueError("there are no rows")
    if any(str(cell).strip(" :").lower() in ("total", "grand total") for cell in cells.row(-1)):
        raise ValueError("the last row is a total, not a point: delete it")
    for row in (
        (0, len(cells) - 1) if cells.width > 2 and table.kind not in ("jsonl", "parquet") else ()
    ):
        first, *rest = (cell.strip() for cell in cells.row(row))
        is_note = first and not first[0].isdigit() and not any(rest)
        if is_note and (cells[:, 0].str.strip_chars() == first).sum() == 1:
            raise ValueError(f"row {row + 1} is a note, not a point: delete {first!r:.40}")


def _require_header(cloud: Cloud) -> None:
    names = cloud.values.columns
    numeric = [name for name in names if re.fullmatch(r"[-+]?\d*[.,]?\d+([eE][-+]?\d+)?", name)]
    if cloud.table.separator and numeric:
        recurs = any(column.dtype == pl.String and column.name in column for column in cloud.values)
        if recurs or not "".join(numeric).isdigit():
            raise ValueError(
                f"{cloud.table.path}: the header {cloud.cells.columns} looks like data: "
                "add a row of names"
            )


def _read_arrays(path: Path, columns: Sequence[str], label: str | None) -> Cloud:
    with open_bytes(path) as stream:
        if get_extension(path) == "npy":
            if columns or label:
                raise ValueError("it has no named columns for --columns or --label")
            parts = [np.lib.format.read_array(stream, allow_pickle=False)]
            labels = {}
        else:
            try:
                arrays = np.lib.npyio.NpzFile(BytesIO(stream.read()), allow_pickle=False)
                labels = {label: arrays[find_column(label, arrays.files)]} if label else {}
                others = [
                    name
                    for name in arrays.files
                    if not label or name != find_column(label, arrays.files)
                ]
                if len(others) != 1 and not columns:
                    raise ValueError(f"it holds the arrays {arrays.files}: choose with --columns")
                parts = [arrays[find_column(name, arrays.files)] for name in columns or others]
            except zipfile.BadZipFile as error:
                raise ValueError(f"the archive is cut off or damaged ({error})") from None
        if len({len(array) for array in [*map(check_array, parts), *labels.values()]}) > 1:
            raise ValueError("its arrays differ in length")
        cloud = from_array(path, check_finite_rows(np.column_stack(parts)))
    return replace(
        cloud, cells=cloud.cells.with_columns(**{k: pl.Series(v) for k, v in labels.items()})
    )


def check_array(array: np.ndarray) -> np.ndarray:
    """Pass an array on, if it holds points."""
    if array.dtype.kind not in "biuf" or array.ndim not in (1, 2) or not array.size:
        raise ValueError(f"expected numbers [n] or [n, d], not {array.dtype} {array.shape}")
    return array


def check_finite_rows(array: np.ndarray, first: int = 0) -> np.ndarray:
    """Return a copy `[n, d]` of a file's rows from the `first` on, in a type that Polars has."""
    array = array.reshape(len(array), -1) * (np.float32(1) if array.dtype == np.float16 else 1)
    if not np.isfinite(array).all():
        raise ValueError(
            f"row {first + np.isfinite(array).all(axis=1).argmin() + 1} holds NaN or infinity"
        )
    return array


def from_array(path: Path, array: np.ndarray) -> Cloud:
    """Take an array's rows as points."""
    values = pl.DataFrame(array, [f"column {i + 1}" for i in range(array.shape[1])], orient="row")
    return Cloud(Table(path, "parquet"), values, values)
