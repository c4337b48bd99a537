"""Writing new points, or some of the rows of the user's file."""

import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl
import polars.selectors as cs

from kdist._tables.columns import is_numeric
from kdist.cli.clouds import Cloud
from kdist.cli.tables import JSON, Table
from kdist.cli.writers import open_output, write_records
from kdist.tabular import Prepared


def write_points(table: pl.DataFrame, kind: Any, output: Path | None) -> None:
    """Write rows of points. A .npy file takes only their numbers."""
    if kind not in ("npy", "parquet"):
        # In brackets, a vector can be read back.
        lists = cs.list() | cs.array()
        vectors = "[" + lists.cast(pl.List(pl.String)).list.join(", ") + "]"
        write_records(
            [table if kind == "jsonl" else table.with_columns(vectors.name.keep())], kind, output
        )
        return
    numbers = [
        np.array(c.to_list(), float) if c.dtype.is_nested() else c.to_numpy()
        for c in table
        if is_numeric(c.dtype)
    ]
    if kind == "npy" and not numbers:
        raise ValueError("a .npy file cannot hold categories: write a .csv file")
    with open_output(output) as stream:
        np.save(stream, np.column_stack(numbers)) if kind == "npy" else table.write_parquet(stream)


def write_rows(
    cloud: Cloud, prepared: Prepared, rows: np.ndarray, kind: Any, output: Path | None
) -> None:
    """Write some of a file's rows, cell for cell, each with its number."""
    if kind == "npy":
        write_points(
            prepared.decode(prepared.points[0][rows]) if not cloud.is_array else cloud.values[rows],
            kind,
            output,
        )
        return
    numbers = (
        {} if "source_row" in cloud.cells.columns else {"source_row": cloud.get_source_rows(rows)}
    )
    typed = [column for column in cloud.values if is_numeric(column.dtype)]
    write_cells(cloud.table, cloud.cells, rows, kind, output, numbers, typed)


def write_cells(
    source: Table,
    cells: pl.DataFrame,
    rows: np.ndarray,
    kind: Any,
    output: Path | None,
    numbers: Mapping[str, Any] = {},
    typed: Sequence[pl.Series] = (),
) -> None:
    """Write some rows of a file, with further columns of row `numbers`.

    The `typed` columns replace their cells in a format that tells numbers from text.
    """
    if kind == "jsonl" and source.records:
        records = (source.records[row] | dict.fromkeys(numbers, int(row) + 1) for row in rows)
        with open_output(output) as stream:
            stream.writelines(
                f"{json.dumps(record, ensure_ascii=False)}\n".encode() for record in records
            )
        return
    table = cells[rows].with_columns(**numbers)
    table = table.with_columns(c.struct[0].alias(c.name) for c in table if c.dtype == JSON)
    if kind in ("jsonl", "parquet"):
        table = table.with_columns(column[rows] for column in typed)
    else:
        table = table.with_columns(cs.string().replace("", None))
    write_points(table, kind, output)
