"""The user's settings for the ops. Each is part of the cache key of every `jit`."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Literal, NamedTuple, get_args

import jax

Implementation = Literal["xla", "mosaic_gpu"]

BYTES_PER_ENTRY = 64
"""The memory for one entry of a tile, with its gradient and the temporaries of a recomputation."""

CPU_TILE_SIZE, ACCELERATOR_TILE_SIZE = 1024, 8192
"""On a CPU, temporaries over 32 MiB, even in untaken branches, cost page faults in each call."""

_memory_limit = jax.make_user_context(None)
_implementation = jax.make_user_context(None)


def memory_limit(size: int) -> AbstractContextManager[None]:
    """Return a context in which one step of any function takes about `size` bytes at most.

    The input and the result are not counted. It applies to what is called or traced inside it.

    Example:
        >>> import kdist
        >>> with memory_limit(2**20):
        ...     round(float(kdist.distance([[0, 0]] * 1000, [[0, 4]] * 1000)), 4)
        2.0
    """
    min_size = BYTES_PER_ENTRY * 64**2
    if not size >= min_size:
        raise ValueError(f"size must be at least {min_size} bytes; got {size!r}")
    return _memory_limit(size)


def use_implementation(name: Implementation) -> AbstractContextManager[None]:
    """Return a context that selects the implementation of the sums that are traced inside it.

    Args:
        name: "xla" runs on every device. "mosaic_gpu" is the fused kernel, which needs a Hopper
            GPU or Pallas's interpreter, and passes to "xla" the input that it does not support.

    Example:
        >>> import kdist
        >>> with use_implementation("xla"):
        ...     float(kdist.distance([[0, 0]], [[0, 4]]))
        2.0
    """
    if name not in get_args(Implementation):
        raise ValueError(f"name must be one of {get_args(Implementation)}; got {name!r}")
    return _implementation(name)


def get_default_platform() -> str:
    """Return the platform of JAX's default device."""
    device = jax.default_device.value or jax.default_backend()
    return str(getattr(device, "platform", device))


def get_tile_size() -> int:
    """Return `Settings.get_tile_size` for the calling thread and its default device."""
    return Settings.get_current().get_tile_size(get_default_platform())


class Settings(NamedTuple):
    """The values of both settings, which are None by default."""

    memory_limit: int | None
    implementation: Implementation | None

    @classmethod
    def get_current(cls) -> Settings:
        """Return the settings of the calling thread."""
        return cls(_memory_limit.value, _implementation.value)

    def get_tile_size(self, platform: str) -> int:
        """Return the side of the largest square tile that one step may hold on `platform`."""
        tile_size = CPU_TILE_SIZE if platform == "cpu" else ACCELERATOR_TILE_SIZE
        while self.memory_limit and BYTES_PER_ENTRY * tile_size**2 > self.memory_limit:
            tile_size //= 2
        return tile_size

    @contextmanager
    def apply(self) -> Iterator[None]:
        """Apply these settings in another thread."""
        with _memory_limit(self.memory_limit), _implementation(self.implementation):
            yield
