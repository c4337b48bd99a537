"""The single-topic model by the method of moments (Anandkumar et al., 2014).

Each text draws a topic t with probability p_t, and its words from that topic's distribution μ_t.
Two and three different words of a text then have the moments M₂ = Σ p_t μ_t⊗μ_t and
M₃ = Σ p_t μ_t⊗μ_t⊗μ_t. Where M₂ is whitened, M₃ has one orthogonal eigenvector for each topic.
Neither moment is ever formed at the size of the vocabulary.
"""

import numpy as np
from scipy import sparse
from scipy.sparse.linalg import LinearOperator, eigsh

from kdist.text.fit.corpus import Corpus, Rounds
from kdist.text.fit.topics import check_text_count, compute_topic_roots

MAX_TOPICS = 200  # the whitened tensor has dim³ entries, and the work grows as dim⁴
_STARTS, _ITERATIONS = 8, 30


def fit_moments(corpus: Corpus, dim: int, seed: int, rounds: Rounds) -> np.ndarray:
    """√P(topic | word) under the fitted model."""
    if dim > MAX_TOPICS:
        raise ValueError(f"dim must be at most {MAX_TOPICS} for the method of moments, not {dim}")
    priors, topics = recover_topics(corpus.count_terms(), dim, seed, rounds)
    return compute_topic_roots(topics.T * priors)


def recover_topics(
    counts: sparse.csr_array, k: int, seed: int, rounds: Rounds = range
) -> tuple[np.ndarray, np.ndarray]:
    """Estimates of the topics' probabilities `[k]` and word distributions `[k, words]`."""
    counts = check_text_count(counts[counts.sum(axis=1) >= 3], k)
    random = np.random.default_rng(seed)
    variances, axes = eigsh(_compute_second_moment(counts), k, which="LA", rng=random)
    if (supported := np.sum(variances > 1e-12 * variances.max())) < k:
        raise ValueError(
            f"the corpus is too small for dim={k}: it supports {supported} topics. Lower dim"
        )
    tensor = _compute_third_moment(counts, axes / np.sqrt(variances))
    values, vectors = np.empty(k), np.empty((k, k))
    for topic in rounds(k):
        values[topic], vectors[topic] = value, vector = _find_leading_eigenpair(tensor, random)
        tensor -= np.multiply.outer(value * vector, np.outer(vector, vector))
    return values**-2.0, (values[:, None] * vectors * np.sqrt(variances)) @ axes.T


def _compute_second_moment(counts: sparse.csr_array) -> LinearOperator:
    lengths = counts.sum(axis=1)
    weights = 1 / (len(lengths) * lengths * (lengths - 1))
    with_itself = weights @ counts
    return LinearOperator(
        (counts.shape[1],) * 2,
        lambda v: (weights * (counts @ v)) @ counts - with_itself * v,
        dtype=float,
    )


def _compute_third_moment(counts: sparse.csr_array, whitening: np.ndarray) -> np.ndarray:
    """All triples of a text's words, less those that use one occurrence twice or three times."""
    lengths = counts.sum(axis=1)
    weights = 1 / (len(lengths) * lengths * (lengths - 1) * (lengths - 2))
    texts = counts @ whitening
    weighted = weights[:, None] * texts
    repeats = counts.T @ weighted - 2 / 3 * (weights @ counts)[:, None] * whitening
    twice = _sum_outer_products(repeats, whitening)
    twice = twice + twice.transpose(1, 0, 2) + twice.transpose(2, 1, 0)
    return np.asarray(_sum_outer_products(weighted, texts) - twice)


def _sum_outer_products(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """Σ_i a_i ⊗ b_i ⊗ b_i, a slice at a time."""
    return np.stack([(b.T * column) @ b for column in a.T])


def _find_leading_eigenpair(
    tensor: np.ndarray, random: np.random.Generator
) -> tuple[float, np.ndarray]:
    """Power iteration, v ← T(·, v, v), from several starts at once."""
    k = len(tensor)
    images = random.normal(size=(_STARTS, k))
    for _ in range(_ITERATIONS):
        vectors = images / np.linalg.norm(images, axis=1, keepdims=True)
        matrices = (vectors @ tensor.reshape(k, -1)).reshape(-1, k, k)
        images = np.einsum("sij,sj->si", matrices, vectors)
    values = np.sum(images * vectors, axis=1)
    return values.max(), vectors[values.argmax()]
