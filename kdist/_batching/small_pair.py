"""Pack one small pair of plain arrays directly, as planning slices would cost more than the op."""

from math import isfinite
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Float

from kdist._core.devices import compile_function, is_top_level
from kdist._core.indexing import round_to_power_of_2
from kdist._ops.matvec import compute_means
from kdist._ops.segments import Segments
from kdist.kernels import Kernel, Radial
from kdist.measures import MeasureLike
from kdist.settings import get_default_platform

MAX_LENGTH = 256


def compute_small_pair(kernel: Kernel, x: MeasureLike, y: MeasureLike) -> Any:
    """Return d², or None unless the arguments are small, plain and valid."""
    if not (type(x) is type(y) is np.ndarray and x.ndim == y.ndim == 2 and x.dtype == y.dtype):
        return None
    n, dim = x.shape
    m = len(y)
    dtype = x.dtype
    is_plain = (
        isinstance(kernel, Radial) and kernel.is_builtin and dtype in (np.float32, np.float64)
    )
    is_small = (
        jax.sharding.get_abstract_mesh().empty
        and x.size
        and m
        and dim == y.shape[1]
        and n + m <= MAX_LENGTH
    )
    if not (is_plain and is_small and get_default_platform() == "cpu" and is_top_level()):
        return None
    size = round_to_power_of_2(n + m, 32)
    points = np.empty((size, dim), dtype)
    weights = np.zeros((size, 1), dtype)
    points[:n] = x
    points[n : n + m] = y
    points[n + m :] = x[0]
    weights[:n] = 1 / n
    weights[n : n + m] = -1 / m
    if not 1e-24 < np.vdot(points, points) < 1e30:
        return None
    with jax.enable_x64(dtype == np.float64):
        value = np.asarray(compile_function(_compute_signed)(kernel, points, weights))[()]
    return value if isfinite(value) else None


def _compute_signed(
    kernel: Radial, points: Float[Array, "n d"], weights: Float[Array, "n 1"]
) -> Float[Array, ""]:
    means = compute_means(kernel, Segments.create_dense(points, weights))
    return jnp.maximum(-means[0, 0, 0] / 2, 0)
