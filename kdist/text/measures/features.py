"""The evidence that a word or phrase is a keyword, and the weights fitted to it."""

import json
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, cached_property
from importlib.resources import files

import numpy as np

import kdist
from kdist._core.indexing import expand_ids, get_starts
from kdist.potentials import compute_self_potentials
from kdist.text.arrays import group_within_texts, mask_strings, shift_left, shift_right
from kdist.text.measures import english
from kdist.text.measures.terms import Terms
from kdist.text.measures.words import Words

Features = dict[str, Callable[["Evidence"], np.ndarray]]


@cache
def load_coefficients() -> dict[str, dict[str, float]]:
    """The log odds that each feature adds, for `words` and for `phrases`."""
    return dict(json.loads(files(__package__).joinpath("fitted.json").read_bytes()))


@dataclass
class Evidence:
    """The arrays from which the features are computed, each when it is first needed."""

    words: Words
    terms: Terms
    is_english: bool

    def __post_init__(self) -> None:
        terms = self.terms
        sizes = np.bincount(self.words.tokens.text)
        self.count = np.bincount(terms.term).astype(np.float32)
        self.start, self.end = terms.start[terms.first], terms.end[terms.first]
        self.length = self.end - self.start + 1
        self.position = self.words.token[self.start] - get_starts(sizes)[terms.text]
        # Beyond the lengths of the texts that it was fitted on, the model stays as it is.
        self.size = np.log(sizes.clip(50, 5000) / 200, dtype=np.float32)[terms.text]
        self.has_successor = shift_left(self.words.linked)
        # A cached bound method would be a cycle, which keeps each block until a collection.
        self._endings: dict[str, np.ndarray] = {}

    def compute_odds(self, features: Features, weights: dict[str, float]) -> np.ndarray:
        """What some of the features multiply each term's odds by."""
        total = np.zeros(len(self.count), np.float32)
        for name in filter(weights.__contains__, features):
            total += np.float32(weights[name]) * features[name](self)
        return np.exp(total)

    def compute_start_share(self, marks: np.ndarray) -> np.ndarray:
        """The share of each term's occurrences whose first word is marked."""
        return self.compute_share(marks[self.terms.start])

    def compute_end_share(self, marks: np.ndarray) -> np.ndarray:
        """The share whose last word is marked."""
        return self.compute_share(marks[self.terms.end])

    def compute_share(self, marks: np.ndarray) -> np.ndarray:
        """The share of each term's occurrences that are marked."""
        counts = np.bincount(self.terms.term.compress(marks), minlength=len(self.count))
        return np.asarray(counts.astype(np.float32) / self.count)

    def sum_words(self, values: np.ndarray) -> np.ndarray:
        """The sum over each term's words."""
        sums = np.cumsum(values, dtype=float)
        return np.asarray(sums[self.end] - sums[self.start] + values[self.start])

    def mask_words(self, test: Callable[[str], object]) -> np.ndarray:
        """Which words pass a test."""
        return np.asarray(mask_strings(test, self.words.vocabulary)[self.words.word])

    def mask_ending(self, kind: str) -> np.ndarray:
        """Which words have an English ending of this kind."""
        if kind not in self._endings:
            self._endings[kind] = self.mask_words(english.ENDINGS[kind]) & self.is_english
        return self._endings[kind]

    def follows(self, listed: frozenset[str]) -> np.ndarray:
        """Which words directly follow one of these English ones."""
        return self._mask_listed(listed)[self._neighbours[0]]

    def precedes(self, listed: frozenset[str]) -> np.ndarray:
        """Which words directly precede one."""
        return self._mask_listed(listed)[self._neighbours[1]]

    def _mask_listed(self, listed: frozenset[str]) -> np.ndarray:
        return (
            mask_strings(listed.__contains__, ["", *self.words.tokens.vocabulary]) & self.is_english
        )

    @cached_property
    def _neighbours(self) -> list[np.ndarray]:
        tokens, token = self.words.tokens, self.words.token
        sides = (token - 1, tokens.joined[token]), (token + 1, shift_left(tokens.joined)[token])
        # 0 stands for none.
        return [(tokens.word.take(other, mode="clip") + 1) * joined for other, joined in sides]


def _spans_whole_run(e: Evidence) -> np.ndarray:
    return e.compute_share(~e.words.linked[e.terms.start] & ~e.has_successor[e.terms.end]) > 0


