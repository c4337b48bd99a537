"""Random permutations of a labelling, which gives each row its sample's number, or 0 for padding.

The draws do not depend on the padding. Those of a CPU differ from those of an accelerator.
"""

from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Float, Int, Integer, PyTree, UInt32

from kdist._core.sampling import draw_uniform, hash_counter
from kdist._ops.primitives import call_on_platform


class Labels(NamedTuple):
    """The observed labelling of g samples, their sizes, and the key of the permutations."""

    observed: Integer[Array, " n"]
    sizes: Float[Array, " g"]
    key: UInt32[Array, " 2"]


@jax.jit
def draw_labels(labels: Labels, indices: Int[Array, " p"]) -> Integer[Array, "n 1+p"]:
    """Return the observed labels, then a permutation of them for each of the `indices`."""

    def draw(platform: str, labels: Labels, indices: Array) -> Array:
        return (draw_sequentially if platform == "cpu" else draw_by_rank)(labels, indices)

    like = jnp.zeros((len(labels.observed), 1 + len(indices)), labels.observed.dtype)
    return call_on_platform(draw, like, labels, indices)


def draw_sequentially(labels: Labels, indices: Int[Array, " p"]) -> Integer[Array, "n 1+p"]:
    """Do `draw_labels` with the least work, in a step for each row."""
    state = count_labels(labels.sizes, indices)
    return lax.scan(partial(draw_row, labels.key, indices), state, labels.observed)[1]


def draw_by_rank(labels: Labels, indices: Int[Array, " p"]) -> Integer[Array, "n 1+p"]:
    """Do `draw_labels` in 32 steps: each sample takes the rows with the next greater hashes."""
    observed, sizes, key = labels
    mask = observed[:, None] > 0
    # The hashes of one permutation are distinct, and padding is below no threshold.
    hashes = hash_counter(key, indices[None], jnp.cumsum(mask, axis=0))
    hashes = jnp.where(mask, hashes, ~jnp.uint32(0))[:, None]
    ranks = jnp.cumsum(sizes.astype(jnp.int32))[:-1, None]

    def refine(step: Array, thresholds: UInt32[Array, "g-1 p"]) -> Array:
        trials = thresholds | (jnp.uint32(2**31) >> jnp.uint32(step))
        counts = (hashes < trials[None]).sum(axis=0, dtype=jnp.int32)
        return jnp.where(counts <= ranks, trials, thresholds)

    thresholds = lax.fori_loop(0, 32, refine, jnp.zeros((len(ranks), len(indices)), jnp.uint32))
    drawn = 1 + (hashes >= thresholds[None]).sum(axis=1)
    return jnp.column_stack([observed, jnp.where(mask, drawn, 0).astype(observed.dtype)])


def count_labels(sizes: Float[Array, " g"], indices: Int[Array, " p"]) -> tuple[Array, Array]:
    """Return the number of labels, and for each labelling those up to each sample but the last."""
    return sizes.sum(), jnp.tile(jnp.cumsum(sizes)[:-1, None], (1, 1 + len(indices)))


def draw_row(
    key: UInt32[Array, " 2"], indices: Int[Array, " p"], state: PyTree, label: Integer[Array, ""]
) -> tuple[PyTree, Integer[Array, " 1+p"]]:
    """Give a row its observed label, then one of those that remain in each permutation."""
    count, bounds = state
    streams = jnp.concatenate([indices[:1], indices])
    positions = jnp.minimum(draw_uniform(key, streams, count, count.dtype) * count, count - 1)
    drawn = len(bounds) + 1 - (positions[None] < bounds).sum(axis=0, dtype=jnp.int32)
    is_fixed = (label == 0) | (jnp.arange(len(streams)) == 0)
    labels = jnp.where(is_fixed, label, drawn.astype(label.dtype))
    sample_ids = jnp.arange(1, len(bounds) + 1, dtype=label.dtype)[:, None]
    is_taken = (labels[None] <= sample_ids) & (label > 0)
    return (count - (label > 0).astype(count.dtype), bounds - is_taken.astype(count.dtype)), labels
