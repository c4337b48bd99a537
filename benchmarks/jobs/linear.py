"""Estimates, tests and subsets of millions of points."""

import json
import sys
import tempfile
from functools import cache, partial
from pathlib import Path

import numpy as np

import kdist
from benchmarks import data
from benchmarks.harness import Entry, job
from benchmarks.jobs.text import measure_peak_memory

KDIST = ("kdist:estimate", "kdist:two_sample_test", "kdist:select")


def build_estimate_entries(dim, scale):
    x, y = data.draw_gaussian_samples(int(1e6 * scale), dim)
    exact_count = min(len(x), 20_000)

    def run_pot():  # a few projections, as each costs the same
        import ot

        return ot.sliced_wasserstein_distance(x, y, n_projections=4, seed=0)

    def format_score(result):
        return f"d² {result[0]:.4g} ± {result[1]:.1g}"

    return {
        "kdist": Entry(lambda: kdist.estimate(x, y), 1, imports=KDIST, score=format_score),
        "kdist, exact": Entry(
            lambda: kdist.squared_distance(x[:exact_count], y[:exact_count]),
            (exact_count / len(x)) ** 2,
            imports=KDIST,
        ),
        "POT, sliced": Entry(run_pot, 4 / 256, imports=("ot",)),
    }


for dim in 10, 50:
    job(
        f"Estimate d² of a million points a side, d = {dim}",
        name=f"estimate{dim}",
        unit="Jobs",
        targets={"kdist, exact": 200, "POT, sliced": 2},
        tolerance=None,
    )(partial(build_estimate_entries, dim))


@job(
    "A test of a million points a side, d = 10",
    unit="Jobs",
    targets={"kdist, estimate": 0.5},
    tolerance=None,
)
def large_test(scale):
    x, y = data.draw_gaussian_samples(int(1e6 * scale), 10)

    def run_goodpoints():
        from goodpoints.ctt import ctt

        return ctt(
            x.astype(float), y.astype(float), 0, B=999, lam=20**0.5, null_seed=0, statistic_seed=0
        )

    return {
        "kdist": Entry(lambda: kdist.two_sample_test(x, y), imports=KDIST),
        "kdist, estimate": Entry(lambda: kdist.estimate(x, y), imports=KDIST),
        "goodpoints (CTT, g = 0)": Entry(run_goodpoints, imports=("goodpoints.ctt",)),
    }


def build_subset_entries(size, k, scale):
    x = data.draw_gaussian_samples(int(size * scale), 10)[0].astype(float)

    def run_twinning():
        from twinning import twin

        return twin(x, len(x) // k)

    def run_goodpoints(g):
        from goodpoints.compress import compresspp_kt

        return compresspp_kt(x, b"gaussian", k_params=np.array([20.0]), g=g, seed=0)

    def format_score(rows):
        return f"d² {kdist.estimate(x, x[rows], projections=1000)[0]:.3g}"

    entry = partial(Entry, count=len(x), score=format_score)
    entries = {
        "kdist": entry(lambda: kdist.select(x, k).indices, imports=KDIST),
        "twinning": entry(run_twinning, imports=("twinning",)),
    }
    for g in (0, 1, 2) if k * k == len(x) else ():  # goodpoints selects √n points
        entries[f"goodpoints (g = {g})"] = entry(
            partial(run_goodpoints, g), imports=("goodpoints.compress",)
        )
    return entries


job("Select 1,024 of 1,048,576 points, d = 10", name="select_large", unit="Points")(
    partial(build_subset_entries, 2**20, 1024)
)
job("Select 20,000 of 100,000 points, d = 10", name="split", unit="Points")(
    partial(build_subset_entries, 100_000, 20_000)
)


@job("kdist compare on two .npy files of a million rows, d = 10", unit="Rows")
def compare_files(scale):
    size = int(1e6 * scale)

    @cache
    def create_input_directory():
        directory = tempfile.TemporaryDirectory()
        for seed in 0, 1:
            points = np.random.default_rng(seed).standard_normal((size, 10), np.float32)
            np.save(Path(directory.name, f"{seed}.npy"), points)
        return directory

    def run():
        a, b, output = (
            Path(create_input_directory().name, name) for name in ("0.npy", "1.npy", "out.jsonl")
        )
        memory = measure_peak_memory(
            [Path(sys.executable).with_name("kdist"), "compare", a, b, "-o", output]
        )
        return f"p = {json.loads(output.read_text())['pvalue']}; the command took {memory:.0f} MiB"

    return {"kdist": Entry(run, 2 * size, score=str)}
