"""AdaGrad on a table `[n, 2, d]`, which holds each word's vector in two roles, word and context.

A batch holds every term of the loss that involves its own words, in either role. A step therefore
updates only those: it reads many rows of the table and writes few, and writing is the slow part.
"""

from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

Loss = Callable[[jax.Array, jax.Array, Any], jax.Array]
"""A function of `table[batch.words]`, which alone is differentiated, the table and the batch."""


def minimize_loss(
    loss: Loss, adagrad: optax.GradientTransformation, start: np.ndarray, batches: Iterable[Any]
) -> np.ndarray:
    """The table after one step for each batch."""
    table = jax.device_put(start)
    state = adagrad.init(start)
    for batch in batches:
        # The next batch is made during this step, but no more of them queue up.
        table, state = apply_step(loss, adagrad, table.block_until_ready(), state, batch)
    return np.asarray(table)


@partial(jax.jit, static_argnums=(0, 1), donate_argnums=(2, 3))
def apply_step(
    loss: Loss,
    adagrad: optax.GradientTransformation,
    table: jax.Array,
    state: optax.OptState,
    batch: Any,
) -> tuple[jax.Array, optax.OptState]:
    """One step in place, whose cost does not depend on the size of the table."""
    rows = batch.words
    gradient = jax.grad(lambda vectors: loss(vectors, table, batch).sum())(table[rows])
    # Accumulating first counts a word that recurs in the batch, and spares XLA a copy.
    state = jax.tree.map(lambda squares: squares.at[rows].add(gradient**2), state)
    before = jax.tree.map(lambda squares: squares[rows] - gradient**2, state)
    return table.at[rows].add(adagrad.update(gradient, before)[0]), state


def gather_opposite_vectors(table: jax.Array, words: Any) -> jax.Array:
    """For `words[..., role, l]`, their vectors in the other role."""
    rows = 2 * words + jnp.array([[1], [0]])
    return table.reshape(-1, table.shape[-1]).at[rows].get(mode="promise_in_bounds")
