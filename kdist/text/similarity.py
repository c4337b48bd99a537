"""Distances between texts: all pairs, row by row, and each text's nearest."""

from typing import Any, NamedTuple

import numpy as np

from kdist._core.types import Key
from kdist.text.blocks import as_texts
from kdist.text.scoring import Scorer
from kdist.text.tokens import Text, Texts


class Similar(NamedTuple):
    """Each text's nearest texts, nearest first: `indices[n, k]` and `distances[n, k]`.

    Where a text has fewer than k matches, they hold −1 and NaN.
    """

    indices: np.ndarray
    distances: np.ndarray


def distances(
    texts: Texts, others: Texts | None = None, vectors: Any = None, **options: Any
) -> np.ndarray:
    """The kernel distance between every text and every other.

    Args:
        texts: Strings, or lists of tokens. A bare string is one text.
        others: The texts to compare them with. Default: `texts` themselves.
        vectors: As in `keywords`.
        **options: `normalize` (default True) gives the chord of the angle between the measures
            of all words and symbols, from 0 to about √2. False gives the thesis's d between the
            content words. Also `kernel`, `weights`, `stop_words` and `language`, as in `keywords`.

    Returns:
        `[len(texts), len(others)]`. A text with no word or symbol is at 0 from its copies, unless
        it is blank, and at NaN from any other.

    >>> row = distances("a cat", ["A cat!", "kittens", "taxes", "?"])[0]
    >>> float(row[0]), bool(row[1] < row[2]), float(row[3])
    (0.0, True, nan)
    """
    scorer = Scorer(vectors, **options)
    matrix = scorer.compute_matrix(as_texts(texts), _as_optional_texts(others))
    scorer.coverage.warn()
    return matrix


def paired_distances(
    texts: Texts, others: Texts, vectors: Any = None, **options: Any
) -> np.ndarray:
    """The kernel distance between each text and the one at the same index of `others`.

    Args:
        texts: Strings, or lists of tokens, such as a column of a table.
        others: As many again.
        vectors: As in `distances`.
        **options: As in `distances`.

    Returns:
        `[len(texts)]`, with NaN as in `distances`.

    >>> near, far = paired_distances(["a small cat", "a small cat"], ["tiny kittens", "tax law"])
    >>> bool(near < far)
    True
    """
    firsts, seconds = as_texts(texts), as_texts(others, "others")
    if len(firsts) != len(seconds):
        raise ValueError(f"texts has {len(firsts)} items but others has {len(seconds)}")
    scorer = Scorer(vectors, **options)
    result = scorer.compute_paired(firsts, seconds)
    scorer.coverage.warn()
    return result


def similar(
    texts: Texts,
    others: Texts | None = None,
    vectors: Any = None,
    *,
    k: int = 5,
    threshold: float = np.inf,
    **options: Any,
) -> Similar:
    """Each text's `k` nearest texts, without ever holding the whole matrix of distances.

    Args:
        texts: The queries: strings, or lists of tokens.
        others: The texts to search. Default: the other queries.
        vectors: As in `distances`.
        k: How many to find for each query.
        threshold: The greatest distance that counts as a match.
        **options: As in `distances`.

    >>> similar(["cats purr", "tax law", "a purring kitten"], k=1).indices[:, 0].tolist()[::2]
    [2, 0]
    """
    scorer = Scorer(vectors, **options)
    result = scorer.find_nearest(as_texts(texts), _as_optional_texts(others), k, threshold)
    scorer.coverage.warn()
    return Similar(*result)


def duplicates(texts: Texts, threshold: float, vectors: Any = None, **options: Any) -> np.ndarray:
    """Group the texts that a chain of distances up to `threshold` links.

    Args:
        texts: Strings, or lists of tokens.
        threshold: 0 finds texts with the same words; 0.5, those with most of them in common.
        vectors: As in `distances`.
        **options: As in `distances`.

    Returns:
        For each text, the index of the first text of its group, which may be itself.

    >>> duplicates(["Prices went up", "A cat", "prices went up again"], 0.5).tolist()
    [0, 1, 0]
    """
    scorer = Scorer(vectors, **options)
    result = scorer.find_groups(as_texts(texts), threshold)
    scorer.coverage.warn()
    return result


def embed_texts(
    texts: Texts, dim: int = 512, *, vectors: Any = None, key: Key = None, **options: Any
) -> np.ndarray:
    """A vector for each text, whose Euclidean distances estimate those of `distances`.

    Args:
        texts: Strings, or lists of tokens.
        dim: The size of a vector.
        vectors: As in `distances`.
        key: As in `kdist.embed_measures`.
        **options: As in `distances`, except `normalize=False` and `weights="tfidf"`.

    Returns:
        `[len(texts), dim]` in float32: unit vectors, or 0 for a text with no word or symbol.
        A text's vector does not depend on the other texts.

    >>> cats, kittens, taxes = embed_texts(["cats purr", "a purring kitten", "income tax"])
    >>> bool(cats @ kittens > cats @ taxes)
    True
    """
    scorer = Scorer(vectors, **options)
    result = scorer.embed(as_texts(texts), dim, key)
    scorer.coverage.warn()
    return result


def _as_optional_texts(others: Texts | None) -> list[Text] | None:
    return None if others is None else as_texts(others, "others")
