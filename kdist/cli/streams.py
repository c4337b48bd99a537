"""Opening the user's files for reading."""

import gzip
import io
import json
import sys
import zlib
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any, TextIO

from kdist.text.limits import BLOCK_CHARACTERS, MAX_CHARACTERS, check_length

STANDARD_INPUT = Path("-")


def get_extension(path: Path) -> str:
    """The extension that says what a file holds: `csv` for `Posts.CSV.gz`."""
    return Path(path.name.lower().removesuffix(".gz")).suffix[1:]


def get_opener(path: Path) -> Callable[..., Any]:
    """The function that opens a file of this name."""
    return gzip.open if path.suffix.lower() == ".gz" else open


@contextmanager
def prefix_errors(source: object) -> Iterator[None]:
    """Start the message of a `ValueError` with the name of its source."""
    try:
        yield
    except ValueError as error:
        raise ValueError(f"{source}: {error}") from None


@contextmanager
def open_bytes(path: Path) -> Iterator[Any]:
    """A file's bytes, unzipped. Errors raised while it is open are given its name."""
    with ExitStack() as stack:
        stream: Any = sys.stdin.buffer
        if path != STANDARD_INPUT:
            stream = stack.enter_context(get_opener(path)(path, "rb"))
        try:
            yield stream
        except UnicodeDecodeError as error:
            if b"\0\0" in error.object and error.encoding.startswith("utf-8"):
                raise ValueError(
                    f"{path} is in a binary format ({path.suffix or 'unnamed'}) that kdist does "
                    "not read. Export it as text, CSV, JSONL, Parquet or, for points, .npy"
                ) from None
            raise ValueError(
                f"{path} is not {error.encoding} text. Name its encoding, such as --encoding "
                "cp1252 for a Western European file from Excel, or save it as UTF-8"
            ) from None
        except (EOFError, zlib.error, gzip.BadGzipFile) as error:
            raise ValueError(f"{path} is cut off or damaged: {error}") from None
        except ValueError as error:
            raise ValueError(f"{path}: {error}") from None


@contextmanager
def open_text(path: Path, encoding: str | None = None) -> Iterator[TextIO]:
    """A file's text, with every kind of line end read as a line feed."""
    with open_bytes(path) as stream:
        try:
            text = io.TextIOWrapper(stream, encoding or json.detect_encoding(stream.peek(4)))
        except LookupError as error:
            raise ValueError(error) from None
        yield text


def read_line_blocks(stream: TextIO) -> Iterator[list[str]]:
    """The lines of a stream, without their ends, a few megabytes at a time."""
    while block := stream.read(BLOCK_CHARACTERS):
        if not block.endswith("\n"):
            # The cap refuses a line that never ends before it fills the memory.
            block += stream.readline(MAX_CHARACTERS + 1)
        lines = block.removesuffix("\n").split("\n")
        check_length(len(lines[-1]))
        yield lines
