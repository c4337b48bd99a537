import jax
import jax.numpy as jnp
import numpy as np
import pytest

import kdist
import kdist.significance
from kdist._core.options import as_key
from kdist._core.sampling import shuffle_indices
from tests import reference

ENERGY = kdist.Energy()


def assert_estimate_close(result, exact, max_relative_error=0.1):
    assert abs(result.squared_distance - exact) <= 4 * result.standard_error + 1e-5 * abs(exact)
    assert result.standard_error <= max_relative_error * abs(exact)


@pytest.mark.slow(keep=1)
@pytest.mark.parametrize("unbiased", [False, True])
@pytest.mark.parametrize(
    "kernel", [ENERGY, kdist.Geodesic(), kdist.Gaussian(2.0), kdist.Laplace(3.0)]
)
def test_weighted_estimates_match_the_definition(rng, kernel, unbiased):
    x, y, a = rng.normal(size=(60, 6)), rng.normal(size=(45, 6)) + 0.8, rng.random(60)
    result = kdist.estimate(kdist.measure(x, a), y, kernel=kernel, unbiased=unbiased)
    assert_estimate_close(result, reference.squared_distance(kernel, x, y, a, unbiased=unbiased))


def test_two_standard_errors_cover_the_exact_value(rng):
    x, y = rng.normal(size=(60, 6)), 1.5 * rng.standard_t(3, size=(45, 6))
    values, errors = np.transpose([kdist.estimate(x, y, key=key) for key in range(100)])
    exact = reference.squared_distance(ENERGY, x, y)
    assert np.mean(abs(values - exact) < 2 * errors) >= 0.88
    assert values.std() < 0.02 * exact


@pytest.mark.parametrize("outlier", [1e4, 1e10])
@pytest.mark.slow
def test_one_outlier_does_not_reduce_accuracy(rng, outlier):
    x, y = rng.normal(size=(60, 6)), rng.normal(size=(45, 6)) + 0.8
    x[7, 2] = outlier
    for unbiased in False, True:
        exact = reference.squared_distance(ENERGY, x, y, unbiased=unbiased)
        assert_estimate_close(kdist.estimate(x, y, unbiased=unbiased), exact, 0.02)


@pytest.mark.slow
def test_batches_padding_and_equal_sets(rng):
    sets = [rng.normal(size=(n, 6)) + 1e9 for n in (60, 45, 9)]
    result = kdist.estimate(kdist.ragged(sets), sets[0])
    assert result.squared_distance[0] == 0
    assert result.squared_distance[2] == pytest.approx(
        kdist.estimate(sets[2], sets[0])[0], rel=1e-3
    )
    assert kdist.estimate(np.ones((5, 2)), np.ones((3, 2))) == (0, 0)


@pytest.mark.parametrize("kernel", [ENERGY, kdist.Gaussian(2.0)])
@pytest.mark.slow
def test_the_gradient_under_jit_approximates_the_exact_gradient(rng, kernel):
    x, y = rng.normal(size=(2, 80, 3)).astype(np.float32)

    def compute_gradients(distance):
        return jax.jit(jax.grad(lambda x, a: distance(kdist.measure(x, a), y + 1), (0, 1)))(
            x, np.ones(80)
        )

    estimated = compute_gradients(
        lambda *pair: kdist.estimate(*pair, kernel=kernel).squared_distance
    )
    exact = compute_gradients(lambda *pair: kdist.squared_distance(*pair, kernel=kernel))
    for actual, expected in zip(estimated, exact, strict=True):
        assert np.linalg.norm(actual - expected) < 0.2 * np.linalg.norm(expected)


def test_unsupported_kernels_raise():
    for kernel in kdist.Energy(0.5), kdist.Poincare(), lambda x, y: abs(x - y).sum():
        with pytest.raises(ValueError, match="only Energy"):
            kdist.estimate([0], [1], kernel=kernel)
    with pytest.raises(ValueError, match="only Energy"):
        kdist.two_sample_test([0], [1], kernel=kdist.Energy(0.5), method="estimate")


