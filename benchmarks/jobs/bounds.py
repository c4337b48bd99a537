"""Lower bounds on XLA's time: the matrix products of some jobs, with no kernel and no guards."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np

from benchmarks import data
from benchmarks.harness import Entry, job


def create_threaded_entry(function, argument_lists, count):
    import jax

    def run():
        with ThreadPoolExecutor(2) as pool:
            return list(
                pool.map(lambda arguments: compiled(*arguments).block_until_ready(), argument_lists)
            )

    compiled = jax.jit(function)
    return {"bare XLA": Entry(run, count)}


def sum_gram_roots(table, rows):
    """Gather each item's rows, and sum the roots of their Gram matrix."""
    import jax
    import jax.numpy as jnp

    def process_block(rows):
        x = table.at[rows].get(mode="promise_in_bounds")
        return jnp.sqrt(abs(jnp.einsum("pid,pjd->pij", x, x, precision="highest"))) @ jnp.ones(32)

    return jax.lax.map(process_block, rows)


@job("100,000 gathers and Gram matrices of 32 points, d = 50", unit="Pairs", tolerance=None)
def bare_pairs(scale):
    import jax

    rows = np.resize(data.draw_sentences(100_000)[0], (int(49 * scale), 16, 128, 32))
    table = jax.device_put(data.create_word_table())
    return create_threaded_entry(
        sum_gram_roots, [(table, block_rows) for block_rows in rows], rows[..., 0].size
    )


@job(
    "528 products of 1,000 × 50 by 50 × 1,000, as `large50` needs", unit="Products", tolerance=None
)
def bare_products(scale):
    import jax

    x = data.draw_gaussian_samples(33_000, 50)[0].reshape(33, 1000, 50)

    def compute_products(x):
        return jax.lax.map(
            lambda block: jax.numpy.matmul(block, x[0].T, precision="highest")[::999], x
        )

    return create_threaded_entry(compute_products, [(x,)] * int(16 * scale), 528 * scale)


@job(
    "The products of 3,000 points with 400,000 words, as `nearest` needs",
    unit="Points",
    tolerance=None,
)
def bare_nearest(scale):
    import jax

    table = jax.device_put(data.draw_gaussian_samples(200_000, 50)[0].reshape(100, 2000, 50))

    def compute_products(table, x):
        return jax.lax.map(
            lambda block: jax.numpy.matmul(block, x.T, precision="highest")[::999], table
        )

    return create_threaded_entry(
        compute_products, [(table, table[0, :1000])] * int(6 * scale), 3000 * scale
    )
