"""Check the arguments of public functions that are not points: keys and counts."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from kdist._core.types import Key


def as_key(key: Key) -> Any:
    """Return the raw data of a JAX key or an integer seed; of seed 0 by default."""
    if key is None or isinstance(key, int | np.integer):
        return np.array(divmod(int(key or 0) % 2**64, 2**32), np.uint32)
    if jnp.issubdtype(getattr(key, "dtype", float), jax.dtypes.prng_key):
        key = jax.random.key_data(key)
    if getattr(key, "dtype", None) != np.uint32 or key.ndim != 1:
        raise ValueError(f"key must be one JAX random key or an integer seed; got {key!r}")
    return key[-2:]


def check_count(value: object, name: str, max_value: int = 2**31 - 1) -> int:
    """Return a count as a Python int."""
    if isinstance(value, bool) or not isinstance(value, int | np.integer) or value < 1:
        raise ValueError(f"{name} must be an integer of at least 1; got {value!r}")
    if value > max_value:
        raise ValueError(f"{name} must be at most {max_value:,}; got {value:,}")
    return int(value)
