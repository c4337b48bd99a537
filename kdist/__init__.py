"""Kernel distances between weighted point sets, in JAX.

The names in `__init__.pyi` load on first use, so that `import kdist` does not import JAX.
"""

import sys
from importlib import import_module

from lazy_loader import attach_stub

__version__ = "0.3.0"

__getattr__, __dir__, _names = attach_stub(__name__, __file__)
__all__ = [name for name in _names if name not in ("sklearn", "testing", "text", "torch")]

# This module's imports extend the cache key of `jit`. If they came with the first use of a name
# inside a trace, the caller's function would be compiled a second time.
if "jax" in sys.modules:
    import_module("kdist._core.devices")
