import jax
import numpy as np
import pytest

import kdist
from tests import reference
from tests.reference import KERNELS, assert_within_bound, draw_cloud

ENERGY = kdist.Energy()


def compute_negative_cauchy(x, y):
    return -1 / (1 + ((x - y) ** 2).sum())


@pytest.mark.parametrize(
    ("name", "kernel"), [("energy", kdist.Energy(a=1e-6)), ("geodesic", kdist.Geodesic())]
)
def test_alice_triplets(alice, name, kernel):
    result = kdist.select(
        kdist.ragged([s["points"] for s in alice]), 3, kernel=kernel, distinct=True
    )
    assert result.exact.all()
    for sentence, indices, squared in zip(
        alice, result.indices, result.squared_distance, strict=True
    ):
        assert squared**0.5 == pytest.approx(sentence[name]["distance"], abs=5e-6)
        if not sentence[name]["tied"]:
            assert [sentence["words"][i] for i in indices] == sentence[name]["triplet"]


@pytest.mark.parametrize("kernel", [*KERNELS, compute_negative_cauchy])
@pytest.mark.slow(keep=2)
def test_exact_for_every_kernel(rng, kernel):
    x, a = draw_cloud(rng, 11, 12), rng.random(11)
    minimum, subset = reference.find_best_subset(kernel, x, 3, a)
    result = kdist.select(kdist.measure(x, a), 3, kernel=kernel)
    assert result.indices.tolist() == subset
    assert result.squared_distance == pytest.approx(minimum, abs=2e-6)
    nearest = reference.compute_matrix(kernel, x, x[subset]).argmin(1)
    np.testing.assert_allclose(result.shares, np.bincount(nearest, a) / a.sum(), rtol=1e-5)


@pytest.mark.parametrize(("n", "k"), [(9, 1), (600, 2), (90, 3), (19, 6), (30, 27)])
@pytest.mark.slow(keep=2)
def test_exact_for_any_feasible_k(rng, n, k):
    x, a = draw_cloud(rng, n, 3), rng.random(n)
    result = kdist.select(kdist.measure(x, a), k, method="exact")
    assert result.exact
    assert result.indices.tolist() == reference.find_best_subset(ENERGY, x, k, a)[1]


@pytest.mark.slow(keep=1)
@pytest.mark.parametrize("n", [40, 700])
def test_greedy_adds_the_best_point_each_time(rng, n):
    x, indices = draw_cloud(rng, n, 12), []
    h = reference.compute_matrix(ENERGY, x, x)
    for size in range(1, 6):
        values = h.mean(0) / size - h[indices].sum(0) / size**2
        values[indices] = np.inf
        indices.append(values.argmin())
    result = kdist.select(x, 5, method="greedy")
    assert result.indices.tolist() == sorted(indices)
    assert not result.exact
    assert_within_bound(result.squared_distance, ENERGY, x, x[indices])


@pytest.mark.parametrize("n", [40, 700])
def test_no_single_swap_improves_the_swap_search(rng, n):
    x = draw_cloud(rng, n, 12)
    h, indices = reference.compute_matrix(ENERGY, x, x), kdist.select(x, 5, method="swap").indices
    for index in indices:
        other_indices = indices[indices != index]
        values = h.mean(0) / 5 - h[other_indices].sum(0) / 25
        values[other_indices] = np.inf
        assert values[index] <= values.min() + 1e-6


def test_auto_selects_the_method_from_each_items_distinct_point_count(rng):
    small_set, large_set = draw_cloud(rng, 10, 12), draw_cloud(rng, 120, 12)
    sets = [large_set, small_set.repeat(12, axis=0), small_set.repeat(70, axis=0)]
    result = kdist.select(kdist.ragged(sets), 3, distinct=True)
    assert result.exact.tolist() == [False, True, True]
    best = np.array(reference.find_best_subset(ENERGY, small_set, 3)[1])
    np.testing.assert_array_equal(result.indices[1:], [best * 12, best * 70])


@pytest.mark.parametrize("method", ["auto", "exact", "swap", "greedy"])
@pytest.mark.parametrize("copies", [2, 200])
@pytest.mark.slow(keep=1)
def test_too_few_distinct_points_give_index_minus_1(rng, method, copies):
    x = draw_cloud(rng, 3, 12).repeat(copies, axis=0)
    result = kdist.select(
        kdist.measure(x, np.repeat([0, 1, 3], copies)), 3, method=method, distinct=True
    )
    assert result.indices.tolist() == [copies, 2 * copies, -1]
    np.testing.assert_allclose(result.shares, [0.25, 0.75, 0], rtol=1e-5)
    assert_within_bound(
        result.squared_distance, ENERGY, x[result.indices[:2]], x[[copies, -1]], [1, 3]
    )


