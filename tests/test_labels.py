"""Both ways to draw labellings, and to score sorted scalars, on any device."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy.stats import chisquare

import kdist
from kdist._solvers.labels import Labels, draw_by_rank, draw_labels, draw_sequentially
from kdist._solvers.permutations import score_prefixes, weigh_gaps
from tests import reference


def create_labels(observed):
    sizes = np.bincount(observed)[1:]
    return Labels(jnp.uint8(observed), jnp.float32(sizes), jnp.array([0, 7], jnp.uint32))


@pytest.mark.parametrize("draw", [draw_sequentially, draw_by_rank])
def test_every_labelling_is_equally_likely_whatever_the_padding(draw):
    observed = np.array([1, 0, 1, 2, 2, 0, 2, 3, 0])
    indices = jnp.arange(12_000)
    padded = np.array(jax.jit(draw)(create_labels(observed), indices))
    drawn = np.array(jax.jit(draw)(create_labels(observed[observed > 0]), indices))
    assert (padded[:, 0] == observed).all()
    assert not padded[observed == 0].any()
    assert (padded[observed > 0] == drawn).all()
    assert (np.sort(drawn, axis=0).T == [1, 1, 2, 2, 2, 3]).all()
    counts = np.unique(drawn[:, 1:], axis=1, return_counts=True)[1]
    assert len(counts) == 60
    assert chisquare(counts).pvalue > 0.01


def test_the_parallel_scan_gives_the_statistic_of_each_labelling(rng):
    values = np.sort(rng.normal(size=50)).astype(np.float32)
    labels, indices = create_labels(np.repeat([1, 2], [20, 30])), jnp.arange(3)
    kernels = [kdist.Energy(), kdist.Laplace(0.5)]
    actual = jax.jit(score_prefixes)(weigh_gaps(kernels, jnp.asarray(values)), labels, indices)
    factor = 2 * 20 * 30 / 50
    expected = [
        [
            factor * reference.squared_distance(h, values[row == 1], values[row == 2])
            for h in kernels
        ]
        for row in np.array(draw_labels(labels, indices)).T
    ]
    np.testing.assert_allclose(actual, expected, rtol=1e-5)
