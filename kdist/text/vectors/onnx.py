"""An encoder that runs a model's network on onnxruntime."""

import mmap
import os
import re
from collections.abc import Iterator, Sequence
from itertools import groupby, islice
from pathlib import Path

import numpy as np
import regex

from kdist.text.contextual import Tokens
from kdist.text.extras import import_extra
from kdist.text.vectors.models import Model, Splitter, report_invalid_file

_WORD_OR_SIGN = regex.compile(r"\w+|\S")
# The protobuf encoding of a tensor's external_data entry, up to the length of its file name.
_LOCATION = re.compile(rb"\x0a\x08location\x12([\x01-\x7f])")
_DTYPES = {"tensor(float)": "float32", "tensor(double)": "float64"}
_WINDOW = 254  # with two markers, the 256 pieces that MiniLM's authors allow
_MARGIN = 32  # context that a window holds on each side of the pieces taken from it
_TEXTS_PER_BATCH = 512
_PIECES_PER_BATCH = 1024


class OnnxEncoder:
    """An `Encoder` that runs a transformer on onnxruntime.

    A token is a word piece, and its span is that of its whole word. A text longer than the
    model's window is read in overlapping windows.
    """

    source: str | None = None

    def __init__(self, model: Model) -> None:
        # Its builds report usage to their maker unless this is set before they load.
        os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
        runtime = import_extra("onnxruntime", "contextual")
        network = model.find_file("onnx/model.onnx", "model.onnx")
        for name in _list_external_files(network):  # downloaded next to the network
            model.find_file(f"onnx/{name}" if network.parent.name == "onnx" else name, name)
        with report_invalid_file(path := model.find_file("tokenizer.json")):
            self._splitter = Splitter(path.read_bytes())
        # The tokenizer may add markers on either side of a text, on both or on neither.
        encode = self._splitter.tokenizer.encode
        marked, plain = encode("a").ids, encode("a", add_special_tokens=False).ids
        start = marked.index(plain[0])
        self._prefix, self._suffix = marked[:start], marked[start + len(plain) :]
        with report_invalid_file(network):
            self._session = runtime.InferenceSession(network, providers=["CPUExecutionProvider"])
            outputs = self._session.run(None, self._build_inputs([plain]))
        indices = [i for i, array in enumerate(outputs) if array.shape[:-1] == (1, len(marked))]
        if not indices:
            raise ValueError(f"the network of {model.source} gives no vector for each token")
        self._output_name = self._session.get_outputs()[indices[0]].name
        self._dim = outputs[indices[0]].shape[-1]

    def __call__(self, texts: Sequence[str], /) -> Iterator[Tokens]:
        texts = [texts] if isinstance(texts, str) else texts
        for start in range(0, len(texts), _TEXTS_PER_BATCH):
            pieces, spans = zip(
                *map(self._split, texts[start : start + _TEXTS_PER_BATCH]), strict=True
            )
            yield from map(Tokens, self._encode(pieces), spans, strict=True)

    def _split(self, text: str) -> tuple[list[int], np.ndarray]:
        """Piece ids and their spans. The tokenizer gives no offsets, so it gets single words."""
        words = list(_WORD_OR_SIGN.finditer(text))
        ids, counts = self._splitter.split([word[0] for word in words])
        spans = np.array([word.span() for word in words], np.intp).reshape(-1, 2)
        return ids.tolist(), spans.repeat(counts, axis=0)

    def _encode(self, texts: Sequence[list[int]]) -> list[np.ndarray]:
        points = [np.empty((len(ids), self._dim), np.float32) for ids in texts]
        jobs = [
            (ids[read], out[read], kept)
            for ids, out in zip(texts, points, strict=True)
            for read, kept in _split_into_windows(len(ids))
        ]
        # Windows of one length need no padding, so a text's neighbours cannot affect it.
        jobs.sort(key=lambda job: len(job[0]))
        for length, group in groupby(jobs, key=lambda job: len(job[0])):
            while batch := list(islice(group, _PIECES_PER_BATCH // length)):
                inputs = self._build_inputs([ids for ids, _, _ in batch])
                [states] = self._session.run([self._output_name], inputs)
                for (_, out, kept), state in zip(batch, states, strict=True):
                    out[kept] = state[len(self._prefix) :][:length][kept]
        return points

    def _build_inputs(self, windows: list[list[int]]) -> dict[str, np.ndarray]:
        """Return the inputs that the network declares, each in its declared dtype."""
        ids = np.array([self._prefix + window + self._suffix for window in windows])
        arrays = {
            "input_ids": ids,
            "attention_mask": np.ones_like(ids),
            "token_type_ids": np.zeros_like(ids),
            "position_ids": np.indices(ids.shape)[1],
        }
        inputs = {}
        for node in self._session.get_inputs():
            if node.name.startswith("past_key_values"):  # a decoder's cache, which is empty
                arrays[node.name] = np.zeros((len(ids), node.shape[1], 0, node.shape[3]))
            if node.name in arrays:  # onnxruntime's error names any other
                dtype = _DTYPES.get(node.type, node.type.removeprefix("tensor(").removesuffix(")"))
                inputs[node.name] = arrays[node.name].astype(dtype)
        return inputs


def _list_external_files(network: Path) -> set[str]:
    """Return the files that hold a network's external tensors, relative to its directory."""
    with report_invalid_file(network), network.open("rb") as file:
        data = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
        return {data[m.end() : m.end() + ord(m[1])].decode() for m in _LOCATION.finditer(data)}


def _split_into_windows(length: int) -> Iterator[tuple[slice, slice]]:
    """The pieces that each window reads, and which of those it supplies."""
    for start in range(0, length, _WINDOW - 2 * _MARGIN):
        is_last = start + _WINDOW >= length
        kept = slice(_MARGIN if start else 0, None if is_last else -_MARGIN)
        yield slice(start, start + _WINDOW), kept
        if is_last:
            return