def test_a_shuffle_is_a_uniform_permutation():
    orders = np.asarray(
        jax.vmap(lambda i: shuffle_indices(as_key(0), i, jnp.arange(5), 5))(jnp.arange(12_000))
    )
    assert (np.sort(orders) == np.arange(5)).all()
    counts = np.unique(orders, axis=0, return_counts=True)[1]
    assert len(counts) == 120
    assert ((counts - 100) ** 2 / 100).sum() < 180  # χ² with 119 degrees of freedom


@pytest.mark.slow
def test_the_estimated_test_controls_type_1_error_on_sorted_unequal_samples(rng):
    x, y = (np.sort(rng.normal(size=(100, n, 1)), axis=1) for n in (300, 380))
    result = kdist.two_sample_test(x, y, method="estimate", permutations=39)
    assert result.method == "estimate"
    assert np.mean(result.pvalue <= 0.05) < 0.12
    assert 0.42 < result.pvalue.mean() < 0.61


@pytest.mark.slow(keep=1)
@pytest.mark.parametrize("outlier", [0, 1e9])
def test_the_estimated_test_detects_a_shift(rng, outlier):
    x, y = rng.normal(size=(2, 500, 3))
    x[25, 0] += outlier
    result = kdist.two_sample_test(x, y + 0.3, method="estimate")
    assert result.pvalue == 0.001
    assert result.statistic == pytest.approx(
        500 * reference.squared_distance(ENERGY, x, y + 0.3), rel=0.1 if outlier else 0.03
    )


def test_auto_reports_the_selected_method():
    def get_method(size, dim, **options):
        points = jax.ShapeDtypeStruct((size, dim), np.float32)
        return jax.eval_shape(lambda x: kdist.two_sample_test(x, x, **options), points).method

    assert [get_method(5000, 10), get_method(50_000, 10), get_method(50_000, 1)] == [
        "exact",
        "estimate",
        "exact",
    ]
    assert get_method(50_000, 10, kernel=kdist.Energy(0.5)) == "exact"


def test_the_exact_test_on_scalars_agrees_with_that_on_tiles(rng):
    samples = [rng.integers(30, size=n) + shift for n, shift in ((700, 0), (500, 0.3), (300, 0))]
    sorted_result = kdist.two_sample_test(*samples)
    tiled_result = kdist.two_sample_test(*(np.c_[sample, 0 * sample] for sample in samples))
    assert sorted_result.statistic == pytest.approx(tiled_result.statistic, rel=1e-4)
    assert sorted_result.pvalue == pytest.approx(tiled_result.pvalue, abs=0.07)


@pytest.mark.parametrize(("dim", "shift"), [(1, 0.0), (1, 0.4), (1, 2.0)])
def test_the_interval_covers_the_population_distance(rng, dim, shift):
    from scipy.stats import foldnorm

    exact = 2**0.5 * (foldnorm(shift / 2**0.5).mean() - foldnorm(0).mean())
    x, y = (rng.normal(size=(400, n, dim)) for n in (40, 70))
    outcome, _ = kdist.significance.run_test((x, y + shift), ENERGY, 1, "exact", 0, None, True)
    low, high = outcome.interval.T
    assert 0.92 <= np.mean((low <= exact) & (exact <= high)) <= (0.99 if shift else 1)


@pytest.mark.slow
def test_a_comparison_has_its_interval_by_either_method(rng):
    points, labels = (
        rng.normal(size=(1000, 3)) + 0.4 * (np.arange(1000) < 500)[:, None],
        np.arange(1000) < 500,
    )
    [exact], [estimated] = (
        kdist.compare_groups(points, labels, method=m) for m in ("auto", "estimate")
    )
    assert (exact.method, estimated.method) == ("exact", "estimate")
    assert exact.interval[0] < exact.distance**2 < exact.interval[1]
    assert estimated.interval == pytest.approx(exact.interval, rel=0.15)


