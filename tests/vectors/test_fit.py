import sys
from itertools import permutations
from typing import get_args

import jax
import numpy as np
import pytest
from scipy import sparse
from scipy.optimize import linear_sum_assignment

from kdist._core.choices import FitMethod
from kdist.text import blocks, distances
from kdist.text.fit import adagrad, corpus, fit_vectors, glove, moments, word2vec
from kdist.text.fit.methods import METHODS

KITCHEN = (
    "butter flour oven dough sugar whisk simmer garlic onion pepper sauce skillet roast bake knead "
    "yeast broth lemon basil cream noodle vinegar honey ginger pastry ladle grill spice stew batter"
)
COURT = (
    "judge jury verdict appeal lawyer witness statute tort plaintiff motion bail trial ruling oath "
    "felony clerk docket parole counsel testimony evidence contract lawsuit warrant plea custody "
    "subpoena hearing damages juror"
)
EITHER = "day time people good small work place order first long house part early week water table"


def create_two_topics(count, length, seed):
    """Texts of alternating kinds, in which half of the words could be of either."""
    random = np.random.default_rng(seed)
    pools = [(kind + 2 * f" {EITHER}").split() for kind in (KITCHEN, COURT)]
    return [" ".join(random.choice(pools[i % 2], length)) for i in range(count)]


TEXTS = create_two_topics(300, 30, seed=0)


@pytest.fixture(scope="module", params=METHODS)
def method(request):
    return request.param


@pytest.fixture(scope="module")
def fitted(method):
    return fit_vectors(TEXTS, method, dim=4)


@pytest.mark.slow
def test_a_texts_nearest_neighbour_is_of_its_kind(fitted):
    # No two texts share a word, so only what the vectors have learnt can match them.
    words = [np.reshape(kind.split(), (-1, 2)) for kind in (KITCHEN, COURT)]
    texts = [" ".join(pair) for pair in np.concatenate(words)]
    kinds = np.repeat([0, 1], 15)
    nearest = (distances(texts, vectors=fitted) + np.diag([np.inf] * 30)).argmin(axis=1)
    assert np.mean(kinds[nearest] == kinds) >= 0.9


def test_a_seed_fixes_the_result(method, fitted):
    again = fit_vectors(iter(TEXTS), method, dim=4, progress=True)
    assert again.words == fitted.words
    np.testing.assert_array_equal(again.array, fitted.array)


@pytest.mark.parametrize("method", ["plsi", "lda", "moments"])
def test_topic_models_give_the_root_of_a_distribution_over_topics(method):
    vectors = fit_vectors(TEXTS, method, dim=2)
    shares = {word: np.sort(vectors[word] ** 2) for word in ("oven", "jury", "house")}
    np.testing.assert_allclose((vectors.array**2).sum(axis=1), 1, rtol=1e-5)
    np.testing.assert_allclose(list(shares.values()), [[0, 1], [0, 1], [0.5, 0.5]], atol=0.1)


@pytest.mark.parametrize("texts", [[], ["", "?"], "one short text", TEXTS])
def test_too_few_words_for_dim_is_a_clear_error(method, texts):
    with pytest.raises(ValueError, match="too small for dim=100"):
        fit_vectors(texts, method, dim=100)


@pytest.mark.parametrize("method", ["lsa", "plsi", "lda", "moments"])
def test_too_few_texts_for_dim_is_a_clear_error(method):
    with pytest.raises(ValueError, match=r"too small for dim=5.*split them"):
        fit_vectors([" ".join(TEXTS)], method, dim=5)


def test_moments_say_how_many_topics_the_corpus_supports():
    with pytest.raises(ValueError, match="supports 2 topics"):
        fit_vectors([KITCHEN, COURT] * 10, "moments", dim=5)


def test_a_missing_library_gives_the_install_command(monkeypatch):
    monkeypatch.setitem(sys.modules, "sklearn.decomposition", None)
    with pytest.raises(ImportError, match=r"pip install 'kdist\[fit\]'"):
        fit_vectors(TEXTS, "lsa", dim=4)


def test_the_command_offers_every_method():
    assert get_args(FitMethod) == tuple(METHODS)


def test_word2vec_learns_from_the_end_of_a_very_long_text():
    filler = " ".join(f"w{i}" for i in range(10_000))
    vectors = fit_vectors(" ".join([filler, *TEXTS[::2] * 2]), "word2vec", dim=4, min_count=1)
    assert np.linalg.norm(vectors["oven"]) > 1  # it starts below 0.5


@pytest.mark.parametrize("method", ["glove", "word2vec"])
def test_texts_of_one_word_are_a_clear_error(method):
    with pytest.raises(ValueError, match="no text has two words"):
        fit_vectors(KITCHEN.split() * 5, method, dim=4)


