"""The public functions under jit, vmap and grad."""

import subprocess
import sys
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import kdist
from tests import reference
from tests.reference import KERNELS, draw_cloud

pytestmark = pytest.mark.usefixtures("fast_compilation")


def compute_finite_difference(function, point, direction, step=1e-6):
    point = np.asarray(point, float)
    return (function(point + step * direction) - function(point - step * direction)) / (2 * step)


def compute_smooth_manhattan(x, y):
    return ((1 + (x - y) ** 2) ** 0.5).sum()


@pytest.mark.parametrize("kernel", [*KERNELS, compute_smooth_manhattan])
@pytest.mark.parametrize("dim", [2, 12])
@pytest.mark.slow(keep=3)
def test_gradients_match_finite_differences(rng, kernel, dim):
    x, y, a = draw_cloud(rng, 7, dim), draw_cloud(rng, 5, dim), rng.random(7).astype("f")

    def compute_loss(x, y, a):
        return kdist.squared_distance(kdist.measure(x, a), y, kernel=kernel)

    differentiate = jax.jit(jax.value_and_grad(compute_loss, (0, 1, 2)))
    value, gradients = differentiate(x, y, a)
    assert value == pytest.approx(reference.squared_distance(kernel, x, y, a), abs=2e-6)
    for i, gradient in enumerate(gradients):

        def compute_reference(z, i=i):
            return reference.squared_distance(kernel, *[x, y, a][:i], z, *[x, y, a][i + 1 :])

        direction = rng.normal(size=gradient.shape)
        expected = compute_finite_difference(compute_reference, [x, y, a][i], direction)
        assert np.vdot(gradient, direction) == pytest.approx(expected, rel=1e-3, abs=1e-5)

    x[1] = x[0]
    y[:2] = x[:2]
    assert all(np.isfinite(gradient).all() for gradient in differentiate(x, y, a)[1])


@pytest.mark.parametrize(("size", "dim"), [(1300, 1), (1300, 3), (1300, 10)])
@pytest.mark.slow(keep=1)
def test_gradient_over_many_tiles_with_ties_and_tight_clusters(rng, size, dim):
    x, y = draw_cloud(rng, size, dim), draw_cloud(rng, size - 100, dim)
    x[:40] = x[0] + 1e-5 * x[40:80]
    y[:30] = x[100:130]

    def compute_gradient_term(z):
        r = reference.compute_matrix(kdist.Energy(), x, z)
        w = 1 / np.where(r == 0, np.inf, r)
        return (x * w.sum(1, keepdims=True) - w @ z) / len(z) / size

    gradient = jax.grad(kdist.squared_distance)(x, y)
    np.testing.assert_allclose(
        gradient, compute_gradient_term(y) - compute_gradient_term(x), atol=1e-5 / size
    )


def test_the_distance_of_a_set_to_itself_has_a_finite_gradient(rng):
    x = draw_cloud(rng, 6, 12)[[0, 1, 1, 2, 3, 4]]
    value, gradient = jax.value_and_grad(kdist.distance)(x, x[::-1])
    assert 0 <= value < 3e-3
    assert np.isfinite(gradient).all()


def test_a_row_of_nan_with_weight_0_changes_nothing(rng):
    x, y = draw_cloud(rng, 5, 12), draw_cloud(rng, 4, 12)
    padded, weights = np.vstack([np.full((1, 12), np.nan, "f"), x]), np.r_[0, np.ones(5)]

    def compute_loss(points):
        return kdist.squared_distance(kdist.measure(points, weights), y)

    value, gradient = jax.value_and_grad(compute_loss)(padded)
    expected = jax.value_and_grad(kdist.squared_distance)(x, y)
    np.testing.assert_allclose([value, compute_loss(padded)], expected[0], rtol=1e-5)
    np.testing.assert_allclose(gradient, np.vstack([np.zeros(12), expected[1]]), atol=1e-7)


@pytest.mark.slow(keep=1)
@pytest.mark.parametrize(
    "create_kernel", [kdist.Gaussian, kdist.Energy, lambda s: lambda x, y: s * s * abs(x - y).sum()]
)
def test_gradient_of_a_kernels_parameter(rng, create_kernel):
    x, y = draw_cloud(rng, 7, 12), draw_cloud(rng, 5, 12)
    gradient = jax.grad(lambda s: kdist.squared_distance(x, y, kernel=create_kernel(s)))(0.8)
    expected = compute_finite_difference(
        lambda s: reference.squared_distance(create_kernel(s), x, y), 0.8, 1
    )
    assert gradient == pytest.approx(expected, rel=1e-3)


