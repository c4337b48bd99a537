import jax
import numpy as np
import optax
import pytest
from sklearn.cluster import KMeans

import kdist
from tests import reference
from tests.reference import assert_within_bound, draw_cloud

ENERGY = kdist.Energy()


def compute_euclidean(x, y):
    """Return |x − y|. Its gradient is NaN at x = y, where each Dirac is initialized."""
    return ((x - y) ** 2).sum() ** 0.5


@pytest.mark.slow
def test_alice_reaches_the_best_known_distances(alice):
    batch = kdist.ragged([sentence["points"] for sentence in alice])
    result = kdist.compress(batch, 3)
    best = np.mean([sentence["energy"]["best_free_distance_found"] for sentence in alice])
    assert np.sqrt(result.squared_distance).mean() <= 1.01 * best
    for sentence, points, value in zip(alice, result.points, result.squared_distance, strict=True):
        assert_within_bound(value, ENERGY, sentence["points"], points)
    single_result = kdist.compress(alice[4]["points"], 3)
    assert single_result.squared_distance == pytest.approx(result.squared_distance[4], rel=2e-3)


@pytest.mark.slow
@pytest.mark.parametrize(
    "kernel", [kdist.Geodesic(), kdist.Gaussian(0.7), kdist.Poincare(), compute_euclidean]
)
def test_every_kernel_improves_on_the_selection(rng, kernel):
    x = draw_cloud(rng, 25, 12)
    result = kdist.compress(x, 3, kernel=kernel)
    assert result.losses[0] == pytest.approx(reference.find_best_subset(kernel, x, 3)[0], abs=1e-5)
    assert result.squared_distance == result.losses.min() < 0.95 * result.losses[0]
    assert_within_bound(result.squared_distance, kernel, x, result.points)
    norms = np.linalg.norm(result.points, axis=1)
    if kernel == kdist.Geodesic():
        np.testing.assert_allclose(norms, 1, rtol=1e-6)
    if kernel == kdist.Poincare():
        assert (norms < 1).all()


@pytest.mark.parametrize("spread", [1.0, 1e-3])
@pytest.mark.slow
def test_the_result_is_exact_when_diracs_converge_to_data_points(rng, spread):
    """The steps tolerate the rounding of a Gram matrix only where it is small beside a cell."""
    centres = np.repeat(rng.normal(size=(6, 3, 50)), 4, axis=1)
    batch = (centres + spread * rng.normal(size=centres.shape)).astype(np.float32)
    result = kdist.compress(batch, 6)
    assert (result.squared_distance < 0.99 * result.losses[:, 0]).all()
    for x, points, value in zip(batch, result.points, result.squared_distance, strict=True):
        assert_within_bound(value, ENERGY, x, points)


@pytest.mark.slow
def test_compress_is_equivariant_to_scale_and_translation(rng):
    x = rng.normal(size=(30, 4))
    expected = kdist.compress(x, 4).squared_distance
    for factor, shift in ((1e-9, 0), (1e9, 0), (1, 1e9)):
        result = kdist.compress(x * factor + shift, 4)
        assert result.squared_distance / factor == pytest.approx(expected, rel=1e-3)
        assert_within_bound(result.squared_distance, ENERGY, x * factor + shift, result.points)


def test_a_sampled_source_reaches_the_quantiles():
    """On the line the optimum is known: the Diracs are the quantiles (2i − 1) / 2k."""
    x = np.linspace(0, 1, 17_000, dtype="f") ** 2
    result = kdist.compress(x, 4)
    np.testing.assert_allclose(
        np.sort(result.points[:, 0]), (np.arange(1, 8, 2) / 8) ** 2, atol=0.01
    )


@pytest.mark.slow(keep=1)
@pytest.mark.parametrize("optimizer", [optax.adam(0.1), optax.lbfgs()], ids=["adam", "lbfgs"])
def test_a_custom_optimizer_and_init(rng, optimizer):
    x, init, kernel = draw_cloud(rng, 30, 3), draw_cloud(rng, 3, 3), kdist.Gaussian(0.7)
    result = kdist.compress(x, 3, kernel=kernel, optimizer=optimizer, init=init, steps=150)
    assert result.losses.shape == (151,)
    assert_within_bound(result.losses[0], kernel, x, init)
    assert_within_bound(result.squared_distance, kernel, x, result.points)
    assert result.squared_distance < reference.find_best_subset(kernel, x, 3)[0]


@pytest.mark.slow
def test_a_diverging_optimizer_returns_the_initial_points(rng):
    x = draw_cloud(rng, 12, 3)
    result = kdist.compress(x, 2, optimizer=optax.sgd(1e30))
    np.testing.assert_array_equal(result.points, x[reference.find_best_subset(ENERGY, x, 2)[1]])