def test_k_beyond_the_padded_size():
    result = kdist.select([0.0, 1.0], 40)
    assert result.indices.tolist() == [0, 1] + [-1] * 38
    assert result.squared_distance == pytest.approx(0, abs=1e-6)


def test_ties_resolve_to_the_lowest_index_in_any_batch(rng):
    """Under equal weights, a subset of half the points and its complement have equal d²."""
    sets = [draw_cloud(rng, 6, 50) for _ in range(40)]
    indices = kdist.select(kdist.ragged([*sets, draw_cloud(rng, 30, 50)]), 3).indices[:-1]
    assert (indices[:, 0] == 0).all()
    np.testing.assert_array_equal(indices, [kdist.select(x, 3).indices for x in sets])


@pytest.mark.slow
def test_other_candidates(rng):
    sets, pool = [draw_cloud(rng, n, 12) for n in (4, 9, 40)], draw_cloud(rng, 17, 12)
    pools = [pool[:5], pool, pool[3:]]
    shared = kdist.select(kdist.ragged(sets), 3, candidates=pool)
    per_item = kdist.select(kdist.ragged(sets), 3, candidates=kdist.ragged(pools))
    for i, x in enumerate(sets):
        for result, candidates in ((shared, pool), (per_item, pools[i])):
            minimum, subset = reference.find_best_subset(ENERGY, x, 3, candidates=candidates)
            assert result.indices[i].tolist() == subset
            assert result.squared_distance[i] == pytest.approx(minimum, abs=2e-6)


@pytest.mark.slow
def test_swap_search_over_many_candidates_is_no_worse_than_init(rng):
    table, rows = draw_cloud(rng, 3000, 3), rng.permutation(3000)[:80].reshape(8, 10)
    batch = kdist.ragged(rows, table=table)
    initial_result = kdist.select(batch, 3)
    init = np.take_along_axis(rows, initial_result.indices, axis=1)
    result = kdist.select(batch, 3, candidates=table, method="swap", init=init)
    assert (result.squared_distance <= initial_result.squared_distance + 1e-6).all()
    assert result.squared_distance.mean() < initial_result.squared_distance.mean()
    assert_within_bound(
        result.squared_distance[0], ENERGY, table[rows[0]], table[result.indices[0]]
    )


def test_shares_of_any_points():
    mu = kdist.ragged([[0, 1, 2, 10], [5, 6]])
    np.testing.assert_allclose(
        kdist.shares(mu, kdist.ragged([[1, 9, 1], [0]])), [[0.75, 0.25, 0], [1, 0, 0]]
    )


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"k": 0}, "k must be"),
        ({"k": 2.5}, "k must be"),
        ({"k": 20, "method": "exact"}, 'method="swap"'),
        ({"k": 2, "method": "best"}, "method must be"),
        ({"k": 2, "init": [0, 500]}, "init"),
        ({"k": 2, "candidates": [0, np.nan, 1]}, "candidates"),
    ],
)
def test_invalid_arguments_raise(arguments, message):
    with pytest.raises(ValueError, match=message):
        kdist.select(np.arange(500.0), **arguments)


def test_invalid_values_under_jit_give_index_minus_1():
    result = jax.jit(lambda x: kdist.select(x, 2))(np.float32([0, 1, np.nan, 3]))
    assert result.indices.tolist() == [-1, -1]
    assert np.isnan(result.squared_distance)


def test_a_value_is_selected_in_proportion_to_its_frequency():
    x = np.r_[np.zeros(700), np.arange(1, 301.0)]
    result = kdist.select(x, 100)
    assert result.indices[:70].tolist() == list(range(70))
    assert result.squared_distance < reference.squared_distance(ENERGY, x, x[::10])


def test_more_rows_than_distinct_points(rng):
    table = rng.integers(3, size=(1000, 3))
    indices = kdist.select(table, 200).indices
    assert len(set(indices[indices >= 0])) == 200
    assert (kdist.select(table, 200, distinct=True).indices >= 0).sum() == 27
