"""Features of points whose inner products estimate c − h, the kernel of `normalize=True`.

On unit vectors with t = x·y, c − h of `Energy` and `Geodesic` is a power series in t. Its linear
term takes the coordinates. Only the remainder takes random features, whose noise is then small.
"""

import math
from collections.abc import Iterator
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Float

from kdist._core.indexing import ceil_div
from kdist._core.numerics import dot, is_traced
from kdist._core.types import AnyArray, Namespace
from kdist.kernels import Energy, Gaussian, Geodesic, Kernel, Laplace, Sum

MAX_LENGTH_ERROR = 0.01
"""How far from 1 the length of a unit vector may be, as when it was rounded to 16 bits."""


class Term(NamedTuple):
    """The random features of one kernel of a sum: functions of a point's normal projections."""

    kernel: Kernel
    factor: float
    directions: Float[np.ndarray, "d p"]
    frequencies: Float[np.ndarray, " p"]

    def evaluate(self, xp: Namespace, points: AnyArray, units: AnyArray) -> list[Any]:
        """Return two arrays `[n, p]`, whose squares have the mean sum `factor`²."""
        is_spherical = isinstance(self.kernel, Energy | Geodesic)
        phases = _multiply(
            xp, units if is_spherical else points, self.directions * self.frequencies
        )
        if isinstance(self.kernel, Geodesic):
            remainder = (xp.sign(phases) - (2 / math.pi) ** 0.5 * phases) / (1 - 2 / math.pi) ** 0.5
            return [self.factor * remainder]
        if not is_spherical:
            return [self.factor * xp.cos(phases), self.factor * xp.sin(phases)]
        # exp(iωu), less its constant and linear parts under the normal distribution of u.
        means = np.exp(-(self.frequencies**2) / 2).astype(phases.dtype)
        factors = (self.factor / _compute_remainder(self.frequencies**2) ** 0.5).astype(
            phases.dtype
        )
        return [factors * (xp.cos(phases) - means), factors * (xp.sin(phases) - means * phases)]


class FeatureMap(NamedTuple):
    """A linear map of the unit vectors, and the terms' random features."""

    linear: Float[np.ndarray, "d l"]
    terms: tuple[Term, ...]
    dim: int
    needs_unit_vectors: bool

    def evaluate(self, xp: Namespace, points: Float[AnyArray, "n d"]) -> Any:
        """Return the features `[n, dim]`, which are NaN for a point outside the domain."""
        lengths = xp.sqrt((points * points).sum(axis=1, keepdims=True) + 1e-37)
        units = points / lengths
        if self.needs_unit_vectors:
            units = xp.where(abs(lengths - 1) <= MAX_LENGTH_ERROR, units, xp.nan)
        parts = [_multiply(xp, units, self.linear)]
        parts += [part for term in self.terms for part in term.evaluate(xp, points, units)]
        padding = xp.zeros((len(points), self.dim - sum(p.shape[1] for p in parts)), points.dtype)
        return xp.concatenate([*parts, padding], axis=1)


def has_feature_map(kernel: Kernel) -> bool:
    """Tell whether `draw_feature_map` takes a kernel."""
    kinds = {type(term) for term, _ in _expand_sum(kernel, 1.0)}
    return kinds <= {Energy, Gaussian, Geodesic, Laplace} and not is_traced(kernel)


@lru_cache(maxsize=8)
def draw_feature_map(kernel: Kernel, point_dim: int, dim: int, seed: tuple[int, ...]) -> FeatureMap:
    """Divide `dim` features among the terms of a kernel, by their shares of c."""
    # Users store the vectors, and only this generator's stream is the same in every NumPy.
    generator = np.random.RandomState(seed)
    kernels, factors = zip(*_expand_sum(kernel, 1.0), strict=True)
    slopes = np.array(list(map(_get_slope, kernels))) * factors
    masses = np.array([term.offset for term in kernels]) * factors - slopes
    masses[masses < 1e-9 * (slopes + masses)] = 0
    max_linear_dim = 3 * dim // 4 if masses.any() else dim
    linear_dim = min(point_dim, max_linear_dim) if slopes.any() else 0
    pair_counts = (masses / max(masses.sum(), 1e-300) * ((dim - linear_dim) // 2)).astype(int)
    if not (linear_dim or pair_counts.any()):
        raise ValueError(f"dim={dim} is too small for kernel={kernel!r}")
    linear = _draw_frames(generator, point_dim, linear_dim)
    linear *= (slopes.sum() * point_dim / max(linear_dim, 1)) ** 0.5
    terms = []
    for term, mass, count in zip(kernels, masses.tolist(), pair_counts.tolist(), strict=True):
        if count := count * (2 if isinstance(term, Geodesic) else 1):
            lengths = np.sqrt(generator.chisquare(point_dim, count))
            directions = _draw_frames(generator, point_dim, count) * lengths
            terms.append(
                Term(term, (mass / count) ** 0.5, directions, _get_frequencies(term, count))
            )
    needs_unit_vectors = any(isinstance(term, Energy) for term in kernels)
    return FeatureMap(linear, tuple(terms), dim, needs_unit_vectors)


def _expand_sum(kernel: Kernel, factor: float) -> Iterator[tuple[Any, float]]:
    if isinstance(kernel, Sum):
        for term in kernel.terms:
            yield from _expand_sum(term, factor * kernel.factor)
    else:
        yield kernel, factor


def _get_slope(kernel: Kernel) -> float:
    """Return the coefficient of t that the coordinates account for."""
    if isinstance(kernel, Energy):
        return float(kernel.alpha * (kernel.a**2 + 2) ** (kernel.alpha / 2 - 1))
    return float(isinstance(kernel, Geodesic))


def _get_frequencies(kernel: Any, count: int) -> Float[np.ndarray, " count"]:
    """Return quantiles of the ω in which the kernel is a mixture of exp(−ω²r²/2)."""
    from scipy.special import ndtri

    levels = (np.arange(count) + 0.5) / count
    if isinstance(kernel, Laplace):
        return np.asarray(1 / (kernel.scale * ndtri((1 + levels) / 2)))
    if not isinstance(kernel, Energy):
        return np.full(count, 1 / getattr(kernel, "scale", 1))
    squares = np.geomspace(0.02, 1e30, 4096)  # below which the remainder cancels in float32
    density = squares ** (-kernel.alpha / 2) * np.exp(-(kernel.a**2) * (squares - 0.02) / 2)
    cumulative = np.cumsum(density * _compute_remainder(squares))
    return np.sqrt(np.minimum(np.interp(levels * cumulative[-1], cumulative, squares), 1e6))


def _compute_remainder(squares: Float[np.ndarray, " p"]) -> np.ndarray:
    """Return the share of exp(−ω²(1 − t)) at t = 1 that is beyond its linear term, given ω²."""
    return np.asarray(-np.expm1(-squares) - squares * np.exp(-squares))


def _draw_frames(generator: np.random.RandomState, dim: int, count: int) -> np.ndarray:
    """Return `count` random unit columns, of which each `dim` are orthogonal."""
    size = max(min(dim, count), 1)
    frames, triangles = np.linalg.qr(generator.normal(size=(ceil_div(count, size), dim, size)))
    frames *= np.sign(np.diagonal(triangles, axis1=1, axis2=2))[:, None]
    return np.asarray(frames.transpose(1, 0, 2).reshape(dim, -1)[:, :count])


def _multiply(xp: Namespace, points: Any, matrix: np.ndarray) -> Any:
    matrix = matrix.astype(points.dtype)
    return points @ matrix if xp is np else dot(points, xp.asarray(matrix))
