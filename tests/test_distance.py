import dcor
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.stats

import kdist
from tests import reference
from tests.reference import KERNELS, assert_within_bound, draw_cloud


def compute_manhattan(x, y):
    return abs(x - y).sum()


def compute_negative_cauchy(x, y):
    """A kernel whose diagonal is not 0."""
    return -1 / (1 + ((x - y) ** 2).sum())


@pytest.mark.parametrize(
    ("x", "a", "y", "b", "expected"),
    [
        ([0], None, [2], None, 2),
        ([0, 8], [3, 1], [0, 8], [2, 2], 1),
        ([0, 8], [0.75, 0.25], [0, 8], None, 1),
        ([0.7, 7.4, 2.4, 6.8], [2.1, 4.2, 7.4, 8], [1.4, 8], [7.6, 8.8], 0.880033409761582),
    ],
)
def test_values_from_scipys_docs(x, a, y, b, expected):
    energy = kdist.energy_distance(kdist.measure(x, a), kdist.measure(y, b))
    assert energy**0.5 == pytest.approx(expected, rel=1e-6)


@pytest.mark.parametrize(("alpha", "expected"), [(1, 20.5780594), (1.5, 99.7863956)])
def test_values_from_dcors_docs(alpha, expected):
    x, y = np.arange(1, 17).reshape(4, 4), [[1, 0, 0, 1], [0, 1, 1, 1], [1, 1, 1, 1]]
    assert kdist.energy_distance(x, y, alpha=alpha) == pytest.approx(expected, rel=1e-6)


@pytest.mark.parametrize("unbiased", [False, True])
def test_agrees_with_dcor(rng, unbiased):
    x, y = rng.normal(size=(40, 12)), rng.normal(0.5, size=(23, 12))
    expected = dcor.energy_distance(x, y, estimation_stat="U" if unbiased else "V")
    assert kdist.energy_distance(x, y, unbiased=unbiased) == pytest.approx(expected, rel=1e-5)


@pytest.mark.slow(keep=1)
@pytest.mark.parametrize("size", [20, 5000])
@pytest.mark.parametrize("traced", [False, True])
def test_agrees_with_scipy_on_the_line(rng, size, traced):
    x, y = rng.integers(50, size=size).astype("f"), rng.normal(20, 9, size + 7).astype("f")
    a, b = rng.random(size), rng.random(size + 7)
    compute_energy = jax.jit(kdist.energy_distance) if traced else kdist.energy_distance
    value = compute_energy(kdist.measure(x, a), kdist.measure(y, b))
    assert value == pytest.approx(scipy.stats.energy_distance(x, y, a, b) ** 2, rel=2e-5)


@pytest.mark.slow
def test_long_scalar_sets_against_one(rng):
    xs, y = rng.normal(size=(2, 40_000, 1)).astype("f"), rng.normal(0.1, size=50_000).astype("f")
    expected = [scipy.stats.energy_distance(x[:, 0], y) ** 2 / 2 for x in xs]
    for unbiased in (False, True):
        np.testing.assert_allclose(
            kdist.squared_distance(xs, y, unbiased=unbiased), expected, atol=5e-5
        )
    np.testing.assert_allclose(kdist.pairwise(xs, y[None, :, None])[:, 0] ** 2, expected, atol=1e-5)


@pytest.mark.slow
def test_unbiased_on_many_scalars(rng):
    x, y = rng.normal(size=1500), rng.normal(size=1200)
    value = kdist.squared_distance(x, y, unbiased=True)
    assert_within_bound(value, kdist.Energy(), x, y, unbiased=True)


@pytest.mark.parametrize(
    ("x", "y", "expected"),
    [
        ([10000], [10001], 2),
        ([1700000000], [1700000001], 2),
        (jnp.array([1700000000]), jnp.array([1700000001]), 2),
        ([17 * 10**17], [17 * 10**17 - 1], 2),
        (np.uint8([0]), np.uint8([200]), 400),
        ([-1, 1], [0], 1),
        (np.float32([1e-25]), np.float32([3e-25]), 4e-25),
        (np.float32([[1e-19] * 4 + [1.2e-19] * 12]), np.zeros((1, 16), "f"), 9.22605e-19),
        ([1e30], [3e30], 4e30),
    ],
)
def test_extreme_magnitudes_and_integer_dtypes(x, y, expected):
    assert kdist.energy_distance(x, y) == pytest.approx(expected, rel=1e-6, abs=0)


def test_integers_are_shifted_under_jit():
    assert jax.jit(kdist.energy_distance)(np.int32([1700000001]), np.int32([1700000000])) == 2


def test_the_unbiased_estimate_is_not_clamped():
    assert kdist.energy_distance([0, 1], [0, 1], unbiased=True) == pytest.approx(-1)


