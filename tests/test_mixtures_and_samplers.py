"""`mixture`, `compress` of a sampler, `median_distance` and `witness`."""

import jax
import numpy as np
import pytest
from scipy.spatial.distance import pdist
from scipy.stats import norm

import kdist
from tests import reference

ENERGY = kdist.Energy()


@pytest.mark.slow(keep=2)
@pytest.mark.parametrize(("size", "error"), [(2, 1e-6), (40, 1e-6), (41, 1e-6), (1500, 0.01)])
def test_the_median_distance_matches_scipy(rng, size, error):
    x, y = rng.normal(size=(2, size, 4))
    expected = np.median(pdist(np.r_[x, y + 1]))
    assert kdist.median_distance(x, y + 1) == pytest.approx(expected, rel=error)
    assert jax.jit(kdist.median_distance)(x, y + 1) == pytest.approx(expected, rel=10 * error)


def test_the_median_ignores_duplicates_and_padding():
    assert kdist.median_distance(np.r_[np.zeros(90), 5]) == 5
    assert kdist.median_distance(kdist.measure([0, np.nan, 2], [1, 0, 1])) == 2
    assert kdist.median_distance(np.array([0, 3, 4]) + 2**60) == 3


def test_the_witness_mean_difference_is_twice_the_squared_distance(rng):
    x, y = rng.normal(size=(2, 30, 3))
    at_x, at_y = kdist.witness(x, y + 1, kdist.ragged([x, y + 1]))
    assert at_x.mean() - at_y.mean() == pytest.approx(
        2 * reference.squared_distance(ENERGY, x, y + 1), rel=1e-4
    )
    assert at_x.mean() > 0


def test_a_mixture_is_the_barycentre(rng):
    sets, shares = [rng.normal(size=(n, 2)) + n for n in (3, 5, 4)], np.array([0.5, 0.2, 0.3])
    mixed, other = kdist.mixture(sets, 10 * shares), rng.normal(size=(6, 2))

    def compute_cost(mu):
        return shares @ kdist.squared_distance(kdist.ragged(sets), mu)

    assert compute_cost(other) - compute_cost(mixed) == pytest.approx(
        kdist.squared_distance(mixed, other), rel=1e-4
    )
    traced = jax.jit(kdist.mixture)(kdist.ragged(sets), shares)
    assert kdist.squared_distance(traced, mixed) < 1e-5
    with pytest.raises(ValueError, match=r"weights must have shape \[3\]"):
        kdist.mixture(sets, [1, 1])


def test_mixture_of_a_batch_matches_mixture_of_a_list(rng):
    batch = kdist.measure(rng.normal(size=(4, 2, 5, 3)), rng.random((4, 2, 5)))
    items, shares = [kdist.Measure(*fields) for fields in zip(*batch, strict=True)], [1, 0, 2, 5]
    for actual, expected in zip(
        kdist.mixture(batch, shares), kdist.mixture(items, shares), strict=True
    ):
        np.testing.assert_allclose(actual, expected)

    def count_equations(count):
        return len(jax.make_jaxpr(kdist.mixture)(np.ones((count, 2, 3), np.float32)).eqns)

    assert count_equations(500) == count_equations(5)


def test_a_scalar_distribution_is_compressed_to_its_quantiles():
    result = kdist.compress(lambda key, n: jax.random.normal(key, (n,)), 5)
    np.testing.assert_allclose(result.points[:, 0], norm.ppf([0.1, 0.3, 0.5, 0.7, 0.9]), atol=0.02)
    assert kdist.compress(kdist.measure([9, 0, 5], [1, 6, 3]), 2).points.tolist() == [[0], [5]]


@pytest.mark.slow
def test_compress_of_a_2d_distribution():
    result = kdist.compress(lambda key, n: jax.random.normal(key, (n, 2)) + 3, 4, key=1)
    np.testing.assert_allclose(result.points.mean(axis=0), 3, atol=0.03)
    assert np.ptp(np.linalg.norm(result.points - 3, axis=1)) < 0.1  # a square
    with pytest.raises(ValueError, match=r"sampler\(key, n\) must give"):
        kdist.compress(lambda key, n: np.ones((2, n)), 4)
