"""Points for words in their context, and for strings that stand alone."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import compress
from typing import Any, cast

import numpy as np

from kdist._core.indexing import expand_ranges, factorize
from kdist.text.arrays import group_within_texts
from kdist.text.contextual import Encoder
from kdist.text.language import stem_words
from kdist.text.settings import Settings
from kdist.text.tokens import Text, as_string, tokenize
from kdist.text.vectors import Vectors
from kdist.text.vectors.table import hash_to_unit_vectors, normalize_rows

AXES = 128
"""On this many principal axes of a table, scores and keywords are as good as on all."""

SKIN_TONES = dict.fromkeys(range(0x1F3FB, 0x1F400))


def embed_in_context(
    encoder: Encoder, texts: Sequence[Text], text: np.ndarray, key: np.ndarray, spans: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """One point for each text and key: the mean of the encoder's tokens that its spans touch.

    Returns the points, and the row of each span.
    """
    _, row = group_within_texts(text, key)
    text_ids, firsts = np.unique(text, return_index=True)
    strings = [as_string(texts[index]) for index in text_ids]
    encoded = _check_tokens(encoder(strings), len(strings)) if strings else []
    bounds = np.append(firsts, len(text))
    pooled = [
        _pool_tokens(*tokens, spans[start:stop], row[start:stop] - row[start])
        for tokens, start, stop in zip(encoded, bounds[:-1], bounds[1:], strict=True)
    ]
    return np.concatenate(pooled or [np.empty((0, AXES), np.float32)]), row


def embed_symbols(symbols: list[str], dim: int) -> np.ndarray:
    """Return a unit vector for each symbol. Only skin tones of one emoji are related."""
    bases = [symbol.translate(SKIN_TONES) for symbol in symbols]
    return normalize_rows(hash_to_unit_vectors(symbols, dim) + 4 * hash_to_unit_vectors(bases, dim))


def move_towards_stems(
    points: np.ndarray, words: list[str], is_symbol: np.ndarray, settings: Settings
) -> np.ndarray:
    """Move words halfway to their stems, separate symbols, and subtract the common direction."""
    vectors = cast(Vectors, settings.vectors)
    language = settings.language
    points = normalize_rows(points)
    stemmed = stem_words(words, words, language)
    inflected = np.flatnonzero([*map(str.__ne__, stemmed, words, strict=True)])
    distinct, index = factorize([stemmed[i] for i in inflected.tolist()])
    stem_points, _, known = vectors.embed(distinct, language=language)
    offsets = (normalize_rows(stem_points) * known[:, None])[index]
    points[inflected] = normalize_rows(points[inflected] + offsets)
    if is_symbol.any():  # a table puts opposite symbols, such as < and >, next to each other
        symbols = list(compress(words, is_symbol))
        bases = vectors.embed([symbol.translate(SKIN_TONES) for symbol in symbols]).points
        points[is_symbol] = normalize_rows(
            normalize_rows(bases) + embed_symbols(symbols, vectors.dim)
        )
    return points - vectors.centre if len(vectors) >= 1000 else points


def estimate_ranks(words: list[str]) -> np.ndarray:
    """Frequency ranks where none are known: longer words tend to be rarer."""
    return np.exp(5 + np.minimum(np.fromiter(map(len, words), int), 10) / 2)


def embed_alone(strings: Sequence[str], settings: Settings) -> np.ndarray:
    """One point for each word or phrase: the mean of its words, with no context."""
    tokens = tokenize(strings, settings.language)
    counts = np.bincount(tokens.text, minlength=len(strings))
    if not counts.all():
        raise ValueError(f"there is no word in {strings[int(counts.argmin())]!r}")
    if isinstance(settings.vectors, Vectors):
        points = settings.vectors.embed(tokens.vocabulary, language=settings.language).points
        return normalize_points(
            average_rows(normalize_points(points, settings), tokens.word, tokens.text), settings
        )
    spans = tokens.get_spans(np.arange(len(tokens.word)))
    points, _ = embed_in_context(settings.vectors, strings, tokens.text, tokens.text, spans)
    return normalize_points(points, settings)


def normalize_points(points: np.ndarray, settings: Settings) -> np.ndarray:
    """The points at unit length, on the leading axes if those will do; or as the kernel needs."""
    vectors = settings.vectors
    if not settings.unit_length:
        return points
    if settings.uses_principal_axes and isinstance(vectors, Vectors) and points.shape[1] > AXES:
        # A static model's coordinates are in that order already.
        points = (
            points[:, :AXES] if vectors.is_static else points @ vectors.principal_axes[:, :AXES]
        )
    return normalize_rows(points)


def average_rows(points: np.ndarray, rows: np.ndarray, group: np.ndarray) -> np.ndarray:
    """The mean of `points[rows]` in each group."""
    from scipy.sparse import csr_array  # slow to import, and single words never need it

    sizes = np.bincount(group)
    shares = (1 / sizes[group]).astype(np.float32)
    return np.asarray(csr_array((shares, (group, rows)), (len(sizes), len(points))) @ points)


def _check_tokens(encoded: Any, count: int) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """An encoder's points and spans for each of `count` texts."""
    requirement = "an encoder must give one Tokens(points[t, d], spans[t, 2]) for each text, but"
    if not isinstance(encoded, Iterable):
        raise ValueError(f"{requirement} this one returns {type(encoded).__name__}")
    number = 0
    dims = set()
    for number, tokens in enumerate(encoded, 1):
        if not isinstance(tokens, tuple | list) or len(tokens) != 2:
            shape = list(getattr(tokens, "shape", ())) or ""
            raise ValueError(
                f"{requirement} for text {number} it gives {type(tokens).__name__}{shape}"
            )
        points, spans = np.asarray(tokens[0], np.float32), np.asarray(tokens[1])
        dims.add(points.shape[1:])
        if points.ndim != 2 or spans.shape != (len(points), 2) or len(dims) > 1 or not points.size:
            shapes = f"points{list(points.shape)} and spans{list(spans.shape)}"
            raise ValueError(f"{requirement} for text {number} it gives {shapes}")
        if number > count:
            break
        yield points, spans
    if number != count:
        actual = "more" if number > count else number
        raise ValueError(f"{requirement} for {count} it gives {actual}")


def _pool_tokens(
    points: np.ndarray, token_spans: np.ndarray, spans: np.ndarray, row: np.ndarray
) -> np.ndarray:
    real = token_spans[:, 1] > token_spans[:, 0]  # markers such as [CLS] span nothing
    points, token_spans = points[real], token_spans[real]
    first = np.searchsorted(token_spans[:, 1], spans[:, 0], side="right")
    counts = np.searchsorted(token_spans[:, 0], spans[:, 1]) - first
    if (counts < 1).any():
        start, end = spans[counts.argmin()]
        raise ValueError(f"the encoder gave no token for characters {start} to {end} of a text")
    return average_rows(points, expand_ranges(first, counts), np.repeat(row, counts))
