"""The keyword pipeline for one block of texts, in flat arrays."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from kdist._core.indexing import expand_ids
from kdist.text.arrays import split_list
from kdist.text.extraction.candidates import (
    Candidates,
    create_fixed_candidates,
    create_input_candidates,
)
from kdist.text.extraction.methods import Picks, pick_keywords
from kdist.text.garbage_collection import pause_collector
from kdist.text.measures.coverage import Coverage, WordCounts
from kdist.text.measures.texts import Measures, measure_texts
from kdist.text.settings import Settings
from kdist.text.spelling import normalize
from kdist.text.tokens import Text


class Keywords(NamedTuple):
    """The keywords of one text, highest score first.

    Attributes:
        words: Words in lower case, or phrases as they are written.
        scores: The share of the text's weight that each stands for. They sum to 1.
        distance: The kernel distance from the text to its keywords. NaN if it has no usable word.
        unknown: The text's words that the vectors do not cover.
        spans: Where each keyword first occurs, as `text[start:end]`. None if it does not.
    """

    words: list[str]
    scores: list[float]
    distance: float
    unknown: list[str]
    spans: list[tuple[int, int] | None]


class Extraction(NamedTuple):
    """The keywords of a block of texts, end to end."""

    words: list[str]  # for each keyword
    scores: np.ndarray
    spans: np.ndarray  # −1 where there is none
    picks: np.ndarray  # its index among the terms, and then the candidates
    counts: np.ndarray  # for each text
    distance: np.ndarray
    word_counts: WordCounts
    measures: Measures
    candidates: Candidates | None

    def get_point(self, pick: int) -> np.ndarray:
        """Where a keyword lies."""
        rows = self.measures.row
        if self.candidates and pick >= len(rows):
            return np.asarray(self.candidates.points[pick - len(rows)])
        return np.asarray(self.measures.table[rows[pick]])

    @pause_collector()
    def list_results(self) -> list[Keywords]:
        """One result a text."""
        spans: list[Any] = list(zip(*self.spans.T.tolist(), strict=True))
        for absent in np.flatnonzero(self.spans[:, 0] < 0).tolist():
            spans[absent] = None
        words, scores, spans = (
            split_list(a, self.counts) for a in (self.words, self.scores.tolist(), spans)
        )
        unknown = split_list(self.word_counts.unknown, self.word_counts.unknown_counts)
        return list(
            map(Keywords, words, scores, self.distance.tolist(), unknown, spans, strict=True)
        )


class Extractor:
    """Finds keywords under one set of settings, a block of texts at a time."""

    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self.coverage = Coverage()
        self._candidates = create_fixed_candidates(settings)

    def __call__(self, texts: Sequence[Text]) -> Extraction:
        measures = measure_texts(texts, self.settings)
        self.coverage.add(measures.words.word_counts, measures.counts)
        return self.extract(measures, measures.words.word_counts)

    def extract(self, measures: Measures, word_counts: WordCounts) -> Extraction:
        """Pick the keywords of some measures."""
        candidates = self._candidates
        has_terms = measures.counts > 0
        picks = Picks(np.empty((0, 1), int), np.empty((0, 1), np.float32), np.empty(0, np.float32))
        if has_terms.any():
            if self.settings.candidates == "input":
                candidates = create_input_candidates(measures)
            picks = pick_keywords(measures, candidates)
        # Rounding keeps equal shares in the order of the text, whatever the batch.
        order = np.lexsort((picks.indices, -picks.shares.round(6)))
        indices, shares = (a[np.arange(len(order))[:, None], order] for a in picks[:2])
        counts = np.zeros(len(has_terms), int)
        is_picked = indices >= 0
        distance = np.full(len(has_terms), np.nan, picks.distance.dtype)
        counts[has_terms] = is_picked.sum(axis=1)
        distance[has_terms] = picks.distance
        indices, shares = indices[is_picked], shares[is_picked]
        words, spans = _locate_picks(indices, counts, measures, candidates)
        return Extraction(
            words, shares, spans, indices, counts, distance, word_counts, measures, candidates
        )


def _locate_picks(
    indices: np.ndarray, counts: np.ndarray, measures: Measures, candidates: Candidates | None
) -> tuple[list[str], np.ndarray]:
    """The name and the span of each pick."""
    if candidates is None:
        return measures.get_names(indices), measures.get_spans(indices)
    terms = np.arange(len(measures.row))
    term_names = measures.get_names(terms)
    spans = np.vstack([measures.get_spans(terms), [-1, -1]])
    names = [
        term_names[i] if i < len(term_names) else candidates.names[i - len(term_names)]
        for i in indices.tolist()
    ]
    keys = zip(expand_ids(measures.counts).tolist(), map(normalize, term_names), strict=True)
    term_by_key = dict(zip(keys, terms.tolist(), strict=True))
    picked_keys = zip(expand_ids(counts).tolist(), map(normalize, names), strict=True)
    return names, spans[[term_by_key.get(key, -1) for key in picked_keys]]
