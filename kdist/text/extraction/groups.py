"""Keywords that set groups of texts apart."""

from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from kdist._core.indexing import expand_ids, factorize
from kdist.text.arrays import mask_heaviest
from kdist.text.extraction.pipeline import Extraction, Extractor
from kdist.text.language import stem_phrase
from kdist.text.measures.coverage import WordCounts
from kdist.text.measures.embedding import embed_alone
from kdist.text.measures.texts import Measures, measure_texts
from kdist.text.tokens import Text


@dataclass(frozen=True)
class _GroupMeasures(Measures):
    terms: list[str]

    def get_names(self, terms: np.ndarray) -> list[str]:
        return [self.terms[term] for term in terms.tolist()]


def extract_by_group(
    extractor: Extractor, blocks: Iterable[tuple[Sequence[Text], Sequence[Hashable]]]
) -> tuple[list[Any], Extraction]:
    """The labels of some blocks of texts, in order of appearance, and each one's keywords.

    A group's measure p is the mean of its texts', and q is the mean of the other groups'.
    A term weighs p log(p / q) where that is positive: its part in the divergence of p from q.
    """
    settings = extractor.settings
    masses: defaultdict[Hashable, Counter[str]] = defaultdict(Counter)
    for texts, labels in blocks:
        measures = measure_texts(texts, settings)
        extractor.coverage.add(measures.words.word_counts, measures.counts)
        group_masses = [masses[label] for label in labels]
        text = expand_ids(measures.counts)
        shares = measures.weight / np.bincount(text, measures.weight)[text]
        names = measures.get_names(np.arange(len(text)))
        for text_index, name, share in zip(text.tolist(), names, shares.tolist(), strict=True):
            group_masses[text_index][name] += share
    if len(masses) < 2:
        raise ValueError(f"groups must have at least two different labels, not {list(masses)}")

    ranked = [mass.most_common() for mass in masses.values()]
    names = [name for group_masses in ranked for name, _ in group_masses]
    group = expand_ids(np.array([*map(len, ranked)]))
    mass = np.array([m for r in ranked for _, m in r])
    distinct, term = factorize(names)
    if settings.merge_forms:
        term = factorize([stem_phrase(name, settings.language) for name in distinct])[1][term]
    _, first, entry = np.unique(group << 32 | term, return_index=True, return_inverse=True)
    group = group[first]
    term = term[first]
    mass = np.bincount(entry, mass)
    p = mass / np.bincount(group, mass)[group]
    # What no other group has counts there as much as a typical term would.
    q = (np.bincount(term, p)[term] - p) / (len(masses) - 1) + np.median(p if len(p) else 0) / 2
    weight = p * np.log(p / q)
    kept = np.flatnonzero(weight > 0)
    kept = kept[mask_heaviest(group[kept], weight[kept], settings.max_terms)]

    terms = [names[i] for i in first[kept]]
    counts = np.bincount(group[kept], minlength=len(masses))
    table = embed_alone(terms, settings)
    zeros = np.zeros_like(counts)
    merged = _GroupMeasures(settings, counts, table, np.arange(len(kept)), weight[kept], terms)
    return list(masses), extractor.extract(merged, WordCounts(zeros, zeros, zeros, [], zeros))
