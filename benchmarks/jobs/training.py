"""Batches under jit and grad, and user-defined kernels, against a few lines of plain JAX."""

from dataclasses import dataclass
from functools import cache

import numpy as np

import kdist
from benchmarks import data
from benchmarks.harness import Entry, job
from benchmarks.jobs.distances import compute_torch_distances, compute_torch_loss, get_torch_device

KDIST = ("kdist:pairwise",)


def create_device_entry(function, *arguments, count):
    """Time a jitted function of arguments that are on the device already."""
    import jax

    compiled, arguments = jax.jit(function), jax.device_put(arguments)
    return Entry(lambda: jax.block_until_ready(compiled(*arguments)), count, imports=KDIST)


def compute_squared_distances(x, y):
    import jax.numpy as jnp

    products = jnp.einsum("...id,...jd->...ij", x, y, precision="highest")
    return jnp.maximum(
        (x * x).sum(-1)[..., None] + (y * y).sum(-1)[..., None, :] - 2 * products, 1e-12
    )


def compute_plain_loss(x, a, y, b, profile=None):
    """The usual three einsums, with no guard against cancellation."""
    import jax.numpy as jnp

    def compute_mean(x, a, y, b):
        return jnp.einsum(
            "...i,...ij,...j->...",
            a,
            (profile or jnp.sqrt)(compute_squared_distances(x, y)),
            b,
            precision="highest",
        )

    return compute_mean(x, a, y, b) - compute_mean(x, a, x, a) / 2 - compute_mean(y, b, y, b) / 2


def create_two_batches(count, words=5000, dim=64):
    table, sentence_sets = (
        data.create_word_table(dim, words),
        [data.draw_sentences(count, s, words) for s in (0, 1)],
    )
    padded = [
        (rows.astype(np.int32), weights)
        for rows, weights in (data.pad_sentences(*s) for s in sentence_sets)
    ]
    return (
        np.ascontiguousarray(table),
        [kdist.ragged(rows, table=table, lengths=n) for rows, n in sentence_sets],
        padded,
    )


def create_gradient_function(loss):
    import jax

    def compute_value_and_gradient(*arguments):
        value, gradient = jax.value_and_grad(loss)(*arguments)
        return gradient.at[0, 0].set(value * 1e-6)  # so that the value is computed, and compared

    return compute_value_and_gradient


@job(
    "Value and gradient of 256 ragged pairs in a 5,000 × 64 table",
    unit="Pairs",
    targets={"plain JAX": 1.5},
    tolerance=2e-2,  # plain JAX has spurious gradients between repeated words
)
def step(scale):
    table, batches, padded = create_two_batches(count := int(256 * scale))

    def run_kdist(table, mus, nus):
        return kdist.squared_distance(mus.with_table(table), nus.with_table(table)).mean()

    def run_plain_jax(table, first, second):
        return compute_plain_loss(table[first[0]], first[1], table[second[0]], second[1]).mean()

    @cache
    def create_tensors():
        import torch

        arrays = (table, *padded[0], *padded[1])
        return [torch.from_numpy(array).to(get_torch_device()) for array in arrays]

    def run_torch():
        import torch

        words, x, a, y, b = create_tensors()
        words, embed = words.detach().requires_grad_(), torch.nn.functional.embedding
        compute_torch_loss(
            compute_torch_distances, a, embed(x, words), b, embed(y, words)
        ).mean().backward()
        return words.grad.sum().item()

    return {
        "kdist": create_device_entry(
            create_gradient_function(run_kdist), table, *batches, count=count
        ),
        "torch": Entry(run_torch, count, imports=("torch",), score=lambda _: "not compared"),
        "plain JAX": create_device_entry(
            create_gradient_function(run_plain_jax), table, *padded, count=count
        ),
    }


