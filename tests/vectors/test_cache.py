import os
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from kdist.text.vectors import formats, load, load_vectors
from kdist.text.vectors.cache import get_cache_entry


@pytest.fixture
def source(tmp_path, empty_cache):
    path = tmp_path / "vectors.txt"
    path.write_text("cat 1 2\ndog 3 4\n")
    return path


def test_a_second_run_maps_the_table_without_parsing(source, monkeypatch):
    assert load_vectors(source) is load_vectors(str(source))
    load._load_file.cache_clear()
    monkeypatch.delattr(formats, "read_vectors")
    vectors = load_vectors(source)
    assert isinstance(vectors.array, np.memmap)
    assert vectors["dog"].tolist() == [3, 4]


def test_a_changed_source_is_read_again_even_with_its_old_size_and_date(source, empty_cache):
    load_vectors(source)
    before = source.stat()
    time.sleep(0.02)  # past the file system's clock tick
    source.write_text("cat 1 2\ndog 5 6\n")
    os.utime(source, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert load_vectors(source)["dog"].tolist() == [5, 6]
    assert len(list(empty_cache.rglob("*.npy"))) == 1


def test_a_killed_write_is_neither_used_nor_left_behind(source, empty_cache):
    die_after_the_array = (
        "import os, pathlib, sys; from kdist.text.vectors import load_vectors;"
        "pathlib.Path.write_text = lambda *_: os._exit(9); load_vectors(sys.argv[1])"
    )
    assert subprocess.run([sys.executable, "-c", die_after_the_array, source]).returncode == 9
    assert list(empty_cache.rglob("*.npy"))
    assert load_vectors(source)["dog"].tolist() == [3, 4]
    assert len(list(empty_cache.rglob("*.npy"))) == 1


def test_of_several_writers_at_once_one_writes_and_all_see_it_whole(empty_cache):
    writes = []

    def fill(directory):
        writes.append(directory)
        time.sleep(0.1)
        (directory / "data").write_text("whole")

    with ThreadPoolExecutor(4) as pool:
        seen = list(
            pool.map(lambda _: (get_cache_entry("x", "1", fill) / "data").read_text(), range(4))
        )
    assert (seen, len(writes)) == (["whole"] * 4, 1)


@pytest.mark.parametrize("name", ["array.npy", "words.json"])
@pytest.mark.parametrize("kept", [0, -3])
def test_a_damaged_table_is_rebuilt(source, empty_cache, name, kept):
    load_vectors(source)
    load._load_file.cache_clear()
    (path,) = empty_cache.rglob(name)
    path.write_bytes(path.read_bytes()[:kept])
    assert load_vectors(source)["dog"].tolist() == [3, 4]


def test_gensims_native_format_is_named(source):
    with pytest.raises(ValueError, match=r"gensim's own format \(.kv\)"):
        load_vectors(source.rename(source.with_suffix(".kv")))
