"""Statistics of windows of rows against a fixed reference, and their null distributions.

A statistic is −Σ h̃(x_i, x_j) over a window's pairs i ≠ j, where h̃ is the kernel centred on the
reference. That is the unbiased estimate of d², up to a factor. So a new row meets the reference
once, and random rows of the reference stand for a window that has not drifted.
"""

from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.tree_util import Partial
from jaxtyping import Float, Int, UInt32

from kdist._core.indexing import ceil_div
from kdist._core.kernel_forms import evaluate_terms, group_kernels, remove_diagonal
from kdist._core.numerics import dot, get_tolerance, sum_rows
from kdist._core.sampling import shuffle_indices
from kdist._ops.dense import Points, choose_centre, compute_tile, count_flops, embed_points
from kdist._ops.loops import gather_rows, map_blocks, map_rows, merge_rows, split_rows
from kdist._solvers.columns import Columns
from kdist._solvers.covariance import compute_offsets
from kdist._solvers.maximum import Standardization
from kdist.kernels import BaseKernel
from kdist.measures import Measure
from kdist.settings import get_tile_size

MAX_STEP_SIZE = 128
"""The number of rows by which a sliding window advances in one call."""


class Rows(NamedTuple):
    """Points, the offsets that centre each of k kernels at them, and 1, or 0 for padding."""

    points: Float[Array, "n d"]
    offsets: Float[Array, "n k"]
    mask: Float[Array, " n"]


class Window(NamedTuple):
    """The latest rows of a stream, and for each the sums of −h̃ to the rows after it."""

    rows: Rows
    forward_sums: Float[Array, "m k"]


@jax.jit(static_argnums=1)
def create_empty_window(reference: Rows, size: int) -> Window:
    """Return a window of padding."""
    rows = gather_rows(reference, jnp.zeros(size, jnp.int32))
    return Window(rows._replace(mask=0 * rows.mask), 0 * rows.offsets)


