"""`DriftDetector` on points. Most tests share one shape, and so its compiled programs."""

import pickle

import numpy as np
import pytest
import scipy.stats

import kdist
from kdist.drift.monitor import find_threshold
from tests import reference

SIZE, WINDOW_SIZE, RUN_LENGTH, OFFSET = 512, 32, 300, 1e9


def draw_rows(rng, count):
    """Return rows with a tied coordinate, far from the origin."""
    return np.column_stack([rng.normal(size=(count, 2)), rng.integers(3, size=count)]) + OFFSET


def create_detector(points, **options):
    return kdist.DriftDetector(points, window_size=WINDOW_SIZE, run_length=RUN_LENGTH, **options)


def test_a_window_gives_the_distance_the_column_and_the_rows(rng):
    points, window = draw_rows(rng, SIZE), draw_rows(rng, 30)
    detector = create_detector(points)
    drift = detector.test_window(window + np.array([0, 2, 0]))
    expected = reference.squared_distance(kdist.Energy(), points, window + np.array([0, 2, 0]))
    assert drift.distance**2 == pytest.approx(expected, rel=1e-5)
    assert (drift.pvalue, next(iter(drift.columns.items()))) == (0.001, (1, 0.001))
    assert min(drift.columns[0], drift.columns[2]) > 0.05
    window[10:18] = window[10]
    drift = detector.test_window(window)
    assert drift.pvalue == 0.001
    assert drift.cause in detector.kernels[1:]
    assert sorted(drift.rows[:8]) == list(range(10, 18))


def test_false_alarms_come_at_the_stated_rates(rng):
    pvalues, alarm_count = [], 0
    for key in range(8):
        detector = create_detector(draw_rows(rng, SIZE), key=key)
        pvalues += [detector.test_window(draw_rows(rng, 32)).pvalue for _ in range(40)]
        alarm_count += len(detector.update(draw_rows(rng, 25 * RUN_LENGTH)).alarms)
    assert scipy.stats.kstest(pvalues, "uniform").pvalue > 0.001
    assert alarm_count == pytest.approx(8 * 25, rel=0.25)


def test_alarms_depend_neither_on_chunks_nor_on_saving(rng, tmp_path):
    points, stream = draw_rows(rng, SIZE), draw_rows(rng, 700)
    stream[650:] += 3
    expected = create_detector(points).update(stream).alarms
    assert 650 < next(alarm.row for alarm in expected if alarm.row >= 650) < 660
    detector = create_detector(points)
    alarms = detector.update(stream[:651]).alarms
    with pytest.raises(ValueError, match="row 1, column 0 is not finite"):
        detector.update([stream[0], [np.nan] * 3])
    assert not detector.update([])
    detector.save(tmp_path)
    detector = kdist.DriftDetector.load(tmp_path)
    assert (
        alarms + [alarm for row in stream[651:] for alarm in detector.update(row).alarms]
        == expected
    )
    assert detector.row_count == 700


@pytest.mark.parametrize("outlier", [0, pytest.param(1e5, marks=pytest.mark.slow)])
def test_a_pickled_detector_continues_the_stream(rng, outlier):
    points, stream = draw_rows(rng, SIZE), draw_rows(rng, 100)
    points[0] += outlier  # which needs float64
    stream[50:] += 3
    detector = create_detector(points)
    detector.update(stream[:51])
    clone = pickle.loads(pickle.dumps(detector))
    assert clone.update(stream[51:]).alarms == detector.update(stream[51:]).alarms != []
    assert clone.test_window(stream[:30]).distance == detector.test_window(stream[:30]).distance


def test_a_constant_reference_raises_an_alarm_only_for_a_change():
    detector, rows = create_detector(np.ones((SIZE, 3))), np.ones((32, 3))
    assert detector.test_window(rows).pvalue == 1
    assert not detector.update(np.ones((500, 3)))
    rows[:, 2] -= 1e-4
    assert detector.test_window(rows).pvalue == 0.001
    assert detector.update(rows)


def test_a_small_reference_takes_the_exact_test(rng):
    points, window = rng.normal(size=(2, 30, 4))
    window[:5] += 1e12
    drift = kdist.DriftDetector(points, kdist.Energy()).test_window(window)
    assert drift.pvalue == kdist.two_sample_test(window, points).pvalue
    assert drift.distance**2 == pytest.approx(
        reference.squared_distance(kdist.Energy(), window, points)
    )
    assert sorted(drift.rows[:5]) == list(range(5))


@pytest.mark.parametrize("run_length", [5, 500, 10**6])
def test_the_threshold_of_independent_exponential_scores(rng, run_length):
    threshold = find_threshold(rng.exponential(size=(2000, 80)), 10, run_length)
    assert threshold == pytest.approx(np.log(run_length), rel=0.05)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x: kdist.DriftDetector(x[:3]), "at least 4 rows"),
        (lambda x: kdist.DriftDetector(x, window_size=300), "from 2 to 256"),
        (lambda x: kdist.DriftDetector(x, run_length=0), "run_length"),
        (lambda x: kdist.DriftDetector(x, columns=["a"]), "not points"),
        (lambda x: kdist.DriftDetector(kdist.measure(x)), "not a Measure"),
        (lambda x: create_detector(x).test_window(x[:0]), "no rows"),
        (lambda x: create_detector(x).update(x[:, :2]), r"shape \[n, 3\]"),
    ],
)
def test_invalid_arguments_raise(rng, call, message):
    with pytest.raises(ValueError, match=message):
        call(draw_rows(rng, SIZE))


def test_a_run_length_beyond_a_small_reference_warns(rng, monkeypatch):
    monkeypatch.setattr("kdist.drift.monitor.ALARM_COUNT", 5)  # for the shapes of the other tests
    detector = kdist.DriftDetector(draw_rows(rng, SIZE), window_size=WINDOW_SIZE, run_length=6000)
    with pytest.warns(UserWarning, match="512 rows is too small for run_length=6,000"):
        detector.update(draw_rows(rng, 1))
