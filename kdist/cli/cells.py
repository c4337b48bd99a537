"""Reading the numbers, vectors and labels in cells of text, however their locale writes them."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from contextlib import suppress

import polars as pl

from kdist._tables.columns import fold_name
from kdist.cli.streams import prefix_errors
from kdist.cli.tables import Table

_EMPTY = ["", "na", "n/a", "#n/a", "<na>", "nan", "null", "none", "?", "-", "–", "."]
_PLAIN = r"^[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?$"
_PLAIN_DECIMAL = r"^-?[0-9]+(\.[0-9]+(e[-+]?[0-9]+)?|e[-+]?[0-9]+)$"
_LIKE_A_NUMBER = (
    r"(?i)^[-+(]?[$€£]?\s?[-+]?([\d.,'\s]*\d[.,]?(e[-+]?\d+)?\s?[%€]?\)?|inf|infinity)$"
)
_DATE = r"^\d\d?\.\d\d?\.\d{2,4}$"
_ISO_TIME = r"^\d{4}-\d\d-\d\d([T ]\d\d:\d\d.*)?$"
_GROUPED = r"^[-+]?[1-9]\d{{0,2}}([{0}]\d{{3}})+([{1}]\d*)?$"
_VECTOR = r"^\[[-+\d\s.,eEnaN]*\d[-+\d\s.,eEnaN]*\]$"


def parse_text(tables: Sequence[Table], frames: Sequence[pl.DataFrame]) -> list[list[pl.Series]]:
    """Return each file's columns of text that hold numbers, vectors or times, in those types.

    A column's type is decided from its cells in all the files, so that it is the same in each.
    """
    columns = [column for frame in frames for column in frame]
    # Most large files hold nothing but plain decimals, of which one shows what its mark means.
    if all(
        column.str.contains(_PLAIN_DECIMAL).all(ignore_nulls=False) for column in columns
    ) and all(
        any(column.head(99).str.contains(r"\.\d{4}").any() for column in frame) for frame in frames
    ):
        return [frame.cast(pl.Float64).get_columns() for frame in frames]
    texts = list(map(_clean_columns, tables, frames, strict=True))
    parts = defaultdict(list)
    for key, cells in (item for columns in texts for item in columns.items()):
        parts[key].append(cells)
    pooled = {key: pl.concat(cells).drop_nulls() for key, cells in parts.items()}
    kinds = {key: _infer_kind(cells) for key, cells in pooled.items()}
    numbers = [
        {key: c for key, c in columns.items() if kinds[key] == "number"} for columns in texts
    ]
    votes = [_count_decimal_marks([*columns.values()]) for columns in numbers]
    results = []
    for table, frame, cleaned, file_votes in zip(tables, frames, texts, votes, strict=True):
        # A file that does not show its decimal mark takes that of the files like it.
        similar = [v for t, v in zip(tables, votes, strict=True) if t.separator == table.separator]
        marks = file_votes or sum(similar, Counter())
        mark = max(".,", key=marks.__getitem__)
        parsed = []
        with prefix_errors(table.path):
            for key, cells in cleaned.items():
                if kinds[key] == "number":
                    if not marks:
                        _refuse_ambiguous_marks(cells, pooled[key], table.separator)
                    values = _parse_numbers(cells, mark, frame[cells.name])
                    typed = table.fractions.get(cells.name)
                    parsed.append(values if typed is None else typed.fill_null(values))
                elif kinds[key] != "text":
                    parsed.append(_PARSERS[kinds[key]](cells))
        results.append(parsed)
    return results


def read_labels(cells: pl.Series, column: str) -> pl.Series:
    """The group that each cell names, or an empty string."""
    if cells.dtype.is_nested():
        raise ValueError(f"column {column!r} holds {cells.dtype}, not labels")
    return cells.cast(pl.String).str.strip_chars().str.normalize("NFC").fill_null("")


def _clean_columns(table: Table, frame: pl.DataFrame) -> dict[str, pl.Series]:
    """Return the columns by key, with null in empty cells and "0" in a sheet's fractions."""
    key_counts = Counter(map(fold_name, frame.columns))
    columns = {}
    for column in frame:
        cells = column.str.strip_chars().str.replace("−", "-", literal=True)
        key = fold_name(column.name)
        cells = cells.set(cells.str.to_lowercase().is_in(_EMPTY).fill_null(False), None)
        if column.name in table.fractions:
            cells = cells.set(table.fractions[column.name].is_not_null(), "0")
        columns[key if key_counts[key] == 1 else column.name] = cells
    return columns


