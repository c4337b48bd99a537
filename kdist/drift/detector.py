"""Test windows and streams of rows against a reference that is processed once."""

import warnings
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

import jax
import numpy as np
from jaxtyping import Int

from kdist._core.kernel_forms import Stack, split_kernel
from kdist._core.options import as_key, check_count
from kdist._core.storage import Directory, decode_kernel, encode_kernel, load_arrays, save_arrays
from kdist._core.types import Key
from kdist._solvers.drift import Reference
from kdist._solvers.maximum import AutoStack, KernelChoice, join_kernels
from kdist.drift.baseline import Baseline
from kdist.drift.encoders import RowEncoder, fit_encoder, restore_encoder
from kdist.drift.monitor import Monitor
from kdist.significance import compute_pvalue

MAX_STREAM_DIMENSION = 128
"""With more coordinates, a stream's columns are not tested by themselves."""

MIN_STREAM_REFERENCE_SIZE = 1000
"""A smaller reference lacks the rare windows that end runs of over 10 times its size."""

_KIND = "drift-detector"


@dataclass(frozen=True)
class Drift:
    """The result of `DriftDetector.test_window`.

    Attributes:
        pvalue: For the hypothesis that the window has the reference's distribution.
        distance: d from the reference under the first kernel, which for "auto" is `Energy()`.
        cause: The kernel, or the name of the column, with the highest score.
        rows: The window's row indices, the most different from the reference first.
        columns: Each column's p-value, adjusted for all columns and kernels, the smallest first.
            An array's columns are named by their indices.
        new_columns: The columns that have values in the window, but none in the reference.
        new_categories: For each column, the categories that the reference lacks.
    """

    pvalue: float
    distance: float
    cause: Any
    rows: Int[np.ndarray, " m"] = field(repr=False)
    columns: dict[Any, float] = field(repr=False)
    new_columns: list[str]
    new_categories: dict[str, list[str | None]]


class Alarm(NamedTuple):
    """The index in the whole stream of the row that raised an alarm, and its `Drift.cause`."""

    row: int
    cause: Any


@dataclass(frozen=True)
class StreamUpdate:
    """The result of `DriftDetector.update`. It is true if it has an alarm.

    Attributes:
        alarms: Those that these rows raised.
        new_columns: As in `Drift`.
        new_categories: As in `Drift`.
    """

    alarms: list[Alarm]
    new_columns: list[str]
    new_categories: dict[str, list[str | None]]

    def __bool__(self) -> bool:
        return bool(self.alarms)


class _Settings(NamedTuple):
    window_size: int
    run_length: int
    permutations: int


