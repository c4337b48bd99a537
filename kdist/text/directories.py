"""Where kdist keeps its files."""

import os
from pathlib import Path

import platformdirs


def get_cache_directory() -> Path:
    """Return `$KDIST_CACHE`, or else the user's cache directory for kdist."""
    return Path(os.environ.get("KDIST_CACHE") or platformdirs.user_cache_dir("kdist"))