def test_forward_mode_and_second_derivatives(rng):
    x, y, direction = draw_cloud(rng, 4, 10), draw_cloud(rng, 5, 10), draw_cloud(rng, 4, 10)
    compute_loss = partial(kdist.squared_distance, nu=y, kernel=kdist.Gaussian(1.0))
    compute_reference = partial(reference.squared_distance, kdist.Gaussian(1.0), y=y)
    assert jax.jvp(compute_loss, (x,), (direction,))[1] == pytest.approx(
        compute_finite_difference(compute_reference, x, direction), 1e-3
    )
    curvature = np.vdot(jax.jvp(jax.grad(compute_loss), (x,), (direction,))[1], direction)
    expected = compute_finite_difference(
        lambda z: compute_finite_difference(compute_reference, z, direction, 1e-4),
        x,
        direction,
        1e-4,
    )
    assert curvature == pytest.approx(expected, rel=1e-3)


@pytest.mark.parametrize(
    "function",
    [
        lambda x, y, kernel: kdist.squared_distance(x, y, kernel=kernel),
        lambda x, y, kernel: kdist.potential(x, y, kernel=kernel).sum(),
        lambda x, y, kernel: (kdist.pairwise(x[None], y[None], kernel=kernel) ** 2).sum(),
    ],
    ids=["squared_distance", "potential", "pairwise"],
)
@pytest.mark.slow
def test_every_mode_of_differentiation_agrees(rng, function):
    x, y, direction = draw_cloud(rng, 4, 10), draw_cloud(rng, 5, 10), draw_cloud(rng, 4, 10)

    def compute(step):
        return function(x + step * direction, y, kdist.Gaussian(1 + step))

    modes = jax.jacfwd(compute), jax.grad(compute)
    modes += jax.jacfwd(modes[1]), jax.grad(modes[1])
    actual = jax.jit(lambda step: [mode(step) for mode in modes])(0.0)
    with jax.enable_x64():
        x, y = x.astype(float), y.astype(float)
        low, middle, high = map(compute, (-1e-4, 0.0, 1e-4))
    expected = [(high - low) / 2e-4] * 2 + [(high - 2 * middle + low) / 1e-8] * 2
    np.testing.assert_allclose(actual, expected, rtol=1e-3)


@pytest.mark.parametrize(
    "function",
    [
        kdist.squared_distance,
        lambda x, y: kdist.pairwise(x[:, None], y[None]).sum() + kdist.potential(x, y).sum(),
    ],
    ids=["squared_distance", "pairwise and potential"],
)
@pytest.mark.slow(keep=1)
def test_inside_a_users_shard_map(rng, function):
    x, y = draw_cloud(rng, 7, 12), draw_cloud(rng, 5, 12)
    mesh = jax.make_mesh((1,), ("data",), (jax.sharding.AxisType.Auto,))

    @jax.shard_map(mesh=mesh, in_specs=jax.P("data"), out_specs=jax.P())
    def compute_loss(x):
        return jax.lax.pmean(function(x, y), "data")

    expected = jax.jit(jax.grad(function))(x, y)
    np.testing.assert_allclose(jax.jit(jax.grad(compute_loss))(x), expected, atol=1e-6)


def test_gradient_of_the_potential(rng):
    x, y = draw_cloud(rng, 7, 12), draw_cloud(rng, 5, 12)
    gradients = jax.grad(lambda x, y: kdist.potential(x, y).mean(), (0, 1))(x, y)
    dx, dy = rng.normal(size=x.shape), rng.normal(size=y.shape)
    expected = compute_finite_difference(
        lambda t: reference.compute_mean(kdist.Energy(), x + t * dx, y + t * dy), 0, 1
    )
    assert np.vdot(gradients[0], dx) + np.vdot(gradients[1], dy) == pytest.approx(expected, 1e-3)


@pytest.mark.slow
def test_select_under_vmap_and_grad(rng):
    xs = np.stack([draw_cloud(rng, 9, 12) for _ in range(3)])
    result = jax.vmap(partial(kdist.select, k=3))(xs)
    np.testing.assert_array_equal(result.indices, kdist.select(xs, 3).indices)
    gradient = jax.grad(lambda x: kdist.select(x, 3).squared_distance)(xs[0])
    expected = jax.grad(lambda x: kdist.squared_distance(x, x[result.indices[0]]))(xs[0])
    np.testing.assert_allclose(gradient, expected, atol=1e-6)


