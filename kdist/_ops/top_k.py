"""The nearest of some points under a kernel, and the k rows of a table with the greatest cosine."""

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.tree_util import Partial
from jaxtyping import Bool, Float, Int

from kdist._core.indexing import ceil_div
from kdist._core.numerics import (
    compute_gram,
    dot,
    find_first_minimum,
    inner,
    take_largest,
)
from kdist._ops.dense import (
    Points,
    adapt_kernel,
    choose_centre,
    compute_tile,
    count_flops,
    embed_points,
)
from kdist._ops.loops import map_rows, merge_rows, split_rows
from kdist._ops.segments import gather
from kdist.kernels import BaseKernel
from kdist.measures import Measure
from kdist.settings import get_tile_size

ZERO_ROW_SCORE = -4.0
"""A score far below any cosine."""


def find_nearest(
    kernel: BaseKernel, x: Points, y: Points, mask: Bool[Array, " m"] | None = None
) -> tuple[Int[Array, " n"], Float[Array, " n"]]:
    """Return, for each point of x, its first nearest point of y within `mask`, and their h."""
    count, dim = y.values.shape
    max_size = max(get_tile_size() ** 2 // count // 2, 8)
    return map_rows(Partial(_find_in_block, kernel, y, mask), x, max_size, count_flops(count, dim))


def assign_points(
    kernel: BaseKernel,
    mu: Measure,
    points: Float[Array, "m d"],
    mask: Bool[Array, " m"] | None = None,
) -> tuple[Int[Array, " n"], Float[Array, " n"]]:
    """Do `find_nearest` for the points of `mu` among other `points`."""
    kernel = adapt_kernel(kernel, points.shape[1], len(points))
    centre = choose_centre(mu)
    x, y = (embed_points(kernel, values, centre) for values in (mu.points, points))
    return find_nearest(kernel, x, y, mask)


def _find_in_block(
    kernel: BaseKernel, y: Points, mask: Bool[Array, " m"] | None, x: Points
) -> tuple[Array, Array]:
    h = compute_tile(kernel, y, x)  # minima along the first axis are vectorized for any m
    h = h if mask is None else jnp.where(mask[:, None], h, jnp.inf)
    return find_first_minimum(h, axis=0), h.min(axis=0)


def find_top_k(
    points: Float[Array, "n d"], table: Float[Array, "v d"], k: int
) -> tuple[Int[Array, "n k"], Float[Array, "n k"]]:
    """Return the k rows of greatest cosine with each point, and the cosines; or −1 and NaN.

    A first pass keeps only the best cosine in each group of rows, so it runs at the speed of the
    matrix product. The k best rows lie in the k best groups, which a second pass ranks.
    """
    size, dim = table.shape
    tile_size = get_tile_size()
    group_size = 1 << min(max((size // (k * dim)).bit_length() // 2 + 2, 3), 8)
    height = min(len(points), 4 * tile_size, max(4 * tile_size**2 * group_size // size, 8))
    max_width = max(min(tile_size**2 // 2 // height, 2 * tile_size), group_size)
    tile_count = ceil_div(size, max_width // group_size * group_size)
    width = ceil_div(max(size, k * group_size), tile_count * group_size) * group_size
    tiles = split_rows(lax.stop_gradient(table), tile_count, width, "constant")
    tiles = lax.map(_append_zero_flag, tiles)

    def search_block(tiles: Float[Array, "t w d+1"], queries: Float[Array, "h d+1"]) -> Array:
        def compute_maxima(tile: Float[Array, "w d+1"]) -> Array:
            return compute_gram(queries, tile).reshape(len(queries), -1, group_size).max(axis=2).T

        def rank_rows(item: tuple[Array, Array]) -> Array:
            query = item[0]
            groups = jnp.sort(item[1])
            rows = groups[:, None] * group_size + jnp.arange(group_size, dtype=jnp.int32)[None]
            candidates = gather(tiles.reshape(-1, group_size, dim + 1), groups)
            scores, order = take_largest(dot(candidates.reshape(-1, dim + 1), query), k)
            return jnp.where(scores > ZERO_ROW_SCORE / 2, gather(rows.ravel(), order), -1)

        best = lax.map(compute_maxima, tiles).reshape(-1, len(queries))
        groups = (
            find_first_minimum(-best, axis=0)[:, None] if k == 1 else take_largest(best.T, k)[1]
        )
        count = ceil_div(len(queries), max(tile_size**2 // (k * group_size * dim), 1))
        indices = lax.map(jax.vmap(rank_rows), split_rows((queries, groups), count))
        return merge_rows(indices, len(queries))

    queries = _normalize_safely(points)
    extended = jnp.pad(lax.stop_gradient(queries), ((0, 0), (0, 1)), constant_values=ZERO_ROW_SCORE)
    indices = map_rows(Partial(search_block, tiles), extended, height)
    cosines = jnp.clip(inner(_normalize_safely(gather(table, indices)), queries[:, None]), -1, 1)
    is_valid = (indices >= 0) & (inner(queries, queries) > 0)[:, None] & jnp.isfinite(tiles.sum())
    return jnp.where(is_valid, indices, -1), jnp.where(is_valid, cosines, jnp.nan)


def _normalize_safely(rows: Float[Array, "... d"]) -> Float[Array, "... d"]:
    """Scale rows of any magnitude to length 1. A zero row stays 0."""
    scales = lax.stop_gradient(abs(rows).max(axis=-1, keepdims=True))
    scaled = rows / jnp.where(scales == 0, 1, scales)
    return scaled / jnp.sqrt(jnp.where(scales == 0, 1, inner(scaled, scaled)[..., None]))


def _append_zero_flag(rows: Float[Array, "w d"]) -> Float[Array, "w d+1"]:
    """Normalize, and add a column that is 1 for a zero row, so that the product excludes it."""
    is_zero = abs(rows).max(axis=-1, keepdims=True) == 0
    return jnp.concatenate([_normalize_safely(rows), is_zero.astype(rows.dtype)], axis=1)
