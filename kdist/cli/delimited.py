"""Finding the separator, the header and the rows of a CSV or TSV file, or of a sheet."""

import csv
import re
from collections.abc import Iterable, Iterator
from itertools import chain, islice, pairwise
from statistics import multimode

from kdist._tables.columns import fold_name
from kdist.text.limits import MAX_CHARACTERS

Row = list[str]

HEAD = 50
"""The number of lines in which the header is sought."""

_SEPARATORS = "\t;,|"  # the first wins a tie, so that 1,5;2,5 is two numbers
_NUMBER = r"[-+]?(\d[\d.,]*|[.,]\d+)([eE][-+]?\d+)?"
_SPACED = re.compile(rf' *(("[^"]*"|{_NUMBER}|NA|TRUE|FALSE|nan)( +|$)){{2,}}')
_WELL_QUOTED = re.compile(r'(("([^"]|"")*"|[^"\t][^\t]*|)(\t|$))*')


def split_lines(lines: Iterator[str], expected: str | None) -> tuple[str, Row, Iterator[Row]]:
    """Return the separator, the names of the columns, and the rows, each as wide as those."""
    csv.field_size_limit(MAX_CHARACTERS)
    head = list(islice(lines, HEAD))
    separator = _detect_separator(head, expected)
    quoted = any(line.startswith('"') for line in head)
    rows = _parse_rows(head, separator)
    start, names = find_header(rows, expected, quoted)
    all_lines: Iterable[str] = chain(head, lines)
    if separator == "\t":
        all_lines = _escape_stray_quotes(all_lines, len(names))
    # Polars rejects the stray quotes of typed files (5" disk), so `csv` splits the rows.
    spaced = separator == " "
    terminated_lines = (f"{line.strip() if spaced else line}\n" for line in all_lines)
    reader = csv.reader(terminated_lines, delimiter=separator, strict=True, skipinitialspace=spaced)

    def read_rows() -> Iterator[Row]:
        try:
            yield from resize_rows(islice(reader, start, None), len(names))
        except csv.Error as error:
            raise ValueError(f"line {reader.line_num}: {error}; check the quotes") from None

    return separator, names, read_rows()


def _parse_rows(head: list[str], separator: str) -> list[Row]:
    lines: Iterable[str] = head if separator != " " else map(str.strip, head)
    if separator == "\t":
        lines = _escape_stray_quotes(
            lines, max(multimode(line.count("\t") for line in head), default=0) + 1
        )
    return list(
        csv.reader(
            (f"{line}\n" for line in lines), delimiter=separator, skipinitialspace=separator == " "
        )
    )


def _detect_separator(head: list[str], expected: str | None) -> str:
    """Return the separator under which most rows are as wide as the header."""

    def score_separator(separator: str) -> tuple[bool, int]:
        rows = [row for row in _parse_rows(head, separator) if _count_filled_cells(row)]
        named = [row for row in rows if _has_column(row, expected)]
        width = len(named[0]) if named else max(multimode(map(len, rows)), default=0)
        # R's header has no name for the quoted row names under it.
        width += (
            bool(named)
            and all(line.startswith('"') for line in head)
            and all(len(row) == width + 1 for row in rows[1:])
        )
        return bool(named), sum(len(row) == width for row in rows) if width > 1 else 0

    best = max(_SEPARATORS, key=score_separator)
    if score_separator(best)[1]:
        return best
    body = [line for line in head if line.strip()][1:]
    # Spaces part cells only as R and NumPy write them: between numbers and quoted strings.
    return " " if body and all(map(_SPACED.fullmatch, body)) else "\x1f"


