"""The choices that turn a text into a measure and its keywords, and the two presets."""

import math
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Any, Literal

import kdist
from kdist._core.choices import KeywordMethod, Pool, Preset, Weighting, check_choice
from kdist._core.options import check_count
from kdist.text.contextual import Encoder
from kdist.text.language import (
    as_stop_list,
    get_language_code,
    get_word_list,
    load_languages,
    stop_list,
)
from kdist.text.limits import MAX_DISTINCT_WORDS, MAX_KEYWORDS
from kdist.text.vectors import Vectors, load_vectors

Weights = Weighting | Mapping[str, float] | Callable[[str], float]
_MAX_PHRASE_COUNT = 5_000  # a book has ten times as many phrases as words


@dataclass(frozen=True)
class Settings:
    """Checked options. `keywords` documents those that a caller can set."""

    vectors: Vectors | Encoder
    kernel: Any
    stop_words: frozenset[str]
    language: str
    k: int
    phrases: bool
    method: KeywordMethod
    weights: Weights
    candidates: str | tuple[str, ...]  # a `Pool`, or the caller's list
    seeds: tuple[str, ...]
    max_terms: int
    search: Literal["auto", "swap"]
    added_stop_words: frozenset[str]  # those that the caller has added
    keeps_all_words: bool = False  # numbers, single letters and symbols too
    reads_names: bool = True  # and skips LaTeX
    min_word_length: int = 2
    min_word_count: int = 1
    merge_forms: bool = True
    keep_unknown: bool = True
    unit_length: bool = True
    uses_principal_axes: bool = False
    near_stems: bool = False  # whether a word lies halfway to its stem

    @property
    def unit(self) -> str:
        """What the terms are."""
        return "phrases" if self.phrases else "words"

    @property
    def needs_whole_input(self) -> bool:
        """Whether a text's result depends on the other texts."""
        return self.weights == "tfidf" or self.candidates == "input"

    @property
    def block_scale(self) -> float:
        """How many usual blocks to work on at once."""
        if self.needs_whole_input:
            return math.inf
        # Texts that share their points take little memory, and a larger block shares more look-ups.
        return (1.25 if self.phrases else 3) if isinstance(self.vectors, Vectors) else 0.5


def configure(
    vectors: Any = None,
    *,
    k: int = 3,
    phrases: bool = False,
    preset: Preset = "default",
    method: KeywordMethod = "subset",
    weights: Weights | None = None,
    kernel: Any = None,
    candidates: Pool | Iterable[str] = "text",
    seeds: Iterable[str] = (),
    stop_words: Iterable[str] | None = None,
    language: str = "en",
    max_terms: int | None = None,
) -> Settings:
    """Check the options of `keywords`, fill in the preset's, and load the vectors."""
    check_count(k, "k", MAX_KEYWORDS)
    if max_terms is not None:
        check_count(max_terms, "max_terms", MAX_DISTINCT_WORDS)
    check_choice("preset", preset, Preset)
    check_choice("method", method, KeywordMethod)
    if isinstance(weights, str):
        check_choice("weights", weights, Weighting)
    elif not (weights is None or isinstance(weights, Mapping) or callable(weights)):
        raise ValueError(
            "weights must be a name, a mapping from words or a function of a word; "
            f"got {weights!r:.60}"
        )
    if isinstance(candidates, str):
        check_choice("candidates", candidates, Pool)
    else:
        candidates = tuple(dict.fromkeys(candidates))
        if not candidates or not all(isinstance(each, str) for each in candidates):
            raise ValueError(f"candidates must be one or more strings; got {candidates!r:.60}")
    if isinstance(stop_words, str):
        raise ValueError(f"stop_words must be a list of words; try language={stop_words!r}")

    thesis = preset == "thesis"
    language = get_language_code(language)
    added: frozenset[str] = frozenset()
    if stop_words is not None:
        stop_words = as_stop_list(stop_words, language)
        usual = stop_list(language) if language in load_languages() else added
        added = stop_words - usual if usual <= stop_words else stop_words
    else:
        stop_words = (thesis and get_word_list(language, "thesis")) or stop_list(language)
    # A narrow kernel picks specific words, but cannot see a candidate that the text lacks.
    is_narrow = kernel is None and not thesis and isinstance(candidates, str)
    if weights is None:
        weights = "equal" if thesis else "default"
    if is_narrow:
        kernel = kdist.Gaussian(0.4 if weights == "default" else 0.3)
    elif kernel is None:
        kernel = kdist.Energy(a=1e-6 if thesis else 0.0)
    if max_terms is None and weights == "default":
        max_terms = max(32, 3 * k)  # lighter terms cost time, and hardly ever change a pick
    elif max_terms is None:
        max_terms = _MAX_PHRASE_COUNT if phrases else MAX_DISTINCT_WORDS
    if vectors is None and thesis:
        vectors = "glove.6B.50d"
    elif vectors is None and language != "en":
        vectors = "potion-multilingual"

    settings = Settings(
        vectors if callable(vectors) else load_vectors(vectors),
        kernel,
        stop_words,
        language,
        int(k),
        phrases,
        method,
        weights,
        candidates,
        (seeds,) if isinstance(seeds, str) else tuple(seeds),
        int(max_terms),
        # Under a narrow kernel the picks barely interact, and an exact search finds nothing more.
        search="swap" if is_narrow else "auto",
        added_stop_words=added,
        uses_principal_axes=weights == "default",
    )
    if thesis:
        settings = replace(
            settings,
            min_word_length=3,
            min_word_count=5,
            merge_forms=False,
            keep_unknown=False,
            reads_names=False,
        )
    if isinstance(kernel, kdist.Poincare):  # unit vectors lie outside the ball
        settings = replace(settings, keep_unknown=False, unit_length=False)
    return settings
