"""Time every public function on kernels, sizes and shapes that the jobs omit, to find slow cases.

Each cell is `steady ms (first call, s)`. A variant changes one parameter of the default input.
"""

import argparse
import time
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from statistics import median

import jax
import jax.numpy as jnp
import numpy as np

import kdist
from benchmarks import data
from benchmarks.harness import call_in_fresh_process


def compute_manhattan(x, y):
    return jnp.abs(x - y).sum()


@dataclass
class Input:
    """A batch of sentences and a pair of large sets, both inside the unit ball."""

    size: float = 1
    dim: int = 50
    k: int = 3
    kernel: object = field(default_factory=kdist.Energy)
    dtype: type = np.float32
    distinct: int = 20_000
    longest: int = 0
    offset: float = 0
    spread: float = 0
    transform: str = ""

    @cached_property
    def table(self):
        return self.move_points(0.9 * data.create_word_table(self.dim, self.distinct))

    def move_points(self, points):
        """Add the offset. Given a `spread`, first shrink by it towards 10 fixed centres."""
        if self.spread:
            centres = 0.9 * data.create_word_table(self.dim, 10)[np.arange(len(points)) % 10]
            scaled = points * (0.9 / np.linalg.norm(points, axis=1).mean())
            points = (1 - self.spread) * centres + self.spread * scaled
        return (points + self.offset).astype(self.dtype)

    def draw_batch(self, count, seed=0):
        rows, lengths = data.draw_sentences(max(2, int(count * self.size)), seed, self.distinct)
        if self.longest:
            rows = np.r_[rows, np.arange(self.longest) + seed]
            lengths = np.r_[lengths, self.longest]
        return kdist.ragged(rows, table=self.table, lengths=lengths)

    def draw_points(self, count, seed=0):
        """Return a set whose length is proportional to √`size`, since its cost is quadratic."""
        rng, count = np.random.default_rng(seed), max(64, int(count * self.size**0.5))
        pool = rng.normal(size=(count if self.distinct > 1000 else self.distinct, self.dim))
        pool = self.move_points(0.9 * pool / np.linalg.norm(pool, axis=1).max())
        return np.resize(pool, (count, self.dim))

    def draw_ensembles(self, count, *shape):
        """Return forecasts of 20 members, and the observations."""
        rng, count = np.random.default_rng(0), max(2, int(count * self.size))
        return [
            rng.normal(size=(count, *item_shape)).astype(self.dtype)
            for item_shape in ((20, *shape), shape)
        ]

    def draw_linear_points(self, count, seed=0):
        """Return a set whose length is proportional to `size`."""
        return self.draw_points(count * self.size**0.5, seed)

    def draw_pairwise_batch(self, count):
        """Return a batch whose number of pairs is proportional to `size`."""
        return self.draw_batch(count / self.size**0.5)


def sample_uniform(dim, key, n):
    return jax.random.uniform(key, (n, dim)) / dim**0.5


@jax.jit(static_argnames="kernel")
def compute_gradient(x, y, kernel):
    return jax.grad(kdist.squared_distance)(x, y, kernel=kernel)


