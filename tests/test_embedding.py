import jax
import numpy as np
import pytest
from scipy.sparse.csgraph import connected_components

import kdist
from kdist import embedding, linkage
from tests import reference

TEXT_KERNEL = kdist.Energy(2) + 0.5 * kdist.Gaussian(0.35)


def draw_unit_sets(rng, count, dim):
    table = rng.normal(size=(40, dim)) + 0.3
    table = (table / np.linalg.norm(table, axis=1, keepdims=True)).astype(np.float32)
    return [table[rng.choice(40, size)] for size in rng.integers(1, 9, count)]


@pytest.mark.parametrize("point_dim", [3, 60])
@pytest.mark.parametrize(
    ("terms", "offset"),
    [
        ([kdist.Energy()], 2**0.5),
        ([kdist.Energy(0.25)], 2**0.125),
        ([kdist.Energy(1.5, a=0.5)], 2.25**0.75 - 0.5**1.5),
        ([kdist.Geodesic()], np.pi / 2),
        ([kdist.Laplace(0.7)], 1),
        ([kdist.Energy(2), kdist.Gaussian(0.3)], 3),
    ],
    ids=str,
)
def test_inner_products_estimate_the_cosines(rng, terms, offset, point_dim):
    sets = draw_unit_sets(rng, 8, point_dim)
    products = offset - sum(
        np.array([[reference.compute_mean(term, x, y) for x in sets] for y in sets])
        for term in terms
    )
    expected = products / np.sqrt(np.outer(products.diagonal(), products.diagonal()))
    vectors = kdist.embed_measures(sets, sum(terms), dim=2**15)
    np.testing.assert_allclose(vectors @ vectors.T, expected, atol=0.02)


def test_a_vector_depends_on_neither_its_batch_nor_the_interface(rng, monkeypatch):
    sets = draw_unit_sets(rng, 9, 20)
    vectors = kdist.embed_measures(sets, dim=65)
    np.testing.assert_allclose(kdist.embed_measures(sets[4], dim=65), vectors[4], atol=1e-4)
    embed = jax.jit(lambda batch: kdist.embed_measures(batch, dim=65))
    np.testing.assert_allclose(embed(kdist.ragged(sets)), vectors, atol=1e-4)
    monkeypatch.setattr(embedding, "BLOCK_ENTRIES", 65 * 7)
    np.testing.assert_allclose(kdist.embed_measures(sets, dim=65), vectors, atol=1e-4)
    assert not np.allclose(kdist.embed_measures(sets, dim=65, key=1), vectors, atol=1e-2)


def test_stored_vectors_stay_comparable():
    vector = kdist.embed_measures([[0.6, 0.8], [1, 0]], TEXT_KERNEL, dim=6)
    np.testing.assert_allclose(
        vector, [0.089487, -0.885314, 0.059436, -0.149234, 0.343091, -0.254355], atol=1e-5
    )


def test_kernels_and_points_without_features_are_refused():
    with pytest.raises(ValueError, match="only for points of length 1"):
        kdist.embed_measures([[3.0, 4.0]])
    with pytest.raises(ValueError, match="kernel must be Gaussian"):
        kdist.embed_measures([[0.3, 0.4]], kdist.Poincare())
    with pytest.raises(ValueError, match="dim=1 is too small"):
        kdist.embed_measures([[0.3, 0.4]], kdist.Gaussian(1), dim=1)


@pytest.mark.slow
@pytest.mark.parametrize("tile_size", [50, 2048])
def test_components_hold_with_buckets_and_saturated_clusters(rng, monkeypatch, tile_size):
    """Dense clusters are linked by single sets, among sparse pairs that need the buckets."""
    monkeypatch.setattr(linkage, "TILE_SIZE", tile_size)
    monkeypatch.setattr(linkage, "BUCKET_COST", 0)
    monkeypatch.setattr(linkage, "SET_COST", 0)
    monkeypatch.setattr(linkage, "MISS_PROBABILITY", 1e-6)
    angles = np.append(np.repeat([0, 0.3, 0.6, 1.2], 20), [0.15, 0.45]) + rng.uniform(0, 0.005, 82)
    points = np.pad(np.stack([np.cos(angles), np.sin(angles)], axis=1), [(0, 0), (0, 30)])
    scattered = rng.normal(size=(100, 32)).repeat(2, axis=0) + rng.normal(0, 0.1, (200, 32))
    points = rng.permutation(np.vstack([points, scattered]))
    points /= np.linalg.norm(points, axis=1, keepdims=True)
    is_link = reference.compute_matrix(kdist.Energy(), points, points) <= 0.17
    count, expected = connected_components(is_link)
    batch = kdist.ragged(points.astype(np.float32)[:, None])
    labels = linkage.label_components(batch, 0.17, kdist.Energy(2), normalize=True)
    assert np.bincount(expected).max() == 62
    assert len(set(labels)) == len(set(zip(labels, expected, strict=True))) == count
