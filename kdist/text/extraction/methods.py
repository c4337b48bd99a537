"""The one step in which the keyword methods differ: from measures to k picks each."""

from typing import Any, NamedTuple

import numpy as np

import kdist
from kdist._core.indexing import get_starts
from kdist.text.extraction.candidates import Candidates
from kdist.text.measures.texts import Measures
from kdist.text.vectors.table import normalize_rows


class Picks(NamedTuple):
    """The keywords of each text that has terms."""

    indices: np.ndarray  # [texts, k]: the block's terms, then the candidates; −1 for none
    shares: np.ndarray  # [texts, k]
    distance: np.ndarray


def pick_keywords(measures: Measures, candidates: Candidates | None) -> Picks:
    """Run the settings' method, choosing from the candidates or else from each text's terms."""
    settings, mu = measures.settings, measures.batch
    k, kernel = settings.k, settings.kernel
    match settings.method:
        case "subset":
            return _select_subset(measures, candidates)
        case "mean":
            means = np.repeat(kdist.kmeans(mu, 1).points, k, axis=1)
            chosen = _project_centres(means, measures, candidates)
        case "kmeans" | "geodesic-kmeans":
            clusters = kdist.kmeans(mu, k, geodesic=settings.method != "kmeans")
            chosen = _project_centres(clusters.points, measures, candidates)
        case "project":
            chosen = _project_centres(
                kdist.compress(mu, k, kernel=kernel).points, measures, candidates
            )
        case "context":
            free = kdist.compress(mu, k, kernel=kernel)
            chosen = kdist.select(
                kdist.ragged(free.points, free.weights),
                k,
                candidates=mu if candidates is None else candidates.points,
                kernel=kernel,
                method="greedy",
                distinct=True,
            ).indices
    return _score_picks(np.asarray(chosen), measures, candidates)


def _select_subset(measures: Measures, candidates: Candidates | None) -> Picks:
    settings = measures.settings
    points = None if candidates is None else candidates.points
    result = kdist.select(
        measures.batch,
        settings.k,
        candidates=points,
        kernel=settings.kernel,
        method=settings.search,
        distinct=True,
    )
    picks = Picks(
        _offset_indices(result.indices, measures, candidates),
        result.shares,
        np.sqrt(result.squared_distance),
    )
    if candidates is None or isinstance(settings.candidates, tuple):
        return picks
    # So wide a search is not exact, and the vocabulary may lack a text's own words.
    inside = _select_subset(measures, None)
    is_better = picks.distance < inside.distance
    return Picks(
        *(np.where(is_better, new.T, old.T).T for new, old in zip(picks, inside, strict=True))
    )


def _project_centres(centres: Any, measures: Measures, candidates: Candidates | None) -> np.ndarray:
    """For each centre in turn, the candidate nearest by cosine that is not yet taken."""
    texts, k, dim = centres.shape
    if candidates is None:
        rows_by_text = np.split(measures.row, np.cumsum(measures.lengths)[:-1])
        ranked = np.full((texts, k, k), -1)
        directions = normalize_rows(measures.table)
        for text, rows in enumerate(rows_by_text):
            cosines = (centres[text] @ directions[rows].T).round(5)  # a tie goes to the earlier
            ranked[text, :, : len(rows)] = np.argsort(-cosines, kind="stable")[:, :k]
    else:
        count = min(k, len(candidates.points))
        nearest = kdist.nearest(centres.reshape(-1, dim), candidates.points, count)
        ranked = np.asarray(nearest.indices).reshape(texts, k, count)
    chosen = np.full((texts, k), -1)
    for slot in range(k):
        is_free = (ranked[:, slot, :, None] != chosen[:, None, : slot + 1]).all(axis=2)
        best = ranked[np.arange(texts), slot, is_free.argmax(axis=1)]
        chosen[:, slot] = np.where(is_free.any(axis=1), best, -1)
    return chosen


def _score_picks(chosen: np.ndarray, measures: Measures, candidates: Candidates | None) -> Picks:
    indices = _offset_indices(chosen, measures, candidates)
    is_chosen = chosen >= 0
    if candidates is None:
        table = measures.table
        rows = measures.row[indices[is_chosen]]
    else:
        table = candidates.points
        rows = chosen[is_chosen]
    nu = kdist.ragged(rows, table=table, lengths=is_chosen.sum(axis=1))
    kernel = measures.settings.kernel
    shares = kdist.shares(measures.batch, nu, kernel=kernel)
    shares = np.pad(shares, [(0, 0), (0, chosen.shape[1] - shares.shape[1])])
    return Picks(indices, shares, kdist.distance(measures.batch, nu, kernel=kernel))


def _offset_indices(chosen: Any, measures: Measures, candidates: Candidates | None) -> np.ndarray:
    offset = get_starts(measures.lengths)[:, None] if candidates is None else len(measures.row)
    return np.where(chosen >= 0, chosen + offset, -1)
