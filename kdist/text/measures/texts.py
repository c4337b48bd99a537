"""Texts as measures: one weighted point for each distinct word or phrase."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial

import numpy as np

from kdist._core.indexing import expand_ids, expand_ranges
from kdist.batches import Ragged, assemble_batch, normalize_flat_weights
from kdist.text.arrays import find_modal_entries, mask_heaviest
from kdist.text.limits import check_length
from kdist.text.markup import join_broken_words, strip_markup
from kdist.text.measures.embedding import average_rows, normalize_points
from kdist.text.measures.features import (
    FEATURES,
    SHAPE,
    Evidence,
    compute_centrality,
    load_coefficients,
)
from kdist.text.measures.terms import Terms, find_terms, suppress_overlaps
from kdist.text.measures.weights import compute_seed_factors, compute_term_weights
from kdist.text.measures.words import Words, find_content_words
from kdist.text.settings import Settings
from kdist.text.spelling import PADDING
from kdist.text.tokens import Text, as_string


@dataclass(frozen=True)
class Measures:
    """Weighted terms (words or phrases) of some texts, or of groups of them, end to end."""

    settings: Settings
    counts: np.ndarray  # terms in each text
    table: np.ndarray
    row: np.ndarray  # for each term: its row of the table
    weight: np.ndarray

    @cached_property
    def lengths(self) -> np.ndarray:
        """The number of terms in each text that has any."""
        return np.asarray(self.counts[self.counts > 0])

    @cached_property
    def batch(self) -> Ragged:
        """The texts that have any terms, as a ragged batch."""
        weights = normalize_flat_weights(self.weight, self.lengths)
        return assemble_batch(self.table, self.row, weights, self.lengths)

    def get_names(self, terms: np.ndarray) -> list[str]:
        """Words in their normal spelling, or phrases as they are written."""
        raise NotImplementedError

    def get_spans(self, terms: np.ndarray) -> np.ndarray:
        """Character offsets `[n, 2]` of some terms; −1 if they stand in no one text."""
        return np.full((len(terms), 2), -1)


@dataclass(frozen=True)
class TextMeasures(Measures):
    """The terms of a block of texts, in order of appearance."""

    texts: Sequence[Text]
    words: Words
    start: np.ndarray  # for each term: the entries of `words` where its commonest form first stands
    end: np.ndarray

    def get_names(self, terms: np.ndarray) -> list[str]:
        start = self.start[terms]
        if not self.settings.phrases:
            return list(map(self.words.vocabulary.__getitem__, self.words.word[start].tolist()))
        strings = [strip_markup(t) if isinstance(t, str) else as_string(t) for t in self.texts]
        spans = zip(self.words.text[start].tolist(), *self.get_spans(terms).T.tolist(), strict=True)
        return [_clean_phrase(strings[text][first:stop]) for text, first, stop in spans]

    def get_spans(self, terms: np.ndarray) -> np.ndarray:
        token = self.words.token
        return self.words.tokens.get_spans(token[self.start[terms]], token[self.end[terms]])


def measure_texts(texts: Sequence[Text], settings: Settings) -> TextMeasures:
    """Turn a block of texts into measures over one table of points."""
    check_length(max(map(len, texts), default=0))
    words = find_content_words(texts, settings)
    terms = find_terms(words, settings.phrases)
    is_fitted = settings.weights == "default"
    model = load_coefficients()[settings.unit]
    evidence = partial(Evidence, words, terms, settings.language == "en")
    if is_fitted:
        odds = evidence().compute_odds(FEATURES, model)
        weight = odds / (1 + odds)
    else:
        shape = evidence().compute_odds(SHAPE, model) if settings.phrases else 1
        weight = compute_term_weights(words, terms, settings) * shape
    if settings.phrases:
        weight = weight * suppress_overlaps(terms, weight)
    if settings.seeds and len(weight):
        weight = weight * compute_seed_factors(words, settings)[terms.start[terms.first]]
    kept = np.flatnonzero(weight > 0)
    kept = kept[mask_heaviest(terms.text[kept], weight[kept], settings.max_terms)]

    shown = _find_modal_forms(words, terms, settings)[kept]
    start, end = terms.start[shown], terms.end[shown]
    table = words.points
    row = words.row[start]
    if settings.phrases:
        means = average_rows(
            table, words.row[expand_ranges(start, end - start + 1)], expand_ids(end - start + 1)
        )
        table = normalize_points(means, settings)
        row = np.arange(len(start))
    counts = np.bincount(terms.text[kept], minlength=len(texts))
    measures = TextMeasures(settings, counts, table, row, weight[kept], texts, words, start, end)
    if not (is_fitted and "centrality" in model and len(kept)):
        return measures
    gain = np.exp(model["centrality"] * compute_centrality(measures.batch, settings.kernel))
    return replace(
        measures, weight=weight[kept] * gain * (1 + odds[kept]) / (1 + odds[kept] * gain)
    )


def _clean_phrase(phrase: str) -> str:
    """Return `phrase` on one line, without the padding that replaced its markup."""
    if phrase.isprintable() and "  " not in phrase and PADDING not in phrase:
        return phrase
    return " ".join(join_broken_words(phrase).replace("\u00ad", "").replace(PADDING, "").split())


def _find_modal_forms(words: Words, terms: Terms, settings: Settings) -> np.ndarray:
    """The first occurrence of each term in its commonest form."""
    if not settings.merge_forms:
        return terms.first
    form = words.word[terms.end]
    if settings.phrases:
        form = form + 1_000_003 * words.word[terms.start]
    return find_modal_entries(terms.first, terms.term, form)