@pytest.mark.parametrize("kernel", [*KERNELS, compute_manhattan, compute_negative_cauchy])
@pytest.mark.parametrize("dim", [3, 20])
@pytest.mark.slow(keep=4)
def test_every_kernel_matches_the_reference(rng, kernel, dim):
    x, y, a, b = draw_cloud(rng, 9, dim), draw_cloud(rng, 14, dim), rng.random(9), rng.random(14)
    mu, nu = kdist.measure(x, a), kdist.measure(y, b)
    for unbiased in (False, True):
        expected = reference.squared_distance(kernel, x, y, a, b, unbiased)
        value = kdist.squared_distance(mu, nu, kernel=kernel, unbiased=unbiased)
        assert value == pytest.approx(expected, abs=2e-6)
    expected = reference.compute_matrix(kernel, y, x) @ reference.normalize_weights(x, a)
    np.testing.assert_allclose(kdist.potential(mu, y, kernel=kernel), expected, rtol=1e-5)


@pytest.mark.parametrize("kernel", KERNELS)
def test_a_kernel_is_a_function_of_two_points(rng, kernel):
    x, y = draw_cloud(rng, 2, 5)
    assert kernel(x, y) == pytest.approx(
        reference.compute_matrix(kernel, [x], [y]).item(), rel=1e-5
    )


def test_a_mutated_kernel_invalidates_the_cache():
    class Scaled:
        factor, axes = 1.0, np.ones(2, np.float32)

        def __call__(self, x, y):
            return self.factor * (self.axes * abs(x - y)).sum()

    kernel, x, y = Scaled(), np.float32([[0, 0]]), np.float32([[1, 1]])
    assert kdist.squared_distance(x, y, kernel=kernel) == 2
    kernel.factor = 3.0
    assert kdist.squared_distance(x, y, kernel=kernel) == 6
    kernel.axes = np.float32([1, 4])
    assert kdist.squared_distance(x, y, kernel=kernel) == 15


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: kdist.distance([1, np.nan], [0]), "mu .*not finite"),
        (lambda: kdist.distance([0], [np.inf], kernel=kdist.Gaussian(1)), "nu .*not finite"),
        (lambda: kdist.distance(np.full((1, 20), np.nan), np.full((1, 20), np.nan)), "mu"),
        (lambda: kdist.distance(jnp.array([[[1.0]], [[jnp.nan]]]), [0]), r"mu \(item 1\)"),
        (lambda: kdist.distance([0] * 2000, [np.nan] + [0] * 2000), "nu"),
        (lambda: kdist.measure([[1], [np.nan]]), "points must be finite"),
        (lambda: kdist.measure([1, 2], [1, -1]), "weights must not be negative"),
        (lambda: kdist.measure(np.ones((2, 1, 3)), [[1], [0]]), r"weights \(item 1\) .* all be 0"),
        (lambda: kdist.measure([1, 2], [1, 2, 3]), "weights have shape"),
        (lambda: kdist.distance([], [0]), "mu has no points"),
        (lambda: kdist.distance([[1, 2]], [[1]]), "mu has 2 and nu has 1"),
        (lambda: kdist.distance(np.ones((2, 1, 1)), np.ones((3, 1, 1))), "broadcast"),
        (lambda: kdist.distance([[1, 2], [3]], [0]), "kdist.ragged"),
        (lambda: kdist.distance(["a"], [0]), "mu must hold real numbers"),
        (lambda: kdist.energy_distance([1], [0], alpha=2.5), "alpha"),
        (lambda: kdist.energy_distance([1], [0], alpha=0), "alpha"),
        (lambda: kdist.distance([1], [0], kernel=kdist.Gaussian(0)), "scale"),
        (lambda: kdist.distance([1], [0], kernel=kdist.Energy), "kernel"),
        (lambda: kdist.distance([[1, 2]], [[0, 1]], kernel=lambda x, y: x - y), "scalar"),
        (
            lambda: kdist.distance([0], [1], kernel=lambda x, y: -compute_manhattan(x, y)),
            "similarity",
        ),
        (lambda: kdist.energy_distance([1], [0, 1], unbiased=True), "x needs two points"),
        (lambda: kdist.distance([[0, 0]], [[1, 0]], kernel=kdist.Geodesic()), "mu .*other than 0"),
        (lambda: kdist.distance([[0, 0]], [[1, 0]], kernel=kdist.Poincare()), "nu .*unit ball"),
        (lambda: kdist.potential([0], [1, np.inf], kernel=kdist.Gaussian(1)), "points"),
    ],
)
def test_invalid_input_errors_name_the_argument(call, message):
    with pytest.raises(ValueError, match=message):
        call()


@pytest.mark.parametrize(
    ("points", "weights", "alpha"),
    [
        ([0, np.nan], [1, 1], 1),
        ([0, np.inf], [1, 1], 1),
        ([0, 1], [2, -1], 1),
        ([0, 1], [-1, -1], 1),
        ([0, 1], [0, 0], 1),
        ([0, 1], [1, 1], 3),
    ],
)
def test_invalid_values_under_jit_give_nan(points, weights, alpha):
    @jax.jit
    def compute_energy(points, weights, alpha):
        return kdist.energy_distance(kdist.measure(points, weights), [0.5], alpha=alpha)

    assert np.isnan(compute_energy(np.float32(points), np.float32(weights), np.float32(alpha)))


def test_result_types_match_input_types():
    assert kdist.distance(np.float32([0]), np.float32([1])).dtype == np.float32
    assert isinstance(kdist.distance([0.0], [1.0]), np.float64)
    assert isinstance(kdist.distance(jnp.zeros(1), [1.0]), jax.Array)
