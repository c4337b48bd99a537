import gc
import math
import unicodedata
from itertools import combinations
from pathlib import Path

import numpy as np
import polars as pl
import pytest
from scipy.spatial.distance import cdist

import kdist
from kdist.text import CoverageWarning, Tokens, Vectors, blocks, keywords, load_vectors
from kdist.text.garbage_collection import pause_collector
from kdist.text.limits import MAX_CHARACTERS, MAX_DISTINCT_WORDS, MAX_KEYWORDS
from kdist.text.measures import features

SAMPLE = (Path(__file__).parents[2] / "examples" / "sample.txt").read_text().splitlines()
ALICE = (
    "Alice was beginning to get very tired of sitting by her sister on the bank, and of having "
    "nothing to do: once or twice she had peeped into the book her sister was reading, but it had "
    "no pictures or conversations in it"
)
AXES = Vectors(["oak", "elm", "ash", "yew", "fir"], np.eye(5))


def extract_words(texts, *args, **options):
    return [result.words for result in keywords(texts, *args, **options)]


def test_one_result_for_each_text():
    empty, stopped, missing, fox = keywords(["", "the of", None, "red fox"])
    for result in (empty, stopped, missing):
        assert (result.words, result.scores, result.spans) == ([], [], [])
        assert math.isnan(result.distance)
    assert sorted(fox.words) == ["fox", "red"]
    assert keywords([]) == []
    assert extract_words([""], phrases=True) == [[]]


def test_a_bare_string_is_one_text():
    assert keywords("red fox") == keywords(["red fox"]) == keywords(pl.Series(["red fox"]))


@pytest.mark.parametrize("phrases", [False, True])
def test_a_text_gets_the_same_words_alone_and_in_any_batch(phrases, monkeypatch):
    together = extract_words(SAMPLE, phrases=phrases)
    assert [extract_words(text, phrases=phrases)[0] for text in SAMPLE] == together
    monkeypatch.setattr(blocks, "BLOCK_CHARACTERS", 80)
    assert extract_words(SAMPLE[::-1], phrases=phrases) == together[::-1]


def test_forms_of_a_word_are_one_keyword():
    assert extract_words("donor donors blood", k=2) == [["donor", "blood"]]
    assert extract_words(["donors donor blood", "donor"], k=2) == [["donors", "blood"], ["donor"]]


def test_spelling_variants_give_the_same_result():
    plain, fancy = keywords(
        ["The café don't open", unicodedata.normalize("NFD", "The café don’t open")]
    )
    assert plain.words == fancy.words == ["café", "open"]
    assert plain.scores == fancy.scores


def test_compounds_and_accents_stay_one_word():
    [result] = extract_words("COVID-19, anti-aircraft, smörgås")
    assert sorted(result) == ["anti-aircraft", "covid-19", "smörgås"]


def test_the_noise_of_a_post_is_never_a_keyword():
    [result] = extract_words("@nasa rocket &amp; #Moon 🚀 https://t.co/launch 2024", k=10)
    assert sorted(result) == ["moon", "rocket"]


def test_subjects_that_stop_lists_often_hold_are_kept():
    [result] = extract_words("However, the AI computer will also be on fire", k=10)
    assert sorted(result) == ["ai", "computer", "fire"]


def test_words_scores_and_distance_match_brute_force():
    tokens = ["cat", "kitten", "dog", "tax", "budget", "violin", "river"]
    weights = np.array([5, 4, 1, 3, 2, 2, 1]) / 18
    points = load_vectors().embed(tokens).points.astype(float)
    h = 1 - np.exp(-cdist(points, points, "sqeuclidean") / (2 * 0.3**2))

    def squared_distance(subset):
        difference = weights - np.isin(np.arange(7), subset) / 3
        return -difference @ h @ difference / 2

    best = min(combinations(range(7), 3), key=squared_distance)
    shares = np.bincount(h[list(best)].argmin(axis=0), weights)
    [result] = keywords(" ".join(tokens), weights=dict(zip(tokens, weights, strict=True)))
    expected = {tokens[i]: share for i, share in zip(best, shares, strict=True)}
    assert dict(zip(result.words, result.scores, strict=True)) == pytest.approx(expected)
    assert result.scores == sorted(result.scores, reverse=True)
    assert result.distance == pytest.approx(math.sqrt(squared_distance(best)), rel=1e-4)


def test_thesis_preset(glove):
    result, short = keywords([ALICE, "rabbit watch hedge field"], Vectors(*glove), preset="thesis")
    assert sorted(result.words) == ["book", "sister", "sitting"]
    assert result.distance == pytest.approx(0.307215, abs=1e-5)
    assert short.words == []


