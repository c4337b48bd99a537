"""Each kernel's features along random directions (Lemma 1 and Theorem 1 of the thesis).

With m the mean of a measure's features along one direction, d² = E Σ_b cell_b (m_μ − m_ν)_b².
The features' sums add up over chunks, files and devices.
"""

import math
from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import partial

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.tree_util import Partial
from jaxtyping import Float, Int, PyTree

from kdist._core.devices import get_step_flops
from kdist._core.indexing import ceil_div
from kdist._core.numerics import (
    compute_cosine,
    compute_gram,
    dot,
    inner,
    is_perturbed,
    normalize_rows,
    sum_rows,
)
from kdist._core.sampling import draw_normal, draw_uniform
from kdist._ops.loops import map_blocks, merge_rows, split_rows, sum_terms, take_rows
from kdist.kernels import Gaussian, Geodesic, Kernel, Laplace, is_euclidean
from kdist.settings import get_tile_size


def has_features(kernel: Kernel) -> bool:
    """Tell whether a kernel's d² can be estimated."""
    return is_euclidean(kernel) or type(kernel) in (Geodesic, Gaussian, Laplace)


def require_features(kernel: Kernel) -> None:
    """Refuse a kernel whose d² cannot be estimated."""
    if not has_features(kernel):
        raise ValueError(
            f"only Energy(), Geodesic, Gaussian and Laplace can be estimated, not {kernel!r}: "
            "use the exact form"
        )


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Features:
    """Features along P directions. Every leaf has one row for each.

    Attributes:
        directions: `[P, d]`, unit vectors in orthogonal frames.
        centre: `[P, d]`, the origin, the same for all.
    """

    directions: Array
    centre: Array

    def compute_sums(
        self,
        points: Float[Array, "n d"],
        weights: Float[Array, " n"],
        groups: Int[Array, " n"] | None,
        count: int,
    ) -> Float[Array, "p count b"]:
        """Return sums `[P, count, B]` over each group of points, for `accumulate`."""
        values = self._evaluate(points) * weights[None, :, None]
        if groups is None:
            return sum_rows(values.mT)[:, None]
        by_row = values.transpose(1, 0, 2)
        return jax.ops.segment_sum(by_row, groups, count).transpose(1, 0, 2)

    def _evaluate(self, points: Float[Array, "n d"]) -> Array:
        raise NotImplementedError

    def accumulate(self, sums: Float[Array, "p g b"]) -> Array:
        """Return the weighted sums of the features."""
        return sums

    def accumulate_squares(self, sums: Float[Array, "p g b"], total: Array) -> Array:
        """Return the weighted sums of their squares, given those of them and of the weights."""
        return self.accumulate(sums)  # of indicators

    def get_cell_weights(self) -> Array:
        """Return each feature's weight in d², `[P, 1, B]`."""
        raise NotImplementedError

    def embed(self, points: Float[Array, "n d"]) -> Array:
        """Return the vectors whose mean difference accounts for a shift."""
        return points - self.centre[:1]


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Waves(Features):
    """Under `Gaussian` and `Laplace`: a cosine and a sine, of so many turns for each unit."""

    frequencies: Array
    is_smooth: Array  # Laplace's fastest waves would give the gradient an infinite variance
    importance: Array

    def _evaluate(self, points: Float[Array, "n d"]) -> Array:
        turns = compute_gram(self.directions, self.embed(points)) * self.frequencies[:, None]
        turns = jnp.where(self.is_smooth[:, None], turns, lax.stop_gradient(turns))
        # Where rounding has left no fraction, the phase is a hash of the value.
        bits = lax.bitcast_convert_type(lax.stop_gradient(turns).astype(jnp.float32), jnp.int32)
        is_unresolved = abs(turns) > min(0.1 / jnp.finfo(turns.dtype).eps, 2.0**40)
        turns = jnp.where(is_unresolved, (bits * 0x61C88647).astype(turns.dtype) * 2.0**-32, turns)
        turns -= jnp.round(turns)
        return jnp.stack([compute_cosine(turns), compute_cosine(turns - 0.25)], axis=-1)

    def accumulate_squares(self, sums: Float[Array, "p g b"], total: Array) -> Array:
        return jnp.full_like(sums, 0.5) * total  # each is half of cos² + sin²

    def get_cell_weights(self) -> Array:
        return jnp.tile(self.importance[:, None, None] / 2, (1, 1, 2))


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Thresholds(Features):
    """Under `Energy()`: whether a point's projection lies beyond a threshold, seen from the centre.

    The thresholds are evenly spaced in each doubling of `1 + |projection| / scale`, so an
    outlier costs few of them. Their random `phase` makes the sum over them an unbiased integral.
    """

    scale: Array
    step: Array  # in doublings
    phase: Array
    bins: int = field(metadata={"static": True})

    def compute_sums(
        self,
        points: Float[Array, "n d"],
        weights: Float[Array, " n"],
        groups: Int[Array, " n"] | None,
        count: int,
    ) -> Float[Array, "p count b"]:
        return _sum_weights_smoothly(self, points, weights, groups, count)

    def accumulate(self, sums: Float[Array, "p g b"]) -> Array:
        # Counting from the nearer end keeps the digits of an outlier's small mass.
        half = self.bins // 2
        below = jnp.cumsum(sums[..., :half], -1)
        above = lax.cumsum(sums[..., half:], 2, True)
        return jnp.concatenate([below, above], axis=-1)

    def get_cell_weights(self) -> Array:
        # The middle threshold is counted from both ends, and so weighs half each time.
        half = self.bins // 2
        index = jnp.arange(self.bins, dtype=self.step.dtype)
        positions = index + (index < half) - half
        doublings = (positions[None] - self.phase[:, None]) * self.step[:, None]
        shares = jnp.where((index == half - 1) | (index == half), 0.5, 1)[None]
        exponents = jnp.floor(abs(doublings))
        offsets = self.scale[:, None] * (jnp.exp2(exponents) * (1 + abs(doublings) - exponents) - 1)
        return (shares * self.get_density(offsets) * self.get_spacing(doublings))[:, None]

    def get_density(self, offsets: Array) -> Array | float:
        """Return the measure of the hyperplanes at these distances from the centre."""
        dim = self.directions.shape[1]
        return math.pi**0.5 * math.exp(math.lgamma((dim + 1) / 2) - math.lgamma(dim / 2))

    def project(self, points: Float[Array, "n d"]) -> Array:
        """Return the projections `[P, n]`."""
        return compute_gram(self.directions, self.embed(points))

    def get_signs(self, points: Float[Array, "n d"]) -> Array | None:
        """Return −1 for the points whose indicators are inverted, and else 1; or None for all 1."""
        return None

    def get_spacing(self, doublings: Float[Array, "p n"]) -> Array:
        """Return the gap between thresholds there."""
        return (self.scale * self.step)[:, None] * jnp.exp2(jnp.floor(abs(doublings)))

    def compute_doublings(self, points: Float[Array, "n d"]) -> Array:
        """Return the projections `[P, n]` on the thresholds' scale."""
        along = self.project(points) * (1 / self.scale)[:, None]
        size = _approximate_log2(1 + abs(along))
        return jnp.where(along < 0, -size, size)

    def compute_histograms(
        self, doublings: Float[Array, "p n"], weights: Array, groups: Array | None, count: int
    ) -> Array:
        """Add up weights `[P or 1, n]` between thresholds."""
        positions = doublings * (1 / self.step)[:, None] + (self.phase + self.bins // 2)[:, None]
        rows = jnp.arange(len(doublings), dtype=jnp.int32)[:, None] * count
        rows = rows if groups is None else rows + groups[None]
        # Without the barrier, XLA computes the indices one by one inside the scatter's loop.
        index = lax.optimization_barrier(
            rows * self.bins + jnp.clip(positions.astype(jnp.int32), 0, self.bins - 1)
        )
        empty = jnp.zeros(len(doublings) * count * self.bins, weights.dtype)
        added = empty.at[index].add(weights, mode="promise_in_bounds", wrap_negative_indices=False)
        return added.reshape(len(doublings), count, self.bins)


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Hemispheres(Thresholds):
    """Under `Geodesic`: whether a unit vector lies beyond each of a fan of hyperplanes.

    The fan turns from the centre towards a direction, which is given in the d − 1 coordinates of
    the tangent space. A hyperplane at the angle α has the threshold tan α / (1 + |tan α|).
    """

    def embed(self, points: Float[Array, "n d"]) -> Array:
        centre = self.centre[0]
        normal = centre.at[0].add(jnp.where(centre[0] < 0, -1, 1))  # of Householder's reflection
        offsets = points - centre[None]
        return (offsets - dot(offsets, normal / abs(normal[0]))[:, None] * normal[None])[:, 1:]

    def project(self, points: Float[Array, "n d"]) -> Array:
        along = super().project(points)
        heights = abs(dot(points, self.centre[0]))
        return along * self.get_signs(points)[None] / (abs(along) + heights[None] + 1e-15)

    def get_signs(self, points: Float[Array, "n d"]) -> Array:
        return jnp.where(dot(points, self.centre[0]) < 0, -1, 1).astype(points.dtype)

    def get_density(self, offsets: Array) -> Array:
        dim = self.directions.shape[1] + 1
        rest = jnp.maximum(1 - offsets, 1e-6)
        density = jnp.exp(-dim / 2 * jnp.log1p((offsets / rest) ** 2)) / rest**2
        return jnp.where(offsets < 1, super().get_density(offsets) * density, 0)


def _approximate_log2(values: Array) -> Array:
    """Return log₂ at powers of two, and straight lines between them: a float's own bits."""
    bits = lax.bitcast_convert_type(values.astype(jnp.float32), jnp.int32)
    return (bits - (127 << 23)).astype(values.dtype) * 2.0**-23


def _sum_weights(
    features: Thresholds,
    points: Float[Array, "n d"],
    weights: Array,
    groups: Array | None,
    count: int,
) -> Array:
    doublings = features.compute_doublings(points)
    signs = features.get_signs(points)
    if signs is None:
        return features.compute_histograms(doublings, weights[None], groups, count)
    # An inverted indicator is 1 minus the plain one, and the end bins count for all thresholds.
    inverted = jnp.where(signs < 0, weights, 0)
    totals = (
        inverted.sum()[None] if groups is None else jax.ops.segment_sum(inverted, groups, count)
    )
    ends = jnp.zeros(features.bins, weights.dtype).at[jnp.array([0, -1])].set(1)
    sums = features.compute_histograms(doublings, (signs * weights)[None], groups, count)
    return sums + totals[None, :, None] * ends[None, None]


_sum_weights_smoothly = jax.custom_jvp(_sum_weights, nondiff_argnums=(4,))


@partial(_sum_weights_smoothly.defjvp, symbolic_zeros=True)
def _(count: int, primals: PyTree, tangents: PyTree) -> tuple[Array, Array]:
    # A point that moves carries its weight over the thresholds on either side, half over each.
    (features, points, weights, groups), (_, point_tangents, weight_tangents, _) = primals, tangents
    fixed = lax.stop_gradient(points)
    value = _sum_weights_smoothly(*primals, count)
    tangent = jnp.zeros_like(value)
    if is_perturbed(weight_tangents):
        tangent += _sum_weights(features, fixed, weight_tangents, groups, count)
    if is_perturbed(point_tangents):
        doublings = features.compute_doublings(fixed)
        signs = features.get_signs(fixed)
        flows = (
            (weights if signs is None else signs * weights)[None]
            / features.get_spacing(doublings)
            / 2
        )
        flows *= jax.jvp(features.project, (points,), (point_tangents,))[1]
        moved = features.compute_histograms(doublings, flows, groups, count)
        tangent += jnp.roll(moved, 1, -1) - jnp.roll(moved, -1, -1)
    return value, tangent


def prepare_points(kernel: Kernel, points: Float[Array, "n d"]) -> Array:
    """Return the points as the features take them: for `Geodesic`, on a sphere."""
    if not isinstance(kernel, Geodesic):
        return points
    return normalize_rows(jnp.pad(points, ((0, 0), (0, int(points.shape[1] == 1)))))


@partial(jax.jit, static_argnums=(4, 5))
def draw_features(
    kernel: Kernel, key: Array, sample: Array, get_radius: Partial, count: int, bins: int
) -> Features:
    """Draw `count` directions' features, suited to a `sample` of the points, or of NaNs.

    `get_radius(centre)` is the greatest distance of any point from a centre.
    """
    sample, dtype = lax.stop_gradient(sample), sample.dtype
    is_spherical = isinstance(kernel, Geodesic)
    dim = sample.shape[1] - is_spherical
    size = min(dim, count)
    normal = draw_normal(key, 0, (ceil_div(count, size), dim, size), dtype)
    directions = jnp.linalg.qr(normal)[0].transpose(0, 2, 1).reshape(-1, dim)[:count]
    centre = jnp.nanquantile(sample, 0.5, axis=0, method="lower")
    if is_spherical:
        centre = normalize_rows(jnp.where(inner(centre, centre) > 1e-12, centre, 1))
    common = directions, jnp.tile(centre, (count, 1))
    radii = jnp.sqrt(inner(sample - centre[None], sample - centre[None]))
    typical = jnp.nan_to_num(jnp.nanmedian(jnp.where(radii > 0, radii, jnp.nan)))
    if isinstance(kernel, Gaussian | Laplace):
        return Waves(*common, *_draw_frequencies(kernel, key, count, dim, typical))
    max_radius = jnp.minimum(lax.stop_gradient(get_radius(centre)), 1 if is_spherical else jnp.inf)
    scale = jnp.where(typical > 0, typical, jnp.where(max_radius > 0, max_radius, 1)) / dim**0.5
    step = _approximate_log2(2 + max_radius / scale) / (bins // 2 - 3)
    phase = draw_uniform(key, 4, jnp.arange(count), dtype)
    scales, steps = jnp.full(count, scale), jnp.full(count, step)
    return (Hemispheres if is_spherical else Thresholds)(*common, scales, steps, phase, bins)


def _draw_frequencies(
    kernel: Gaussian | Laplace, key: Array, count: int, dim: int, radius: Array
) -> tuple[Array, Array, Array]:
    """Return the last three fields of `Waves`, for points at a typical `radius` from the centre.

    A narrow kernel would seldom draw the low frequencies at which such points differ. So half of
    the draws are lowered, and all are weighted by importance.
    """
    draws = draw_normal(key, 1, (count, dim + 1), radius.dtype)
    ratio = radius / lax.stop_gradient(kernel.scale).astype(radius.dtype)
    # The logarithm of the factor of the precision, in four equally likely components.
    logs = jnp.log1p(jnp.minimum(2 * ratio**2 / dim, 1e12)) * jnp.array([0, 0, 0.5, 1], ratio.dtype)
    components = (4 * draw_uniform(key, 5, jnp.arange(count), ratio.dtype)).astype(jnp.int32)
    squares = inner(draws[:, 1:], draws[:, 1:]) * jnp.exp(-logs[components])
    densities = jnp.exp((dim * logs[None] - squares[:, None] * jnp.expm1(logs)[None]) / 2)
    divisors = abs(draws[:, 0]) + 1e-6 if isinstance(kernel, Laplace) else jnp.ones_like(squares)
    frequencies = jnp.sqrt(squares) / (2 * math.pi * kernel.scale * divisors)
    return frequencies.astype(ratio.dtype), divisors > 0.1, 1 / densities.mean(axis=1)


def compute_max_radius(point_sets: Iterable[Array], centre: Array) -> Array:
    """Return the greatest distance from the centre to a point of any set."""
    offsets = (points - centre[None] for points in point_sets)
    return jnp.sqrt(jnp.stack([inner(offset, offset).max() for offset in offsets]).max())


def compute_mean_and_error(values: Array, dim: int) -> tuple[Array, Array]:
    """Return the mean of one value for each direction, and its standard error."""
    # A frame's values offset each other. With few frames that goes uncounted, to the safe side.
    size = dim if len(values) >= 16 * dim else 1
    means = values[: len(values) // size * size].reshape(-1, size).mean(axis=1)
    scale = jnp.maximum(abs(means).max(), 1e-30)  # whose square may overflow
    return means.mean(), lax.stop_gradient(
        scale * jnp.std(means / scale, ddof=1) / len(means) ** 0.5
    )


def sum_features(
    features: Features,
    points: Float[Array, "n d"],
    weights: Float[Array, " n"],
    groups: Int[Array, " n"] | None = None,
    count: int = 1,
) -> Float[Array, "p count b"]:
    """Return `features.compute_sums` for any number of points, with directions over a mesh."""
    size, dim = points.shape
    direction_count = len(features.directions)
    tile_size = get_tile_size()
    block_count = ceil_div(direction_count, max(tile_size // 32, min(dim // 4, 128)))
    entry_count = size * ceil_div(direction_count, block_count)
    chunk_count = ceil_div(entry_count, tile_size**2 // 4 * (1 + count // 16))
    labels = split_rows((weights, groups), chunk_count, mode="constant")
    function = Partial(_ChunkSum(count), (split_rows(points, chunk_count), *labels))
    flop_count = min(128 * entry_count, get_step_flops())
    sums = map_blocks(function, split_rows(features, block_count), flop_count)
    return merge_rows(sums, direction_count)


@dataclass(frozen=True)
class _ChunkSum:
    """Sums the features of all chunks, in `group_count` groups. Equal ones share compiled code."""

    group_count: int

    def __call__(self, chunks: PyTree, features: Features) -> Array:
        return sum_terms(Partial(self._sum_chunk, chunks, features), len(chunks[0]))

    def _sum_chunk(self, chunks: PyTree, features: Features, index: Int[Array, ""]) -> Array:
        points, weights, groups = take_rows(chunks, index)
        return features.compute_sums(points, weights, groups, self.group_count)
