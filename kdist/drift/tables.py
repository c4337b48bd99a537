"""How a detector turns the rows of data frames into points, and finds what the reference lacked."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, get_args

import numpy as np
import polars as pl

from kdist._core.storage import JsonObject
from kdist._tables.categories import CategoryEncoder, convert_to_text
from kdist._tables.columns import convert_to_frame, find_column, fold_name, normalize_empty_cells
from kdist._tables.numbers import Tails
from kdist.drift.encoders import Encoded
from kdist.tabular import Encoder, Prepared, prepare

_ENCODER_TYPES = {kind.__name__: kind for kind in get_args(Encoder)}
_DTYPES = {
    dtype.__name__: dtype
    for dtype in (
        pl.Int128,
        pl.Float16,
        pl.Float32,
        pl.Float64,
        pl.Date,
        pl.Datetime,
        pl.Duration,
        pl.Time,
    )
}


@dataclass(frozen=True)
class TableEncoder:
    """Encodes rows as `prepare` did the reference. Each category gets one more coordinate.

    That coordinate marks a new level. In the reference it marks the levels that occur once, which
    are new to the other rows, and so tell how often new levels come without drift.

    Attributes:
        known_columns: The columns that have a value in the reference, used or not.
    """

    prepared: Prepared
    known_columns: list[str]

    @classmethod
    def fit(cls, reference: Any, **options: Any) -> tuple[TableEncoder, np.ndarray]:
        """Return the encoder, with the `options` of `prepare`, and the reference's points."""
        frame = convert_to_frame(reference)
        prepared = prepare(frame, **options)
        encoder = cls(prepared, _list_filled_columns(frame))
        points = prepared.points.pop()
        masks = []
        for category in encoder._categories:
            levels = category.find_levels(frame[category.name])
            masks.append(np.bincount(levels)[levels] == 1)
            points[masks[-1], prepared.columns[category.name]] = 0
        return encoder, encoder._append_marks(points, masks)

    @property
    def summary(self) -> str:
        return self.prepared.summary

    @property
    def columns(self) -> list[tuple[Any, int]]:
        return [*self.prepared.widths.items(), *((c.name, 1) for c in self._categories)]

    def encode(self, rows: Any, name: str) -> Encoded:
        if isinstance(rows, list) and all(isinstance(row, Mapping) for row in rows):
            rows = pl.DataFrame(rows, infer_schema_length=None, strict=False)
        elif hasattr(rows, "items") and any(np.ndim(cell) == 0 for _, cell in rows.items()):
            rows = {column: [cell] for column, cell in rows.items()}
        if not len(frame := convert_to_frame(rows)):
            return Encoded(np.zeros((0, sum(width for _, width in self.columns))), [], {})
        points = self.prepared.encode(frame)
        masks = []
        new_categories = {}
        for category in self._categories:
            cells = frame[find_column(category.name, frame.schema)]
            masks.append(category.find_levels(cells) < 0)
            if masks[-1].any():
                cells = convert_to_text(cells.filter(masks[-1]))
                new_categories[category.name] = cells.unique(maintain_order=True).to_list()
        known = set(map(fold_name, self.known_columns))
        new_columns = [c for c in _list_filled_columns(frame) if fold_name(c) not in known]
        return Encoded(self._append_marks(points, masks), new_columns, new_categories)

    def export(self) -> tuple[JsonObject, dict[str, np.ndarray]]:
        arrays: dict[str, np.ndarray] = {}

        def export_field(value: Any) -> Any:
            if isinstance(value, np.ndarray):
                arrays[name := f"encoder.{len(arrays)}"] = value
                return {"array": name}
            if isinstance(value, pl.DataType):
                return {"dtype": type(value).__name__, "arguments": getattr(value, "__dict__", {})}
            if isinstance(value, pl.Series):
                return {"levels": value.to_list()}
            if isinstance(value, Tails):
                return {"tails": value._asdict()}
            return value.item() if isinstance(value, np.generic) else value

        encoders = [
            [type(encoder).__name__, {k: export_field(v) for k, v in encoder._asdict().items()}]
            for encoder in self.prepared._encoders
        ]
        names = {"summary": self.prepared.summary, "known_columns": self.known_columns}
        return {"type": "table", "encoders": encoders} | names, arrays

    @classmethod
    def restore(cls, settings: JsonObject, arrays: Mapping[str, np.ndarray]) -> TableEncoder:
        """Return the encoder that gave these results of `export`."""

        def restore_field(value: Any) -> Any:
            match value:
                case {"array": name}:
                    return arrays[name]
                case {"dtype": name, "arguments": arguments}:
                    return _DTYPES[name](**arguments)
                case {"levels": levels}:
                    return pl.Series(levels, dtype=pl.String)
                case {"tails": fields}:
                    return Tails(**fields)
            return value

        encoders = [
            _ENCODER_TYPES[kind](**{name: restore_field(value) for name, value in fields.items()})
            for kind, fields in settings["encoders"]
        ]
        return cls(Prepared([], settings["summary"], encoders), settings["known_columns"])

    @property
    def _categories(self) -> list[CategoryEncoder]:
        return [e for e in self.prepared._encoders if isinstance(e, CategoryEncoder)]

    def _append_marks(self, points: np.ndarray, masks: list[np.ndarray]) -> np.ndarray:
        marks = (c.weight * mask for c, mask in zip(self._categories, masks, strict=True))
        return np.column_stack([points, *marks])


def _list_filled_columns(frame: pl.DataFrame) -> list[str]:
    return [cells.name for cells in frame if normalize_empty_cells(cells).count()]