@pytest.mark.parametrize(
    ("weights", "expected"),
    [
        ("equal", [2, 1, 1]),
        ("rarity", [2 * math.log(2), math.log(3), math.log(4)]),
        ("inverse-frequency", [2, 2, 3]),
        ("tfidf", [2 * math.log(3), math.log(3 / 2), math.log(3)]),
        ({"elm": 7}, [2, 7, 1]),
        (lambda word: ord(word[0]), [2 * 111, 101, 97]),
        ("sublinear", [2**0.5 * math.log(2), math.log(3), math.log(4)]),
    ],
)
def test_weightings(weights, expected):
    result = keywords(["oak, oak and elm ash", "elm", "fir"], AXES, weights=weights)[0]
    scores = [result.scores[result.words.index(word)] for word in ("oak", "elm", "ash")]
    assert scores == pytest.approx(np.array(expected) / sum(expected))


def test_the_default_weights_are_the_fitted_chances():
    model, positions, counts = (
        features.load_coefficients()["words"],
        np.array([0, 3, 4]),
        np.array([2, 1, 1]),
    )
    size = math.log(50 / 200)
    odds = np.exp(
        model["intercept"]
        + model["log length of the text"] * size
        + (model["log count"] + model["log count × log length of the text"] * size) * np.log(counts)
        + model["log first position"] * np.log(5 + positions)
        + model["log rank of a single word"] * math.log(100 / 5000)
        + np.array([0, model["before a content word"], model["after a content word"]])
    )
    [result] = keywords("oak, oak and elm ash", AXES)  # where all words are equally central
    scores = [result.scores[result.words.index(word)] for word in ("oak", "elm", "ash")]
    assert scores == pytest.approx(odds / (1 + odds) / (odds / (1 + odds)).sum(), rel=1e-3)


def test_a_word_gains_by_being_near_the_others():
    def score_of_oak(oak):
        vectors = Vectors(["oak", "elm", "ash"], [oak, [1, 0.4, 0], [1, -0.4, 0]])
        [result] = keywords("oak, elm, ash", vectors)
        return result.scores[result.words.index("oak")]

    assert score_of_oak([1, 0, 0.1]) > 1.1 * score_of_oak([0, 0, 1])


def test_only_the_heaviest_terms_count_and_the_earlier_wins_a_tie():
    texts = ["oak elm ash elm yew", "", "fir", "yew ash oak"]
    result = keywords(texts, AXES, weights="equal", max_terms=2)
    assert [each.words for each in result] == [["elm", "oak"], [], ["fir"], ["yew", "ash"]]
    assert result[0].scores == pytest.approx([2 / 3, 1 / 3])


def test_weight_zero_drops_a_word():
    assert extract_words("oak elm", AXES, weights={"oak": 0}) == [["elm"]]


def test_tfidf_of_a_single_text_falls_back_on_counts():
    assert extract_words("oak elm elm", AXES, weights="tfidf") == [["elm", "oak"]]


def test_spans_point_at_the_first_occurrence():
    text = "🎉 «Émile» saw a fox;\n\tthe FOXES saw Émile."
    [result] = keywords(text)
    assert sorted(text[start:end] for start, end in result.spans) == ["fox", "Émile"]


def test_phrases_are_as_written_and_never_nested():
    text = (
        "Support Vector Machines for spam filtering. A support vector machine learns from "
        "labelled mail, and spam filtering needs little else."
    )
    [result] = keywords(text, k=10, phrases=True)
    assert {"Support Vector Machines", "spam filtering"} <= set(result.words)
    assert [text[start:end] for start, end in result.spans] == result.words
    assert not any(a in b or b in a for a, b in combinations(map(str.lower, result.words), 2))


def test_phrases_stop_at_punctuation_stop_words_and_verbs():
    [result] = extract_words(
        "The city council approved a bicycle lane, river and park", k=9, phrases=True
    )
    assert sorted(result) == ["bicycle lane", "city council", "park", "river"]


def test_given_stop_words_replace_the_list():
    assert sorted(extract_words("the red fox", stop_words=["RED"])[0]) == ["fox", "the"]


def test_seeds_pull_towards_their_meaning():
    assert extract_words(SAMPLE[2], k=1, seeds=["flying", "flight"]) == [["flights"]]
    assert extract_words(SAMPLE[2], k=1) != [["flights"]]


def test_lists_of_tokens_are_taken_as_they_are():
    vectors = Vectors(["北京", "天气", "new york"], np.eye(3))
    first, second = keywords([["北京", "的", "天气", "。"], ["New York"]], vectors, language="zh")
    assert sorted(first.words) == ["北京", "天气"]
    assert (second.words, second.spans) == (["new york"], [(0, 8)])


def test_another_language_with_given_vectors():
    vectors = Vectors(["Katze", "Katzen", "Hund"], [[1, 0], [1, 0.1], [0, 1]])
    text = "Die Katze und die Katzen und der Hund"
    assert extract_words(text, vectors, language="German") == [["katze", "hund"]]


def test_unknown_words_are_listed_and_can_be_keywords():
    [result] = keywords("zorblax oak zorblax elm ash", AXES, k=1)
    assert result.words == result.unknown == ["zorblax"]


