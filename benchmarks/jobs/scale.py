"""All pairs, large sets, permutation tests and scalars."""

from functools import cache, partial

import numpy as np
from scipy.spatial.distance import pdist

import kdist
from benchmarks import data
from benchmarks.harness import Entry, job
from benchmarks.jobs.distances import compute_geomloss_energy, get_torch_device, map_torch_batches
from benchmarks.similarity import compute_transport_cost

KDIST = ("kdist:pairwise", "kdist:two_sample_test")


@job(
    "All pairs of 4,000 sentences",
    unit="Pairs",
    targets={"SciPy": 3, "geomloss": 200},
    tolerance=1e-2,  # geomloss puts a sentence at about 3e-3 from itself
)
def all_pairs(scale):
    table, count = data.create_word_table(), int(4000 * scale)
    rows, lengths = data.draw_sentences(count)
    sets = data.split_sentences(rows, lengths)

    def run_scipy():
        from scipy.sparse import csr_array

        used, columns = np.unique(rows, return_inverse=True)
        weights = np.repeat(1 / lengths, lengths).astype(np.float32)
        a = csr_array((weights, columns, np.r_[0, np.cumsum(lengths)]))
        words = table[used]
        h = (-2 * words) @ words.T  # the words have length 1
        h += 2
        np.fill_diagonal(h, 0)
        np.sqrt(np.maximum(h, 0, out=h), out=h)
        cross = a @ (a @ h).T
        half = cross.diagonal() / 2
        cross -= half[:, None]
        cross -= half
        return np.sqrt(np.maximum(cross, 0, out=cross), out=cross)

    def run_geomloss(batch):
        first = (np.concatenate([np.tile(s, count) for s in sets[:4]]), lengths[:4].repeat(count))
        second = (np.tile(rows, 4), np.tile(lengths, 4))
        squared = map_torch_batches(compute_geomloss_energy, table, first, second, batch)
        return np.sqrt(squared.clip(0)).reshape(4, count)

    def run_pot():
        return [
            compute_transport_cost(table[sets[0]], table[item_rows]) for item_rows in sets[:1000]
        ]

    def run_kdist():
        return kdist.pairwise(kdist.ragged(rows, table=table, lengths=lengths))

    return {
        "kdist": Entry(run_kdist, count**2, imports=KDIST),
        "SciPy": Entry(run_scipy, count**2, imports=("scipy.sparse",)),
        "geomloss": Entry(run_geomloss, 4 * count, (256, 128, 1024), ("geomloss",)),
        "POT, word mover's": Entry(
            run_pot, min(count, 1000), (), ("ot",), lambda _: "another distance"
        ),
    }


@job("The 5 nearest of 4,000 sentences to each", unit="Pairs")
def search(scale):
    table, count = data.create_word_table(), int(4000 * scale)
    rows, lengths = data.draw_sentences(count)
    batch = kdist.ragged(rows, table=table, lengths=lengths)
    return {"kdist": Entry(lambda: kdist.search(batch).indices, count**2, imports=KDIST)}


