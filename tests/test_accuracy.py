"""The bound of docs/accuracy.md, on the inputs where a plain Gram matrix fails."""

from functools import partial

import jax
import numpy as np
import pytest

import kdist
from tests import reference
from tests.reference import KERNELS, assert_within_bound, create_hard_cases, draw_cloud


def check_hard_cases(compute, kernel, n, d, dtype=np.float32, bound=1e-5):
    for name, (x, y) in create_hard_cases(np.random.default_rng(n + d), n, d).items():
        if name != "far from the origin" or kernel != kdist.Poincare():
            value = compute(x.astype(dtype), y.astype(dtype))
            assert value >= 0, name
            error = abs(float(value) - reference.squared_distance(kernel, x, y))
            assert error <= bound * reference.compute_mean(kernel, x, y), name


@pytest.mark.parametrize("kernel", KERNELS)
@pytest.mark.parametrize(("n", "d"), [(12, 2), (12, 50), (12, 1024), (330, 9)])
@pytest.mark.slow(keep=8)
def test_bound_from_numpy(kernel, n, d):
    check_hard_cases(partial(kdist.squared_distance, kernel=kernel), kernel, n, d)


@pytest.mark.parametrize("kernel", KERNELS)
@pytest.mark.parametrize("d", [3, 50])
@pytest.mark.slow(keep=4)
def test_bound_under_jit(kernel, d):
    check_hard_cases(jax.jit(partial(kdist.squared_distance, kernel=kernel)), kernel, 12, d)


@pytest.mark.slow(keep=1)
@pytest.mark.parametrize("kernel", [kdist.Energy(), kdist.Energy(0.25), kdist.Gaussian(0.3)])
def test_bound_with_x64(kernel):
    with jax.enable_x64(True):
        compute = partial(kdist.squared_distance, kernel=kernel)
        for function in (compute, jax.jit(compute)):
            check_hard_cases(function, kernel, 12, 50, np.float64, 1e-12)


@pytest.mark.parametrize("kernel", [kdist.Energy(), kdist.Energy(0.25), kdist.Gaussian(1e-3)])
def test_float64_input_keeps_precision_beyond_float32(rng, kernel):
    centres = 1e9 + 1e5 * rng.normal(size=(2, 1, 12))
    x, y = (centres + 1e-3 * rng.normal(size=(2, 2, 6, 12))).reshape(2, 12, 12)
    assert_within_bound(kdist.squared_distance(x, y, kernel=kernel), kernel, x, y)


def test_a_low_weight_outlier_keeps_the_error_bound(rng):
    x, y, a = draw_cloud(rng, 12, 50), draw_cloud(rng, 12, 50), np.r_[1e-7, np.ones(11)]
    x[0] += 1e4
    assert_within_bound(kdist.squared_distance(kdist.measure(x, a), y), kdist.Energy(), x, y, a)


