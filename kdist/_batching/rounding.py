"""Round points to the working type: by slices on the host, or whole for a device."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import DTypeLike
from jaxtyping import Bool, Float, Real

from kdist._batching import precision
from kdist._batching.call import Batch, Call, get_batch_shape, get_points, is_wide, with_points
from kdist._batching.packing import allocate_aligned
from kdist._batching.precision import MaskedPoints
from kdist._core.numerics import find_first_minimum, is_traced
from kdist.batches import Ragged
from kdist.kernels import BaseKernel, Geodesic, Radial
from kdist.measures import Measure

MAX_EXTENT_RATIO = 64
"""Rounding is harmless if the kernel's mean and its resolution exceed the extent over this."""


class Rounded(NamedTuple):
    """The points of s items in the working type.

    Attributes:
        is_valid: Which items lie in the kernel's domain and suit that type. The points of the
            others are replaced.
        squared_extents: The largest squared norm in each item, or None if no digit was lost.
        origins: What was subtracted from each item, if anything.
    """

    points: list[Float[np.ndarray, "#s _ d"]]
    is_valid: Bool[np.ndarray, " s"]
    squared_extents: Float[np.ndarray, " s"] | None
    origins: Real[np.ndarray, "#s 1 d"] | None


def may_use_float32(call: Call) -> bool:
    """Tell whether the points fit float32, or the kernel may be too coarse to show a rounding."""
    kernel = call.kernel
    return not call.is_wide or (isinstance(kernel, Radial | Geodesic) and kernel.resolution > 0)


def round_points(
    kernel: BaseKernel,
    parts: Sequence[MaskedPoints],
    dtype: DTypeLike,
    *,
    rejects_outliers: bool,
    is_shared: bool = False,
) -> Rounded:
    """Round the parts of some items. If `is_shared`, any few rows may make an item.

    Wide items with outliers never suit float32; if `rejects_outliers`, no others with them do.
    """
    values = [part.values for part in parts]
    extents = None
    origins = None
    is_valid = np.ones(max(map(len, values)), bool)
    is_lossy = any(is_wide(array.dtype) and array.dtype != dtype for array in values)
    if is_lossy or (rejects_outliers and dtype == np.float32):
        pooled = parts
        if len(set(map(len, values))) == 1 < len(parts):  # all of an item's points count alike
            pooled = [MaskedPoints(*(np.hstack(arrays) for arrays in zip(*parts, strict=True)))]
        centres = precision.choose_origins(min(pooled, key=lambda part: len(part.mask)))
        shifted = [MaskedPoints(precision.subtract_origin(x, centres), mask) for x, mask in pooled]
        if is_lossy and isinstance(kernel, Radial):
            origins = centres
            values = [part.values for part in shifted]
            if pooled is not parts:
                values = np.split(values[0], np.cumsum([m.shape[1] for _, m in parts[:-1]]), axis=1)
        if dtype == np.float32:
            has_outliers, extents = precision.detect_outliers(shifted)
            is_valid &= ~has_outliers
            if is_lossy:
                is_valid &= _is_resolved(kernel, pooled[0], extents)
            # The rounding error of an angle is that of a unit vector.
            extents = np.where(isinstance(kernel, Radial), extents, 1).astype(np.float32)
    results = []
    for array in values:
        result = array
        if array.dtype != dtype:
            result = allocate_aligned(array.shape, dtype)
            result[:] = array
        items = result.swapaxes(0, 1) if is_shared else result
        is_computable = precision.is_computable(kernel, items)
        is_valid &= is_computable.all() if is_shared else is_computable
        if not (is_shared or is_computable.all()):
            result[~is_computable] = 0.5 / result.shape[2]
        results.append(result)
    return Rounded(results, is_valid, extents if is_lossy else None, origins)


def _is_resolved(
    kernel: BaseKernel, points: MaskedPoints, squared_extents: Float[np.ndarray, " s"]
) -> Any:
    """Tell for which items the kernel is too coarse to show the rounding of the points."""
    if isinstance(kernel, Radial):
        is_in_range = (squared_extents > 1e-30) | (squared_extents == 0)
        return is_in_range & (squared_extents <= (MAX_EXTENT_RATIO * kernel.resolution) ** 2)
    # Under `Geodesic` the directions cannot be shifted, so they must differ.
    units = precision.normalize_rows(points.values.astype(float))
    is_apart = np.einsum("ijk,ik->ij", units, units[:, 0]) < 0.99
    return 2 * is_apart.sum(axis=1, where=points.mask) >= points.mask.sum(axis=1)


def round_batches(call: Call) -> tuple[list[Any], Any]:
    """Return a call's batches in JAX's floats, and the origin of wide points, if any."""
    dtype = np.float64 if call.requires_float64 else np.float32
    batches = [*call.measures.values()]
    arrays = {id(get_points(batch)): get_points(batch) for batch in batches}
    origin = None
    lossy = [b for b in batches if is_wide(get_points(b).dtype) and get_points(b).dtype != dtype]
    if lossy and isinstance(call.kernel, Radial):
        by_item = all(type(b) is Measure and get_batch_shape(b) == call.shape for b in batches)
        origin = _choose_origin(lossy[0], by_item)
        if any(isinstance(x, jax.Array) and x.dtype != origin.dtype for x in arrays.values()):
            origin = origin.astype(dtype)  # so that it is the same number for all
        for key, points in arrays.items():
            xp = jnp if isinstance(points, jax.Array) or isinstance(origin, jax.Array) else np
            arrays[key] = precision.subtract_origin(points, origin, xp)
    arrays = {key: points.astype(dtype) for key, points in arrays.items()}

    def convert(batch: Batch) -> Batch:
        points = arrays[id(get_points(batch))]
        weights = batch.weights
        if isinstance(batch, Measure) and isinstance(weights, np.ndarray):
            # Likelihoods may lie beyond the range of float32.
            return Measure(points, (weights / weights.max(axis=-1, keepdims=True)).astype(dtype))
        return with_points(batch, points)

    return list(map(convert, batches)), origin


def _choose_origin(batch: Batch, by_item: bool) -> Any:
    """Return a point of positive weight from each item `[..., 1, d]`, or one for all `[1, d]`."""
    if isinstance(batch, Ragged):
        batch = Measure(batch.table, None) if is_traced((batch.rows, batch.lengths)) else batch[0]
    points, weights = batch
    if not by_item:
        points, weights = (a if a is None else a[(0,) * (points.ndim - 2)] for a in batch)
    if isinstance(points, jax.Array):
        heaviest = 0 if weights is None else find_first_minimum(-lax.stop_gradient(weights * 1.0))
        rows = jnp.broadcast_to(heaviest, points.shape[:-2])[..., None, None]
        return jnp.take_along_axis(points, rows, axis=-2)
    mask = np.isfinite(points).all(axis=-1)
    if weights is not None and not is_traced(weights):
        mask &= np.asarray(weights) > 0
    mask[..., 0] |= ~mask.any(axis=-1)
    items = MaskedPoints(points.reshape(-1, *points.shape[-2:]), mask.reshape(-1, mask.shape[-1]))
    return precision.choose_origins(items).reshape(*points.shape[:-2], 1, -1)
