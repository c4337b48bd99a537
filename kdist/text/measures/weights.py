"""How much each word or phrase weighs under a weighting that the caller can name."""

from collections.abc import Mapping

import numpy as np

from kdist.text.arrays import group_within_texts, mask_strings
from kdist.text.language import create_stop_normalizer, load_languages, stop_list
from kdist.text.measures.embedding import embed_alone
from kdist.text.measures.terms import Terms
from kdist.text.measures.words import Words
from kdist.text.settings import Settings
from kdist.text.tokens import Text, tokenize
from kdist.text.vectors.table import normalize_rows

_SEED_EXPONENT = 3  # a seed multiplies a weight by exp(3 × their cosine)
_RANK_OF_STOP_WORDS = 20  # at most: a table for many languages ranks each one's too late
_COMMON_SYMBOLS = frozenset("$%&/*+<=>^|~")  # as frequent as stop words


def compute_term_weights(words: Words, terms: Terms, settings: Settings) -> np.ndarray:
    """The weight of each term. An occurrence of a phrase weighs what its first word does."""
    weights = np.bincount(terms.term, _compute_word_weights(words, settings)[terms.start])
    return (
        weights / np.sqrt(np.bincount(terms.term)) if settings.weights == "sublinear" else weights
    )


def compute_seed_factors(words: Words, settings: Settings) -> np.ndarray:
    """What the seeds multiply each word's weight by."""
    cosines = normalize_rows(words.points) @ normalize_rows(embed_alone(settings.seeds, settings)).T
    return np.asarray(np.exp(_SEED_EXPONENT * cosines.max(axis=1))[words.row])


def _compute_word_weights(words: Words, settings: Settings) -> np.ndarray:
    ranks = words.ranks
    language = settings.language
    match settings.weights:
        case "equal":
            return np.ones(len(words.word))
        case "sublinear" if language in load_languages():
            spellings = [*map(create_stop_normalizer(language), words.vocabulary)]
            is_stop = mask_strings((stop_list(language) | _COMMON_SYMBOLS).__contains__, spellings)
            values = np.log(2 + np.where(is_stop, np.minimum(ranks, _RANK_OF_STOP_WORDS), ranks))
        case "rarity" | "sublinear":
            values = np.log(2 + ranks)
        case "inverse-frequency":  # by Zipf's law, frequency is 1 / rank
            values = 1.0 + ranks
        case "tfidf":
            return _compute_idf(words)
        case Mapping() as table:
            values = np.array([table.get(word, 1) for word in words.vocabulary], float)
        case function:
            values = np.array([function(word) for word in words.vocabulary], float)  # type: ignore[operator]
    if (invalid := np.flatnonzero(~np.isfinite(values) | (values < 0))).size:
        word = words.vocabulary[invalid[0]]
        raise ValueError(
            f"weights must be finite and not negative, but {word!r} has {values[invalid[0]]:g}"
        )
    return np.asarray(values[words.word])


def fit_idf_weights(texts: list[Text], settings: Settings) -> dict[str, float]:
    """Return log(N / df) for each word, over log N, so that an unseen word's weight of 1 fits."""
    tokens = tokenize(texts, settings.language, symbols=True)
    if (text_count := len(np.unique(tokens.text))) < 2:
        raise ValueError(f'weights="tfidf" needs two texts with words to fit on; got {text_count}')
    first, _ = group_within_texts(tokens.text, tokens.word)
    weights = np.log(text_count / np.bincount(tokens.word[first])) / np.log(text_count)
    # A text whose every word is in every text would have no weight at all.
    return dict(zip(tokens.vocabulary, np.maximum(weights, 1e-9).tolist(), strict=True))


def _compute_idf(words: Words) -> np.ndarray:
    """log(N / df), over the texts that have words."""
    first, _ = group_within_texts(words.text, words.stem)
    idf = np.log(len(np.unique(words.text)) / np.bincount(words.stem[first])[words.stem])
    # A text whose every word is in every text would have no weight at all.
    return np.where(np.bincount(words.text, idf)[words.text] > 0, idf, 1)
