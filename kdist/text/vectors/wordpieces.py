"""Word vectors composed from the input table of a model. No network is run."""

import json
import re
from functools import cached_property
from pathlib import Path

import numpy as np

from kdist._core.indexing import expand_ids, get_starts
from kdist.text.arrays import mask_strings
from kdist.text.vectors.cache import map_table, store_table
from kdist.text.vectors.models import Model, Splitter, report_invalid_file
from kdist.text.vectors.table import Vectors, hash_to_unit_vectors, normalize_rows

_MAX_RANKED_PIECE_COUNT = 4
_RANK_OF_A_LETTER = 1000
_MARKER = re.compile("^(##|▁|Ġ)")
_is_sign = re.compile(r"[!-/:-@\[-`{-~]*|[\[<].*[\]>]").fullmatch
needs_spelling = re.compile(r"[\d+#]|^\.").search


class WordPieceVectors(Vectors):
    """A word is the normalised sum of its word pieces.

    The table holds the words that are one piece. Any other word was too rare to get a piece of
    its own, so it ranks after them all, and the later the more pieces it takes.

    Attributes:
        pieces: `[p, d]`. A network's are centred. A static model's are partly whitened, and
            keep their lengths, in units of the median.
        word_pieces: The piece of each of `words`.
        is_static: Whether the model has no network, so that a piece's length is its importance.
    """

    def __init__(self, directory: Path) -> None:
        super().__init__(*map_table(directory))
        self.pieces = np.asarray(np.load(directory / "pieces.npy", mmap_mode="r"))
        # Mapped now and parsed on first use, so that it survives the removal of the cache entry.
        self._tokenizer_json = np.load(directory / "tokenizer.npy", mmap_mode="r")
        with np.load(directory / "facts.npz") as metadata:
            self._ranks, self._votes, self._surprisals, self.piece_lengths = metadata["columns"]
            self.word_pieces = metadata["word_pieces"]
            self.is_static = bool(metadata["is_static"])
        self._sorted_surprisals = np.sort(self._surprisals[self._surprisals > 0])
        self.is_multilingual = is_multilingual(self.words)

    @staticmethod
    def extract(model: Model, directory: Path) -> None:
        """Write into `directory` what the constructor needs of a model's files."""
        pieces, is_static = model.read_input_table()
        path = model.find_file("tokenizer.json")
        if not is_static:
            pieces -= pieces.mean(axis=0, dtype=np.float64)
        with report_invalid_file(path):
            splitter = Splitter(content := path.read_bytes())
        tokenizer = splitter.tokenizer
        names = [n for n in map(tokenizer.id_to_token, range(len(pieces))) if n is not None]
        pieces = pieces[: len(names)]  # a table may end with padding rows
        spellings = names = [_MARKER.sub("", name) for name in names]
        if splitter.is_byte_level:  # each character of a name stands for one byte
            spellings = [tokenizer.decode([i], False).strip() for i in range(len(names))]
        is_sign = mask_strings(_is_sign, spellings)
        pieces[is_sign] = 0  # a hyphen adds no meaning
        surprisals = _compute_surprisals(content, names, is_sign)
        if surprisals.any():
            order = np.argsort(surprisals, kind="stable")
        else:  # single characters stand in code point order, not by frequency
            order = np.flatnonzero(mask_strings(lambda text: len(text) > 1, spellings))
        order = order[~is_sign[order]]
        ids, counts = splitter.split([spellings[i] for i in order])
        whole = order[(counts == 1) & (np.append(ids, 0)[get_starts(counts)] == order)]
        words = [spellings[i] for i in whole]
        if is_static:
            _whiten(pieces, whole[:30_000])
        store_table(directory, Vectors(words, normalize_rows(pieces[whole])))
        ranks = np.where(mask_strings(str.isascii, spellings), _RANK_OF_A_LETTER, len(whole))
        ranks[whole] = np.arange(len(whole))
        # A word is known if most of its pieces carry meaning. An English model only spells other
        # scripts out, in pieces of one or two characters or bytes.
        is_meaningful = mask_strings(lambda text: any(map(str.isascii, text)), spellings)
        is_meaningful |= mask_strings(lambda name: len(name) > 2, names) | is_multilingual(words)
        is_meaningful &= ~mask_strings(re.compile(r"(?i)[\[<]unk[\]>]|\ufffd").search, spellings)
        votes = np.where(is_meaningful, 1, -1) * mask_strings(bool, spellings)
        metadata = {
            "columns": [ranks, votes, surprisals, _compute_lengths(pieces)],
            "word_pieces": whole,
            "is_static": is_static,
        }
        np.savez(directory / "facts.npz", **metadata)
        np.save(directory / "pieces.npy", pieces)
        np.save(directory / "tokenizer.npy", np.frombuffer(content, np.uint8))

    def split_words(self, words: list[str]) -> tuple[np.ndarray, ...]:
        """Return the words' pieces, end to end; and each word's piece count, rank and validity."""
        ids, counts = self._splitter.split(words)
        word = expand_ids(counts)
        if len(self._sorted_surprisals):  # as rare as its pieces are together
            surprisals = self._surprisals[ids]
            total, parts = (np.bincount(word, x, len(words)) for x in (surprisals, surprisals > 0))
            ranks = np.searchsorted(self._sorted_surprisals, total) * parts.astype(int)
        else:
            ranks = counts * len(self)
            ranks[counts == 1] = self._ranks[ids[counts[word] == 1]]  # as without its accent
        is_known = np.bincount(word, self._votes[ids], len(words)) > 0
        return ids, counts, np.minimum(ranks, self._last_rank), is_known

    @property
    def _last_rank(self) -> int:
        return _MAX_RANKED_PIECE_COUNT * len(self)

    @cached_property
    def _splitter(self) -> Splitter:
        return Splitter(self._tokenizer_json.tobytes())

    def _embed_absent(self, words: list[str]) -> tuple[np.ndarray, np.ndarray]:
        ids, counts, ranks, is_known = self.split_words(words)
        starts = get_starts(counts)
        sums = np.zeros((len(words), self.dim), np.float32)
        for position in range(counts.max()):
            longer = np.flatnonzero(is_known & (counts > position))
            sums[longer] += self.pieces[ids[starts[longer] + position]]
        points = normalize_rows(sums)
        # 1.5 and 5.1 have the same pieces, and so do C++ and C# apart from their signs.
        if (ambiguous := np.flatnonzero(mask_strings(needs_spelling, words) & (counts > 1))).size:
            offsets = hash_to_unit_vectors([words[i] for i in ambiguous], self.dim) / 2
            points[ambiguous] = normalize_rows(points[ambiguous] + offsets)
        return points, ranks


