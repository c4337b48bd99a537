"""What the commands for sets of points share: their options and their summary."""

from typing import TYPE_CHECKING, Annotated, Any, Literal

from typer import Option

import kdist
from kdist.cli.terminal import print_message

if TYPE_CHECKING:
    from kdist.tabular import Prepared


KernelName = Annotated[
    Literal["energy", "geodesic", "gaussian", "laplace", "poincare"],
    Option("--kernel", case_sensitive=False, help="The kernel between two points."),
]
Alpha = Annotated[float | None, Option(help="The energy kernel's exponent, in (0, 2]. Default: 1.")]
Scale = Annotated[
    float | None,
    Option(help="The width of the Gaussian or Laplace kernel. Default: the median distance."),
]
Columns = Annotated[
    list[str] | None,
    Option(help="The columns to use, such as x,y,z. Default: all but ids, dates and free text."),
]
Categorical = Annotated[
    list[str] | None, Option(help="Columns of codes, such as zip,store, to use as categories.")
]
Sheets = Annotated[
    list[str] | None,
    Option("--sheet", help="The sheet of all workbooks, or of each. Default: the first visible."),
]
Standardize = Annotated[bool, Option(help="Put the named columns of numbers on one scale.")]
GEOMETRIC = ("geodesic", "poincare")
"""The kernels under which a shift or a new coordinate would change what a point means."""
Seed = Annotated[int, Option(min=0, max=2**31 - 1, help="The same seed gives the same result.")]
FILE_HELP = "Points, one a row, in .npy, .npz, CSV, TSV, JSONL, Parquet or Excel."


def create_kernel(name: str, alpha: float | None, scale: float | None, points: Any = None) -> Any:
    """The kernel that the options name. A scale that they leave open comes from the `points`."""
    if alpha is not None and name != "energy":
        raise ValueError(f"--alpha is only for --kernel energy; got {name}")
    if scale is not None and name not in ("gaussian", "laplace"):
        raise ValueError(f"--scale is only for --kernel gaussian and --kernel laplace; got {name}")
    if scale is None and name in ("gaussian", "laplace"):
        scale = 1.0
        if points is not None:
            scale = float(kdist.median_distance(*points)) or scale
            print_message(f"--scale is {scale:.4g}, the median distance between points")
    return getattr(kdist, name.capitalize())(*(p for p in (alpha, scale) if p is not None))


def describe_cause(cause: Any) -> str:
    """Name the kernel or the column that decided a test."""
    if isinstance(cause, str):
        return f"column {cause.removeprefix('column ')}"
    name = type(cause).__name__.lower()
    return f"{name} {cause.scale:.4g}" if hasattr(cause, "scale") else name


def split_names(options: list[str] | None) -> list[str]:
    """Return the names in all occurrences of an option such as --columns."""
    return [name for option in options or () if option for name in option.split(",")]


def print_summary(prepared: Prepared, counts: list[int], *results: str) -> None:
    """Say what was read, what was done with it, and what came of it."""
    sizes = " + ".join(f"{count:,}" for count in counts)
    dim = prepared.points[0].shape[1]
    print_message(
        "; ".join(
            [f"{sizes} points in {dim} dimension{'s' * (dim > 1)}", prepared.summary, *results]
        )
    )