@job("All pairs of 1,000 documents of 200 to 600 words", unit="Pairs")
def documents(scale):
    table, lengths = (
        data.create_word_table(),
        np.random.default_rng(0).integers(200, 600, int(1000 * scale)),
    )
    rows = data.draw_sentences(lengths.sum() // 10)[0][: lengths.sum()]
    batch = kdist.ragged(rows, table=table, lengths=lengths)
    return {"kdist": Entry(lambda: kdist.pairwise(batch), len(batch) ** 2, imports=KDIST)}


@job("The 5 nearest to 1,000 of 16,000 sentences, over 200,000 distinct words", unit="Pairs")
def vocabulary(scale):
    table, lengths = (
        data.create_word_table(rows=200_000),
        data.draw_sentences(int(16_000 * scale))[1],
    )
    rows = np.resize(np.random.default_rng(0).permutation(len(table)), lengths.sum())
    batch = kdist.ragged(rows, table=table, lengths=lengths)
    queries = batch[:1000]
    count = len(queries) * len(batch)
    return {"kdist": Entry(lambda: kdist.search(queries, batch).indices, count, imports=KDIST)}


def build_large_set_entries(dim, gradient, scale, size=16_000):
    x, y = data.draw_gaussian_samples(int(size * scale), dim)

    @cache
    def compile_gradient():
        import jax

        return jax.jit(jax.value_and_grad(kdist.squared_distance))

    def run_kdist():
        return (
            np.asarray(compile_gradient()(x, y)[1]) if gradient else [kdist.squared_distance(x, y)]
        )

    def create_tensors(rows=None):
        import torch

        p, q = (torch.from_numpy(z[:rows]).to(get_torch_device()) for z in (x, y))
        return p.requires_grad_(gradient), q

    def run_cdist(chunk):
        import torch

        (p, q), total = create_tensors(), 0.0
        for left, right, factor in ((p, q, 1), (p, p, -0.5), (q, q, -0.5)):
            for start in range(0, len(left), chunk):
                # By symmetry, the x-x term needs a gradient through one of its arguments only.
                part = torch.cdist(left[start : start + chunk], right.detach()).sum()
                part = part * factor / len(left) / len(right)
                total += part.item()
                if part.requires_grad:
                    (part * (2 if right is p else 1)).backward()
        return p.grad.cpu().numpy() if gradient else [total]

    def run_keops():
        import geomloss

        p, q = create_tensors(keops_count)
        loss = geomloss.SamplesLoss("energy", backend="online")(p, q)
        if gradient:
            loss.backward()
        return loss.item()

    def format_keops_error(value):
        expected = kdist.squared_distance(x[:keops_count], y[:keops_count])
        return f"differs by {abs(value / expected - 1):.0e}"

    # On a CPU, KeOps would take minutes in high dimension. Its time is quadratic, like its count.
    keops_count = len(x) if dim < 10 or data.has_gpu() else len(x) // 5

    entry = partial(Entry, count=len(x) * len(y))
    return {
        "kdist": entry(run_kdist, imports=KDIST),
        "torch.cdist": entry(
            run_cdist, settings=(256, 64, 4096 if data.has_gpu() else 1024), imports=("torch",)
        ),
        "geomloss with KeOps": Entry(
            run_keops, keops_count**2, (), ("geomloss",), format_keops_error
        ),
    }


for dim in (3, 50, 300):
    for gradient in (False, True):
        job(
            f"Two sets of 16,000 points, d = {dim}, {'with gradient' if gradient else 'value'}",
            name=f"{'gradient' if gradient else 'large'}{dim}",
            unit="Point pairs",
            targets=dict.fromkeys(("torch.cdist", "geomloss with KeOps"), 2 if dim == 300 else 3),
            tolerance=1e-2,
        )(partial(build_large_set_entries, dim, gradient))


@job("100,000 points a side, d = 3, with gradient", unit="Point pairs")
def huge(scale):
    return {"kdist": build_large_set_entries(3, True, scale, 100_000)["kdist"]}


@job(
    "999 permutations of 1,000 + 1,000 points, d = 50",
    unit="Permutations",
    targets={"pted": 2, "dcor": 100},
)
def permutations(scale):
    x, y = data.draw_gaussian_samples(int(1000 * scale), 50)

    diagonal = np.mean([pdist(z[:1000]).mean() for z in (x, y)])

    def run_pted():
        import pted

        # pted leaves the diagonal out of its within-sample means; this puts it back.
        return [pted.pted(x, y, permutations=999, return_all=True)[0] + diagonal]

    def run_dcor():
        import dcor

        return [dcor.homogeneity.energy_test(x, y, num_resamples=199).statistic]

    return {
        "kdist": Entry(lambda: [kdist.two_sample_test(x, y).statistic], 999, imports=KDIST),
        "pted": Entry(run_pted, 999, imports=("pted",)),
        "dcor": Entry(run_dcor, 199, imports=("dcor",)),
    }


@job("A million scalars a side", unit="Points", targets={"SciPy": 1})
def scalars(scale):
    x, y = (z[:, 0].astype(float) for z in data.draw_gaussian_samples(int(1e6 * scale), 1))

    def run_scipy():
        from scipy.stats import energy_distance

        return [energy_distance(x, y) ** 2]

    return {
        "kdist": Entry(lambda: [kdist.energy_distance(x, y)], 2 * len(x), imports=KDIST),
        "SciPy": Entry(run_scipy, 2 * len(x), imports=("scipy.stats",)),
    }
