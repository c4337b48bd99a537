"""What is known of a language without its vectors: stop words and stems."""

import re
import tomllib
import unicodedata
from collections.abc import Callable, Iterable
from functools import cache
from importlib.resources import files
from typing import Any

import Stemmer

from kdist.text.spelling import normalize

_VARIANTS = {"ro": ("şţ", "șț"), "ru": ("ё", "е"), "fa": ("يك", "یک"), "el": ("ς∆", "σδ")}
_PLURAL = re.compile(r"(?:[A-Z0-9]{2,}|[b-df-hj-np-tv-xz]{2,}(?<!s)|[b-df-hj-np-tv-xz]{2}u)s")


@cache
def load_languages() -> dict[str, dict[str, Any]]:
    """Each language's names, and the corrections to its stop list, by its code."""
    return tomllib.loads(files("kdist.text").joinpath("languages.toml").read_text("utf-8"))


@cache
def get_language_code(language: str) -> str:
    """`de` for `de`, `de-AT` and `German`."""
    name = language.lower().replace("_", "-").partition("-")[0]
    return next(
        (code for code, entry in load_languages().items() if name in entry["name"].split()), name
    )


@cache
def stop_list(language: str) -> frozenset[str]:
    """The words of a language that are never keywords.

    >>> "the" in stop_list("en"), "fire" in stop_list("en"), "der" in stop_list("German")
    (True, False, True)
    """
    import stopwordsiso

    if (code := get_language_code(language)) not in load_languages():
        raise ValueError(
            f"there is no stop list for language {language!r}: give your own stop words, or "
            f"choose from {', '.join(load_languages())}"
        )
    entry = load_languages()[code]
    # Its entries of several words are often plain nouns.
    words = {word for word in stopwordsiso.stopwords(entry.get("list", code)) if " " not in word}
    words = {word for word in words if len(word) > 2 or code != "en"}
    words |= set(entry.get("missing", "").split())
    if conjunction := {"ar": "و", "he": "ו"}.get(code):
        words |= {conjunction + word for word in words if len(word) > 2}
    return as_stop_list(words, code) - get_word_list(code, "subjects")


@cache
def get_word_list(language: str, name: str) -> frozenset[str]:
    """Return a list of `languages.toml` in its lookup spelling, or no words if it is absent."""
    return as_stop_list(load_languages().get(language, {}).get(name, "").split(), language)


def as_stop_list(entries: Iterable[str], language: str) -> frozenset[str]:
    """Words or phrases in the spelling in which they are looked up."""
    fold = create_stop_normalizer(language)
    return frozenset(" ".join(fold(normalize(w, language)) for w in e.split()) for e in entries)


def create_stop_normalizer(language: str) -> Callable[[str], str]:
    """A function that drops the differences between a language's usual ways to write a word."""
    table = str.maketrans(*_VARIANTS.get(language, ("", "")))
    if language in ("ar", "el", "fa", "he"):  # accents and vowel signs
        return lambda word: re.sub(
            "[\u0300-\u036f\u0591-\u05c7\u064b-\u0655]", "", unicodedata.normalize("NFD", word)
        ).translate(table)
    return (lambda word: word.translate(table)) if table else str


def stem_words(forms: list[str], words: list[str], language: str) -> list[str]:
    """The Snowball stems of words that are written in these forms. GPUs has the stem of GPU."""
    words = [
        word[:-1] if form[-1] == "s" and _PLURAL.fullmatch(form) else word
        for form, word in zip(forms, words, strict=True)
    ]
    try:
        stemmer = Stemmer.Stemmer(load_languages()[language].get("list", language), maxCacheSize=0)
    except KeyError:
        return words
    return list(stemmer.stemWords(words))


def stem_phrase(phrase: str, language: str) -> tuple[str, ...]:
    """What the forms of a word or phrase have in common."""
    forms = phrase.split()
    return tuple(stem_words(forms, [normalize(form, language) for form in forms], language))