class DriftDetector:
    """Tells whether new rows still have the distribution of a reference.

    Args:
        reference: Independent rows: points `[n, d]`, a data frame or dict of columns, or texts.
        kernel: As in `two_sample_test`. With "auto" or a list, each column is tested too.
        window_size: How many of the latest rows `update` tests; at most half of the reference.
            By default 200, or an eighth of the reference if that is less.
        run_length: The mean number of rows between false alarms of `update`.
        permutations: How many random windows `test_window` compares with.
        max_reference_size: Of a larger reference, only so many random rows are kept.
        key: A JAX key or an integer seed.
        **options: For a data frame those of `prepare`, and for texts those of `text.embed_texts`.

    Attributes:
        row_count: How many rows `update` has taken.

    Example:
        >>> rng = np.random.default_rng(0)
        >>> detector = DriftDetector(rng.normal(size=(500, 3)))
        >>> drift = detector.test_window(rng.normal(size=(30, 3)) + [0, 0, 2])
        >>> drift.pvalue, next(iter(drift.columns))
        (0.001, 2)
    """

    def __init__(
        self,
        reference: Any,
        kernel: KernelChoice = "auto",
        *,
        window_size: int | None = None,
        run_length: int = 10_000,
        permutations: int = 999,
        max_reference_size: int = 10_000,
        key: Key = None,
        **options: Any,
    ) -> None:
        kernel = join_kernels(kernel)
        key = np.asarray(as_key(key))
        encoder, points = fit_encoder(reference, options)
        if len(points) > check_count(max_reference_size, "max_reference_size"):
            points = np.random.default_rng(key).choice(points, max_reference_size, replace=False)
        if len(points) < 4:
            raise ValueError(f"reference must have at least 4 rows; got {len(points)}")
        window_size = min(200, max(len(points) // 8, 2)) if window_size is None else window_size
        if not 2 <= check_count(window_size, "window_size") <= len(points) // 2:
            raise ValueError(
                f"window_size must be from 2 to {len(points) // 2:,}, half of the reference's "
                f"rows; got {window_size:,}"
            )
        settings = _Settings(
            int(window_size),
            check_count(run_length, "run_length", 10**15),
            check_count(permutations, "permutations", 10**6),
        )
        self._initialize(encoder, points.copy(), kernel, key, settings)

    def _initialize(
        self, encoder: RowEncoder, points: np.ndarray, kernel: Any, key: Any, settings: _Settings
    ) -> None:
        is_split = isinstance(kernel, Stack) and len(encoder.columns) > 1
        names, widths = zip(*encoder.columns, strict=True) if is_split else ((), ())
        self._encoder, self._column_names, self._settings = encoder, names, settings
        self._baseline = Baseline(points, kernel, widths, key, settings.permutations)
        self._monitor: Monitor | None = None
        self.row_count = 0

    def __getstate__(self) -> dict[str, Any]:
        # JAX would restore its float64 arrays in float32.
        state = vars(self) | {"_monitor": jax.device_get(self._monitor)}
        state.pop("_stream_reference", None)
        return state

    @property
    def kernels(self) -> list[Any]:
        """The kernels in use, with the scales that "auto" has fitted."""
        return list(self._baseline.kernels)

    @property
    def summary(self) -> str:
        """One line that says what is done with each column, and which are not used."""
        return self._encoder.summary

    @property
    def window_size(self) -> int:
        """How many of the latest rows `update` tests."""
        return self._settings.window_size

    @property
    def run_length(self) -> int:
        """The mean number of rows between false alarms."""
        return self._settings.run_length

    def test_window(self, window: Any) -> Drift:
        """Test any number of rows, of the reference's kind. The stream's state is not changed."""
        points, new_columns, new_categories = self._encoder.encode(window, "window")
        if not len(points):
            raise ValueError("window has no rows")
        kernels, ranking, squared_distance, terms = self._baseline.test_points(points)
        pvalues = compute_pvalue(ranking.extreme_counts, self._settings.permutations).tolist()
        causes = [*kernels, *self._column_names]
        columns = dict[Any, float]()
        order, rows = (np.argsort(-values, kind="stable") for values in (ranking.scores, terms))
        for index in order[order >= len(kernels)]:  # a category also has a mark for new levels
            columns.setdefault(causes[index], pvalues[index])
        figures = min(pvalues), float(squared_distance) ** 0.5, causes[order[0]], rows, columns
        return Drift(*figures, new_columns, new_categories)

    def update(self, rows: Any) -> StreamUpdate:
        """Add one row or many to the stream, and test the latest `window_size` after each.

        An alarm empties the window. The first call simulates streams to set the threshold, which
        takes seconds.
        """
        points, new_columns, new_categories = self._encoder.encode(rows, "rows")
        baseline = self._baseline
        offsets = baseline.round_offsets(baseline.subtract_origin(points, "rows"))
        with baseline.placement.apply():
            monitor = self._monitor or self._calibrate()
            self._monitor, indices = monitor.add_rows(self._stream_reference, offsets)
        causes = [*self.kernels, *self._column_names]
        alarms = [Alarm(self.row_count + row, causes[index]) for row, index in indices]
        self.row_count += len(points)
        return StreamUpdate(alarms, new_columns, new_categories)

    def save(self, path: Directory) -> None:
        """Write the detector, with the state of its stream, to a file in the directory `path`."""
        encoder, arrays = self._encoder.export()
        baseline = self._baseline
        terms = [encode_kernel(term) for term in split_kernel(baseline.kernel)]
        kernel = terms if isinstance(baseline.kernel, Stack) else terms[0]
        settings = {
            "kernel": "auto" if isinstance(baseline.kernel, AutoStack) else kernel,
            "encoder": encoder,
            "settings": self._settings._asdict(),
            "row_count": self.row_count,
        }
        arrays |= self._monitor.export() if self._monitor else {}
        save_arrays(
            path, _KIND, settings, arrays | {"points": baseline.points, "key": baseline.key}
        )

    @classmethod
    def load(cls, path: Directory, vectors: Any = None) -> DriftDetector:
        """Return the detector that `save` wrote, which continues the stream.

        For texts, `vectors` replaces the saved name or path of the same vectors.
        """
        settings, arrays = load_arrays(path, _KIND)
        arrays = {name: array.copy() for name, array in arrays.items()}
        if isinstance(kernel := settings["kernel"], list):
            kernel = list(map(decode_kernel, kernel))
        kernel = decode_kernel(kernel) if isinstance(kernel, dict) else join_kernels(kernel)
        detector = cls.__new__(cls)
        encoder = restore_encoder(settings["encoder"], arrays, vectors)
        options = _Settings(**settings["settings"])
        detector._initialize(encoder, arrays["points"], kernel, arrays["key"], options)
        detector.row_count = settings["row_count"]
        detector._monitor = Monitor.restore(arrays)
        return detector

    @cached_property
    def _stream_reference(self) -> Reference:
        reference = self._baseline.reference
        if self._baseline.points.shape[1] <= MAX_STREAM_DIMENSION:
            return reference
        return reference._replace(columns=None, variances=reference.variances[:0])

    def _calibrate(self) -> Monitor:
        baseline, size = self._baseline, self.window_size
        if len(baseline.points) < min(MIN_STREAM_REFERENCE_SIZE, self.run_length / 10):
            warnings.warn(
                f"a reference of {len(baseline.points):,} rows is too small for "
                f"run_length={self.run_length:,}: false alarms may come several times as often",
                stacklevel=3,
            )
        null = baseline.get_null(size)
        return Monitor.calibrate(self._stream_reference, baseline.key, null, size, self.run_length)
