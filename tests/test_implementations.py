"""One suite for every implementation of the op, against float64.

On a GPU it covers every combination of kernel and dimension. Elsewhere the fused kernel runs in
Pallas's interpreter, which is slow, so each kernel takes one dimension.
"""

from dataclasses import dataclass
from functools import partial
from itertools import product

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import kdist
from kdist._ops.matvec import Share, compute_matvec, compute_means
from kdist._ops.segments import Layout, Segments
from tests import reference
from tests.reference import KERNELS, assert_within_bound, create_hard_cases, draw_cloud

ENERGY, GEODESIC = kdist.Energy(), kdist.Geodesic()
HAS_GPU = jax.default_backend() == "gpu"
pytestmark = pytest.mark.usefixtures("implementation")

SHORT_CASES = [*zip(KERNELS, [50, 200, 3, 3, 100, 9, 20], strict=True), (GEODESIC, 20)]
LONG_CASES = [(ENERGY, 12)]
if HAS_GPU:
    SHORT_CASES = [*product(KERNELS, [3, 50, 384]), (ENERGY, 100), (ENERGY, 4096)]
    LONG_CASES = [*product([ENERGY, KERNELS[1], GEODESIC, KERNELS[4]], [2, 64, 1024])]
    LONG_CASES += [(ENERGY, 4096)]


def get_cases(kernel, length, dim):
    cases = create_hard_cases(np.random.default_rng(length + dim), length, dim)
    if kernel == kdist.Poincare():
        del cases["far from the origin"]
    return cases


