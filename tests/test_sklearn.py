import pickle

import numpy as np
import pandas as pd
import pytest
from sklearn.base import clone
from sklearn.cluster import DBSCAN
from sklearn.compose import ColumnTransformer
from sklearn.linear_model import LogisticRegression
from sklearn.neighbors import KNeighborsClassifier
from sklearn.pipeline import make_pipeline
from sklearn.utils import estimator_checks

from kdist import text
from kdist.sklearn import DistanceTransformer, SetVectorizer, TextVectorizer

TEXTS = ["cats purr", "a kitten sleeps", "income tax law", "taxes rose", "", None]
LABELS = [0, 0, 1, 1, 0, 1]


@pytest.mark.parametrize("estimator", [SetVectorizer(32), DistanceTransformer()], ids=repr)
def test_the_estimator_checks(estimator):
    results = estimator_checks.check_estimator(estimator, on_skip=None)
    assert sum(result["status"] == "passed" for result in results) > 40


@pytest.mark.parametrize(
    "name",
    [
        "estimator_cloneable",
        "estimator_repr",
        "valid_tag_types",
        "no_attributes_set_in_init",
        "parameters_default_constructible",
        "get_params_invariance",
        "set_params",
        "do_not_raise_errors_in_init_or_set_params",
        "transformers_unfitted",
    ],
)
def test_the_checks_that_need_no_numeric_input(name):
    assert getattr(estimator_checks, f"check_{name}")("TextVectorizer", TextVectorizer()) is None


@pytest.mark.parametrize(
    "steps",
    [
        (TextVectorizer(), LogisticRegression()),
        (TextVectorizer(weights="tfidf"), LogisticRegression()),
        (DistanceTransformer(), KNeighborsClassifier(1, metric="precomputed")),
    ],
)
def test_a_pickled_pipeline_classifies_texts_among_empty_ones(steps):
    stored = pickle.dumps(clone(make_pipeline(*steps)).fit(pd.Series(TEXTS), LABELS))
    assert len(stored) < 50_000
    assert pickle.loads(stored).predict(["my cat", "a tax", "", "?"])[:2].tolist() == [0, 1]


def test_distances_of_texts_are_finite_with_a_zero_diagonal():
    matrix = DistanceTransformer().fit_transform(TEXTS)
    np.testing.assert_allclose(matrix[:4, :4], text.distances(TEXTS[:4]), atol=1e-6)
    np.testing.assert_allclose(matrix[4], [2**0.5] * 4 + [0, 0], rtol=1e-6)
    assert DBSCAN(0.1, min_samples=2, metric="precomputed").fit_predict(matrix).max() == 0


def test_a_column_of_texts_gives_named_features():
    transformer = ColumnTransformer([("words", TextVectorizer(8), "body")])
    frame = transformer.set_output(transform="pandas").fit_transform(pd.DataFrame({"body": TEXTS}))
    assert frame.columns[-1] == "words__textvectorizer7"
    with pytest.raises(ValueError, match="one column of texts"):
        TextVectorizer().fit(pd.DataFrame({"body": TEXTS}))


def test_sets_of_unequal_size_are_classified_by_their_spread(rng):
    sets = [rng.normal(0, 1 + 3 * (i % 2), (20 + i % 5, 2)) for i in range(24)]
    for steps in (
        (SetVectorizer(), KNeighborsClassifier(1)),
        (DistanceTransformer(), KNeighborsClassifier(1, metric="precomputed")),
    ):
        assert make_pipeline(*steps).fit(sets[:12], [0, 1] * 6).score(sets[12:], [0, 1] * 6) == 1
