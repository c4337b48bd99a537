from dataclasses import astuple
from itertools import combinations

import chex
import jax
import numpy as np
import pytest
import scipy.stats
from sklearn.datasets import load_iris

import kdist
from tests import reference
from tests.reference import draw_cloud


def test_the_statistic_from_dcors_docs():
    x, y = np.arange(1, 17).reshape(4, 4), [[1, 0, 0, 1], [0, 1, 1, 1], [1, 1, 1, 1]]
    assert kdist.two_sample_test(x, y).statistic == pytest.approx(35.2766733, rel=1e-6)


def test_iris_as_in_the_docs_of_rs_energy():
    iris = load_iris()
    joint_result = kdist.two_sample_test(*iris.data.reshape(3, 50, 4))
    assert astuple(joint_result)[:2] == pytest.approx((357.71, 0.001), abs=5e-3, rel=0)
    pairs = kdist.compare_groups(iris.data, iris.target_names[iris.target])
    assert [pair[:2] for pair in pairs] == list(combinations(iris.target_names, 2))
    assert [p.statistic for p in pairs] == pytest.approx([123.55381, 195.30396, 38.85415], rel=1e-6)
    assert [p.adjusted_pvalue for p in pairs] == pytest.approx([0.003] * 3)
    expected = reference.squared_distance(kdist.Energy(), iris.data[:50], iris.data[50:100])
    assert pairs[0].distance == pytest.approx(expected**0.5, rel=1e-6)


def test_each_group_against_a_control(rng):
    points = rng.normal(size=90) + np.repeat([0, 0, 2], 30)
    unshifted, shifted = kdist.compare_groups(points, np.repeat([7, 0, 9], 30), control=0)
    assert (unshifted[:2], shifted[:2]) == ((0, 7), (0, 9))
    assert unshifted.adjusted_pvalue == unshifted.pvalue > 0.05
    assert shifted.adjusted_pvalue == 2 * shifted.pvalue == 0.002


def test_unequal_groups_over_many_tiles(rng):
    samples, kernel = [draw_cloud(rng, n, 12) for n in (700, 30, 411)], kdist.Gaussian(0.5)
    expected = sum(
        2 * reference.squared_distance(kernel, x, y) / (1 / len(x) + 1 / len(y))
        for x, y in combinations(samples, 2)
    )
    result = kdist.two_sample_test(*samples, kernel=kernel, permutations=19)
    assert result.statistic == pytest.approx(expected, rel=1e-4)


@pytest.mark.parametrize("sizes", [(12, 17), (8, 9, 13)])
def test_pvalues_are_uniform_under_the_null(rng, sizes):
    pvalues = [
        kdist.two_sample_test(
            *(draw_cloud(rng, n, 3) for n in sizes), permutations=199, key=key
        ).pvalue
        for key in range(300)
    ]
    assert scipy.stats.kstest(pvalues, "uniform").pvalue > 0.01


def test_tied_permutation_statistics_count_toward_the_pvalue():
    """On binary data the test is Fisher's exact test, and nearly every statistic is tied."""
    x, y = np.repeat([0.1, 0.7], [120, 80]), np.repeat([0.1, 0.7], [110, 90])
    exact = scipy.stats.fisher_exact([[120, 80], [110, 90]]).pvalue
    assert kdist.two_sample_test(x, y, permutations=7000).pvalue == pytest.approx(exact, abs=0.02)
    assert kdist.two_sample_test(x, x, permutations=7000).pvalue == 1


@pytest.mark.slow
def test_batches_padding_and_jit_agree(rng):
    xs, y = draw_cloud(rng, 40, 3).reshape(2, 20, 3), draw_cloud(rng, 15, 3)
    expected = np.array([jax.tree.leaves(kdist.two_sample_test(x, y, key=5)) for x in xs]).T
    padded = kdist.measure(np.vstack([y, [[np.nan] * 3]]), [1] * 15 + [0])
    np.testing.assert_allclose(
        jax.tree.leaves(kdist.two_sample_test(kdist.ragged(xs), padded, key=5)), expected, 1e-5
    )
    traced = jax.jit(lambda xs, key: kdist.two_sample_test(xs, y, key=key))
    np.testing.assert_allclose(jax.tree.leaves(traced(xs, jax.random.key(5))), expected, 1e-5)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: kdist.two_sample_test([0, 1]), "at least two samples"),
        (lambda: kdist.two_sample_test([0, 1], [np.nan, 1]), "sample 2"),
        (lambda: kdist.two_sample_test([0], kdist.measure([0, 1], [1, 2])), "unequal weights"),
        (lambda: kdist.two_sample_test([0], [1], permutations=0), "permutations"),
        (lambda: kdist.compare_groups([0, 1], ["a"]), "shape"),
        (lambda: kdist.two_sample_test([0], [1], permutations=10**12), "at most"),
        (lambda: kdist.compare_groups(range(300), range(300)), "limit"),
        (lambda: kdist.compare_groups([0, 1], ["a", "a"]), "two groups"),
        (lambda: kdist.compare_groups([0, 1, 2], [0, np.nan, 1]), r"labels \(item 1\) is missing"),
        (lambda: kdist.compare_groups([0, 1], ["a", "b"], control="c"), "control"),
    ],
)
def test_invalid_arguments_raise(call, message):
    with pytest.raises(ValueError, match=message):
        call()


def test_padding_under_jit(rng):
    x, y = draw_cloud(rng, 20, 3), draw_cloud(rng, 15, 3)
    padded = kdist.measure(np.insert(y, [0, 7], np.nan, axis=0), np.insert(np.ones(15), [0, 7], 0))
    expected = kdist.two_sample_test(x, y)
    chex.assert_trees_all_close(jax.jit(kdist.two_sample_test)(x, padded), expected, rtol=1e-5)


@pytest.mark.slow
def test_a_saturated_kernel_gives_the_right_pvalue_or_names_its_scale(rng):
    x, y = rng.normal(size=(2, 100, 50)).astype("f")
    assert kdist.two_sample_test(x, y + 1, kernel=kdist.Gaussian(1.0)).pvalue == 0.001
    with pytest.raises(ValueError, match="scale"):
        kdist.two_sample_test(x, y + 1, kernel=kdist.Gaussian(0.5))
    assert kdist.two_sample_test(np.ones(9), np.ones(7), kernel=kdist.Gaussian(0.5)).pvalue == 1


@pytest.mark.parametrize(("groups", "control"), [(11, None), (200, 0)])
@pytest.mark.slow
def test_many_groups_far_apart_are_all_significant(rng, groups, control):
    labels = np.arange(groups).repeat(15)
    pairs = kdist.compare_groups(
        100 * labels + rng.normal(size=len(labels)), labels, control=control
    )
    assert max(pair.adjusted_pvalue for pair in pairs) < 0.05


@pytest.mark.slow
def test_the_family_wise_error_stays_at_5_percent(rng):
    """One of 8 groups differs. Any other rejection, among 28 comparisons, is an error."""
    labels, errors, runs = np.arange(8).repeat(12), 0, 300
    for key in range(runs):
        pairs = kdist.compare_groups(rng.normal(size=96) + 9 * (labels == 0), labels, key=key)
        assert all(pair.adjusted_pvalue < 0.05 for pair in pairs[:7])
        errors += any(pair.adjusted_pvalue <= 0.05 for pair in pairs[7:])
    assert errors > 0
    assert scipy.stats.binomtest(errors, runs, 0.05, "greater").pvalue > 0.05
