"""Turn batches of measures into valid `Segments`, inside a traced program."""

from dataclasses import replace
from functools import partial, reduce
from math import prod

import jax
import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Bool, Float

from kdist._batching.call import Batch, count_items
from kdist._core.numerics import inner, is_in_range
from kdist._ops.segments import Layout, Segments, gather
from kdist.batches import Ragged
from kdist.kernels import BaseKernel, Radial
from kdist.measures import Measure


def broadcast_batch(batch: Batch, shape: tuple[int, ...]) -> Batch:
    """Repeat the measures to fill `shape`. The points are not copied."""
    if count_items(batch) == prod(shape):
        return batch
    if isinstance(batch, Measure):
        *_, length, dim = batch.points.shape
        points, weights = batch
        rows = jnp.arange(points.size // dim, dtype=jnp.int32).reshape(points.shape[:-1])
        rows = jnp.broadcast_to(rows, (*shape, length)).ravel()
        weights = None if weights is None else gather(weights.ravel(), rows)
        layout = Layout.create_dense(prod(shape), length)
        return Ragged(points.reshape(-1, dim), rows, weights, layout.starts, layout.lengths, length)
    count = prod(shape) // len(batch)
    offsets = jnp.arange(count, dtype=jnp.int32)[:, None] * len(batch.rows)
    return replace(
        batch,
        rows=jnp.tile(batch.rows, count),
        weights=None if batch.weights is None else jnp.tile(batch.weights, count),
        starts=(offsets + batch.starts[None]).ravel(),
        lengths=jnp.tile(batch.lengths, count),
    )


def build_segments(kernel: BaseKernel, *batches: Batch) -> tuple[Segments, Bool[Array, " s"]]:
    """Return one segment for each item, and which items are valid.

    Given several batches, a segment holds the points of all their measures, with a column of
    weights for each. The weights are normalized. An invalid point or weight is replaced,
    so that it reaches no other item's gradient.
    """
    parts = list(map(_convert_to_segments, batches))
    segments = _compact_table(reduce(_join, parts))
    layout, weights = segments.layout, segments.weights
    lengths = jnp.stack([part.layout.lengths for part in parts], axis=1).astype(weights.dtype)
    masses = lengths if all(batch.weights is None for batch in batches) else layout.sum(weights)
    segments, is_valid = _replace_invalid_points(kernel, segments)
    is_valid &= ((masses > 0) & (masses < jnp.inf)).all(axis=1) & kernel.is_valid()
    ids = layout.get_segment_ids()
    masses = jnp.where(is_valid[:, None], masses, lengths)
    weights = jnp.where(gather(is_valid, ids)[:, None], weights, 1) / gather(masses, ids)
    return segments.with_weights(weights), is_valid


def _convert_to_segments(batch: Batch) -> Segments:
    if isinstance(batch, Ragged):
        table, rows = batch.table, batch.rows
        layout = Layout(batch.starts, batch.lengths, len(rows), batch.width)
    else:
        length, dim = batch.points.shape[-2:]
        table = batch.points.reshape(-1, dim)
        rows = jnp.arange(len(table), dtype=jnp.int32)
        layout = Layout.create_dense(count_items(batch), length)
    weights = jnp.ones(len(rows)) if batch.weights is None else batch.weights
    return Segments(table, rows, weights.reshape(-1, 1).astype(table.dtype), layout)


def _compact_table(segments: Segments) -> Segments:
    """Give the table at most one row for each entry. Entries that shared a row still do."""
    size = len(segments.rows)
    if len(segments.table) <= size:
        return segments
    firsts = jnp.full(len(segments.table), size, jnp.int32)
    firsts = firsts.at[segments.rows].min(jnp.arange(size, dtype=jnp.int32), mode="clip")
    return replace(segments, table=segments.gather_points(), rows=gather(firsts, segments.rows))


def _join(first: Segments, second: Segments) -> Segments:
    """Follow each segment of `first` by that of `second`."""
    table = first.table
    a = first.layout
    b = second.layout
    if second.table is not table:
        first, second = _compact_table(first), _compact_table(second)
        table = jnp.concatenate([first.table, second.table])
        second = replace(second, rows=second.rows + len(first.table))
    weights = jax.scipy.linalg.block_diag(first.weights, second.weights)
    if a.is_dense and b.is_dense:
        rows = jnp.concatenate([a.pad(first.rows), b.pad(second.rows)], axis=1).ravel()
        parts = a.pad(weights[: a.size]), b.pad(weights[a.size :])
        weights = jnp.concatenate(parts, axis=1).reshape(len(rows), -1)
        layout = Layout.create_dense(len(a), a.max_length + b.max_length)
        return Segments(table, rows, weights, layout)
    size = a.size + b.size
    max_length = a.max_length + b.max_length
    layout = Layout(a.starts + b.starts, a.lengths + b.lengths, size, max_length)
    entries = jnp.arange(layout.size, dtype=jnp.int32)
    ids = layout.get_segment_ids()
    first_stops, second_starts = gather(a.stops, ids), gather(b.starts, ids)
    is_first = entries < first_stops + second_starts
    sources = entries + jnp.where(is_first, -second_starts, a.size - first_stops)
    rows = gather(jnp.concatenate([first.rows, second.rows]), sources)
    return Segments(table, rows, gather(weights, sources), layout)


def _replace_invalid_points(
    kernel: BaseKernel, segments: Segments
) -> tuple[Segments, Bool[Array, " s"]]:
    """Replace the points outside the kernel's domain, and tell which segments are valid.

    A point of weight 0 that is known to be in the domain stays, as its weight has a gradient.
    """
    table, weights = lax.stop_gradient((segments.table, segments.weights))
    layout, rows = segments.layout, segments.rows
    sizes = abs(table).sum(axis=1)
    is_in_domain = is_in_range(sizes**2) & kernel.contains(inner(table, table))
    sizes = gather(jnp.where(is_in_domain, sizes, jnp.nan), rows)
    has_weight, has_negative_weight = (weights != 0).any(axis=1), (weights < 0).any(axis=1)
    sizes = jnp.where(has_negative_weight, jnp.nan, jnp.where(has_weight, sizes, 0))
    mean_sizes = layout.sum_unordered(sizes) / layout.lengths.astype(sizes.dtype)
    # Squares that underflow would give a plausible 0.
    is_valid = (mean_sizes == 0) | is_in_range(1 / mean_sizes**2)
    if not (kernel.is_builtin or isinstance(kernel, Radial)):  # whose domain is unknown
        is_usable = has_weight & layout.get_mask() & ~jnp.isnan(sizes)
        rows = jnp.where(is_usable, rows, rows[jnp.argmax(is_usable)])
    return replace(segments, table=_replace_rows(segments.table, is_in_domain), rows=rows), is_valid


# Without a checkpoint, a gradient would store the mask for each coordinate.
@partial(jax.checkpoint, prevent_cse=False)
def _replace_rows(table: Float[Array, "v d"], is_kept: Bool[Array, " v"]) -> Float[Array, "v d"]:
    return jnp.where(is_kept[:, None], table, 0.5 / table.shape[1])
