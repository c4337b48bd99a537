"""The table of commands, and what happens around every one of them."""

import atexit
import gc
import os
import signal
import sys
import threading
import warnings
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import typer
from typer.core import TyperCommand

from kdist.cli.compare import compare
from kdist.cli.compress import compress
from kdist.cli.fit import fit
from kdist.cli.index import index
from kdist.cli.keywords import keywords
from kdist.cli.score import score
from kdist.cli.similar import similar
from kdist.cli.terminal import print_message, track_steps
from kdist.progress import show_progress
from kdist.text.directories import get_cache_directory


class _Command(TyperCommand):
    """Refuses a second value for an option that takes one, where Typer would drop the first."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        for option, count in Counter(self.make_parser(ctx).parse_args(list(args))[2]).items():
            if count > 1 and not (option.multiple or getattr(option, "is_flag", False)):
                ctx.fail(f"{option.opts[0]} is given {count} times, but takes one value")
        return super().parse_args(ctx, args)


app = typer.Typer(
    help="Keywords, similar texts and distances between point sets, by kernel distances.",
    add_completion=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)
for command in (keywords, score, similar, index, compare, compress, fit):
    app.command(cls=_Command)(command)


def main(args: Sequence[str] | None = None) -> int:
    """Run one command and return its exit status. A user's mistake costs one line."""
    _enable_compilation_cache()
    if args is None:  # collections that scan JAX's objects take a fifth of a short process
        gc.set_threshold(200_000)
        atexit.register(gc.freeze)
    if not (sys.argv[1:] if args is None else args):
        args = ["--help"]  # otherwise None stays, for only then does Typer expand * on Windows
    with warnings.catch_warnings(), show_progress(track_steps), _exit_on_sigterm():
        warnings.showwarning = lambda message, *_, **__: print_message(f"kdist: warning: {message}")
        try:
            return app(args, prog_name="kdist", standalone_mode=False) or 0
        except typer.TyperException as error:
            print_message(f"kdist: {error.format_message()}")
            return error.exit_code
        except OSError as error:
            reason = f"{error.filename}: {error.strerror}" if error.filename else error
            print_message(f"kdist: {reason}")
        except (ValueError, ImportError) as error:
            print_message(f"kdist: {error}")
        return 1


@contextmanager
def _exit_on_sigterm() -> Iterator[None]:
    """Turn SIGTERM into an exception, so that temporary files are removed."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    previous = signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, previous)


def _enable_compilation_cache() -> None:
    # JAX runs whatever this cache holds, so it lives in the user's own directory.
    os.environ.setdefault("JAX_COMPILATION_CACHE_DIR", str(get_cache_directory() / "compiled"))
    os.environ.setdefault("JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS", "0")
