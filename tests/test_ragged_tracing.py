"""A ragged batch under jit and grad."""

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy.spatial.distance import cdist

import kdist
from tests import reference
from tests.reference import assert_within_bound, draw_cloud

pytestmark = pytest.mark.usefixtures("fast_compilation")
ENERGY = kdist.Energy()


def draw_sentences(rng, count, words=60):
    return [rng.integers(words, size=n) for n in 2 + rng.poisson(6, count)]


def compute_reference(table, first, second):
    """Return d² for each pair of lists of row indices, from coordinate differences."""
    r2 = ((table[:, None] - table[None]) ** 2).sum(-1)
    h = jnp.where(r2 > 0, jnp.sqrt(jnp.where(r2 > 0, r2, 1)), 0)
    a, b = (
        np.array([np.bincount(s, minlength=len(table)) / len(s) for s in sets])
        for sets in (first, second)
    )
    return -(jnp.matmul(a - b, h, precision="highest") * (a - b)).sum(1) / 2


class Variants(chex.TestCase):
    @chex.variants(with_jit=True, without_jit=True, with_device=True)
    def test_a_batch_is_an_argument(self):
        rng = np.random.default_rng(0)
        table, first, second = (
            draw_cloud(rng, 60, 12),
            draw_sentences(rng, 20),
            draw_sentences(rng, 20),
        )
        batches = [kdist.ragged(rows, table=table) for rows in (first, second)]
        values = self.variant(kdist.squared_distance)(*batches)
        chex.assert_shape(values, (20,))
        for value, x, y in zip(values, first, second, strict=True):
            assert_within_bound(value, ENERGY, table[x], table[y])


@pytest.mark.slow(keep=1)
@pytest.mark.parametrize("count", [3, 70])
def test_the_gradient_in_the_table(rng, count):
    table, first, second = (
        draw_cloud(rng, 60, 12),
        draw_sentences(rng, count),
        draw_sentences(rng, count),
    )
    table[1], first[0], first[1] = table[0] + 1e-5, np.array([0, 1, 1]), rng.integers(60, size=40)
    factors = rng.random(count).astype("f")

    def compute_loss(table):
        mus, nus = (kdist.ragged(rows, table=table) for rows in (first, second))
        return (kdist.squared_distance(mus, nus) * factors).sum()

    expected = jax.value_and_grad(lambda t: (compute_reference(t, first, second) * factors).sum())(
        table
    )
    chex.assert_trees_all_close(
        jax.jit(jax.value_and_grad(compute_loss))(table), expected, atol=3e-5
    )


def test_a_batch_with_many_sets_longer_than_the_mean(rng):
    table, rows = (
        draw_cloud(rng, 60, 12),
        [[0]] * 20 + [rng.integers(60, size=60) for _ in range(20)],
    )
    mus, nus = kdist.ragged(rows, table=table), kdist.ragged(rows[::-1], table=table)
    np.testing.assert_allclose(
        jax.jit(kdist.squared_distance)(mus, nus),
        compute_reference(table, rows, rows[::-1]),
        atol=1e-5,
    )


@pytest.mark.parametrize("count", [5, 300])
@pytest.mark.parametrize("has_second_batch", [False, True])
@pytest.mark.slow(keep=1)
def test_pairwise_has_the_gradient_of_its_entries(rng, count, has_second_batch):
    table, first = draw_cloud(rng, 60, 12), draw_sentences(rng, count)
    second = draw_sentences(rng, 4) if has_second_batch else first
    i, j = np.array([1, 2, 4]), np.array([0, 3, 2])

    def compute_loss(table, *batches):
        return kdist.pairwise(*(batch.with_table(table) for batch in batches))[i, j].sum()

    batches = [kdist.ragged(rows, table=table) for rows in (first, second)[: 1 + has_second_batch]]
    selected = [first[n] for n in i], [second[n] for n in j]
    expected = jax.value_and_grad(lambda t: jnp.sqrt(compute_reference(t, *selected)).sum())(table)
    chex.assert_trees_all_close(
        jax.jit(jax.value_and_grad(compute_loss))(table, *batches), expected, atol=2e-5
    )


