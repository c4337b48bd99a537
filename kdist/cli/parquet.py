"""Scan a Parquet file, or a directory of parts, with the types that pandas declared in it."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import polars as pl

from kdist.cli.streams import open_bytes


@contextmanager
def scan_parquet(path: Path) -> Iterator[tuple[pl.LazyFrame, list[str]]]:
    """Yield the table, and the names of the columns that hold pandas' index."""
    parts = path.rglob("[!._]*.parquet")
    with open_bytes(min(parts, default=path)) as stream:
        source = path if path.is_dir() or path.suffix.lower() == ".parquet" else stream.read()
        try:
            header = pl.read_parquet_metadata(stream if isinstance(source, Path) else source)
            metadata = json.loads(header.get("pandas", '{"columns": [], "index_columns": []}'))
            table = pl.scan_parquet(source, glob=False, hidden_file_prefix=[".", "_"])
            names = [
                c["field_name"] for c in metadata["columns"] if c["pandas_type"] == "categorical"
            ]
            categories = pl.selectors.by_name(names, require_all=False).cast(pl.String)
            index = [name for name in metadata["index_columns"] if isinstance(name, str)]
            yield table.with_columns(categories.cast(pl.Categorical)), index
        except pl.exceptions.PolarsError as error:
            raise ValueError(f"not valid parquet: {str(error).splitlines()[0]}") from None
