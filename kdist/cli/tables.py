"""Reading CSV, TSV, JSONL, Parquet and spreadsheet files as blocks of rows."""

import io
import json
import warnings
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import chain
from pathlib import Path
from typing import Any

import polars as pl

from kdist._tables.columns import fold_name
from kdist.cli.delimited import HEAD, Row, find_header, split_lines
from kdist.cli.options import InputKind
from kdist.cli.parquet import scan_parquet
from kdist.cli.streams import get_extension, open_bytes, open_text, read_line_blocks
from kdist.text.limits import BLOCK_CHARACTERS

_KINDS: dict[str, InputKind] = {"csv": "csv", "tsv": "tsv", "tab": "tsv", "parquet": "parquet"}
_KINDS |= {"jsonl": "jsonl", "ndjson": "jsonl"}
_KINDS |= dict.fromkeys(["xlsx", "xlsm", "xlsb", "xls", "ods"], "xlsx")
_PARQUET_ROWS = 20_000

JSON = pl.Struct({"json": pl.String})
"""The type of a column whose cells are JSON of no one kind, kept as text."""


def get_input_kind(path: Path) -> InputKind:
    """What a file holds, by its extension."""
    if any(path.rglob("*.parquet")):
        return "parquet"
    if get_extension(path) in ("json", "docx", "pdf", "zip"):
        raise ValueError(f"{path}: save it as text, CSV, JSONL or Parquet, or give --input-format")
    return _KINDS.get(get_extension(path), "text")


@dataclass
class Table:
    """A file of rows. The cells of a CSV file or a sheet are strings.

    Attributes:
        path: The file, or `-` for standard input.
        kind: Its format.
        encoding: Its encoding, if not UTF-8 or marked in the file.
        expected: The name of a column, which helps to find the header.
        required: The columns to read, if all of them are there. By default, every one.
        sheet: The name of a workbook's sheet. By default, the first visible one with cells.
        separator: What parts the cells of a CSV file, once it has been read.
        records: The objects of a JSONL file, once it has been read `whole`.
        index: The columns that hold pandas' index in a Parquet file, once it has been read.
        fractions: A sheet's cells that are numbers with decimals, with null for all others.
    """

    path: Path
    kind: InputKind
    encoding: str | None = None
    expected: str | None = None
    required: Sequence[str] = ()
    sheet: str | None = None
    separator: str = ""
    records: list[dict[str, Any]] | None = None
    index: Sequence[str] = ()
    fractions: dict[str, pl.Series] = field(default_factory=dict)

    def read_blocks(self) -> Iterator[pl.DataFrame]:
        """The rows, a few megabytes at a time."""
        if self.kind == "jsonl":
            return map(self._from_records, self._read_json_lines())
        return {"parquet": self._read_parquet, "xlsx": self._read_sheet_blocks}.get(
            self.kind, self._read_delimited
        )()

    def read_all(self) -> pl.DataFrame:
        """All the rows."""
        if self.kind == "jsonl":  # a field's type depends on all its values
            self.records = list(chain.from_iterable(self._read_json_lines()))
            return self._from_records(self.records)
        return pl.concat(list(self.read_blocks()) or [pl.DataFrame()])

    def _select_columns(self, names: Collection[str]) -> list[str]:
        keys = set(map(fold_name, self.required))
        is_subset = keys and keys <= set(map(fold_name, names))
        return [name for name in names if not is_subset or fold_name(name) in keys]

    def _read_parquet(self) -> Iterator[pl.DataFrame]:
        with scan_parquet(self.path) as (table, self.index):
            names = self._select_columns(table.collect_schema())
            yield from table.select(pl.selectors.by_name(names)).collect_batches(
                chunk_size=_PARQUET_ROWS
            )

    def _read_json_lines(self) -> Iterator[list[dict[str, Any]]]:
        with open_text(self.path, self.encoding) as text:
            first = 1
            for lines in read_line_blocks(text):
                if records := [
                    _parse_record(*pair) for pair in enumerate(lines, first) if pair[1].strip()
                ]:
                    yield records
                first += len(lines)

    def _from_records(self, records: list[dict[str, Any]]) -> pl.DataFrame:
        names = self._select_columns(dict.fromkeys(chain.from_iterable(records)))
        return pl.DataFrame(
            {name: _convert_field([record.get(name) for record in records]) for name in names}
        )

    def _read_delimited(self) -> Iterator[pl.DataFrame]:
        with open_text(self.path, self.encoding) as text:
            self.separator, names, rows = split_lines(
                chain.from_iterable(read_line_blocks(text)), self.expected
            )
            yield from self._from_rows(names, rows)

    def _read_sheet_blocks(self) -> Iterator[pl.DataFrame]:
        with open_bytes(self.path) as stream:
            cells = _read_sheet(stream.read(), self.sheet)
            cells = [row for row in cells if len(row) == 1 or any(str(c).strip() for c in row)]
            rows = [list(map(_format_cell, row)) for row in cells]
            start, names = find_header(rows[:HEAD], self.expected)
            names += [f"column {i + 1}" for i in range(len(names), max(map(len, rows), default=0))]
            for name, column in zip(names, zip(*cells[start:], strict=True), strict=False):
                fractions = [c if isinstance(c, float) and c % 1 else None for c in column]
                if any(fractions):
                    self.fractions[name] = pl.Series(name, fractions, pl.Float64)
            yield from self._from_rows(names, iter(rows[start:]))

    def _from_rows(self, names: Row, rows: Iterator[Row]) -> Iterator[pl.DataFrame]:
        indices = {name: names.index(name) for name in self._select_columns(names)}
        while names and (block := list(_take_block(rows))):
            columns = list(zip(*block, strict=True))
            yield pl.DataFrame(
                {name: pl.Series(values=columns[i], dtype=pl.String) for name, i in indices.items()}
            )


