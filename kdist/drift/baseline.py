"""A detector's reference on the host: its origin and precision, and the test of a window."""

from typing import Any, NamedTuple

import jax
import numpy as np
from jaxtyping import Float, Real

from kdist._batching import precision
from kdist._batching.buckets import round_coarsely, round_finely
from kdist._batching.call import Call
from kdist._core.devices import Placement, compile_function
from kdist._core.indexing import ceil_div
from kdist._core.kernel_forms import as_kernel, is_dissimilarity
from kdist._solvers.columns import fit_columns
from kdist._solvers.drift import get_null_factor, process_reference, score_window, simulate_windows
from kdist._solvers.maximum import Ranking, fit_scales, list_kernels, rank_statistics
from kdist.kernels import Energy, Kernel, Radial
from kdist.measures import Measure
from kdist.potentials import witness
from kdist.significance import run_test

MIN_REUSED_SIZE, MAX_REUSED_WINDOW = 500, 1024
"""A smaller reference or a larger window takes a permutation test, as does one over a quarter."""

MAX_WITNESS_SIZE = 4096

MAX_EXTENT_RATIO, MAX_MEDIAN_RATIO = 2**12, 2**30
"""Coordinates are clipped at these multiples of the reference's largest and median extents.

The sums of farther rows would round away the others, in float32 and in float64.
"""


class WindowTest(NamedTuple):
    """The result for one window.

    Attributes:
        terms: What each row adds to the statistic with the highest score, up to a constant.
    """

    kernels: list[Any]
    ranking: Ranking
    squared_distance: Any
    terms: Float[np.ndarray, " m"]


class Baseline:
    """The points of a reference, processed once, with the null distributions used so far.

    Attributes:
        widths: Those of the columns that are tested by themselves.
        kernels: The terms of `kernel`, with the scales that "auto" has fitted.
    """

    def __init__(
        self,
        points: Real[np.ndarray, "n d"],
        kernel: Kernel,
        widths: tuple[int, ...],
        key: Any,
        permutations: int,
    ) -> None:
        self.points, self.kernel, self.widths = points, kernel, widths
        self.key, self.permutations = key, permutations
        self._nulls: dict[int, Any] = {}
        self._origin = np.zeros_like(points[:1])
        self._limit = np.inf
        offsets = self.subtract_origin(points, "reference")
        if is_radial := isinstance(kernel, Radial):
            item = precision.MaskedPoints(points[None], np.ones((1, len(points)), bool))
            self._origin = precision.choose_origins(item)[0]
            offsets = precision.subtract_origin(points, self._origin)
            extents = abs(offsets).max(axis=1).astype(float)
            extents = extents[extents > 0] if extents.any() else np.ones(1)
            limits = MAX_EXTENT_RATIO * extents.max(), MAX_MEDIAN_RATIO * np.median(extents)
            self._limit = float(min(limits))
        self._is_clipped = abs(offsets).max() > self._limit
        self.placement = Placement.get_current()
        if not is_radial or (offsets.any() and precision.has_outliers(points)):
            self.placement = self.placement.with_float64()
        with self.placement.apply():
            mu = jax.device_put(self._pad(self.round_offsets(offsets)))
            traceable = as_kernel(kernel, points.shape[1], mu.points.dtype)
            if not traceable.is_builtin and not is_dissimilarity(traceable, mu.points):
                raise Call.create(kernel, None, {"reference": points}).create_error()
            scales = np.asarray(fit_scales(traceable, key, mu))
            columns = fit_columns(key, mu, widths)
            self.reference = process_reference(list_kernels(traceable, scales), mu, columns)
        self.kernels = list_kernels(kernel, scales)

    def __reduce__(self) -> tuple[type, tuple]:
        return Baseline, (self.points, self.kernel, self.widths, self.key, self.permutations)

    def subtract_origin(self, points: Real[np.ndarray, "n d"], name: str) -> np.ndarray:
        """Return points as floats about the origin, or refuse those outside the kernel's domain."""
        call = Call.create(self.kernel, None, {name: points}) if len(points) else None
        if call and (error := call.find_invalid_point()):
            raise error
        return np.asarray(precision.subtract_origin(points, self._origin))

    def round_offsets(self, offsets: Float[np.ndarray, "n d"]) -> Float[np.ndarray, "n d"]:
        """Return offsets within the limit, in the working type."""
        limit = min(self._limit, float(np.finfo(offsets.dtype).max))
        return offsets.clip(-limit, limit).astype(self.placement.dtype)

    def get_null(self, size: int) -> Any:
        """Return the statistics of random windows of the reference, simulated once for a size."""
        if size not in self._nulls:
            mask = self._pad(np.zeros((size, 1), self.placement.dtype)).weights
            self._nulls[size] = simulate_windows(self.reference, self.key, mask, self.permutations)
        return self._nulls[size]

    def test_points(self, points: Real[np.ndarray, "m d"]) -> WindowTest:
        """Test a window: against the null of a similar size if that is accurate, or else anew."""
        offsets = self.subtract_origin(points, "window")
        size = len(points)
        is_small = 2 <= size <= min(len(self.points) // 4, MAX_REUSED_WINDOW)
        is_clipped = self._is_clipped or abs(offsets).max() > self._limit
        if len(self.points) < MIN_REUSED_SIZE or not is_small or is_clipped:
            return self._permute_rows(points)
        null_size = size if size <= 32 else round_finely(size)
        factor = get_null_factor(size, null_size, len(self.points))
        with self.placement.apply():
            window = self._pad(self.round_offsets(offsets))
            results = compile_function(score_window)(self.reference, *window)
            terms, squared, noise = jax.device_get(results)
            values = np.vstack([factor * terms.sum(axis=0), self.get_null(null_size)])
            ranking = jax.device_get(rank_statistics(values, factor * noise, len(self.widths)))
        return WindowTest(self.kernels, ranking, squared, terms[:size, ranking.scores.argmax()])

    def _permute_rows(self, points: Real[np.ndarray, "m d"]) -> WindowTest:
        samples = (points, self.points)
        widths = self.widths
        outcome, _ = run_test(
            samples, self.kernel, self.permutations, "auto", self.key, None, False, widths
        )
        kernels = list_kernels(self.kernel, outcome.scales)
        index = outcome.ranking.scores.argmax()
        if (column := index - len(kernels)) >= 0:
            span = slice(sum(widths[:column]), sum(widths[: column + 1]))
            samples = points[:, span], self.points[:, span]
        sample = samples[0][:: ceil_div(len(points), MAX_WITNESS_SIZE)]
        kernel = kernels[index] if column < 0 else Energy()
        squared = outcome.statistic * (1 / len(points) + 1 / len(self.points)) / 2
        terms = witness(sample, samples[1], samples[0], kernel=kernel)
        return WindowTest(kernels, outcome.ranking, squared, terms)

    @staticmethod
    def _pad(points: Float[np.ndarray, "n d"]) -> Measure:
        """Return points in a bucket's shape, with a mask as their weights."""
        width = (round_finely if len(points) > 128 else round_coarsely)(len(points))
        mask = (np.arange(width) < len(points)).astype(points.dtype)
        return Measure(np.resize(points, (width, points.shape[1])), mask)
