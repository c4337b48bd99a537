import re
from functools import partial
from pathlib import Path

import numpy as np
import pytest
from scipy.sparse.csgraph import connected_components
from scipy.spatial.distance import cdist

import kdist
from kdist import text
from kdist.text import Tokens, Vectors, blocks, duplicates, load_vectors

distances, paired_distances, similar = (
    partial(function, normalize=False)
    for function in (text.distances, text.paired_distances, text.similar)
)

TEXTS = ["cat purrs cat", "the", "tax law", "kitten purrs", "", "income tax court", "violin"]


def compute_reference(first, second):
    def measure(words):
        points, ranks, _ = load_vectors().embed(words.split())
        return points.astype(float), np.log(2 + ranks) / np.log(2 + ranks).sum()

    if {first, second} & {"", "the"}:
        return 0 if first == second == "the" else np.nan
    (x, a), (y, b) = measure(first), measure(second)
    return np.sqrt(max(a @ cdist(x, y) @ b - a @ cdist(x, x) @ a / 2 - b @ cdist(y, y) @ b / 2, 0))


@pytest.fixture(scope="module")
def matrix():
    return np.array([[compute_reference(first, second) for second in TEXTS] for first in TEXTS])


def test_all_pairs_match_scipy(matrix):
    np.testing.assert_allclose(distances(TEXTS) ** 2, matrix**2, atol=1e-5)
    np.testing.assert_allclose(distances(TEXTS[:3], TEXTS[3:]), matrix[:3, 3:], atol=1e-4)


def test_repeating_or_reordering_words_changes_nothing():
    assert distances("cat", "cat cat").tolist() == [[0]]
    assert paired_distances("cat cats dog", "dog cats cat") == pytest.approx([0], abs=1e-3)


def test_row_by_row_across_blocks(matrix, monkeypatch):
    monkeypatch.setattr(blocks, "BLOCK_CHARACTERS", 10)
    result = paired_distances(TEXTS, TEXTS[::-1])
    np.testing.assert_allclose(result, np.fliplr(matrix).diagonal(), atol=1e-4)
    with pytest.raises(ValueError, match="7 items but others has 1"):
        paired_distances(TEXTS, "cat")


def test_search_leaves_out_the_query_and_empty_texts(matrix):
    others = np.where(np.eye(7, dtype=bool), np.nan, matrix)
    result = similar(TEXTS, k=5)
    nearest = np.sort(others)[:, :5]
    np.testing.assert_allclose(result.distances, nearest, atol=1e-4)
    expected = np.where(np.isnan(nearest), -1, np.argsort(others)[:, :5])
    np.testing.assert_array_equal(result.indices, expected)


def test_search_in_other_texts():
    assert similar(["tax laws", ""], TEXTS, k=1).indices.tolist() == [[2], [-1]]


def test_nothing_to_compare():
    assert distances([]).shape == (0, 0)
    assert distances("cat", []).shape == (1, 0)
    assert np.isnan(distances("cat", "the")).all()
    assert paired_distances([], []).shape == (0,)
    assert similar("cat", k=2).indices.tolist() == [[-1, -1]]


def test_an_encoder_gives_each_text_separate_points():
    def by_length(texts):
        return [Tokens(np.eye(9)[[len(text)]], np.array([[0, len(text)]])) for text in texts]

    result = distances("cat", ["dog", "the cat"], by_length)
    assert result[0] == pytest.approx([0, 2**0.25], abs=1e-3)


def test_the_default_is_the_chord_of_the_angle():
    points = np.array([[1, 0, 0], [0.8, 0.6, 0], [0, 0, 1]])
    r = cdist(points, points)
    k = 2**0.5 - r + 4 * np.exp(-(r**2) / (2 * 0.35**2))
    a, b = np.sqrt([[2, 1, 0], [0, 1, 1]]) * np.log([2, 3, 4])
    expected = np.sqrt(2 - 2 * a @ k @ b / np.sqrt(a @ k @ a * (b @ k @ b)))
    result = text.paired_distances("oak the oak", "7 the", Vectors(["oak", "the", "7"], points))
    assert result == pytest.approx([expected], rel=1e-4)


@pytest.mark.parametrize(
    "pair",
    [
        ("Prices went up", "Prices went down"),
        ("The match is cancelled", "The match is not cancelled"),
        ("type 1 diabetes", "type 2 diabetes"),
        ("vitamin C", "vitamin D"),
        ("Order 1234", "Order 9876"),
        ("version 1.5", "version 5.1"),
        ("It is 5 degrees", "It is -5 degrees"),
    ],
)
def test_every_word_and_number_counts(pair):
    assert 0.1 < text.paired_distances(*pair)[0] < 1.3


def test_copies_are_at_exactly_zero():
    story = (Path(__file__).parents[2] / "examples" / "article.txt").read_text()
    texts = [story, "How are you?", story.upper(), "how are you", "tax law " * 3]
    result = text.similar(texts, k=1)
    assert result.indices[:4, 0].tolist() == [2, 3, 0, 1]
    assert not result.distances[:4].any()
    assert not text.paired_distances(texts, texts).any()
    matrix = text.distances([*texts, ""], texts[::-1])
    assert (matrix == 0).sum() == 9
    assert np.isnan(matrix[5]).all()


