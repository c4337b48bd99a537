"""Measure the error of `estimate`, the power of the tests and the coverage of the intervals."""

import argparse
from functools import cache

import numpy as np
from scipy.stats import ncx2

import kdist
from benchmarks import data
from kdist.significance import run_test


@cache
def load_embeddings():
    from kdist.text import load_vectors

    return {50: data.create_word_table(), 384: np.asarray(load_vectors().array)}


def draw_samples(kind, dim, rng, size=2000):
    """Return two samples that differ in one way, or None."""
    x, y = rng.standard_normal((2, size, dim), np.float32)
    shift = np.eye(dim, dtype=np.float32)[0]
    if kind == "embeddings":  # common words against rarer ones
        table = load_embeddings().get(dim)
        return None if table is None else (table[:size], table[rng.choice(len(table), size)])
    if kind == "heavy tails":
        x, y = (z / np.sqrt(rng.chisquare(2, (size, 1)) / 2).astype(np.float32) for z in (x, y))
    changed = {"scale": 1.3 * y, "mixture": y + 3 * shift * rng.choice([-1, 1], (size, 1))}
    return x, changed.get(kind, y + shift).astype(np.float32)


def print_errors(runs):
    kinds, rng = (
        ("shift", "scale", "mixture", "heavy tails", "embeddings"),
        np.random.default_rng(0),
    )
    print(f"| Kernel | d | {' | '.join(kinds)} |\n|---{'|--:' * (1 + len(kinds))}|")
    cases = [(kdist.Energy(), dim) for dim in (2, 10, 50, 384)]
    cases += [(h, 50) for h in (kdist.Geodesic(), kdist.Gaussian(7.0), kdist.Laplace(7.0))]
    for kernel, dim in cases:
        cells = []
        for pair in (draw_samples(kind, dim, rng) for kind in kinds):
            if pair is None:
                cells.append("")
                continue
            exact = kdist.squared_distance(*pair, kernel=kernel)
            values, errors = np.transpose(
                [kdist.estimate(*pair, kernel=kernel, key=i) for i in range(runs)]
            )
            coverage = np.mean(abs(values - exact) <= 2 * errors)
            cells.append(f"{np.mean((values / exact - 1) ** 2) ** 0.5:.1%} ({coverage:.0%})")
        print(f"| `{type(kernel).__name__}` | {dim} | {' | '.join(cells)} |", flush=True)


def print_power(runs):
    print("\n| Difference | Sizes | Exact | Estimate |\n|---|---|--:|--:|")
    cases = [("None", 330, 0, 1), ("Shift", 500, 0.065, 1), ("Scale", 500, 0, 1.05)]
    for seed, (name, size, shift, scale) in enumerate(cases):
        rng = np.random.default_rng(seed)
        x, y = (rng.standard_normal((runs, n, 10), np.float32) for n in (size, 500))
        tests = (
            kdist.two_sample_test(x, scale * y + shift, method=method, permutations=199, key=seed)
            for method in ("exact", "estimate")
        )
        rejection_rates = " | ".join(f"{np.mean(test.pvalue <= 0.05):.1%}" for test in tests)
        print(f"| {name} | {size} and 500 | {rejection_rates} |", flush=True)


def print_coverage(runs):
    def compute_mean_norm(dim, shift):  # of the difference of two normal points
        return 2**0.5 * ncx2(dim, dim * shift**2 / 2 + 1e-9).expect(np.sqrt)

    shifts, rng = (0, 0.2, 0.4, 1), np.random.default_rng(0)
    print(
        f"\n| d | {' | '.join(f'Shift {shift}' for shift in shifts)} |\n|--:{'|--:' * len(shifts)}|"
    )
    for dim in 1, 3, 20:
        cells = []
        for shift in shifts:
            x, y = (rng.normal(size=(runs, size, dim)) for size in (40, 70))
            outcome, _ = run_test((x, y + shift), kdist.Energy(), 1, "exact", 0, None, True)
            low, high = outcome.interval.T
            exact = compute_mean_norm(dim, shift) - compute_mean_norm(dim, 0)
            cells.append(f"{np.mean((low <= exact) & (exact <= high)):.1%}")
        print(f"| {dim} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser("python -m benchmarks.estimates", description=__doc__)
    parser.add_argument("--keys", type=int, default=100, help="estimates of each d²")
    parser.add_argument("--tests", type=int, default=1000, help="tests in each row")
    options = parser.parse_args()
    if options.keys:
        print_errors(options.keys)
    if options.tests:
        print_power(options.tests)
        print_coverage(options.tests)
