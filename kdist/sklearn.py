"""scikit-learn transformers from texts or point sets to vectors or to precomputed distances.

A set is an array `[n, d]` or a `Measure`. Each row of a numeric matrix is a set of scalars.
"""

from collections.abc import Collection
from typing import Any, Self

import numpy as np
from sklearn.base import BaseEstimator, ClassNamePrefixFeaturesOutMixin, TransformerMixin
from sklearn.utils import Tags
from sklearn.utils.validation import check_is_fitted, validate_data

import kdist
from kdist._batching.call import Call
from kdist._batching.conversion import as_batch, convert_to_sets
from kdist.kernels import Kernel
from kdist.text.blocks import as_texts
from kdist.text.scoring import Scorer
from kdist.text.settings import Weights
from kdist.text.tokens import Text

UNRELATED_DISTANCE = 2**0.5
"""The distance of a text with no word from any other: that of orthogonal vectors."""


class _Transformer(ClassNamePrefixFeaturesOutMixin, TransformerMixin, BaseEstimator):
    """Input checks, and the options for texts, which are those of `kdist.text.distances`."""

    kernel: Kernel | None
    vectors: Any
    weights: Weights | None
    stop_words: Collection[str] | None
    language: str

    def _fit_texts(self, texts: list[Text]) -> None:
        scorer = self._create_scorer(self.weights).fit(texts)
        # The vectors are loaded again on use, so that a pickle stays small.
        self.weights_ = scorer.settings.weights if self.weights == "tfidf" else self.weights

    def _create_scorer(self, weights: Weights | None) -> Scorer:
        options: dict[str, Any] = {"stop_words": self.stop_words, "language": self.language}
        normalize = getattr(self, "normalize", None)
        return Scorer(
            self.vectors, normalize=normalize, kernel=self.kernel, weights=weights, **options
        )

    def _check_sets(self, sets: Any, reset: bool) -> Any:
        is_list = isinstance(sets, list | tuple) and bool(sets)
        is_sequence = is_list or getattr(sets, "ndim", 0) == 1
        is_batch = isinstance(sets, kdist.Ragged | kdist.Measure) or getattr(sets, "ndim", 0) == 3
        if is_batch or (is_sequence and isinstance(as_batch(list(sets)[:1]), kdist.Ragged)):
            return sets if is_batch else kdist.ragged(list(sets))
        return validate_data(self, sets, reset=reset, dtype=[np.float64, np.float32])[..., None]

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.transformer_tags.preserves_dtype = ["float32"]
        return tags


class TextVectorizer(_Transformer):
    """Transform texts to the vectors of `kdist.text.embed_texts`. An empty text gives zeros.

    Args:
        dim: The size of a vector.
        random_state: The integer seed of the random features.
        vectors, kernel, weights, stop_words, language: As in `kdist.text.distances`.
            `fit` learns `weights="tfidf"`.

    Example:
        >>> TextVectorizer(dim=384).fit_transform(["cats purr", ""]).shape
        (2, 384)
    """

    def __init__(
        self,
        dim: int = 512,
        *,
        vectors: Any = None,
        kernel: Kernel | None = None,
        weights: Weights | None = None,
        stop_words: Collection[str] | None = None,
        language: str = "en",
        random_state: int = 0,
    ) -> None:
        self.dim, self.random_state = dim, random_state
        self.vectors, self.kernel, self.weights = vectors, kernel, weights
        self.stop_words, self.language = stop_words, language

    def fit(self, X: Any, y: Any = None) -> Self:
        """Check the options, and fit the weights on the texts `X`."""
        self._fit_texts(_check_texts(X))
        self._n_features_out = self.dim
        return self

    def transform(self, X: Any) -> np.ndarray:
        """Return `[len(X), dim]` in float32."""
        check_is_fitted(self)
        scorer = self._create_scorer(self.weights_)
        result = scorer.embed(_check_texts(X), self.dim, self.random_state)
        scorer.coverage.warn()
        return result

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.string, tags.input_tags.two_d_array = True, False
        return tags


