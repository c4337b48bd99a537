"""Reading .npy and Parquet files that may not fit in memory, a chunk or a column at a time."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import polars as pl
import polars.selectors as cs

from kdist.cli.cells import parse_text
from kdist.cli.clouds import Cloud, PointReader, check_array, check_finite_rows, from_array
from kdist.cli.parquet import scan_parquet
from kdist.cli.spaces import Space
from kdist.cli.streams import open_bytes
from kdist.cli.tables import Table, get_input_kind
from kdist.progress import track

MANY_ROWS = 500_000
CHUNK_CELLS = 2**21


@dataclass(frozen=True)
class LargeFile:
    """A file whose rows can be read from anywhere.

    Attributes:
        width: The number of values in a row.
        text: The names of the columns of text that are in use.
        parsed: Those that hold numbers, vectors or times, whole and in those types.
    """

    table: Table
    reader: PointReader
    size: int
    width: int
    text: Sequence[str] = ()
    parsed: Sequence[pl.Series] = ()

    def sample(self, count: int, seed: int) -> Cloud:
        """Return `count` random rows."""
        rows = np.sort(np.random.default_rng(seed).choice(self.size, min(count, self.size), False))
        parts = []
        for start, cells in track(self._read_chunks(), -(-self.size // self._chunk_size)):
            parts.append(
                cells[rows[slice(*np.searchsorted(rows, [start, start + len(cells)]))] - start]
            )
        sample = np.concatenate(parts) if isinstance(parts[0], np.ndarray) else pl.concat(parts)  # type: ignore[type-var]
        return self._create_cloud(sample, rows)

    def read_points(self, space: Space) -> Iterator[np.ndarray]:
        """Return all the points, a chunk at a time."""
        for start, cells in self._read_chunks():
            if (
                isinstance(cells, np.ndarray)
                and cells.dtype.kind == "f"
                and not space.prepared.rounds
            ):
                yield cells
            else:
                yield space.encode(self._create_cloud(cells, start + np.arange(len(cells))))

    def read_column(self, name: str) -> Iterator[pl.Series]:
        """Return one column of a Parquet file, in chunks."""
        if parsed := [column for column in self.parsed if column.name == name]:
            yield from parsed
            return
        with scan_parquet(self.table.path) as (table, _):
            batches = table.select(cs.by_name(name)).collect_batches(
                chunk_size=max(self._chunk_size, 2**14)
            )
            yield from (batch.to_series() for batch in batches)

    @property
    def _chunk_size(self) -> int:
        return max(CHUNK_CELLS // self.width, 1)

    def _read_chunks(self) -> Iterator[tuple[int, np.ndarray | pl.DataFrame]]:
        path = self.table.path
        step = self._chunk_size
        for start in range(0, self.size, step):
            cells: np.ndarray | pl.DataFrame
            if path.suffix.lower() == ".npy":  # mapped anew, so that its pages are released
                with open_bytes(path):  # which names the file in an error
                    cells = check_finite_rows(
                        np.load(path, mmap_mode="r")[start : start + step], start
                    )
            else:
                with scan_parquet(path) as (table, _):
                    cells = table.slice(start, step).collect()
            yield start, cells

    def _create_cloud(self, cells: np.ndarray | pl.DataFrame, rows: np.ndarray) -> Cloud:
        if isinstance(cells, np.ndarray):
            return replace(from_array(self.table.path, cells), indices=rows)
        values = self.reader.select(self.table, cells)
        return Cloud(self.table, cells, values.with_columns(c[rows] for c in self.parsed), rows)


def open_large_files(paths: Sequence[Path], reader: PointReader, min_size: int) -> list[LargeFile]:
    """Return all the files if they can be read in chunks and have over `min_size` rows, or none."""
    if reader.label or reader.kind:
        return []
    files = list(filter(None, (_open_file(path, reader) for path in paths)))
    if len(files) < len(paths) or sum(file.size for file in files) <= min_size:
        return []
    texts = [pl.DataFrame({name: pl.concat(f.read_column(name)) for name in f.text}) for f in files]
    parsed = parse_text([file.table for file in files], texts)
    return [replace(file, parsed=columns) for file, columns in zip(files, parsed, strict=True)]


def _open_file(path: Path, reader: PointReader) -> LargeFile | None:
    """Return None for a file that must be read whole, which is also how its errors are named."""
    try:
        if path.suffix.lower() == ".npy" and not reader.columns:
            array = check_array(np.load(path, mmap_mode="r"))
            return LargeFile(Table(path, "parquet"), reader, len(array), array[0].size)
        if path.suffix.lower() == ".gz" or get_input_kind(path) != "parquet":
            return None
        with scan_parquet(path) as (scan, index):
            size = scan.select(pl.len()).collect().item()
            head = scan.head(1).collect()
        table = Table(path, "parquet", index=index)
        width = sum(len(cell) if isinstance(cell, list) else 1 for cell in head.row(0))
        return LargeFile(
            table, reader, size, width, reader.find_text(reader.select(table, head).schema)
        )
    except ValueError, EOFError, IndexError, pl.exceptions.PolarsError:
        return None
