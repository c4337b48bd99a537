"""How much of the texts the vectors cover, and the warning when it is too little."""

import warnings
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np

from kdist.text.arrays import group_within_texts, mask_strings
from kdist.text.settings import Settings
from kdist.text.vectors import Vectors

_MIN_WORD_COUNT = 8
_MAX_FOREIGN_SHARE = 0.1


class CoverageWarning(UserWarning):
    """The vectors do not seem to be for the language of the texts."""


class WordCounts(NamedTuple):
    """For each text: how many words it has, how many are known and covered, and the unknown."""

    total: np.ndarray
    known: np.ndarray
    covered: np.ndarray
    unknown: list[str]  # end to end
    unknown_counts: np.ndarray


def count_coverage(
    vocabulary: list[str],
    ranks: np.ndarray,
    is_known: np.ndarray,
    word: np.ndarray,
    text: np.ndarray,
    count: int,
    settings: Settings,
) -> WordCounts:
    """Count the words of a block of `count` texts."""
    # Word pieces can spell out any language in Latin letters. Only whole words show that it fits.
    is_whole = is_known
    vectors = settings.vectors
    if isinstance(vectors, Vectors) and not vectors.is_multilingual:
        is_whole = (ranks < len(vectors)) | mask_strings(str.isdigit, [w[0] for w in vocabulary])
    total = np.bincount(text, minlength=count)
    unknown = np.flatnonzero(~is_known[word])
    known = total - np.bincount(text[unknown], minlength=count)
    whole = total - np.bincount(text[~is_whole[word]], minlength=count)
    distinct = unknown[group_within_texts(text[unknown], word[unknown])[0]]
    return WordCounts(
        total,
        known,
        np.where(total < _MIN_WORD_COUNT, known, whole),
        [vocabulary[index] for index in word[distinct].tolist()],
        np.bincount(text[distinct], minlength=count),
    )


@dataclass
class Coverage:
    """Running totals over the blocks of one input."""

    texts: int = 0
    empty: int = 0
    words: int = 0
    known: int = 0
    foreign_texts: int = 0
    foreign_words: int = 0
    foreign_covered: int = 0

    def add(self, block: WordCounts, term_counts: np.ndarray) -> None:
        """Count a block of texts."""
        total, known, covered = block[:3]
        foreign = 2 * covered < total
        self.texts += len(total)
        self.empty += int((term_counts == 0).sum())
        self.words += int(total.sum())
        self.known += int(known.sum())
        self.foreign_texts += int(foreign.sum())
        self.foreign_words += int(total[foreign].sum())
        self.foreign_covered += int(covered[foreign].sum())

    def warn(self) -> None:
        """Warn if a fair part of the input lies in texts that are mostly not covered."""
        if self.foreign_words > _MAX_FOREIGN_SHARE * self.words:
            warnings.warn(
                f"the vectors cover only {self.foreign_covered / self.foreign_words:.0%} of the "
                f"words in {self.foreign_texts:,} of {self.texts:,} texts. Pass vectors for their "
                "language (--vectors, --language), or fit some on the texts (kdist fit)",
                CoverageWarning,
                skip_file_prefixes=(str(Path(__file__).parents[2]),),
            )

    def __str__(self) -> str:
        texts = f"{self.texts:,} text{'s' * (self.texts != 1)}, {self.empty:,} empty"
        return f"{texts}, {self.known / self.words:.1%} of words known" if self.words else texts
