"""The saved form of indexes and detectors: one safetensors file, with its settings as JSON."""

import json
import mmap
import os
import zlib
from collections.abc import Mapping
from dataclasses import fields
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.numpy

from kdist import kernels
from kdist._core.atomic import replace_atomically

FORMAT_VERSION = 1

type Directory = str | os.PathLike[str]
type JsonObject = dict[str, Any]

_KERNEL_NAMES = ("Energy", "Gaussian", "Geodesic", "Laplace", "Poincare", "RadialSum", "Sum")


def get_file_path(directory: Directory, kind: str) -> Path:
    """Return the file that holds the object of this `kind` in `directory`."""
    return Path(directory).expanduser() / f"{kind}.safetensors"


def save_arrays(
    directory: Directory, kind: str, settings: JsonObject, arrays: Mapping[str, np.ndarray]
) -> None:
    """Atomically write `settings` and `arrays` to a file in `directory`, which is created."""
    arrays = {name: np.asarray(array, order="C") for name, array in arrays.items()}
    layouts = {name: (array.dtype.str, array.shape) for name, array in arrays.items()}
    description = json.dumps({"settings": settings, "layouts": layouts})
    metadata = {
        "version": str(FORMAT_VERSION),
        "description": description,
        "crc32": _compute_checksum(description, arrays),
    }
    path = get_file_path(directory, kind)
    path.parent.mkdir(parents=True, exist_ok=True)
    with replace_atomically(path) as temporary_path:
        mode = temporary_path.stat().st_mode
        try:
            safetensors.numpy.save_file(arrays, temporary_path, metadata)
        except safetensors.SafetensorError as error:
            raise OSError(f"cannot write {path}: {error}") from error
        with temporary_path.open("r+b") as file:
            os.fsync(file.fileno())
        temporary_path.chmod(mode)  # safetensors makes a file private


def load_arrays(directory: Directory, kind: str) -> tuple[JsonObject, dict[str, np.ndarray]]:
    """Return what `save_arrays` wrote, after checking it. The arrays map the file, read-only."""
    path = get_file_path(directory, kind)
    if not path.is_file():
        raise FileNotFoundError(f"{directory} is not a saved {kind}: it has no {path.name}")
    try:
        with path.open("rb") as file:
            content = memoryview(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ))
        # The library's reader copies every array.
        header_end = 8 + int.from_bytes(content[:8], "little")
        header = json.loads(content[8:header_end].tobytes())
        metadata = header.pop("__metadata__")
        if (version := int(metadata["version"])) <= FORMAT_VERSION:
            return _map_arrays(header, metadata, content[header_end:])
    except (ValueError, LookupError, TypeError, AttributeError) as error:
        raise ValueError(f"{path} is damaged: restore it, or build it again") from error
    raise ValueError(
        f"{path} has format version {version}, but this kdist reads up to {FORMAT_VERSION}: "
        "upgrade kdist"
    )


def encode_kernel(kernel: kernels.Kernel) -> JsonObject:
    """Return a built-in kernel, or a sum of such, as JSON."""
    name = type(kernel).__name__
    if name not in _KERNEL_NAMES or type(kernel) is not getattr(kernels, name):
        raise ValueError(f"only built-in kernels and their sums can be saved; got {kernel!r}")
    if isinstance(kernel, kernels.Sum):
        terms = list(map(encode_kernel, kernel.terms))
        return {"type": name, "factor": float(kernel.factor), "terms": terms}
    names = [field.name for field in fields(kernel)]  # type: ignore[arg-type]
    return {"type": name} | {name: float(getattr(kernel, name)) for name in names}


def decode_kernel(description: JsonObject) -> kernels.BaseKernel:
    """Return the kernel that `encode_kernel` described."""
    parameters = dict(description)
    if (name := parameters.pop("type")) not in _KERNEL_NAMES:
        raise ValueError(f"the kernel's type must be one of {_KERNEL_NAMES}; got {name!r}")
    if "terms" in parameters:
        parameters["terms"] = tuple(map(decode_kernel, parameters["terms"]))
    return getattr(kernels, name)(**parameters)


def _map_arrays(
    header: JsonObject, metadata: JsonObject, data: memoryview
) -> tuple[JsonObject, dict[str, np.ndarray]]:
    description = json.loads(metadata["description"])
    arrays = {}
    for name, (dtype, shape) in description["layouts"].items():
        start, stop = header[name]["data_offsets"]
        arrays[name] = np.frombuffer(data[start:stop], dtype).reshape(shape)
    if _compute_checksum(metadata["description"], arrays) != metadata["crc32"]:
        raise ValueError("the checksum differs")
    return description["settings"], arrays


def _compute_checksum(description: str, arrays: Mapping[str, np.ndarray]) -> str:
    checksum = zlib.crc32(description.encode())
    for array in arrays.values():
        checksum = zlib.crc32(array.reshape(-1).view(np.uint8), checksum)
    return f"{checksum:08x}"
