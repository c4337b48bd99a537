"""Pause the garbage collector while many result objects are created."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def pause_collector() -> Iterator[None]:
    """Avoid the scans of all old objects that a burst of new ones would trigger."""
    if was_enabled := gc.isenabled():  # else another thread may have paused it, and will resume it
        gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()