def test_fitted_weights_lie_on_the_simplex_and_reduce_the_loss(rng):
    x = np.vstack([draw_cloud(rng, 27, 3) * 0.1, draw_cloud(rng, 3, 3) * 0.1 + 5])
    result = kdist.compress(x, 2, fit_weights=True, init=x[[0, -1]])
    np.testing.assert_allclose(result.weights, [0.9, 0.1], atol=0.01)
    assert result.weights.sum() == pytest.approx(1)
    assert_within_bound(result.squared_distance, ENERGY, x, result.points, b=result.weights)
    x = np.random.default_rng(1).normal(size=(30, 3)).astype("f")
    fitted = kdist.compress(x, 4, fit_weights=True)
    assert fitted.squared_distance < 0.97 * fitted.losses[0]


def test_fewer_points_than_diracs():
    result = kdist.compress(np.float32([0, 0, 0, 1]), 3)
    np.testing.assert_allclose(result.weights, [0.75, 0.25, 0])
    assert result.points[:2, 0].tolist() == [0, 1]
    assert result.squared_distance == 0


def test_compress_under_jit_and_grad(rng):
    x = draw_cloud(rng, 12, 3)

    def compute_loss(x):
        result = kdist.compress(x, 2)
        return result.squared_distance, result.points

    gradient, points = jax.jit(jax.grad(compute_loss, has_aux=True))(x)
    np.testing.assert_allclose(gradient, jax.grad(kdist.squared_distance)(x, points), atol=1e-6)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"k": 0}, "k must be"),
        ({"k": 2, "steps": 0}, "steps must be"),
        ({"k": 2, "init": [0, 1, 2]}, "init must have k=2"),
        ({"k": 2, "optimizer": optax.adam}, "optimizer must be"),
        ({"k": 2, "key": "seed"}, "key must be"),
    ],
)
def test_invalid_arguments_raise(arguments, message):
    with pytest.raises(ValueError, match=message):
        kdist.compress([0.0, 1.0, 2.0], **arguments)


def test_kmeans_matches_scikit_learns_inertia(rng):
    sets = [draw_cloud(rng, n, 12) for n in rng.integers(6, 29, 150)]
    result = kdist.kmeans(kdist.ragged(sets), 3)
    sklearn_inertias = [
        KMeans(3, random_state=i).fit(x).inertia_ / len(x) for i, x in enumerate(sets)
    ]
    assert result.inertia.mean() <= 1.01 * np.mean(sklearn_inertias)
    squared_distances = reference.compute_matrix(kdist.Energy(2), sets[0], result.points[0])
    assert result.inertia[0] == pytest.approx(squared_distances.min(1).mean(), rel=1e-5)
    np.testing.assert_allclose(
        result.weights[0], np.bincount(squared_distances.argmin(1)) / len(sets[0]), 1e-5
    )


def test_kmeans_finds_many_weighted_clusters(rng):
    centres, labels = 10 * rng.normal(size=(8, 12)), rng.integers(8, size=2000)
    x, a = np.float32(centres[labels] + 0.1 * rng.normal(size=(2000, 12))), rng.random(2000)
    result = kdist.kmeans(kdist.measure(x, a), 8, key=jax.random.key(3))
    means = np.array([np.average(x[labels == i], 0, a[labels == i]) for i in range(8)])
    assert reference.compute_matrix(ENERGY, means, result.points).min(1).max() < 1e-4


def test_geodesic_kmeans_averages_angles():
    angles = np.array([0, 0.1, 1.1, 3.0, 3.2])
    x = np.c_[np.cos(angles), np.sin(angles)] * np.arange(1, 6)[:, None]
    result = kdist.kmeans(x, 2, geodesic=True)
    centres = np.arctan2(result.points[:, 1], result.points[:, 0])
    np.testing.assert_allclose(np.sort(centres), [0.4, 3.1], atol=1e-4)


def test_kmeans_gives_weight_0_to_empty_clusters():
    result = kdist.kmeans([1.0, 1.0, 5.0], 3)
    assert sorted(result.weights) == pytest.approx([0, 1 / 3, 2 / 3])
    assert result.inertia == 0


@pytest.mark.slow
def test_early_stopping_ends_oscillation_at_nondifferentiable_points(alice):
    sets = [sentence["points"][:11] for sentence in alice if len(sentence["points"]) >= 11]
    losses = kdist.compress(kdist.ragged(sets), 10).losses
    assert (losses[:, 100] == losses[:, -1]).all()


@pytest.mark.slow
def test_a_large_float64_set(rng):
    x = rng.normal(size=(1000, 10))
    result = kdist.compress(x, 10)
    assert result.squared_distance < result.losses[0]
    assert_within_bound(result.squared_distance, ENERGY, x, result.points)
