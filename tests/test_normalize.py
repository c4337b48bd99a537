from itertools import permutations

import jax
import numpy as np
import pytest

import kdist
from tests import reference

pytestmark = pytest.mark.usefixtures("fast_compilation")
KERNELS = [
    (kdist.Energy(), 2**0.5),
    (kdist.Energy(0.5), 2**0.25),
    (kdist.Geodesic(), np.pi / 2),
    (kdist.Gaussian(0.7), 1),
    (2 * kdist.Laplace(1.0) + kdist.Energy(), 2 + 2**0.5),
]


def draw_unit_vectors(rng, count, dim=12):
    points = rng.normal(size=(count, dim)) + 0.3
    return (points / np.linalg.norm(points, axis=1, keepdims=True)).astype(np.float32)


def compute_chord(kernel, c, x, y):
    def compute_similarity(x, y):
        return c - np.mean(kernel(x[:, None], y[None]))

    with jax.enable_x64():
        x, y = x.astype(float), y.astype(float)
        return (
            float(
                2
                - 2
                * compute_similarity(x, y)
                / (compute_similarity(x, x) * compute_similarity(y, y)) ** 0.5
            )
            ** 0.5
        )


@pytest.mark.slow(keep=2)
@pytest.mark.parametrize(("kernel", "c"), KERNELS, ids=str)
def test_normalized_distance_matches_the_chord_definition(rng, kernel, c):
    x, y = draw_unit_vectors(rng, 9), draw_unit_vectors(rng, 20)
    distance = kdist.distance(x, y, kernel=kernel, normalize=True)
    assert distance == pytest.approx(compute_chord(kernel, c, x, y), rel=1e-4)


@pytest.mark.slow
def test_every_code_path_gives_the_same_metric(rng):
    table = draw_unit_vectors(rng, 200)
    rows = [rng.integers(200, size=n) for n in rng.integers(2, 40, 70)]
    batch, tolerances = kdist.ragged(rows, table=table), {"atol": 1e-3}
    matrix = kdist.pairwise(batch, normalize=True)
    h = reference.compute_matrix(kdist.Energy(), table, table)
    k = np.array([[2**0.5 - h[np.ix_(i, j)].mean() for j in rows] for i in rows])
    expected = np.sqrt(abs(2 - 2 * k / np.sqrt(np.outer(np.diag(k), np.diag(k)))))
    np.testing.assert_allclose(matrix, expected, **tolerances)
    traced = jax.jit(lambda b: kdist.pairwise(b, normalize=True))(batch)
    np.testing.assert_allclose(traced, expected, **tolerances)
    paired = kdist.distance(batch, batch[::-1], normalize=True)
    np.testing.assert_allclose(paired, np.fliplr(expected).diagonal(), **tolerances)
    longest = int(np.argmax(batch.lengths))
    row = kdist.distance(batch, table[rows[longest]], normalize=True)
    np.testing.assert_allclose(row, expected[longest], atol=3e-3)
    result = kdist.search(batch, k=1, normalize=True)
    np.testing.assert_array_equal(result.indices[:, 0], np.argsort(expected)[:, 1])
    assert all(matrix[i, j] <= matrix[i, m] + matrix[m, j] for i, j, m in permutations(range(9), 3))


@pytest.mark.slow
def test_the_gradient_matches_finite_differences(rng):
    x, y, step = (
        0.9 * draw_unit_vectors(rng, 6),
        0.9 * draw_unit_vectors(rng, 7),
        1e-3 * draw_unit_vectors(rng, 6),
    )
    derivative = np.vdot(jax.grad(lambda x: kdist.distance(x, y, normalize=True))(x), step)
    upper, lower = (compute_chord(kdist.Energy(), 2**0.5, x + sign * step, y) for sign in (1, -1))
    assert derivative == pytest.approx((upper - lower) / 2, rel=1e-2)


def test_unsupported_kernels_and_points_outside_the_unit_ball_are_rejected(rng):
    x = draw_unit_vectors(rng, 5)
    with pytest.raises(ValueError, match="normalize=True needs a Gaussian"):
        kdist.distance(x / 2, x / 3, kernel=kdist.Poincare(), normalize=True)
    with pytest.raises(ValueError, match=r"nu has .* length 1 or less.*row 0"):
        kdist.distance(x, 2 * x, normalize=True)
    padded = kdist.measure(np.vstack([x, 9 * x]), np.arange(10) < 5)
    assert kdist.distance(x, padded, normalize=True) < 1e-3
    distances = jax.jit(lambda y: kdist.distance(x, y, normalize=True))(np.stack([-x, 2 * x]))
    assert np.isnan(distances).tolist() == [False, True]
