"""Factorisations of the matrix of texts and words, through scikit-learn."""

from typing import Any

import numpy as np
from scipy import sparse

from kdist.text.extras import import_extra
from kdist.text.fit.corpus import Corpus, Rounds


def fit_lsa(corpus: Corpus, dim: int, seed: int, rounds: Rounds) -> np.ndarray:
    """Latent semantic analysis: the words' coordinates in a truncated SVD of tf-idf."""
    tf_idf = import_extra("sklearn.feature_extraction.text", "fit").TfidfTransformer(
        sublinear_tf=True
    )
    svd = import_extra("sklearn.decomposition", "fit").TruncatedSVD(dim, random_state=seed)
    for _ in rounds(1):
        svd.fit(tf_idf.fit_transform(check_text_count(corpus.count_terms(), dim)))
    return np.asarray(svd.components_.T * svd.singular_values_)


def fit_plsi(corpus: Corpus, dim: int, seed: int, rounds: Rounds) -> np.ndarray:
    """Probabilistic LSI, which is non-negative factorisation under the Kullback-Leibler loss."""
    factorize = import_extra("sklearn.decomposition", "fit").non_negative_factorization
    counts = check_text_count(corpus.count_terms(), dim).astype(np.float32)
    settings = {"solver": "mu", "beta_loss": "kullback-leibler", "tol": 0, "max_iter": 2}
    texts: Any = None
    words: Any = None
    for done in rounds(25):
        init = "custom" if done else "nndsvda"
        texts, words, _ = factorize(
            counts, texts, words, dim, init=init, random_state=seed, **settings
        )
        words = np.asfortranarray(words)  # the solver gathers columns
    return compute_topic_roots(words.T * texts.sum(axis=0))


def fit_lda(corpus: Corpus, dim: int, seed: int, rounds: Rounds) -> np.ndarray:
    """Latent Dirichlet allocation, by variational EM."""
    counts = check_text_count(corpus.count_terms(), dim)
    texts = counts.shape[0]
    # With no decay and one batch, each `partial_fit` is one full EM step.
    model = import_extra("sklearn.decomposition", "fit").LatentDirichletAllocation(
        dim, learning_decay=0, batch_size=texts, total_samples=texts, random_state=seed
    )
    for _ in rounds(10):
        model.partial_fit(counts)
    return compute_topic_roots(model.components_.T - model.topic_word_prior_)


def check_text_count(counts: sparse.csr_array, dim: int) -> sparse.csr_array:
    """Pass the counts on, unless they have too few texts to tell `dim` topics apart."""
    if counts.shape[0] <= dim:
        raise ValueError(
            f"the corpus is too small for dim={dim}: this method needs more texts than that, and "
            f"{counts.shape[0]} are usable. Lower dim, add texts or split them into shorter ones"
        )
    return counts


def compute_topic_roots(joint: np.ndarray) -> np.ndarray:
    """√P(topic | word), from rows in proportion to P(word, topic).

    These are unit vectors, and the angle between two is half their Fisher-Rao distance.
    """
    joint = np.maximum(joint, np.finfo(joint.dtype).tiny)
    return np.asarray(np.sqrt(joint / joint.sum(axis=1, keepdims=True)))
