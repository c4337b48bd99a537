"""The jobs and contenders of `benchmarks.gpu`. All arguments are on the device before timing.

Peers multiply in full float32. Their sentences come sorted by length, padded and in batches, and
that preparation is not timed. kdist gets the ragged batches as they are.
"""

from functools import partial
from typing import NamedTuple

import numpy as np

from benchmarks import data
from benchmarks.gpu_solvers import PLAIN_SOLVERS, run_kdist

WIDTHS = (16, 20, 28)
"""The lengths to which the peers' sentences are padded."""

STEP_SIZE = 2**28
"""The floats in the largest temporary of one step of a peer."""


class Job(NamedTuple):
    """`kind` is "pairs", "step" (with the table's gradient), "large", "pairwise" or a solver."""

    title: str
    kind: str
    size: int
    dim: int


JOBS = {
    "pairs50": Job("A million ragged sentence pairs, d = 50", "pairs", 10**6, 50),
    "pairs384": Job("200,000 ragged sentence pairs, d = 384", "pairs", 200_000, 384),
    "large64": Job("131,072 points a side, d = 64, value and gradient", "large", 2**17, 64),
    "large768": Job("32,768 points a side, d = 768, value and gradient", "large", 2**15, 768),
    "large3": Job("131,072 points a side, d = 3, value and gradient", "large", 2**17, 3),
    "pairwise": Job("pairwise of 10,000 sentences, d = 50", "pairwise", 10_000, 50),
    "step": Job("Value and gradient of 4,096 ragged pairs, d = 64", "step", 4096, 64),
    "triplets": Job("The best 3 words of 200,000 sentences, d = 50", "triplets", 200_000, 50),
    "compress": Job("Compress 50,000 points to 256, d = 10", "compress", 50_000, 10),
    "test": Job("999 permutations of 20,000 points, d = 50", "test", 10_000, 50),
}


def create_sentences(job, scale):
    table = np.random.default_rng(0).standard_normal((20_000, job.dim), np.float32)
    table /= np.linalg.norm(table, axis=1, keepdims=True)
    return table, [data.draw_sentences(int(job.size * scale), seed) for seed in (0, 1)]