def _compute_lengths(pieces: np.ndarray) -> np.ndarray:
    return np.sqrt(np.einsum("pd,pd->p", pieces, pieces))


def _whiten(pieces: np.ndarray, by_rank: np.ndarray) -> None:
    """Shrink in place the directions that frequent words share, which make long texts alike."""
    lengths = _compute_lengths(pieces)
    units = normalize_rows(pieces[by_rank]).astype(float)
    weights = lengths[by_rank] ** 0.75 / (30 + np.arange(len(units)))  # by Zipf's law
    variances, axes = np.linalg.eigh((units.T * weights) @ units)
    # This symmetric matrix does not depend on the signs that LAPACK gives the axes.
    matrix = (axes * np.maximum(variances, 1e-3 * variances[-1]) ** -0.25) @ axes.T
    matrix = matrix if len(units) >= 1000 else np.eye(len(matrix))  # too few to estimate it
    lengths /= np.median(lengths[by_rank])
    for start in range(0, len(pieces), 2**14):
        block = slice(start, start + 2**14)
        pieces[block] = (
            normalize_rows(pieces[block] @ matrix.astype(np.float32)) * lengths[block, None]
        )


def _compute_surprisals(tokenizer_json: bytes, names: list[str], is_sign: np.ndarray) -> np.ndarray:
    """Return each piece's negative log frequency, or zeros if the tokenizer has no frequencies."""
    vocabulary = json.loads(tokenizer_json)["model"]["vocab"]
    scores = [score for _, score in vocabulary] if isinstance(vocabulary, list) else []  # Unigram
    surprisals = np.zeros(len(names))
    surprisals[: len(scores)] = np.negative(scores[: len(names)])
    lengths = np.log1p(np.fromiter(map(len, names), float))
    # Model2Vec 0.7 scores a piece by its length, so that the longest match is chosen.
    with np.errstate(invalid="ignore"):  # constant scores give NaN
        correlation = np.corrcoef(surprisals[~is_sign], lengths[~is_sign])[0, 1]
    return surprisals * (~is_sign & (correlation > -0.8))


def is_multilingual(words: list[str]) -> bool:
    """Whether a model's words are of many scripts."""
    return bool(mask_strings(str.isascii, words[:: 1 + len(words) // 5000]).mean() < 0.9)
