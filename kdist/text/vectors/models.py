"""The files of a sentence-transformers or Model2Vec model, in a directory or on the hub."""

import json
import re
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import chain
from pathlib import Path
from typing import NamedTuple

import numpy as np

from kdist.text.vectors import download
from kdist.text.vectors.formats import reject_lfs_pointer

_TABLE = re.compile(
    r"embeddings|(.*\.)?(word_embeddings|tok_embeddings|embed_tokens|shared|wte|embedding)\.weight"
)
MAX_CACHED_WORDS = 2**16
"""How many words' pieces are kept, as each block of a long input has mostly the same words."""


class Model(NamedTuple):
    """A directory with the version of its files, or a hub name with a commit."""

    source: Path | str
    revision: str

    def find_file(self, *names: str) -> Path:
        """Return the first of `names` in the model's input module, or else in its root."""
        directories = ["", "0_StaticEmbedding"]  # Model2Vec's layouts need no modules.json
        # Any of these in the hub's cache identifies the layout without a request.
        marker = self._locate(
            ["modules.json", "tokenizer.json", "0_StaticEmbedding/tokenizer.json"]
        )
        if marker and marker.name == "modules.json":
            with report_invalid_file(marker):
                directories.insert(0, json.loads(marker.read_bytes())[0]["path"])
        paths = [Path(directory, name).as_posix() for directory in directories for name in names]
        if not (path := self._locate(paths)):
            raise ValueError(f"vectors: the model {self.source} has no {' or '.join(names)}")
        return path

    def read_input_table(self) -> tuple[np.ndarray, bool]:
        """Return the vector of each word piece, and whether the table is the whole model."""
        import ml_dtypes  # noqa: F401  # registers bfloat16 with NumPy
        from safetensors import safe_open

        path = self.find_file("model.safetensors", "model.safetensors.index.json")
        if path.suffix == ".json":
            with report_invalid_file(path):
                shards = json.loads(path.read_bytes())["weight_map"]
            path = self.find_file(shards[self._find_table_name(list(shards))])
        with report_invalid_file(path):
            tensors = safe_open(path, "numpy")
        names = tensors.keys()
        name = self._find_table_name(names)
        table = tensors.get_tensor(name).astype(np.float32, copy=False)
        # Model2Vec may store shared rows, and a factor for each piece.
        table = table[tensors.get_tensor("mapping")] if "mapping" in names else table
        table = table * tensors.get_tensor("weights")[:, None] if "weights" in names else table
        return table, name in ("embeddings", "embedding.weight")

    def _find_table_name(self, names: list[str]) -> str:
        if not (name := next(filter(_TABLE.fullmatch, names), None)):
            raise ValueError(f"vectors: the model {self.source} has no table of input vectors")
        return name

    def _locate(self, names: list[str]) -> Path | None:
        if isinstance(self.source, Path):
            path = next(filter(Path.is_file, map(self.source.joinpath, names)), None)
        else:
            path = download.download_first_from_hub(self.source, names, self.revision)
        if path:
            reject_lfs_pointer(path)
        return path


@contextmanager
def report_invalid_file(path: Path) -> Iterator[None]:
    """Convert a parser's exception to a one-line `ValueError` that names `path`."""
    try:
        yield
    except Exception as error:  # the parsers' exceptions have no narrower common base
        reason = str(error).partition("\n")[0]
        raise ValueError(f"vectors: cannot load {path}: {reason}") from error


class Splitter:
    """The tokenizer that the bytes of a `tokenizer.json` describe, for single words."""

    def __init__(self, content: bytes) -> None:
        from tokenizers import Tokenizer, decoders

        description = Tokenizer.from_str(content.decode())
        description.padding = description.truncation = None
        self.is_byte_level = bool(re.search(rb'"type":\s*"ByteLevel"', content))
        if self.is_byte_level:
            description.decoder = decoders.ByteLevel()
        self.tokenizer = description.compile()
        self._known: dict[str, tuple[int, ...]] = {}

    def split(self, words: list[str]) -> tuple[np.ndarray, np.ndarray]:
        """The words' pieces, end to end, and how many each word has."""
        known = self._known if len(self._known) < MAX_CACHED_WORDS else {}
        new = [word for word in dict.fromkeys(words) if word not in known]
        spaced = [" " * self.is_byte_level + word for word in new]
        if len(new) > 32:
            encoded = self.tokenizer.encode_batch(spaced, add_special_tokens=False)
        else:  # waking its threads would take longer
            encoded = [self.tokenizer.encode(word, add_special_tokens=False) for word in spaced]
        known.update(zip(new, [tuple(encoding.ids) for encoding in encoded], strict=True))
        pieces = list(map(known.__getitem__, words))
        self._known = known
        return np.fromiter(chain.from_iterable(pieces), int), np.fromiter(map(len, pieces), int)