def find_header(rows: list[Row], expected: str | None, quoted: bool = False) -> tuple[int, Row]:
    """Return where the data starts among the first rows of a table, and the names of its columns.

    A column of row names is called "". Without a header, the names are `column 1` and so on.
    """
    nonempty_rows = [
        (row_index, row) for row_index, row in enumerate(rows) if _count_filled_cells(row)
    ]
    if not nonempty_rows:
        return len(rows), []
    width = min(
        max(multimode(len(row) for _, row in nonempty_rows)),
        max(_count_filled_cells(row) for _, row in nonempty_rows),
    )

    def is_title(row: Row) -> bool:  # narrower than the table, or padded with empty cells
        return (len(row) < width or _count_filled_cells(row) == 1 < width) and not _is_data(row)

    named = [
        position for position, (_, row) in enumerate(nonempty_rows) if _has_column(row, expected)
    ]
    position = next(
        chain(named, (i for i, (_, row) in enumerate(nonempty_rows) if not is_title(row))), 0
    )
    if position and not named and _has_row_names(nonempty_rows[position - 1 :], quoted):
        position -= 1
    row_index, header = nonempty_rows[position]
    body = [row for _, row in nonempty_rows[position + 1 :]]
    if body and _has_row_names(nonempty_rows[position:], quoted):
        header = ["", *header]
    header = [name.strip() for name in header[: max(width, _count_filled_cells(header))]]
    if _is_data(header) and not _is_numeric_header(header, body):
        return row_index, [f"column {i + 1}" for i in range(len(header))]
    return row_index + 1, [
        name if header.count(name) == 1 and (name or not i) else f"{name or 'column'} {i + 1}"
        for i, name in enumerate(header)
    ]


def _has_row_names(indexed_rows: list[tuple[int, Row]], quoted: bool) -> bool:
    """Whether the first row is a header over rows that start with a row name, as R writes them."""
    row_indices, (header, *body) = zip(*indexed_rows, strict=True)
    wider = all(len(row) == len(header) + 1 for row in body) and any(row[-1] for row in body)
    if (
        not wider
        or row_indices[1] > row_indices[0] + 1
        or _is_data(header)
        or not any(map(_is_number, body[0]))
    ):
        return False
    if _is_numeric_header(body[0], body[1:]):
        return False
    counts = [row[0] for row in body] == [str(i + 1) for i in range(len(body))]
    if (quoted or (counts and all(map(_is_data, body)))) and len({row[0] for row in body}) == len(
        body
    ):
        return len(header) > 1 or counts or not _is_data(body[0])
    if len(header) > 1:
        raise ValueError(
            f"line {row_indices[0] + 1} has {len(header)} cells and the next {len(header) + 1}: "
            "give every column a name, quote the cells that hold a separator, or delete the title"
        )
    return False


def _is_numeric_header(header: Row, body: list[Row]) -> bool:
    """Whether a row of numbers is a header, such as the 0, 1, 2, … that pandas gives an array."""
    if not header[0]:
        return all(map(str.isdigit, header[1:]))
    if header != [str(i) for i in range(len(header))] or not body:
        return False
    return len(header) > 3 or all(re.search("[.e]|^$", cell) for row in body for cell in row)


def resize_rows(rows: Iterable[Row], width: int) -> Iterator[Row]:
    """Give each row `width` cells, and skip the empty ones.

    In a single column, a blank line is an empty cell, unless only blank lines follow.
    """
    pending = 0
    for row in rows:
        if len(row) != width:
            if _count_filled_cells(row) > width:
                raise csv.Error(f"{len(row)} cells under a header of {width}")
            pending += width == 1 and not row
            if not row:
                continue
            row = (row + [""] * width)[:width]
        if width == 1 or any(map(str.strip, row)):
            yield from [[""]] * pending
            pending = 0
            yield row


def _escape_stray_quotes(lines: Iterable[str], width: int) -> Iterator[str]:
    """Quote the cells of a TSV line whose own quotes would absorb the whole record after it."""
    inside = False
    for line, following in pairwise(chain(lines, [None])):
        assert line is not None
        if '"' in line and (inside or not _WELL_QUOTED.fullmatch(line)):
            tabs = {
                candidate.count("\t") for candidate in (line, following) if candidate is not None
            }
            if not inside and (tabs == {width - 1} or line.count('"') % 2 == 0):
                line = "\t".join(
                    '"{}"'.format(cell.replace('"', '""')) for cell in line.split("\t")
                )
            inside ^= line.count('"') % 2 == 1
        yield line


def _count_filled_cells(row: Row) -> int:
    """Return the number of cells up to the last one that is not blank."""
    return next((len(row) - i for i, cell in enumerate(reversed(row)) if cell.strip()), 0)


def _has_column(row: Row, expected: str | None) -> bool:
    return expected is not None and fold_name(expected) in map(fold_name, row)


def _is_number(cell: str) -> bool:
    return bool(re.fullmatch(_NUMBER, cell.strip()))


def _is_data(row: Row) -> bool:
    return any(map(_is_number, row)) and all(
        _is_number(c) or c.strip().lower() in ("", "na", "nan") for c in row
    )