def _infer_kind(cells: pl.Series) -> str:
    """Return what most cells hold. The rest are then errors, not grounds to drop the column."""
    if not len(cells):
        return "empty"
    if cells.str.contains(_ISO_TIME).all():
        return "text" if _parse_times(cells).has_nulls() else "time"
    is_code = cells.str.contains(r"^0\d+$").any() and cells.str.contains(r"^\d+$").all()
    if is_code or cells.str.contains(_DATE).all():
        return "text"
    if 2 * cells.str.contains(_LIKE_A_NUMBER).sum() >= len(cells):
        return "number"
    return "vector" if 2 * cells.str.contains(_VECTOR).sum() > len(cells) else "text"


def _count_decimal_marks(columns: list[pl.Series]) -> Counter[str]:
    """Count the cells that show each mark to be the decimal one: it comes last, and only once."""
    cells = pl.concat([column.drop_nulls() for column in columns] or [pl.Series(dtype=pl.String)])
    cells = cells.filter(cells.str.contains("[.,]"))
    cells = cells.filter(~cells.str.contains(r"^[-+]?[1-9]\d{0,2}[.,]\d{3}$"))  # maybe thousands
    votes = Counter[str]()
    for mark, other in (".", ","), (",", "."):
        votes[mark] += int(cells.str.contains(rf"[{mark}]\d*([eE].*)?$|[{other}].*[{other}]").sum())
        votes[mark] -= int(cells.str.contains(rf"[{mark}].*[{mark}]").sum())
    return +votes


def _refuse_ambiguous_marks(cells: pl.Series, pooled: pl.Series, separator: str) -> None:
    # Between semicolons, either mark is usual. Elsewhere a point is, but not in 1.250 and 980.
    pattern = r",|\.\d\d0$" if pooled.str.contains(r"^\d+$").any() else ","
    if (is_ambiguous := cells.str.contains("[.,]" if separator == ";" else pattern)).any():
        row = is_ambiguous.arg_true()[0]
        raise ValueError(
            f"row {row + 1} of column {cells.name!r} holds {cells[row]!r}, which is "
            "ambiguous: its mark may part thousands or decimals. Save the file with no "
            "thousands separators, with commas between cells and points before decimals"
        )


def _parse_numbers(cells: pl.Series, mark: str, given: pl.Series) -> pl.Series:
    others = ("," if mark == "." else ".") + r"'\s"
    grouped = cells.str.contains(_GROUPED.format(others, mark)).fill_null(False)
    cells = cells.str.replace_all(f"[{others}]", "").zip_with(grouped, cells)
    wrong = cells.str.contains(".", literal=True) & (mark == ",")
    cells = cells.str.replace(mark, ".", literal=True)
    if (bad := wrong | ~cells.str.contains(_PLAIN)).any():
        row = bad.arg_true()[0]
        raise ValueError(
            f"row {row + 1} of column {cells.name!r} holds {given[row]!r}, "
            "not a plain number: correct it, or use --categorical or --columns"
        )
    whole = cells.cast(pl.Int64, strict=False)
    return whole if whole.null_count() == cells.null_count() else cells.cast(pl.Float64)


def _parse_vectors(cells: pl.Series) -> pl.Series:
    # NumPy prints no commas, and cuts a long vector short with "...".
    entries = cells.str.extract_all(r"[^\[\],\s]+")
    numbers = entries.cast(pl.List(pl.Float64), strict=False)
    if (bad := numbers.list.drop_nulls().list.len() != entries.list.len()).any():
        row = bad.arg_true()[0]
        raise ValueError(
            f"row {row + 1} of column {cells.name!r} holds {cells[row]!r:.40}, not a whole vector"
        )
    return numbers


def _parse_times(cells: pl.Series) -> pl.Series:
    with suppress(pl.exceptions.ComputeError):  # if no cell is a valid time
        return cells.str.to_datetime(strict=False)
    return cells.clear(len(cells))


_PARSERS = {"empty": lambda cells: cells, "vector": _parse_vectors, "time": _parse_times}