def create_padded_batches(job, sentence_sets):
    """Return batches of (rows, weights, rows, weights), and each pair's index in them."""
    arrays = [array for sentences in sentence_sets for array in data.pad_sentences(*sentences)]
    arrays[0], arrays[2] = arrays[0].astype(np.int32), arrays[2].astype(np.int32)
    if job.kind == "step":  # too small to gain from sorting
        return [arrays], np.arange(len(arrays[0]))
    classes, batches, order = (
        np.searchsorted(WIDTHS, np.maximum(sentence_sets[0][1], sentence_sets[1][1])),
        [],
        [],
    )
    for index, width in enumerate(WIDTHS):
        members = np.flatnonzero(classes == index)
        count = -(-len(members) * width * job.dim // STEP_SIZE)
        for part in np.resize(members, (count, -(-len(members) // count))):
            batches.append([array[part, :width] for array in arrays])
            order.append(part)
    return batches, np.unique(np.concatenate(order), return_index=True)[1]


def compile_in_jax(function, *arguments):
    import jax

    compiled, arguments = jax.jit(function), jax.device_put(arguments)
    return lambda: jax.block_until_ready(compiled(*arguments))


def combine_value_and_gradient(loss):
    import jax

    def compute(*arguments):
        value, gradient = jax.value_and_grad(loss)(*arguments)
        return jax.lax.optimization_barrier((value, gradient))[1]  # so that both are computed

    return compute


def create_program(implementation, job, scale):
    """Return kdist's function for a job, and then its arguments."""
    import kdist

    if job.kind in ("compress", "test"):
        function = partial(run_kdist, job.kind)
        arguments = data.draw_gaussian_samples(int(job.size * scale), job.dim)
    elif job.kind == "large":
        function = combine_value_and_gradient(kdist.squared_distance)
        arguments = data.draw_gaussian_samples(int(job.size * scale), job.dim)
    else:
        table, sentence_sets = create_sentences(job, scale)
        arguments = (
            table,
            *(kdist.ragged(rows, table=table, lengths=n) for rows, n in sentence_sets),
        )

        def score_pairs(table, mus, nus):
            return kdist.squared_distance(mus.with_table(table), nus.with_table(table))

        function = {
            "pairs": score_pairs,
            "step": combine_value_and_gradient(lambda *arguments: score_pairs(*arguments).mean()),
            "pairwise": lambda table, mus, _: kdist.pairwise(mus.with_table(table)),
            "triplets": lambda table, mus, _: run_kdist("triplets", mus.with_table(table)),
        }[job.kind]

    def compute(*arguments):
        with kdist.use_implementation(implementation):
            return function(*arguments)

    return compute, *arguments


def build_kdist(implementation, job, scale):
    return compile_in_jax(*create_program(implementation, job, scale))


def compute_distances(xp, multiply, x, y):
    """Return all distances: by differences in 3 dimensions, else by a Gram matrix."""
    if x.shape[-1] <= 3:
        r2 = sum((x[..., c, None] - y[..., None, :, c]) ** 2 for c in range(x.shape[-1]))
    else:
        r2 = (x * x).sum(-1)[..., None] + (y * y).sum(-1)[..., None, :] - 2 * multiply(x, y.mT)
    return xp.sqrt(xp.clip(r2, min=1e-12))


def compute_plain_loss(get_distances, a, x, b, y):
    def compute_mean(a, x, b, y):
        return ((get_distances(x, y) * b[..., None, :]).sum(-1) * a).sum(-1)

    return compute_mean(a, x, b, y) - compute_mean(a, x, a, x) / 2 - compute_mean(b, y, b, y) / 2


def compute_block_loss(get_distances, rows, x, y):
    """Return terms of d² whose gradient in `rows`, a block of x, is that of d² itself."""
    return (get_distances(rows, y).sum() - get_distances(rows, x).sum()) / float(len(x) ** 2)


def compute_cross_means(get_distances, x, a, y, b):
    h = get_distances(x.reshape(-1, x.shape[-1]), y.reshape(-1, y.shape[-1]))
    return ((h.reshape(*a.shape, *b.shape) * a[:, :, None, None]).sum(1) * b).sum(2)


def convert_to_distances(xp, cross):
    within = xp.diagonal(cross) / 2
    return xp.sqrt(xp.clip(cross - within[:, None] - within[None], min=0))


def build_plain_jax(job, scale):
    import jax
    import jax.numpy as jnp

    get_distances = partial(compute_distances, jnp, partial(jnp.matmul, precision="highest"))
    if job.kind in PLAIN_SOLVERS:
        arguments = data.draw_gaussian_samples(int(job.size * scale), job.dim)
        if job.kind == "triplets":
            table, sentence_sets = create_sentences(job, scale)
            arguments = table, *data.pad_sentences(*sentence_sets[0])
        return compile_in_jax(partial(PLAIN_SOLVERS[job.kind], get_distances), *arguments)
    if job.kind == "large":

        def compute(x, y):
            def process_block(blocks):
                loss = partial(compute_block_loss, get_distances)
                return jax.value_and_grad(loss)(blocks[0], x, y), get_distances(blocks[1], y).sum()

            shape = max(len(x) ** 2 // STEP_SIZE, 1), -1, job.dim
            results = jax.lax.map(process_block, (x.reshape(shape), y.reshape(shape)))
            return jax.lax.optimization_barrier(results)[0][1].reshape(x.shape)

        return compile_in_jax(compute, *data.draw_gaussian_samples(int(job.size * scale), job.dim))
    table, sentence_sets = create_sentences(job, scale)
    if job.kind == "pairwise":

        def compute(table, rows, weights):
            x, shape = table[rows], (len(rows) // 40, 40, 28)
            blocks = x.reshape(*shape, -1), weights.reshape(shape)
            cross = jax.lax.map(
                lambda b: compute_cross_means(get_distances, *b, x, weights), blocks
            )
            return convert_to_distances(jnp, cross.reshape(len(rows), -1))

        return compile_in_jax(compute, table, *data.pad_sentences(*sentence_sets[0]))

    def score_pairs(table, batches, positions):
        values = [
            compute_plain_loss(get_distances, a, table[i], b, table[j]) for i, a, j, b in batches
        ]
        return jnp.concatenate(values)[positions]

    step = combine_value_and_gradient(lambda *arguments: score_pairs(*arguments).mean())
    function = step if job.kind == "step" else score_pairs
    return compile_in_jax(function, table, *create_padded_batches(job, sentence_sets))


def build_torch(variant, job, scale):
    """Build "compile", "embedding_bag", or one of geomloss's backends."""
    import torch
    from torch.nn.functional import embedding, embedding_bag

    device = "cuda" if torch.cuda.is_available() else "cpu"
    get_distances = partial(compute_distances, torch, torch.matmul)
    is_geomloss = variant in ("tensorized", "online")
    compile_function = partial(torch.compile, dynamic=False, disable=is_geomloss)
    loss = partial(compute_plain_loss, get_distances)
    if is_geomloss:
        import geomloss

        loss = geomloss.SamplesLoss("energy", backend=variant)

    def upload(*arrays):
        return [torch.from_numpy(np.ascontiguousarray(array)).to(device) for array in arrays]

    def synchronize(compute):
        def run():
            answer = compute()
            if device == "cuda":
                torch.cuda.synchronize()
            return answer

        return run

    is_supported = {
        "compile": True,
        "embedding_bag": job.kind == "pairwise",
        "tensorized": job.kind in ("pairs", "step"),  # it materializes every matrix
        "online": job.kind != "pairwise",
    }
    if job.kind in PLAIN_SOLVERS or not is_supported[variant]:
        return None
    if job.kind == "large":
        x, y = upload(*data.draw_gaussian_samples(int(job.size * scale), job.dim))
        if is_geomloss:
            return synchronize(lambda: torch.autograd.grad(loss(x.requires_grad_(), y), x)[0])
        block_loss = compile_function(partial(compute_block_loss, get_distances))
        block_sum = compile_function(lambda rows, y: get_distances(rows, y).sum())

        def differentiate():
            gradients, count = [], max(len(x) ** 2 // STEP_SIZE, 1)
            for rows, others in zip(x.chunk(count), y.chunk(count), strict=True):
                rows = rows.detach().requires_grad_()
                gradients += torch.autograd.grad(block_loss(rows, x, y), rows)
                block_sum(others, y)
            return torch.cat(gradients)

        return synchronize(differentiate)
    table, sentence_sets = create_sentences(job, scale)
    (table,) = upload(table)
    if variant == "embedding_bag":  # kdist's algorithm: h once for each pair of words
        rows, lengths = upload(*sentence_sets[0])
        weights, starts = (1 / lengths).repeat_interleave(lengths), lengths.cumsum(0) - lengths
        average = partial(
            embedding_bag, rows.long(), offsets=starts, mode="sum", per_sample_weights=weights
        )
        tabulate = compile_function(lambda table: get_distances(table, table))
        convert = compile_function(partial(convert_to_distances, torch))
        return synchronize(lambda: convert(average(average(tabulate(table)).T.contiguous())))
    if job.kind == "pairwise":
        rows, weights = upload(*data.pad_sentences(*sentence_sets[0]))
        cross_means = compile_function(partial(compute_cross_means, get_distances))

        def compute_matrix():
            x = table[rows]
            blocks = zip(x.split(40), weights.split(40), strict=True)
            cross = torch.cat([cross_means(*block, x, weights) for block in blocks])
            return convert_to_distances(torch, cross)

        return synchronize(compute_matrix)
    batches, positions = create_padded_batches(job, sentence_sets)
    batches, (positions,) = [upload(*batch) for batch in batches], upload(positions)

    @compile_function
    def score_pairs(table, i, a, j, b):
        return loss(a, embedding(i, table), b, embedding(j, table))

    if job.kind == "step":
        table.requires_grad_()
        return synchronize(
            lambda: torch.autograd.grad(score_pairs(table, *batches[0]).mean(), table)[0]
        )
    return synchronize(
        lambda: torch.cat([score_pairs(table, *batch) for batch in batches])[positions]
    )


CONTENDERS = {
    "kdist": partial(build_kdist, "mosaic_gpu"),
    "kdist, XLA": partial(build_kdist, "xla"),
    "plain JAX": build_plain_jax,
    "torch.compile": partial(build_torch, "compile"),
    "embedding_bag": partial(build_torch, "embedding_bag"),
    "geomloss": partial(build_torch, "tensorized"),
    "KeOps": partial(build_torch, "online"),
}