def _follows_predicate(e: Evidence) -> np.ndarray:
    verbal = e.mask_ending("verb") | e.mask_ending("gerund") | e.mask_ending("plural")
    return e.compute_start_share(
        e.words.linked & shift_right(verbal | e.follows(english.BEFORE_VERBS))
    )


def _precedes_predicate(e: Evidence) -> np.ndarray:
    return e.compute_end_share(
        e.has_successor & shift_left(e.mask_ending("verb") | e.precedes(english.DETERMINERS))
    )


def _average_log_counts(e: Evidence) -> np.ndarray:
    group = group_within_texts(e.words.text, e.words.stem)[1]
    return np.asarray(e.sum_words(np.log(np.bincount(group))[group]) / e.length)


def _compute_rarity(e: Evidence) -> np.ndarray:
    rarity = np.log(e.words.ranks.clip(100, 50_000) / 5000, dtype=np.float32)
    return np.asarray(rarity[e.words.word[e.end]] * (e.length == 1))


def _count_letters(e: Evidence) -> np.ndarray:
    letters = np.fromiter(map(len, e.words.vocabulary), np.float32).clip(3, 10)
    return np.asarray(np.log(letters / 7)[e.words.word[e.end]] * e.is_english)


def _count_capitals(e: Evidence) -> np.ndarray:
    tokens = e.words.tokens
    capital = mask_strings(lambda form: form[0].isupper(), tokens.forms)[tokens.form[e.words.token]]
    return np.asarray(e.compute_end_share(capital) * (e.length == 1))


PROMINENCE: Features = {
    "intercept": lambda e: np.ones_like(e.count),
    "log length of the text": lambda e: e.size,
    "log count": lambda e: np.log(e.count),
    "log count × log length of the text": lambda e: np.log(e.count) * e.size,
    "log count of a single word": lambda e: np.log(e.count) * (e.length == 1),
    "mean log count of its words": _average_log_counts,
    "log first position": lambda e: np.log(5 + e.position, dtype=np.float32),
    "log rank of a single word": _compute_rarity,
}
SHAPE: Features = {  # how much a run of words looks like a whole term
    "log letters of its last word": _count_letters,
    "a single word with a capital": _count_capitals,
    "one word": lambda e: e.length == 1,
    "three words": lambda e: e.length == 3,
    "four words": lambda e: e.length >= 4,
    "fills a run": _spans_whole_run,
    "after a content word": lambda e: e.compute_start_share(e.words.linked),
    "before a content word": lambda e: e.compute_end_share(e.has_successor),
    "after a verb": _follows_predicate,
    "before a verb": _precedes_predicate,
    "after a subject or modal": lambda e: e.compute_start_share(e.follows(english.BEFORE_VERBS)),
    "after a determiner": lambda e: e.compute_start_share(e.follows(english.DETERMINERS)),
    "before a determiner": lambda e: e.compute_end_share(e.precedes(english.DETERMINERS)),
    "after a preposition": lambda e: e.compute_start_share(e.follows(english.PREPOSITIONS)),
    "before of": lambda e: e.compute_end_share(e.precedes(frozenset(["of"]))),
    "starts with a compound": lambda e: ~e.mask_words(str.isalpha)[e.start],
    "starts with a gerund": lambda e: e.mask_ending("gerund")[e.start] & (e.length > 1),
    "plurals before its end": lambda e: (
        e.sum_words(e.mask_ending("plural")) - e.mask_ending("plural")[e.end]
    ),
    "verbs after its start": lambda e: (
        e.sum_words(e.mask_ending("verb")) - e.mask_ending("verb")[e.start]
    ),
    "ends with a verb": lambda e: e.compute_end_share(e.mask_ending("verb")),
    "ends with an adjective": lambda e: e.compute_end_share(e.mask_ending("adjective")),
}
FEATURES = PROMINENCE | SHAPE


def compute_centrality(batch: kdist.Ragged, kernel: kdist.Kernel) -> np.ndarray:
    """How near each term lies to the rest of its text, in standard deviations of the potential."""
    potential = compute_self_potentials(batch, kernel)
    share = batch.weights[: len(potential)]
    text = expand_ids(batch.lengths)
    others = potential / np.maximum(1 - share, 1e-3)
    mean = np.bincount(text, share * others)[text]
    spread = np.sqrt(np.bincount(text, share * (others - mean) ** 2))[text]
    return np.asarray(((mean - others) / (spread + 1e-3 * abs(mean) + 1e-12)).clip(-3, 3))
