"""What `kdist compare --explain` and `--plot` show: where two groups differ."""

from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import polars as pl

import kdist
from kdist._core.options import as_key
from kdist._solvers.permutations import count_column_extremes
from kdist.cli.figures import create_figure
from kdist.cli.options import OutputKind
from kdist.cli.spaces import Space
from kdist.cli.writers import open_output, render_block, truncate_texts, write_records
from kdist.text.display.style import COLOURS, replace_control_codes

MAX_ROW_COUNT, TYPICAL_ROW_COUNT, MAX_SHOWN_COLUMNS = 4000, 5, 12
PERMUTATIONS = 999


class Difference(NamedTuple):
    """How two groups differ.

    Attributes:
        columns: The distance and the p-values of each column alone, the most different first.
        typical: For each group, the rows at which it most outweighs the other.
        witness: For each group, the witness at its rows.
    """

    pair: tuple[Any, Any]
    columns: pl.DataFrame
    typical: list[pl.DataFrame]
    witness: list[np.ndarray]


def find_difference(
    space: Space, groups: np.ndarray, pair: Any, kernel: Any, seed: int
) -> Difference:
    """Compare two groups, or random parts of them if they are large."""
    rng = np.random.default_rng(seed)
    rows = [
        np.sort(rng.permutation(np.flatnonzero(groups == label))[:MAX_ROW_COUNT]) for label in pair
    ]
    x, y = (space.pooled[indices] for indices in rows)
    columns = _compare_columns(space.prepared, x, y, seed)
    witness = np.split(kdist.witness(x, y, np.concatenate([x, y]), kernel=kernel), [len(x)])
    source_rows = np.concatenate(
        [cloud.get_source_rows(np.arange(len(cloud.cells))) for cloud in space.clouds]
    )
    texts = [cloud.texts for cloud in space.clouds if cloud.texts is not None]
    typical = []
    for indices, values, sign in zip(rows, witness, (-1, 1), strict=True):
        best = indices[np.argsort(sign * values, kind="stable")[:TYPICAL_ROW_COUNT]]
        cells = space.prepared.decode(space.pooled[best])
        if texts:
            cells = cells.with_columns(text=truncate_texts(pl.concat(texts)[best]))
        cells = cells[columns["column"][:MAX_SHOWN_COLUMNS].to_list()]
        typical.append(
            cells.select(pl.Series("source_row", source_rows[best]), pl.exclude("source_row"))
        )
    return Difference(pair, columns, typical, witness)


def _compare_columns(
    prepared: kdist.Prepared, x: np.ndarray, y: np.ndarray, seed: int
) -> pl.DataFrame:
    spans = prepared.columns
    widths = prepared.widths
    distances = dict[str, float]()
    for width in set(widths.values()):
        names = [name for name in widths if widths[name] == width]
        sides = (np.stack([side[:, spans[name]] for name in names]) for side in (x, y))
        distances |= dict(zip(names, kdist.distance(*sides).tolist(), strict=True))
    pooled = np.concatenate([x, y])
    labels = np.repeat(np.array([1, 2], np.uint8), [len(x), len(y)])
    offsets = (pooled - np.median(pooled, axis=0)).astype(np.float32)
    counts = count_column_extremes(offsets, labels, as_key(seed), (*widths.values(),), PERMUTATIONS)
    pvalues, adjusted = np.array(counts, float) / (1 + PERMUTATIONS)
    return pl.DataFrame(
        {
            "column": list(spans),
            "distance": [distances[name] for name in spans],
            "pvalue": pvalues,
            "adjusted_pvalue": adjusted,
        }
    ).sort("adjusted_pvalue", "distance", descending=[False, True], maintain_order=True)


def write_differences(
    records: pl.DataFrame, differences: list[Difference], kind: OutputKind, output: Path | None
) -> None:
    """Write the comparisons with their explanations: as further tables, or as further fields."""
    if kind != "table":
        fields = {
            "columns": [item.columns["column"] for item in differences],
            "column_distances": [item.columns["distance"] for item in differences],
            "column_adjusted_pvalues": [item.columns["adjusted_pvalue"] for item in differences],
            "first_rows": [item.typical[0]["source_row"] for item in differences],
            "second_rows": [item.typical[1]["source_row"] for item in differences],
        }
        write_records([records.hstack(pl.DataFrame(fields))], kind, output)
        return
    parts = [render_block(records, kind)]
    for difference in differences:
        first, second = (
            replace_control_codes(" ".join(str(name).split())) for name in difference.pair
        )
        parts.append(
            f"Columns of {first} against {second}\n{render_block(difference.columns, kind)}"
        )
        for name, rows in zip((first, second), difference.typical, strict=True):
            rows = rows.select(column for column in rows if not column.dtype.is_nested())
            parts.append(f"Rows most typical of {name}\n{render_block(rows, kind)}")
    with open_output(output) as stream:
        stream.write("\n".join(parts).encode())


def draw_difference(difference: Difference, path: Path) -> None:
    """Draw the columns' distances beside the witness at each group's rows."""
    columns = difference.columns[:MAX_SHOWN_COLUMNS].reverse()
    colours = np.where(columns["adjusted_pvalue"] <= 0.05, COLOURS[2], "#bbbbbb")
    names = [replace_control_codes(name)[:30] for name in columns["column"]]
    labels = [replace_control_codes(str(label))[-40:] for label in difference.pair]
    edges = np.histogram_bin_edges(np.concatenate(difference.witness), 40)
    with create_figure(path) as figure:
        left, right = figure.subplots(1, 2)
        left.barh(range(len(columns)), columns["distance"], color=colours)
        left.set_yticks(range(len(columns)), names, parse_math=False)
        left.set(
            xlabel="Distance in that column alone", title="Columns (grey: adjusted p over 0.05)"
        )
        bars = [
            right.hist(values, edges, density=True, alpha=0.6, color=colour)[2][0]
            for values, colour in zip(difference.witness, COLOURS, strict=False)
        ]
        for text in right.legend(bars, labels).texts:
            text.set_parse_math(False)
        right.set(
            xlabel="Witness: above 0 where the first group has more mass", title="Rows", yticks=[]
        )
