import jax
import numpy as np
import pytest

import kdist
from kdist._batching import sparse_means
from tests import reference
from tests.reference import draw_cloud


def compute_squared_matrix(kernel, table, rows, weights=None):
    """Return d² between all sets as A·H·Aᵀ in float64, and the bound on each entry."""
    a = np.zeros((len(rows), len(table)))
    for i, item_rows in enumerate(rows):
        np.add.at(a[i], item_rows, reference.normalize_weights(item_rows, weights and weights[i]))
    cross = a @ reference.compute_matrix(kernel, table, table) @ a.T
    return cross - cross.diagonal()[:, None] / 2 - cross.diagonal() / 2, 1e-5 * cross


@pytest.fixture
def corpus(rng):
    table = draw_cloud(rng, 700, 12)
    table[1] = table[0] + 1e-5
    rows = [rng.integers(700, size=n) for n in rng.integers(1, 20, 300)]
    rows[:2], rows[7], rows[200] = [[0], [1]], *rng.integers(700, size=(2, 300))
    return table, rows


@pytest.mark.parametrize(
    "kernel", [kdist.Energy(0.25), kdist.Geodesic(), lambda x, y: abs(x - y).sum()]
)
@pytest.mark.slow(keep=1)
def test_pairwise_within_a_batch(rng, corpus, kernel):
    table, rows = corpus
    weights = [rng.random(len(item_rows)) for item_rows in rows]
    matrix = kdist.pairwise(kdist.ragged(rows, weights, table=table), kernel=kernel)
    expected, bound = compute_squared_matrix(kernel, table, rows, weights)
    assert (abs(matrix**2 - expected) <= bound).all()
    np.testing.assert_array_equal(matrix, matrix.T)
    assert not matrix.diagonal().any()


@pytest.mark.slow
@pytest.mark.parametrize("split_index", [3, 40, 260])
def test_pairwise_between_lists_of_arrays(corpus, split_index):
    table, rows = corpus
    sets = [table[item_rows] for item_rows in rows]
    expected, bound = (
        a[:split_index, split_index:] for a in compute_squared_matrix(kdist.Energy(), table, rows)
    )
    assert (
        abs(kdist.pairwise(sets[:split_index], sets[split_index:]) ** 2 - expected) <= bound
    ).all()


def test_a_vocabulary_too_large_for_one_panel(corpus, monkeypatch):
    for limit, value in (("MAX_ROW_WORDS", 620), ("MAX_COLUMN_WORDS", 600), ("BLOCK_SIZE", 40)):
        monkeypatch.setattr(sparse_means, limit, value)
    table, rows = corpus
    expected, bound = compute_squared_matrix(kdist.Energy(), table, rows)
    batch = kdist.ragged(rows, table=table)
    assert (abs(kdist.pairwise(batch) ** 2 - expected) <= bound).all()
    np.fill_diagonal(expected, np.inf)
    np.testing.assert_array_equal(kdist.search(batch, k=2).indices, expected.argsort(1)[:, :2])


@pytest.mark.slow
def test_documents_share_their_words_with_each_other_and_with_sentences(rng, corpus):
    table, rows = corpus
    rows = rows[:250] + [rng.integers(700, size=n) for n in rng.integers(257, 900, 20)]
    rows[3] = np.zeros(60_000, int)  # correlated rounding errors
    expected, bound = compute_squared_matrix(kdist.Energy(), table, rows)
    batch = kdist.ragged(rows, table=table)
    assert (abs(kdist.pairwise(batch) ** 2 - expected) <= bound).all()


def test_search_a_corpus(corpus):
    table, rows = corpus
    batch = kdist.ragged(rows, table=table)
    expected = compute_squared_matrix(kdist.Energy(), table, rows)[0][260:, :260]
    result = kdist.search(batch[260:], batch[:260], 4)
    np.testing.assert_array_equal(result.indices, expected.argsort(1)[:, :4])
    np.testing.assert_allclose(result.distances**2, np.sort(expected)[:, :4], atol=1e-5)


@pytest.mark.parametrize("wrap", [lambda f: f, jax.jit], ids=["host", "jit"])
def test_search_breaks_ties_by_index_and_pads_missing_neighbours(wrap):
    sets = np.float32([0, 1, -1]).reshape(3, 1, 1)
    result = wrap(lambda x: kdist.search(x, k=3))(sets)
    assert result.indices.tolist() == [[1, 2, -1], [0, 2, -1], [0, 1, -1]]
    assert np.isnan(result.distances[:, 2]).all()


