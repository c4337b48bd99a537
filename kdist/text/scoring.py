"""Score texts against each other under one set of options."""

import hashlib
from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any, Literal, Self

import numpy as np

import kdist
from kdist._core.options import check_count
from kdist._core.sets import NO_FINGERPRINT, Sets, create_sets
from kdist._core.storage import JsonObject, decode_kernel, encode_kernel
from kdist._core.types import Key
from kdist.embedding import MAX_DIM, embed_sets
from kdist.linkage import label_components
from kdist.text.blocks import as_texts, split_into_blocks
from kdist.text.limits import MAX_KEYWORDS, check_length
from kdist.text.measures.coverage import Coverage
from kdist.text.measures.pieces import measure_pieces
from kdist.text.measures.texts import measure_texts
from kdist.text.measures.weights import fit_idf_weights
from kdist.text.settings import Weights, configure
from kdist.text.tokens import Text, as_string
from kdist.text.vectors import Vectors

type Unit = Literal["pieces", "stemmed words", "words"]

# The energy term credits related words. The narrow one stresses shared words, which keeps the
# faint likeness of all words from adding up in a long text.
_KERNELS = {
    "pieces": kdist.Energy(2) + 0.5 * kdist.Gaussian(0.35),
    "stemmed words": kdist.Energy() + 4 * kdist.Gaussian(0.35),
    "words": kdist.Energy(),
}
_PROBE_TEXT = "Rivers carry sediment towards distant coastal plains"


