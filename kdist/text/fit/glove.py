"""GloVe (Pennington, Socher and Manning, 2014): weighted least squares on log co-occurrences.

A row of the table is a vector and then a bias. The counts are cut into strips, each a few entries
of one word's row. They are symmetric, so that row has the word's terms in both of its roles.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from scipy import sparse

from kdist._core.indexing import ceil_div, get_starts
from kdist._core.numerics import dot
from kdist.text.fit.adagrad import gather_opposite_vectors, minimize_loss
from kdist.text.fit.corpus import Corpus, Rounds

_WINDOW = 10
_X_MAX = 100
_EXPONENT = 0.75
_STRIP_LENGTH, _STRIPS_PER_STEP = 32, 256
_EPOCHS, _MIN_STEP_COUNT = 4, 200
# Rare pairs weigh about 0.01, so the usual accumulator of 1 would hold rare words still.
_ADAGRAD = optax.adagrad(learning_rate=0.2, initial_accumulator_value=0.03)


class Strips(NamedTuple):
    """`counts[s, l]` is the co-occurrence of `words[s]` and `others[s, l]`. 0 is padding."""

    words: np.ndarray
    others: np.ndarray
    counts: np.ndarray


def fit_glove(corpus: Corpus, dim: int, seed: int, rounds: Rounds) -> np.ndarray:
    """The mean of each word's two vectors."""
    counts = corpus.count_cooccurrences(_WINDOW)
    if not counts.nnz:
        raise ValueError("the corpus is too small for glove: no text has two words")
    table = train_table(cut_into_strips(counts), len(corpus.words), dim, seed, rounds)
    return np.asarray(table[..., :-1].mean(axis=1))


def cut_into_strips(counts: sparse.csr_array) -> Strips:
    """Deal each row out like cards, so that every strip has frequent words and rare ones."""
    lengths = np.diff(counts.indptr)
    strips = -(-lengths // _STRIP_LENGTH)
    position = np.arange(counts.nnz, dtype=lengths.dtype) - np.repeat(counts.indptr[:-1], lengths)
    slot, strip = np.divmod(position, np.repeat(strips, lengths))
    strip += np.repeat(get_starts(strips), lengths)
    others = np.zeros((strips.sum(), _STRIP_LENGTH), np.int32)
    values = np.zeros(others.shape, np.float32)
    others[strip, slot], values[strip, slot] = counts.indices, counts.data
    return Strips(np.repeat(np.arange(len(strips), dtype=np.int32), strips), others, values)


def train_table(strips: Strips, words: int, dim: int, seed: int, rounds: Rounds) -> np.ndarray:
    """The table after AdaGrad has passed over the strips a few times, in random order."""
    random = np.random.default_rng(seed)
    start = (random.random((words, 2, dim + 1), np.float32) - 0.5) / dim
    count = len(strips.words)
    steps = ceil_div(count, _STRIPS_PER_STEP)
    batches = (
        Strips(*(part[batch] for part in strips))
        for _ in rounds(max(_EPOCHS, _MIN_STEP_COUNT // steps))
        for batch in np.resize(random.permutation(count), (steps, ceil_div(count, steps)))
    )
    return minimize_loss(compute_loss, _ADAGRAD, start, batches)


def compute_loss(vectors: jax.Array, table: jax.Array, strips: Strips) -> jax.Array:
    """The strips' terms of Σ f(X) (w·w̃ + b + b̃ − log X)², once for each role."""
    others = gather_opposite_vectors(table, strips.others[:, None])
    # A 1 in place of the word's own bias picks up the other word's.
    fitted = jax.vmap(jax.vmap(dot))(others, vectors.at[..., -1].set(1))
    counts = strips.counts[:, None]
    errors = fitted + vectors[..., -1:] - jnp.log(jnp.where(counts > 0, counts, 1))
    return jnp.sum(jnp.minimum(counts / _X_MAX, 1) ** _EXPONENT * errors**2, axis=(0, 2))
