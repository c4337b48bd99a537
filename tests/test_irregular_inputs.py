"""Each public function and code path against float64, with outliers, duplicates and padding."""

from typing import NamedTuple

import jax
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import kdist
from tests import reference

pytestmark = pytest.mark.usefixtures("fast_compilation")
ENERGY, SIZE = kdist.Energy(), 12
seeded = settings(max_examples=25, derandomize=True, deadline=None, database=None)


class Case(NamedTuple):
    """Two padded measures, and the same without padding, in float64 and near the origin."""

    mu: kdist.Measure
    nu: kdist.Measure
    x: np.ndarray
    a: np.ndarray
    y: np.ndarray
    b: np.ndarray
    origin: int

    @property
    def is_64_bit(self):
        return self.mu.points.dtype.itemsize == 8

    def compute_tolerance(self, include_outliers):
        """Return the error bound, which scales with outliers only if `include_outliers`."""
        h = reference.compute_matrix(ENERGY, self.x, self.y)
        return 1e-5 * (h if include_outliers else np.minimum(h, 100)).max() + 1e-14 * h.max()


@st.composite
def list_cases(draw, dtypes=("float32", "float64", "int64", "int16"), weighted=True):
    rng, dtype = np.random.default_rng(draw(st.integers(0, 2**16))), draw(st.sampled_from(dtypes))
    dim, is_64_bit = draw(st.sampled_from([1, 12])), dtype.endswith("64")
    points = rng.normal(size=(2, SIZE, dim)) * 9
    points = points.round() if draw(st.booleans()) or dtype[0] == "i" else points
    if draw(st.booleans()):  # repeats, within and between the sets
        points = points[0, rng.integers(4, size=(2, SIZE))]
    outlier = draw(st.sampled_from([0, 0, 9999, -1e7, 1e11] if dtype != "int16" else [0, 9999]))
    if outlier:
        points[: draw(st.integers(1, 2)), draw(st.integers(0, 4)), 0] = outlier
    origin = draw(st.sampled_from([0, 1_700_000_000_000 if is_64_bit else 1000]))
    points = points.astype(dtype) + np.array(origin, dtype)
    exact = points.astype(float) - origin
    weights = (
        rng.random((2, SIZE)) + 0.1 if weighted and draw(st.booleans()) else np.ones((2, SIZE))
    )
    sizes = draw(st.tuples(st.integers(5, SIZE), st.integers(5, SIZE)))
    for set_points, set_weights, size in zip(points, weights, sizes, strict=True):
        set_points[size:], set_weights[size:] = (
            np.nan if dtype[0] == "f" else np.iinfo(dtype).min,
            0,
        )
    unpadded = [part[i, : sizes[i]] for i in (0, 1) for part in (exact, weights)]
    measures = (kdist.measure(*pair) for pair in zip(points, weights, strict=True))
    return Case(*measures, *unpadded, origin)


def repeat_as_batch(mu, count):
    return kdist.ragged([mu.points] * count, [mu.weights] * count)


def create_table_batches(mu, nu):
    table, rows = np.concatenate([mu.points, nu.points]), np.arange(2 * SIZE).reshape(2, 1, SIZE)
    return [kdist.ragged(r, [m.weights], table=table) for r, m in zip(rows, (mu, nu), strict=True)]


def get_first_item(result):
    return jax.tree.map(lambda a: a[0], result)


JITTED = {}


def get_jitted(function):
    return JITTED.setdefault(function, jax.jit(function))


CODE_PATHS = {
    "one item": lambda function, mu, nu: function(mu, nu),
    "two batches": lambda function, mu, nu: get_first_item(
        function(repeat_as_batch(mu, 3), repeat_as_batch(nu, 3))
    ),
    "one to many": lambda function, mu, nu: get_first_item(function(repeat_as_batch(mu, 3), nu)),
    "table": lambda function, mu, nu: get_first_item(function(*create_table_batches(mu, nu))),
    "jit": lambda function, mu, nu: get_jitted(function)(mu, nu),
    "ragged under jit": lambda function, mu, nu: get_first_item(
        get_jitted(function)(*create_table_batches(mu, nu))
    ),
}


def parametrize_code_paths(**options):
    """Run `check(call, case)` on each code path. `jit` gets no 64-bit input: it would round it."""

    def decorate(check):
        @pytest.mark.slow(keep=1)
        @pytest.mark.parametrize("code_path", CODE_PATHS)
        @seeded
        @given(data=st.data())
        def test(code_path, data):
            types = {"dtypes": ("float32", "int16")} if "jit" in code_path else {}
            case = data.draw(list_cases(**options, **types))
            check(lambda function: CODE_PATHS[code_path](function, case.mu, case.nu), case)

        return test

    return decorate


def compute_unbiased(mu, nu):
    return kdist.squared_distance(mu, nu, unbiased=True)