class Scorer:
    """Settings under which a text's measure does not depend on the order of its words."""

    def __init__(
        self,
        vectors: Any = None,
        *,
        normalize: bool | None = None,
        kernel: Any = None,
        weights: Weights | None = None,
        stop_words: Iterable[str] | None = None,
        language: str = "en",
    ) -> None:
        if normalize is None:  # a kernel that has no angles has only d
            normalize = kernel is None or getattr(kernel, "offset", None) is not None
        settings = configure(
            vectors,
            kernel=kernel,
            weights=("sublinear" if normalize else "rarity") if weights is None else weights,
            stop_words=stop_words,
            language=language,
        )
        self.unit: Unit = "words"  # an encoder or the caller's kernel gets the vectors as they are
        if normalize and kernel is None and isinstance(settings.vectors, Vectors):
            self.unit = "pieces" if settings.vectors.is_static and not weights else "stemmed words"
        self.kernel = _KERNELS[self.unit] if kernel is None else kernel
        if normalize and getattr(self.kernel, "offset", None) is None:
            raise ValueError(f"normalize=True needs a kernel that has angles; got {kernel!r}")
        self.normalize = bool(normalize)
        self.coverage = Coverage()
        if normalize:
            listed = frozenset() if stop_words is None else settings.stop_words
            settings = replace(settings, stop_words=listed, keeps_all_words=True)
        self.settings = replace(settings, merge_forms=False, reads_names=False)

    def fit(self, texts: list[Text]) -> Self:
        """Freeze the weights that depend on the whole input, so that no later text changes them."""
        if self.settings.weights == "tfidf":
            self.settings = replace(self.settings, weights=fit_idf_weights(texts, self.settings))
        return self

    def get_settings(self) -> JsonObject:
        """Return every option as JSON, with a few vectors by which to recognize their source."""
        weights, vectors = self.settings.weights, self.settings.vectors
        if isinstance(weights, Mapping):
            weights = {word: float(weight) for word, weight in weights.items()}
        elif callable(weights):
            raise ValueError(f"weights={weights!r} cannot be saved: pass a name or a mapping")
        return {
            "vectors": getattr(vectors, "source", None),
            "probe": self._compute_probe(),
            "unit": self.unit,
            "kernel": encode_kernel(self.kernel),
            "normalize": self.normalize,
            "weights": weights,
            "stop_words": sorted(self.settings.stop_words),
            "language": self.settings.language,
        }

    @classmethod
    def from_settings(cls, saved: JsonObject, vectors: Any = None) -> Self:
        """Return the scorer that gave `saved`. `vectors` replaces the source that it names."""
        if vectors is None and saved["vectors"] is None:
            raise ValueError("the vectors were not loaded by name or path: pass them as vectors")
        options = {name: saved[name] for name in ("normalize", "weights", "stop_words", "language")}
        source = saved["vectors"] if vectors is None else vectors
        scorer = cls(source, kernel=decode_kernel(saved["kernel"]), **options)
        scorer.unit = saved["unit"]
        probe = scorer._compute_probe()
        if len(probe) != len(saved["probe"]) or not np.allclose(probe, saved["probe"], atol=1e-3):
            raise ValueError(f"vectors={source!r} differ from those that the texts were saved with")
        return scorer

    def measure(self, texts: list[Text], coverage: Coverage | None = None) -> Sets:
        """Return the texts' measures. Copies of a text that has no word share a fingerprint too."""
        check_length(max(map(len, texts), default=0))
        if self.unit == "pieces":
            sets, word_counts = measure_pieces(texts, self.settings)
        else:
            is_stemmed = self.unit == "stemmed words"
            settings = replace(self.settings, near_stems=is_stemmed, uses_principal_axes=is_stemmed)
            terms = measure_texts(texts, settings)
            sets = create_sets(terms.table, terms.row, terms.weight, terms.counts)
            word_counts = terms.words.word_counts
        (coverage or self.coverage).add(word_counts, sets.lengths)
        # An encoder's points may differ by rounding between copies.
        for index in np.flatnonzero((sets.lengths == 0) | callable(self.settings.vectors)):
            if string := as_string(texts[index]).strip().encode(errors="surrogatepass"):
                sets.fingerprints[index] = int.from_bytes(hashlib.sha256(string).digest()[:8])
        return sets

    def embed(self, texts: list[Text], dim: int, key: Key = None) -> np.ndarray:
        """Return each text's vector, as `embed_texts` does."""
        if not self.normalize:
            raise ValueError("vectors estimate angles, and so need normalize=True")
        if self.settings.weights == "tfidf":
            raise ValueError('weights="tfidf" must be fitted: use kdist.sklearn.TextVectorizer')
        result = np.empty((len(texts), check_count(dim, "dim", MAX_DIM)), np.float32)
        for block in split_into_blocks(texts, scale=self.settings.block_scale):
            result[block] = embed_sets(self.measure(texts[block]), self.kernel, dim, key)
        return result

    def compute_matrix(self, texts: list[Text], others: list[Text] | None) -> np.ndarray:
        """Return the distance from each text to each of `others`, or of `texts`."""
        batch, left, right = self._number_items(texts, others)
        (row_items, rows), (column_items, columns) = _index_items(left), _index_items(right)
        if len(row_items) and len(column_items):
            corpus = None if others is None else batch[column_items]
            matrix = kdist.pairwise(batch[row_items], corpus, **self._options)
            matrix[np.intersect1d(row_items, column_items, return_indices=True)[1:]] = 0
            if not all(np.array_equal(axis, range(len(axis))) for axis in (rows, columns)):
                matrix = matrix[rows].take(columns, axis=1)
            matrix[left < 0], matrix[:, right < 0] = np.nan, np.nan
        else:
            matrix = np.full((len(left), len(right)), np.nan, np.float32)
        for row in np.flatnonzero(left < -1):
            matrix[row, right == left[row]] = 0
        return np.asarray(matrix)

    def compute_paired(self, texts: list[Text], others: list[Text]) -> np.ndarray:
        """Return the distance from each text to the one at the same index of `others`."""
        result = np.full(len(texts), np.nan, np.float32)
        for block in split_into_blocks(texts, others, scale=2 * self.settings.block_scale):
            batch, left, right = self._number_items(texts[block], others[block])
            result[block][(left == right) & (left != -1)] = 0
            if (differ := (left >= 0) & (right >= 0) & (left != right)).any():
                mus, nus = batch.view(left[differ]), batch.view(right[differ])
                result[block][differ] = kdist.distance(mus, nus, **self._options)
        return result

    def find_nearest(
        self, texts: list[Text], others: list[Text] | None, k: int, threshold: float
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return the indices and distances of each text's k nearest others within `threshold`."""
        check_threshold(threshold)
        shape = len(texts), check_count(k, "k", MAX_KEYWORDS)
        batch, left, right = self._number_items(texts, others)
        indices, distances = np.full(shape, -1), np.full(shape, np.nan, np.float32)
        queries, searched = np.flatnonzero(left >= 0), np.flatnonzero(right >= 0)
        if (k := min(k, len(searched) - (others is None))) > 0 and len(queries):
            corpus = None if others is None else batch[right[searched]]
            matches, values = kdist.search(batch[left[queries]], corpus, k, **self._options)
            values[right[searched[matches]] == left[queries, None]] = 0
            order = np.arange(len(queries))[:, None], np.lexsort((matches, values))
            indices[queries, :k] = searched[matches[order]]
            distances[queries, :k] = values[order]
        for row in np.flatnonzero(left < -1):
            copies = np.flatnonzero(right == left[row])
            copies = copies[(copies != row) | (others is not None)][: shape[1]]
            indices[row, : len(copies)] = copies
            distances[row, : len(copies)] = 0
        is_beyond = distances > threshold
        indices[is_beyond] = -1
        distances[is_beyond] = np.nan
        return indices, distances

    def find_groups(self, texts: list[Text], threshold: float) -> np.ndarray:
        """Return each text's first text that a chain of distances up to `threshold` reaches."""
        check_threshold(threshold)
        batch, labels, _ = self._number_items(texts, None)
        items, indices = _index_items(labels)
        if threshold > 0 and len(items) > 1:
            components = label_components(batch[items], threshold, **self._options)
            labels = np.where(labels < 0, labels, components[indices])
        _, first, group = np.unique(labels, return_index=True, return_inverse=True)
        return np.where(labels == -1, np.arange(len(texts)), first[group])

    @property
    def _options(self) -> dict[str, Any]:
        return {"kernel": self.kernel, "normalize": self.normalize}

    def _compute_probe(self) -> list[float]:
        if isinstance(vectors := self.settings.vectors, Vectors):
            points = vectors.array[:: len(vectors) // 16 + 1]
        else:
            [(points, _)] = vectors([_PROBE_TEXT])
        return list(np.asarray(points, float)[:, :4].round(5).ravel().tolist())

    def _number_items(
        self, texts: list[Text], others: list[Text] | None
    ) -> tuple[kdist.Ragged, np.ndarray, np.ndarray]:
        """Return one batch for both lists, and each text's item in it, which its copies share.

        The item of a blank text is −1, and that of any other text with no word is lower.
        """
        sets = self.measure(as_texts(texts + (others or []), "texts and others"))
        _, first, inverse = np.unique(sets.fingerprints, return_index=True, return_inverse=True)
        has_words = sets.lengths > 0
        items = np.where(has_words, (np.cumsum(has_words) - 1)[first[inverse]], -2 - inverse)
        items[sets.fingerprints == NO_FINGERPRINT] = -1
        return (
            sets.to_batch(),
            items[: len(texts)],
            items if others is None else items[len(texts) :],
        )


def _index_items(items: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the distinct non-negative items, and each item's index among them or −1."""
    distinct = np.unique(items[items >= 0])
    return distinct, np.where(items < 0, -1, np.searchsorted(distinct, items))


def check_threshold(threshold: float) -> None:
    """Refuse a threshold that is negative or NaN."""
    if not threshold >= 0:
        raise ValueError(f"threshold must be a distance of 0 or more; got {threshold!r}")
