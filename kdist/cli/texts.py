"""Reading texts from any mix of files, a block at a time."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import polars as pl
import polars.selectors as cs
import sentencex

from kdist._tables.columns import find_column, fold_name
from kdist.cli.cells import read_labels
from kdist.cli.options import InputKind, Unit
from kdist.cli.streams import STANDARD_INPUT, open_text, prefix_errors, read_line_blocks
from kdist.cli.tables import Table, get_input_kind
from kdist.text.language import get_language_code
from kdist.text.limits import BLOCK_CHARACTERS, check_length


@dataclass(frozen=True)
class TextReader:
    """The command-line options that say where a file's texts are."""

    per: Unit = "line"
    column: str | None = None
    id: str | None = None
    kind: InputKind | None = None
    encoding: str | None = None
    language: str = "en"
    sheet: str | None = None

    def read_blocks(self, paths: Sequence[Path]) -> Iterator[pl.DataFrame]:
        """Blocks with the columns `file` (for several files), `id` and `text`.

        Without an id column, the texts of each file are numbered from 1.
        """
        for path in paths:
            if path != STANDARD_INPUT:
                path.stat()  # a misspelt last name should not wait for the other files
        pending: list[pl.DataFrame] = []
        size = 0
        for piece in self._read_with_ids(paths):
            pending.append(piece)
            size += int(piece["text"].str.len_bytes().sum()) + len(piece)
            if size > 1.5 * BLOCK_CHARACTERS:  # each block looks its words up anew
                yield pl.concat(pending, how="vertical_relaxed")
                pending = []
                size = 0
        if size:
            yield pl.concat(pending, how="vertical_relaxed")

    def read_all(self, paths: Sequence[Path]) -> pl.DataFrame:
        """All the blocks as one."""
        empty = pl.DataFrame(schema={"id": pl.Int64, "text": pl.String})
        return pl.concat(list(self.read_blocks(paths)) or [empty], how="vertical_relaxed")

    def adapt_to_files(self, paths: Sequence[Path]) -> TextReader:
        """This reader without its column names, if none of the files is a table."""
        is_plain = all((self.kind or get_input_kind(path)) == "text" for path in paths)
        return replace(self, column=None, id=None) if is_plain else self

    def find_columns(
        self, path: Path, table: pl.DataFrame, column: str | None
    ) -> tuple[list[str], pl.Series]:
        """The name of the id column, if there is one, and the texts."""
        with prefix_errors(str(path)):
            ids = [find_column(self.id, table.columns)] if self.id else []
            return ids, get_text_cells(table, column or _find_text_column(table, ids))

    def _read_with_ids(self, paths: Sequence[Path]) -> Iterator[pl.DataFrame]:
        for path in paths:
            count = 0
            for piece in self._read(path):
                if self.id is None:
                    piece = piece.with_row_index("id", count + 1)
                count += len(piece)
                yield (
                    piece.select(pl.lit(str(path)).alias("file"), pl.all()) if paths[1:] else piece
                )

    def _read(self, path: Path) -> Iterator[pl.DataFrame]:
        kind = self.kind or get_input_kind(path)
        if kind == "text":
            if self.column or self.id:
                raise ValueError(f"{path} has no columns: if it is a table, give --input-format")
            for texts in self._read_text(path):
                yield pl.DataFrame({"text": texts}, {"text": pl.String})
            return
        if self.per != "line":
            raise ValueError(f"--per is for text files; in {path} each row is one text")
        column = self.column
        required = [column or "text", *filter(None, [self.id])]
        for table in Table(
            path, kind, self.encoding, required[0], required, self.sheet
        ).read_blocks():
            ids, cells = self.find_columns(path, table, column)
            column = cells.name
            yield table.select(*(table[name].alias("id") for name in ids), text=cells)

    def _read_text(self, path: Path) -> Iterator[list[str]]:
        with open_text(path, self.encoding) as stream:
            if self.per == "line":
                yield from read_line_blocks(stream)
                return
            unfinished = ""
            for lines in read_line_blocks(stream):
                unfinished += "\n".join(lines) + "\n"
                if self.per != "file":
                    *paragraphs, unfinished = re.split(r"(?<=\n)\s*\n", unfinished)
                    yield self._split(paragraphs)
                check_length(len(unfinished))
            yield [unfinished] if self.per == "file" else self._split([unfinished])

    def _split(self, paragraphs: list[str]) -> list[str]:
        if self.per == "sentence":
            language = get_language_code(self.language)
            paragraphs = [s for text in paragraphs for s in sentencex.segment(language, text)]
        return [text.strip() for text in paragraphs if text.strip()]


def get_text_cells(table: pl.DataFrame, column: str) -> pl.Series:
    """The texts in a column, of which an empty cell is one."""
    cells = table[find_column(column, table.columns)]
    if cells.dtype.is_nested():
        raise ValueError(f"column {cells.name!r} holds lists or objects, not texts")
    return cells.cast(pl.String).fill_null("")


def _find_text_column(table: pl.DataFrame, ids: list[str]) -> str:
    """The column named text, or the only one, or the only one whose cells mostly hold words."""
    if "text" in map(fold_name, table.columns):
        return "text"
    strings = table.select(cs.string().exclude(ids).replace("", None))
    shares = strings.select(pl.all().str.contains(r"\p{L}\p{L}").mean().fill_null(0))
    text_columns = table.columns if table.width == 1 else [s.name for s in shares if s[0] >= 0.5]
    if len(text_columns) != 1 or text_columns == ids:
        raise ValueError(f"choose the texts with --column; the columns are {table.columns}")
    return text_columns[0]


def read_text_labels(cells: pl.Series, column: str) -> list[str]:
    """The group of each text."""
    if "" in (labels := read_labels(cells, column)):
        raise ValueError(f"a text has no {column}: fill that cell, or delete its row")
    return labels.to_list()


def read_word_list(path: Path | None, encoding: str | None) -> list[str] | None:
    """The words or phrases of a file that has one on each line."""
    if path is None:
        return None
    with open_text(path, encoding) as stream:
        return [
            line.strip() for lines in read_line_blocks(stream) for line in lines if line.strip()
        ]
