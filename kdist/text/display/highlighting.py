"""Texts with their keywords marked, for a terminal or a web page."""

import html
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from itertools import pairwise, product
from string import Template
from typing import Any

import numpy as np

from kdist._core.indexing import factorize
from kdist.text.blocks import as_texts
from kdist.text.display.style import COLOURS, replace_control_codes
from kdist.text.extraction.pipeline import Keywords
from kdist.text.language import get_language_code, stem_phrase, stem_words
from kdist.text.tokens import Text, Texts, as_string, tokenize

_PAGE = Template("""\
<!doctype html>
<html>
<head>
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">
<title>Keywords</title>
<style>
body { max-width: 46rem; margin: 2rem auto; padding: 0 1rem; font: 1rem/1.6 system-ui, sans-serif;
       color: #1f2328; background: white }
article { border-top: 1px solid #d8dee4; padding: 1rem 0; overflow-wrap: anywhere }
header { display: flex; flex-wrap: wrap; gap: .3rem .6rem; align-items: baseline }
header mark { font-weight: 600; padding: 0 .4em }
small { color: #59636e; font-weight: 400 }
p { margin: .6rem 0 0; white-space: pre-wrap }
mark { color: inherit; border-radius: .2em }
table { border-collapse: collapse; width: 100%; margin-bottom: 1.5rem }
th { text-align: left; font-weight: 600; padding-right: 1rem; width: 35%; overflow-wrap: anywhere }
td div { background: #0072b240; border-radius: .2em; padding: 0 .4em; margin: .1em 0;
         box-sizing: border-box; min-width: fit-content }
$colours
</style>
</head>
<body>
<h1>Keywords</h1>
""")
HTML_START = _PAGE.substitute(
    colours="\n".join(f".k{i} {{ background: {colour}40 }}" for i, colour in enumerate(COLOURS))
)
HTML_END = "</body>\n</html>\n"
_MAX_OVERVIEW_COUNT = 15


def highlight(texts: Texts, results: Sequence[Keywords], *, language: str = "en") -> list[str]:
    r"""Each text with its keywords in colour, for a terminal.

    Args:
        texts: The texts that were given to `keywords`.
        results: What it returned.
        language: As in `keywords`. Every form of a keyword is marked.

    >>> from kdist.text import keywords
    >>> highlight("A fox, or foxes", keywords("A fox, or foxes"))
    ['A \x1b[1;34mfox\x1b[0m, or \x1b[1;34mfoxes\x1b[0m']
    """
    codes = (34, 33, 32, 31, 35, 36)  # in the order of COLOURS
    return [
        "".join(
            piece
            if keyword_index is None
            else f"\x1b[1;{codes[keyword_index % len(codes)]}m{piece}\x1b[0m"
            for piece, keyword_index in pieces
        )
        for pieces in _split_at_keywords(as_texts(texts), results, language)
    ]


def html_report(texts: Texts, results: Sequence[Keywords], *, language: str = "en") -> str:
    """A self-contained web page of the texts with their keywords marked.

    Args:
        texts: The texts that were given to `keywords`.
        results: What it returned.
        language: As in `keywords`. Every form of a keyword is marked.

    >>> from kdist.text import keywords
    >>> '<mark class="k0">fox</mark> &lt;3' in html_report("fox <3", keywords("fox <3"))
    True
    """
    labels = map(str, range(1, len(results) + 1))
    overview = Overview(language)
    articles = render_articles(as_texts(texts), results, labels, language)
    overview.add(results)
    return HTML_START + overview.render_html() + articles + HTML_END


