"""A table of word vectors."""

import hashlib
import os
from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property
from itertools import repeat
from pathlib import Path
from typing import NamedTuple
from unicodedata import is_normalized

import numpy as np
from numpy.typing import ArrayLike

import kdist
from kdist.text.spelling import normalize
from kdist.text.vectors import formats

_WORDS_PER_BLOCK = 2048  # keeps temporaries in the processor's cache


class Embedding(NamedTuple):
    """Words as points `[n, d]`, their frequency ranks, and whether the vectors cover them."""

    points: np.ndarray
    ranks: np.ndarray
    known: np.ndarray


class Vectors:
    """Words and one vector for each, most frequent word first.

    Args:
        words: `n` strings. A word's position is its frequency rank. Of a repeated word, the
            first row is kept.
        array: their vectors, `[n, d]`.

    >>> vectors = Vectors(["cat", "dog", "tax"], [[1, 0], [0.8, 0.6], [0, -1]])
    >>> len(vectors), vectors.dim, "cat" in vectors, vectors["tax"].tolist()
    (3, 2, True, [0.0, -1.0])
    """

    is_multilingual = is_static = False
    source: str | None = None
    """What `load_vectors` takes to give this table again, with a model's revision."""

    def __init__(self, words: Iterable[str], array: ArrayLike) -> None:
        self.words = list(words)
        self.array = np.asanyarray(array, np.float32)
        if self.array.ndim != 2 or len(self.array) != len(self.words) or not self.array.size:
            raise ValueError(
                f"array must have one row for each of the {len(self.words)} words and not be "
                f"empty, but its shape is {self.array.shape}"
            )
        if kinds := set(map(type, self.words)) - {str, np.str_}:
            raise ValueError(f"words must be strings; got {kinds.pop().__name__}")
        self._rows = dict(zip(reversed(self.words), range(len(self) - 1, -1, -1), strict=True))
        if len(self._rows) < len(self):
            first = sorted(self._rows.values())
            self.words = [self.words[row] for row in first]
            self.array = self.array[first]
            self._rows = {word: row for row, word in enumerate(self.words)}
        self._normalized_rows: dict[bool, dict[str, int]] = {}

    @property
    def dim(self) -> int:
        """The length of a vector."""
        return int(self.array.shape[1])

    @cached_property
    def principal_axes(self) -> np.ndarray:
        """The axes `[d, d]` along which the commoner words' directions spread, widest first."""
        units = normalize_rows(np.asarray(self.array[:30_000]))
        axes = np.linalg.eigh((units.T @ units).astype(float))[1][:, ::-1]
        # LAPACK's signs are arbitrary, and a saved index must match on any machine.
        return np.where(axes.max(axis=0) < -axes.min(axis=0), -axes, axes).astype(np.float32)

    @cached_property
    def centre(self) -> np.ndarray:
        """The mean direction of a long text whose words follow Zipf's law and weigh by rarity."""
        units = normalize_rows(np.asarray(self.array[:30_000]))
        ranks = np.arange(len(units), dtype=np.float32)
        return np.asarray(np.average(units, 0, np.log(2 + ranks) / (30 + ranks)))

    def __len__(self) -> int:
        return len(self.words)

    def __iter__(self) -> Iterator[str]:
        return iter(self.words)

    def __contains__(self, word: str) -> bool:
        return bool(self.embed([word]).known[0])

    def __getitem__(self, word: str) -> np.ndarray:
        points, _, known = self.embed([word])
        if not known[0]:
            raise KeyError(f"the vectors do not cover {word!r}")
        return np.asarray(points[0])

    def __repr__(self) -> str:
        return f"<Vectors: {len(self):,} words, {self.dim} dimensions>"

    def embed(self, words: Iterable[str], *, language: str | None = None) -> Embedding:
        """Look many words up at once.

        A word that is not in the table as written matches a row that differs only in case or in
        its Unicode form. Failing that, or if its row is zero, it is unknown: it ranks last, and
        its point is a unit vector that depends on its spelling alone.

        Args:
            words: the words. The work is per item, so pass each distinct word once.
            language: if given, the words are in that language's lower case, and each gets the most
                frequent of the rows that differ from it only so.

        >>> embedding = Vectors(["the", "Paris"], [[1, 0], [0, 2]]).embed(["paris", "zzz"])
        >>> embedding.points[0].tolist(), embedding.ranks.tolist(), embedding.known.tolist()
        ([0.0, 2.0], [1, 2], [True, False])
        """
        words = list(words)
        ranks = _look_up_rows(self._rows, words)
        others = np.flatnonzero(ranks < 0) if language is None else np.arange(len(words))
        if len(others):
            normal = words if language else [normalize(words[i]) for i in others]
            exact_rows = ranks if language else _look_up_rows(self._rows, normal)
            normalized_rows = _look_up_rows(self._get_normalized_rows(language or "en"), normal)
            ranks[others] = np.where(
                (exact_rows < 0) | ((normalized_rows >= 0) & (normalized_rows < exact_rows)),
                normalized_rows,
                exact_rows,
            )
        points = np.asarray(self.array)[ranks]
        absent = np.flatnonzero(ranks < 0)
        for start in range(0, len(absent), _WORDS_PER_BLOCK):
            block = absent[start : start + _WORDS_PER_BLOCK]
            points[block], ranks[block] = self._embed_absent([words[i] for i in block])
        known = np.asarray(points.any(axis=1))
        unknown = np.flatnonzero(~known)
        points[unknown] = hash_to_unit_vectors([words[i] for i in unknown], self.dim)
        ranks[unknown] = self._last_rank
        return Embedding(points, ranks, known)

    def most_similar(self, word: str, k: int = 10) -> list[tuple[str, float]]:
        """The `k` other words nearest to `word`, each with its cosine, nearest first.

        >>> Vectors(["cat", "dog", "tax"], [[1, 0], [3, 1], [0, 1]]).most_similar("cat", 1)[0][0]
        'dog'
        """
        return self._find_nearest_words([word], [1], k)

    def analogy(self, a: str, b: str, c: str, k: int = 1) -> list[tuple[str, float]]:
        """`a` is to `b` as `c` is to what? The `k` other words nearest to b − a + c.

        The three vectors are scaled to unit length first. Each word comes with its cosine.

        >>> words = ["man", "king", "woman", "queen", "pear"]
        >>> array = [[1, 0, 0], [1, 0, 1], [0, 1, 0], [0, 1, 1], [1, 1, -1]]
        >>> Vectors(words, array).analogy("man", "king", "woman")[0][0]
        'queen'
        """
        return self._find_nearest_words([a, b, c], [-1, 1, 1], k)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the table in word2vec's text format, which gensim and `load_vectors` open.

        Args:
            path: the file, replaced only on success. A name that ends in `.bin` gets the binary
                format; a further `.gz`, `.bz2` or `.xz` compresses either.
        """
        formats.write_vectors(Path(path).expanduser(), self.words, self.array)

    @property
    def _last_rank(self) -> int:
        return len(self)

    def _get_normalized_rows(self, language: str) -> dict[str, int]:
        """The first row of each normal spelling, among the words that are not written in it."""
        if (is_turkish := language == "tr") not in self._normalized_rows:
            self._normalized_rows[is_turkish] = {
                normalize(word, language): self._rows[word]
                for word in reversed(self.words)
                if not (word == word.lower() and word.isalnum() and is_normalized("NFKC", word))
                and "'" not in word
                and "’" not in word
            }
        return self._normalized_rows[is_turkish]

    def _embed_absent(self, words: list[str]) -> tuple[np.ndarray, np.ndarray]:
        """Points and ranks of words that have no row. A zero point means unknown."""
        return np.zeros((len(words), self.dim), np.float32), np.full(len(words), self._last_rank)

    def _find_nearest_words(
        self, words: Sequence[str], signs: Sequence[int], k: int
    ) -> list[tuple[str, float]]:
        if k < 1:
            raise ValueError(f"k must be at least 1, not {k}")
        query = np.array(signs, np.float32) @ normalize_rows(
            np.stack([self[word] for word in words])
        )
        skipped = {-1, *self.embed(words).ranks.tolist()}  # −1 marks a shortfall
        rows, cosines = kdist.nearest(query[None], self.array, min(k + len(words), len(self)))
        matches = zip(rows[0].tolist(), cosines[0].tolist(), strict=True)
        return [(self.words[row], cosine) for row, cosine in matches if row not in skipped][:k]


def normalize_rows(array: np.ndarray) -> np.ndarray:
    """Rows scaled to length 1. Zero rows stay zero."""
    lengths = np.sqrt(np.einsum("nd,nd->n", array, array))[:, None]
    return np.asarray(array / np.where(lengths > 0, lengths, 1))


def _look_up_rows(rows: dict[str, int], words: list[str]) -> np.ndarray:
    return np.fromiter(map(rows.get, words, repeat(-1)), np.int64, len(words))


def hash_to_unit_vectors(words: list[str], dim: int) -> np.ndarray:
    """Unrelated directions that depend on the words' spellings alone."""
    digests = (hashlib.shake_128(word.encode(errors="replace")).digest(dim) for word in words)
    coordinates = np.frombuffer(b"".join(digests), np.int8).reshape(len(words), dim)
    return normalize_rows(coordinates + np.float32(0.5))
