"""Texts as measures on the word pieces of a static model, whose lengths are their importance."""

import zlib
from collections.abc import Sequence
from functools import lru_cache
from typing import cast

import numpy as np
from scipy.sparse import csr_array

from kdist._core.indexing import expand_ids, factorize
from kdist._core.sets import Sets, create_sets
from kdist.text.arrays import mask_strings
from kdist.text.language import stem_words
from kdist.text.measures.coverage import WordCounts, count_coverage
from kdist.text.measures.embedding import SKIN_TONES
from kdist.text.measures.roles import find_roles
from kdist.text.settings import Settings
from kdist.text.tokens import Text, tokenize
from kdist.text.vectors.table import hash_to_unit_vectors, normalize_rows
from kdist.text.vectors.wordpieces import WordPieceVectors, needs_spelling

WEIGHT_EXPONENT = 0.7
"""A piece weighs this power of its count times its length."""

HASHED_SHARE, BUCKET_COUNT = 0.5, 2**13
"""A word that its pieces do not identify also gets hashed points, from a table of this size."""


def measure_pieces(texts: Sequence[Text], settings: Settings) -> tuple[Sets, WordCounts]:
    """Return the texts' measures on unit points, and how much of them the vectors cover."""
    vectors = cast(WordPieceVectors, settings.vectors)
    tokens = tokenize(texts, settings.language, symbols=True)
    words, word, text = tokens.vocabulary, tokens.word, tokens.text
    if settings.stop_words:
        is_content = find_roles(tokens, settings).inside
        word, text = word[is_content], text[is_content]
    ids, counts, ranks, is_known = vectors.split_words(words)
    is_symbol = mask_strings(tokens.symbols.__contains__, words)
    is_hashed = is_symbol | ~is_known | (mask_strings(needs_spelling, words) & (counts > 1))
    hashed = np.flatnonzero(is_hashed)
    buckets, shares = _hash_words([words[index] for index in hashed.tolist()])

    is_kept = is_known.repeat(counts) & (vectors.piece_lengths[ids] > 0)
    word_ids = np.concatenate([expand_ids(counts)[is_kept], hashed.repeat(3)], dtype=np.int32)
    ids = np.concatenate([ids[is_kept], len(vectors.pieces) + buckets])
    shares = np.concatenate([np.ones(is_kept.sum()), shares], dtype=np.float32)
    used, columns = np.unique(ids, return_inverse=True)
    points, lengths = _get_points(vectors, used, settings.language)
    by_word = csr_array((shares, (word_ids, columns.astype(np.int32))), (len(words), len(used)))
    starts = np.searchsorted(text, np.arange(len(texts) + 1)).astype(np.int32)
    by_text = (np.ones(len(word), np.float32), word.astype(np.int32), starts)
    matrix = csr_array(by_text, (len(texts), len(words))) @ by_word  # which drops zeros
    weights = (matrix.data * lengths.astype(np.float32).take(matrix.indices)) ** WEIGHT_EXPONENT
    coverage = count_coverage(
        words, ranks * ~is_symbol, is_known | is_symbol, word, text, len(texts), settings
    )
    return create_sets(points, matrix.indices, weights, np.diff(matrix.indptr)), coverage


def _hash_words(words: list[str]) -> tuple[np.ndarray, np.ndarray]:
    """Return three buckets for each word, and their shares. The third is for a skin tone."""
    bases = [word.translate(SKIN_TONES) for word in words]
    checksums = [zlib.crc32(word.encode(errors="replace")) for word in bases + words]
    codes = np.array(checksums, np.int64).reshape(2, len(words))
    buckets = np.stack([codes[0], codes[0] // BUCKET_COUNT, codes[1]], axis=1) % BUCKET_COUNT
    shares = np.ones(buckets.shape)
    shares[:, 2] = (codes[0] != codes[1]) / 2
    return buckets.ravel(), HASHED_SHARE * shares.ravel()


def _get_points(
    vectors: WordPieceVectors, ids: np.ndarray, language: str
) -> tuple[np.ndarray, np.ndarray]:
    """Return the point and the importance of each of the ascending pieces and buckets."""
    pieces, buckets = np.split(ids, [np.searchsorted(ids, len(vectors.pieces))])
    stem_pieces = _find_stem_pieces(vectors, language)[pieces]
    sums = normalize_rows(vectors.pieces[pieces]) + normalize_rows(vectors.pieces[stem_pieces])
    hashed = hash_to_unit_vectors(list(map(str, buckets - len(vectors.pieces))), vectors.dim)
    points = np.concatenate([normalize_rows(sums), hashed])
    return points, np.append(vectors.piece_lengths[pieces], np.ones(len(buckets)))


@lru_cache(maxsize=4)
def _find_stem_pieces(vectors: WordPieceVectors, language: str) -> np.ndarray:
    """Return, for each piece, the most frequent word that has its stem, or else itself."""
    _, stem = factorize(stem_words(vectors.words, vectors.words, language))
    result = np.arange(len(vectors.pieces))
    result[vectors.word_pieces] = vectors.word_pieces[np.unique(stem, return_index=True)[1][stem]]
    return result
