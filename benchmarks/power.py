"""Measure the size and the power of the "auto" test, and the false alarms of `DriftDetector`."""

import argparse
from functools import cache

import numpy as np

import kdist
from benchmarks import data
from benchmarks.mmdagg import run_mmdagg

SIZE = 150
load_words = cache(data.create_word_table)


def draw_table(rng, count):
    """Return a skewed column, one with ties and empty cells, and a category with a long tail."""
    ratings = np.where(rng.random(count) < 0.05, np.nan, rng.integers(5, size=count))
    levels = np.char.add("level ", np.minimum(rng.zipf(1.5, count), 3000).astype(str))
    return {"amount": rng.lognormal(size=count), "rating": ratings, "product": levels}


NULL_DESIGNS = {
    "Normal, d = 10": lambda rng, count: rng.normal(size=(count, 10)),
    "Cauchy, d = 3": lambda rng, count: rng.standard_cauchy((count, 3)),
    "Poisson(0.3), d = 3": lambda rng, count: rng.poisson(0.3, (count, 3)),
    "Normal, rounded to 0.1, d = 1": lambda rng, count: rng.normal(size=(count, 1)).round(1),
    "GloVe words by Zipf's law": lambda rng, count: load_words()[rng.zipf(1.2, count) % 20_000],
}


def draw_alternative(kind, dim, amount, rng):
    """Return two samples that differ by `amount` in one way."""
    x, y = rng.normal(size=(2, SIZE, dim))
    if "words" in kind:
        x, y = load_words()[rng.integers(20_000, size=(2, SIZE))]
    match kind:
        case "Shift":
            y += amount / dim**0.5
        case "Scale":
            y *= amount
        case "Repeated rows" | "Repeated words":
            y[:amount] = y[0]
        case "A small cluster":
            y[:amount] = y[0] + 0.4 * y[1 : amount + 1]
        case "Correlation within 9 clusters":
            y[:, 1] = amount * y[:, 0] + (1 - amount**2) ** 0.5 * y[:, 1]
            x, y = np.array([x, y]) + 5 * rng.integers(3, size=(2, SIZE, 2))
        case "Related words":
            y[:amount] = load_words()[rng.choice(np.argsort(load_words() @ y[0])[-300:], amount)]
        case "Commoner words":
            y[:amount] = load_words()[rng.integers(1000, size=amount)]
    return x, y


ALTERNATIVES = [
    ("Shift", 1, 0.3),
    ("Shift", 10, 0.45),
    ("Shift", 100, 0.7),
    ("Scale", 1, 1.4),
    ("Scale", 10, 1.12),
    ("Scale", 100, 1.04),
    ("Repeated rows", 2, 8),
    ("Repeated rows", 10, 6),
    ("A small cluster", 10, 11),
    ("Correlation within 9 clusters", 2, 0.8),
    ("Repeated words", 50, 6),
    ("Related words", 50, 15),
    ("Commoner words", 50, 25),
]


def print_header(*names):
    print(f"| {' | '.join(names)} |\n|---{'|--:' * (len(names) - 1)}|")


def print_row(name, *cells):
    print(f"| {name} | {' | '.join(cells)} |", flush=True)


def is_rejected(x, y, kernel, key):
    try:
        return kdist.two_sample_test(x, y, kernel=kernel, key=key).pvalue <= 0.05
    except ValueError:  # a kernel that is too narrow for the points
        return False


def print_size(runs):
    print_header("Null", "Rejected")
    for name, draw in NULL_DESIGNS.items():
        rng = np.random.default_rng(0)
        count = sum(
            is_rejected(draw(rng, 100), draw(rng, 140), "auto", i) for i in range(runs or 1000)
        )
        print_row(name, f"{count / (runs or 1000):.1%}")


def print_power(runs, designs=ALTERNATIVES):
    print_header("Difference", "`Energy()`", "Best single kernel", '"auto"', "MMDAgg")
    rows = []
    for kind, dim, amount in designs:
        rng, rejections = np.random.default_rng(1), []
        for key in range(runs or 200):
            x, y = draw_alternative(kind, dim, amount, rng)
            scale = float(kdist.median_distance(x, y))
            kernels = [kdist.Energy(), *(kdist.Gaussian(scale / 2**i) for i in range(5)), "auto"]
            results = [is_rejected(x, y, kernel, key) for kernel in kernels]
            rejections.append([*results, run_mmdagg(x, y, seed=key)])
        *singles, auto, peer = np.mean(rejections, axis=0)
        rows.append([singles[0], max(singles), auto, peer])
        print_row(f"{kind}, d = {dim}", *(f"{power:.1%}" for power in rows[-1]))
    print_row("Mean", *(f"{power:.1%}" for power in np.mean(rows, axis=0)))


def print_false_alarms(runs, designs=NULL_DESIGNS | {"A table": draw_table}):
    print_header("Null", "Windows with p ≤ 0.05", "Mean run length")
    for name, draw in designs.items():
        rng, pvalues, alarm_counts = np.random.default_rng(0), [], []
        for key in range(runs or 20):
            detector = kdist.DriftDetector(draw(rng, 4000), run_length=2000, key=key)
            pvalues += [detector.test_window(draw(rng, 200)).pvalue for _ in range(50)]
            alarm_counts.append(len(detector.update(draw(rng, 60_000)).alarms))
        rate = np.mean(np.array(pvalues) <= 0.05)
        print_row(name, f"{rate:.1%}", f"{np.mean(60_000 / np.array(alarm_counts)):,.0f}")


if __name__ == "__main__":
    tables = {"size": print_size, "power": print_power, "drift": print_false_alarms}
    parser = argparse.ArgumentParser("python -m benchmarks.power", description=__doc__)
    parser.add_argument("table", choices=tables)
    parser.add_argument("--runs", type=int, help="tests for each design, or references for drift")
    options = parser.parse_args()
    tables[options.table](options.runs)