@parametrize_code_paths()
def test_distances(call, case):
    for function in (kdist.squared_distance, compute_unbiased):
        expected = reference.squared_distance(
            ENERGY, case.x, case.y, case.a, case.b, function is compute_unbiased
        )
        assert abs(call(function) - expected) <= case.compute_tolerance(not case.is_64_bit)


def select_three(mu, nu):
    return kdist.select(mu, 3, candidates=nu)


@parametrize_code_paths()
def test_select(call, case):
    result = call(select_three)
    minimum = reference.find_best_subset(ENERGY, case.x, 3, case.a, case.y)[0]
    selected = case.y[np.asarray(result.indices)]
    assert len(set(result.indices.tolist())) == 3
    value = reference.squared_distance(ENERGY, case.x, selected, case.a)
    assert value <= minimum + 100 * case.compute_tolerance(False) + 1e-6 * minimum * (
        not case.is_64_bit
    )
    assert abs(result.squared_distance - value) <= case.compute_tolerance(not case.is_64_bit)


@parametrize_code_paths()
def test_shares(call, case):
    h, shares = reference.compute_matrix(ENERGY, case.x, case.y), np.asarray(call(kdist.shares))
    a, margin = case.a / case.a.sum(), h - h.min(axis=1, keepdims=True)
    is_nearest = margin <= 1e-3 + 0.3 * (h > 1000)  # rounding decides an outlier's near ties
    assert (shares[: len(case.y)] <= a @ is_nearest + 1e-6).all()
    assert shares[: len(case.y)].sum() == pytest.approx(1, abs=1e-5)


def run_permutation_test(mu, nu):
    return kdist.two_sample_test(mu, nu, permutations=1999)


@parametrize_code_paths(weighted=False)
def test_two_sample_test(call, case):
    (n, m), pool = (len(case.x), len(case.y)), np.vstack([case.x, case.y])
    signs = np.r_[np.full(n, 1 / n), np.full(m, -1 / m)]
    w = np.vstack([signs, np.random.default_rng(0).permuted(np.tile(signs, (4000, 1)), axis=1)])
    values = -((w @ reference.compute_matrix(ENERGY, pool, pool)) * w).sum(axis=1) * n * m / (n + m)
    result, margin = call(run_permutation_test), 100 * case.compute_tolerance(False)
    assert abs(result.statistic - values[0]) <= SIZE * case.compute_tolerance(not case.is_64_bit)
    min_pvalue, max_pvalue = (
        (values >= values[0] + margin).mean(),
        (values >= values[0] - margin).mean(),
    )
    assert min_pvalue - 0.06 <= result.pvalue <= max_pvalue + 0.06


def compress_and_cluster(mu, nu):
    return kdist.compress(mu, 2), kdist.kmeans(mu, 2)


@pytest.mark.slow
@pytest.mark.parametrize("wrap", [lambda f: f, get_jitted], ids=["host", "jit"])
@seeded
@given(data=st.data())
def test_compress_and_kmeans(wrap, data):
    case = data.draw(list_cases(("float32",)) if wrap is get_jitted else list_cases())
    diracs, clusters = wrap(compress_and_cluster)(case.mu, case.nu)
    rounding = 4 * np.spacing(abs(np.asarray(diracs.points)).max())
    points = np.asarray(diracs.points, float) - case.origin
    value = reference.squared_distance(ENERGY, case.x, points, case.a, diracs.weights)
    margin = rounding + 1e-5 * np.ptp(case.x) * (not case.is_64_bit) + 1e-3 + 1e-14 * np.ptp(case.x)
    assert abs(diracs.squared_distance - value) <= margin
    assert value <= reference.find_best_subset(ENERGY, case.x, 2, case.a)[0] + margin
    squared_distances = reference.compute_matrix(
        kdist.Energy(2), case.x, np.asarray(clusters.points, float) - case.origin
    )
    expected = squared_distances.min(axis=1) @ case.a / case.a.sum()
    assert clusters.inertia == pytest.approx(expected, rel=1e-3, abs=1e-3)


@pytest.mark.parametrize("copies", [1, 24])
@seeded
@given(case=list_cases())
@pytest.mark.slow
def test_pairwise_search_and_potential(copies, case):
    sets, tolerance = [case.mu, case.nu] * copies, case.compute_tolerance(False)
    expected = reference.squared_distance(ENERGY, case.x, case.y, case.a, case.b)
    assert abs(kdist.pairwise(sets)[1, 0] ** 2 - expected) <= tolerance + 1e-6 * expected
    distances = kdist.search(sets[::2], sets[1::2] * 4, 1).distances
    assert abs(distances[0, 0] ** 2 - expected) <= tolerance + 1e-6 * expected
    values = kdist.potential(case.mu, case.nu.points[: len(case.y)])
    exact = reference.compute_matrix(ENERGY, case.y, case.x) @ case.a / case.a.sum()
    np.testing.assert_allclose(values, exact, rtol=1e-5, atol=1e-4)
