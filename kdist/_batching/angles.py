"""Check that a call's kernel and points have the angles that `normalize=True` measures."""

from dataclasses import replace
from typing import Any, ClassVar

import jax.numpy as jnp
import numpy as np
from jaxtyping import Float, Real

from kdist._batching.call import Batch, Call, get_points, with_points
from kdist._batching.precision import compute_squared_norms
from kdist._core.devices import is_remote
from kdist._core.numerics import inner
from kdist._core.types import AnyArray
from kdist.batches import Ragged
from kdist.kernels import Radial

MAX_UNIT_LENGTH = 1.01
"""The greatest length of a unit vector that was rounded to 16 bits."""


class _UnitBall(Radial):
    domain: ClassVar = "of length 1 or less, as normalize=True needs under Energy"

    def contains(self, squared_norms: Float[AnyArray, "..."]) -> Any:
        return squared_norms <= MAX_UNIT_LENGTH**2


def get_offset(call: Call) -> Any:
    """Return the kernel's `offset`, or raise an error if it is known not to hold."""
    kernel: Any = call.kernel
    if (offset := getattr(kernel, "offset", None)) is None:
        raise ValueError(
            "normalize=True needs a Gaussian, Laplace, Geodesic or Energy kernel, or a sum of "
            f"those; got kernel={kernel!r}"
        )
    if kernel.needs_unit_ball and not call.is_traced:
        tables = {id(points): points for points in map(get_points, call.measures.values())}
        is_inside = all(
            _UnitBall().contains(_compute_squared_norms(points)).all() for points in tables.values()
        )
        if not is_inside and (error := replace(call, kernel=_UnitBall()).find_invalid_point()):
            raise error
    return offset


def has_offset(call: Call) -> list[Any]:
    """Tell, for each measure of a traced call, for which of its items the `offset` holds."""

    def check_items(batch: Batch) -> Any:
        points = jnp.asarray(get_points(batch)) * 1.0
        batch = with_points(batch, inner(points, points)[..., None])
        squares, weights = batch.padded() if isinstance(batch, Ragged) else batch
        is_inside = _UnitBall().contains(squares[..., 0]) | (not call.kernel.needs_unit_ball)  # type: ignore[attr-defined]
        return (is_inside if weights is None else is_inside | (weights == 0)).all(axis=-1)

    return list(map(check_items, call.measures.values()))


def _compute_squared_norms(points: Real[Any, "... d"]) -> Any:
    return inner(points, points) if is_remote(points) else compute_squared_norms(np.asarray(points))