def test_gradients_in_weights_and_through_the_potential(rng):
    table, rows, queries = draw_cloud(rng, 60, 12), draw_sentences(rng, 4), draw_cloud(rng, 3, 12)
    lengths, flat = list(map(len, rows)), np.concatenate(rows)
    weights = rng.random(len(flat)).astype("f")

    def compute_loss(table, weights):
        return kdist.potential(kdist.ragged(flat, weights, table=table, lengths=lengths), queries)[
            0
        ].sum()

    def compute_reference_loss(table, weights):
        item_weights = weights[: lengths[0]]
        return (
            item_weights @ jnp.linalg.norm(table[rows[0], None] - queries[None], axis=-1)
        ).sum() / item_weights.sum()

    actual, expected = (
        jax.jit(jax.grad(f, (0, 1)))(table, weights) for f in (compute_loss, compute_reference_loss)
    )
    chex.assert_trees_all_close(actual, expected, atol=1e-5)


@pytest.mark.slow(keep=2)
@pytest.mark.parametrize(
    ("sizes", "max_count"), [({}, 3), ({"max_length": 200, "capacity": 999}, 1)]
)
@pytest.mark.parametrize("has_table", [True, False])
def test_a_stream_of_batches_has_few_shapes(rng, sizes, max_count, has_table):
    table, shapes = draw_cloud(rng, 1000, 3), set()

    def draw_batch():
        lengths = np.ceil(rng.lognormal(2.2, 0.5, 64)).astype(int)
        rows = rng.integers(1000, size=lengths.sum())
        if has_table:
            return kdist.ragged(rows, table=table, lengths=lengths, **sizes)
        return kdist.ragged(np.split(table[rows], lengths.cumsum()[:-1]), **sizes)

    for _ in range(500):
        leaves, structure = jax.tree.flatten(batches := (draw_batch(), draw_batch()))
        shapes.add((structure, *(leaf.shape for leaf in leaves)))
    assert len(shapes) <= max_count
    value = jax.jit(kdist.squared_distance)(*batches)[63]
    assert_within_bound(value, ENERGY, *(batch[63].points for batch in batches))


def test_static_sizes_that_are_too_small_raise():
    with pytest.raises(ValueError, match="max_length is 1, but set 1 has 2 points"):
        kdist.ragged([[0], [1, 2]], max_length=1)
    with pytest.raises(ValueError, match="capacity is 2, but the sets have 3 points"):
        kdist.ragged([[0], [1, 2]], capacity=2)


def test_padded(rng):
    table, rows = draw_cloud(rng, 60, 3), draw_sentences(rng, 5)
    batch = kdist.ragged(rows, table=table)
    assert batch.padded().points.shape == (5, max(map(len, rows)), 3)
    expected = kdist.distance(batch, table)
    np.testing.assert_allclose(kdist.distance(batch.padded(), table), expected, rtol=1e-4)
    traced = jax.jit(lambda batch: kdist.distance(batch.padded(), table))
    np.testing.assert_allclose(traced(batch), expected, rtol=1e-4)


@pytest.mark.slow
def test_an_item_with_no_weight_can_be_masked_out_of_a_loss(rng):
    table, rows = draw_cloud(rng, 20, 12), rng.integers(20, size=(3, 5))
    weights = np.float32([[1], [0], [1]]) * np.ones(5, "f")

    def compute_loss(table, weights, rows):
        values = kdist.distance(kdist.measure(table[rows], weights), table[:4])
        return jnp.where(weights.any(axis=1), values, 0).sum()

    gradient = jax.jit(jax.grad(compute_loss))
    np.testing.assert_allclose(
        gradient(table, weights, rows), gradient(table, weights[::2], rows[::2]), atol=1e-6
    )


@pytest.mark.slow
def test_select_search_and_shares_accept_a_traced_batch(rng):
    table = draw_cloud(rng, 60, 12)
    batch = kdist.ragged([rng.permutation(60)[:n] for n in (5, 9, 14)], table=table)

    def call_functions(batch):
        return kdist.select(batch, 2), kdist.search(batch, k=1), kdist.shares(batch, table[:3])

    chex.assert_trees_all_close(jax.jit(call_functions)(batch), call_functions(batch), atol=1e-5)
    minimum = reference.find_best_subset(ENERGY, batch[2].points, 2)[0]
    assert call_functions(batch)[0].squared_distance[2] == pytest.approx(minimum, abs=1e-5)


