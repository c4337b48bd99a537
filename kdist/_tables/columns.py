"""Convert data frames to Polars, match their columns by name, and pool them in one type."""

import re
from collections import Counter
from collections.abc import Collection, Sequence
from typing import Any

import numpy as np
import polars as pl

NANOSECONDS = {"ns": 1, "us": 10**3, "ms": 10**6, "day": 86_400 * 10**9}

_IDENTIFIER = re.compile(
    r"(?i:(.*[_ .])?id|index|source_row|fitted_weight|unnamed: 0|__index_level_0__)|.*[a-z]I[dD]|"
)


def fold_name(name: str) -> str:
    """Return a column's name without its case and the spaces around it."""
    return name.strip().casefold()


def find_column(name: str, columns: Collection[str]) -> str:
    """Return the column with this name, whatever its case, or raise an error that lists them."""
    matches = [name] if name in columns else [c for c in columns if fold_name(c) == fold_name(name)]
    if len(matches) != 1:
        problem = "several columns are" if matches else "no column is"
        raise ValueError(f"{problem} named {name!r}; the columns are {list(columns)}")
    return matches[0]


def is_identifier(name: str) -> bool:
    """Tell whether a column's name says that it numbers the rows. An index has no name."""
    return bool(_IDENTIFIER.fullmatch(name))


def is_numeric(dtype: pl.DataType) -> bool:
    """Tell whether a type is one of numbers, or of vectors of them."""
    return bool((dtype.inner if isinstance(dtype, pl.List | pl.Array) else dtype).is_numeric())


def is_categorical(dtype: pl.DataType) -> bool:
    """Tell whether a type declares a category."""
    return isinstance(dtype, pl.Categorical | pl.Enum)


def cast_to_category(cells: pl.Series) -> pl.Series:
    """Declare a column a category, whatever its values."""
    if cells.dtype.is_nested():
        raise ValueError(f"column {cells.name!r} holds {cells.dtype}, which cannot be a category")
    cells = cells.fill_nan(None) if cells.dtype.is_float() else cells
    return cells.cast(pl.String).cast(pl.Categorical)


def convert_to_frame(table: Any) -> pl.DataFrame:
    """Convert a pandas frame, without its index, or a dict of columns."""
    if isinstance(table, pl.DataFrame):
        return table
    if not hasattr(table, "items"):
        raise ValueError(
            f"a table must be a data frame or a dict of columns, not {type(table).__name__}"
        )
    columns = [_convert_to_series(str(name), column) for name, column in table.items()]
    for name, count in Counter(column.name for column in columns).items():
        if count > 1:
            raise ValueError(f"{count} columns are named {name!r}: rename or drop one")
    return pl.DataFrame({column.name: column for column in columns})


def _convert_to_series(name: str, column: Any) -> pl.Series:
    if not hasattr(column, "isna"):
        return pl.Series(name, column, strict=False)
    # Polars' own conversion of most of pandas' types would need pyarrow.
    if column.dtype.kind in "Mm":
        has_zone = getattr(column.dtype, "tz", None) is not None
        times = (column.dt.tz_convert(None) if has_zone else column).to_numpy()
        times = times.astype(np.promote_types(times.dtype, f"{times.dtype.kind}8[ms]"))
        return (
            pl.Series(name, times).dt.replace_time_zone("UTC")
            if has_zone
            else pl.Series(name, times)
        )
    if column.dtype.kind == "f":
        dtype = getattr(column.dtype, "numpy_dtype", column.dtype)
        return pl.Series(name, column.to_numpy(dtype, na_value=np.nan))
    if isinstance(column.dtype, np.dtype) and column.dtype != object:
        return pl.Series(name, column.to_numpy())
    values = column.astype(object).where(~column.isna(), None)
    cells = pl.Series(
        name, [v.tolist() if isinstance(v, np.ndarray) else v for v in values], strict=False
    )
    return cast_to_category(cells) if column.dtype == "category" else cells


def match_columns(schemas: Sequence[pl.Schema], required: Sequence[str]) -> dict[str, list[str]]:
    """Return each column's name in every table, or no names if it is not to be used."""
    matches: dict[str, list[str]] = {}
    key_sets = [set(map(fold_name, schema)) for schema in schemas]
    required_keys = set(map(fold_name, required))
    for index, schema in enumerate(schemas):
        for name, dtype in schema.items():
            key = fold_name(name)
            lacking = [
                other for other, keys in zip(schemas, key_sets, strict=True) if key not in keys
            ]
            if key not in required_keys and (
                is_identifier(name) or (lacking and not is_numeric(dtype))
            ):
                matches[name] = []
            elif lacking:
                raise ValueError(
                    f"one table has the columns {list(schema)}, but another has "
                    f"{list(lacking[0])}: give them the same names, or choose some columns"
                )
            elif index == 0:
                matches[name] = [find_column(name, other) for other in schemas]
    return matches


def get_kind(dtype: pl.DataType) -> str:
    """Return a name that is the same for the types whose values can be compared."""
    if dtype.is_nested():
        return "vector" if is_numeric(dtype) else "nested"
    if dtype == pl.Date or dtype == pl.Datetime:
        return "instant" if getattr(dtype, "time_zone", None) else "local time"
    return (
        "number" if dtype.is_numeric() else type(dtype).__name__ if dtype.is_temporal() else "text"
    )


def check_same_kind(name: str, dtypes: Sequence[Any]) -> None:
    """Refuse a column whose types in several tables cannot be compared."""
    if len(set(map(get_kind, dtypes))) > 1:
        names = " in one table, but ".join(dict.fromkeys(map(str, dtypes)))
        raise ValueError(f"column {name!r} holds {names} in another")


def choose_common_type(name: str, dtypes: Sequence[Any]) -> Any:
    """Return the type in which columns of these types are compared.

    It is the narrowest type of floats, as a copy at a lower precision is no difference.
    """
    if any(map(is_categorical, dtypes)):
        return pl.Categorical()
    check_same_kind(name, dtypes)
    if dtypes[0].is_temporal():
        return min(dtypes, key=get_time_unit)
    if not is_numeric(dtypes[0]):
        return pl.String()
    scalars = [getattr(dtype, "inner", dtype) for dtype in dtypes]
    if all(dtype.is_integer() for dtype in dtypes):
        return pl.Int128()
    return next((dtype() for dtype in (pl.Float16, pl.Float32) if dtype in scalars), pl.Float64())


def get_time_unit(dtype: pl.DataType) -> int:
    """Return the nanoseconds in one step of a temporal type, or 1 for any other."""
    return NANOSECONDS["day" if dtype == pl.Date else getattr(dtype, "time_unit", "ns")]


def normalize_empty_cells(cells: pl.Series) -> pl.Series:
    """Return a column in which every empty cell is null."""
    if cells.dtype == pl.String:
        return cells.str.strip_chars().str.normalize("NFC").replace("", None)
    return cells.fill_nan(None) if cells.dtype.is_float() else cells
