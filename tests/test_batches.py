import jax
import numpy as np
import pytest

import kdist
from kdist._batching import buckets
from tests import reference
from tests.reference import assert_within_bound, draw_cloud

ENERGY = kdist.Energy()


def test_a_ragged_batch_matches_a_loop_over_items(rng):
    xs, ys = ([draw_cloud(rng, n, 12) for n in sizes] for sizes in ([2, 300, 3, 5], [5, 2, 70, 3]))
    weights = [rng.random(len(x)) for x in xs]
    for unbiased in (False, True):
        values = kdist.squared_distance(
            kdist.ragged(xs, weights), kdist.ragged(ys), unbiased=unbiased
        )
        for value, x, y, a in zip(values, xs, ys, weights, strict=True):
            assert_within_bound(value, ENERGY, x, y, a, unbiased=unbiased)


@pytest.mark.parametrize("tables", ["one", "two", "float64"])
def test_many_sentences_from_a_table_keep_their_order(rng, tables):
    table = draw_cloud(rng, 500, 12).astype(float if tables == "float64" else "f")
    table[1], table[3], table[499] = table[0], table[2] + 1e-6, np.nan
    other_table = table[::-1].copy() if tables == "two" else table
    count, lengths = 20_000, rng.integers(5, 9, (2, 20_000))
    rows = [rng.integers(1, 499, n.sum()) for n in lengths]
    weights = rng.random(len(rows[0]))
    rows[0][::50], weights[::50] = 499, 0
    mus = kdist.ragged(rows[0], weights, table=table, lengths=lengths[0])
    nus = kdist.ragged(np.split(rows[1], np.cumsum(lengths[1]))[:-1], table=other_table)
    kernel = kdist.Energy(1 if tables == "float64" else 0.25)
    values = kdist.squared_distance(mus, nus, kernel=kernel)
    for i in range(0, count, 23):
        x, a = mus[i]
        assert_within_bound(values[i], kernel, x[a > 0], nus[i].points, a[a > 0])


@pytest.mark.slow(keep=2)
@pytest.mark.parametrize("size", [5, 700])
@pytest.mark.parametrize("has_table", [False, True])
def test_one_measure_against_a_batch(rng, size, has_table):
    x, a, table = draw_cloud(rng, size, 12), rng.random(size), draw_cloud(rng, 50, 12)
    rows = [rng.integers(50, size=n) for n in (1, 20, 3)] * (400 if size == 5 else 1)
    batch = kdist.ragged(rows, table=table) if has_table else kdist.ragged([table[r] for r in rows])
    values = kdist.squared_distance(kdist.measure(x, a), batch)
    for value, item_rows in zip(values[-3:], rows[-3:], strict=True):
        assert_within_bound(value, ENERGY, x, table[item_rows], a)


@pytest.mark.parametrize("kernel", [ENERGY, kdist.Energy(0.25)])
def test_a_batch_far_from_the_origin_compiles_one_program(rng, kernel, compilations):
    xs, ys = draw_cloud(rng, 60, 17).reshape(2, 3, 10, 17) + np.float32(100)
    values = kdist.squared_distance(xs, ys, kernel=kernel)
    assert len(compilations) == 1
    for value, x, y in zip(values, xs, ys, strict=True):
        assert_within_bound(value, kernel, x, y)


def test_each_item_is_shifted_independently():
    offsets = np.array([0, 1_700_000_000, -(10**12)])[:, None, None]
    np.testing.assert_array_equal(kdist.energy_distance(offsets, offsets + 1), 2)


def test_potential_at_ragged_points(rng):
    xs, ys = [draw_cloud(rng, n, 3) for n in (4, 50)], [draw_cloud(rng, n, 3) for n in (70, 2)]
    for values, x, y in zip(
        kdist.potential(kdist.ragged(xs), kdist.ragged(ys)), xs, ys, strict=True
    ):
        np.testing.assert_allclose(
            values, reference.compute_matrix(ENERGY, y, x).mean(1), rtol=1e-5
        )


