"""The frame of the images that `kdist compare --plot` writes."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from kdist._core.atomic import replace_atomically
from kdist.cli.streams import get_extension
from kdist.text.extras import import_extra


@contextmanager
def create_figure(path: Path) -> Iterator[Any]:
    """Yield a Matplotlib figure, and then save it in the format that `path` names."""
    figure = import_extra("matplotlib.figure", "plot").Figure((10, 4), 120, layout="constrained")
    yield figure
    for axes in figure.axes:
        axes.spines[["top", "right"]].set_visible(False)
    with replace_atomically(path) as temporary_path:
        figure.savefig(temporary_path, format=get_extension(path) or "png")
