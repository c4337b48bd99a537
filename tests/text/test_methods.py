from typing import get_args

import numpy as np
import pytest
from scipy.spatial.distance import cdist

import kdist
from kdist._core.choices import KeywordMethod
from kdist.text import Vectors, keywords

# Two bundles on a circle, at these angles. "pet" and "money" lie in their middles.
ANGLES = {
    "cat": 0,
    "dog": 0.08,
    "pet": 0.14,
    "fox": 0.3,
    "tax": 2,
    "fee": 2.08,
    "money": 2.14,
    "loan": 2.3,
}
ANGLES |= {"<unk>": 0.13, "the": 0.13}
CIRCLE = Vectors(ANGLES, [[np.cos(angle), np.sin(angle)] for angle in ANGLES.values()])
TEXT = "cat dog fox tax fee loan"
PLAIN = {"weights": "equal", "kernel": kdist.Energy()}


def compute_energy(first, second):
    x, y = (CIRCLE.embed(words).points for words in (first, second))
    return np.sqrt(cdist(x, y).mean() - cdist(x, x).mean() / 2 - cdist(y, y).mean() / 2)


@pytest.mark.parametrize("method", sorted(set(get_args(KeywordMethod)) - {"mean"}))
@pytest.mark.slow(keep=1)
def test_each_method_finds_the_middle_of_each_bundle(method):
    result, empty, short = keywords([TEXT, "", "cat"], CIRCLE, k=2, method=method, **PLAIN)
    assert len({"dog", "fox"} & set(result.words)) == len({"tax", "fee"} & set(result.words)) == 1
    if method != "context":  # its first pick must stand for both bundles
        assert result.words == ["dog", "fee"]
    assert result.scores == pytest.approx([0.5, 0.5])
    assert result.distance == pytest.approx(compute_energy(TEXT.split(), result.words), rel=1e-3)
    assert (empty.words, short.words, short.scores) == ([], ["cat"], [1])


def test_the_mean_gives_its_nearest_words():
    [result] = keywords(TEXT, CIRCLE, k=2, method="mean", **PLAIN)
    assert result.words == ["fox", "tax"]


@pytest.mark.slow(keep=1)
@pytest.mark.parametrize("candidates", ["vocabulary", "input", ["loan", "money", "pet"]])
def test_cluster_centres_project_onto_outside_words(candidates):
    options = {"k": 2, "method": "kmeans", "candidates": candidates, **PLAIN}
    result, other = keywords([TEXT, "pet money"], CIRCLE, **options)
    assert sorted(result.words) == ["money", "pet"]
    assert result.spans == [None, None]
    assert sorted(other.spans) == [(0, 3), (4, 9)]


def test_a_list_of_candidates_labels_texts():
    texts = ["The striker scored in the cup final", "Shares fell as the bank raised rates"]
    result = keywords(texts, k=1, candidates=["Stock market", "cooking", "Football"])
    assert [each.words for each in result] == [["Football"], ["Stock market"]]


def test_the_whole_vocabulary_can_beat_the_text():
    options = {"k": 1, "weights": "equal", "kernel": kdist.Energy(2)}
    assert keywords("cat dog fox", CIRCLE, candidates="vocabulary", **options)[0].words == ["pet"]


@pytest.mark.slow
def test_the_whole_vocabulary_is_never_worse_than_the_best_triplet_inside(glove):
    glove_vectors = Vectors(*(part[:40_000] for part in glove))
    texts = [
        "alice beginning tired sitting sister bank twice peeped book reading pictures",
        "rabbit watch hurried feet flashed mind burning curiosity field hedge",
        "zorblax zorblax zorblax garden gate fence",
    ]
    inside = keywords(texts, glove_vectors, **PLAIN)
    outside = keywords(texts, glove_vectors, candidates="vocabulary", **PLAIN)
    assert all(far.distance <= near.distance for near, far in zip(inside, outside, strict=True))
    assert "zorblax" in outside[2].words
