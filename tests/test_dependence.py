import dcor
import jax
import numpy as np
import pytest
from sklearn.datasets import load_iris

import kdist
from tests import reference


def compute_centred_matrix(kernel, x):
    h = reference.compute_matrix(kernel, x, x)
    return h - h.mean(0) - h.mean(1)[:, None] + h.mean()


@pytest.mark.slow(keep=2)
@pytest.mark.parametrize(
    ("size", "dims"), [(5, (1, 1)), (333, (1, 1)), (50, (3, 1)), (700, (12, 2))]
)
def test_values_agree_with_dcor(rng, size, dims):
    x = rng.normal(size=(size, dims[0])).round(1)
    y = x[:, :1] ** 2 + rng.normal(size=(size, dims[1])).round()
    for function, unbiased, dcor_function in [
        (kdist.distance_covariance, False, dcor.distance_covariance),
        (kdist.distance_covariance, True, dcor.u_distance_covariance_sqr),
        (kdist.distance_correlation, False, dcor.distance_correlation),
        (kdist.distance_correlation, True, dcor.u_distance_correlation_sqr),
    ]:
        assert function(x + 1e6, y, unbiased=unbiased) == pytest.approx(
            dcor_function(x, y), rel=2e-5, abs=1e-7
        )


def test_setosa_against_versicolor_as_in_the_manual_of_rs_energy():
    iris = load_iris().data
    x, y = iris[:50], iris[50:100]
    assert kdist.distance_covariance(x, y) == pytest.approx(0.1025087, rel=1e-5)
    assert kdist.distance_correlation(x, y) == pytest.approx(0.3060479, rel=1e-5)
    assert kdist.independence_test(x, y).statistic == pytest.approx(0.5254, abs=1e-4)


@pytest.mark.slow(keep=1)
@pytest.mark.parametrize(
    "kernel", [kdist.Gaussian(0.4), kdist.Geodesic(), lambda x, y: abs(x - y).sum()]
)
def test_any_kernel(rng, kernel):
    x, y = reference.draw_cloud(rng, 30, 10), reference.draw_cloud(rng, 30, 2)
    expected = np.mean(compute_centred_matrix(kernel, x) * compute_centred_matrix(kernel, y))
    assert kdist.distance_covariance(x, y, kernel=kernel) ** 2 == pytest.approx(expected, rel=1e-4)


@pytest.mark.parametrize(("size", "dim"), [(40, 10), (8200, 1)])
@pytest.mark.slow
def test_jit_vmap_and_grad(rng, size, dim):
    x, direction = rng.normal(size=(2, size, dim))
    y = x[:, 0] ** 2 + rng.normal(size=size)
    values, gradients = jax.jit(
        jax.vmap(jax.value_and_grad(kdist.distance_correlation), (0, None))
    )(x[None], y)
    assert values[0] == pytest.approx(dcor.distance_correlation(x, y[:, None]), rel=1e-4)
    upper, lower = (
        dcor.distance_correlation(x + sign * 1e-5 * direction, y[:, None]) for sign in (1, -1)
    )
    assert np.vdot(gradients[0], direction) == pytest.approx((upper - lower) / 2e-5, rel=0.02)


@pytest.mark.slow
def test_constant_masked_outlying_and_invalid_rows(rng):
    x, y = rng.normal(size=(2, 50, 3))
    assert kdist.distance_correlation(x, np.ones(50)) == 0
    masked = np.ma.masked_where(np.arange(150).reshape(50, 3) == 0, x)
    assert kdist.distance_correlation(masked, y) == pytest.approx(
        dcor.distance_correlation(x[1:], y[1:]), rel=1e-5
    )
    x[3, 1] = 1e9
    expected = dcor.u_distance_covariance_sqr(x, y)
    assert kdist.distance_covariance(x, y, unbiased=True) == pytest.approx(expected, rel=1e-3)
    with pytest.raises(
        ValueError, match=r"shapes \[n, d\] and \[n, e\]; got \[50, 3\] and \[49, 3\]"
    ):
        kdist.distance_covariance(x, y[1:])
    with pytest.raises(ValueError, match=r"y must be finite.*row 1"):
        kdist.distance_covariance([0, 1], [0, np.nan])
    with pytest.raises(ValueError, match="at least 4 rows"):
        kdist.distance_covariance(x[:3], y[:3], unbiased=True)


