"""Distances between pairs of sentences, and the best triplet of each."""

from functools import cache, partial
from itertools import combinations, pairwise

import numpy as np

import kdist
from benchmarks import data
from benchmarks.harness import Entry, job

KDIST = ("kdist:distance", "kdist:select")
BATCH_SIZES = (128, 64, 256, 512, 2048, 16384)


def get_torch_device():
    import torch

    return torch.device("cuda" if torch.cuda.is_available() else "cpu")


def map_torch_batches(loss, table, first, second, batch_size, by_length=False):
    """Apply loss(a, x, b, y) to batches of sentences, each padded to its maximum length."""
    import torch

    device = get_torch_device()
    table = torch.from_numpy(table).to(device)
    order = np.lexsort((second[1], first[1])) if by_length else np.arange(len(first[1]))
    padded_sets = [
        (
            *(torch.from_numpy(a[order]).to(device) for a in data.pad_sentences(*sentences)),
            sentences[1][order],
        )
        for sentences in (first, second)
    ]
    values = []
    for start in range(0, len(order), batch_size):
        span, arguments = slice(start, start + batch_size), []
        for rows, weights, lengths in padded_sets:
            width = lengths[span].max()
            points = torch.nn.functional.embedding(rows[span, :width], table)
            arguments += [weights[span, :width], points]
        values.append(loss(*arguments))
    return torch.cat(values).cpu().numpy()[np.argsort(order)]


def compute_geomloss_energy(*arguments):
    import geomloss

    return geomloss.SamplesLoss("energy", backend="tensorized")(*arguments)


def compute_torch_loss(kernel, a, x, b, y):
    def compute_mean(u, p, v, q):
        return (u[:, None] @ kernel(p, q) @ v[:, :, None])[:, 0, 0]

    return compute_mean(a, x, b, y) - compute_mean(a, x, a, x) / 2 - compute_mean(b, y, b, y) / 2


def compute_torch_angles(x, y):
    return (x @ y.mT).clamp_(-1, 1).acos_()


def compute_torch_distances(x, y):
    import torch

    return torch.cdist(x, y, compute_mode="use_mm_for_euclid_dist")


def build_sentence_pairs(scale, dim=50, kernel=None):
    count, table = int(100_000 * scale), data.create_word_table(dim)
    first, second = data.draw_sentences(count, 0), data.draw_sentences(count, 1)
    peer_inputs = [data.take_sentences(sentences, 20_000) for sentences in (first, second)]

    def run_kdist():
        mus, nus = (kdist.ragged(rows, table=table, lengths=n) for rows, n in (first, second))
        return kdist.squared_distance(mus, nus, kernel=kernel or kdist.Energy())

    def create_peer_entry(loss, **options):
        module = "geomloss" if loss is compute_geomloss_energy else "torch"
        run = partial(map_torch_batches, loss, table, *peer_inputs, **options)
        return Entry(
            run, len(peer_inputs[0][1]), BATCH_SIZES[: 6 if data.has_gpu() else 4], (module,)
        )

    return {"kdist": Entry(run_kdist, count, imports=KDIST)}, create_peer_entry, table, peer_inputs


@job(
    "100,000 sentence pairs, d = 50",
    unit="Pairs",
    targets={"geomloss, sorted by length": 5, "dcor loop": 50},
)
def pairs(scale):
    entries, create_peer_entry, table, peer_inputs = build_sentence_pairs(scale)
    sample = list(
        zip(
            *(
                data.split_sentences(*data.take_sentences(sentences, 3000))
                for sentences in peer_inputs
            ),
            strict=True,
        )
    )

    def run_dcor():
        import dcor

        return [dcor.energy_distance(table[x], table[y]) / 2 for x, y in sample]

    return entries | {
        "geomloss": create_peer_entry(compute_geomloss_energy),
        "geomloss, sorted by length": create_peer_entry(compute_geomloss_energy, by_length=True),
        "torch": create_peer_entry(
            partial(compute_torch_loss, compute_torch_distances), by_length=True
        ),
        "dcor loop": Entry(run_dcor, len(sample), imports=("dcor",)),
    }


