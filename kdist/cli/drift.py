"""What `kdist compare --window` shows: each window of a stream against a reference."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl

import kdist
from kdist.cli.figures import create_figure
from kdist.cli.points import describe_cause
from kdist.cli.spaces import Space
from kdist.cli.streams import prefix_errors
from kdist.cli.terminal import print_message
from kdist.progress import track
from kdist.text.display.style import COLOURS

LEVEL = 0.05
LISTED_COUNT = 5

_SCHEMA: dict[str, Any] = {
    **dict.fromkeys(["window", "first_row", "last_row"], pl.Int64),
    **dict.fromkeys(["distance", "pvalue"], pl.Float64),
    "decided_by": pl.String,
    "columns": pl.List(pl.String),
    "rows": pl.List(pl.Int64),
    **dict.fromkeys(["new_columns", "new_categories"], pl.List(pl.String)),
}


def compare_windows(space: Space, size: int, kernel: Any, **options: Any) -> pl.DataFrame:
    """Return a record for each `size` rows of the second file. `options` are the detector's."""
    reference: Any
    stream: Any
    reference, stream = (cloud.values for cloud in space.clouds)
    names: Sequence[str] = ()
    if space.by_position or space.geometric:
        (reference, stream), widths = space.prepared.points, space.prepared.widths
        names = np.repeat(list(widths), list(widths.values())).tolist()
    else:
        columns = reference.columns if space.reader.columns else None
        options |= {"columns": columns, "standardize": space.standardize}
    with prefix_errors(space.clouds[0].table.path):
        detector = kdist.DriftDetector(reference, kernel, **options)

    def describe(cause: Any) -> Any:
        return names[cause] if isinstance(cause, int) else cause

    records = []
    starts = range(0, len(stream), size)
    for window_number, start in enumerate(track(starts, len(starts)), 1):
        with prefix_errors(f"{space.clouds[1].table.path}, window {window_number}"):
            drift = detector.test_window(stream[start : start + size])
        changed = [describe(column) for column, pvalue in drift.columns.items() if pvalue <= LEVEL]
        levels = drift.new_categories.items()
        records.append(
            (
                window_number,
                start + 1,
                start + len(drift.rows),
                drift.distance,
                drift.pvalue,
                describe_cause(describe(drift.cause)),
                list(dict.fromkeys(changed)),
                (start + 1 + drift.rows[:LISTED_COUNT]).tolist(),
                drift.new_columns,
                [f"{name}: {level or '(empty)'}" for name, new in levels for level in new],
            )
        )
    frame = pl.DataFrame(records, _SCHEMA, orient="row")
    count = (frame["pvalue"] <= LEVEL).sum()
    print_message(
        f"{len(reference):,} + {len(stream):,} rows; {detector.summary}; "
        f"{count:,} of {len(frame):,} windows have p ≤ {LEVEL}"
    )
    return frame


def draw_windows(records: pl.DataFrame, path: Path) -> None:
    """Draw each window's distance above its p-value, by its last row."""
    colours = np.where(records["pvalue"] <= LEVEL, COLOURS[3], COLOURS[0])
    with create_figure(path) as figure:
        top, bottom = figure.subplots(2, sharex=True)
        for axes, name in (top, "distance"), (bottom, "pvalue"):
            axes.plot(records["last_row"], records[name], color="#bbbbbb", zorder=0)
            axes.scatter(records["last_row"], records[name], s=14, c=colours)
        top.set(ylabel="Distance", title=f"Windows against the reference (red: p ≤ {LEVEL})")
        bottom.axhline(LEVEL, color=COLOURS[3], linewidth=0.8, linestyle="--")
        bottom.set(xlabel="Last row of the window", ylabel="p-value", yscale="log")