class SetVectorizer(_Transformer):
    """Transform point sets to the vectors of `kdist.embed_measures`.

    Args:
        dim: The size of a vector.
        kernel: As in `kdist.embed_measures`. By default a Gaussian, whose scale `fit` sets to the
            median distance between the points.
        random_state: The integer seed of the random features.

    Example:
        >>> SetVectorizer(dim=64).fit_transform([np.eye(3), np.ones((5, 3))]).shape
        (2, 64)
    """

    def __init__(
        self, dim: int = 512, *, kernel: Kernel | None = None, random_state: int = 0
    ) -> None:
        self.dim, self.kernel, self.random_state = dim, kernel, random_state

    def fit(self, X: Any, y: Any = None) -> Self:
        """Choose the kernel for the sets `X`."""
        sets = self._check_sets(X, reset=True)
        self.kernel_ = self.kernel or kdist.Gaussian(_compute_scale(sets))
        self._n_features_out = self.dim
        return self

    def transform(self, X: Any) -> np.ndarray:
        """Return `[len(X), dim]` in float32."""
        check_is_fitted(self)
        sets = self._check_sets(X, reset=False)
        return np.asarray(kdist.embed_measures(sets, self.kernel_, self.dim, self.random_state))


class DistanceTransformer(_Transformer):
    """Transform texts or sets to their distances from the fitted ones, for `metric="precomputed"`.

    A text with no word is at 0 from its copies, and at √2 from any other text.

    Args:
        kernel: By default `Energy()` for sets, and as in `kdist.text.distances` for texts.
        normalize: By default False for sets, and True for texts.
        vectors, weights, stop_words, language: For texts, as in `TextVectorizer`.

    Example:
        >>> DistanceTransformer().fit([[0], [4]]).transform([[4]]).tolist()
        [[2.0, 0.0]]
    """

    def __init__(
        self,
        *,
        kernel: Kernel | None = None,
        normalize: bool | None = None,
        vectors: Any = None,
        weights: Weights | None = None,
        stop_words: Collection[str] | None = None,
        language: str = "en",
    ) -> None:
        self.kernel, self.normalize = kernel, normalize
        self.vectors, self.weights = vectors, weights
        self.stop_words, self.language = stop_words, language

    def fit(self, X: Any, y: Any = None) -> Self:
        """Keep the texts or sets `X`."""
        self.has_texts_ = _has_texts(X)
        self.corpus_ = _check_texts(X) if self.has_texts_ else self._check_sets(X, reset=True)
        if self.has_texts_:
            self._fit_texts(self.corpus_)
        self._n_features_out = len(getattr(self.corpus_, "points", self.corpus_))
        return self

    def transform(self, X: Any) -> np.ndarray:
        """Return the distance from each item of `X` to each fitted one."""
        check_is_fitted(self)
        items = _check_texts(X) if self.has_texts_ else self._check_sets(X, reset=False)
        return self._compute_distances(items, self.corpus_)

    def fit_transform(self, X: Any, y: Any = None) -> np.ndarray:
        """Return the symmetric matrix of distances within `X`, whose diagonal is 0."""
        return self._compute_distances(self.fit(X).corpus_, None)

    def _compute_distances(self, items: Any, corpus: Any) -> np.ndarray:
        if not self.has_texts_:
            kernel = self.kernel or kdist.Energy()
            normalize = bool(self.normalize)
            return np.asarray(kdist.pairwise(items, corpus, kernel=kernel, normalize=normalize))
        scorer = self._create_scorer(self.weights_)
        matrix = np.nan_to_num(scorer.compute_matrix(items, corpus), False, UNRELATED_DISTANCE)
        is_blank = [[not "".join(t).strip() for t in texts] for texts in (items, corpus or items)]
        matrix[np.ix_(*is_blank)] = 0
        scorer.coverage.warn()
        return matrix


def _has_texts(items: Any) -> bool:
    """Tell whether `items` is a sequence that holds a string or a list of tokens."""
    if isinstance(items, kdist.Measure) or len(getattr(items, "shape", [0])) != 1:
        return False
    values = items if isinstance(items, Collection) else ()
    firsts = (item[0] if isinstance(item, list | tuple) and item else item for item in values)
    return any(isinstance(first, str) for first in firsts)


def _check_texts(texts: Any) -> list[Text]:
    if isinstance(texts, str) or len(getattr(texts, "shape", [0])) != 1:
        raise ValueError(f"X must be a list or one column of texts; got {type(texts).__name__}")
    return as_texts(texts, "X")


def _compute_scale(sets: Any) -> float:
    """Return the median distance between the points of all sets, or 1 if they are one point."""
    points = convert_to_sets(Call.create(kdist.Energy(), None, {"X": sets})).table
    return float(kdist.median_distance(points)) if (points != points[0]).any() else 1.0
