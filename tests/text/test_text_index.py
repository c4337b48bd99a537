import re

import numpy as np
import pytest

from kdist import text
from kdist.text import Index, Tokens, Vectors

TEXTS = ["Cats purr", "income tax law", "a purring kitten 👍", "", "?!", "order 1234 shipped"]
QUERIES = ["taxes", "cats PURR!", "?!", " ", "order 4321"]


def encode_words(texts):
    for string in texts:
        matches = list(re.finditer(r"\w+", string))
        points = text.load_vectors().embed(match[0] for match in matches).points
        yield Tokens(points, np.array([match.span() for match in matches]))


def assert_like_similar(index, texts=TEXTS, **options):
    hits, expected = index.search(QUERIES, 3), text.similar(QUERIES, texts, k=3, **options)
    np.testing.assert_array_equal(hits.ids, expected.indices)
    np.testing.assert_allclose(hits.distances, expected.distances, rtol=1e-4)


@pytest.mark.slow(keep=1)
@pytest.mark.parametrize(
    "options",
    [{}, {"stop_words": ["income"]}, {"normalize": False}, {"weights": {"tax": 9}}],
    ids=str,
)
def test_a_reloaded_index_finds_what_similar_does(options, tmp_path):
    Index(TEXTS[:2], **options).save(tmp_path)
    index = Index.load(tmp_path)
    index.add(TEXTS[2:])
    assert_like_similar(index, **options)


def test_fitted_weights_are_frozen(tmp_path):
    texts = ["tax law", "tax court", "cats purr", "tax on cats"]
    index = Index(texts, weights="tfidf")
    expected = index.search(["tax law courts"] * 2, 2).distances[0]
    index.add(["violins", "taxes?"] * 9 + ["law zebra giraffe violin"] * 9)
    index.remove(range(4, 31))
    index.save(tmp_path)
    actual = Index.load(tmp_path).search(["tax law courts", "law"], 2).distances[0]
    np.testing.assert_allclose(actual, expected, rtol=1e-5)
    [among_all] = text.distances(texts, weights="tfidf")[:1, 1]
    assert index.search(texts, 2).distances[0, 1] == pytest.approx(among_all, rel=1e-4)


def test_an_encoder_sees_each_text_once(tmp_path):
    seen = []

    def record_texts(texts):
        seen.extend(texts)
        return encode_words(texts)

    Index(TEXTS, vectors=record_texts).save(tmp_path)
    with pytest.raises(ValueError, match="pass them as vectors"):
        Index.load(tmp_path)
    assert_like_similar(Index.load(tmp_path, record_texts), vectors=encode_words)
    assert seen.count("income tax law") == 1


def test_changed_vectors_are_refused(tmp_path):
    path = tmp_path / "vectors.txt"
    Vectors(["oak", "elm"], np.eye(2)).save(path)
    Index(["oak"], vectors=path).save(tmp_path)
    assert len(Index.load(tmp_path)) == 1
    Vectors(["oak", "elm"], np.eye(2)[::-1]).save(path)
    with pytest.raises(ValueError, match="differ from those"):
        Index.load(tmp_path)


def test_an_index_of_texts_without_words():
    index = Index(["", "?"])
    assert index.search(["?", "cat", ""], 1).ids.tolist() == [[1], [-1], [-1]]
    assert index.search([], 2).ids.shape == (0, 2)


def test_vectors_estimate_the_distances_whatever_the_batch():
    vectors = text.embed_texts(TEXTS)
    has_words = vectors.any(axis=1)
    assert has_words.tolist() == [True, True, True, False, False, True]
    cosines = 1 - text.distances(TEXTS)[has_words][:, has_words] ** 2 / 2
    np.testing.assert_allclose(vectors[has_words] @ vectors[has_words].T, cosines, atol=0.05)
    posts = [f"@user{i}: {TEXTS[2]} https://t.example/{i}" for i in range(500)]
    np.testing.assert_allclose(text.embed_texts(posts), vectors[[2] * 500], atol=1e-5)
    assert text.embed_texts([]).shape == (0, 512)
    with pytest.raises(ValueError, match="must be fitted"):
        text.embed_texts(TEXTS, weights="tfidf")