def test_a_long_text_attracts_no_others():
    story = (Path(__file__).parents[2] / "examples" / "article.txt").read_text()
    posts = [
        "my cat sleeps",
        "a sleepy kitten",
        "taxes rose",
        "income tax is up",
        "pizza and pasta",
        "we ate spaghetti",
    ]
    assert text.similar([*posts, story], k=1).indices[:6, 0].tolist() == [1, 0, 3, 2, 5, 4]


def test_a_kernel_with_no_angles_gives_d():
    vectors = Vectors(["oak", "elm"], [[1e-9, 0], [0, 0.5]])
    result = text.paired_distances("oak", "elm", vectors, kernel=kdist.Poincare())
    assert result**2 == pytest.approx([np.log(3)], rel=1e-4)


@pytest.mark.filterwarnings("ignore:the vectors cover")
def test_a_threshold_and_the_groups_that_it_links():
    chain = [" ".join(f"w{i}" for i in range(start, start + 30)) for start in range(0, 40, 2)]
    copies = [f"the same long sentence about a red fox and its den, number {i}" for i in range(30)]
    texts = ["tax law", *chain, "", *copies, "", "Tax law!"]
    assert duplicates(texts, 0.6).tolist() == [0, *[1] * 20, 21, *[22] * 30, 52, 0]
    assert duplicates(texts, 0).tolist() == [*range(53), 0]
    assert text.similar(texts, k=2, threshold=0.6).indices[0].tolist() == [53, -1]


SYMBOL_PAIRS = [
    ("Great service 👍", "Great service 👎"),
    ("Great service 👍🏽", "Great service 👎🏽"),
    ("my 👩\u200d💻", "my 💻\u200d👩"),
    ("go 🇸🇪", "go 🇪🇸"),
    ("step 1\ufe0f\u20e3", "step 2\ufe0f\u20e3"),
    ("nice :)", "nice :("),
    ("x > 5", "x < 5"),
    ("x>=5", "x>5"),
    ("a != b", "a == b"),
    ("a * b", "a / b"),
    ("Price $20", "Price €20"),
    ("Price -$20", "Price $20"),
    ("up 20%", "up 20"),
    ("Acme™", "Acme®"),
]


def encode_words(texts):
    """An encoder that skips symbols, and whose points depend on the rest of the batch."""
    for index, string in enumerate(texts):
        matches = list(re.finditer(r"\w+", string))
        points = load_vectors().embed(match[0] for match in matches).points + 1e-4 * index
        yield Tokens(points, np.array([match.span() for match in matches]))


@pytest.mark.filterwarnings("error::kdist.text.CoverageWarning")
@pytest.mark.parametrize("vectors", [None, encode_words])
def test_different_symbols_are_apart(vectors):
    pairs = [*SYMBOL_PAIRS, ("👍", "👎"), ("in C++", "in C#"), ("x=-5", "x=5")]
    pairs = pairs if vectors is None else pairs[:-2]
    assert text.paired_distances(*zip(*pairs, strict=True), vectors).min() > 0.25


def test_symbols_that_a_table_confuses_are_apart():
    points = np.eye(50)[[0, 1, 2, 2]]
    vectors = Vectors(["x", "5", "<", ">"], points)
    assert text.paired_distances([["x", "<", "5"]], [["x", ">", "5"]], vectors)[0] > 0.25


def test_skin_tones_of_one_emoji_are_near():
    same, tone, opposite = text.paired_distances(["❤️", "👍🏽", "👍🏽"], ["❤", "👍🏻", "👎🏽"])
    assert same == 0 < tone < opposite / 2


@pytest.mark.parametrize("options", [{}, {"normalize": False}, {"vectors": encode_words}])
def test_identical_texts_are_at_zero_in_every_function(options):
    texts = ["👍", "?!", "...", "https://example.org/a", "the", "red fox 🦊"]
    count = len(texts)
    assert text.paired_distances(texts, texts, **options).tolist() == [0] * count
    np.testing.assert_array_equal(text.distances(texts, texts, **options) == 0, np.eye(count))
    matches = text.similar(texts * 2, k=1, **options)
    assert matches.indices.ravel().tolist() == [*range(count, 2 * count), *range(count)]
    assert not matches.distances.any()
    assert duplicates(texts * 2, 0, **options).tolist() == [*range(count)] * 2


def test_blank_texts_are_missing_values():
    assert duplicates(["", None, " ", "?", "?"], 0.5).tolist() == [0, 1, 2, 3, 3]
    assert np.isnan(text.paired_distances(["", "?"], ["", "!"])).all()


def test_markup_does_not_change_a_distance():
    page = '<p class="a">Ice <b>melts</b> at T &gt; 0</p><script>let x = 1</script>'
    assert text.paired_distances(page, "Ice melts at T > 0").tolist() == [0]


@pytest.mark.slow
def test_groups_equal_the_components_of_the_matrix(rng):
    words = np.array(load_vectors().words[1000:4000])
    texts = []
    for base in rng.choice(words, (40, 12)):
        for count in rng.integers(0, 4, 6):
            texts.append(" ".join([*base[count:], *rng.choice(words, count)]))
    texts += [f"Thank you for order {1000 + 7 * i}, which ships today" for i in range(60)]
    for options in {}, {"normalize": False}:
        matrix = text.distances(texts, **options)
        threshold = np.quantile(matrix, 0.02)
        labels = connected_components(matrix <= threshold)[1]
        expected = np.unique(labels, return_index=True)[1][labels]
        assert 41 < len(set(expected)) < 260
        np.testing.assert_array_equal(duplicates(texts, threshold, **options), expected)
