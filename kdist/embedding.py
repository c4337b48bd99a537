"""Measures as vectors of a fixed size, for a vector database or a linear model."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Float

from kdist._batching.call import Call
from kdist._batching.conversion import as_batch, convert_to_sets
from kdist._core.numerics import normalize_rows
from kdist._core.options import as_key, check_count
from kdist._core.sets import Sets
from kdist._core.types import Key
from kdist._ops.feature_maps import FeatureMap, draw_feature_map, has_feature_map
from kdist.batches import Ragged
from kdist.kernels import Energy, Kernel
from kdist.measures import Measure, MeasureLike

MAX_DIM = 2**16

BLOCK_ENTRIES = 2**24
"""The features that the host holds at once."""


def embed_measures(
    mus: MeasureLike, kernel: Kernel = Energy(), dim: int = 512, key: Key = None
) -> Any:
    """Return a float32 unit vector `[..., dim]` for each measure, whatever the rest of the batch.

    The inner product of two vectors estimates the cosine of their measures' angle, and their
    distance estimates `distance(..., normalize=True)`, to about 1/√dim. The part of the kernel
    that is linear in the points is exact if their dimension is at most ¾ of `dim`.

    Args:
        mus: A measure, or a batch as in `pairwise`.
        kernel: `Gaussian`, `Laplace`, `Geodesic`, `Energy` on unit vectors, or a sum of those.
        dim: The size of a vector.
        key: A JAX key or a seed. Only vectors of one kernel, `dim` and `key` are comparable.

    Example:
        >>> from kdist import Gaussian
        >>> vectors = embed_measures([np.zeros(1), np.array([0, 9])], Gaussian(1), dim=4096)
        >>> round(float(vectors[0] @ vectors[1]), 1)  # √½
        0.7
    """
    call = Call.create(kernel, None, {"mus": as_batch(mus)})
    if not call.is_on_device:
        vectors = embed_sets(convert_to_sets(call), kernel, dim, key)
        return call.transfer_results(vectors.reshape(*call.shape, dim))
    feature_map = create_feature_map(kernel, call.dim, dim, key)
    batch = call.measures["mus"]
    points, weights = batch.padded() if isinstance(batch, Ragged) else batch
    weights = jnp.broadcast_to(1.0 if weights is None else weights, points.shape[:-1])

    def embed_item(mu: Measure) -> jax.Array:
        valid_points = jnp.where(
            mu.weights[:, None] == 0, mu.points[mu.weights.argmax()], mu.points
        )
        features = feature_map.evaluate(jnp, valid_points * 1.0)
        return normalize_rows((features * (mu.weights / mu.weights.sum())[:, None]).sum(axis=0))

    size = points.shape[-2]
    items = Measure(points.reshape(-1, size, call.dim), weights.reshape(-1, size))
    vectors = jax.lax.map(embed_item, items, batch_size=BLOCK_ENTRIES // (size * dim) + 1)
    return vectors.reshape(*call.shape, dim).astype(jnp.float32)


def create_feature_map(kernel: Kernel, point_dim: int, dim: int, key: Key) -> FeatureMap:
    """Check the arguments, and return the features of the kernel's c − h."""
    if not has_feature_map(kernel):
        raise ValueError(
            "kernel must be Gaussian, Laplace, Geodesic, Energy or a sum of those, with fixed "
            f"parameters; got {kernel!r}"
        )
    seed = tuple(np.asarray(as_key(key)).tolist())
    return draw_feature_map(kernel, point_dim, check_count(dim, "dim", MAX_DIM), seed)


def embed_sets(sets: Sets, kernel: Kernel, dim: int, key: Key) -> Float[np.ndarray, "s dim"]:
    """Do `embed_measures` on the host. An empty set gives the zero vector."""
    from scipy.sparse import csr_array  # which most programs never need

    feature_map = create_feature_map(kernel, max(sets.table.shape[1], 1), dim, key)
    vectors = np.zeros((len(sets.lengths), dim), np.float32)
    parts = sets.weights.astype(np.float32), sets.rows, np.append(0, sets.lengths.cumsum())
    matrix = csr_array(parts, (len(vectors), len(sets.table)))
    step = BLOCK_ENTRIES // dim
    matrix = matrix.tocsc() if len(sets.table) > step else matrix  # to slice it by columns
    for start in range(0, len(sets.table), step):
        features = feature_map.evaluate(np, sets.table[start : start + step]).astype(np.float32)
        if np.isnan(features).any():
            raise ValueError(
                f"kernel={kernel!r} has vectors only for points of length 1: normalize the points, "
                "or pass a Gaussian or Laplace kernel"
            )
        block = matrix[:, start : start + step].tocsr()
        members = np.flatnonzero(np.diff(block.indptr))
        for chunk in np.array_split(members, len(members) // 1024 + 1):
            vectors[chunk] += block[chunk] @ features
    vectors /= np.maximum(np.sqrt(np.einsum("sd,sd->s", vectors, vectors)), 1e-30)[:, None]
    return vectors
