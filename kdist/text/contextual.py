"""Contextual vectors: one for each token of a text, which depends on the tokens around it."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple, Protocol, runtime_checkable

import numpy as np


class Tokens(NamedTuple):
    """One text's tokens: `points[t, d]`, and `spans[t, 2]` of start and end character offsets."""

    points: np.ndarray
    spans: np.ndarray


@runtime_checkable
class Encoder(Protocol):
    """Any function from texts to their `Tokens`, one for each text, in order."""

    def __call__(self, texts: Sequence[str], /) -> Iterable[Tokens]: ...