def _read_sheet(content: bytes, name: str | None) -> list[list[Any]]:
    from python_calamine import CalamineError, CalamineWorkbook, SheetVisibleEnum

    try:
        book = CalamineWorkbook.from_filelike(io.BytesIO(content))
        names = [s.name for s in book.sheets_metadata if s.visible == SheetVisibleEnum.Visible]
        if name is not None:
            names = [other for other in book.sheet_names if fold_name(other) == fold_name(name)]
            if not names:
                raise ValueError(f"no sheet is named {name!r}; the sheets are {book.sheet_names}")
        sheets = [book.get_sheet_by_name(name, load_merged_cells=False) for name in names]
        sheets = [sheet for sheet in sheets if sheet.height]
    except CalamineError as error:
        raise ValueError(f"not a valid workbook: {error}") from None
    if sheets[1:]:
        names = [sheet.name for sheet in sheets]
        warnings.warn(
            f"reading the first of the sheets {names}; --sheet picks another", stacklevel=1
        )
    return sheets[0].to_python() if sheets else []


def _take_block(rows: Iterator[Row]) -> Iterator[Row]:
    size = 0
    for row in rows:
        yield row
        size += sum(map(len, row)) + len(row)
        if size > BLOCK_CHARACTERS:
            return


def _format_cell(cell: Any) -> str:
    """A sheet's cell as one would type it. A sheet keeps whole numbers as floats."""
    return str(
        int(cell) if isinstance(cell, float) and cell.is_integer() and abs(cell) < 1e16 else cell
    )


def _parse_record(line_number: int, line: str) -> dict[str, Any]:
    try:
        if isinstance(record := json.loads(line), dict):
            return record
    except ValueError, RecursionError:
        pass
    raise ValueError(f"line {line_number} is not one JSON object: {line:.40}")


def _convert_field(values: list[Any]) -> pl.Series:
    """One field of JSON objects as a column, of the one type that all its values have."""
    if float in (kinds := set(map(type, values))):
        values = [None if value != value else value for value in values]
        kinds = set(map(type, values))
    kinds -= {type(None)}
    items = set(map(type, chain.from_iterable(filter(None, values)))) if kinds == {list} else None
    if items and items <= {int, float, type(None)}:
        return pl.Series(values=values, dtype=pl.List(pl.Float64), strict=False)
    if (
        kinds == {int, float}
        or (kinds == {int} and all(abs(value or 0) < 2**63 for value in values))
        or kinds in ({float}, {bool}, {str})
    ):
        return pl.Series(values=values, dtype=pl.Float64 if float in kinds else None)
    is_text = not kinds & {list, dict} and (str in kinds or bool not in kinds)
    texts = [
        v if v is None or (is_text and isinstance(v, str)) else json.dumps(v, ensure_ascii=False)
        for v in values
    ]
    column = pl.Series("json", texts, pl.String)
    return column if is_text else column.to_frame().to_struct()