@pytest.mark.parametrize(
    "text",
    [
        "Вулкан в Исландии начал извергаться ночью",
        "冰岛火山一夜之间喷发，火山灰导致航班停飞",
        "Der Stadtrat genehmigte gestern einen Radweg entlang des Flusses trotz vieler Bedenken",
        "Le conseil municipal a approuvé une piste cyclable malgré les inquiétudes des commerçants",
    ],
)
def test_an_uncovered_language_gets_a_warning(text):
    with pytest.warns(CoverageWarning, match=r"only \d+% of the words.*--vectors"):
        keywords(text)


@pytest.mark.filterwarnings("error::kdist.text.CoverageWarning")
def test_english_jargon_gets_no_warning():
    text = "Metformin lowers hepatic gluconeogenesis in patients with type 2 diabetes and obesity"
    assert keywords([text, "smörgås"])[0].unknown == []
    text = (
        "We show that the eigenfunctions of a quasilinear hyperbolic semigroup are unimodular, "
        "and that the cohomology of each of its submanifolds is isomorphic to a sublattice"
    )
    assert keywords(text)[0].unknown == []


def test_any_encoder_is_pooled_into_words():
    def by_letter(texts):
        for text in texts:
            points = np.eye(128)[[0, *text.encode()]]
            yield Tokens(points, np.array([(0, 0), *((i, i + 1) for i in range(len(text)))]))

    options = {"k": 1, "weights": "equal", "kernel": kdist.Energy()}
    empty, result = keywords(["", "stone notes the quiz"], by_letter, **options)
    # The anagrams coincide, and the third word is at right angles to them: d² = √2 / 9.
    assert (empty.words, result.words) == ([], ["stone"])
    assert result.distance == pytest.approx(2**0.25 / 3, rel=1e-4)


def test_an_encoder_that_cuts_a_text_short_is_refused():
    with pytest.raises(ValueError, match="no token for characters 4 to 7"):
        keywords("red fox", lambda texts: [Tokens(np.ones((1, 2)), np.array([[0, 3]]))])


@pytest.mark.parametrize(
    "encoder",
    [
        lambda texts: np.ones((len(texts), 8)),
        lambda texts: None,
        lambda texts: [],
        lambda texts: [Tokens(np.ones(8), np.array([[0, 7]]))],
        lambda texts: [Tokens(np.ones((2, 8)), np.array([[0, 7]]))],
        lambda texts: [Tokens(np.ones((1, 8)), np.array([[0, 7]]))] * 2,
    ],
)
def test_an_encoder_of_the_wrong_shape_is_refused(encoder):
    with pytest.raises(ValueError, match=r"one Tokens\(points\[t, d\], spans\[t, 2\]\) for each"):
        keywords("red fox", encoder)


def test_hyperbolic_vectors_keep_their_length():
    vectors = Vectors(["oak", "elm"], [[0, 0.1], [0, 0.6]])
    [result] = keywords("oak oak elm", vectors, k=1, weights="equal", kernel=kdist.Poincare())
    apart = 2 * (math.atanh(0.6) - math.atanh(0.1))
    assert result.distance == pytest.approx(math.sqrt(apart) / 3, rel=1e-4)


@pytest.mark.parametrize(
    ("texts", "options", "message"),
    [
        (["a", 7], {}, "item 1 is 7"),
        (["a", ["b"]], {}, "all strings or all lists"),
        (b"bytes", {}, "not bytes"),
        (pl.DataFrame({"text": ["a"]}), {}, "not DataFrame"),
        ("fox", {"k": 0}, "k must be"),
        ("fox", {"k": MAX_KEYWORDS + 1}, "k must be"),
        ("fox", {"method": "best"}, "method must be one of subset"),
        ("fox", {"weights": {"fox": -1}}, "'fox' has -1"),
        ("fox", {"weights": np.ones(2)}, "weights must be a name"),
        ("fox", {"candidates": "fox"}, "candidates must be one of"),
        ("fox", {"candidates": ["!"]}, "no word in '!'"),
        ("fox", {"stop_words": "english"}, "language='english'"),
        ("fox", {"language": "klingon"}, "no stop list"),
    ],
)
def test_bad_input(texts, options, message):
    with pytest.raises(ValueError, match=message):
        keywords(texts, **options)


def test_limits():
    with pytest.raises(ValueError, match="20,000,000 characters"):
        keywords("x" * (MAX_CHARACTERS + 1))
    with pytest.raises(ValueError, match="100,000 distinct words"):
        keywords(" ".join(f"w{i}" for i in range(MAX_DISTINCT_WORDS + 1)), AXES)


@pytest.mark.slow(keep=1)
@pytest.mark.parametrize("phrases", [1, 3])
def test_a_block_is_freed_without_the_garbage_collector(phrases):
    gc.collect()
    with pause_collector():
        keywords(SAMPLE, phrases=phrases)
        assert not any(type(each) is features.Evidence for each in gc.get_objects())
