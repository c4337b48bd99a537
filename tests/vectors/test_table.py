import numpy as np
import pytest

from kdist.text.vectors import Vectors


def test_embed_keeps_raw_length_and_ranks_by_row():
    vectors = Vectors(["the", "Paris", "PARIS", "US", "us"], np.arange(1, 11).reshape(5, 2))
    points, ranks, known = vectors.embed(["us", "US", "paris", "THE"])
    assert points.tolist() == [[9, 10], [7, 8], [3, 4], [1, 2]]
    assert ranks.tolist() == [4, 3, 1, 0]
    assert known.all()


def test_unknown_words_rank_last_and_get_unrelated_unit_vectors_that_never_change():
    vectors = Vectors(["the", "zero"], [np.ones(300), np.zeros(300)])
    points, ranks, known = vectors.embed(["zero", *(f"w{i}" for i in range(2500))])
    assert not known.any()
    assert set(ranks) == {2}
    np.testing.assert_allclose(points @ points.T, np.eye(2501), atol=0.35)
    np.testing.assert_allclose(np.linalg.norm(points, axis=1), 1, rtol=1e-6)
    np.testing.assert_array_equal(vectors.embed(["w2400"]).points[0], points[2401])
    # SHAKE128 of the empty string starts 7f 9c (FIPS 202).
    expected = np.array([0x7F, 0x9C - 256]) + 0.5
    hashed = Vectors(["a"], [[1, 1]]).embed([""]).points[0]
    np.testing.assert_allclose(hashed, expected / np.linalg.norm(expected), rtol=1e-6)


def test_no_words_give_empty_arrays():
    assert [part.shape for part in Vectors(["a"], [[1, 1]]).embed([])] == [(0, 2), (0,), (0,)]


@pytest.mark.parametrize(
    ("words", "array", "message"),
    [
        (["a", "b"], [[1, 2]], "one row for each of the 2 words"),
        (["a", "b"], [1, 2], "shape"),
        ([], np.zeros((0, 3)), "empty"),
        ([1], [[1, 2]], "strings"),
    ],
)
def test_a_malformed_table_is_refused(words, array, message):
    with pytest.raises(ValueError, match=message):
        Vectors(words, array)


@pytest.fixture(scope="module")
def real(glove):
    return Vectors(*glove)


def test_paris_minus_france_plus_germany_is_berlin(real):
    assert real.analogy("france", "paris", "germany")[0][0] == "berlin"


def test_neighbours_and_analogies_rank_by_the_cosine_with_a_sum_of_unit_vectors(real):
    vectors = Vectors(real.words[:20_000], real.array[:20_000])
    units = vectors.array / np.linalg.norm(vectors.array.astype(float), axis=1, keepdims=True)
    for result, signs in [
        (vectors.most_similar("Frog", 5), {"frog": 1}),
        (vectors.analogy("man", "king", "woman", 5), {"man": -1, "king": 1, "woman": 1}),
    ]:
        query = sum(sign * units[vectors.words.index(word)] for word, sign in signs.items())
        cosines = dict(zip(vectors.words, units @ query / np.linalg.norm(query), strict=True))
        best = sorted(cosines.keys() - signs, key=cosines.get, reverse=True)[:5]
        assert list(dict(result)) == best
        assert dict(result) == pytest.approx({word: cosines[word] for word in best}, abs=1e-5)


def test_asking_for_more_neighbours_than_words_gives_all_the_others():
    vectors = Vectors(["a", "b", "c", "zero"], [[1, 0], [-1, 0], [1, 1], [0, 0]])
    assert [word for word, _ in vectors.most_similar("a")] == ["c", "b"]
    with pytest.raises(KeyError, match="'d'"):
        vectors.most_similar("d")
