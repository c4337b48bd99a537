"""`kdist compare`."""

import math
from dataclasses import replace
from functools import cache, partial
from operator import attrgetter
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

from typer import Argument, Option

import kdist
from kdist._core.choices import SignificanceMethod
from kdist.cli.options import Encoding, Format, InputFormat, Output, VectorsName
from kdist.cli.points import (
    FILE_HELP,
    GEOMETRIC,
    Alpha,
    Categorical,
    Columns,
    Scale,
    Seed,
    Sheets,
    Standardize,
    create_kernel,
    describe_cause,
    print_summary,
    split_names,
)

if TYPE_CHECKING:
    import numpy as np
    import polars as pl

    from kdist.cli.spaces import Space

MAX_COMPARISONS, MAX_EXPLAINED, SAMPLE_ROWS = 10_000, 100, 100_000

KernelName = Annotated[
    Literal["auto", "energy", "geodesic", "gaussian", "laplace", "poincare"] | None,
    Option(
        "--kernel",
        case_sensitive=False,
        help="Default: auto, which gives the energy distance, and tests 3 kernels and each column.",
    ),
]


def compare(
    files: Annotated[list[Path], Argument(help=f"{FILE_HELP} Or texts. Each file is a group.")],
    label: Annotated[str | None, Option(help="A column that names each row's group.")] = None,
    control: Annotated[str | None, Option(help="Compare each group with this one only.")] = None,
    window: Annotated[
        int | None,
        Option(min=1, help="Test each so many rows of the second file against the first."),
    ] = None,
    texts: Annotated[
        bool, Option("--texts", help="Compare texts, one a line or row. Default: by the content.")
    ] = False,
    column: Annotated[str | None, Option(help="Compare the texts in this column.")] = None,
    vectors: VectorsName = None,
    columns: Columns = None,
    categorical: Categorical = None,
    standardize: Standardize = True,
    kernel: KernelName = None,
    alpha: Alpha = None,
    scale: Scale = None,
    permutations: Annotated[
        int | None, Option(min=1, help="For each pair. Default: 999, or more for many groups.")
    ] = None,
    method: Annotated[
        SignificanceMethod,
        Option(help="estimate takes linear time. auto is exact while that takes a few seconds."),
    ] = "auto",
    explain: Annotated[
        bool, Option("--explain", help="Rank the columns, and list the rows typical of each side.")
    ] = False,
    plot: Annotated[
        Path | None, Option(help="An image of how the farthest pair differs, or of the windows.")
    ] = None,
    seed: Seed = 0,
    format: Format = None,
    output: Output = None,
    input_format: InputFormat = None,
    encoding: Encoding = None,
    sheets: Sheets = None,
) -> None:
    """Give the distance between groups of rows, and the p-value that they share a distribution."""
    from kdist._core.options import check_count
    from kdist._ops.features import has_features
    from kdist._solvers.maximum import join_kernels
    from kdist.cli import differences, drift, text_clouds
    from kdist.cli.chunked_comparison import Stream, compare_streams
    from kdist.cli.clouds import PointReader
    from kdist.cli.large_files import MANY_ROWS, open_large_files
    from kdist.cli.spaces import Space
    from kdist.cli.writers import get_output_kind, protect_inputs, write_records
    from kdist.groups import run_comparisons
    from kdist.significance import MAX_PERMUTATIONS

    if window and (len(files) != 2 or label or control or explain or method != "auto"):
        raise ValueError(
            "--window takes two files, the reference and the stream, and no --label, --control, "
            "--explain or --method"
        )
    if len(files) == 1 and not label:
        raise ValueError("give two or more files, or one and its column of groups with --label")
    if (texts or column) and (columns or categorical):
        raise ValueError("texts take no --columns or --categorical: name theirs with --column")
    check_count(permutations or 1, "--permutations", MAX_PERMUTATIONS)
    protect_inputs(files, output, plot)
    is_auto = kernel == "auto" or (kernel is None and alpha is None)
    name = "energy" if kernel is None or (is_auto and alpha is None) else kernel
    kind = get_output_kind(format, output)
    h = create_kernel(name, alpha, scale)
    selection = split_names(columns), split_names(categorical)
    reader = PointReader(*selection, label, input_format, encoding, sheets or ())
    large = []
    if texts or column or text_clouds.holds_sentences(files[0], reader):
        clouds = text_clouds.read_text_clouds(files, reader, column, vectors)
    else:
        if method != "exact" and has_features(h) and not window:
            large = open_large_files(files, reader, MANY_ROWS)
        clouds = [file.sample(SAMPLE_ROWS, seed) for file in large]
        clouds = clouds or text_clouds.embed_text_column(reader.read(files), vectors)
    read_column = (lambda index, name: large[index].read_column(name)) if large else None
    space = Space(clouds, reader, standardize, name in GEOMETRIC, read_column)
    if window:
        if not is_auto:
            h = create_kernel(name, alpha, scale, replace(space, clouds=clouds[:1]).prepared.points)
        options = {"permutations": permutations or 999, "key": seed}
        records = drift.compare_windows(space, window, "auto" if is_auto else h, **options)
        if plot:
            drift.draw_windows(records, plot)
        return write_records([records], kind, output)

    points = space.pooled
    h = create_kernel(name, alpha, scale, space.prepared.points)
    groups = _label_rows(space, files, label)
    test_kernel = join_kernels("auto" if is_auto else h)
    control = control if label else control and str(Path(control))
    _check_group_count(len(set(groups)), control, MAX_EXPLAINED if explain else MAX_COMPARISONS)
    if large:
        streams = {
            group: Stream(file.size, partial(file.read_points, space))
            for group, file in zip(dict.fromkeys(groups), large, strict=True)
        }
        results = compare_streams(streams, points, control, test_kernel, permutations, seed)
    else:
        widths = space.prepared.widths if is_auto and len(space.prepared.widths) > 1 else {}
        arguments = test_kernel, permutations, method, seed, None, widths
        results = run_comparisons(points, groups, control, *arguments)
    records = _tabulate(results, h)

    @cache
    def find_difference(result: kdist.Comparison) -> differences.Difference:
        witness_kernel = result.kernel if callable(result.kernel) else h
        return differences.find_difference(space, groups, result[:2], witness_kernel, seed)

    if plot:
        differences.draw_difference(find_difference(max(results, key=attrgetter("distance"))), plot)
    if explain:
        differences.write_differences(records, [*map(find_difference, results)], kind, output)
    else:
        write_records([records], kind, output)
    print_summary(space.prepared, [file.size for file in large] or [len(c.cells) for c in clouds])


def _label_rows(space: Space, files: list[Path], label: str | None) -> np.ndarray:
    """Return each row's group: its value of the column `label`, or else its file's name."""
    import numpy as np

    if label:
        return np.concatenate([cloud.get_labels(label).to_numpy() for cloud in space.clouds])
    names = [f"{p} ({i + 1})" if p in files[:i] else str(p) for i, p in enumerate(files)]
    return np.repeat(np.array(names, object), [len(cloud.cells) for cloud in space.clouds])


def _check_group_count(count: int, control: str | None, max_comparisons: int) -> None:
    if (count - 1 if control else math.comb(count, 2)) > max_comparisons:
        raise ValueError(
            f"{count:,} groups make over {max_comparisons:,} comparisons, the limit: "
            "check --label, or name a --control"
        )


def _tabulate(results: list[kdist.Comparison], kernel: Any) -> pl.DataFrame:
    import polars as pl

    fields = [*kdist.Comparison._fields[:6], "d2_low", "d2_high", "method", "decided_by"]
    rows = [
        (*r[:6], *r.interval, r.method, describe_cause(kernel if r.kernel is None else r.kernel))
        for r in results
    ]
    return pl.DataFrame(rows, fields, orient="row")
