"""When ‖x‖² + ‖y‖² − 2x·y has lost too many digits, and the origins from which that is rare.

A centre is typical if the mean of h is not far below h at the points' distance from it. Then an
entry's error need only be small relative to that distance, and not to the entry itself.
"""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jaxtyping import Float, Int, UInt32

from kdist._core.numerics import inner, is_traced, take_largest
from kdist._core.sampling import draw_uniform
from kdist._ops.problem import Problem
from kdist._ops.segments import Segments, gather
from kdist.kernels import BaseKernel, Geodesic, Laplace, Poincare, is_euclidean

THRESHOLD, STEADY_THRESHOLD = 2**-6, 2**-10
"""From a typical centre, an entry has cancelled if r² is below such a fraction of ‖x‖² + ‖y‖².

The second is for a kernel that grows steadily.
"""

MIN_SQUARED_CHORD = 2**-14
"""Between closer unit vectors, the rounding of their coordinates would show."""

MIN_TYPICAL_RATIO = 1 / 3
"""A centre is typical for a row whose mean of h reaches this fraction of its h to the centre."""

MEDIAN_SAMPLE_SIZE = 128


@jax.jit
def compute_fingerprints(points: Float[Array, "n d"]) -> UInt32[Array, " n"]:
    """Hash the bits of each row, to tell duplicates from nearly equal points."""
    points = lax.stop_gradient(points)
    bits = lax.bitcast_convert_type(jnp.where(points == 0, 0, points), jnp.uint32)
    bits = bits.reshape(len(points), -1)
    odd = np.random.default_rng(0).integers(2**32, size=(2, 1, bits.shape[1]), dtype=np.uint32) | 1
    mixed = (bits ^ (bits >> 15)) * odd[0]
    mixed ^= mixed >> 16
    # XLA runs a reduction of two operands as one loop. It would store the terms of a plain sum.
    total, parity = lax.reduce(
        (mixed * odd[1], mixed), (np.uint32(0),) * 2, lambda a, b: (a[0] + b[0], a[1] ^ b[1]), [1]
    )
    return total + (parity >> 16)


def get_threshold(kernel: BaseKernel, dim: int, *, is_typical: bool) -> float:
    """Return the cancellation threshold, from a typical centre or from any."""
    growth = min(max(dim / 64, 1), 16) ** 0.5  # long products round more
    if is_typical:
        return growth * (STEADY_THRESHOLD if _is_steady(kernel) else THRESHOLD)
    # Each entry must meet the bound by itself, even the worst of millions. A root halves its error.
    has_root = is_euclidean(kernel) or isinstance(kernel, Geodesic | Laplace | Poincare)
    return THRESHOLD * max(growth, min(dim / 4, 16) ** 0.5 / (2 if has_root else 1))


def get_margin(kernel: BaseKernel) -> Float[Array, ""] | None:
    """Return what r² gains against the threshold from a typical centre, if h is smooth in r²."""
    return None if kernel.smoothing is None else jnp.square(kernel.smoothing) / 2


def gains_from_typical_centre(kernel: BaseKernel) -> bool:
    """Tell whether fewer entries count as cancelled from a typical centre."""
    return _is_steady(kernel) or kernel.smoothing is not None


def _is_steady(kernel: BaseKernel) -> bool:
    return not is_traced(kernel.resolution) and kernel.resolution == math.inf


class Centres(NamedTuple):
    """The origin of each segment's coordinates, and whether it is known to be typical."""

    table: Float[Array, "v d"]
    rows: Int[Array, " s"]
    is_typical: bool

    def gather(self, segment_ids: Int[Array, " n"]) -> Float[Array, "n d"]:
        """Return the origins of these segments."""
        return gather(self.table, gather(self.rows, segment_ids))

    def gather_for_blocks(
        self, problem: Problem, segment_ids: Int[Array, " b"], starts: Int[Array, " b"]
    ) -> Float[Array, "b d"]:
        """Return the origins of the blocks of rows that begin at the entries `starts`."""
        if problem.y is not None or self.is_typical:
            return self.gather(segment_ids)
        # A short last block on the diagonal may be far from its segment's first point.
        return gather(problem.x.table, gather(problem.x.rows, starts))


def choose_centres(x: Segments, y: Segments) -> Centres:
    """Choose each segment's first point of y; between two long sets, about its geometric median."""
    if len(y) > 1 or min(x.layout.size, y.layout.size) <= 512:
        return Centres(y.table, gather(y.rows, y.layout.starts), is_typical=False)
    # Every share of a product repeats this, so it takes a priority sample (Duffield et al., 2007).
    weights = y.layout.clear_padding(abs(y.weights).sum(axis=1))
    indices = jnp.arange(len(weights), dtype=jnp.uint32)
    noise = 1 - draw_uniform(jnp.zeros(2, jnp.uint32), 0, indices, weights.dtype)
    priorities, entries = take_largest(weights / noise, MEDIAN_SAMPLE_SIZE)
    points = gather(y.table, gather(y.rows, entries))
    masses = jnp.maximum(gather(weights, entries), priorities[-1])

    def update_median(step: Array, centre: Array) -> Array:  # Weiszfeld's, from the mean
        radii = jnp.sqrt(inner(points - centre, points - centre))
        factors = masses / jnp.where((step > 0) & (radii > 0), radii, 1)
        mean = (factors[:, None] * points).sum(axis=0, keepdims=True) / factors.sum()
        return jnp.where(jnp.isfinite(mean), mean, centre)

    centre = lax.fori_loop(0, 4, update_median, points[:1])
    return Centres(centre, jnp.zeros(1, jnp.int32), is_typical=True)
