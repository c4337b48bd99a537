"""The statements of the thesis's chapter 2, tested on kdist's distances in float64."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from scipy import special, stats

import kdist
from kdist import Energy, Gaussian, Geodesic, Laplace, Poincare, measure, squared_distance
from kdist.testing import check_kernel, measures, points

seeded = settings(max_examples=30, derandomize=True, database=None, deadline=None)
alphas = st.sampled_from([0.25, 1.0, 1.5])
kernels = st.sampled_from(
    [Energy(), Energy(0.25), Gaussian(0.5), Laplace(1.0), Geodesic(), Poincare()]
)

pytestmark = pytest.mark.usefixtures("fast_compilation")
in_ball = measures(points(radius=0.99))


@pytest.fixture(scope="module", autouse=True)
def float64():
    with jax.enable_x64(True):
        yield


def approx(expected, rel=1e-9, abs=1e-9):
    return pytest.approx(float(expected), rel=rel, abs=abs)


def compute_energy(mu, nu, alpha=1.0):
    """The energy distance of equation 2.1."""
    return 2 * float(squared_distance(mu, nu, kernel=Energy(alpha)))


def compute_signed_energy(mu, nu, kernel):
    """Equation 2.5 from potentials, since `squared_distance` would clamp a negative value."""

    def compute_mean_h(first, second):
        return float(kdist.potential(first, second.points, kernel=kernel) @ second.weights)

    return 2 * compute_mean_h(mu, nu) - compute_mean_h(mu, mu) - compute_mean_h(nu, nu)


def compute_cubed_distance(x, y):
    return jnp.sum((x - y) ** 2, axis=-1) ** 1.5


def compute_quartic_distance(x, y):
    return jnp.sum((x - y) ** 2, axis=-1) ** 2


def subtract_measures(mu, nu):
    """The signed measure μ − ν: its distinct points and their coefficients."""
    x, inverse_indices = np.unique(
        np.concatenate([mu.points, nu.points]), axis=0, return_inverse=True
    )
    return x, np.bincount(inverse_indices, np.concatenate([mu.weights, -np.asarray(nu.weights)]))


def compute_distance_matrix(x):
    return np.linalg.norm(x[:, None] - x, axis=-1)


def compute_constant(d, alpha):
    """C(d, α) of equation 2.29."""
    gamma = special.gamma
    return 2 * np.pi ** (d / 2) * gamma(1 - alpha / 2) / (alpha * 2**alpha * gamma((d + alpha) / 2))


def integrate_radially(spherical_mean, at_infinity, d, alpha):
    """∫ g(t) / |t|^(d + α) dt over Rᵈ, from the mean of g on the sphere of each radius.

    g is O(|t|²) at 0, and oscillates about its limit at frequencies from 1 to 6.
    """
    nodes, weights = special.roots_sh_jacobi(20, 2 - alpha, 2 - alpha)  # weight t^(1 − α) on [0, 1]
    inner_integral = weights @ (spherical_mean(nodes) / nodes**2)
    nodes, weights = special.roots_legendre(250)
    t = 26 + 25 * nodes
    tapered = (spherical_mean(t) - at_infinity) * special.erfc((t - 26) / 6) / 2
    outer_integral = 25 * weights @ (tapered * t ** (-1 - alpha)) + at_infinity / alpha
    return (inner_integral + outer_integral) * 2 * np.pi ** (d / 2) / special.gamma(d / 2)


def integer_points(dim):
    return st.tuples(*[st.integers(-2, 2)] * dim).map(lambda point: np.array(point, float))


@seeded
@given(measures(points(dim=1)), measures(points(dim=1)))
def test_theorem_1_on_the_line_energy_is_twice_the_integral_of_the_squared_cdf_gap(mu, nu):
    x, coefficients = subtract_measures(mu, nu)
    assert compute_energy(mu, nu) == approx(
        2 * np.cumsum(coefficients)[:-1] ** 2 @ np.diff(x[:, 0])
    )


@seeded
@given(kernels, in_ball, in_ball)
def test_theorem_2_a_negative_definite_kernel_never_gives_negative_energy(kernel, mu, nu):
    unclamped = compute_signed_energy(mu, nu, kernel)
    assert unclamped >= -1e-12
    assert 2 * squared_distance(mu, nu, kernel=kernel) == approx(unclamped)


@seeded
@given(
    st.sampled_from([compute_cubed_distance, compute_quartic_distance]),
    st.lists(points(2, 8), min_size=8, max_size=8),
)
def test_theorem_2_any_other_kernel_gives_two_measures_of_negative_energy(kernel, x):
    x, centring = np.array(x), np.eye(8) - 1 / 8
    values, vectors = np.linalg.eigh(centring @ np.asarray(kernel(x[:, None], x)) @ centring)
    assume(values[-1] > 1e-6)  # these points show that the kernel is not negative definite
    c = vectors[:, -1]
    value = compute_signed_energy(
        measure(x, np.maximum(c, 0)), measure(x, np.maximum(-c, 0)), kernel
    )
    assert value == approx(-values[-1] / c[c > 0].sum() ** 2)


@seeded
@given(measures(), measures())
def test_proposition_1_the_euclidean_distance_is_strictly_negative_definite(mu, nu):
    x, c = subtract_measures(mu, nu)
    form = c @ compute_distance_matrix(x) @ c
    assert compute_energy(mu, nu) == approx(-form)
    assert (form < -1e-9) == (np.abs(c).max() > 1e-12)


@seeded
@given(st.data(), st.integers(1, 5))
def test_lemma_1_a_random_hyperplane_cuts_a_segment_in_proportion_to_its_length(data, d):
    x, y = (data.draw(points(d, radius=1)) for _ in range(2))
    rng, count = np.random.default_rng(0), 100_000
    normals, offsets = stats.uniform_direction(d).rvs(count, rng), rng.uniform(-1, 1, count)
    cut_fraction = np.mean((normals @ x < offsets) != (normals @ y < offsets))
    per_length = special.gamma(d / 2) / (2 * np.sqrt(np.pi) * special.gamma((d + 1) / 2))
    expected = per_length * float(Energy()(x, y))
    assert cut_fraction == approx(expected, abs=5 * np.sqrt(expected / count))


@seeded
@given(st.integers(1, 5).flatmap(integer_points), alphas)
def test_lemma_2_a_power_of_the_norm_is_an_integral_of_cosines(x, alpha):
    d, length = len(x), np.linalg.norm(x)

    def compute_mean_one_minus_cosine(t):
        return 1 - special.hyp0f1(d / 2, -((t * length) ** 2) / 4)

    expected = compute_constant(d, alpha) * Energy(alpha)(x, 0 * x)
    assert integrate_radially(compute_mean_one_minus_cosine, length > 0, d, alpha) == approx(
        expected, rel=1e-5
    )


@pytest.mark.slow(keep=1)
@pytest.mark.parametrize("d", [1, 2])
@seeded
@given(st.data(), alphas)
def test_proposition_2_i_energy_is_a_distance_between_characteristic_functions(d, data, alpha):
    mu, nu = (data.draw(measures(integer_points(d))) for _ in range(2))
    x, c = subtract_measures(mu, nu)
    angles = np.linspace(0, np.pi, 160 if d == 2 else 1, endpoint=False)
    projections = np.stack([np.cos(angles), np.sin(angles)], axis=1)[:, :d] @ x.T

    def compute_mean_squared_difference(t):
        return np.mean(np.abs(np.exp(1j * t[:, None, None] * projections) @ c) ** 2, axis=1)

    expected = integrate_radially(
        compute_mean_squared_difference, c @ c, d, alpha
    ) / compute_constant(d, alpha)
    assert compute_energy(mu, nu, alpha) == approx(expected, rel=1e-4)


@seeded
@given(measures(), measures())
def test_proposition_2_ii_at_alpha_2_energy_compares_only_the_means(mu, nu):
    x, c = subtract_measures(mu, nu)
    assert compute_energy(mu, nu, 2.0) == approx(2 * np.sum((c @ x) ** 2))


@pytest.mark.slow
@seeded
@given(measures(), measures(), alphas, st.sampled_from([0.5, 3.0]))
def test_theorem_3_the_smoothed_kernel_is_a_mixture_of_gaussian_kernels(mu, nu, alpha, a):
    # (a² + r²)^s − a^2s = s / Γ(1 − s) ∫ (1 − exp(−u r²)) exp(−u a²) u^(−1 − s) du, in log u.
    x, c = subtract_measures(mu, nu)
    s, step = alpha / 2, 0.25
    u = np.exp(np.arange(-120, 8, step))
    gaussian = c @ np.expm1(-u[:, None, None] * compute_distance_matrix(x) ** 2) @ c / 2
    mixture = s / special.gamma(1 - s) * step * gaussian @ (np.exp(-u * a**2) * u**-s)
    assert squared_distance(mu, nu, kernel=Energy(alpha, a)) == approx(mixture, rel=1e-7)
    assert squared_distance(mu, nu, kernel=Gaussian((2 * u[480]) ** -0.5)) == approx(gaussian[480])
    assert gaussian.min() >= -1e-12


@seeded
@given(
    measures(), measures(), alphas, st.integers(0, 99), points(), st.sampled_from([-3, 0.01, 50])
)
def test_remark_2_energy_ignores_rotation_and_translation_and_scales_by_a_power(
    mu, nu, alpha, seed, shift, scale
):
    rotation = stats.ortho_group.rvs(3, random_state=seed)

    def compute_transformed_energy(transform):
        transformed = (
            measure(np.array([transform(x) for x in np.asarray(m.points)]), m.weights)
            for m in (mu, nu)
        )
        return compute_energy(*transformed, alpha)

    before = compute_energy(mu, nu, alpha)
    assert compute_transformed_energy(lambda x: rotation @ x) == approx(before)
    assert compute_transformed_energy(lambda x: x + shift) == approx(before)
    assert compute_transformed_energy(lambda x: scale * x) == approx(abs(scale) ** alpha * before)


@seeded
@given(kernels, in_ball, in_ball, in_ball)
def test_d_obeys_the_triangle_inequality(kernel, a, b, c):
    ab, bc, ac = (kdist.distance(*pair, kernel=kernel) for pair in [(a, b), (b, c), (a, c)])
    assert ac <= ab + bc + 1e-6


@seeded
@given(kernels, in_ball, *[measures(points(radius=0.99), size=4)] * 2, st.floats(0, 1))
def test_the_loss_is_convex_in_the_measure(kernel, mu, first, second, t):
    def create_mixture(t):
        weights = np.concatenate([t * first.weights, (1 - t) * second.weights])
        return measure(np.concatenate([first.points, second.points]), weights)

    at_t, at_1, at_0 = (squared_distance(mu, create_mixture(s), kernel=kernel) for s in (t, 1, 0))
    gap = t * (1 - t) * squared_distance(create_mixture(1), create_mixture(0), kernel=kernel)
    assert at_t == approx(t * at_1 + (1 - t) * at_0 - gap)
    assert gap >= 0


@pytest.mark.parametrize("alpha", [2.01, 3])
def test_counterexample_past_alpha_2_energy_can_be_negative(alpha):
    def compute_power(x, y):
        return jnp.sum((x - y) ** 2) ** (alpha / 2)

    ends, middle = measure([-1, 1]), measure([0])
    assert compute_signed_energy(ends, middle, compute_power) == approx(
        2 - 2 ** (alpha - 1)
    )  # below 0
    with pytest.raises(AssertionError, match="not negative definite"):
        check_kernel(compute_power)
    with pytest.raises(ValueError, match="alpha"):
        compute_energy(ends, middle, alpha)


def test_counterexample_d_squared_breaks_the_triangle_inequality():
    zero, one, both = (measure([0, 1], weights) for weights in ([1, 0], [0, 1], [1, 1]))
    assert squared_distance(zero, one) == approx(1)
    assert squared_distance(zero, both) == approx(1 / 4)
    assert squared_distance(both, one) == approx(1 / 4)


def test_counterexample_the_geodesic_distance_is_0_between_antipodal_pairs():
    first, second = ([axis, -axis] for axis in np.eye(2))
    assert squared_distance(first, second, kernel=Geodesic()) == approx(0)
    assert squared_distance(first, second) == approx(np.sqrt(2) - 1)


def test_counterexample_the_loss_is_not_convex_in_the_positions():
    mu, positions = np.array([0.0, 1.0]), np.array([[0.0, 1.0], [1.0, 0.0]])
    assert [float(squared_distance(mu, z)) for z in positions] == [approx(0)] * 2
    assert squared_distance(mu, positions.mean(axis=0)) == approx(1 / 4)


@pytest.mark.slow(keep=1)
@pytest.mark.parametrize("kernel", [Energy(), Geodesic(), Gaussian(0.5), Laplace(1.0)], ids=str)
@settings(seeded, max_examples=10)
@given(mu=in_ball, nu=in_ball)
def test_d_squared_is_a_mean_of_squares_over_projections(kernel, mu, nu):
    assume(all(np.linalg.norm(points, axis=1).min() > 1e-3 for points, _ in (mu, nu)))
    value, error = kdist.estimate(mu, nu, kernel=kernel, projections=1024)
    # The standard error omits any difference that no sampled projection detects.
    assert value == approx(squared_distance(mu, nu, kernel=kernel), abs=5 * error + 3e-3)
