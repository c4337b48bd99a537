import re
import unicodedata

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from kdist.text.tokens import tokenize


def split_words(text):
    tokens = tokenize([text])
    return [tokens.vocabulary[word] for word in tokens.word]


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("don’t don't", ["don't", "don't"]),
        (unicodedata.normalize("NFD", "café") + " café", ["café", "café"]),
        ("COVID-19, anti-aircraft, smörgås.", ["covid-19", "anti-aircraft", "smörgås"]),
        ("GPT-3.5 in C++ or C#", ["gpt-3.5", "in", "c++", "or", "c#"]),
        ("Alice's ﬁnal co\u00adoperation", ["alice", "final", "cooperation"]),
        ("l'homme qu'il", ["l'", "homme", "qu'", "il"]),
        ("-5 or 1,000.5 at 4:00pm, 3-4", ["-5", "or", "1,000.5", "at", "4:00pm", "3-4"]),
        ("हिन्दी भाषा", ["हिन्दी", "भाषा"]),
        ("one\ttwo\u00a0three\r\nfour--five", ["one", "two", "three", "four", "five"]),
        ("see https://a.example/b?c=d, www.example.net and t.co/xYz", ["see", "and"]),
        ("@someone me@example.org &amp; &#x27; 🎉❤️ #Tag", ["tag"]),
        ("cut \ud83d short", ["cut", "short"]),
        ("<b>bold</b><br />next \x1b[31mred\x1b[0m", ["bold", "next", "red"]),
    ],
)
def test_words(text, expected):
    assert split_words(text) == expected


def test_punctuation_and_headings_part_words_but_wrapped_lines_do_not():
    tokens = tokenize(["Big  title\nFirst wrapped\nline, comma", "next text"])
    assert tokens.joined.tolist() == [False, True, False, True, True, False, False, True]


def test_a_large_block_has_its_words_in_order_of_appearance(rng):
    words = [f"w{index}" for index in range(5000)]
    chunks = rng.choice([*words, *["", "@someone", "http://a.example/b"] * 500], (5000, 20))
    tokens = tokenize(list(map(" ".join, chunks)))
    is_word = np.isin(chunks, words)
    expected = chunks[is_word].tolist()
    assert tokens.vocabulary == list(dict.fromkeys(expected))
    assert [tokens.vocabulary[word] for word in tokens.word] == expected
    np.testing.assert_array_equal(tokens.text, is_word.nonzero()[0])


@settings(deadline=None, max_examples=50)
@given(st.lists(st.text("abé😀 \n\t,(", max_size=20), max_size=5))
def test_offsets_agree_with_re(texts):
    tokens = tokenize(texts)
    spans = tokens.get_spans(np.arange(len(tokens.word)))
    expected = [(i, *m.span()) for i, text in enumerate(texts) for m in re.finditer(r"\w+", text)]
    assert list(zip(tokens.text, *spans.T, strict=True)) == expected
