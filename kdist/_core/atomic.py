"""Write a file so that a failure leaves the previous one unchanged."""

import os
import shutil
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path


@contextmanager
def replace_atomically(path: Path) -> Iterator[Path]:
    """Yield a temporary path, which replaces `path` if the block succeeds."""
    path = path.resolve()
    if not path.parent.is_dir():
        raise FileNotFoundError(f"there is no directory {path.parent}")
    temporary_path = path.with_name(f".{uuid.uuid4().hex}{path.suffix}")
    try:
        temporary_path.touch()
        if path.exists():
            shutil.copymode(path, temporary_path)
        yield temporary_path
        os.replace(temporary_path, path)
    finally:
        temporary_path.unlink(missing_ok=True)