@pytest.mark.slow
def test_pairwise_under_grad(rng):
    xs, ys = draw_cloud(rng, 12, 3).reshape(3, 4, 3), draw_cloud(rng, 10, 3).reshape(2, 5, 3)
    gradient = jax.grad(lambda xs: kdist.pairwise(xs, ys)[1, 0])(xs)
    np.testing.assert_allclose(gradient[1], jax.grad(kdist.distance)(xs[1], ys[0]), atol=1e-6)
    assert not gradient[0].any()


def test_pairwise_of_invalid_or_empty_batches():
    assert kdist.pairwise(kdist.ragged([]), kdist.ragged([[0]])).shape == (0, 1)
    with pytest.raises(ValueError, match=r"nus \(item 1\)"):
        kdist.pairwise(kdist.ragged([[0]]), kdist.ragged([[0], [np.nan]]))
    with pytest.raises(ValueError, match="one measure"):
        kdist.pairwise(np.ones((4, 2)))


@pytest.mark.slow(keep=1)
@pytest.mark.parametrize("k", [1, 7])
def test_nearest_words(rng, glove, k):
    table = glove[1]
    points = table[rng.integers(len(table), size=(10, 2, 3))].mean(axis=2)
    cosines = points.astype(float) @ (table / np.linalg.norm(table, axis=1, keepdims=True)).T
    cosines /= np.linalg.norm(points, axis=-1, keepdims=True)
    result = kdist.nearest(points, table, k)
    np.testing.assert_array_equal(result.indices, (-cosines).argpartition(range(k))[..., :k])
    np.testing.assert_allclose(
        result.cosines, np.take_along_axis(cosines, result.indices, -1), 1e-5
    )


@pytest.mark.parametrize("wrap", [lambda f: f, jax.jit], ids=["host", "jit"])
def test_nearest_skips_zero_rows_and_breaks_ties_by_lowest_index(wrap):
    table = np.zeros((300, 2), "f")
    table[[50, 120, 290]] = [[-1, 0], [-1, -1], [-2, -2]]
    result = wrap(lambda p: kdist.nearest(p, table, 4))(np.float32([1, 0]))
    assert result.indices.tolist() == [120, 290, 50, -1]


@pytest.mark.parametrize("wrap", [lambda f: f, jax.jit], ids=["host", "jit"])
def test_nearest_over_many_tiles_with_rows_of_any_size(rng, wrap):
    # All cosines are negative, so an unmasked zero row or padding row would rank first.
    points, table = -rng.random((301, 5), "f"), rng.random((2999, 5), "f")
    table *= 10 ** rng.uniform(-30, 30, (2999, 1)) * (rng.random((2999, 1)) < 0.7)
    with np.errstate(invalid="ignore"):
        x, y = (a / np.linalg.norm(a.astype(float), axis=1, keepdims=True) for a in (points, table))
    with kdist.memory_limit(2**18):
        result = wrap(lambda *arrays: kdist.nearest(*arrays, 3))(points, table)
    expected = -np.sort(-x @ y.T, axis=1)[:, :3]
    np.testing.assert_allclose(result.cosines, expected, atol=1e-6)
    np.testing.assert_allclose(np.einsum("id,ikd->ik", x, y[result.indices]), expected, atol=1e-6)


@pytest.mark.parametrize("invalid_value", [np.nan, np.inf])
def test_nearest_under_jit_returns_minus_1_for_a_nonfinite_table(invalid_value):
    result = jax.jit(kdist.nearest)(np.float32([1, 0]), np.float32([[1, 0], [invalid_value, 1]]))
    assert result.indices[0] == -1
    assert np.isnan(result.cosines[0])


@pytest.mark.parametrize(
    ("points", "table", "message"),
    [
        ([[1, 0], [0, 0]], np.eye(2), r"points \(item 1\)"),
        ([1, 0], [[1, 0], [np.nan, 1]], r"table \(item 1\)"),
        ([1, 0], [[1, 0], [np.inf, 1]], r"table \(item 1\)"),
        ([1, 0, 0], np.eye(2), "shapes"),
    ],
)
def test_nearest_raises_on_invalid_input(points, table, message):
    with pytest.raises(ValueError, match=message):
        kdist.nearest(points, table)


def test_all_pairs_of_many_sets_over_many_words(rng):
    table = rng.normal(size=(1500, 12)).astype(np.float32)
    table[1::50] = table[::50] + 1e-4  # near duplicates, whose entries are recomputed
    rows = rng.integers(1500, size=(700, 3))
    h = reference.compute_matrix(kdist.Energy(), table, table)
    cross = h[rows].mean(axis=1)[:, rows].mean(axis=2)
    expected = cross - cross.diagonal()[:, None] / 2 - cross.diagonal() / 2
    distances = kdist.pairwise(kdist.ragged(rows, table=table))
    np.testing.assert_allclose(distances**2, expected, atol=1e-5 * cross.mean())
