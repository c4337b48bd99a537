"""Tell whoever listens how far long work has come."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

_listener: ContextVar[Callable[..., Any] | None] = ContextVar("listener", default=None)


@contextmanager
def show_progress(wrap: Callable[..., Iterable[Any]]) -> Iterator[None]:
    """Within this context, pass the steps of each long loop through `wrap(steps, total=n)`.

    `tqdm.tqdm` is such a function. Work under `jit` has no steps to show.
    """
    token = _listener.set(wrap)
    try:
        yield
    finally:
        _listener.reset(token)


def track[T](steps: Iterable[T], total: int) -> Iterable[T]:
    """Return the steps, which the listener may count."""
    wrap = _listener.get()
    return steps if wrap is None or total < 2 else wrap(steps, total=total)
