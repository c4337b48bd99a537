"""One spelling for each word, in texts, stop lists and tables of vectors alike."""

import re
import unicodedata

ELIDED = (
    r"(?i:[cdjlmnst]|[a-z]{0,6}qu|(?:[bdn]e|da|a|su|que)ll|un|quest|dov|com|anch|senz|cos)['’]"
    r"(?=(?i:[aeiouyhàâèéêìíîòóôùúœ]))"
)
"""The article or pronoun of l'eau, jusqu'à and nell'acqua."""

PADDING = "\ufe0f"
"""A combining mark that `normalize` drops, which replaces markup inside a word."""

_ELIDED = re.compile(f"^{ELIDED}")
_MARKS = str.maketrans({"’": "'", "‐": "-", "‑": "-", "−": "-", "\u00ad": "", PADDING: ""})


def normalize(word: str, language: str = "en") -> str:
    """The word in lower case, composed, with no possessive or elided article.

    >>> normalize("Alice’s"), normalize("IŞIK", "tr")
    ('alice', 'ışık')
    """
    if not word.isascii():
        word = unicodedata.normalize("NFKC", word.translate(_MARKS)).replace("İ", "i")
        word = word.replace("\u0e4d\u0e32", "\u0e33")  # a Thai vowel that NFKC takes apart
    if language == "tr":  # whose names take their endings after an apostrophe
        word = word.replace("I", "ı").partition("'")[0] or word
    word = word.lower()
    if word.isalnum():
        return word
    return _ELIDED.sub("", word.removesuffix("'s")) or word
