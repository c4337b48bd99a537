"""The words or phrases that are candidates for a text's measure."""

from itertools import product
from typing import NamedTuple

import numpy as np

from kdist._core.indexing import factorize
from kdist.text.arrays import group_within_texts, shift_left
from kdist.text.measures.roles import MAX_PHRASE_LENGTH
from kdist.text.measures.words import Words


class Terms(NamedTuple):
    """Runs of words, grouped by their text and their stems."""

    start: np.ndarray  # for each occurrence: its first entry in `Words`
    end: np.ndarray  # its last entry
    term: np.ndarray
    first: np.ndarray  # for each term: its first occurrence
    text: np.ndarray


def find_terms(words: Words, phrases: bool) -> Terms:
    """Return every word; or each name and negation, and the runs of up to four that split none."""
    start = end = np.arange(len(words.stem))
    key, text = words.stem, words.text
    if phrases:
        keys = _compute_run_keys(words)
        roles = words.roles
        # A longer indivisible run takes the entry of its first word, which is no term by itself.
        firsts = np.flatnonzero(~(roles.bound[words.token] & words.linked))
        lengths = np.diff(firsts, append=len(keys))
        firsts, lengths = firsts[lengths > MAX_PHRASE_LENGTH], lengths[lengths > MAX_PHRASE_LENGTH]
        runs = [words.stem[i : i + n].tobytes() for i, n in zip(firsts, lengths, strict=True)]
        keys[firsts, 0] = keys.max(initial=0) + 1 + factorize(runs)[1]
        extension = np.zeros(len(keys), int)
        extension[firsts] = lengths - 1
        opens = (roles.opens & ~roles.bound)[words.token]
        start, last = np.nonzero((keys >= 0) & opens[:, None])
        end = start + np.where(last, last, extension[start])
        closes = (roles.closes & ~shift_left(roles.bound))[words.token][end]
        start, end, last = start[closes], end[closes], last[closes]
        key = keys[start, last]
        text = text[start]
    first, term = group_within_texts(text, key)
    return Terms(start, end, term, first, text[first])


def _compute_run_keys(words: Words) -> np.ndarray:
    """[word, length − 1] -> a number that runs of the same stems share; −1 if there is no run."""
    keys = np.full((len(words.stem), MAX_PHRASE_LENGTH), -1)
    keys[:, 0] = words.stem
    for last in range(1, MAX_PHRASE_LENGTH):
        start = np.flatnonzero((keys[:-last, last - 1] >= 0) & words.linked[last:])
        extended = keys[start, last - 1] << 32 | words.stem[start + last]
        keys[start, last] = np.unique(extended, return_inverse=True)[1] + keys.max(initial=0) + 1
    return keys


def suppress_overlaps(terms: Terms, weight: np.ndarray) -> np.ndarray:
    """Mark phrases of which none contains another or overlaps it by two words, heaviest first."""
    term_table = np.full((MAX_PHRASE_LENGTH, terms.end.max(initial=0) + MAX_PHRASE_LENGTH), -1)
    is_short = terms.end - terms.start < MAX_PHRASE_LENGTH  # a longer term overlaps no other
    term_table[(terms.end - terms.start)[is_short], terms.start[is_short]] = terms.term[is_short]
    starts = [np.flatnonzero(row >= 0) for row in term_table]
    pairs = []
    for last, shift, other_last in product(range(MAX_PHRASE_LENGTH), repeat=3):
        overlap = min(last - shift, other_last) + 1
        if overlap >= min(2, other_last + 1) and (shift > 0 or other_last < last):
            one, other = (
                term_table[last, starts[last]],
                term_table[other_last, starts[last] + shift],
            )
            pairs.append(np.stack([one, other])[:, (other >= 0) & (other != one)])
    pair = np.sort(np.concatenate(pairs, axis=1), axis=0)
    winner, loser = np.where(weight[pair[0]] >= weight[pair[1]], pair, pair[::-1])
    kept = weight > 0
    # A removed phrase removes no other. In each round, the phrases that no kept one outweighs act.
    while len(winner):
        is_open = np.zeros(len(weight), bool)
        is_open[loser] = True
        kept[loser[~is_open[winner]]] = False
        is_active = kept[winner] & kept[loser]
        winner, loser = winner[is_active], loser[is_active]
    return kept
