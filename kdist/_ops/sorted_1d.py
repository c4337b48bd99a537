"""The energy kernel on the line, in O(n log n) by Theorem 1."""

from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jaxtyping import Float, Int

from kdist._core.types import AnyArray, Namespace
from kdist.kernels import Kernel, is_euclidean

MIN_SORTED_SIZE = 1024
"""The number of points from which sorting beats tiles."""


def should_sort(kernel: Kernel, size: float, dim: int) -> bool:
    """Tell whether sums over `size` points are best done by sorting."""
    return dim == 1 and size >= MIN_SORTED_SIZE and is_euclidean(kernel)


def sum_gaps(
    xp: Namespace, positions: Float[AnyArray, " n"], weights: Float[AnyArray, " n"]
) -> Float[Any, ""]:
    """Return Σ w_i w_j |z_i − z_j| for ascending z, with NumPy or jax.numpy as `xp`.

    Each gap counts once for every pair of points that it separates.
    """
    before = xp.cumsum(weights)[:-1]
    after = xp.cumsum(weights[::-1])[-2::-1]
    return 2 * xp.sum(before * after * xp.diff(positions))


def sum_sorted_distances(
    points: Float[Array, "n 1"], weights: Float[Array, " n"]
) -> Float[Array, ""]:
    """Return Σ w_i w_j |z_i − z_j| for signed weights, with gradient 0 between equal points."""
    order = jnp.argsort(lax.stop_gradient(points[:, 0]))
    positions = points[order, 0]
    weights = weights[order]
    fixed = lax.stop_gradient(positions)
    mass = jnp.concatenate([jnp.zeros_like(weights[:1]), jnp.cumsum(weights)])
    below = mass[jnp.searchsorted(fixed, fixed, side="left")]
    above = mass[-1] - mass[jnp.searchsorted(fixed, fixed, side="right")]
    gradient = lax.stop_gradient(2 * weights * (below - above))
    return sum_gaps(jnp, fixed, weights) + jnp.sum(gradient * (positions - fixed))


def compute_sorted_potentials(
    points: Float[Array, "n 1"], weights: Float[Array, "n k"]
) -> Float[Array, "n k"]:
    """Return Σ_j w_j |z_i − z_j| at each point, for each column of weights."""
    order = jnp.argsort(points[:, 0])
    gaps = jnp.diff(points[order], axis=0)
    weights = weights[order]
    below = jnp.cumsum(jnp.cumsum(weights, 0)[:-1] * gaps, 0)
    above = lax.cumsum(lax.cumsum(weights, 0, True)[1:] * gaps, 0, True)
    values = jnp.pad(below, ((1, 0), (0, 0))) + jnp.pad(above, ((0, 1), (0, 0)))
    return jnp.zeros_like(values).at[order].set(values, unique_indices=True)


def compute_row_sums(
    xp: Namespace, ascending: Float[AnyArray, "... n"]
) -> Float[AnyArray, "... n"]:
    """Return Σ_j |z_i − z_j| within each row of ascending values."""
    size = ascending.shape[-1]
    below = xp.cumsum(ascending, axis=-1)
    counts = xp.arange(2 - size, size + 1, 2, dtype=ascending.dtype)
    return counts * ascending + (below[..., -1:] - 2 * below)


def invert_permutation(xp: Namespace, order: Int[AnyArray, " n"]) -> Int[Any, " n"]:
    """Return the inverse of a permutation."""
    if xp is jnp:
        return jnp.zeros_like(order).at[order].set(jnp.arange(len(order), dtype=order.dtype))
    ranks = np.empty_like(order)
    ranks[order] = np.arange(len(order), dtype=order.dtype)
    return ranks


def sum_distance_products(
    xp: Namespace,
    x: Float[AnyArray, " n"],
    y: Float[AnyArray, " n"],
    ranks: Int[AnyArray, " n"],
    map_levels: Callable = map,
) -> Float[Any, ""]:
    """Return Σ |x_i − x_j| |y_i − y_j| in n log n, for ascending x, and y with these `ranks`.

    Cut by rank into blocks of 2, 4, 8, ..., two points first share a block at one level, where one
    lies in its upper half. So there the sign of y_i − y_j is known, and only x needs sorting.
    """
    size = len(x)
    by_rank = invert_permutation(xp, ranks)
    levels = max(size - 1, 1).bit_length()

    def sum_level(level: int) -> AnyArray | int:
        stop = size >> level << level
        value = 0
        for block in (by_rank[:stop].reshape(-1, 1 << level), by_rank[None, stop:]):
            rows = xp.sort(block, axis=-1)
            # Each point's sum over the other half is its sum here, less that at the level below.
            block_ids = xp.take(ranks, rows) >> (level - 1)
            signs = 2 * (block_ids & 1) - ((block_ids & 2) if level < levels else 1)
            value += (
                xp.sum(compute_row_sums(xp, xp.take(x, rows)) * xp.take(y, rows) * signs)
                if rows.size
                else 0
            )
        return value

    return 2 * sum(map_levels(sum_level, range(1, levels + 1)))
