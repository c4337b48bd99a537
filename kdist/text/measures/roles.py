"""Which tokens can be keywords, or parts of a phrase."""

import re
from typing import NamedTuple

import numpy as np
import regex

from kdist._core.indexing import expand_ranges
from kdist.text.arrays import mask_strings, shift_left, shift_right
from kdist.text.language import create_stop_normalizer
from kdist.text.measures import english
from kdist.text.measures.negation import find_negated_spans
from kdist.text.settings import Settings
from kdist.text.tokens import Tokenized, tokenize

MAX_PHRASE_LENGTH = 4
_MAX_NAME_LENGTH = 7

# Numbers, times, ordinals, symbols such as x_1, elided articles, and Japanese endings.
_is_empty = regex.compile(
    r"\P{L}+(?:[ap]m|[ap]\.m|st|nd|rd|th|s|h\d*)?|\p{L}_\w{1,2}|.*'|\p{Hiragana}{1,2}"
).fullmatch
_is_ideograph = regex.compile(r"[\p{Han}\p{Hangul}]").match
_has_digit = re.compile(r"\d").search
_is_label = re.compile(r"[A-HJ-Z]|\d{1,4}(?:\.\d+)*|\d[sh]").fullmatch


class Roles(NamedTuple):
    """For each token, whether it ..."""

    opens: np.ndarray  # can start a term
    closes: np.ndarray  # can end one
    inside: np.ndarray  # can lie inside one
    bound: np.ndarray  # must not be separated from the token before
    parted: np.ndarray  # must be


def is_usable(words: list[str], settings: Settings) -> np.ndarray:
    """Whether each word in its normal spelling could be a keyword."""
    return _is_wordy(words, settings) & ~_is_stop(words, settings)


def find_roles(tokens: Tokenized, settings: Settings) -> Roles:
    """Tell the content words, and the stop words, letters and numbers that belong to names."""
    words, word, joined = tokens.vocabulary, tokens.word, tokens.joined
    is_stop = _is_stop(words, settings)
    is_wordy = np.ones(len(words), bool) if settings.keeps_all_words else _is_wordy(words, settings)
    allowed = ~_mask_stop_phrases(tokens, settings)
    zeros = np.zeros(len(word), bool)
    content = (is_wordy & ~is_stop)[word] & allowed
    if not settings.reads_names:
        return Roles(content, content, content, zeros, zeros)

    def is_among(listed: frozenset[str]) -> np.ndarray:
        return mask_strings(listed.__contains__, words)

    def follows(marks: np.ndarray) -> np.ndarray:
        return np.asarray(shift_right(marks) & joined)

    def precedes(marks: np.ndarray) -> np.ndarray:
        return shift_left(marks & joined)

    is_function = is_among(english.FUNCTION_WORDS) if settings.language == "en" else is_stop
    may_name = is_wordy & is_stop & ~is_among(settings.added_stop_words)
    is_upper = mask_strings(str.isupper, tokens.forms) & is_wordy[tokens.normal]
    is_acronym = (may_name & (~is_function | is_among(english.ACRONYMS)))[tokens.normal] & is_upper
    is_acronym[is_acronym] = [len(tokens.forms[i]) <= 4 for i in np.flatnonzero(is_acronym)]
    if is_acronym.any():
        upper = is_upper[tokens.form]
        is_all_capitals = (upper & follows(upper)) & precedes(upper)
        is_all_capitals |= shift_right(is_all_capitals) | shift_left(is_all_capitals)
        indices = np.flatnonzero(is_acronym[tokens.form] & allowed & ~is_all_capitals)
        has_lower = np.zeros(tokens.text[-1] + 1, bool)
        has_lower[tokens.text[~upper]] = True
        is_time = mask_strings(
            english.TIME_SUFFIXES.__contains__, [words[i] for i in word[indices]]
        )
        is_time &= joined[indices] & ~is_wordy[word[indices - 1]]
        content[indices[has_lower[tokens.text[indices]] & ~is_time]] = True
    if not (settings.phrases or isinstance(settings.candidates, tuple)):
        return Roles(content, content, content, zeros, zeros)

    capital = mask_strings(lambda form: form != form.lower(), tokens.forms)[tokens.form] & allowed
    is_label = mask_strings(_is_label, tokens.forms)[tokens.form] & allowed
    numbered = follows(is_among(english.NUMBERED)[word]) | follows(capital & content)
    # Windows 11, vitamin D
    label = is_label & follows(content) & (numbered | (capital & ~precedes(capital)))
    if not settings.phrases:  # a listed candidate may differ from another by its label alone
        content |= label
        return Roles(content, content, content, zeros, zeros)
    has_digit = mask_strings(_has_digit, words)[word]
    is_tier = is_among(english.PRODUCT_TIERS)[word]
    tier = is_tier & allowed & follows(has_digit & follows(content))  # iphone 15 pro max
    capital |= tier | (is_tier & follows(tier)) | precedes(precedes(tier))
    model = has_digit & (is_label | content) & follows(capital & content)  # Pixel 8a
    named = (capital & content) | model
    # A heading has a capital on every word, whether or not it is a name.
    sentence = np.cumsum(~joined)
    is_heading = (np.bincount(sentence, content & ~capital) == 0) & (
        np.bincount(sentence, named) > MAX_PHRASE_LENGTH
    )
    plain = ~is_heading[sentence]
    is_name_part = (
        capital & (may_name & ~is_function)[word] & (follows(named) | precedes(named)) & plain
    )
    named, content = named | is_name_part, content | is_name_part  # New York
    label |= is_label & follows(named) & (has_digit | ~precedes(capital))  # Xbox Series X
    link = is_among(english.INSIDE_NAMES)[word] & follows(named) & precedes(named) & plain
    bound = joined & (
        link
        | shift_right(link)
        | (named & shift_right(is_name_part))
        | (named & shift_right(named & joined) & plain)
    )
    bound |= label | model | (named & follows(model))
    name = np.cumsum(~bound)
    bound &= np.bincount(name)[name] <= MAX_PHRASE_LENGTH
    # Capitalized words around a model number are one name, even at the start of a sentence.
    continues = (named | label) & follows(named | label)
    run = np.cumsum(~continues)
    is_product = (np.bincount(run, model) > 0) & (np.bincount(run) <= _MAX_NAME_LENGTH)
    bound |= continues & is_product[run]
    # type 2 diabetes
    counted = label & follows(is_among(english.NUMBERED)[word]) & ~shift_right(bound)
    whole = (bound | label) & ~counted
    is_verb = (
        mask_strings(english.is_participle_or_adverb, words)[word]
        & ~capital
        & (settings.language == "en")
    )
    # A name of several words is a phrase by itself, and a participle can only start one.
    parted = (
        (~capital & ~label & shift_right(whole))
        | (shift_left(whole & ~label) & ~shift_right(capital))
        | is_verb
    )
    content &= ~(is_verb & follows(content))
    opens = content.copy()
    closes = (content & ~is_verb) | label
    inside = content | label | link
    bound = bound | label
    parted = parted & ~whole

    # A negation with its scope is one indivisible phrase.
    first, last = find_negated_spans(tokens, content, bound, settings.language).T
    rest = expand_ranges(first + 1, last - first)
    opens[first] = inside[first] = inside[rest] = closes[last] = bound[rest] = True
    parted[first] = parted[(last + 1) % len(word)] = True
    parted[rest] = False
    return Roles(opens, closes, inside, bound, parted)


