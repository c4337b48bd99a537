"""A corpus as word numbers, and the counts that the methods start from."""

from collections.abc import Callable, Iterable
from typing import NamedTuple

import numpy as np
from scipy import sparse

from kdist.text.blocks import split_into_blocks
from kdist.text.tokens import Text, tokenize

Rounds = Callable[[int], Iterable[int]]
"""`range`, or the same with a progress bar."""


class Corpus(NamedTuple):
    """Texts end to end. `word` and `text` have one entry for each occurrence."""

    words: list[str]  # most frequent first
    word: np.ndarray
    text: np.ndarray  # ascending

    def count_terms(self) -> sparse.csr_array:
        """How often each word (column) occurs in each text that has any (row)."""
        counts = sparse.csr_array((np.ones(len(self.word)), (self.text, self.word)))
        return counts[np.diff(counts.indptr) > 0]

    def count_cooccurrences(self, window: int) -> sparse.csr_array:
        """The symmetric matrix to which two words of a text, `gap` apart, add 1 / gap."""
        shape = len(self.words), len(self.words)
        counts = sparse.csr_array(shape, dtype=np.float32)
        for gap in range(1, window + 1):
            same_text = self.text[gap:] == self.text[:-gap]
            pairs = self.word[gap:][same_text], self.word[:-gap][same_text]
            counts += sparse.csr_array((np.full(len(pairs[0]), 1 / gap, np.float32), pairs), shape)
        return counts + counts.T


def read_corpus(texts: list[Text], min_count: int) -> Corpus:
    """Tokenise as `keywords` does, and drop the words that occur under `min_count` times."""
    word_ids: dict[str, int] = {}
    word_blocks, text_blocks = [np.zeros(0, np.int32)], [np.zeros(0, np.int32)]
    for block in split_into_blocks(texts):
        tokens = tokenize(texts[block])
        block_ids = [word_ids.setdefault(word, len(word_ids)) for word in tokens.vocabulary]
        word_blocks.append(np.array(block_ids, np.int32)[tokens.word])
        text_blocks.append(tokens.text.astype(np.int32) + block.start)
    word, text = np.concatenate(word_blocks), np.concatenate(text_blocks)

    spellings = list(word_ids)
    counts = np.bincount(word, minlength=len(word_ids)).tolist()
    frequent = [word_id for word_id, count in enumerate(counts) if count >= min_count]
    frequent.sort(key=lambda word_id: (-counts[word_id], spellings[word_id]))
    ranks = np.full(len(word_ids), -1, np.int32)
    ranks[frequent] = np.arange(len(frequent))
    kept = ranks[word] >= 0
    return Corpus([spellings[word_id] for word_id in frequent], ranks[word[kept]], text[kept])
