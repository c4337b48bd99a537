"""Check the public functions on a mesh of 4 devices. test_devices.py runs this in new processes."""

import sys
from unittest.mock import patch

import jax
import numpy as np
import pytest
from jax.sharding import NamedSharding, PartitionSpec

import kdist
from kdist._solvers import corpus
from tests import reference
from tests.reference import assert_within_bound, draw_cloud

ENERGY = kdist.Energy()


def check_host_input(mesh, rng):
    table = draw_cloud(rng, 300, 12)
    rows = [rng.integers(300, size=n) for n in rng.integers(1, 15, 1301)]
    batch = kdist.ragged(rows, table=table)
    values = kdist.squared_distance(batch, batch[::-1], mesh=mesh)
    matrix = kdist.pairwise(batch, mesh=mesh)
    for i in range(0, 1301, 100):
        assert_within_bound(values[i], ENERGY, table[rows[i]], table[rows[-1 - i]])
        assert_within_bound(matrix[i, 1299] ** 2, ENERGY, table[rows[i]], table[rows[1299]])
    x, y = draw_cloud(rng, 1500, 12), draw_cloud(rng, 1001, 12)
    with jax.set_mesh(mesh):
        assert_within_bound(kdist.squared_distance(x, y), ENERGY, x, y)
    np.testing.assert_allclose(kdist.estimate(x, y, mesh=mesh), kdist.estimate(x, y), rtol=1e-3)


def check_index(mesh, rng):
    sets = list(draw_cloud(rng, 160, 3).reshape(40, 4, 3))
    with patch.object(corpus, "PAGE_SIZE", 10):
        index = kdist.Index(sets, mesh=mesh)
    with jax.set_mesh(mesh):
        ids, distances = index.search(sets[0] + 0.5, 40)
    for i in 0, 13, 39:
        assert_within_bound(distances[i] ** 2, ENERGY, sets[0] + 0.5, sets[ids[i]])
    devices = {device for page in index._corpus.pages for _, device in page.device_copies}
    assert devices == set(mesh.local_devices)


def check_traced_input(mesh, rng):
    x, y = draw_cloud(rng, 2500, 3), draw_cloud(rng, 1001, 3)
    expected = jax.grad(kdist.squared_distance)(x, y)
    by_argument = jax.jit(jax.grad(lambda x: kdist.squared_distance(x, y, mesh=mesh)))
    assert "all-reduce" in by_argument.lower(x).compile().as_text()
    np.testing.assert_allclose(by_argument(x), expected, atol=1e-9)
    sharded = jax.device_put(x, NamedSharding(mesh, PartitionSpec(mesh.axis_names)))
    assert_within_bound(kdist.squared_distance(sharded, y), ENERGY, x, y)
    assert_within_bound(jax.jit(kdist.squared_distance)(sharded, y), ENERGY, x, y)
    with jax.set_mesh(mesh):
        gradient = jax.jit(jax.grad(kdist.squared_distance))(sharded, y)
        np.testing.assert_allclose(gradient, expected, atol=1e-9)
        xs = draw_cloud(rng, 701 * 30, 3).reshape(701, 30, 3)
        indices = jax.jit(lambda xs: kdist.select(xs, 2).indices)(xs)
        values, matrix = jax.jit(lambda xs: (kdist.distance(xs, y[:9]), kdist.pairwise(xs[:9])))(xs)
    assert_within_bound(np.asarray(values)[700] ** 2, ENERGY, xs[700], y[:9])
    assert_within_bound(np.asarray(matrix)[1, 8] ** 2, ENERGY, xs[1], xs[8])
    differentiate = jax.grad(lambda xs, mesh: kdist.pairwise(xs, mesh=mesh)[0].sum())
    np.testing.assert_allclose(
        *(jax.jit(differentiate, static_argnums=1)(np.asarray(xs)[:9], m) for m in (mesh, None)),
        atol=1e-6,
    )
    assert np.asarray(indices)[700].tolist() == reference.find_best_subset(ENERGY, xs[700], 2)[1]


def check_device_input(mesh, rng):
    """Arrays on several devices take the routes of an accelerator's, and never reach the host."""
    table = draw_cloud(rng, 300, 12)
    rows = [rng.integers(300, size=n) for n in rng.integers(3, 15, 270)]
    x = jax.device_put(table, NamedSharding(mesh, PartitionSpec()))
    batch, asarray = kdist.ragged(rows, table=x), np.asarray

    def refuse_points(value, *args, **kwargs):
        assert not (isinstance(value, jax.Array) and value.size >= table.size)
        return asarray(value, *args, **kwargs)

    with patch.object(np, "asarray", refuse_points):
        values, matrix = kdist.squared_distance(batch, batch[::-1]), kdist.pairwise(batch)
        matches, selection = kdist.search(batch, k=1), kdist.select(batch, 2)
        test, neighbours = kdist.two_sample_test(x, x + 0.1, permutations=99), kdist.nearest(x, x)
    results = jax.tree.leaves([values, matrix, matches, selection, test, neighbours])
    assert all(isinstance(leaf, jax.Array) for leaf in results)
    assert_within_bound(values[40], ENERGY, table[rows[40]], table[rows[-41]])
    assert_within_bound(matrix[40, 269] ** 2, ENERGY, table[rows[40]], table[rows[269]])
    np.testing.assert_array_equal(matches.indices[:, 0], np.argsort(matrix)[:, 1])
    np.testing.assert_array_equal(neighbours.indices[:, 0], range(300))
    expected = reference.find_best_subset(ENERGY, table[rows[0]], 2)[0]
    np.testing.assert_allclose([selection.squared_distance[0], test.pvalue], [expected, 0.01], 1e-4)
    with pytest.raises(ValueError, match="row 1"):
        kdist.distance(x.at[1].set(np.nan), x)


if __name__ == "__main__":
    check_name, axis_type, *cluster = sys.argv[1:]
    if cluster:
        address, rank = cluster
        jax.distributed.initialize(
            address,
            2,
            int(rank),
            coordinator_bind_address=address,
            cluster_detection_method="deactivate",
        )
    assert jax.device_count() == 4
    axes = {"hosts": 2, "cores": 2} if check_name == "check_host_input" else {"cores": 4}
    axis_types = (jax.sharding.AxisType[axis_type],) * len(axes)
    mesh = jax.make_mesh(tuple(axes.values()), tuple(axes), axis_types)
    globals()[check_name](mesh, np.random.default_rng(0))