@pytest.mark.slow
def test_select_thins_a_large_set(rng):
    x = rng.normal(size=(60_000, 3)).astype(np.float32)
    result = kdist.select(x, 64)
    assert len(set(result.indices)) == 64
    assert result.shares.sum() == pytest.approx(1)
    assert result.squared_distance < 1.1 * kdist.select(x[:4000], 64).squared_distance + 3e-4
    weighted_result = kdist.select(kdist.measure(x, 1 + 9.0 * (x[:, 0] > 0)), 64)
    assert np.mean(x[weighted_result.indices, 0] > 0) == pytest.approx(10 / 11, abs=0.03)


@pytest.mark.slow
def test_select_gives_a_representative_split(rng):
    x = rng.normal(size=(12_345, 3)).astype(np.float32)
    result = kdist.select(x, 2469)
    assert len(set(result.indices)) == 2469
    exact = kdist.squared_distance(x, x[result.indices])
    assert result.squared_distance == pytest.approx(exact, rel=0.1)
    assert exact < kdist.squared_distance(x, x[:2469]) / 5


@pytest.mark.slow
def test_compress_initializes_a_large_set_from_a_sample(rng):
    x = rng.normal(size=(60_000, 2)).astype(np.float32)
    result = kdist.compress(x, 8)
    assert result.squared_distance == pytest.approx(
        kdist.squared_distance(x, result.points), rel=0.02
    )
    assert result.squared_distance < 1.03 * kdist.squared_distance(
        x, kdist.compress(x[:9000], 8).points
    )


def draw_positions(rng, latitude, size):
    latitudes, longitudes = np.radians(rng.normal([[latitude], [11.9]], 0.02, (2, size)))
    radii = np.cos(latitudes)
    return np.c_[radii * np.cos(longitudes), radii * np.sin(longitudes), np.sin(latitudes)]


@pytest.mark.slow
def test_geodesic_estimates_separate_two_nearby_clusters(rng):
    x, y, kernel = draw_positions(rng, 45.4, 500), draw_positions(rng, 45.45, 500), kdist.Geodesic()
    exact = reference.squared_distance(kernel, x, y)
    assert exact == pytest.approx(4.4e-4, rel=0.1)
    assert_estimate_close(kdist.estimate(x, y, kernel=kernel), exact, 0.02)
    assert kdist.two_sample_test(x, y, kernel=kernel, method="estimate").pvalue == 0.001


@pytest.mark.parametrize("factor", [30, 1e9])
@pytest.mark.slow
def test_gaussian_standard_errors_cover_with_outliers(rng, factor):
    (x, y), kernel = rng.normal(size=(2, 500, 6)), kdist.Gaussian(3.0)
    y[:5] *= factor
    values, errors = np.transpose([kdist.estimate(x, y, kernel=kernel, key=k) for k in range(200)])
    assert np.mean(abs(values - reference.squared_distance(kernel, x, y)) < 2 * errors) >= 0.9


@pytest.mark.parametrize("method", ["auto", "estimate"])
def test_every_row_of_very_unequal_samples_is_used(rng, method):
    x, y = rng.normal(size=(199, 4)) + 0.15, rng.normal(size=(40_000, 4))
    exact = 2 * kdist.squared_distance(x, y) / (1 / 199 + 1 / 40_000)
    for key in range(2):
        result = kdist.two_sample_test(x, y, key=key, method=method, permutations=199)
        assert result.statistic == pytest.approx(exact, rel=1e-4 if method == "auto" else 0.05)
        assert result.pvalue < 0.03


def test_the_median_distance_finds_rare_distinct_points():
    assert kdist.median_distance(np.r_[np.zeros(10**6), 5, 5, 5]) == 5


def test_thinning_selects_distinct_points(rng):
    x = rng.normal(size=(6000, 3)).astype(np.float32).repeat(2, axis=0)
    result = kdist.select(x, 2469, distinct=True)
    assert len(np.unique(x[result.indices], axis=0)) == 2469
    assert kdist.squared_distance(x, x[result.indices]) < kdist.squared_distance(x, x[:4938]) / 2
