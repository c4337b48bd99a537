"""User-defined radial kernels, and sums of kernels."""

from dataclasses import dataclass
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import kdist
from tests import reference
from tests.reference import assert_within_bound, draw_cloud


@dataclass(frozen=True)
class Logarithmic(kdist.Radial):
    scale: float

    def profile(self, r2):
        return jnp.log1p(jnp.sqrt(r2) / self.scale)


class Shifted(kdist.Radial):
    def __init__(self, width):
        self.width = width

    def profile(self, r2):
        return -jnp.exp(-r2 / self.width)


def create_logarithmic_kernel(scale):
    return lambda x, y: np.log1p(np.linalg.norm(x - y) / scale)


def compute_manhattan(x, y):
    return abs(x - y).sum()


@pytest.mark.parametrize("dim", [2, 12])
@pytest.mark.slow(keep=1)
def test_a_profile_nondifferentiable_at_0_has_values_and_gradients(rng, dim):
    x, y = draw_cloud(rng, 30, dim), draw_cloud(rng, 20, dim)
    y[:3], y[3] = x[:3], x[3] + 1e-6
    assert_within_bound(
        kdist.squared_distance(x, y, kernel=Logarithmic(0.5)), create_logarithmic_kernel(0.5), x, y
    )
    gradients = jax.jit(jax.grad(lambda h, x: kdist.squared_distance(x, y, kernel=h), (0, 1)))(
        Logarithmic(0.5), x
    )
    low, high = (
        reference.squared_distance(create_logarithmic_kernel(s), x, y) for s in (0.4999, 0.5001)
    )
    assert gradients[0].scale == pytest.approx((high - low) / 2e-4, rel=1e-3)
    assert np.isfinite(gradients[1]).all()


def test_a_plain_class_whose_profile_is_not_0_at_0(rng):
    x = draw_cloud(rng, 12, 12)
    minimum, subset = reference.find_best_subset(kdist.Gaussian(0.5), x, 3)
    result = kdist.select(x, 3, kernel=Shifted(0.5))
    assert (result.indices.tolist(), result.squared_distance) == (
        subset,
        pytest.approx(minimum, abs=2e-6),
    )


@pytest.mark.slow(keep=1)
@pytest.mark.parametrize("other", [kdist.Laplace(0.3), kdist.Geodesic(), compute_manhattan])
def test_squared_distance_is_linear_in_the_kernel(rng, other):
    x, y = draw_cloud(rng, 30, 12), draw_cloud(rng, 20, 12)
    terms = [reference.squared_distance(h, x, y) for h in (kdist.Energy(), other)]
    value = kdist.squared_distance(x, y, kernel=np.float32(0.5) * kdist.Energy() + other)
    assert value == pytest.approx(terms[0] / 2 + terms[1], rel=1e-4)


@pytest.mark.parametrize("dim", [12, 3])
@pytest.mark.slow
def test_a_sum_of_angles_and_lengths_is_accurate_on_hard_cases(rng, dim):
    kernel = 0.5 * (kdist.Geodesic() + 3 * kdist.Laplace(0.3))
    differentiate = jax.jit(jax.value_and_grad(partial(kdist.squared_distance, kernel=kernel)))
    for name, (x, y) in reference.create_hard_cases(rng, 24, dim).items():
        value, gradient = differentiate(x, y)
        assert_within_bound(value, kernel, x, y)
        assert_within_bound(kdist.pairwise([x], [y], kernel=kernel)[0, 0] ** 2, kernel, x, y)
        if name in ("one rounding apart", "near the boundary"):
            continue  # float32 does not resolve the direction between such nearly parallel vectors
        across, within = (reference.compute_gradients(kernel, x, z) / len(x) for z in (y, x))
        error = abs(gradient - (across - within).mean(axis=1)).max()
        assert error <= 1e-2 * abs(across).max()


@pytest.mark.parametrize("dim", [3, 17])
@pytest.mark.parametrize("is_pairwise", [False, True])
@pytest.mark.slow(keep=1)
def test_the_gradient_under_a_function_in_few_and_many_dimensions(rng, dim, is_pairwise):
    def compute_loss(x):
        if is_pairwise:
            return kdist.pairwise(x[None], y[None], kernel=compute_manhattan)[0, 0] ** 2
        return kdist.squared_distance(x, y, kernel=compute_manhattan, unbiased=True)

    x, y = draw_cloud(rng, 11, dim), draw_cloud(rng, 7, dim)
    y[0, 0] = x[0, 0]
    across, within = (np.sign(x[:, None] - z).sum(axis=1) for z in (y, x))
    expected = (across / 7 - within / (11 if is_pairwise else 10)) / 11
    np.testing.assert_allclose(jax.jit(jax.grad(compute_loss))(x), expected, atol=1e-6)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_polynomial_profiles_are_within_a_few_roundings(dtype):
    r2 = np.r_[0, np.geomspace(1e-20, 200, 2000), np.inf].astype(dtype)
    chords = np.linspace(0, 2, 2000, dtype=dtype)
    with jax.enable_x64(dtype == np.float64):
        gaussian = np.asarray(jax.jit(kdist.Gaussian(1.0).profile)(r2))
        angles = jax.jit(kdist.Geodesic().from_chords)(chords, 4 - chords)
    tolerance = 8 * np.finfo(dtype).eps
    np.testing.assert_allclose(gaussian, -np.expm1(-r2.astype(float) / 2), rtol=tolerance)
    np.testing.assert_allclose(angles, 2 * np.arcsin(np.float64(chords) ** 0.5 / 2), rtol=tolerance)
    assert gaussian.max() == gaussian[-1] == 1


def test_radial_terms_share_one_gram_matrix():
    def count_matmuls(kernel):
        x = jax.ShapeDtypeStruct((300, 20), jnp.float32)
        return (
            jax.jit(lambda x: kdist.distance(x, -x, kernel=kernel))
            .lower(x)
            .as_text()
            .count("dot_general")
        )

    gaussian_sum = sum(kdist.Gaussian(2.0**i) for i in range(5))
    assert count_matmuls(gaussian_sum) == count_matmuls(kdist.Gaussian(1.0))
    assert count_matmuls(Logarithmic(1.0)) == count_matmuls(kdist.Laplace(1.0))


@pytest.mark.parametrize(
    "create_kernel",
    [lambda: kdist.Gaussian(0), lambda: kdist.Energy(3), lambda: -1 * kdist.Energy()],
)
def test_invalid_kernel_parameters_raise(create_kernel):
    with pytest.raises(ValueError, match="must be"):
        create_kernel()


@pytest.mark.parametrize("dim", [8, 9])
def test_the_hessian_at_a_coincident_point(dim):
    def compute_loss(p):
        return kdist.squared_distance(p[None], np.zeros((1, dim), "f"), kernel=kdist.Gaussian(1.0))

    np.testing.assert_allclose(
        jax.jit(jax.hessian(compute_loss))(jnp.zeros(dim)), np.eye(dim), atol=1e-5
    )
