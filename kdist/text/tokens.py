"""Splitting a block of texts into words, with per-word work done once for each distinct word."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import cache, cached_property
from itertools import chain, compress
from typing import cast

import numpy as np
import polars as pl
import regex

from kdist._core.indexing import expand_ids, factorize, get_starts
from kdist.text.arrays import mask_changes, mask_strings, shift_right
from kdist.text.extras import import_extra
from kdist.text.markup import join_broken_words, strip_markup
from kdist.text.spelling import ELIDED, normalize

Text = str | Sequence[str]
"""A string, or the caller's own tokens."""
Texts = str | Iterable[Text | None]
"""What a caller may pass: one string, or many texts."""

_LETTERS = (
    r"[\p{L}\p{N}](?:[\p{L}\p{N}\p{M}]++|\.\p{N}|(?<=\d)(?::\d\d|,\d{3})(?!\d)"
    r"|(?<=\p{L}{2})\.(?:\p{Ll}{1,3}|JS|NET)\b)*+"  # 4:00pm, 1,000 and Node.js
)
_WORD = (
    rf"[A-Ga-g]#(?!\p{{L}})|\.NET\b|(?:\p{{L}}\.){{2,}}(?!\p{{L}})|{ELIDED}"
    rf"|(?:(?<![^\s(\[\p{{Sm}}\p{{Sc}}])[-−](?=\d))?{_LETTERS}"
    rf"(?:(?:[-‐‑_'’\u200c\u200d״]|\u00ad+|&(?=\p{{Lu}})){_LETTERS})*(?:\+\+)?"
)
_SYMBOL = (
    r"[\d#*]\ufe0f?\u20e3|[:;]-?[()DP](?!\w)"  # keycaps and emoticons
    r"|[-!]?[<>=]{1,3}|&&|\|\||-\p{Sc}|[%％‰*/&^§]"
    r"|(?=[\p{Sm}\p{Sc}\p{So}\p{Extended_Pictographic}])\X"  # a grapheme cluster is a whole emoji
)
_IN_URL = r"[^\s\u3000-\u9fff\uff00-\uffef]"
_NOISE = "|".join(
    [
        rf"(?i:[a-z]{{2,9}}://|www\.){_IN_URL}+",
        rf"(?a:[\w.-]{{1,64}}\.(?:[a-z]{{2,}}/{_IN_URL}*|(?:com|org|net|edu|gov|io)\b))",
        r"(?a:\w[\w.+-]{0,64})?@[\p{L}\p{N}_][\p{L}\p{N}_.-]*",  # handles and e-mail addresses
        r"\*{2,}|[-=~]{4,}",  # Markdown's emphasis and rules
        r"\x1b\[[0-9;]*[A-Za-z]",
    ]
)
_WHOLE_NOISE = r"^(?:@[A-Za-z0-9_]+:?|https?://[!-~]+)$"
_PLAIN = r" |[A-Za-z]++(?=[,;).:]?[ \xa0\n])|[,)(]|[.:;](?= )"  # most pieces, and quick to match
_PIECE = regex.compile(rf"{_PLAIN}|{_NOISE}|{_WORD}|{_SYMBOL}|[^\S ]+|.")
_WRAP = regex.compile(r"(?<!\n\t*\r?)\r?\n\t*(?=\p{Ll})")  # any other line end may close a heading
_UNSPACED = regex.compile(r"[\p{Han}\p{Hiragana}\p{Katakana}\p{Thai}]")
_is_noise, _is_blank = (regex.compile(p).fullmatch for p in (_NOISE, r"\p{Zs}+"))
_is_whole = regex.compile(rf"{_WORD}|\p{{L}}+['’]").fullmatch
_is_wordy = regex.compile(r"[\p{L}\p{N}]").search
_is_symbol = regex.compile(_SYMBOL).fullmatch


