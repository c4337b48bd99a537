"""Group the sets that chains of short distances link, in linear memory.

Random hyperplanes put the sets' vectors in buckets, and only close vectors of one bucket are
candidates. Every link is then confirmed by the exact distance.
"""

import math
from collections.abc import Iterator
from itertools import combinations_with_replacement

import numpy as np
from jaxtyping import Bool, Float, Int

from kdist._ops.feature_maps import has_feature_map
from kdist.batches import Ragged
from kdist.distances import distance
from kdist.embedding import embed_measures
from kdist.kernels import Kernel
from kdist.neighbours import pairwise
from kdist.progress import track

VECTOR_DIM = 384

ESTIMATE_MARGIN = 1.4
"""The factor by which the vectors' squared distance may exceed the exact one."""

MISS_PROBABILITY = 0.002
"""The chance that two vectors at the threshold share no bucket in any round."""

MAX_CANDIDATE_COUNT = 16
"""A set with more candidates in a tile is saturated. Such sets are compared in whole tiles."""

MAX_BIT_COUNT, TILE_SIZE = 20, 2048

SET_COST, BUCKET_COST = 60, 3000
"""The time that a set and a bucket take in one round, in units of one inner product."""

type Edges = Int[np.ndarray, "2 e"]


def label_components(
    batch: Ragged, threshold: float, kernel: Kernel, normalize: bool
) -> np.ndarray:
    """Label the connected components of the graph of distances up to `threshold`."""
    labels = np.arange(len(batch))
    if normalize and has_feature_map(kernel):
        vectors = embed_measures(batch, kernel, VECTOR_DIM)
        pairs, saturated_edges = _find_candidates(vectors, threshold)
        del vectors
        if pairs.size:
            values = distance(*map(batch.view, pairs), kernel=kernel, normalize=True)
            labels = _merge_labels(labels, pairs[:, values <= threshold])
        saturated = np.unique(saturated_edges)
        clusters = _merge_labels(np.arange(len(batch)), saturated_edges)
    else:
        saturated = labels
        clusters = np.zeros_like(labels)

    saturated = saturated[np.lexsort((labels[saturated], clusters[saturated]))]
    for rows, columns in _list_tiles(saturated):
        if clusters[rows[-1]] < clusters[columns[0]]:
            continue
        if (is_apart := labels[rows, None] != labels[columns]).any():
            corpus = None if rows is columns else batch[columns]
            tile = pairwise(batch[rows], corpus, kernel=kernel, normalize=normalize)
            labels = _merge_labels(
                labels, _span_graph(rows, columns, is_apart & (tile <= threshold))
            )
    return labels


def _find_candidates(vectors: Float[np.ndarray, "s dim"], threshold: float) -> tuple[Edges, Edges]:
    """Return the candidate pairs, and edges that connect the saturated sets as their pairs do."""
    size = len(vectors)
    min_cosine = 1 - ESTIMATE_MARGIN * threshold**2 / 2 - 1e-5
    codes, edges = [np.zeros(0, int)], [np.zeros((2, 0), int)]
    for buckets in _draw_rounds(vectors, threshold):
        for rows, columns in (tile for bucket in buckets for tile in _list_tiles(bucket)):
            first = vectors.take(rows, axis=0)
            is_close = first @ (first if rows is columns else vectors[columns]).T >= min_cosine
            if np.count_nonzero(is_close) <= len(rows) * (rows is columns):
                continue
            is_saturated = is_close.sum(axis=1, keepdims=True) > MAX_CANDIDATE_COUNT
            if is_saturated.any():
                is_saturated = is_saturated & (is_close.sum(axis=0) > MAX_CANDIDATE_COUNT)
                edges.append(_span_graph(rows, columns, is_close & is_saturated))
                is_close &= ~is_saturated
            i, j = np.divmod(np.flatnonzero(is_close), len(columns))
            codes.append((rows[i] * size + columns[j])[rows[i] < columns[j]])
        codes = [np.unique(np.concatenate(codes))]
    return np.stack(np.divmod(codes[0], size)), np.hstack(edges)


def _draw_rounds(
    vectors: Float[np.ndarray, "s dim"], threshold: float
) -> Iterator[list[np.ndarray]]:
    """Yield each round's buckets of ascending indices, by the cheapest number of hyperplanes."""
    generator = np.random.default_rng(0)
    agreement = 1 - 2 * math.asin(min(threshold, 1.9) / 2) / math.pi

    def draw_codes(bit_count: int) -> np.ndarray:
        normals = generator.standard_normal((vectors.shape[1], bit_count), np.float32)
        return np.asarray((vectors @ normals > 0) @ (1 << np.arange(bit_count)))

    def count_rounds(bit_count: int) -> int:
        return math.ceil(math.log(MISS_PROBABILITY) / math.log1p(-0.999 * agreement**bit_count))

    def estimate_cost(bit_count: int) -> float:
        sizes = np.bincount(sample >> (MAX_BIT_COUNT - bit_count))
        cost = (sizes**2).sum() / 2 + SET_COST * len(vectors) + BUCKET_COST * (sizes > 1).sum()
        return count_rounds(bit_count) * float(cost)

    sample = draw_codes(MAX_BIT_COUNT)
    bit_count = min(range(MAX_BIT_COUNT + 1), key=estimate_cost)
    for _ in track(range(count_rounds(bit_count)), count_rounds(bit_count)):
        codes = draw_codes(bit_count)
        order = np.argsort(codes, kind="stable")
        buckets = np.split(order, np.flatnonzero(np.diff(codes[order])) + 1)
        yield [bucket for bucket in buckets if len(bucket) > 1]


def _list_tiles(indices: Int[np.ndarray, " s"]) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    blocks = [indices[start : start + TILE_SIZE] for start in range(0, len(indices), TILE_SIZE)]
    return combinations_with_replacement(blocks, 2)


def _span_graph(
    rows: Int[np.ndarray, " n"], columns: Int[np.ndarray, " m"], is_edge: Bool[np.ndarray, "n m"]
) -> Edges:
    """Return O(n + m) edges that connect the same nodes as those of `is_edge` do."""
    count = len(rows)
    nodes = np.append(rows, columns)
    labels = np.arange(len(nodes), dtype=np.int32)
    edges = [np.zeros((2, 0), int)]
    while (has_edge := is_edge.any(axis=1)).any():  # Borůvka's rounds
        i, j = np.flatnonzero(has_edge), np.flatnonzero(is_edge.any(axis=0))
        by_row = [i, count + is_edge.argmax(axis=1)[i]]
        edges.append(np.hstack([by_row, [is_edge.argmax(axis=0)[j], count + j]]))
        labels = _merge_labels(labels, edges[-1])
        is_edge = is_edge & (labels[:count, None] != labels[count:])
    return np.asarray(nodes[np.hstack(edges)])


def _merge_labels(labels: Int[np.ndarray, " s"], edges: Edges) -> np.ndarray:
    """Return the labels of the components after `edges` are added."""
    from scipy.sparse import coo_array, csgraph

    graph = coo_array((np.ones(edges.shape[1], bool), tuple(labels[edges])), (len(labels),) * 2)
    return np.asarray(csgraph.connected_components(graph, directed=False)[1][labels])
