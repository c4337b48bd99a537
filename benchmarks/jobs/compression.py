"""Compression, selection from a large set, k-means and projection."""

from functools import cache, partial

import numpy as np
from scipy.spatial.distance import cdist

import kdist
from benchmarks import data
from benchmarks.harness import Entry, job

KDIST = ("kdist:compress", "kdist:kmeans", "kdist:nearest")


@cache
def compile_adam_baseline():
    """Return jit(vmap) of the thesis's algorithm: 100 Adam steps from random points."""
    import jax
    import jax.numpy as jnp
    import optax

    def compute_mean_distance(a, x, b, y):
        return a @ jnp.sqrt(1e-12 + ((x[:, None] - y[None]) ** 2).sum(-1)) @ b

    def compress_item(x, a, start):
        b, adam = jnp.full(3, 1 / 3), optax.adam(0.1)
        gradient = jax.grad(
            lambda z: compute_mean_distance(a, x, b, z) - compute_mean_distance(b, z, b, z) / 2
        )

        def apply_update(_, state):
            updates, optimizer_state = adam.update(gradient(state[0]), state[1])
            return state[0] + updates, optimizer_state

        return jax.lax.fori_loop(0, 100, apply_update, (start, adam.init(start)))[0]

    return jax.jit(jax.vmap(compress_item))


@job("Compress 10,000 sentences to 3", unit="Sentences", targets={"jit(vmap) of Adam": 3})
def compress(scale):
    table, count = data.create_word_table(), int(10_000 * scale)
    rows, lengths = data.draw_sentences(count)
    padded, weights = data.pad_sentences(rows, lengths)
    starts = np.random.default_rng(0).standard_normal((count, 3, 50), np.float32) / 50**0.5

    def run_adam(batch):
        spans = [slice(i, i + batch) for i in range(0, count, batch)]
        return np.concatenate(
            [compile_adam_baseline()(table[padded[s]], weights[s], starts[s]) for s in spans]
        )

    def format_score(points):
        sets = (table[words] for words in data.split_sentences(rows, lengths))
        values = [
            cdist(x, z).mean() - cdist(x, x).mean() / 2 - cdist(z, z).mean() / 2
            for x, z in zip(sets, points, strict=True)
        ]
        return f"mean d² {np.mean(values):.5f}"

    def run_kdist():
        return kdist.compress(kdist.ragged(rows, table=table, lengths=lengths), 3).points

    return {
        "kdist": Entry(run_kdist, count, imports=KDIST, score=format_score),
        "jit(vmap) of Adam": Entry(run_adam, count, (250, 2000), ("optax",), format_score),
    }


@job("Compress 100,000 points in 10 dimensions to 500", unit="Points")
def compress_large(scale):
    x = data.draw_gaussian_samples(int(100_000 * scale), 10)[0]

    def format_score(result):
        return f"d² {result.squared_distance:.3g}, from {result.losses[0]:.3g}"

    return {
        "kdist": Entry(lambda: kdist.compress(x, 500), len(x), imports=KDIST, score=format_score)
    }


@job("Select 128 of 16,384 points, d = 50, Gaussian", unit="Points", targets={"coreax": 10})
def select(scale):
    x, width = data.draw_gaussian_samples(int(16_384 * scale), 50)[0], 50**0.5

    def format_score(indices):
        value = kdist.squared_distance(x, x[np.asarray(indices)], kernel=kdist.Gaussian(width))
        return f"d² {value:.4g}"

    @cache
    def compile_herding(block):
        import coreax.solvers
        import equinox

        kernel = coreax.kernels.SquaredExponentialKernel(width)
        return equinox.filter_jit(
            coreax.solvers.KernelHerding(128, kernel, block_size=block).reduce
        )

    def run_coreax(block):
        import coreax.solvers

        return np.asarray(compile_herding(block)(coreax.Data(x))[0].unweighted_indices)

    def run_goodpoints():
        from goodpoints.compress import compresspp_kt

        widths = np.array([2 * width**2])
        return compresspp_kt(x.astype(float), b"gaussian", k_params=widths, g=4, seed=0)

    def run_kdist(method):
        return kdist.select(x, 128, kernel=kdist.Gaussian(width), method=method).indices

    entry = partial(Entry, count=len(x), score=format_score)
    return {
        "kdist": entry(partial(run_kdist, "auto"), imports=KDIST),
        "kdist, greedy": entry(partial(run_kdist, "greedy"), imports=KDIST),
        "coreax": entry(run_coreax, settings=(1024, 256), imports=("coreax.solvers",)),
        "goodpoints (Compress++, g = 4)": entry(run_goodpoints, imports=("goodpoints.compress",)),
    }


@job("k-means on 10,000 sentences, k = 3", unit="Sentences", targets={"scikit-learn loop": 20})
def kmeans(scale):
    table, count = data.create_word_table(), int(10_000 * scale)
    rows, lengths = data.draw_sentences(count)
    sample = data.split_sentences(*data.take_sentences((rows, lengths), 2000))

    def run_sklearn():
        from sklearn.cluster import KMeans

        fits = (KMeans(3, random_state=i).fit(table[words]) for i, words in enumerate(sample))
        return [fit.inertia_ / len(fit.labels_) for fit in fits]

    def run_kdist():
        return kdist.kmeans(kdist.ragged(rows, table=table, lengths=lengths), 3).inertia

    def format_score(inertias):
        return f"mean inertia {np.mean(inertias[: len(sample)]):.4f}"

    return {
        "kdist": Entry(run_kdist, count, imports=KDIST, score=format_score),
        "scikit-learn loop": Entry(
            run_sklearn, len(sample), (), ("sklearn.cluster",), format_score
        ),
    }


@job("The nearest of 400,000 words to 3,000 points", unit="Points", targets={"NumPy": 2})
def nearest(scale):
    table, rng = data.load_glove()[1], np.random.default_rng(0)
    # The means of three words, as the thesis's methods give.
    points = table[rng.integers(20_000, size=(int(3000 * scale), 3))].mean(axis=1)

    def run_numpy(chunk):
        unit_vectors = table / np.linalg.norm(table, axis=1, keepdims=True)
        spans = range(0, len(points), chunk)
        return np.concatenate(
            [(points[i : i + chunk] @ unit_vectors.T).argmax(axis=1) for i in spans]
        )

    return {
        "kdist": Entry(
            lambda: kdist.nearest(points, table).indices[:, 0], len(points), imports=KDIST
        ),
        "NumPy": Entry(run_numpy, len(points), (128, 16, 512)),
    }