@dataclass(frozen=True)
class Tokenized:
    """The words of many texts, end to end."""

    forms: list[str]  # distinct words as they are written, and for each:
    normal: np.ndarray  # its entry in the vocabulary
    vocabulary: list[str]  # distinct words in their normal spelling
    symbols: set[str]  # those of them that are symbols

    form: np.ndarray  # for each token: its entry in `forms`
    text: np.ndarray  # the index of its text, ascending

    _find_joined: Callable[[], np.ndarray]
    _form_lengths: np.ndarray
    _chunk: np.ndarray  # the index of its chunk among all
    _entry: np.ndarray  # its index among the pieces of the distinct chunks
    _offsets: np.ndarray  # of each such piece in its chunk
    _get_chunk_starts: Callable[[], tuple[np.ndarray, np.ndarray]]  # of each chunk, and each text

    @cached_property
    def word(self) -> np.ndarray:
        """Each token's entry in the vocabulary."""
        return np.asarray(self.normal[self.form])

    @cached_property
    def joined(self) -> np.ndarray:
        """Whether only white space separates each token from the one before."""
        return self._find_joined()

    @property
    def spellings(self) -> list[str]:
        """Each form's normal spelling."""
        return list(map(self.vocabulary.__getitem__, self.normal.tolist()))

    def get_spans(self, first: np.ndarray, last: np.ndarray | None = None) -> np.ndarray:
        """Character offsets `[n, 2]` of some tokens, or of the runs from them to `last`."""
        ends = np.stack([first, first if last is None else last], 1)
        chunks, texts = self._get_chunk_starts()
        spans = (
            chunks[self._chunk[ends]] - texts[self.text[ends]] + self._offsets[self._entry[ends]]
        )
        spans[:, 1] += self._form_lengths[self.form[ends[:, 1]]]
        return np.asarray(spans)


def tokenize(texts: Sequence[Text], language: str = "en", *, symbols: bool = False) -> Tokenized:
    """Find the words of strings, or number the words of token lists. The two do not mix.

    With `symbols`, each symbol is a word too.

    >>> tokens = tokenize(["Anti-aircraft, see www.example.org", "See"])
    >>> [tokens.vocabulary[word] for word in tokens.word], tokens.text.tolist()
    (['anti-aircraft', 'see', 'see'], [0, 0, 1])
    """
    # Splitting at spaces is far faster than the pattern, which then sees each chunk only once.
    if is_split := bool(texts) and not isinstance(texts[0], str):
        chunks, chunk = factorize([*chain.from_iterable(texts)])
        chunk_counts = _get_lengths(texts)
        pieces, piece = factorize([part for token in chunks for part in (token, " ")])
        is_end = np.arange(len(piece)) % 2 == 1
    else:
        strings = map(strip_markup, cast(list[str], texts))
        chunks, chunk, chunk_counts = _split_at_spaces(list(map(join_broken_words, strings)))
        pieces, piece = factorize(_split_into_pieces(chunks, language))
        is_end = mask_strings(" ".__eq__, pieces)[piece]
    is_form = mask_strings(_is_token if is_split else is_word, pieces)
    symbol_forms = {p for p in pieces if not p.isalnum() and _is_symbol(p)} if symbols else set()
    if symbol_forms:
        is_form |= mask_strings(symbol_forms.__contains__, pieces)
    forms = list(compress(pieces, is_form.tolist()))
    vocabulary, normal = factorize([normalize(form, language) for form in forms])

    # The words of each distinct chunk, and whether anything but blanks separates them.
    chunk_ids = np.cumsum(is_end) - is_end
    sizes = _get_lengths(pieces)
    widths = _get_lengths(chunks) + 1
    is_mark = ~is_form
    is_mark[is_mark] = ~mask_strings(_is_blank, list(compress(pieces, is_mark.tolist())))
    marks = np.cumsum(is_mark[piece])
    kept = np.flatnonzero(is_form[piece])
    chunk_ids = chunk_ids[kept]
    form = (np.cumsum(is_form) - 1)[piece[kept]]
    offsets = get_starts(sizes[piece])[kept] - get_starts(widths)[chunk_ids]
    word_counts = np.bincount(chunk_ids, minlength=len(chunks))
    ends = marks[is_end]
    marks = marks[kept] - shift_right(ends)[chunk_ids]
    mark_counts = ends - shift_right(ends)

    counts = word_counts[chunk]
    chunk_indices = expand_ids(counts)
    entry = (get_starts(word_counts)[chunk] - get_starts(counts))[chunk_indices]
    entry += np.arange(len(entry))
    text = expand_ids(chunk_counts)[chunk_indices]

    def find_joined() -> np.ndarray:
        return ~mask_changes(get_starts(mark_counts[chunk])[chunk_indices] + marks[entry] + text)

    @cache
    def get_chunk_starts() -> tuple[np.ndarray, np.ndarray]:
        starts = get_starts(np.append(widths[chunk], 0))
        return starts, starts[get_starts(chunk_counts)]

    layout = find_joined, sizes[is_form], chunk_indices, entry, offsets, get_chunk_starts
    symbol_words = {normalize(symbol, language) for symbol in symbol_forms}
    return Tokenized(forms, normal, vocabulary, symbol_words, form[entry], text, *layout)