def _is_wordy(words: list[str], settings: Settings) -> np.ndarray:
    def is_wordy_string(word: str) -> bool:
        is_long = len(word) >= settings.min_word_length
        if word.isascii() and word.isalpha():
            return is_long
        return bool(is_long or _is_ideograph(word)) and not _is_empty(word)

    return mask_strings(is_wordy_string, words)


def _is_stop(words: list[str], settings: Settings) -> np.ndarray:
    return mask_strings(
        settings.stop_words.__contains__, [*map(create_stop_normalizer(settings.language), words)]
    )


def _mask_stop_phrases(tokens: Tokenized, settings: Settings) -> np.ndarray:
    """Mark the tokens that together spell an entry of the caller's stop list."""
    marked = np.zeros(len(tokens.form), bool)
    if not (phrases := [entry for entry in settings.added_stop_words if " " in entry]):
        return marked
    fold = create_stop_normalizer(settings.language)
    listed = tokenize(phrases, settings.language)
    phrase_hashes, token_hashes = (
        np.array([hash(fold(word)) for word in tokenized.vocabulary], np.int64)[tokenized.word]
        for tokenized in (listed, tokens)
    )
    lengths = np.bincount(listed.text)
    weights = 3 ** np.arange(len(phrase_hashes), dtype=np.int64)
    for length in np.unique(lengths[(lengths > 0) & (lengths <= len(token_hashes))]):
        keys = phrase_hashes[lengths[listed.text] == length].reshape(-1, length) @ weights[:length]
        windows = np.lib.stride_tricks.sliding_window_view(token_hashes, length) @ weights[:length]
        starts = np.flatnonzero(np.isin(windows, keys))
        starts = starts[tokens.text[starts] == tokens.text[starts + length - 1]]
        marked[starts[:, None] + np.arange(length)] = True
    return marked