FUNCTIONS = {
    "distance, pairs": lambda i: (kdist.distance, i.draw_batch(20_000), i.draw_batch(20_000, 1)),
    "distance, one to many": lambda i: (kdist.distance, i.draw_batch(20_000), i.table[:13]),
    "squared_distance, unbiased": lambda i: (
        partial(kdist.squared_distance, unbiased=True),
        i.draw_batch(20_000),
        i.draw_batch(20_000, 1),
    ),
    "potential, batch": lambda i: (kdist.potential, i.draw_batch(20_000), i.table[: i.k]),
    "shares, batch": lambda i: (kdist.shares, i.draw_batch(20_000), i.table[: i.k]),
    "select, batch": lambda i: (kdist.select, i.draw_batch(10_000), i.k),
    "compress, batch": lambda i: (kdist.compress, i.draw_batch(2_000), i.k),
    "kmeans, batch": lambda i: (kdist.kmeans, i.draw_batch(5_000), i.k),
    "pairwise": lambda i: (kdist.pairwise, i.draw_pairwise_batch(1_000)),
    "search": lambda i: (kdist.search, i.draw_pairwise_batch(1_000), None, i.k),
    "distance, large": lambda i: (kdist.distance, i.draw_points(4_000), i.draw_points(4_000, 1)),
    "gradient, large": lambda i: (compute_gradient, i.draw_points(4_000), i.draw_points(4_000, 1)),
    "potential, large": lambda i: (kdist.potential, i.draw_points(4_000), i.draw_points(4_000, 1)),
    "select, large": lambda i: (kdist.select, i.draw_points(4_000), i.k),
    "compress, large": lambda i: (kdist.compress, i.draw_points(4_000), i.k),
    "kmeans, large": lambda i: (kdist.kmeans, i.draw_points(4_000), i.k),
    "nearest": lambda i: (kdist.nearest, i.draw_points(1_000, 1), i.draw_points(50_000), i.k),
    "two_sample_test": lambda i: (
        kdist.two_sample_test,
        i.draw_points(1_000),
        i.draw_points(1_000, 1),
    ),
    "compare_groups": lambda i: (
        kdist.compare_groups,
        points := i.draw_points(1_200),
        np.arange(len(points)) % 4,
    ),
    "distance, normalized": lambda i: (
        partial(kdist.distance, normalize=True),
        i.draw_batch(20_000),
        i.draw_batch(20_000, 1),
    ),
    "witness": lambda i: (kdist.witness, *(i.draw_points(3_000, seed) for seed in range(3))),
    "estimate": lambda i: (
        kdist.estimate,
        i.draw_linear_points(30_000),
        i.draw_linear_points(30_000, 1),
    ),
    "two_sample_test, estimate": lambda i: (
        partial(kdist.two_sample_test, method="estimate"),
        i.draw_linear_points(30_000),
        i.draw_linear_points(30_000, 1),
    ),
    "compress, sampler": lambda i: (kdist.compress, partial(sample_uniform, i.dim), i.k),
    "energy_score": lambda i: (kdist.energy_score, *i.draw_ensembles(20_000, 6)),
    "crps": lambda i: (kdist.crps, *i.draw_ensembles(100_000)),
    "distance_correlation": lambda i: (
        kdist.distance_correlation,
        i.draw_points(3_000),
        i.draw_points(3_000, 1),
    ),
    "independence_test": lambda i: (
        kdist.independence_test,
        i.draw_points(400),
        i.draw_points(400, 1),
    ),
    "median_distance": lambda i: (kdist.median_distance, i.draw_linear_points(30_000)),
    "mixture": lambda i: (kdist.mixture, i.draw_batch(2_000)),
}

GROUPS = {
    "size": {"tiny": {"size": 1e-4}, "usual": {}, "10 times": {"size": 10}},
    "transform": {"jit": {"transform": "jit"}, "grad": {"transform": "grad"}},
    "kernel": {
        "α = 0.5": {"kernel": kdist.Energy(0.5)},
        "Geodesic": {"kernel": kdist.Geodesic()},
        "Gaussian": {"kernel": kdist.Gaussian(0.5)},
        "Laplace": {"kernel": kdist.Laplace(0.5)},
        "Poincare": {"kernel": kdist.Poincare()},
        "a user's": {"kernel": compute_manhattan},
    },
    "dim": {f"d = {dim}": {"dim": dim} for dim in (2, 7, 384, 1024)},
    "k": {f"k = {k}": {"k": k} for k in (1, 10, 50)},
    "data": {
        "one of 5,000": {"longest": 5_000},
        "repeats": {"distinct": 20},
        "float64": {"dtype": np.float64},
        "off centre": {"offset": 5},
        "clusters": {"spread": 0.1},
        "tight clusters": {"spread": 0.01},
    },
}
TAKES_K = ("potential, batch", "shares", "select", "compress", "kmeans", "search", "nearest")


NO_KERNEL = ("kmeans", "nearest", "crps", "median_distance", "mixture")
NO_TRANSFORM = {"jit": ("gradient", "compare_groups", "compress, sampler")}
NO_TRANSFORM["grad"] = (*NO_TRANSFORM["jit"], "shares", "two_sample_test", "independence_test")


