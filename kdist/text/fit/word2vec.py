"""Skip-gram with negative sampling (Mikolov et al., 2013).

The window, the noise, the thinning of frequent words and the passes are gensim's defaults. A batch
shares its noise words, which makes their terms one matrix product.
"""

from collections.abc import Iterator
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

from kdist._core.indexing import ceil_div
from kdist._core.numerics import dot
from kdist.text.fit.adagrad import gather_opposite_vectors, minimize_loss
from kdist.text.fit.corpus import Corpus, Rounds

_WINDOW = 5
_NEGATIVES = 5
_NOISE_EXPONENT = 0.75
_FREQUENT = 1e-3
_OFFSETS = np.r_[-_WINDOW:0, 1 : _WINDOW + 1]
# The chance that a window of random width reaches so far.
_REACH = np.float32(_WINDOW + 1 - abs(_OFFSETS)) / _WINDOW
_WORDS_PER_STEP, _NOISE_PER_STEP = 512, 32
_EPOCHS, _MIN_STEP_COUNT = 5, 200
_ADAGRAD = optax.adagrad(learning_rate=0.2, initial_accumulator_value=0.1)


class Windows(NamedTuple):
    """Occurrences of `words[s]`, each with its neighbours `others[s, l]`. A weight of 0 is padding.

    In role r, a word is set against each of `noise[r]`, with the weight `noise_weights[s, r]`.
    """

    words: np.ndarray
    others: np.ndarray
    weights: np.ndarray
    noise: np.ndarray
    noise_weights: np.ndarray


def fit_word2vec(corpus: Corpus, dim: int, seed: int, rounds: Rounds) -> np.ndarray:
    """Each word's vector in its role as a word, centred."""
    if not np.any(corpus.text[1:] == corpus.text[:-1]):
        raise ValueError("the corpus is too small for word2vec: no text has two words")
    vectors = train_table(corpus, dim, seed, rounds)[:, 0]
    # On a small corpus the vectors share one large component, which makes all words look alike.
    return np.asarray(vectors - vectors.mean(axis=0))


def train_table(corpus: Corpus, dim: int, seed: int, rounds: Rounds) -> np.ndarray:
    """The table after AdaGrad has passed over the corpus a few times, in random order."""
    random = np.random.default_rng(seed)
    start = (random.random((len(corpus.words), 2, dim), np.float32) - 0.5) / dim
    epochs = max(_EPOCHS, _MIN_STEP_COUNT // ceil_div(len(corpus.word), _WORDS_PER_STEP))
    batches = (batch for _ in rounds(epochs) for batch in _generate_epoch(corpus, random))
    return minimize_loss(compute_loss, _ADAGRAD, start, batches)


def _generate_epoch(corpus: Corpus, random: np.random.Generator) -> Iterator[Windows]:
    counts = np.bincount(corpus.word)
    # In a tiny vocabulary every word would count as frequent.
    rarity = max(_FREQUENT, 1 / len(counts)) * counts.sum() / counts
    kept = random.random(len(corpus.word), np.float32) < (np.sqrt(rarity) + rarity)[corpus.word]
    word = corpus.word[kept]
    text = np.pad(corpus.text[kept], _WINDOW, constant_values=-1)

    steps = ceil_div(len(word), _WORDS_PER_STEP)
    chances = counts**_NOISE_EXPONENT / np.sum(counts**_NOISE_EXPONENT)
    # A word meets noise words. As a context it is the noise, met by the words of the corpus.
    shape = steps, _NOISE_PER_STEP
    noise = np.stack([random.choice(len(counts), shape, p=chances), random.choice(word, shape)], 1)
    shares = np.bincount(word, minlength=len(counts)).clip(1) / len(word)
    rates = np.stack([np.ones(len(counts)), chances / shares], 1, dtype=np.float32)
    rates *= _NEGATIVES / _NOISE_PER_STEP

    order = np.resize(random.permutation(len(word)), (steps, _WORDS_PER_STEP))
    for positions, step_noise in zip(order, noise.astype(np.int32), strict=True):
        around = positions[:, None] + _OFFSETS
        words = word[positions]
        weights = _REACH * (text[around + _WINDOW] == text[positions[:, None] + _WINDOW])
        noise_weights = weights.sum(axis=1, keepdims=True) * rates[words]
        yield Windows(words, word.take(around, mode="clip"), weights, step_noise, noise_weights)


def compute_loss(vectors: jax.Array, table: jax.Array, windows: Windows) -> jax.Array:
    """The windows' terms of −Σ log σ(w·c) − Σ log σ(−w·noise), once for each role."""
    others = gather_opposite_vectors(table, windows.others[:, None])
    near = jax.vmap(jax.vmap(dot))(others, vectors)
    far = jnp.einsum(
        "srd,rnd->srn", vectors, gather_opposite_vectors(table, windows.noise), precision="highest"
    )
    attraction = windows.weights[:, None] * jax.nn.softplus(-near)
    repulsion = windows.noise_weights[..., None] * jax.nn.softplus(far)
    return attraction.sum(axis=(0, 2)) + repulsion.sum(axis=(0, 2))
