import pickle
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import jax
import numpy as np
import pandas as pd
import pytest

import kdist
from kdist._solvers import corpus
from tests import reference

ENERGY = kdist.Energy()
FIXTURE = Path(__file__).parent / "fixtures" / "index-1"


def draw_sets(rng, count, dim=12):
    table = np.random.default_rng(1).normal(size=(30, dim)).astype(np.float32)
    return [table[rng.choice(30, size, replace=False)] for size in rng.integers(1, 12, count)]


def assert_nearest(index, queries, items, kernel=ENERGY, k=4):
    """Compare a search with the float64 reference on `items`, a dict from id to set."""
    squares = [[reference.squared_distance(kernel, q, x) for x in items.values()] for q in queries]
    ids, distances = index.search(queries, k)
    np.testing.assert_array_equal(ids, np.array(list(items))[np.argsort(squares)[:, :k]])
    np.testing.assert_allclose(distances**2, np.sort(squares)[:, :k], atol=2e-5)


@pytest.mark.slow(keep=1)
@pytest.mark.parametrize("kernel", [kdist.Energy(), kdist.Geodesic()])
def test_search_matches_the_reference(rng, kernel):
    sets = draw_sets(rng, 40)
    index = kdist.Index(sets, kernel=kernel)
    assert_nearest(index, draw_sets(rng, 70), dict(enumerate(sets)), kernel)


def test_changes_across_pages_survive_saving(rng, monkeypatch, tmp_path):
    monkeypatch.setattr(corpus, "PAGE_SIZE", 16)
    items = {f"é{i}": points for i, points in enumerate(draw_sets(rng, 40))}
    ids, queries = list(items), draw_sets(rng, 70)
    index = kdist.Index([])
    for part in ids[:1], ids[1:25], ids[25:]:
        index.add([items[name] for name in part], part)
    index.remove(ids[3:22])
    index.add([items[ids[5]]], [ids[5]])
    items = {name: items[name] for name in [*ids[:3], *ids[22:], ids[5]]}
    index.save(tmp_path)
    for searched in index, kdist.Index.load(tmp_path):
        assert searched.ids.tolist() == list(items)
        assert_nearest(searched, queries, items)


def test_a_pickled_index_is_independent(rng):
    sets, queries = draw_sets(rng, 40), draw_sets(rng, 70)
    index = kdist.Index(sets[:30])
    index.search(queries)
    clone = pickle.loads(pickle.dumps(index))
    clone.add(sets[30:])
    assert_nearest(clone, queries, dict(enumerate(sets)))
    assert_nearest(index, queries, dict(enumerate(sets[:30])))


def test_points_whose_hashes_collide_stay_distinct(rng, monkeypatch):
    monkeypatch.setattr(corpus, "hash_rows", lambda points: np.uint64(points.sum(axis=1) > 0))
    sets = draw_sets(rng, 40)
    index = kdist.Index(sets[:1])
    index.add(sets[1:])
    assert_nearest(index, draw_sets(rng, 70), dict(enumerate(sets)))


def test_searches_are_consistent_during_changes(rng):
    sets = draw_sets(rng, 70)
    index = kdist.Index(sets[:40])
    expected = index.search(sets, 4)

    def change_and_search(number):
        ids = index.add([sets[number] + 50])
        hits = index.search(sets, 4)
        index.remove(ids)
        return int(ids[0]), hits

    with ThreadPoolExecutor(4) as pool:
        ids, results = zip(*pool.map(change_and_search, [0] * 12), strict=True)
    assert sorted(ids) == list(range(40, 52))
    for hits in results:
        np.testing.assert_array_equal(hits.ids, expected.ids)
        np.testing.assert_allclose(hits.distances, expected.distances, atol=1e-5)


def test_weights_angles_copies_and_shortfalls():
    points, kernel = np.array([[0], [1], [np.nan]], np.float32), kdist.Gaussian(1)
    measures = [kdist.measure(points, weights) for weights in ([1, 3, 0], [1, 0, 0], [2, 6, 0])]
    index = kdist.Index(measures, [7, 8, 9], kernel, normalize=True)
    ids, distances = index.search(kdist.measure(points[[1, 0]], [3, 1]), 4)
    similarity = np.exp(-0.5)
    cosine = (1 + 3 * similarity) / np.sqrt(10 + 6 * similarity)
    assert ids.tolist() == [7, 9, 8, -1]
    np.testing.assert_allclose(distances, [0, 0, np.sqrt(2 - 2 * cosine), np.nan], rtol=1e-5)
    index.remove([7, 8, 9])
    assert np.isnan(index.search(measures).distances).all()
    assert index.add(measures[:1]).tolist() == [10]


@pytest.mark.slow
def test_timestamps_and_long_sets_keep_their_digits(rng):
    sets = [1_700_000_000 + rng.integers(0, 50, size) for size in (5, 9, 7, 3)]
    assert_nearest(kdist.Index(sets), [sets[0] + 1], dict(enumerate(sets)))
    values = np.float32([0, 0.1, 0.7])
    [[distance]] = kdist.Index([values.repeat(50_000)]).search([values[:2]], 1).distances
    assert distance**2 == pytest.approx(
        reference.squared_distance(kdist.Energy(), values, values[:2]), 1e-5
    )


def test_data_frames_are_matched_by_column(tmp_path):
    frames = [pd.DataFrame({"a": [a], "b": [b]}) for a, b in ((0.0, 9.0), (9.0, 0.0))]
    kdist.Index(frames).save(tmp_path)
    assert kdist.Index.load(tmp_path).search(frames[1][["b", "a"]], 1).ids.tolist() == [1]


def test_removed_points_are_not_saved(tmp_path):
    secret = np.float32([1234.5678])
    index = kdist.Index([secret, secret * 0])
    index.remove(0)
    index.save(tmp_path)
    assert secret.tobytes() not in (tmp_path / "index.safetensors").read_bytes()
    index.remove(1)
    index.save(tmp_path)
    assert kdist.Index.load(tmp_path).add([secret]).tolist() == [2]


def test_an_index_of_format_1_opens():
    index = kdist.Index.load(FIXTURE)
    sets = {"low": [0, 1], "high": [8, 9, 12], "one": [1]}
    assert_nearest(index, [np.array([1, 2])], sets, kdist.Laplace(3), k=3)
    assert index.search(np.array([12, 8, 9]), 1).distances.tolist() == [0]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda index: index.add([np.ones(1)], [0]), "id 0 already"),
        (lambda index: index.add([np.ones(1)] * 2, [5, 5]), "5 repeats"),
        (lambda index: index.add([np.ones(1)], ["a"]), "must be integers"),
        (lambda index: index.add([np.ones(1)], [1.5]), "all strings or all integers"),
        (lambda index: index.add([np.ones(1)], [2**63]), "within int64"),
        (lambda index: index.add([np.ones(1)], [5, 6]), "2 entries, but there are 1"),
        (lambda index: index.add([np.ones((1, 3))]), "the index has 1 and items has 3"),
        (lambda index: index.add([np.ones(1), np.array([1, np.inf])]), r"item 1"),
        (lambda index: index.remove([0, 3]), "no item with id 3"),
        (lambda index: index.search([np.ones(1)], 0), "k must be"),
        (lambda index: jax.jit(index.search)(np.ones(1)), "must be concrete"),
    ],
)
def test_bad_input_changes_nothing(change, message):
    index = kdist.Index([np.zeros(1)])
    with pytest.raises((ValueError, KeyError), match=message):
        change(index)
    assert index.ids.tolist() == [0]