def is_applicable(label, overrides):
    if "transform" in overrides:
        return not label.startswith(NO_TRANSFORM[overrides["transform"]])
    if "kernel" in overrides:
        return not label.startswith(NO_KERNEL) and not label.endswith(("estimate", "normalized"))
    if "longest" in overrides:
        return label.endswith(("pairs", "many", "unbiased", "batch", "pairwise", "search"))
    return "k" not in overrides or label.startswith(TAKES_K)


def apply_transform(function, arguments, transform):
    """Return a call of the function, or of its gradient in the first points, under jit."""
    arrays = jax.device_put(
        {i: a for i, a in enumerate(arguments) if not isinstance(a, int | None)}
    )

    def call(arrays):
        return function(*(arrays.get(*pair) for pair in enumerate(arguments)))

    def compute_loss(points, arrays):
        first = arrays[0].with_table(points) if isinstance(arrays[0], kdist.Ragged) else points
        results = jax.tree.leaves(call(arrays | {0: first}))
        return sum(leaf.sum() for leaf in results if leaf.dtype.kind == "f")

    if transform == "jit":
        return partial(jax.jit(call), arrays)
    return partial(jax.jit(jax.grad(compute_loss)), getattr(arrays[0], "table", arrays[0]), arrays)


def time_calls(call, should_block=False):
    """Return the seconds of the first call, and the median of some later ones."""
    times = []
    while len(times) < 4 or (len(times) < 50 and sum(times[1:]) < 0.3):
        start = time.perf_counter()
        jax.block_until_ready(call()) if should_block else call()
        times.append(time.perf_counter() - start)
        if sum(times[1:]) > 5:
            break
    return times[0], median(times[1:])


def format_times(first, steady):
    return f"{1000 * steady:,.{0 if steady >= 0.01 else 1}f} ({first:.2f})"


def measure_function(label, overrides):
    inputs = replace(Input(), **overrides)
    function, *arguments = FUNCTIONS[label](inputs)
    if not label.startswith(NO_KERNEL):
        function = partial(function, kernel=inputs.kernel)
    if inputs.transform:
        return time_calls(apply_transform(function, arguments, inputs.transform), True)
    return time_calls(
        partial(function, *arguments), label.startswith(("gradient", "compress, sampler"))
    )


def measure_variant(label, variant):
    return measure_function(
        label, next(group[variant] for group in GROUPS.values() if variant in group)
    )


def measure_cell(label, variant, runs, release):
    def measure_medians(source):
        timings = [
            call_in_fresh_process(measure_variant, label, variant, source=source)
            for _ in range(runs)
        ]
        return np.median(timings, axis=0)

    current = measure_medians(None)
    if not release:
        return format_times(*current)
    first, steady = measure_medians(release) / current
    return f"{format_times(*current)}; {steady:.2f}x ({first:.1f}x)"


def main():
    parser = argparse.ArgumentParser("python -m benchmarks.survey", description=__doc__)
    parser.add_argument("--groups", nargs="+", choices=GROUPS, default=list(GROUPS))
    parser.add_argument("--functions", nargs="+", default=[""], help="prefixes of the row labels")
    parser.add_argument("--variants", nargs="+", help="only these columns")
    parser.add_argument("--runs", type=int, default=3, help="fresh processes for each cell")
    parser.add_argument(
        "--release", help="a checkout of kdist: add how many times as long it takes"
    )
    options = parser.parse_args()
    variants = {
        name: overrides
        for group in options.groups
        for name, overrides in GROUPS[group].items()
        if name in (options.variants or [name])
    }
    print(f"| | {' | '.join(variants)} |\n|---{'|--:' * len(variants)}|")
    for label in FUNCTIONS:
        if label.startswith(tuple(options.functions)):
            cells = [
                measure_cell(label, name, options.runs, options.release)
                if is_applicable(label, overrides)
                else ""
                for name, overrides in variants.items()
            ]
            print(f"| {label} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