@pytest.mark.parametrize(("long_lengths", "has_candidates"), [([200, 33, 32], False), ([70], True)])
@pytest.mark.slow
def test_a_few_long_sets_among_many_short_ones(rng, long_lengths, has_candidates):
    table = draw_cloud(rng, 300, 12)
    lengths = rng.permutation([*long_lengths, *rng.integers(3, 9, 600)])
    sets = [rng.permutation(300)[:n] for n in lengths]
    # The first points of a long set have no weight, so a truncated one would be invalid.
    weights = [(np.arange(n) >= 40) * 1.0 if n > 40 else np.ones(n) for n in lengths]
    batch = kdist.ragged(sets, weights, table=table)
    candidates = kdist.ragged(sets[::-1], table=table) if has_candidates else None

    def compute_loss(table):
        pool = candidates and candidates.with_table(table)
        result = kdist.select(batch.with_table(table), 2, candidates=pool)
        return result.squared_distance.sum(), result

    gradient, result = jax.jit(jax.grad(compute_loss, has_aux=True))(table)
    expected = kdist.select(batch, 2, candidates=candidates)
    chex.assert_trees_all_close(result.squared_distance, expected.squared_distance, atol=1e-5)
    pools = sets[::-1] if has_candidates else sets
    chosen = [rows[indices] for rows, indices in zip(pools, np.array(result.indices), strict=True)]
    members = [rows[mask > 0] for rows, mask in zip(sets, weights, strict=True)]
    with jax.enable_x64():
        differentiate = jax.grad(lambda table: compute_reference(table, members, chosen).sum())
        np.testing.assert_allclose(gradient, differentiate(table.astype(float)), atol=1e-4)


@pytest.mark.slow
def test_shares_of_two_batches_with_long_sets_in_different_items(rng):
    table = draw_cloud(rng, 900, 12)
    lengths = rng.integers(3, 9, (2, 3000))
    lengths[0, 7], lengths[1, 20] = 300, 150
    first, second = ([rng.permutation(900)[:n] for n in row] for row in lengths)
    batches = [kdist.ragged(sets, table=table) for sets in (first, second)]
    shares = np.array(jax.jit(kdist.shares)(*batches))
    for item in (0, 7, 20, 2999):
        nearest = cdist(table[first[item]], table[second[item]]).argmin(axis=1)
        expected = np.bincount(nearest, minlength=shares.shape[1]) / len(nearest)
        np.testing.assert_allclose(shares[item], expected, atol=1e-6)


@pytest.mark.slow
def test_pairwise_on_a_table_with_more_rows_than_the_batch(rng):
    table = draw_cloud(rng, 500, 12)
    sets = [7 * rows for rows in draw_sentences(rng, 6, words=10)]
    batch = kdist.ragged(sets, table=table)

    def compute_loss(table):
        return (kdist.pairwise(batch.with_table(table))[0] ** 2).sum()

    def compute_expected(table):
        return compute_reference(table, sets[:1] * len(sets), sets).sum()

    actual = jax.jit(jax.value_and_grad(compute_loss))(table)
    chex.assert_trees_all_close(actual, jax.value_and_grad(compute_expected)(table), atol=1e-5)


@pytest.mark.parametrize("has_second_batch", [False, True])
@pytest.mark.slow(keep=1)
def test_pairwise_differentiates_points_weights_and_kernel_over_many_bands(rng, has_second_batch):
    table, lengths = draw_cloud(rng, 1200, 12), rng.integers(2, 40, 45)
    rows, weights = rng.integers(1200, size=lengths.sum()), rng.random(lengths.sum()).astype("f")
    columns, factors = slice(5, 30) if has_second_batch else slice(None), rng.random((45, 45))
    scale = np.float32(np.linalg.norm(table.std(axis=0)))

    def compute_loss(table, weights, scale):
        batch = kdist.ragged(rows, weights, table=table, lengths=lengths)
        other = batch[columns] if has_second_batch else None
        matrix = kdist.pairwise(batch, other, kernel=kdist.Gaussian(scale))
        return (factors[:, columns] * matrix**2).sum()

    def compute_reference_loss(table, weights, scale):
        h = 1 - jnp.exp(-((table[:, None] - table[None]) ** 2).sum(-1) / (2 * scale**2))
        a = jnp.zeros((45, 1200)).at[np.arange(45).repeat(lengths), rows].add(weights)
        a /= a.sum(axis=1, keepdims=True)
        within = jnp.diagonal(means := a @ h @ a.T)
        return (factors * (means - within[:, None] / 2 - within[None] / 2))[:, columns].sum()

    with kdist.memory_limit(2**18):
        actual = jax.jit(jax.grad(compute_loss, (0, 1, 2)))(table, weights, scale)
    with jax.enable_x64(True):
        arguments = (np.float64(value) for value in (table, weights, scale))
        expected = jax.device_get(jax.jit(jax.grad(compute_reference_loss, (0, 1, 2)))(*arguments))
    for gradient, reference_gradient in zip(actual, expected, strict=True):
        np.testing.assert_allclose(
            gradient, reference_gradient, atol=1e-4 * abs(reference_gradient).max()
        )
