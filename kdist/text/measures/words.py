"""The words of a block of texts that can carry its meaning, with their vectors."""

from collections.abc import Sequence
from itertools import compress
from typing import NamedTuple, cast

import numpy as np

from kdist._core.indexing import factorize
from kdist.text.arrays import group_within_texts, mask_strings
from kdist.text.language import stem_words
from kdist.text.limits import MAX_DISTINCT_WORDS
from kdist.text.markup import strip_latex, strip_markup
from kdist.text.measures import english
from kdist.text.measures.coverage import WordCounts, count_coverage
from kdist.text.measures.embedding import (
    embed_in_context,
    embed_symbols,
    estimate_ranks,
    move_towards_stems,
    normalize_points,
)
from kdist.text.measures.roles import Roles, find_roles
from kdist.text.settings import Settings
from kdist.text.tokens import Text, Tokenized, tokenize
from kdist.text.vectors import Embedding, Vectors


class Words(NamedTuple):
    """What is left of some texts without the words that the settings filter out."""

    vocabulary: list[str]  # distinct words, and for each:
    ranks: np.ndarray

    word: np.ndarray  # for each occurrence: its entry in the vocabulary
    stem: np.ndarray  # a number that the forms of one word share
    row: np.ndarray  # its row of `points`
    text: np.ndarray
    linked: np.ndarray  # whether it directly follows the occurrence before it
    token: np.ndarray  # its entry in `tokens` and `roles`

    points: np.ndarray
    tokens: Tokenized
    roles: Roles
    word_counts: WordCounts


def find_content_words(texts: Sequence[Text], settings: Settings) -> Words:
    """Tokenize the texts, drop what the settings filter out, and look up the rest."""
    if texts and isinstance(texts[0], str) and (settings.reads_names or callable(settings.vectors)):
        strings = map(strip_markup, cast(list[str], texts))
        texts = list(map(strip_latex, strings) if settings.reads_names else strings)
    tokens = tokenize(texts, settings.language, symbols=settings.keeps_all_words)
    roles = find_roles(tokens, settings)
    token = np.flatnonzero(roles.inside)
    form, text = tokens.form[token], tokens.text[token]
    used = np.zeros(len(tokens.vocabulary), bool)
    used[tokens.normal[np.bincount(form, minlength=len(tokens.forms)) > 0]] = True
    vocabulary = list(compress(tokens.vocabulary, used.tolist()))
    word = stem = (np.cumsum(used) - 1)[tokens.normal][form]
    if len(vocabulary) > MAX_DISTINCT_WORDS:
        first, _ = group_within_texts(text, word)
        if np.bincount(text[first]).max() > MAX_DISTINCT_WORDS:
            raise ValueError(
                f"a text has over {MAX_DISTINCT_WORDS:,} distinct words, the limit: split it"
            )

    if settings.merge_forms:
        stem = factorize(stem_words(tokens.forms, tokens.spellings, settings.language))[1][form]
    symbols = mask_strings(tokens.symbols.__contains__, vocabulary)
    if isinstance(settings.vectors, Vectors):
        embedding = settings.vectors.embed(vocabulary, language=settings.language)
        row = word
        if settings.near_stems:
            points = move_towards_stems(embedding.points, vocabulary, symbols, settings)
            embedding = embedding._replace(points=points)
    else:  # an encoder may skip symbols, or map them all to one unknown piece
        encoded = ~symbols[word]
        row = (np.cumsum(symbols) - 1)[word]
        spans = tokens.get_spans(token[encoded])
        points, rows = embed_in_context(
            settings.vectors, texts, text[encoded], stem[encoded], spans
        )
        symbol_points = embed_symbols(list(compress(vocabulary, symbols)), points.shape[1])
        points = np.vstack([symbol_points, points])
        row[encoded] = len(symbol_points) + rows
        embedding = Embedding(points, estimate_ranks(vocabulary), np.ones(len(vocabulary), bool))
    # Symbols are no evidence that the vectors are for another language.
    coverage = embedding.ranks * ~symbols, embedding.known | symbols
    word_counts = count_coverage(vocabulary, *coverage, word, text, len(texts), settings)
    if settings.language == "en":  # dropped function words show that split terms are English too
        is_function = mask_strings(english.FUNCTION_WORDS.__contains__, tokens.vocabulary)
        dropped = tokens.text[is_function[tokens.word] & ~roles.inside]
        covered = word_counts.covered + np.bincount(dropped, minlength=len(texts)) // 2
        word_counts = word_counts._replace(covered=np.minimum(covered, word_counts.known))

    if not settings.keep_unknown or settings.min_word_count > 1:
        kept = embedding.known[word] | settings.keep_unknown
        kept &= (np.bincount(text, kept) >= settings.min_word_count)[text]
        token, word, text, stem, row = (each[kept] for each in (token, word, text, stem, row))
    linked = (tokens.joined & ~roles.parted)[token] & (np.diff(token, prepend=-2) == 1)
    return Words(
        vocabulary, embedding.ranks, word, stem, row, text, linked, token,
        normalize_points(embedding.points, settings), tokens, roles, word_counts,
    )  # fmt: skip
