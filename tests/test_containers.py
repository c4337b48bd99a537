"""Input containers keep their masks, column names and precision on conversion."""

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import polars as pl
import pytest
import scipy.sparse

import kdist
from tests import reference

ENERGY = kdist.Energy()
FRAMES = pytest.mark.parametrize("frame", [pd.DataFrame, pl.DataFrame])


@pytest.fixture
def columns(rng):
    return {"age": rng.normal(40, 9, 30), "height": rng.normal(1.7, 0.1, 30)}


@FRAMES
def test_columns_are_matched_by_name(frame, columns):
    table, swapped = frame(columns), frame(dict(reversed(columns.items())))
    assert kdist.squared_distance(table, swapped) < 1e-5
    assert kdist.squared_distance(kdist.measure(table, np.ones(30)), kdist.measure(swapped)) < 1e-5
    assert kdist.two_sample_test(table, swapped).pvalue == 1
    assert kdist.pairwise([table, swapped]).max() < 1e-2
    assert kdist.pairwise([table], [swapped]).max() < 1e-2
    np.testing.assert_allclose(kdist.potential(table, swapped), kdist.potential(table, table))
    assert kdist.nearest(swapped, table).cosines == pytest.approx(1)


@FRAMES
def test_mismatched_column_names_are_listed_in_the_error(frame, columns):
    other = frame({"age": columns["age"], "weight": columns["height"]})
    with pytest.raises(ValueError, match=r"\['age', 'height'\].*\['age', 'weight'\]"):
        kdist.distance(frame(columns), other)


def test_masked_rows_have_weight_0():
    masked = np.ma.masked_equal([[0.0, 1], [-999, 5], [3, 5]], -999)
    unmasked, y = masked.data[[0, 2]], np.array([[1.0, 1]])
    expected = pytest.approx(reference.squared_distance(ENERGY, unmasked, y))
    for mu in (
        masked,
        [masked, masked],
        kdist.ragged([masked, masked[:]]),
        kdist.measure(masked, ~masked.mask),
        list(masked),
    ):
        assert np.ravel(kdist.squared_distance(mu, y))[0] == expected
    assert kdist.pairwise([masked, y])[0, 1] ** 2 == expected
    assert kdist.select(masked, 3).indices.tolist() == [0, 2, -1]
    scalars = np.ma.masked_invalid([0, np.nan, 4])
    assert kdist.squared_distance(kdist.measure(scalars, ~scalars.mask), [0]) == pytest.approx(1)
    (pair,) = kdist.compare_groups(np.ma.masked_invalid([0, np.nan, 4]), list("aab"))
    assert pair.distance == pytest.approx(2)


def test_a_list_of_measures_is_a_batch():
    a, b, w = np.array([0.0, 1]), np.array([5.0, 9]), np.array([0.25, 0.75])
    matrix = kdist.pairwise([kdist.Measure(a, w), kdist.Measure(b, w)])
    assert matrix[0, 1] ** 2 == pytest.approx(reference.squared_distance(ENERGY, a, b, w, w))


def test_mutating_the_arguments_does_not_change_a_batch():
    x, w, rows, lengths = np.arange(4.0), np.ones(4), np.arange(4), np.array([1, 3])
    batches = kdist.ragged(x, w, lengths=lengths), kdist.ragged(rows, w, table=x, lengths=lengths)
    before = [kdist.distance(batch, [9]) for batch in batches]
    w[1] *= 2
    rows[:], lengths[:] = 0, 2
    np.testing.assert_array_equal([kdist.distance(batch, [9]) for batch in batches], before)


def test_other_container_types(rng):
    x, y = rng.integers(5, size=(2, 6, 3)).astype(float)
    expected = reference.squared_distance(ENERGY, x, y)
    containers = [
        pd.Series(list(x)),
        pd.DataFrame({"embedding": list(x)}),
        pl.Series(x.tolist()),
        pl.DataFrame({"embedding": x}),
        pd.DataFrame(x).astype("Int64"),
        jnp.asarray(x, jnp.bfloat16),
        scipy.sparse.csr_array(x),
    ]
    assert [kdist.squared_distance(container, y) for container in containers] == pytest.approx(
        [expected] * 7
    )


def test_a_tensor_of_bfloat16():
    torch = pytest.importorskip("torch")
    assert kdist.distance(torch.tensor([4.0], dtype=torch.bfloat16, requires_grad=True), [0]) == 2


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: kdist.distance([[0, 1], [2, np.nan]], [[0, 0]]), "mu .*row 1, column 1"),
        (lambda: kdist.measure([[0, np.inf]]), "row 0, column 1"),
        (lambda: kdist.distance(pd.DataFrame({"a": [1], "b": ["x"]}), [[0, 0]]), "row 0, column 1"),
        (lambda: kdist.distance(pd.Series([1, pd.NA], dtype="Int64"), [0]), "row 1"),
        (lambda: kdist.distance(scipy.sparse.eye_array(10**5), [0]), "sparse"),
        (lambda: kdist.compare_groups([0, 1, 2], ["a", pd.NA, "b"]), r"item 1\) is missing"),
    ],
)
def test_invalid_cell_errors_name_the_row_and_column(call, message):
    with pytest.raises(ValueError, match=message):
        call()


def test_weights_beyond_float32_keep_their_ratio():
    mu = kdist.measure([0.0, 4.0], [1e-60, 3e-60])
    expected = reference.squared_distance(ENERGY, [0, 4], [1], [1, 3])
    assert jax.jit(lambda y: kdist.squared_distance(mu, y))(jnp.ones(1)) == pytest.approx(expected)


def test_pandas_na_is_an_empty_text():
    vectors = kdist.text.Vectors(["fox", "owl"], np.eye(2))
    results = kdist.text.keywords(pd.Series(["fox", pd.NA], dtype="string"), vectors=vectors)
    assert [list(result.words) for result in results] == [["fox"], []]


def test_prepared_tables_decode_to_their_original_units(rng):
    table = pd.DataFrame(
        {
            "t": 1_700_000_000_000_000_000 + np.arange(200),
            "kind": [f"k{i % 70}" for i in range(200)],
        }
    )
    table["v"], table["size"] = (
        [None, *rng.random((199, 3))],
        pd.array([pd.NA, *range(199)], "Int64"),
    )
    prepared = kdist.prepare(table)
    assert prepared.points[0][:, 0].std() == pytest.approx(1)
    decoded = prepared.decode(prepared.points[0])
    assert decoded["kind"].to_list() == list(table["kind"])
    assert decoded.row(0)[2:] == (None, None)
    assert decoded.row(9)[2:] == (pytest.approx(table["v"][9]), pytest.approx(8))
    np.testing.assert_array_equal(prepared.encode(table), prepared.points[0])
