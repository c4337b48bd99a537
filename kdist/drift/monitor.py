"""A sliding window over a stream, whose threshold gives a mean run length between false alarms."""

from bisect import bisect_left
from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Float, UInt32

from kdist._core.devices import compile_function
from kdist._core.indexing import ceil_div
from kdist._solvers.drift import (
    MAX_STEP_SIZE,
    Reference,
    Rows,
    Window,
    create_empty_window,
    get_null_factor,
    simulate_streams,
    slide_window,
)
from kdist._solvers.maximum import Standardization

ALARM_COUNT = 100
"""The simulation runs for this many false alarms, which fixes the run length to about 10%."""

STREAM_WINDOWS, MIN_STREAM_COUNT, MAX_STREAM_COUNT = 8, 64, 1024
"""The length of each simulated stream in windows, and the limits of their number."""

MAX_SIMULATED_ROWS = 2**21
"""Streams of short windows may exceed `MAX_STREAM_COUNT` up to this many rows."""


class Monitor(NamedTuple):
    """The state of a stream.

    Attributes:
        standardization: The map from the statistics of new rows to their scores.
        threshold: A higher score raises an alarm.
    """

    window: Window
    standardization: Standardization
    threshold: Float[Array, ""]

    @classmethod
    def calibrate(
        cls,
        reference: Reference,
        key: UInt32[Array, " 2"],
        null: Float[Array, "p s"],
        size: int,
        run_length: int,
    ) -> Monitor:
        """Simulate streams from the reference. `null` has statistics of windows of this `size`."""
        noise = reference.estimate_noise(size)
        length = STREAM_WINDOWS * size
        means, deviations, penalties = fitted = Standardization.fit(
            null[:, : len(noise)], noise, len(reference.variances)
        )
        row_count = min(
            ALARM_COUNT * run_length, max(MAX_STREAM_COUNT * length, MAX_SIMULATED_ROWS)
        )
        shape = max(ceil_div(row_count, length), MIN_STREAM_COUNT), length
        scores = np.asarray(simulate_streams(reference, key, fitted, size, shape))
        threshold = jnp.asarray(find_threshold(scores, size, run_length), means.dtype)
        factor = get_null_factor(size, size, int(reference.rows.mask.sum()))
        standardization = Standardization((means + noise) / factor, deviations / factor, penalties)
        return cls(create_empty_window(reference.rows, size), standardization, threshold)

    def export(self) -> dict[str, np.ndarray]:
        """Return the arrays by the names that `restore` reads."""
        return {f"monitor.{index}": leaf for index, leaf in enumerate(jax.tree.leaves(self))}

    @classmethod
    def restore(cls, arrays: Mapping[str, Any]) -> Monitor | None:
        """Return the monitor whose arrays are among these, if any."""
        if "monitor.0" not in arrays:
            return None
        leaves = [arrays[f"monitor.{index}"] for index in range(8)]
        return cls(Window(Rows(*leaves[:3]), leaves[3]), Standardization(*leaves[4:7]), leaves[7])

    def add_rows(
        self, reference: Reference, points: Float[np.ndarray, "n d"]
    ) -> tuple[Monitor, list[tuple[int, int]]]:
        """Return the new state, and for each alarm the indices of its row and of its statistic."""
        monitor = self
        start = 0
        alarms = []
        size = len(self.window.rows.mask)
        while start < len(points):
            step_size = min(size, MAX_STEP_SIZE if len(points) - start > 4 else 4)
            chunk = points[start : start + step_size]
            mask = (np.arange(step_size) < len(chunk)).astype(points.dtype)
            padded = np.resize(chunk, (step_size, points.shape[1]))
            window, scores = compile_function(_score_rows)(reference, monitor, padded, mask)
            scores = np.asarray(scores)[: len(chunk)]
            exceeding = np.flatnonzero(scores.max(axis=1) > np.asarray(self.threshold))
            if len(exceeding):
                alarms.append((start + int(exceeding[0]), int(scores[exceeding[0]].argmax())))
                window = create_empty_window(reference.rows, size)
            start = alarms[-1][0] + 1 if len(exceeding) else start + len(chunk)
            monitor = monitor._replace(window=window)
        return monitor, alarms


def _score_rows(
    reference: Reference, monitor: Monitor, points: Float[Array, "b d"], mask: Float[Array, " b"]
) -> tuple[Window, Float[Array, "b s"]]:
    rows = reference.create_rows(points, mask)
    window, statistics = slide_window(reference, monitor.window, rows, is_new=True)
    return window, monitor.standardization.apply(statistics)


def find_threshold(scores: Float[np.ndarray, "count length"], size: int, run_length: int) -> float:
    """Return the score that streams first exceed after `run_length` rows on average.

    After the first `size` rows, which fill the window, the hazard is taken as constant. Beyond what
    the streams can show, the threshold grows linearly in the logarithm of the run length.
    """
    maxima = np.maximum.accumulate(scores, axis=1)
    candidates = np.unique(maxima)

    def estimate_run_length(threshold: float) -> float:
        times = (maxima <= threshold).sum(axis=1)
        has_alarm = times < maxima.shape[1]
        is_filled = times >= size
        exposure = (times + has_alarm - size)[is_filled].sum()
        waiting_time = (exposure + 1e-9) / max(has_alarm[is_filled].sum(), 1e-9)
        return float(np.minimum(times + 1, size).mean() + is_filled.mean() * waiting_time)

    shown = min(run_length, scores.size / ALARM_COUNT)
    low, high = (
        candidates[bisect_left(candidates, target, hi=len(candidates) - 1, key=estimate_run_length)]
        for target in (shown / 4, shown)
    )
    return float(high + (high - low) * np.log(run_length / shown) / np.log(4))
