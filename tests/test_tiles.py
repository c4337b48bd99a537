"""The recomputation of a tile's cancelled rows."""

import jax.numpy as jnp
import numpy as np

import kdist
from kdist._ops.tile import Target, Tiles, prepare_table
from tests.reference import draw_cloud


def test_only_the_rows_in_use_are_recomputed(rng):
    points = draw_cloud(rng, 4, 20)
    points[1] = points[0] + 1e-4
    kernel = kdist.Energy()
    table = prepare_table(kernel, jnp.asarray(points))
    mask = jnp.array([[True, False, True, True]])
    tiles = Tiles(kernel, Target("cpu", 16), table, table, table.points[3:], mask=mask)
    edge = tiles.gather_edge(table, jnp.arange(4)[None])
    (tile,) = tiles.evaluate(edge, tiles.pair(edge, edge))
    expected = np.linalg.norm(points.astype(float) - points[0], axis=1)
    np.testing.assert_allclose(tile[0], expected, rtol=1e-5)
    assert tile[1, 0] == np.inf