def test_independence_test_controls_type_1_error_and_detects_a_circle(rng):
    x, y = rng.integers(3, size=(2, 200, 20, 2)).astype(np.float32)
    pvalues = jax.jit(jax.vmap(lambda x, y: kdist.independence_test(x, y, permutations=99).pvalue))(
        x, y
    )
    assert np.mean(pvalues <= 0.05) < 0.09
    assert 0.44 < pvalues.mean() < 0.58
    for size in 300, 9000:
        angle = rng.uniform(0, 2 * np.pi, size)
        result = kdist.independence_test(np.cos(angle), np.sin(angle), permutations=99)
        assert result.pvalue == 0.01
        expected = size * dcor.distance_covariance_sqr(np.cos(angle), np.sin(angle))
        assert result.statistic == pytest.approx(expected, rel=1e-4)
    assert kdist.independence_test(x[0], np.ones(20)).pvalue == 1


@pytest.mark.parametrize("unbiased", [False, True])
@pytest.mark.slow
def test_zero_columns_do_not_change_independence_test(rng, unbiased):
    x, y = rng.normal(size=(2, 300, 3))
    narrow, wide = (
        kdist.independence_test(x, y_variant, unbiased=unbiased, permutations=199)
        for y_variant in (y, np.pad(y, ((0, 0), (0, 40))))  # the wide y uses a cached matrix
    )
    assert wide.statistic == pytest.approx(narrow.statistic, rel=1e-3)
    assert 0.02 < wide.pvalue == narrow.pvalue


@pytest.mark.parametrize("scale", [1e-25, 1e20])
def test_scalar_correlation_does_not_depend_on_the_scale(rng, scale):
    x = rng.normal(size=500).astype(np.float32)
    expected = kdist.distance_correlation(x, x**2)
    assert kdist.distance_correlation(x * scale, x**2 * scale) == pytest.approx(expected, rel=1e-5)


@pytest.mark.parametrize("unbiased", [False, True])
@pytest.mark.slow(keep=1)
def test_first_and_second_derivatives_match_finite_differences_of_dcor(rng, unbiased):
    x, direction = rng.normal(size=(2, 24, 3))
    y = x[:, :2] ** 2 + rng.normal(size=(24, 2))
    dcor_function = dcor.u_distance_correlation_sqr if unbiased else dcor.distance_correlation
    lower, middle, upper = (dcor_function(x + t * direction, y) for t in (-1e-4, 0, 1e-4))

    def compute_value(t):
        return kdist.distance_correlation(x + t * direction, y, unbiased=unbiased)

    with jax.enable_x64(True):
        first, second = map(float, jax.jit(jax.value_and_grad(jax.grad(compute_value)))(0.0))
    assert first == pytest.approx((upper - lower) / 2e-4, rel=1e-5)
    assert second == pytest.approx((upper - 2 * middle + lower) / 1e-8, rel=1e-4)


@pytest.mark.parametrize("dim", [20, 3])
@pytest.mark.parametrize("kernel", reference.KERNELS)
@pytest.mark.slow
def test_the_gradients_hold_for_duplicates_and_close_points(rng, kernel, dim):
    x, y = reference.draw_cloud(rng, 150, dim), reference.draw_cloud(rng, 150, dim + 1)
    x[:20] = x[20:40]
    x[40:80] = x[40] + 1e-4 * x[80:120]

    def compute_square(x, y):
        return kdist.distance_covariance(x, y, kernel=kernel) ** 2

    with kdist.memory_limit(2**20):  # several tiles
        gradients = jax.jit(jax.grad(compute_square, (0, 1)))(x, y)
    # In low dimension, Geodesic resolves a direction to one rounding over the angle.
    tolerance = 1e-3 if (kernel, dim) == (kdist.Geodesic(), 3) else 1e-4
    for gradient, points, other in zip(gradients, (x, y), (y, x), strict=True):
        terms = reference.compute_gradients(kernel, points, points)
        expected = (
            2 * np.einsum("ij,ijd->id", compute_centred_matrix(kernel, other), terms) / 150**2
        )
        np.testing.assert_allclose(gradient, expected, atol=tolerance * abs(expected).max())


@pytest.mark.slow
def test_the_gradient_in_the_scale_of_the_kernel(rng):
    x, y = reference.draw_cloud(rng, 40, 20), reference.draw_cloud(rng, 40, 2)

    def compute_expected(scale):
        a, b = (compute_centred_matrix(kdist.Gaussian(scale), z) for z in (x, y))
        return (a * b).mean() ** 0.5

    gradient = jax.jit(
        jax.grad(lambda s: kdist.distance_covariance(x, y, kernel=kdist.Gaussian(s)))
    )
    expected = (compute_expected(0.5001) - compute_expected(0.4999)) / 2e-4
    assert gradient(0.5) == pytest.approx(expected, rel=1e-3)
