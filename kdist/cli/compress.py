"""`kdist compress`."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

import kdist
from kdist.cli.options import Encoding, Format, InputFormat, Output
from kdist.cli.points import (
    FILE_HELP,
    GEOMETRIC,
    Alpha,
    Categorical,
    Columns,
    KernelName,
    Scale,
    Seed,
    Sheets,
    Standardize,
    create_kernel,
    print_summary,
    split_names,
)


def compress(
    file: Annotated[Path, Argument(help=FILE_HELP)],
    k: Annotated[int, Option("-k", min=1, help="How many points to keep.")],
    select: Annotated[
        bool, Option("--select", help="Choose k of the file's rows, and write them as they are.")
    ] = False,
    fit_weights: Annotated[
        bool, Option("--fit-weights", help="Also fit a weight for each new point.")
    ] = False,
    columns: Columns = None,
    categorical: Categorical = None,
    standardize: Standardize = True,
    kernel: KernelName = "energy",
    alpha: Alpha = None,
    scale: Scale = None,
    seed: Seed = 0,
    format: Format = None,
    output: Output = None,
    input_format: InputFormat = None,
    encoding: Encoding = None,
    sheets: Sheets = None,
) -> None:
    """Find the k points that stand best for a set of points."""
    from kdist._ops.features import has_features
    from kdist._solvers.thinning import MAX_EXACT_SIZE
    from kdist.cli.clouds import PointReader
    from kdist.cli.large_files import MANY_ROWS, open_large_files
    from kdist.cli.point_output import write_points, write_rows
    from kdist.cli.spaces import Space
    from kdist.cli.streams import get_extension
    from kdist.cli.writers import get_output_kind, protect_inputs

    kind = get_extension(output or Path())
    if format or kind not in ("npy", "parquet"):
        # Points are data for another program, so they are not rounded unless a table is asked for.
        kind = get_output_kind(format, output, "csv")
    if fit_weights and (select or kind == "npy"):
        raise ValueError("--fit-weights goes with neither --select nor a .npy output")
    protect_inputs([file], output)
    create_kernel(kernel, alpha, scale)  # to refuse bad options before the files are read
    selection = (split_names(columns), split_names(categorical))
    sample_size = max(MANY_ROWS, 32 * k)
    reader = PointReader(*selection, None, input_format, encoding, sheets or (), select)
    if large := open_large_files([file], reader, sample_size):
        cloud = large[0].sample(sample_size, seed)
        size = large[0].size
    else:
        (cloud,) = reader.read([file])
        size = len(cloud.cells)
    basis = f" from a sample of {sample_size:,}" if large else ""
    prepared = Space([cloud], reader, standardize, kernel in GEOMETRIC).prepared
    h = create_kernel(kernel, alpha, scale, prepared.points)
    (points,) = prepared.points
    if k > len(points):
        raise ValueError(f"-k is {k}, but {file} has only {len(points)} points")
    if select:
        rows, squared, *_ = kdist.select(points, k, kernel=h)
        write_rows(cloud, prepared, rows, kind, output)
    else:
        result = kdist.compress(points, k, kernel=h, key=seed, fit_weights=fit_weights)
        rows = prepared.decode(result.points[result.weights > 0])
        weights = result.weights[result.weights > 0]
        # A row has one value of each category, which the Dirac that it stands for need not.
        squared = result.squared_distance
        if prepared.rounds:
            written = kdist.measure(prepared.encode(rows), weights)
            if len(points) > MAX_EXACT_SIZE and has_features(h):
                squared = kdist.estimate(points, written, kernel=h).squared_distance
            else:
                squared = kdist.squared_distance(points, written, kernel=h)
        # A measure with too few distinct points keeps their masses.
        uneven = fit_weights or (kind != "npy" and weights.min() < weights.max())
        write_points(rows.with_columns(fitted_weight=weights) if uneven else rows, kind, output)
    print_summary(
        prepared, [size], f"kept {len(rows):,}, at distance {float(squared) ** 0.5:.4g}{basis}"
    )
