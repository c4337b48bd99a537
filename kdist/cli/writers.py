"""Writing blocks of records as an aligned table, JSON lines or CSV."""

import sys
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
import polars as pl
import polars.selectors as cs

from kdist._core.atomic import replace_atomically
from kdist._core.indexing import expand_ids
from kdist.cli.options import OutputKind
from kdist.cli.streams import get_extension, get_opener
from kdist.text.display.style import CONTROL_CODES

_KINDS: dict[str, OutputKind] = {"csv": "csv", "jsonl": "jsonl", "ndjson": "jsonl", "json": "jsonl"}
_UNWRITABLE = ("tsv", "parquet", "npy", "xls", "xlsx", "ods", "html", "htm", "zip", "bz2", "xz")
_SIGNED_NUMBER = r"(?i)^\s*[-+][$€£]?([\d.,\s]*(e[-+]?\d+)?\s?[%€]?|inf|infinity)\s*$"
_MAX_PADDING = 80
_EXCERPT_LENGTH = 40


def get_output_kind(
    kind: OutputKind | None, output: Path | None, default: OutputKind = "table"
) -> OutputKind:
    """The format asked for, or else the one that the output's extension names."""
    name = get_extension(output or Path())
    if not kind and name in _UNWRITABLE:
        raise ValueError(f"{output}: cannot write {name}. Use .csv or .jsonl, or give --format")
    return kind or _KINDS.get(name, default)


def write_records(blocks: Iterable[pl.DataFrame], kind: OutputKind, output: Path | None) -> None:
    """Write records as they come, to standard output or to a file replaced only on success."""
    with open_output(output) as stream:
        for block_index, block in enumerate(blocks):
            stream.write(render_block(block, kind, block_index == 0).encode())
            stream.flush()


def render_block(block: pl.DataFrame, kind: OutputKind, with_header: bool = True) -> str:
    """A block of records as text."""
    block = block.with_columns(cs.float().fill_nan(None))
    return {"table": _render_table, "jsonl": _render_jsonl, "csv": _render_csv}[kind](
        block, with_header
    )


@contextmanager
def open_output(path: Path | None) -> Iterator[BinaryIO]:
    """Standard output, or a file that takes the place of `path` once it is complete."""
    if path is None or path == Path("-"):
        yield sys.stdout.buffer
        sys.stdout.flush()  # a closed pipe must show now, not at exit
    elif path.exists() and not path.is_file():
        with path.open("wb") as device:
            yield device
    else:
        with (
            replace_atomically(path) as temporary_path,
            get_opener(path)(temporary_path, "wb") as stream,
        ):
            yield stream


def protect_inputs(inputs: Sequence[Path | None], *outputs: Path | None) -> None:
    """Refuse to write over a file that is being read."""
    for output in outputs:
        if (
            output
            and output.is_file()
            and any(p and p.exists() and output.samefile(p) for p in inputs)
        ):
            raise ValueError(f"{output} is also an input: write to another file")


def to_lists(values: Any, lengths: np.ndarray) -> pl.Series:
    """Flat values as one list for each record."""
    values = pl.Series(values, dtype=pl.String if isinstance(values, list) else None)
    flat = pl.DataFrame({"owner": pl.Series(expand_ids(lengths)).set_sorted(), "value": values})
    lists = flat.group_by("owner", maintain_order=True).agg("value")["value"]
    if lengths.all():
        return lists
    lists.append(pl.Series([[]], dtype=lists.dtype))
    return lists.gather(np.where(lengths > 0, np.cumsum(lengths > 0), len(lists)) - 1)


def truncate_texts(texts: pl.Series) -> pl.Series:
    """The start of each text, for a table."""
    start = texts.str.head(_EXCERPT_LENGTH - 1) + "…"
    return start.zip_with(texts.str.len_chars().fill_null(0) > _EXCERPT_LENGTH, texts)


def _render_jsonl(block: pl.DataFrame, first: bool) -> str:
    return block.write_ndjson()


def _render_csv(block: pl.DataFrame, first: bool) -> str:
    # A leading apostrophe stops a spreadsheet from running the cell as a formula.
    def as_text(cells: Any) -> Any:
        is_formula = cells.str.contains(r"^\s*[=+\-@]") & ~cells.str.contains(_SIGNED_NUMBER)
        return pl.when(is_formula).then("'" + cells).otherwise(cells).name.keep()

    cells = _flatten_cells(block, "; ").with_columns(as_text(cs.string()))
    cells.columns = (
        pl.DataFrame({"names": cells.columns}).select(as_text(pl.first())).to_series().to_list()
    )
    return cells.write_csv(include_header=first)


def _render_table(block: pl.DataFrame, first: bool) -> str:
    rounded = block.with_columns(
        cs.float().round_sig_figs(4), cs.list(cs.float()).list.eval(pl.element().round_sig_figs(4))
    )
    cells = _flatten_cells(rounded, ", ").cast(pl.String)
    if first:
        cells = pl.concat(
            [_flatten_cells(pl.DataFrame({name: [name] for name in cells.columns}), ""), cells]
        )
    cells = cells.fill_null("").select(pl.all().str.replace_all(r"\s+", " "))
    width = pl.all().str.len_chars().max().clip(upper_bound=_MAX_PADDING)
    rows = pl.concat_str(pl.all().str.pad_end(width), separator="  ").str.strip_chars_end()
    return cells.select((rows + "\n").str.join()).item()


def _flatten_cells(block: pl.DataFrame, separator: str) -> pl.DataFrame:
    """Lists joined into strings, and control codes made harmless."""
    block = block.with_columns(cs.struct().struct.json_encode())
    joined = block.with_columns(cs.list().cast(pl.List(pl.String)).list.join(separator))
    return joined.with_columns(cs.string().str.replace_all(CONTROL_CODES, "\ufffd"))