def as_string(text: Text) -> str:
    """The string that a text's offsets refer to: a token list is joined by spaces."""
    return text if isinstance(text, str) else " ".join(text)


def is_word(string: str) -> bool:
    """Whether a string is one whole word."""
    return string.isalnum() or bool(_is_whole(string) and not _is_noise(string))


def _is_token(string: str) -> bool:
    return bool(_is_wordy(string) and not _is_noise(string))


def _get_lengths(items: Sequence[Text]) -> np.ndarray:
    return np.fromiter(map(len, items), np.intp, len(items))


def _split_at_spaces(texts: list[str]) -> tuple[list[str], np.ndarray, np.ndarray]:
    """The distinct chunks between spaces, each chunk's index, and how many each text has."""
    if sum(map(len, texts)) < 2**14:  # Polars is three times as fast, after a millisecond
        parts = [text.split(" ") for text in texts]
        return *factorize([*chain.from_iterable(parts)]), _get_lengths(parts)
    try:
        column = pl.Series(texts, dtype=pl.String)
    except UnicodeEncodeError:  # half an emoji, as in a post that was cut short
        column = pl.Series([text.encode(errors="replace").decode() for text in texts])
    chunk_type = pl.List(pl.Categorical(pl.Categories.random()))  # numbered from 0, unshared
    query = column.to_frame().lazy().select(pl.first().str.split(" ").cast(chunk_type))
    lists = query.collect(engine="streaming").to_series()
    chunks = lists.explode(empty_as_null=False)
    # The threads number the chunks in any order, which must not reach the results.
    codes = chunks.to_physical().to_numpy()
    firsts = np.full(codes.max() + 1, len(codes))
    np.minimum.at(firsts, codes, np.arange(len(codes)))
    firsts = np.sort(firsts[firsts < len(codes)])
    distinct = _blank_noise(chunks.gather(firsts).cast(pl.String))
    merged = distinct.unique(maintain_order=True)
    indices = np.empty(codes.max() + 1, np.intp)
    indices[codes[firsts]] = distinct.cast(pl.Enum(merged)).to_physical().to_numpy()
    return merged.to_list(), indices.take(codes), lists.list.len().to_numpy().astype(np.intp)


def _blank_noise(chunks: pl.Series) -> pl.Series:
    """Replace handles and links, which are most distinct chunks of posts, by as many tabs."""
    tabs = pl.lit("").str.pad_end(chunks.str.len_chars(), "\t")
    is_noise = chunks.str.contains(_WHOLE_NOISE)
    return pl.select(pl.when(is_noise).then(tabs).otherwise(chunks)).to_series()


def _split_into_pieces(chunks: list[str], language: str) -> list[str]:
    """Cut chunks into words and other pieces, with a space after each chunk."""
    line = _WRAP.sub(lambda match: "\xa0" * len(match[0]), " ".join([*chunks, ""]))
    pieces: list[str] = _PIECE.findall(line, concurrent=False)  # else each match frees the GIL
    if line.isascii() or not (unspaced := len(_UNSPACED.findall(line))):
        return pieces
    try:
        breaker = import_extra("icu4py.breakers", "segment").WordBreaker
    except ImportError:
        if language in ("zh", "ja", "th") or 2 * unspaced > len(line):
            raise
        return pieces  # a few names or quotations
    return [
        part
        for piece in pieces
        for part in (
            breaker(piece, "und") if _UNSPACED.search(piece) and is_word(piece) else [piece]
        )
    ]
