import os

import numpy as np
import pytest
import safetensors.numpy

import kdist
from kdist._core import storage

SETTINGS = {"name": "caf\u00e9", "values": [1, None]}
ARRAYS = {
    "matrix": np.arange(6.0).reshape(2, 3).T,
    "mask": np.array([True, False, True]),
    "empty": np.zeros((0, 4), np.int32),
    "scalar": np.int64(2**60),
}


@pytest.fixture
def path(tmp_path):
    storage.save_arrays(tmp_path / "new", "example", SETTINGS, ARRAYS)
    return tmp_path / "new" / "example.safetensors"


def test_a_saved_file_is_standard_and_loads_unchanged(path):
    settings, arrays = storage.load_arrays(path.parent, "example")
    assert settings == SETTINGS
    assert not arrays["matrix"].flags.owndata
    for loaded in arrays, safetensors.numpy.load_file(path):
        assert loaded.keys() == ARRAYS.keys()
        for name, expected in ARRAYS.items():
            np.testing.assert_array_equal(loaded[name], expected, strict=True)


def test_every_truncation_or_changed_byte_is_refused_or_harmless(path):
    content = path.read_bytes()
    for index in range(len(content)):
        changed = content[:index] + bytes([content[index] ^ 1]) + content[index + 1 :]
        for damaged in content[:index], changed:
            path.unlink()
            path.write_bytes(damaged)
            try:
                settings, arrays = storage.load_arrays(path.parent, "example")
            except ValueError as error:
                if "is damaged" not in str(error):
                    raise
            else:
                assert settings == SETTINGS
                assert all(np.array_equal(arrays[name], ARRAYS[name]) for name in ARRAYS)


def test_a_newer_or_missing_file_is_refused(path, monkeypatch):
    monkeypatch.setattr(storage, "FORMAT_VERSION", 0)
    with pytest.raises(ValueError, match=r"format version 1.*upgrade kdist"):
        storage.load_arrays(path.parent, "example")
    with pytest.raises(FileNotFoundError, match="is not a saved index"):
        storage.load_arrays(path.parent, "index")


def test_a_failed_save_keeps_the_previous_file(path, monkeypatch):
    def fail(_):
        raise OSError("no space left")

    monkeypatch.setattr(os, "fsync", fail)
    with pytest.raises(OSError, match="no space"):
        storage.save_arrays(path.parent, "example", {}, {})
    assert storage.load_arrays(path.parent, "example")[0] == SETTINGS
    assert list(path.parent.iterdir()) == [path]


def test_built_in_kernels_are_saved_and_others_refused():
    kernel = kdist.Energy(1.5, 0.1) + 0.5 * kdist.Laplace(2) + kdist.Geodesic()
    assert storage.decode_kernel(storage.encode_kernel(kernel)) == kernel
    with pytest.raises(ValueError, match="only built-in kernels"):
        storage.encode_kernel(kernel + (lambda x, y: abs(x - y).sum()))
