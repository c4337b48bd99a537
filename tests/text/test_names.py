"""Names, abbreviations and typeset text."""

import numpy as np
import pytest

from kdist.text import Vectors, keywords, stop_list


def extract_words(text, k=10, **options):
    return keywords(text, k=k, **options)[0].words


@pytest.mark.parametrize(
    ("text", "present", "absent"),
    [
        ("The WHO warned the US about measles.", {"who", "us"}, set()),
        ("Tell us who fixed the IT system", {"it"}, {"us", "who"}),
        ("This is NOT a drill, WHO TOLD US THAT", {"drill"}, {"not", "who", "us"}),
        ("AT&T cut R&D, and R&amp;D shrank", {"at&t", "r&d"}, {"amp"}),
        ("Node.js developers like Vue.js.", {"node.js", "vue.js"}, {"js", "node"}),
        ("The U.S. economy, e.g. steel", {"u.s.", "steel"}, {"e.g."}),
        ("Launch at 4:00pm AEDT, or 9 AM on the 21st", {"aedt"}, {"00pm", "4:00pm", "am", "21st"}),
        ("Photosyn-\nthesis and chloro\u00adphyll", {"photosynthesis", "chlorophyll"}, {"thesis"}),
        (
            "Photosyn- \r\n  thesis in an Anglo-\nSaxon field",
            {"photosynthesis", "saxon"},
            {"thesis"},
        ),
        (
            r"Let $x_1 \in \mathbb{R}^{dim}$ and y_2 \cdot \emph{graphs} \cite{knuth84} cost $5",
            {"graphs", "cost"},
            {"x_1", "y_2", "mathbb", "cdot", "dim", "emph", "knuth84"},
        ),
        ("Tickets cost $5 for children and $10 for adults", {"children", "adults"}, set()),
    ],
)
def test_words(text, present, absent):
    words = set(extract_words(text))
    assert present <= words
    assert not absent & words


@pytest.mark.parametrize(
    ("text", "phrases"),
    [
        ("Floods hit New York and New South Wales", {"New York", "New South Wales"}),
        ("New Zealand beat Great Britain at the weekend", {"New Zealand", "Great Britain"}),
        ("The Bank of England raised rates", {"Bank of England"}),
        ("Bank of England", {"Bank of England"}),
        ("She upgraded to Windows 11 on her laptop", {"Windows 11"}),
        ("A lack of vitamin D weakens bones", {"vitamin D"}),
        ("Exercise helps with type 2 diabetes", {"type 2 diabetes"}),
        ("The rate of photosyn-\nthesis", {"photosynthesis"}),
    ],
)
def test_phrases_keep_names_whole(text, phrases):
    assert phrases <= set(extract_words(text, k=3, phrases=True))


def test_a_label_tells_listed_candidates_apart():
    for letter in "BC":
        options = {"k": 1, "candidates": ["hepatitis B", "hepatitis C"]}
        assert extract_words(f"Hepatitis {letter} is curable", **options) == [f"hepatitis {letter}"]


def test_a_stem_is_shown_in_its_commonest_form():
    text = "An animation of animals: animals eat and animals sleep"
    [result] = keywords(text, k=1)
    assert (result.words, result.spans) == (["animals"], [(16, 23)])
    assert sorted(extract_words("A GPU, two GPUs, an LLM and LLMs")) == ["gpu", "llm"]


def test_a_phrase_can_be_a_stop_word():
    text = "Acme Cloud Services failed. Acme Cloud Services blamed a storm in the cloud."
    listed = stop_list("en") | {"acme cloud services"}
    assert sorted(extract_words(text, stop_words=listed)) == ["blamed", "cloud", "failed", "storm"]
    assert not any(
        "Acme" in phrase for phrase in extract_words(text, stop_words=listed, phrases=True)
    )


def test_an_added_stop_word_is_never_a_name():
    assert extract_words("The NASA probe", stop_words=stop_list("en") | {"nasa"}) == ["probe"]


def test_a_word_takes_the_commonest_row_that_spells_it():
    vectors = Vectors(["und", "Haus", "Baum", "น้ำ", "haus"], np.eye(5))
    [result] = keywords("haus baum", vectors, weights="inverse-frequency", language="de")
    assert dict(zip(result.words, result.scores, strict=True)) == pytest.approx(
        {"haus": 0.4, "baum": 0.6}
    )
    [result] = keywords("น้ำ", vectors, language="th")
    assert (result.words, result.unknown) == (["น้ำ"], [])


def test_groups_get_what_sets_them_apart():
    texts = [
        "The hotel room was dirty and the hotel staff were rude",
        "Lovely hotel with a quiet garden",
        "A dirty bathroom in this hotel",
        "The hotel has a garden and fine gardens nearby",
    ]
    result = keywords(texts, k=1, groups=["bad", "good", "bad", "good"])
    assert {label: item.words for label, item in result.items()} == {
        "bad": ["dirty"],
        "good": ["garden"],
    }
    same = keywords(["oak", "oak", ""], groups=np.array([1, 2, 3]))
    assert (list(same), same[3].words) == ([1, 2, 3], [])
    for labels, message in [
        ("aaaa", "two different"),
        ("ab", r"shape \[4\]"),
        ([1, None, 1, 2], "missing"),
    ]:
        with pytest.raises(ValueError, match=message):
            keywords(texts, groups=list(labels))
