"""The test that needs no kernel chosen, and the drift detector."""

from functools import cache, partial

import numpy as np

import kdist
from benchmarks import data
from benchmarks.harness import Entry, job
from benchmarks.mmdagg import run_mmdagg

KDIST = ("kdist:two_sample_test",)


def build_auto_test(size, dim, scale):
    x, y = data.draw_gaussian_samples(int(size * scale), dim)
    return {
        "kdist": Entry(lambda: kdist.two_sample_test(x, y, kernel="auto"), imports=KDIST),
        "kdist, one kernel": Entry(lambda: kdist.two_sample_test(x, y), imports=KDIST),
        "MMDAgg": Entry(lambda: run_mmdagg(x, y)),
        "MMDAgg, 1,000 bootstraps": Entry(lambda: run_mmdagg(x, y, 500)),
    }


for name, size, dim in ("auto_small", 150, 10), ("auto_large", 1000, 50):
    job(
        f'The "auto" test of {size:,} points a side, d = {dim}',
        name=name,
        unit="Tests",
        targets={"MMDAgg": 2, "kdist, one kernel": 1 / 3},
        tolerance=None,
    )(partial(build_auto_test, size, dim))


@job(
    "Test 200 rows against a reference of 4,000, d = 384",
    unit="Windows",
    targets={"NumPy MMD": 2},
    tolerance=None,
)
def drift_window(scale):
    reference, window = data.draw_gaussian_samples(int(4000 * scale), 384)
    window, create_detector = window[:200], cache(lambda: kdist.DriftDetector(reference))

    def run_numpy():
        """Do what alibi-detect's `MMDDrift` does, with its 100 permutations in one product."""
        pooled = np.concatenate([reference, window])
        gram, sizes = pooled @ pooled.T, [len(reference), len(window)]
        kernel = np.exp((2 * gram - np.diag(gram) - np.diag(gram)[:, None]) / (4 * 384))
        weights = np.tile(np.repeat(np.float32([1 / sizes[0], -1 / sizes[1]]), sizes), (101, 1))
        weights[1:] = np.random.default_rng(0).permuted(weights[1:], axis=1)
        statistics = np.einsum("ij,ij->i", weights @ kernel, weights)
        return np.mean(statistics >= statistics[0])

    return {
        "kdist": Entry(
            lambda: create_detector().test_window(window), imports=("kdist:DriftDetector",)
        ),
        "kdist, two_sample_test": Entry(
            lambda: kdist.two_sample_test(reference, window), imports=KDIST
        ),
        "NumPy MMD": Entry(run_numpy),
    }


@job("A stream of 20,000 rows against 4,000, d = 384", unit="Rows", tolerance=None)
def drift_stream(scale):
    rows = data.draw_gaussian_samples(4000 + int(20_000 * scale), 384)[0]
    create_detector = cache(lambda: kdist.DriftDetector(rows[:4000]))
    imports = ("kdist:DriftDetector",)
    return {
        "kdist": Entry(
            lambda: create_detector().update(rows[4000:]), len(rows) - 4000, imports=imports
        ),
        "kdist, one row a call": Entry(
            lambda: [create_detector().update(row) for row in rows[4000:4200]], 200, imports=imports
        ),
    }
