"""An outlier (a sentinel, or a 0 among timestamps) does not affect results for other points."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import kdist
from tests import reference

ENERGY = kdist.Energy()
POINTS_WITH_OUTLIER = [0, 1, 2, 10, 11, 12, 1e10]
HOST_AND_JIT = pytest.mark.parametrize("wrap", [lambda f: f, jax.jit], ids=["host", "jit"])


@pytest.fixture
def xy(rng):
    return rng.normal(size=(2, 500, 2))


def test_the_potential_with_an_outlier():
    np.testing.assert_allclose(kdist.potential([0.0, 1, 2], [0, 1, 5, 1e10])[:3], [1, 2 / 3, 4])


def test_an_outlier_in_both_sets_cancels():
    x, y = np.array([[0, 1, 2, 1e10], [10, 11, 12, 1e10]])
    assert kdist.squared_distance(x, y) == pytest.approx(5.125, abs=1e-5)
    assert kdist.squared_distance(kdist.ragged([x, x, x]), y) == pytest.approx(5.125, abs=1e-5)
    for dtype in (np.float32, np.float64):
        sets = np.array([x, y] * 40, dtype)[..., None]
        assert kdist.pairwise(sets)[0, :3] ** 2 == pytest.approx([0, 5.125, 0], abs=1e-5)
        assert kdist.search(sets[:2], sets[1:4], 1).indices.tolist() == [[1], [0]]


@pytest.mark.slow(keep=1)
@HOST_AND_JIT
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_shares_and_select_with_an_outlier(wrap, dtype):
    x = np.array(POINTS_WITH_OUTLIER, dtype)
    shares = wrap(lambda x: kdist.shares(x, np.array([1, 11], dtype)))(x)
    np.testing.assert_allclose(shares, [3 / 7, 4 / 7], rtol=1e-6)
    minimum, subset = reference.find_best_subset(ENERGY, x, 3)
    result = wrap(lambda x: kdist.select(x, 3))(x)
    assert (result.indices.tolist(), result.exact) == (subset, True)
    assert result.squared_distance == pytest.approx(minimum, rel=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("dim", [2, 12])
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_select_does_not_depend_on_the_outlier_magnitude(rng, dim, dtype):
    x = rng.normal(size=(600, dim)).astype(dtype)
    x[25, 0] = 999_999_999
    h = reference.compute_matrix(ENERGY, x, x)
    indices = kdist.select(x, 10).indices
    for index in indices:
        other_indices = indices[indices != index]
        values = h.mean(0) / 10 - h[other_indices].sum(0) / 100
        assert values[index] <= np.delete(values, other_indices).min() + 1e-7
    with jax.enable_x64(True):
        np.testing.assert_array_equal(kdist.select(x.astype(float), 10).indices, indices)


@HOST_AND_JIT
@pytest.mark.parametrize(("row", "value"), [(0, 1e10), (25, 9999999), (499, -1e14)])
@pytest.mark.slow(keep=1)
def test_a_shift_is_detected_despite_an_outlier(xy, wrap, row, value):
    x, y = xy
    x[row, 0] = value
    result = wrap(kdist.two_sample_test)(x, y + 0.3)
    assert result.pvalue == pytest.approx(0.001)
    expected = 500 * reference.squared_distance(ENERGY, x, y + 0.3)
    assert result.statistic == pytest.approx(expected, rel=1e-3)


@pytest.mark.slow
def test_compress_and_kmeans_fit_the_inliers(xy):
    x = xy[0]
    with_outlier = np.vstack([x, [[1e10, 0]]])
    result = kdist.compress(with_outlier, 8)
    baseline = kdist.compress(x, 8).squared_distance
    assert reference.squared_distance(ENERGY, x, result.points) < 1.15 * baseline
    expected = reference.squared_distance(ENERGY, with_outlier, result.points)
    assert result.squared_distance == pytest.approx(expected, abs=1e-6)
    assert kdist.kmeans(with_outlier, 5).inertia < 1.1 * kdist.kmeans(x, 4).inertia


def test_zeros_among_timestamps():
    t = 1_700_000_000_000 + np.array([0, 1, 2, 10, 11, 12])
    x = np.r_[0, t]
    np.testing.assert_allclose(kdist.potential(t[:3], x)[1:4], [1, 2 / 3, 1])
    np.testing.assert_allclose(kdist.shares(x, t[[1, 4]]), [4 / 7, 3 / 7])
    assert sorted(kdist.kmeans(x, 3).points[:, 0]) == [0, t[1], t[4]]


def test_large_integers_keep_their_precision():
    timestamp = np.array([1_700_000_000_000])
    assert kdist.measure(timestamp, jnp.ones(1)).points.item() == timestamp.item()
    padded = kdist.measure(np.array([-(2**63), 10, 20, 30]), [0, 1, 1, 1])
    assert kdist.squared_distance(padded, np.array([110, 120, 130])) == pytest.approx(820 / 9)
    t = 1_700_000_000_000_000_000 + np.arange(0, 30, 10)[:, None]
    expected = reference.squared_distance(ENERGY, t - t[0], t - t[0] + 50) ** 0.5
    assert kdist.distance(t, t + 50) == pytest.approx(expected)
    for copies in (1, 40):
        assert kdist.pairwise([t, t + 50] * copies)[0, 1] == pytest.approx(expected)


def test_close_rows_of_a_wide_shared_table_keep_their_distance(rng):
    table = rng.normal(size=(100, 40))
    table[1], rows = table[0] + 1e-9, rng.integers(2, 100, size=(2, 3000, 3))
    rows[:, 7] = [[0], [1]]
    values = kdist.squared_distance(*(kdist.ragged(set_rows, table=table) for set_rows in rows))
    assert values[7] == pytest.approx(np.linalg.norm(table[0] - table[1]), rel=1e-5, abs=0)


def test_a_traced_scale_over_numpy_timestamps():
    x = 1.7e9 + np.arange(5.0)

    def compute_loss(scale):
        return kdist.squared_distance(x, x + 2, kernel=kdist.Gaussian(scale))

    def compute_reference(scale):
        return reference.squared_distance(kdist.Gaussian(scale), x, x + 2)

    expected = (
        compute_reference(1.5),
        (compute_reference(1.5001) - compute_reference(1.4999)) / 2e-4,
    )
    np.testing.assert_allclose(jax.value_and_grad(compute_loss)(1.5), expected, rtol=1e-4)
