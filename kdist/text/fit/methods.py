"""The one entry point to every method."""

from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

from tqdm import trange

from kdist._core.choices import FitMethod, check_choice
from kdist.text.blocks import as_texts
from kdist.text.fit import glove, moments, topics, word2vec
from kdist.text.fit.corpus import read_corpus
from kdist.text.tokens import Text
from kdist.text.vectors import Vectors

METHODS: dict[FitMethod, Callable[..., Any]] = {
    "glove": glove.fit_glove,
    "word2vec": word2vec.fit_word2vec,
    "lsa": topics.fit_lsa,
    "plsi": topics.fit_plsi,
    "lda": topics.fit_lda,
    "moments": moments.fit_moments,
}


def fit_vectors(
    texts: Iterable[Text],
    method: FitMethod = "glove",
    dim: int = 50,
    *,
    min_count: int = 5,
    seed: int = 0,
    progress: bool = False,
) -> Vectors:
    """Fit word vectors on a corpus. Words are found as `keywords` finds them.

    Args:
        texts: strings, or lists of tokens.
        method: `"glove"` or `"word2vec"`, which learn from the words near each word; or `"lsa"`,
            `"plsi"`, `"lda"` or `"moments"`, which learn from the words that share a text.
        dim: the length of a vector, which for the last three methods is the number of topics.
        min_count: words that occur less often are left out.
        seed: the same seed and texts give the same vectors.
        progress: show a progress bar on standard error.

    Returns:
        The vectors, most frequent word first.

    >>> texts = ["cats purr and cats nap", "banks lend and banks charge"] * 5
    >>> vectors = fit_vectors(texts, dim=2)
    >>> vectors.words[:3], vectors.dim
    (['and', 'banks', 'cats'], 2)
    """
    check_choice("method", method, FitMethod)
    for name, value, least in ("dim", dim, 2), ("min_count", min_count, 1), ("seed", seed, 0):
        if value < least:
            raise ValueError(f"{name} must be at least {least}, not {value}")
    corpus = read_corpus(as_texts(texts), min_count)
    if len(corpus.words) <= dim:
        raise ValueError(
            f"the corpus is too small for dim={dim}: that needs more than {dim} words that occur "
            f"{min_count} times or more, and it has {len(corpus.words)}. Add texts, or lower dim "
            "or min_count"
        )
    rounds = partial(trange, desc=method, unit="round", leave=False, disable=not progress)
    return Vectors(corpus.words, METHODS[method](corpus, dim, seed, rounds))
