"""The scope of negations, which a phrase includes whole or not at all."""

import re
from functools import cache
from itertools import repeat

import numpy as np

from kdist.text.language import create_stop_normalizer, get_word_list
from kdist.text.tokens import Tokenized

# The patterns match one letter for each token, in upper case after punctuation: c for a content
# word, b for the rest of a name, s for any other word, and these for the lists of languages.toml.
_CODES = {"negations": "n", "trailing_negations": "t", "scope_links": "o", "scope_ends": "x"}
_SCOPE = re.compile(rb"[NnEe][neso]{0,5}(?:cb*){1,4}(?:o{1,2}(?:cb*){1,4})*")
_TRAILING_SCOPE = re.compile(rb"[Cc]b*(?:cb*){0,2}(?:s{0,2}t|e|s{1,2}e(?![neso]{0,5}c))[te]*")


@cache
def _build_codes(language: str) -> dict[str, int]:
    """Return each listed word's letter. A negation that may lead or trail gets e."""
    lists = {code: get_word_list(language, name) for name, code in _CODES.items()}
    lists["e"] = lists["n"] & lists["t"]
    return {word: ord(code) for code, words in lists.items() for word in words}


def find_negated_spans(
    tokens: Tokenized, content: np.ndarray, bound: np.ndarray, language: str
) -> np.ndarray:
    """Return the first and last token `[n, 2]` of each negation with the words that it negates.

    `content` marks the content words, and `bound` the tokens that continue a name.
    """
    words = map(create_stop_normalizer(language), tokens.vocabulary)
    codes = np.fromiter(map(_build_codes(language).get, words, repeat(ord("s"))), np.uint8)
    codes = codes[tokens.word]
    codes[content & (codes == ord("s"))], codes[bound] = ord("c"), ord("b")
    line = np.where(tokens.joined, codes, codes - 32).tobytes()
    patterns = [_SCOPE, _TRAILING_SCOPE] if b"t" in line or b"e" in line else [_SCOPE]
    spans = [match.span() for pattern in patterns for match in pattern.finditer(line)]
    return np.array(spans, int).reshape(-1, 2) - [0, 1]
