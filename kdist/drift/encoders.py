"""How a detector turns arrays and texts into points, alike for its reference and for new rows."""

from collections.abc import Iterable, Iterator, Mapping, Sized
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import numpy as np
from jaxtyping import Real

from kdist._core.inputs import as_points, check_finite
from kdist._core.storage import JsonObject
from kdist.measures import Measure


class Encoded(NamedTuple):
    """Rows as points, and what the reference lacked."""

    points: Real[np.ndarray, "n d"]
    new_columns: list[str]
    new_categories: dict[str, list[str | None]]


class RowEncoder(Protocol):
    """The encoder of one kind of input."""

    @property
    def summary(self) -> str:
        """One line that says what is done with the rows."""

    @property
    def columns(self) -> list[tuple[Any, int]]:
        """The name and the width of each run of coordinates that is tested by itself."""

    def encode(self, rows: Any, name: str) -> Encoded:
        """Encode some rows, or one. `name` is that of the argument."""

    def export(self) -> tuple[JsonObject, dict[str, np.ndarray]]:
        """Return the settings and the arrays from which `restore_encoder` builds it again."""


@dataclass(frozen=True)
class PointEncoder:
    """Takes points `[n, dim]` as they are. Each coordinate is a column."""

    dim: int
    summary = "taken as they are"

    @property
    def columns(self) -> list[tuple[Any, int]]:
        return [(index, 1) for index in range(self.dim)]

    def encode(self, rows: Any, name: str) -> Encoded:
        rows = rows if isinstance(rows, Sized) and getattr(rows, "ndim", None) != 0 else [rows]
        points = _read_points(rows, name) if len(rows) else np.zeros((0, self.dim))
        if points.shape == (self.dim, 1) and np.ndim(rows) == 1:
            points = points.T
        if points.shape[1] != self.dim:
            raise ValueError(
                f"{name} must have shape [n, {self.dim}], as the reference has; "
                f"got {list(np.shape(rows))}"
            )
        return Encoded(points, [], {})

    def export(self) -> tuple[JsonObject, dict[str, np.ndarray]]:
        return {"type": "points", "dim": self.dim}, {}


def _read_points(rows: Any, name: str) -> Real[np.ndarray, "n d"]:
    if isinstance(rows, Measure):
        raise ValueError(f"{name} must be an array, not a Measure: each row is one observation")
    points, weights, _ = as_points(rows, None, name)
    if weights is not None or points.ndim != 2:
        raise ValueError(f"{name} must have shape [n, d] or [n], and no masked entries")
    check_finite(points, None, name)
    return np.asarray(points)


def _holds_texts(rows: Any) -> bool:
    is_numeric = getattr(getattr(rows, "dtype", None), "kind", "O") in "biuf"
    return (
        isinstance(rows, Iterable) and not is_numeric and any(isinstance(row, str) for row in rows)
    )


def fit_encoder(reference: Any, options: dict[str, Any]) -> tuple[RowEncoder, np.ndarray]:
    """Return the encoder for the reference's kind of input, and the reference's points."""
    # Both imports are on demand, so that points need neither Polars nor the text modules.
    if isinstance(reference, Mapping) or hasattr(reference, "columns"):
        from kdist.drift.tables import TableEncoder

        return TableEncoder.fit(reference, **options)
    reference = list(reference) if isinstance(reference, Iterator) else reference
    if _holds_texts(reference):
        from kdist.drift.texts import TextEncoder

        return TextEncoder.fit(reference, **options)
    if options:
        raise ValueError(f"{', '.join(options)} is an option for data frames or texts, not points")
    points = _read_points(reference, "reference")
    return PointEncoder(points.shape[1]), points


def restore_encoder(
    settings: JsonObject, arrays: Mapping[str, np.ndarray], vectors: Any
) -> RowEncoder:
    """Return the encoder that gave these results of `export`."""
    if settings["type"] == "table":
        from kdist.drift.tables import TableEncoder

        return TableEncoder.restore(settings, arrays)
    if settings["type"] == "texts":
        from kdist.drift.texts import TextEncoder

        return TextEncoder.restore(settings, vectors)
    return PointEncoder(settings["dim"])