@pytest.mark.slow(keep=1)
@pytest.mark.parametrize(("size", "dim"), [(30_000, 2), (10**6, 1)])
def test_long_sums_do_not_accumulate_rounding_error(rng, size, dim):
    """Repeated points have correlated rounding errors and a known expected value."""
    x, y = draw_cloud(rng, 5, dim), draw_cloud(rng, 4, dim)
    value = jax.jit(kdist.squared_distance)(x.repeat(size // 5, 0), y.repeat(size // 4, 0))
    assert_within_bound(value, kdist.Energy(), x, y)


def test_a_potential_of_a_million_points_does_not_accumulate_rounding_error(rng):
    x, queries = draw_cloud(rng, 5, 12), draw_cloud(rng, 3, 12)
    expected = reference.compute_matrix(kdist.Energy(), queries, x).mean(axis=1)
    np.testing.assert_allclose(kdist.potential(x.repeat(200_000, 0), queries), expected, rtol=1e-5)


def test_the_unbiased_estimate_with_one_weight_near_1(rng):
    x, y, a = draw_cloud(rng, 12, 50), draw_cloud(rng, 12, 50), np.r_[1e6, np.ones(11)]
    value = kdist.squared_distance(kdist.measure(x, a), y, unbiased=True)
    assert_within_bound(value, kdist.Energy(), x, y, a, unbiased=True)


@pytest.mark.parametrize("heavy_count", [2, 40])
def test_large_sets_keep_the_bound_if_few_rows_hold_the_weight(rng, heavy_count):
    x, y = rng.normal(size=(2, 1500, 12)).astype(np.float32)
    heavy = rng.choice(1500, heavy_count, replace=False)
    x[heavy] = 30 + x[heavy] / 3
    y[heavy] = 30 + y[heavy] / 3
    weights = np.full(1500, 1e-9)
    weights[heavy] = 1
    value = kdist.squared_distance(kdist.measure(x, weights), kdist.measure(y, weights))
    assert_within_bound(value, kdist.Energy(), x, y, weights, weights)


def draw_clusters(rng, count, dim, radii):
    """Return points about 4 unit vectors, each at one of the `radii` from its own."""
    centres = rng.normal(size=(4, dim)) / dim**0.5
    offsets = rng.choice(radii, (count, 1)) * rng.normal(size=(count, dim)) / dim**0.5
    return np.float32(centres[rng.integers(4, size=count)] + offsets)


@pytest.mark.parametrize("kernel", [kdist.Gaussian(1), kdist.Energy()])
@pytest.mark.parametrize("dim", [64, 12, 256])
@pytest.mark.slow(keep=1)
def test_every_entry_keeps_the_bound_between_single_points(rng, kernel, dim):
    points = draw_clusters(rng, 1200, dim, [0.125, 0.18, 0.25])
    expected = reference.compute_matrix(kernel, points, points)
    squares = kdist.pairwise(points[:, None], kernel=kernel).astype(float) ** 2
    np.testing.assert_allclose(squares, expected, rtol=1e-5)
    ids, distances = kdist.Index(points[:, None], kernel=kernel).search(points[:64, None], 256)
    np.testing.assert_allclose(distances**2, np.take_along_axis(expected[:64], ids, 1), rtol=1e-5)


@pytest.mark.parametrize(
    "kernel", [kdist.Energy(), kdist.Energy(2), kdist.Geodesic(), kdist.Gaussian(0.25)]
)
def test_the_bound_holds_at_every_distance_from_the_centre(rng, kernel):
    """The first point is the centre. With a low weight, it is not typical of the others."""
    radii = np.geomspace(0.005, 1, 256)[:, None, None]
    points = np.float32(draw_cloud(rng, 1, 64) + radii * rng.normal(size=(256, 4, 64)) / 8)
    points[:, 0] = draw_cloud(rng, 256, 64)
    weights = np.c_[rng.choice([1e-9, 0.1, 1], 256), np.ones(256)]
    values = kdist.squared_distance(
        kdist.measure(points[:, :2], weights), points[:, 2:], kernel=kernel
    )
    for value, item, a in zip(values, points, weights, strict=True):
        assert_within_bound(value, kernel, item[:2], item[2:], a)


@pytest.mark.parametrize("kernel", [kdist.Laplace(0.5), kdist.Gaussian(1), kdist.Gaussian(0.01)])
@pytest.mark.slow(keep=1)
def test_large_clustered_sets_keep_their_value_and_gradient(rng, kernel):
    x, y = np.split(draw_clusters(rng, 1300, 20, [1e-3, 0.02]), [700])
    compute = jax.jit(jax.value_and_grad(partial(kdist.squared_distance, kernel=kernel)))
    value, gradient = compute(x, y)
    assert_within_bound(value, kernel, x, y)
    cross, within = (reference.compute_gradients(kernel, x[::9], z).mean(axis=1) for z in (y, x))
    tolerance = 1e-4 * abs(cross).max()
    np.testing.assert_allclose(gradient[::9] * len(x), cross - within, atol=tolerance)


def test_a_test_of_tight_clusters_has_the_right_statistic(rng):
    x, y = np.split(draw_clusters(rng, 60, 12, [1e-4]), [25])
    kernels = [kdist.Laplace(1e-4), kdist.Energy()]
    expected = 2 * reference.squared_distance(kernels[0], x, y) / (1 / 25 + 1 / 35)
    assert kdist.two_sample_test(x, y, kernel=kernels).statistic == pytest.approx(expected, 1e-4)
