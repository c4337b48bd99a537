"""Negations, product names and markup in keywords. The sentences were written for these tests."""

import pytest

from kdist.text import highlight, keywords
from kdist.text.language import get_word_list, load_languages


def find_phrases(text, **options):
    return set(keywords(text, k=10, phrases=True, **options)[0].words)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("No hot water.", {"No hot water"}),
        ("Doesn't hold charge.", {"Doesn't hold charge"}),
        ("The battery doesn’t hold a charge", {"battery", "doesn’t hold a charge"}),
        ("Don&#39;t buy", {"Don't buy"}),
        ("My parcel never arrived", {"parcel", "never arrived"}),
        ("It is not a very good product", {"not a very good product"}),
        ("A room without soap or towels", {"room", "without soap or towels"}),
        ("Hot water, then no hot water", {"Hot water", "no hot water"}),
        ("Not only fast but cheap", {"fast", "cheap"}),
        ("No, breakfast", {"breakfast"}),
        ("My iPhone 15 Pro Max drains fast.", {"iPhone 15 Pro Max", "drains fast"}),
        ("my iphone 13 mini died", {"iphone 13 mini", "died"}),
        ("Samsung Galaxy S24 Ultra 5G overheats", {"Samsung Galaxy S24 Ultra 5G", "overheats"}),
        ("The Apple iPhone 15 Pro Max is great", {"Apple iPhone 15 Pro Max"}),
        ("An Nvidia GeForce RTX 4090 Ti", {"Nvidia GeForce RTX 4090 Ti"}),
        ("Windows Server 2019 and macOS 14.2.1", {"Windows Server 2019", "macOS 14.2.1"}),
        ("The Xbox One and the Pixel 8a", {"Xbox One", "Pixel 8a"}),
        ("No Apple iPhone 15 Pro Max", {"No Apple iPhone 15 Pro Max"}),
        ("<li>cheap <b>caf&eacute;</b></li><li>garden</li>", {"cheap café", "garden"}),
    ],
)
def test_english_phrases(text, expected):
    assert find_phrases(text) == expected


@pytest.mark.parametrize(
    ("language", "text"),
    [
        ("de", "Kein warmes Wasser"),
        ("de", "Akku hält nicht"),
        ("es", "No hay agua caliente"),
        ("fr", "Pas d'eau chaude"),
        ("fr", "ne fonctionne pas"),
        ("ja", "充電できません"),
        ("ru", "не держит заряд"),
        ("tr", "Sıcak su yok"),
        ("zh", "没有热水"),
    ],
)
def test_negations_in_other_languages(language, text):
    assert find_phrases(text, language=language) == {text}


def test_every_language_has_negations():
    for language in load_languages():
        assert get_word_list(language, "negations") | get_word_list(language, "trailing_negations")


def test_a_negation_ends_with_its_text():
    results = keywords(["Certainly not", "hot water", ""], phrases=True)
    assert [result.words for result in results] == [[], ["hot water"], []]


@pytest.mark.parametrize(
    "text",
    [
        '<a href="x">Glaciers</a>',
        "<A HREF=page.html\n TITLE='ice > snow'>Glaciers</A>",
        '<!DOCTYPE html><?xml version="1.0"?><!-- hidden > note -->Glaciers<br clear=all>',
        '<style>p { color: red }</style>Glaciers<script>if (a<b) $("menu").hide($)</script>',
        "<video controls>Glaciers</video><input disabled>&nbsp;&mdash;&#x27;",
        "&lt;span class=&quot;title&quot;&gt;Glaciers&lt;/span&gt;",
        "<title><![CDATA[Glaciers]]></title>",
        '[Glaciers](docs/alpine.md "tooltip") <img src="truncated',
    ],
)
def test_markup_gives_no_keyword(text):
    [result] = results = keywords(text, k=10)
    start = text.index("Glaciers")
    assert (result.words, result.spans) == (["glaciers"], [(start, start + 8)])
    assert "\x1b[1;34mGlaciers\x1b[0m" in highlight(text, results)[0]


def test_comparisons_and_type_arguments_are_not_tags():
    [result] = keywords("speed<limit and weight>mass in vector<float>", k=10)
    assert set(result.words) == {"speed", "limit", "weight", "mass", "vector", "float"}