def test_batch_axes_broadcast_identically_on_host_under_jit_and_under_vmap(rng):
    xs, ys = (
        draw_cloud(rng, 30, 12).reshape(2, 1, 15, 12),
        draw_cloud(rng, 12, 12).reshape(3, 4, 12),
    )
    expected = [[reference.squared_distance(kdist.Energy(), x[0], y) for y in ys] for x in xs]
    mapped = jax.vmap(jax.vmap(kdist.squared_distance, (None, 0)), (0, None))
    for value in (
        kdist.squared_distance(xs, ys),
        jax.jit(kdist.squared_distance)(xs, ys),
        mapped(xs[:, 0], ys),
    ):
        np.testing.assert_allclose(value, expected, atol=1e-6)


def test_constants_inside_jit():
    assert jax.jit(lambda t: t * kdist.distance([0.0], [4.0]))(3.0) == 6


def test_strict_promotion(rng):
    x, y = jnp.asarray(draw_cloud(rng, 7, 12)), jnp.asarray(draw_cloud(rng, 5, 12))
    with jax.numpy_dtype_promotion("strict"), jax.numpy_rank_promotion("raise"):
        assert np.isfinite(jax.jit(jax.grad(kdist.distance))(x, y)).all()


@pytest.mark.slow(keep=1)
@pytest.mark.parametrize("kernel", [kdist.Energy(), compute_smooth_manhattan])
def test_memory_with_gradient_is_linear(kernel):
    def measure_temporary_bytes(size):
        points = jax.ShapeDtypeStruct((size, 16), jnp.float32)
        compute_loss = jax.value_and_grad(partial(kdist.squared_distance, kernel=kernel))
        return (
            jax.jit(compute_loss)
            .lower(points, points)
            .compile()
            .memory_analysis()
            .temp_size_in_bytes
        )

    assert measure_temporary_bytes(100_000) < 2**28 + (jax.default_backend() != "cpu") * 2**33


def test_distinct_kernels_have_distinct_jit_cache_keys():
    """JAX keys its programs on tree structures, and resolves hash collisions with `==`."""
    kernels = [
        kdist.Energy(),
        kdist.Energy(0.5),
        kdist.Energy(np.float32(0.7), 0.0),
        kdist.Energy(1.0, np.float32(0.7)),
        kdist.Gaussian(0.7),
        kdist.Laplace(0.7),
        kdist.Geodesic(),
        kdist.Poincare(),
    ]
    trees = [jax.tree.structure(kernel) for kernel in kernels]
    assert [trees.count(tree) for tree in trees] == [1] * len(kernels)


def test_vmap_over_a_kernel_parameter(rng):
    x, y, scales = draw_cloud(rng, 4, 12), draw_cloud(rng, 5, 12), np.linspace(0.5, 2, 8, dtype="f")

    def compute(scale):
        kernel = kdist.Gaussian(scale)
        selection = kdist.select(x, 1, kernel=kernel)
        return kdist.squared_distance(x, y, kernel=kernel), selection.squared_distance

    expected = [
        (reference.squared_distance(kernel, x, y), reference.find_best_subset(kernel, x, 1)[0])
        for kernel in map(kdist.Gaussian, scales)
    ]
    np.testing.assert_allclose(np.transpose(jax.vmap(compute)(scales)), expected, atol=1e-5)


def test_a_function_that_first_imports_kdist_inside_jit_is_traced_once():
    script = """
import jax, kdist
traces = []
function = jax.jit(lambda x: traces.append(x) or kdist.distance(x, x + 1))
for _ in range(2):
    function(jax.numpy.ones((3, 2)))
assert len(traces) == 1
"""
    subprocess.run([sys.executable, "-c", script], check=True)


@pytest.mark.parametrize("step", [0, 0.5], ids=["distinct", "tied"])
def test_the_gradient_of_a_kernel_function_is_0_at_its_kinks(rng, step):
    x, y = (np.round(z / step) * step if step else z for z in rng.normal(size=(2, 6, 3)))

    def compute_manhattan(u, v):
        return abs(u - v).sum()

    gradient = jax.jit(jax.grad(partial(kdist.squared_distance, kernel=compute_manhattan)))(x, y)
    expected = (np.sign(x[:, None] - y[None]) - np.sign(x[:, None] - x[None])).mean(axis=1) / 6
    np.testing.assert_allclose(gradient, expected, atol=1e-6)
