"""A picture of one text's words, its keywords, and the words that each stands for."""

from typing import TYPE_CHECKING, Any

import numpy as np

import kdist
from kdist.text.blocks import as_texts
from kdist.text.display.style import COLOURS, replace_control_codes
from kdist.text.extraction.pipeline import Extraction, Extractor
from kdist.text.extras import import_extra
from kdist.text.settings import configure
from kdist.text.tokens import Text

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_MAX_WORD_COUNT = 40
_KEYWORD_OFFSET = 0.6
"""How far a word moves towards its keyword, as in many dimensions all are about equidistant."""


def plot_keywords(text: Text, vectors: Any = None, **options: Any) -> Figure:
    """Draw a text's heaviest words in two dimensions, each tied to the keyword that stands for it.

    Args:
        text: One string, or one list of tokens.
        vectors: As in `keywords`.
        **options: As in `keywords`.

    Returns:
        A Matplotlib figure. Save it with `savefig`.

    >>> figure = plot_keywords("Cats and kittens pay no tax.", k=2)
    >>> len(figure.axes[0].texts)
    4
    """
    return draw_keywords(Extractor(configure(vectors, **options))(as_texts([text])))


def draw_keywords(extraction: Extraction) -> Figure:
    """Draw the first text of a block that has keywords."""
    measures = extraction.measures
    if not measures.counts.any():
        raise ValueError("there is nothing to plot: no text has a usable word")
    count = extraction.counts[measures.counts > 0][0]
    terms = np.argsort(-measures.weight[: measures.lengths[0]], kind="stable")[:_MAX_WORD_COUNT]
    terms = terms[~np.isin(measures.get_names(terms), extraction.words[:count])]

    points = measures.table[measures.row[terms]]
    keys = np.stack([extraction.get_point(pick) for pick in extraction.picks[:count]])
    assignments = np.zeros(0, int)
    if len(terms):
        assignments = np.argmin(
            kdist.potential(keys[:, None], points, kernel=measures.settings.kernel), 0
        )
    positions = _compute_layout(
        np.vstack([(1 + _KEYWORD_OFFSET) * keys, points + _KEYWORD_OFFSET * keys[assignments]])
    )

    figure = import_extra("matplotlib.figure", "plot").Figure((9, 6), 120)
    axes = figure.add_axes((0, 0, 1, 1))
    axes.set_axis_off()
    axes.margins(0.12, 0.1)
    style = {"ha": "center", "va": "center", "textcoords": "offset points", "parse_math": False}
    for key, (name, score) in enumerate(
        zip(extraction.words[:count], extraction.scores, strict=False)
    ):
        axes.scatter(*positions[key], 600, COLOURS[key % len(COLOURS)], marker="*", zorder=3)
        box = {"facecolor": "white", "alpha": 0.8, "linewidth": 0, "pad": 1}
        text = f"{replace_control_codes(name)} {score:.0%}"
        axes.annotate(text, positions[key], (0, 20), size=13, weight="bold", bbox=box, **style)
    sizes = 20 + 200 * measures.weight[terms] / measures.weight[: measures.lengths[0]].max()
    for name, position, key, size in zip(
        measures.get_names(terms), positions[len(keys) :], assignments, sizes, strict=True
    ):
        colour = COLOURS[key % len(COLOURS)]
        axes.plot(*np.stack([position, positions[key]]).T, color=colour, alpha=0.25, linewidth=1)
        axes.scatter(*position, size, colour, alpha=0.7, linewidths=0)
        axes.annotate(
            replace_control_codes(name), position, (0, 11), color="#444444", size=9, **style
        )
    _spread_labels(figure, axes.transData, axes.texts, positions[: len(keys)])
    return figure


def _spread_labels(
    figure: Figure, to_pixels: Any, labels: Any, keyword_positions: np.ndarray
) -> None:
    """Move each label in turn to the nearest position that is free and on the page."""
    figure.draw_without_rendering()
    pixels = figure.dpi / 72
    page = figure.bbox.extents
    occupied = [
        np.r_[position_px - 9 * pixels, position_px + 9 * pixels]
        for position_px in to_pixels.transform(keyword_positions)
    ]
    offsets = np.mgrid[-300:301:4, -200:201:4].reshape(2, -1).T
    offsets = offsets[np.argsort(np.hypot(*offsets.T), kind="stable")]
    for label in labels:
        boxes = label.get_window_extent().padded(2).extents + np.tile(offsets, 2) * pixels
        overlap_counts = (boxes[:, :2] < page[:2]).any(1) * 1 + (boxes[:, 2:] > page[2:]).any(1)
        for box in occupied:
            overlap_counts += ((boxes[:, :2] < box[2:]) & (boxes[:, 2:] > box[:2])).all(axis=1)
        label.set_position(label.get_position() + offsets[overlap_counts.argmin()])
        occupied.append(boxes[overlap_counts.argmin()])


def _compute_layout(points: np.ndarray) -> np.ndarray:
    """Return 2-D coordinates whose distances approximate those of the points."""
    if len(points) < 3:
        return np.stack([np.arange(len(points)), np.zeros(len(points))], axis=1)
    scaling = import_extra("sklearn.manifold", "plot").MDS(init="classical_mds", n_init=1)
    return np.asarray(scaling.fit_transform(points.astype(float)))
