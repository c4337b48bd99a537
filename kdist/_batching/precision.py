"""Select float32 or float64 for each item on the host, from its coordinate range.

Rounding a point to float32 moves it by 6e-8 of its distance from the origin. So wide points are
first measured from one of their own. An item whose detail is still too fine relative to its extent,
as with an outlier, needs float64.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Bool, Float, Real

from kdist._core.numerics import is_in_range
from kdist._core.types import AnyArray, Namespace
from kdist.kernels import BaseKernel

OUTLIER_RATIO = 2**8
"""In float32, the maximum ratio of an item's extent to that of a quarter of its points."""


class MaskedPoints(NamedTuple):
    """The points of s items, whose padding repeats a point, and which rows are not padding."""

    values: Real[np.ndarray, "s n d"]
    mask: Bool[np.ndarray, "s n"]


def compute_squared_norms(points: Real[np.ndarray, "... d"]) -> Float[np.ndarray, "..."]:
    """Return the squared length of each row."""
    points = points if points.dtype.kind == "f" and points.itemsize > 2 else points.astype(float)
    return np.asarray(np.einsum("...i,...i->...", points, points))


def normalize_rows(points: Real[np.ndarray, "... d"]) -> Float[np.ndarray, "... d"]:
    """Scale rows to length 1."""
    return np.asarray(points / np.sqrt(compute_squared_norms(points))[..., None])


def is_computable(kernel: BaseKernel, points: Float[np.ndarray, "s n d"]) -> Bool[np.ndarray, " s"]:
    """Tell which items lie in the kernel's domain and in the range of their type."""
    norms = compute_squared_norms(points)
    is_valid = (is_in_range(norms) & kernel.contains(norms)).all(axis=-1)
    if (underflows := norms.max(axis=-1) < float(np.finfo(norms.dtype).tiny) ** 0.8).any():
        is_valid[underflows] &= ~points[underflows].any(axis=(-2, -1))
    return np.asarray(is_valid)


def choose_origins(points: MaskedPoints) -> Real[np.ndarray, "s 1 d"]:
    """Return a central point of each item: the median of three of its rows."""
    ranks = np.cumsum(points.mask, axis=1)
    targets = ranks[:, -1:] * np.array([1, 3, 5]) // 6
    rows = (ranks[:, None] <= targets[..., None]).sum(axis=2)
    a, b, c = points.values[np.arange(len(rows))[:, None], rows].transpose(1, 0, 2)[:, :, None]
    return np.asarray(np.maximum(np.minimum(a, b), np.minimum(np.maximum(a, b), c)))


def subtract_origin(
    points: Real[AnyArray, "... d"], origin: Real[AnyArray, "... d"], xp: Namespace = np
) -> Any:
    """Return `points − origin` as floats, exactly where both are long integers and close."""
    if points.dtype != origin.dtype or points.dtype.kind not in "iu":
        return points - origin if points.dtype.kind == "f" else points.astype(float) - origin
    gaps = (xp.maximum(points, origin) - xp.minimum(points, origin)).astype(f"u{points.itemsize}")
    return xp.where(points < origin, -1, 1) * gaps.astype(float)


def detect_outliers(
    parts: Sequence[MaskedPoints],
) -> tuple[Bool[np.ndarray, " s"], Float[np.ndarray, " s"]]:
    """Tell which items have outliers, and return their squared extents.

    The `parts` are measured from `choose_origins`. A part of one item is shared by all.
    """
    squares = [compute_squared_norms(values) * mask for values, mask in parts]
    extents = np.max(np.broadcast_arrays(*(radii.max(axis=1) for radii in squares)), axis=0)
    result = np.zeros(len(extents), bool)
    for (values, mask), radii in zip(parts, squares, strict=True):
        if len(radii) < len(extents):
            quartile = np.quantile(radii[radii > 0], 0.25) if radii.any() else np.inf
            result |= extents > OUTLIER_RATIO**2 * quartile
            continue
        min_counts = np.maximum((radii > 0).sum(axis=1) / 4, 1)
        result |= _count_close(radii, extents) >= min_counts
        # The fine detail may also lie around the farthest point, as timestamps do among zeros.
        is_on_rim = radii > extents[:, None] * (1 - 2 / OUTLIER_RATIO)
        if len(items := np.flatnonzero(is_on_rim.sum(axis=1) > min_counts)):
            offsets = values[items] - values[items, radii[items].argmax(axis=1), None]
            counts = _count_close(compute_squared_norms(offsets) * mask[items], extents[items])
            result[items] |= counts >= min_counts[items]
    return result, extents


def _count_close(squares: Float[np.ndarray, "s n"], extents: Float[np.ndarray, " s"]) -> np.ndarray:
    return np.asarray(((squares > 0) & (squares * OUTLIER_RATIO**2 < extents[:, None])).sum(axis=1))


def has_outliers(points: Real[np.ndarray, "n d"]) -> bool:
    """Tell whether one set of points has outliers, or is beyond the range of float32."""
    item = MaskedPoints(points[None], np.ones((1, len(points)), bool))
    offsets = subtract_origin(item.values, choose_origins(item))
    result, extents = detect_outliers([MaskedPoints(offsets, item.mask)])
    return bool(result[0] or not 1e-30 < extents[0] < 1e30)