class Overview:
    """A running count of the texts that have each keyword, in any form."""

    def __init__(self, language: str) -> None:
        self.language = get_language_code(language)
        self.texts = 0
        self.counts: Counter[str] = Counter()

    def add(self, results: Sequence[Keywords]) -> None:
        """Count a block of texts."""
        self.texts += len(results)
        self.counts.update(word for result in results for word in result.words)

    def render_html(self) -> str:
        """The part of the page that shows the commonest keywords."""
        merged: dict[tuple[str, ...], list[Any]] = {}
        for word, count in self.counts.most_common():
            merged.setdefault(stem_phrase(word, self.language), [word, 0])[1] += count
        top = sorted(merged.values(), key=lambda pair: -pair[1])[:_MAX_OVERVIEW_COUNT]
        rows = "".join(
            f'<tr><th dir="auto">{html.escape(replace_control_codes(word))}</th>'
            f'<td><div style="width: {count / top[0][1]:.1%}">{count:,}</div></td></tr>\n'
            for word, count in top
        )
        return (
            f"<h2>The commonest</h2>\n<p><small>How many of the {self.texts:,} texts have each "
            f"as a keyword.</small></p>\n<table>\n{rows}</table>\n<h2>Each text</h2>\n<p><small>"
            "Beside each keyword is the share of its text that it stands for.</small></p>\n"
        )


def render_articles(
    texts: Sequence[Text], results: Sequence[Keywords], labels: Iterable[str], language: str
) -> str:
    """The part of the page that shows these texts."""

    def render_mark(content: str, keyword_index: int | None) -> str:
        return (
            content
            if keyword_index is None
            else f'<mark class="k{keyword_index % len(COLOURS)}">{content}</mark>'
        )

    articles = []
    for pieces, result, label in zip(
        _split_at_keywords(texts, results, language), results, labels, strict=True
    ):
        legend = " ".join(
            render_mark(
                f"{html.escape(replace_control_codes(word))} <small>{score:.0%}</small>",
                keyword_index,
            )
            for keyword_index, (word, score) in enumerate(
                zip(result.words, result.scores, strict=True)
            )
        )
        body = "".join(
            render_mark(html.escape(piece), keyword_index) for piece, keyword_index in pieces
        )
        header = (
            f"<header><small>{html.escape(replace_control_codes(label))}</small> {legend}</header>"
        )
        articles.append(f'<article>{header}<p dir="auto">{body}</p></article>\n')
    return "".join(articles)


def _split_at_keywords(
    texts: Sequence[Text], results: Sequence[Keywords], language: str
) -> Iterator[list[tuple[str, int | None]]]:
    """Each text in pieces, with the number of the keyword that a piece spells, if any."""
    if len(texts) != len(results):
        raise ValueError(f"there are {len(texts)} texts but {len(results)} results")
    tokens = tokenize(texts, language := get_language_code(language))
    _, stem_ids = factorize(stem_words(tokens.forms, tokens.spellings, language))
    stemmed = stem_ids[tokens.form].tolist()
    spans, joined = tokens.get_spans(np.arange(len(stemmed))).tolist(), tokens.joined.tolist()
    bounds = np.searchsorted(tokens.text, np.arange(len(texts) + 1)).tolist()
    for text, result, (first, stop) in zip(texts, results, pairwise(bounds), strict=True):
        string = replace_control_codes(as_string(text))
        token_range = range(first, stop)
        # The tokens at a keyword's first occurrence say which stems to look for.
        keyword_by_stems = {
            tuple(
                stemmed[i] for i in token_range if span[0] <= spans[i][0] < span[1]
            ): keyword_index
            for keyword_index, span in enumerate(result.spans)
            if span
        }
        lengths = sorted(set(map(len, keyword_by_stems)), reverse=True)
        pieces: list[tuple[str, int | None]] = []
        position = 0
        for i, length in product(token_range, lengths):
            keyword_index = keyword_by_stems.get(tuple(stemmed[i : i + length]))
            is_available = i + length <= stop and spans[i][0] >= position
            if keyword_index is not None and is_available and all(joined[i + 1 : i + length]):
                start = spans[i][0]
                end = spans[i + length - 1][1]
                pieces += [(string[position:start], None), (string[start:end], keyword_index)]
                position = end
        yield [*pieces, (string[position:], None)]
