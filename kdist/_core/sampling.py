"""Random draws that depend on neither padding nor the rest of a batch."""

from math import prod

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import DTypeLike
from jaxtyping import ArrayLike, Float, Int, Real, UInt32

from kdist._core.numerics import compute_cosine
from kdist.measures import Measure, create_uniform


def _mix(bits: Array) -> Array:
    """Scramble 32 bits one to one, as MurmurHash3's finaliser does."""
    bits = (bits ^ (bits >> 16)) * np.uint32(0x85EBCA6B)
    bits = (bits ^ (bits >> 13)) * np.uint32(0xC2B2AE35)
    return bits ^ (bits >> 16)


def hash_counter(
    key: UInt32[Array, " 2"], stream: Int[ArrayLike, "..."], counter: Real[ArrayLike, "..."]
) -> Array:
    """Return 32 random bits for each stream and counter. In one stream, they never repeat."""
    key, stream, counter = (jnp.asarray(a).astype(jnp.uint32) for a in (key, stream, counter))
    seed = _mix(_mix(key[1] + np.uint32(0x9E3779B9)) + key[0])
    return _mix(_mix(stream + seed) + _mix(counter ^ _mix(~seed)))


def draw_uniform(
    key: UInt32[Array, " 2"],
    stream: Int[ArrayLike, "..."],
    counter: Real[ArrayLike, "..."],
    dtype: DTypeLike,
) -> Array:
    """Return a number in [0, 1) for each stream and counter, which broadcast, from raw key data.

    A hash compiles ten times faster than `jax.random`, and is the same on every device.
    """
    return (hash_counter(key, stream, counter) >> 8).astype(jnp.int32).astype(dtype) * 2.0**-24


def draw_sample(
    mu: Measure, key: UInt32[Array, " 2"], stream: Int[ArrayLike, "..."], count: int
) -> Measure:
    """Draw one point from each of `count` equal parts of the measure's mass."""
    strata = jnp.arange(count, dtype=mu.weights.dtype)
    quantiles = (strata + draw_uniform(key, stream, strata, strata.dtype)) / count
    return create_uniform(mu.points[invert_cdf(mu.weights, quantiles)])


def draw_rows(
    key: UInt32[Array, " 2"], weights: Float[Array, "n ..."], shape: tuple[int, ...]
) -> Int[Array, "..."]:
    """Draw indices of rows that have a positive weight, all equally likely, with replacement."""
    mask = (weights > 0).reshape(len(weights), -1).any(axis=1).astype(weights.dtype)
    quantiles = draw_uniform(
        key, np.uint32(2**31), jnp.arange(prod(shape), dtype=jnp.uint32), mask.dtype
    )
    return invert_cdf(mask, quantiles).reshape(shape)


def invert_cdf(weights: Float[Array, " n"], quantiles: Float[Array, " m"]) -> Int[Array, " m"]:
    """Return the indices at these quantiles of the weights."""
    cumulative = jnp.cumsum(weights)
    method = "compare_all" if len(weights) * quantiles.size <= 2**16 else "scan"
    indices = jnp.searchsorted(cumulative, quantiles * cumulative[-1], side="right", method=method)
    return jnp.minimum(indices, len(weights) - 1)


def draw_normal(
    key: UInt32[Array, " 2"], stream: int, shape: tuple[int, ...], dtype: DTypeLike
) -> Array:
    """Return standard normal numbers, by the transform of Box and Muller."""
    counter = jnp.arange(prod(shape), dtype=jnp.uint32).reshape(shape)
    radius, turn = (draw_uniform(key, 2 * stream + i, counter, dtype) for i in (0, 1))
    return jnp.sqrt(-2 * jnp.log(radius + 2.0**-25)) * compute_cosine(turn)


def shuffle_indices(
    key: UInt32[Array, " 2"],
    stream: Int[ArrayLike, "..."],
    positions: Int[Array, " m"],
    count: Int[Array, ""],
) -> Int[Array, " m"]:
    """Return where a random permutation of `count` items sends these positions.

    The swap-or-not shuffle (Hoang, Morris and Rogaway, 2012) needs neither a sort nor the rest.
    """
    count = jnp.asarray(count, jnp.uint32)
    seed = hash_counter(key, stream, 0)

    def swap_or_not(i: Array, position: Array) -> Array:
        salt = _mix(seed + i.astype(jnp.uint32))
        partner = salt % count + count - position
        partner = jnp.where(partner >= count, partner - count, partner)
        return jnp.where(_mix(jnp.maximum(position, partner) ^ _mix(salt)) >> 31, partner, position)

    return lax.fori_loop(0, 40, swap_or_not, positions.astype(jnp.uint32)).astype(jnp.int32)
