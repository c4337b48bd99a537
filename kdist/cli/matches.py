"""The records of `kdist similar`: matches, groups, and the rows without their duplicates."""

from pathlib import Path

import numpy as np
import polars as pl

from kdist.cli.options import OutputKind, Unit
from kdist.cli.point_output import write_cells
from kdist.cli.streams import get_extension
from kdist.cli.tables import Table, get_input_kind
from kdist.cli.terminal import print_message
from kdist.cli.texts import TextReader
from kdist.cli.writers import get_output_kind, open_output, to_lists, truncate_texts
from kdist.text import Index
from kdist.text.display.style import replace_control_codes
from kdist.text.scoring import Scorer, check_threshold


def search_texts(
    scorer: Scorer,
    queries: pl.DataFrame,
    corpus: pl.DataFrame | None,
    k: int,
    threshold: float,
    kind: OutputKind,
    per: Unit,
) -> pl.DataFrame:
    """Return a record for each query, with its matches in `corpus` or among the other queries."""
    others = None if corpus is None else corpus["text"].to_list()
    indices, distances = scorer.find_nearest(queries["text"].to_list(), others, k, threshold)
    is_match = indices >= 0
    matches = (queries if corpus is None else corpus)[indices[is_match]]
    records = _list_matches(queries, matches.drop("text"), distances, is_match, kind)
    texts = to_lists(matches["text"], is_match.sum(axis=1))
    if kind == "table":
        return records.with_columns(nearest=truncate_texts(texts.list.first()))
    if per in ("sentence", "paragraph"):
        return records.with_columns(queries["text"], match_texts=texts)
    return records


def search_index(
    index: Index, queries: pl.DataFrame, k: int, threshold: float, kind: OutputKind
) -> pl.DataFrame:
    """Return a record for each query, with its matches in `index`."""
    check_threshold(threshold)
    ids, distances = index.search(queries["text"].to_list(), k)
    is_match = distances <= threshold
    dtype = pl.String if ids.dtype == object else pl.Int64
    matches = pl.DataFrame({"id": ids[is_match].tolist()}, {"id": dtype})
    return _list_matches(queries, matches, distances, is_match, kind)


def list_groups(
    scorer: Scorer, texts: pl.DataFrame, threshold: float, kind: OutputKind
) -> pl.DataFrame:
    """Return a record for each text that has a duplicate."""
    records = texts.with_columns(group=scorer.find_groups(texts["text"].to_list(), threshold))
    records = records.filter(pl.len().over("group") > 1).sort("group", maintain_order=True)
    records = records.select(pl.col("group").rank("dense"), pl.exclude("group"))
    return records.with_columns(truncate_texts(records["text"])) if kind == "table" else records


def write_unique_rows(
    scorer: Scorer,
    reader: TextReader,
    path: Path,
    threshold: float,
    output_format: OutputKind | None,
    output: Path | None,
) -> None:
    """Write the first row of each group of duplicates, with all its columns."""
    input_kind = reader.kind or get_input_kind(path)
    kind = output_format or get_extension(output or Path())
    if kind != "parquet":
        kind = get_output_kind(output_format, output, "jsonl" if input_kind == "jsonl" else "csv")
    source = Table(path, input_kind, reader.encoding, reader.column or "text", sheet=reader.sheet)
    cells = reader.read_all([path]) if input_kind == "text" else source.read_all()
    texts = (
        cells["text"]
        if input_kind == "text"
        else reader.find_columns(path, cells, reader.column)[1]
    )
    rows = np.unique(scorer.find_groups(texts.to_list(), threshold))
    if input_kind == "text" and not (output_format or get_extension(output or Path()) == kind):
        with open_output(output) as stream:
            ending = "\n" if reader.per in ("line", "sentence") else "\n\n"
            content = "".join(text + ending for text in texts[rows])
            stream.write((replace_control_codes(content) if stream.isatty() else content).encode())
    else:
        write_cells(source, cells, rows, kind, output)
    print_message(f"kept {len(rows):,} of {len(texts):,} rows")


def _list_matches(
    queries: pl.DataFrame,
    matches: pl.DataFrame,
    distances: np.ndarray,
    is_match: np.ndarray,
    kind: OutputKind,
) -> pl.DataFrame:
    counts = is_match.sum(axis=1)
    records = queries.drop("text").with_columns(
        *(to_lists(column, counts).alias(f"match_{column.name}s") for column in matches),
        distances=to_lists(distances[is_match], counts),
    )
    return (
        records.with_columns(text=truncate_texts(queries["text"])) if kind == "table" else records
    )
