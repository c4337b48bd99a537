"""Words from outside a text that may stand for it."""

from itertools import compress
from typing import NamedTuple

import numpy as np

from kdist.text.arrays import mask_strings
from kdist.text.measures.embedding import embed_alone, normalize_points
from kdist.text.measures.roles import is_usable
from kdist.text.measures.texts import Measures
from kdist.text.settings import Settings
from kdist.text.spelling import normalize
from kdist.text.tokens import is_word
from kdist.text.vectors import Vectors


class Candidates(NamedTuple):
    """Words or phrases that every text chooses from, and their points."""

    names: list[str]
    points: np.ndarray


def create_fixed_candidates(settings: Settings) -> Candidates | None:
    """The caller's list or the whole vocabulary, if the settings ask for either."""
    if isinstance(settings.candidates, tuple):
        return _embed_candidates(list(settings.candidates), settings)
    if settings.candidates != "vocabulary":
        return None
    if not isinstance(settings.vectors, Vectors):
        raise ValueError("contextual vectors have no vocabulary to take candidates from")
    names = settings.vectors.words
    points = np.asarray(settings.vectors.array)
    usable = is_usable([normalize(name, settings.language) for name in names], settings)
    usable &= mask_strings(is_word, names) & points.any(axis=1)
    return Candidates(list(compress(names, usable)), normalize_points(points[usable], settings))


def create_input_candidates(measures: Measures) -> Candidates:
    """Every term of every text, in order of appearance."""
    first: dict[str, str] = {}
    for name in measures.get_names(np.arange(len(measures.row))):
        first.setdefault(normalize(name), name)
    return _embed_candidates(list(first.values()), measures.settings)


def _embed_candidates(names: list[str], settings: Settings) -> Candidates:
    return Candidates(names, embed_alone(names, settings))