class Table(NamedTuple):
    """The reference as the columns of kernel tiles.

    Attributes:
        kernels: The result of `group_kernels`. `embedded` has the points for each, about `centre`.
        shifts: A typical value of each kernel. Subtracting it keeps the digits of one that is
            nearly constant.
    """

    kernels: list[BaseKernel]
    centre: Float[Array, " d"]
    embedded: list[Points]
    mask: Float[Array, " n"]
    shifts: Float[Array, " k"]

    def compute_tiles(self, x: Float[Array, "m d"], y: Float[Array, "l d"] | None = None) -> list:
        """Return h minus its shift for each kernel. y defaults to the reference."""
        tiles = []
        for kernel, reference in zip(self.kernels, self.embedded, strict=True):
            columns = reference if y is None else embed_points(kernel, y, self.centre)
            rows = embed_points(kernel, x, self.centre)
            tiles += evaluate_terms(kernel, partial(compute_tile, x=rows, y=columns))
        return [h - self.shifts[k] for k, h in enumerate(tiles)]

    def sum_kernels(self, points: Float[Array, "m d"]) -> Float[Array, "m k"]:
        """Return the sum of each shifted kernel from `points` to the reference."""
        block_size = max(get_tile_size() ** 2 // len(self.mask), 8)
        flop_count = count_flops(len(self.mask), len(self.centre))
        return map_rows(Partial(_sum_block, self), points, block_size, flop_count)


@jax.jit
def _sum_block(table: Table, points: Float[Array, "m d"]) -> Float[Array, "m k"]:
    return jnp.stack([dot(h, table.mask) for h in table.compute_tiles(points)], axis=1)


@jax.jit
def _create_table(kernels: list[BaseKernel], mu: Measure) -> Table:
    groups = group_kernels(list(map(remove_diagonal, kernels)))
    centre = choose_centre(mu)
    zeros = jnp.zeros(len(kernels), mu.points.dtype)
    embedded = [embed_points(kernel, mu.points, centre) for kernel in groups]
    table = Table(groups, centre, embedded, mu.weights, zeros)
    return table._replace(shifts=_sum_block(table, mu.points[:1])[0] / mu.weights.sum())


class Reference(NamedTuple):
    """What the statistics need of the reference.

    Attributes:
        means: The mean of each shifted kernel over pairs of different rows.
        columns: With features that are centred on the reference.
        variances: The total variance of each column's features.
    """

    table: Table
    rows: Rows
    means: Float[Array, " k"]
    columns: Columns | None
    variances: Float[Array, " c"]

    def create_rows(self, points: Float[Array, "m d"], mask: Float[Array, " m"]) -> Rows:
        """Return new points with their offsets."""
        potentials = self.table.sum_kernels(points) / self.rows.mask.sum()
        return Rows(points, potentials - self.means[None] / 2, mask)

    def compute_tiles(self, x: Rows, y: Rows, pair_mask: Float[Array, "n m"]) -> list[Array]:
        """Return −h̃ for each kernel at the pairs under `pair_mask`, and 0 at the others."""
        factors = pair_mask * x.mask[:, None] * y.mask[None]
        return [
            factors * (x.offsets[:, k, None] + y.offsets[None, :, k] - h)
            for k, h in enumerate(self.table.compute_tiles(x.points, y.points))
        ]

    def compute_biases(self, counts: Float[Array, " m"], is_new: bool) -> Float[Array, "m c"]:
        """Return the mean of the columns' sums over the pairs of so many rows, without drift."""
        factors = counts * (counts - 1) * (1 if is_new else -1) / (self.rows.mask.sum() - 1)
        return factors[:, None] * self.variances[None]

    def estimate_noise(self, size: Array | int) -> Float[Array, " s"]:
        """Return the rounding error of each statistic of a window. A column's pair adds over 4."""
        errors = get_tolerance(self.means.dtype) * size * (self.means + self.table.shifts)
        return jnp.concatenate([errors, jnp.ones_like(self.variances)])

    def draw_rows(self, key: UInt32[Array, " 2"], index: Array, mask: Float[Array, " m"]) -> Rows:
        """Return the rows of the permutation `index`, which repeats if it is too short."""
        count = self.rows.mask.sum().astype(jnp.int32)
        positions = jnp.arange(len(mask), dtype=jnp.int32) % count
        rows = gather_rows(self.rows, shuffle_indices(key, index, positions, count))
        return rows._replace(mask=mask)


def process_reference(kernels: list[BaseKernel], mu: Measure, columns: Columns | None) -> Reference:
    """Pair all the points of `mu`, whose weights are the mask."""
    table = _create_table(kernels, mu)
    return Reference(
        table, *_centre_reference(mu, table.sum_kernels(mu.points), table.shifts, columns)
    )


@jax.jit
def _centre_reference(
    mu: Measure, sums: Float[Array, "n k"], shifts: Float[Array, " k"], columns: Columns | None
) -> tuple[Rows, Array, Columns | None, Array]:
    points, mask = mu
    count = mu.weights.sum()
    sums += shifts[None]  # which removes each row's pair with itself
    offsets = jax.vmap(partial(compute_offsets, mask=mask, unbiased=True), 1, 1)(sums)
    rows = Rows(points, offsets, mask)
    means = dot(mask[None], sums)[0] / (count * (count - 1))
    if not columns:
        return rows, means, None, mask[:0]
    centred = columns.centre_on(Measure(points, mask / count))
    squares = centred.sum_levels(
        lambda i: dot(mask[None], centred.compute_features(points, i) ** 2)
    )
    return rows, means, centred, squares[0] / count


def get_null_factor(size: int, null_size: int, reference_size: int) -> float:
    """Return the factor that gives a new window's statistics the variance of the null's.

    The null compares `null_size` rows of the reference with its other rows.
    """

    def compute_variance(m: int, n: int) -> float:
        return 1 / (m * (m - 1)) + 1 / (n * (n - 1)) + 2 / (m * n)

    variance = compute_variance(size, reference_size)
    null_variance = compute_variance(null_size, reference_size - null_size)
    return float((variance * null_variance) ** -0.5 / (size * (size - 1)))


def score_rows(reference: Reference, rows: Rows, is_new: bool) -> Float[Array, "m s"]:
    """Return each row's term of the window's statistics: the kernels', and then the columns'."""
    tiles = reference.compute_tiles(rows, rows, 1 - jnp.eye(len(rows.mask), dtype=rows.mask.dtype))
    terms = jnp.stack([*map(sum_rows, tiles)], axis=1)
    columns = reference.columns
    if not columns:
        return terms

    def multiply_features(level: Array) -> Float[Array, "m d"]:
        features = columns.compute_features(rows.points, level)
        return features * (dot(rows.mask[None], features) - features)

    count = rows.mask.sum(keepdims=True)
    biases = reference.compute_biases(count, is_new) / count[:, None]
    return jnp.hstack(
        [terms, rows.mask[:, None] * (columns.sum_levels(multiply_features) - biases)]
    )


def score_window(
    reference: Reference, points: Float[Array, "m d"], mask: Float[Array, " m"]
) -> tuple[Float[Array, "m s"], Float[Array, ""], Float[Array, " s"]]:
    """Return `score_rows` of new points, their d² under the first kernel, and the noise."""
    rows = reference.create_rows(points, mask)
    count = mask.sum()
    terms = score_rows(reference, rows, is_new=True)
    unbiased = terms[:, 0].sum() / (2 * count * (count - 1))
    window_mean = 2 * jnp.sum(rows.offsets[:, 0] * mask) / count - 2 * unbiased
    means = jnp.stack([window_mean, reference.means[0]]) + reference.table.shifts[0]
    bias = (means[0] / count + means[1] / reference.rows.mask.sum()) / 2
    return terms, jnp.maximum(unbiased + bias, 0), reference.estimate_noise(count)


def simulate_windows(
    reference: Reference, key: UInt32[Array, " 2"], mask: Float[Array, " m"], count: int
) -> Float[Array, "count s"]:
    """Return the statistics of `count` random windows of the reference."""
    function = Partial(_score_random_window, reference, key, mask)
    return _map_draws(reference, function, count, len(mask), len(mask))


def _score_random_window(
    reference: Reference, key: UInt32[Array, " 2"], mask: Float[Array, " m"], index: Array
) -> Float[Array, " s"]:
    terms = score_rows(reference, reference.draw_rows(key, index, mask), is_new=False)
    return dot(mask[None], terms)[0]


def _map_draws(
    reference: Reference, function: Partial, count: int, row_count: int, partner_count: int
) -> Array:
    """Stack `function(i)` for i < `count`, which pairs each of some rows with so many partners."""
    batch_size = max(get_tile_size() // 4 // partner_count, 1)
    indices = np.arange(ceil_div(count, batch_size) * batch_size, dtype=np.int32)
    flop_count = count_flops(
        batch_size * row_count * partner_count, len(reference.table.centre), 128
    )
    batches = indices.reshape(-1, batch_size)
    return merge_rows(map_blocks(Partial(_map_batch, function), batches, flop_count), count)


def _map_batch(function: Partial, indices: Int[Array, " b"]) -> Array:
    return jax.vmap(function)(indices)


def slide_window(
    reference: Reference, window: Window, rows: Rows, is_new: bool
) -> tuple[Window, Float[Array, "b s"]]:
    """Add at most a window of rows. Return the new window, and the statistics after each row."""
    size = len(window.rows.mask)
    step_size = len(rows.mask)
    dtype = rows.mask.dtype
    joined = jax.tree.map(lambda *leaves: jnp.concatenate(leaves), window.rows, rows)
    lags = size + jnp.arange(step_size)[:, None] - jnp.arange(size + step_size)[None]
    tiles = reference.compute_tiles(rows, joined, ((lags > 0) & (lags < size)).astype(dtype))
    forward_sums = jnp.pad(window.forward_sums, ((0, step_size), (0, 0)))
    forward_sums += jnp.stack([dot(rows.mask[None], tile)[0] for tile in tiles], axis=1)
    triangle = jnp.tri(step_size, dtype=dtype)
    changes = jnp.stack([*map(sum_rows, tiles)], axis=1) - forward_sums[:step_size]
    statistics = 2 * (window.forward_sums.sum(axis=0, keepdims=True) + dot(triangle, changes))

    def sum_windows(values: Float[Array, "m+b d"]) -> Float[Array, "b d"]:
        initial = dot(window.rows.mask[None], values[:size])
        values *= joined.mask[:, None]
        return initial + dot(triangle, values[size:] - values[:step_size])

    if columns := reference.columns:

        def multiply_features(level: Array) -> Float[Array, "b d"]:
            features = columns.compute_features(joined.points, level)
            return sum_windows(features) ** 2 - sum_windows(features**2)

        biases = reference.compute_biases(sum_windows(joined.mask[:, None])[:, 0], is_new)
        statistics = jnp.hstack([statistics, columns.sum_levels(multiply_features) - biases])
    start = rows.mask.sum().astype(jnp.int32)
    take_latest = partial(lax.dynamic_slice_in_dim, start_index=start, slice_size=size)
    return jax.tree.map(take_latest, Window(joined, forward_sums)), statistics


def simulate_streams(
    reference: Reference,
    key: UInt32[Array, " 2"],
    standardization: Standardization,
    size: int,
    shape: tuple[int, int],
) -> Float[Array, "count length"]:
    """Return the highest score after each row of random streams, which start with no rows."""
    step_size = min(size, MAX_STEP_SIZE)
    masks = jnp.ones((ceil_div(shape[1], step_size), step_size), reference.means.dtype)
    window = create_empty_window(reference.rows, size)
    function = Partial(_score_random_stream, reference, key, standardization, window, masks)
    return _map_draws(reference, function, shape[0], masks.size, size + step_size)


def _score_random_stream(
    reference: Reference,
    key: UInt32[Array, " 2"],
    standardization: Standardization,
    window: Window,
    masks: Float[Array, "steps b"],
    index: Array,
) -> Float[Array, " length"]:
    def add_rows(window: Window, rows: Rows) -> tuple[Window, Array]:
        window, statistics = slide_window(reference, window, rows, is_new=False)
        return window, standardization.apply(statistics).max(axis=1)

    steps = split_rows(reference.draw_rows(key, index, masks.ravel()), len(masks))
    return lax.scan(add_rows, window, steps)[1].ravel()