@job(
    "100,000 sentence pairs, d = 300",
    unit="Pairs",
    targets={"geomloss, sorted by length": 2, "torch": 2},
)
def pairs300(scale):
    entries, create_peer_entry, *_ = build_sentence_pairs(scale, 300)
    return entries | {
        "geomloss, sorted by length": create_peer_entry(compute_geomloss_energy, by_length=True),
        "torch": create_peer_entry(
            partial(compute_torch_loss, compute_torch_distances), by_length=True
        ),
    }


@job("100,000 sentence pairs, Geodesic", unit="Pairs", targets={"torch": 2})
def geodesic(scale):
    entries, create_peer_entry, *_ = build_sentence_pairs(scale, kernel=kdist.Geodesic())
    return entries | {
        "torch": create_peer_entry(
            partial(compute_torch_loss, compute_torch_angles), by_length=True
        )
    }


@job("A million sentence pairs", unit="Pairs")
def million(scale):
    return build_sentence_pairs(10 * scale)[0]


@job("100,000 pairs given as lists of arrays", unit="Pairs", targets={"geomloss": 3})
def arrays(scale):
    table, count = data.create_word_table(), int(100_000 * scale)
    xs, ys = (
        [table[s] for s in data.split_sentences(*data.draw_sentences(count, seed))]
        for seed in (0, 1)
    )

    def run_geomloss(batch_size):
        import torch

        def pad_sets(sets):
            points = torch.nn.utils.rnn.pad_sequence(list(map(torch.from_numpy, sets)), True)
            lengths = torch.tensor(list(map(len, sets)))[:, None]
            weights = (torch.arange(points.shape[1]) < lengths) / lengths
            return weights.to(get_torch_device()), points.to(get_torch_device())

        spans = [
            slice(i, min(i + batch_size, peer_count)) for i in range(0, peer_count, batch_size)
        ]
        return (
            torch.cat([compute_geomloss_energy(*pad_sets(xs[s]), *pad_sets(ys[s])) for s in spans])
            .cpu()
            .numpy()
        )

    peer_count = min(count, 20_000)
    return {
        "kdist": Entry(
            lambda: kdist.squared_distance(kdist.ragged(xs), kdist.ragged(ys)), count, imports=KDIST
        ),
        "geomloss": Entry(run_geomloss, peer_count, BATCH_SIZES[:4], ("geomloss",)),
    }


@job("One pair of sentences a call", unit="Calls", targets={"dcor": 1})
def single(scale):
    table, count = data.create_word_table(), int(1000 * scale)
    sets = [table[s] for s in data.split_sentences(*data.draw_sentences(count + 1))]

    def run_loop(module):
        function = __import__(module).energy_distance
        return [function(x, y) for x, y in pairwise(sets)]

    return {
        "kdist": Entry(partial(run_loop, "kdist"), count, imports=KDIST),
        "dcor": Entry(partial(run_loop, "dcor"), count, imports=("dcor",)),
    }


@job("The exact best 3 words of 100,000 sentences", unit="Sentences", targets={"NumPy loop": 10})
def triplets(scale):
    table, count = data.create_word_table(), int(100_000 * scale)
    rows, lengths = data.draw_sentences(count)
    sample = data.split_sentences(*data.take_sentences((rows, lengths), 10_000))

    def run_kdist():
        batch = kdist.ragged(rows, table=table, lengths=lengths)
        return kdist.select(batch, 3, method="exact").squared_distance

    @cache
    def enumerate_triplets(n):
        return np.array(list(combinations(range(n), 3))).T

    def compute_min_distance(words):
        from scipy.spatial.distance import cdist

        x = table[words]
        h = cdist(x, x)
        potential, (i, j, k) = h.mean(axis=0), enumerate_triplets(len(x))
        values = (potential[i] + potential[j] + potential[k]) / 3 - (
            h[i, j] + h[i, k] + h[j, k]
        ) / 9
        return values.min() - potential.mean() / 2

    return {
        "kdist": Entry(run_kdist, count, imports=KDIST),
        "NumPy loop": Entry(
            lambda: list(map(compute_min_distance, sample)), len(sample), imports=("scipy.spatial",)
        ),
    }