@job("64 × 64 pairwise with its gradient", unit="Pairs", targets={"plain JAX": 2}, tolerance=2e-2)
def pairwise_step(scale):
    import jax.numpy as jnp

    table, batches, padded = create_two_batches(count := int(64 * scale))

    def run_kdist(table, mus, nus):
        return kdist.pairwise(mus.with_table(table), nus.with_table(table)).mean()

    def run_plain_jax(table, first, second):
        (x, a), (y, b) = ((table[rows], weights) for rows, weights in (first, second))
        h = jnp.sqrt(compute_squared_distances(*(z.reshape(-1, z.shape[-1]) for z in (x, y))))
        cross = jnp.einsum(
            "pi,piqj,qj->pq", a, h.reshape(*a.shape, *b.shape), b, precision="highest"
        )
        within = [
            jnp.einsum("pi,pij,pj->p", w, jnp.sqrt(compute_squared_distances(z, z)), w)
            for z, w in ((x, a), (y, b))
        ]
        return jnp.sqrt(cross - within[0][:, None] / 2 - within[1] / 2).mean()

    return {
        "kdist": create_device_entry(
            create_gradient_function(run_kdist), table, *batches, count=count**2
        ),
        "plain JAX": create_device_entry(
            create_gradient_function(run_plain_jax), table, *padded, count=count**2
        ),
    }


def compare_interfaces(function, batches, count):
    """Time one function from NumPy, and under jit with its arguments on the device."""
    return {
        "kdist": Entry(lambda: function(*batches), count, imports=KDIST),
        "kdist, under jit": create_device_entry(function, *batches, count=count),
    }


@job("100,000 ragged pairs, from NumPy and under jit", unit="Pairs")
def jit_pairs(scale):
    _, batches, _ = create_two_batches(count := int(100_000 * scale), 20_000, 50)
    return compare_interfaces(kdist.squared_distance, batches, count)


@job("pairwise of 1,500 sentences, from NumPy and under jit", unit="Pairs")
def jit_pairwise(scale):
    _, batches, _ = create_two_batches(count := int(1500 * scale), 20_000, 50)
    return compare_interfaces(kdist.pairwise, batches[:1], count**2)


@job("A padded batch of 100,000 pairs under jit", unit="Pairs", targets={"plain JAX": 1})
def padded(scale):
    table, _, sentence_sets = create_two_batches(count := int(100_000 * scale), 20_000, 50)
    mus, nus = (kdist.Measure(table[rows], weights) for rows, weights in sentence_sets)
    return {
        "kdist": create_device_entry(kdist.squared_distance, mus, nus, count=count),
        "plain JAX": create_device_entry(compute_plain_loss, *mus, *nus, count=count),
    }


@job(
    "A radial kernel of one's own, on 4,000 points a side, d = 50",
    unit="Point pairs",
    targets={"kdist, built in": 1 / 1.2, "plain JAX": 1},
)
def radial(scale):
    import jax.numpy as jnp

    @dataclass(frozen=True)
    class Bump(kdist.Radial):
        def profile(self, r2):
            return 1 - jnp.exp(-r2 / 98)

    return create_kernel_entries(
        scale, Bump().profile, {"kdist": Bump(), "kdist, built in": kdist.Gaussian(7.0)}
    )


@job(
    "A sum of five Gaussians, on 4,000 points a side, d = 50",
    unit="Point pairs",
    targets={"plain JAX": 1},
)
def gaussians(scale):
    import jax.numpy as jnp

    scales = [2.0, 4.0, 8.0, 16.0, 32.0]

    def profile(r2):
        return sum(1 - jnp.exp(r2 * (-0.5 / s**2)) for s in scales)

    return create_kernel_entries(scale, profile, {"kdist": sum(map(kdist.Gaussian, scales))})


def create_kernel_entries(scale, profile, kernels):
    x, y = data.draw_gaussian_samples(size := int(4000 * scale), 50)
    a = np.full(size, 1 / size, np.float32)
    losses = {
        name: lambda x, y, h=h: kdist.squared_distance(x, y, kernel=h)
        for name, h in kernels.items()
    }
    losses["plain JAX"] = lambda x, y: compute_plain_loss(x, a, y, a, profile)
    return {
        name: create_device_entry(lambda x, y, f=f: f(x, y)[None], x, y, count=size**2)
        for name, f in losses.items()
    }