def test_word2vec_factorises_the_shifted_mutual_information(monkeypatch):
    """Levy and Goldberg (2014): at the optimum, w·c = log(pairs / the pairs expected as noise)."""
    monkeypatch.setattr(word2vec, "_FREQUENT", 1)  # keep every occurrence
    monkeypatch.setattr(word2vec, "_EPOCHS", 40)
    random = np.random.default_rng(0)
    topics = random.dirichlet([2] * 8, 3) * np.arange(1, 9)
    texts = [random.choice(8, 7, p=item / item.sum()) for item in np.tile(topics, (2000, 1))]
    read = corpus.read_corpus([[f"w{i}" for i in text] for text in texts], min_count=1)
    pairs, rows = np.zeros((8, 8)), read.word.reshape(-1, 7)
    for i, j in permutations(range(7), 2):
        np.add.at(pairs, (rows[:, i], rows[:, j]), max(6 - abs(i - j), 0))
    noise = np.bincount(read.word) ** 0.75
    expected = np.log(pairs / (5 * np.outer(pairs.sum(axis=1), noise / noise.sum())))
    word, context = np.moveaxis(word2vec.train_table(read, 8, 0, range), 1, 0)
    assert np.ptp(expected) > 1
    np.testing.assert_allclose(word @ context.T, expected, atol=0.2)


def test_words_are_those_that_keywords_looks_up_most_frequent_first(monkeypatch):
    monkeypatch.setattr(blocks, "BLOCK_CHARACTERS", 20)
    read = corpus.read_corpus(["COVID-19 don’t", "", "rare don't covid-19, Don't"], min_count=2)
    assert read.words == ["don't", "covid-19"]
    assert read.count_terms().toarray().tolist() == [[1, 1], [2, 1]]


def count_cooccurrences(texts, words):
    counts = np.zeros((len(words), len(words)))
    for text in texts:
        for (i, a), (j, b) in permutations(enumerate(map(words.index, text.split())), 2):
            counts[a, b] += (abs(i - j) <= 10) / abs(i - j)
    return counts


def compute_reference_loss(table, counts):
    """Equations 1.6 and 1.7 in float64."""
    word, context = np.moveaxis(table.astype(float), 1, 0)
    i, j = counts.nonzero()
    x = counts[i, j]
    fitted = (word[i, :-1] * context[j, :-1]).sum(axis=1) + word[i, -1] + context[j, -1]
    return np.sum(np.where(x < 100, (x / 100) ** 0.75, 1) * (fitted - np.log(x)) ** 2)


def test_glove_minimises_the_loss_of_equation_1_7():
    texts = [*TEXTS[:60], "day time " * 60]  # the last takes some counts past x_max
    read = corpus.read_corpus(texts, min_count=1)
    counts = count_cooccurrences(texts, read.words)
    np.testing.assert_allclose(read.count_cooccurrences(10).toarray(), counts, rtol=1e-5)
    strips = glove.cut_into_strips(read.count_cooccurrences(10))

    arbitrary = np.random.default_rng(0).normal(size=(len(counts), 2, 21)).astype(np.float32)
    trained = glove.train_table(strips, len(counts), 20, 0, range)
    for table in arbitrary, trained:
        by_role = jax.jit(glove.compute_loss)(table[strips.words], table, strips)
        np.testing.assert_allclose(by_role, [compute_reference_loss(table, counts)] * 2, rtol=1e-5)
    assert compute_reference_loss(trained, counts) < 0.15 * compute_reference_loss(
        0 * trained, counts
    )


def test_a_glove_step_allocates_nothing_that_grows_with_the_vocabulary():
    def scratch_bytes(words):
        table = jax.ShapeDtypeStruct((words, 2, 51), np.float32)
        strips = glove.Strips(
            np.zeros(8, np.int32), np.zeros((8, 32), np.int32), np.zeros((8, 32), np.float32)
        )
        compiled = adagrad.apply_step.lower(
            glove.compute_loss,
            glove._ADAGRAD,
            table,
            jax.eval_shape(glove._ADAGRAD.init, table),
            strips,
        ).compile()
        memory = compiled.memory_analysis()
        return memory.temp_size_in_bytes + memory.output_size_in_bytes - memory.alias_size_in_bytes

    assert scratch_bytes(1_000_000) == scratch_bytes(1_000)


def test_moments_recover_planted_topics():
    random = np.random.default_rng(0)
    priors, topics = np.array([0.1, 0.2, 0.3, 0.4]), random.dirichlet([0.2] * 60, 4)
    # Texts this short make the correction for a word paired with itself matter.
    counts = random.multinomial(
        random.integers(3, 7, 40_000), topics[random.choice(4, 40_000, p=priors)]
    )
    fitted_priors, result = moments.recover_topics(
        sparse.csr_array(counts.astype(float)), 4, seed=0
    )
    errors = np.abs(topics[:, None] - result).sum(axis=2)
    planted, matched = linear_sum_assignment(errors)
    assert errors[planted, matched].max() < 0.1
    np.testing.assert_allclose(fitted_priors[matched], priors, atol=0.015)
