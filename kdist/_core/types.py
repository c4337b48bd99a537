"""Type aliases that all layers share."""

from types import ModuleType
from typing import Any

import numpy as np
from jax import Array

AnyArray = np.ndarray | Array
"""An array on the host, or in JAX."""

ArrayInput = Any
"""A JAX array, or anything that NumPy converts to an array: a list, a data frame or a tensor."""

Namespace = ModuleType
"""`numpy` or `jax.numpy`."""

Key = int | AnyArray | None
"""A JAX random key or an integer seed. None stands for seed 0."""