def test_indexing_and_flat_input():
    batch = kdist.ragged([0, 1, 2, 3, 4, 5], [1, 3, 1, 1, 1, 2], lengths=[2, 1, 3])
    assert batch[0].weights.tolist() == [0.25, 0.75]
    assert batch[[2, 0]][0].points.tolist() == [[3], [4], [5]]
    np.testing.assert_allclose(kdist.distance(batch[1:2], [6]), [2])


def test_an_empty_batch_gives_empty_results():
    empty = kdist.ragged([])
    assert kdist.distance(empty, empty).shape == (0,)
    assert kdist.distance(np.zeros((0, 4, 3)), np.ones((2, 3))).shape == (0,)
    assert kdist.select(empty, 3).indices.shape == (0, 3)


@pytest.mark.slow(keep=1)
@pytest.mark.parametrize("convert", [np.asarray, jax.device_put])
def test_sizes_1_to_100_compile_at_most_6_times(rng, compilations, convert):
    for size in range(1, 101):
        x = convert(draw_cloud(rng, size * size, 17).reshape(size, size, 17))
        kdist.distance(x, convert(draw_cloud(rng, size * 5, 17).reshape(size, 5, 17)))
    assert len(compilations) <= 6


@pytest.mark.slow(keep=1)
@pytest.mark.parametrize(
    ("function", "sizes"),
    [
        (lambda x: kdist.two_sample_test(x[:20], x[20:]), range(70, 128, 9)),
        (lambda x: kdist.kmeans(x, 3), range(40, 512, 50)),
        (lambda x: kdist.distance_correlation(x, x**2), range(40, 256, 30)),
    ],
)
def test_small_sets_of_varying_size_share_one_program(rng, compilations, function, sizes):
    function(draw_cloud(rng, sizes[0], 2))
    compilations.clear()
    for size in sizes[1:]:
        function(draw_cloud(rng, size, 2))
    assert not compilations


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: kdist.ragged([[1], []]), r"sets \(item 1\) has no points"),
        (lambda: kdist.ragged([[[1, 2]], [[1]]]), r"sets \(item 1\) must have shape"),
        (lambda: kdist.ragged([[0], [3]], table=np.eye(3)), r"item 1\) has a row index"),
        (lambda: kdist.ragged([[0], [-1]], table=np.eye(3)), r"item 1\) has a row index"),
        (lambda: kdist.ragged([[0.5]], table=np.eye(3)), "integers"),
        (lambda: kdist.ragged([[0], [1, 2]], [[1], [1, -1]]), r"weights \(item 1\)"),
        (lambda: kdist.ragged([[0], [1, 2]], [[1, 1], [1]]), r"weights \(item 0\)"),
        (lambda: kdist.ragged([0, 1, 2], lengths=[1, 1]), "lengths add up to 2"),
        (lambda: kdist.distance([0], kdist.ragged([[0], [1, np.nan]])), r"nu \(item 1\)"),
        (lambda: jax.jit(lambda n: kdist.ragged([0, 1], lengths=n))(np.ones(2, int)), "lengths"),
    ],
)
def test_invalid_batch_errors_name_the_argument(call, message):
    with pytest.raises(ValueError, match=message):
        call()


@pytest.mark.parametrize("lengths", [(5,), (100,), (1100,), (33_000,), (70, 900), (40, 200_000)])
def test_padding_keeps_within_the_slowdown_and_selects_no_approximation(lengths):
    def count_flops(widths):
        return 40 * (widths[0] * widths[-1] if widths[0] <= 50_000 else 4096**2)

    widths = buckets.choose_widths(lengths, count_flops)
    assert all(width >= length for width, length in zip(widths, lengths, strict=True))
    assert widths[0] <= 50_000
    min_flops = count_flops([buckets.round_coarsely(length) for length in lengths])
    assert count_flops(widths) + buckets.CALL_FLOPS <= 1.25 * (min_flops + buckets.CALL_FLOPS)
