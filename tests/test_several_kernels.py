"""Tests over a list of kernels, or over those of "auto"."""

import jax
import numpy as np
import pytest
import scipy.stats

import kdist
from kdist._solvers.maximum import join_kernels
from kdist.significance import run_test
from tests import reference


def compare_maxima(values):
    """Return the first row's scores, and the share of rows whose maximum reaches theirs."""
    scores = (values - values.mean(axis=0)) / values.std(axis=0)
    return scores[0], np.mean(scores.max(axis=1) >= scores[0].max())


def permute_samples(rng, kernels, x, y, count=2000):
    """Return the statistic under each kernel, for the observed labels and for random ones."""
    pooled, weights = np.concatenate([x, y]), np.repeat([1 / len(x), -1 / len(y)], [len(x), len(y)])
    weights = np.vstack([weights, rng.permuted(np.tile(weights, (count, 1)), axis=1)])
    forms = [
        (weights @ reference.compute_matrix(h, pooled, pooled) * weights).sum(1) for h in kernels
    ]
    return -np.column_stack(forms) / (1 / len(x) + 1 / len(y))


@pytest.mark.slow(keep=1)
@pytest.mark.parametrize(
    ("sizes", "dim", "kernel"),
    [
        ((25, 35), 12, [kdist.Energy(), kdist.Gaussian(1.5), kdist.Geodesic()]),
        ((520, 510), 1, "auto"),
        ((24, 1010), 2, "auto"),
    ],
    ids=["tiles", "sorted", "subsets"],
)
def test_the_maximum_matches_a_float64_permutation_test(rng, sizes, dim, kernel):
    x, y = (rng.normal(size=(size, dim)).round(2) for size in sizes)
    x[:3] = x[0]
    result = kdist.two_sample_test(x, y, kernel=kernel)
    values = permute_samples(rng, result.kernels, x, y)
    scores, pvalue = compare_maxima(values)
    assert result.statistic == pytest.approx(values[0, 0], rel=1e-4)
    assert result.pvalue == pytest.approx(pvalue, abs=0.06)
    assert result.kernel == result.kernels[scores.argmax()]
    outcome, _ = run_test((x, y), join_kernels(kernel), 999, "auto", None, None)
    np.testing.assert_allclose(outcome.ranking.scores, scores, rtol=0.15, atol=0.1)


@pytest.mark.slow
def test_auto_keeps_the_level_on_ties_and_finds_repeated_rows(rng):
    def compute_pvalues(draw, count):
        return np.array(
            [kdist.two_sample_test(*draw(), kernel="auto", key=key).pvalue for key in range(count)]
        )

    def draw_repeats():
        x, y = rng.normal(size=(2, 30, 4))
        return x, np.concatenate([y[:24], y[[0] * 6]])

    null = compute_pvalues(lambda: rng.poisson(0.5, (2, 30, 4)) * 1.0, 300)
    assert scipy.stats.kstest(null, "uniform").pvalue > 0.01
    assert (compute_pvalues(draw_repeats, 10) <= 0.05).all()
    constant = np.full((30, 4), 1e9)
    assert kdist.two_sample_test(constant, constant, kernel="auto").pvalue == 1


@pytest.mark.slow
def test_jit_returns_the_kernel_that_decided(rng):
    x, y = rng.normal(size=(2, 30, 4)).astype("f")
    y[:6] = y[0]
    expected = kdist.two_sample_test(x, y, kernel="auto")
    traced = jax.jit(lambda x, y: kdist.two_sample_test(x, y, kernel="auto"))(x, y)
    assert traced.pvalue == pytest.approx(expected.pvalue)
    assert traced.kernel.scale == pytest.approx(expected.kernel.scale)


def test_independence_matches_a_float64_permutation_test(rng):
    x = rng.uniform(-1, 1, 60)
    y = np.sin(12 * x) + 0.6 * rng.normal(size=60)
    result = kdist.independence_test(x, y, kernel="auto")
    orders, centring = [np.arange(60), *map(rng.permutation, [60] * 2000)], np.eye(60) - 1 / 60
    columns = []
    for x_kernel, y_kernel in result.kernels:
        a, b = (
            centring @ reference.compute_matrix(x_kernel, x, x) @ centring,
            reference.compute_matrix(y_kernel, y, y),
        )
        columns.append([np.sum(a * b[np.ix_(order, order)]) / 60 for order in orders])
    scores, pvalue = compare_maxima(np.transpose(columns))
    assert result.statistic == pytest.approx(columns[0][0], rel=1e-4)
    assert result.pvalue == pytest.approx(pvalue, abs=0.04)
    assert result.kernel_index == scores.argmax()


@pytest.mark.parametrize("kernel", [[], "energy", ["auto"], [kdist.Energy]])
def test_an_invalid_choice_of_kernels_raises(kernel):
    with pytest.raises(ValueError, match="kernel must be like"):
        kdist.two_sample_test([0, 1], [2, 3], kernel=kernel)
