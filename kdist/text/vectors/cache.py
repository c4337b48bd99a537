"""Parsed tables on disk, so that a second run maps them in place of reading their source."""

import json
import shutil
import tempfile
from collections.abc import Callable
from pathlib import Path

import numpy as np

from kdist.text.directories import get_cache_directory
from kdist.text.vectors.table import Vectors


def get_cache_entry(source: str, version: str, fill: Callable[[Path], None]) -> Path:
    """The directory that `fill` has written for this version of a source, complete."""
    versions = get_cache_directory() / "vectors" / source
    entry = versions / version
    if not entry.is_dir():
        from filelock import FileLock

        with FileLock(versions.with_name(f"{source}.lock")):
            if not entry.is_dir():
                shutil.rmtree(versions, ignore_errors=True)  # old versions, and killed writes
                versions.mkdir(exist_ok=True)
                with tempfile.TemporaryDirectory(dir=versions) as temporary_directory:
                    temporary_path = Path(temporary_directory, version)
                    temporary_path.mkdir()
                    fill(temporary_path)
                    temporary_path.rename(entry)
    return entry


def load_cached[T](
    source: str, version: str, fill: Callable[[Path], None], load: Callable[[Path], T]
) -> T:
    """Return `load` of the cache entry, which is rewritten if it is damaged."""
    directory = get_cache_entry(source, version, fill)
    try:
        return load(directory)
    except FileNotFoundError, EOFError, ValueError:
        shutil.rmtree(directory, ignore_errors=True)
        return load(get_cache_entry(source, version, fill))


def store_table(directory: Path, vectors: Vectors) -> None:
    np.save(directory / "array.npy", np.ascontiguousarray(vectors.array))
    (directory / "words.json").write_text(json.dumps(vectors.words))


def map_table(directory: Path) -> tuple[list[str], np.ndarray]:
    words = json.loads((directory / "words.json").read_bytes())
    return words, np.load(directory / "array.npy", mmap_mode="r")