def assert_gradient(actual, kernel, x, y, name):
    """Compare the gradient of d² in x, relative to the mean size of the terms in each row."""
    if kernel == GEODESIC and name in ("one rounding apart", "near the boundary"):
        return  # float32 does not resolve the direction between vectors that are so nearly parallel
    for start in range(0, len(x), max(len(x) // 2, 12)):
        rows = slice(start, start + 12)
        cross, within = (reference.compute_gradients(kernel, x[rows], z) for z in (y, x))
        expected = (cross.mean(axis=1) - within.mean(axis=1)) / len(x)
        sizes = sum(np.linalg.norm(terms, axis=2).mean(axis=1) for terms in (cross, within))
        errors = np.linalg.norm(actual[rows] - expected, axis=1) * len(x)
        assert (errors <= (1e-2 if kernel == GEODESIC else 1e-4) * sizes + 1e-9).all(), name


@pytest.mark.parametrize(("kernel", "dim"), SHORT_CASES)
@pytest.mark.slow(keep=2)
def test_hard_cases_in_a_ragged_batch(kernel, dim):
    cases = get_cases(kernel, 12, dim) | {"long": get_cases(kernel, 50, dim)["tight clusters"]}
    mus, nus = map(kdist.ragged, zip(*cases.values(), strict=True))

    def compute_loss(table):
        values = kdist.squared_distance(mus.with_table(table), nus, kernel=kernel)
        return values.sum(), values

    values = kdist.squared_distance(mus, nus, kernel=kernel)
    gradient, traced_values = jax.device_get(
        jax.jit(jax.grad(compute_loss, has_aux=True))(mus.table)
    )
    for index, (name, (x, y)) in enumerate(cases.items()):
        assert_within_bound(values[index], kernel, x, y)
        assert_within_bound(traced_values[index], kernel, x, y)
        if traced_values[index] > 0:  # else d² is clamped, and so is its gradient
            assert_gradient(gradient[mus.starts[index] :][: len(x)], kernel, x, y, name)


@pytest.mark.parametrize(("kernel", "dim"), LONG_CASES)
@pytest.mark.slow(keep=1)
def test_hard_cases_in_long_sets(kernel, dim):
    cases = get_cases(kernel, 600 if HAS_GPU else 260, dim)
    compute = jax.jit(jax.value_and_grad(partial(kdist.squared_distance, kernel=kernel)))
    for name in cases if HAS_GPU else ("nearly equal", "loose clusters"):
        x, y = cases[name]
        value, gradient = jax.device_get(compute(x, y))
        assert_within_bound(value, kernel, x, y)
        if value > 0:
            assert_gradient(gradient, kernel, x, y, name)


@pytest.mark.skipif(not HAS_GPU, reason="tensor core rounding requires a GPU")
@pytest.mark.parametrize("dim", [16, 64, 768, 4096])
@pytest.mark.parametrize("kernel", [ENERGY, kdist.Energy(2.0), kdist.Gaussian(0.2)])
def test_tensor_cores_keep_the_bound_at_every_distance_from_the_centre(rng, kernel, dim):
    """A low-weight first point offsets the centre, which biases the other points' products."""
    radii = np.geomspace(0.01, 3, 64)[:, None, None]
    points = np.float32(
        draw_cloud(rng, 1, dim) + radii * draw_cloud(rng, 64 * 16, dim).reshape(64, 16, dim)
    )
    points[:, 0], weights = 0, np.r_[1e-9, np.ones(7)]
    values = kdist.squared_distance(
        kdist.measure(points[:, :8], weights), points[:, 8:], kernel=kernel
    )
    for value, item in zip(values, points, strict=True):
        assert_within_bound(value, kernel, item[:8], item[8:], weights)


def test_several_columns_of_weights_in_shares_of_limited_memory(rng):
    table, lengths = draw_cloud(rng, 90, 70), np.int32([[70, 1, 130, 9], [3, 80, 66, 1]])
    rows, weights = rng.integers(90, size=(2, 256), dtype=np.int32), rng.normal(size=(256, 3))
    x, y = (
        Segments(
            table,
            row_indices,
            np.float32(weights),
            Layout(np.cumsum(n, dtype=n.dtype) - n, n, 256, 130),
        )
        for row_indices, n in zip(rows, lengths, strict=True)
    )
    with kdist.memory_limit(2**18):
        multiply = jax.jit(compute_matvec)
        sums = sum(multiply(ENERGY, x, y, Share(index, 2)) for index in range(2))
    ids = [
        np.repeat([0, 1, 2, 3, label], [*n, 256 - n.sum()])
        for n, label in zip(lengths, (4, 5), strict=True)
    ]
    h = reference.compute_matrix(ENERGY, table[rows[0]], table[rows[1]]) * (
        ids[0][:, None] == ids[1]
    )
    np.testing.assert_allclose(sums, h @ weights, atol=2e-5)


def test_a_weighted_batch_in_several_launches(rng):
    table = draw_cloud(rng, 50, 130)
    sets = [[rng.integers(50, size=n) for n in rng.integers(2, 16, 20)] for _ in range(2)]
    weights = [rng.random(len(rows)) for rows in sets[0]]
    mus, nus = kdist.ragged(sets[0], weights, table=table), kdist.ragged(sets[1], table=table)
    with kdist.memory_limit(2**18):
        values = jax.jit(partial(kdist.squared_distance, unbiased=True))(mus, nus)
    for value, x, y, a in zip(values, *sets, weights, strict=True):
        assert_within_bound(value, ENERGY, table[x], table[y], a, unbiased=True)


def test_symmetric_means_count_each_tile_once(rng):
    """The segments have odd and even numbers of blocks, with full and partial last ones."""
    lengths = np.int32([1, 32, 33, 64, 96, 97, 150, 192])
    starts, size = np.cumsum(lengths, dtype=np.int32) - lengths, int(lengths.sum())
    table, weights = draw_cloud(rng, size, 3), rng.random((size, 1), np.float32)
    sets = Segments(
        table, np.arange(size, dtype=np.int32), weights, Layout(starts, lengths, size, 192)
    )
    with kdist.memory_limit(2**18):
        compute = jax.jit(compute_means)
        means = sum(compute(ENERGY, sets, None, Share(index, 2)) for index in range(2))
    parts = zip(np.split(table, starts[1:]), np.split(weights[:, 0], starts[1:]), strict=True)
    expected = [a @ reference.compute_matrix(ENERGY, x, x) @ a for x, a in parts]
    np.testing.assert_allclose(means[:, 0, 0], expected, rtol=1e-5)


def test_few_rows_against_many_columns(rng):
    """The fused kernel divides the columns into parts, of which the last is empty."""
    x, points = draw_cloud(rng, 570, 12), draw_cloud(rng, 5, 12)
    points[0], points[1] = x[0], x[-1] + 1e-3
    compute = jax.value_and_grad(lambda points: kdist.potential(x, points).sum())
    value, gradient = jax.jit(compute)(points)
    assert value == pytest.approx(reference.compute_matrix(ENERGY, x, points).mean(0).sum(), 1e-6)
    expected = reference.compute_gradients(ENERGY, points, x).mean(axis=1)
    np.testing.assert_allclose(gradient, expected, atol=1e-6)


@dataclass(frozen=True)
class Mixture(kdist.Radial):
    """A user's kernel with an array parameter, and operations that Mosaic GPU lacks."""

    scales: jax.Array
    power: float

    def profile(self, r2, xp=jnp):
        terms = xp.log1p(r2[..., None] ** self.power / self.scales).sum(axis=-1)
        return terms + xp.tanh(r2) - xp.expm1(-r2) + xp.arcsinh(xp.sqrt(r2)) - 1


def test_a_users_kernel_with_traced_parameters(rng):
    x, y = draw_cloud(rng, 20, 12), draw_cloud(rng, 15, 12)
    y[0], y[1] = x[0], x[1] + 1e-3

    def compute_reference(parameters):
        kernel = Mixture(parameters[:2], parameters[2])
        return reference.squared_distance(
            lambda p, q: kernel.profile(((p - q) ** 2).sum(), np), x, y
        )

    def compute(parameters):
        return kdist.squared_distance(x, y, kernel=Mixture(parameters[:2], parameters[2]))

    parameters = np.array([0.3, 4, 0.8])
    value, gradient = jax.jit(jax.value_and_grad(compute))(parameters)
    assert value == pytest.approx(compute_reference(parameters), abs=1e-5)
    steps = 1e-6 * np.eye(3)
    expected = [
        compute_reference(parameters + h) - compute_reference(parameters - h) for h in steps
    ]
    np.testing.assert_allclose(gradient, np.array(expected) / 2e-6, rtol=1e-3, atol=1e-6)


@pytest.mark.slow
def test_the_gradient_of_potentials_under_vmap(rng):
    sets, points = draw_cloud(rng, 30, 12).reshape(3, 10, 12), draw_cloud(rng, 7, 12)
    factors = rng.normal(size=7).astype(np.float32)
    compute = jax.value_and_grad(lambda x, y: (kdist.potential(x, y) * factors).sum(), (0, 1))
    values, gradients = jax.jit(jax.vmap(compute, (0, None)))(sets, points)
    for x, value, x_gradient, points_gradient in zip(sets, values, *gradients, strict=True):
        terms = reference.compute_gradients(ENERGY, x, points) * factors[:, None] / 10
        assert value == pytest.approx(
            reference.compute_matrix(ENERGY, x, points).mean(0) @ factors, abs=1e-5
        )
        np.testing.assert_allclose(x_gradient, terms.sum(axis=1), atol=1e-5)
        np.testing.assert_allclose(points_gradient, -terms.sum(axis=0), atol=1e-5)
