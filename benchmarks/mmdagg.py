"""MMDAgg for samples of equal size, as a peer. Its authors' package is not on PyPI.

It follows Schrab et al., "MMD aggregated two-sample test" (JMLR, 2023), with that package's
defaults: ten Laplace kernels of the L1 distance, ten Gaussians, and 2,000 + 2,000 wild bootstraps.
It runs in float32 on the n × n matrix of the pairs, a quarter of that package's product.
"""

import numpy as np
from scipy.spatial.distance import cdist


def choose_bandwidths(distances):
    distances = distances[:500, :500]
    low = distances.min() if distances.min() >= 0.1 else max(np.quantile(distances, 0.05), 0.1)
    return np.geomspace(low / 2, 2 * max(distances.max(), 0.3), 10, dtype=np.float32)


def run_mmdagg(x, y, count=2000, seed=0, level=0.05):
    """Tell whether the test rejects, from `count` bootstraps for each of its two steps."""
    size, pooled = len(x), np.concatenate([x, y]).astype(np.float32)
    signs = np.random.default_rng(seed).choice(np.float32([-1, 1]), (size, 2 * count + 1))
    signs[:, 0], gram, statistics = 1, pooled @ pooled.T, []
    squares = np.maximum(np.diag(gram)[:, None] + np.diag(gram) - 2 * gram, 0)
    for matrix, power in (cdist(pooled, pooled, "cityblock").astype(np.float32), 1), (squares, 2):
        for bandwidth in choose_bandwidths(matrix[:size, size:] ** (1 / power)):
            k = np.exp(np.maximum(matrix * -(bandwidth**-power), -60)).reshape(2, size, 2, size)
            h = k[0, :, 0] + k[1, :, 1] - k[0, :, 1] - k[1, :, 0]
            np.fill_diagonal(h, 0)
            statistics.append(np.einsum("ij,ij->j", signs, h @ signs))
    first, second = np.split(np.array(statistics), [count + 1], axis=1)
    ascending, low, high = np.sort(first, axis=1), 0, count
    while low < high:  # the least rank of the quantiles that keeps the level
        rank = (low + high) // 2
        is_valid = (second > ascending[:, rank, None]).any(axis=0).mean() <= level
        low, high = (low, rank) if is_valid else (rank + 1, high)
    return bool((first[:, 0] > ascending[:, low]).any())
