"""Vector files: GloVe, word2vec (text and binary) and fastText's .vec, plain or compressed."""

import bz2
import codecs
import gzip
import io
import lzma
import re
import zipfile
import zlib
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

import numpy as np
import polars as pl

from kdist._core.atomic import replace_atomically

_COMPRESSORS: dict[str, Callable[..., Any]] = {".gz": gzip.open, ".bz2": bz2.open, ".xz": lzma.open}
_ARCHIVE_ERRORS = (EOFError, OSError, lzma.LZMAError, zipfile.BadZipFile, zlib.error)
_HEADER = re.compile(r"([0-9]+) +([1-9][0-9]*)")
_BLOCK_BYTES = 1 << 23
_BLOCK_ROWS = 1 << 14

# A byte that is not UTF-8 stands as a private-use character until all the words are known.
_BYTES = 0x10FE00
_INVALID_BYTES = re.compile(f"[{chr(_BYTES)}-{chr(_BYTES + 255)}]+")


def _keep_bytes(error: Any) -> tuple[str, int]:
    return "".join(chr(_BYTES + byte) for byte in error.object[error.start : error.end]), error.end


codecs.register_error("kdist.keep", _keep_bytes)


def read_vectors(path: Path, member: str | None = None) -> tuple[list[str], np.ndarray]:
    """The words and vectors of a file. `member` names one file of a zip archive."""
    if path.suffix.lower() in (".kv", ".model", ".wordvectors"):
        raise ValueError(
            f"{path} is in gensim's own format ({path.suffix}), a pickle, which could run code. "
            "Load it with gensim, and write it with save_word2vec_format"
        )
    reject_lfs_pointer(path)
    try:
        with _open_file(path, member) as (file, name):
            words, array = _read_binary(file) if _is_binary(name) else _read_text(file)
            words = _replace_truncated_bytes(words)
    except _ARCHIVE_ERRORS as error:
        if getattr(error, "errno", None):  # the system's error, not a decompressor's
            raise
        raise ValueError(f"{path}: the archive is cut off or damaged ({error})") from error
    except ValueError as error:
        raise ValueError(f"{path}: {error}") from None
    # Stanford's files end with a stand-in for unknown words, which is no word.
    count = len(words) - (words[-1] == "<unk>")
    if not count:
        raise ValueError(f"{path}: the file has no words")
    return words[:count], array[:count]


def write_vectors(path: Path, words: list[str], array: np.ndarray) -> None:
    """Write word2vec's text or binary format, as the name of `path` asks."""
    binary = _is_binary(path.name)
    check_writable(path)
    if invalid_word := next(filter(re.compile("[ \t\n]").search, words), None):
        raise ValueError(
            f"word2vec files cannot hold the white space in {invalid_word!r}; use _ instead"
        )
    with (
        replace_atomically(path) as temporary_path,
        _get_opener(path)(temporary_path, "wb") as file,
    ):
        file.write(f"{len(words)} {array.shape[1]}\n".encode())
        for start in range(0, len(words), _BLOCK_ROWS):
            block = slice(start, start + _BLOCK_ROWS)
            file.write(
                (_format_binary_rows if binary else _format_text_rows)(words[block], array[block])
            )


def check_writable(path: Path) -> None:
    """Refuse a path that `write_vectors` cannot use."""
    if path.suffix.lower() == ".zip":
        raise ValueError(f"{path}: cannot write a zip archive; use .gz")
    if not path.parent.is_dir() or path.name == "-" or (path.exists() and not path.is_file()):
        raise ValueError(f"{path}: vectors must be written to a file, in a directory that exists")


def reject_lfs_pointer(path: Path) -> None:
    """Raise `ValueError` if a file is the stub that Git leaves without Git LFS."""
    with path.open("rb") as file:
        if file.read(64).startswith(b"version https://git-lfs"):
            raise ValueError(f"{path} is a Git LFS pointer, not the data: run `git lfs pull`")


def _get_opener(path: Path) -> Callable[..., Any]:
    return _COMPRESSORS.get(path.suffix.lower(), open)


def _is_binary(name: str) -> bool:
    return bool(re.search(r"\.bin(\.gz|\.bz2|\.xz)?$", name.lower()))


@contextmanager
def _open_file(path: Path, member: str | None) -> Iterator[tuple[IO[bytes], str]]:
    if member is None and path.suffix.lower() != ".zip":
        with _get_opener(path)(path, "rb") as file:
            yield file, path.name
        return
    with zipfile.ZipFile(path) as archive:
        files = [name for name in archive.namelist() if not re.search(r"^__MACOSX/|/$", name)]
        if member is None and len(files) != 1:
            raise ValueError(f"the archive holds {files}; unpack the one that you want")
        with archive.open(member or files[0]) as file:
            yield file, file.name


def _replace_truncated_bytes(words: list[str]) -> list[str]:
    """Accept words that word2vec's C tool has cut inside a character, but no other encoding."""
    if not _INVALID_BYTES.search(joined := "\n".join(words)):
        return words
    is_utf8 = not _INVALID_BYTES.sub("", joined).isascii()
    for row, word in enumerate(words, 1):
        if match := _INVALID_BYTES.search(word):
            rest = bytes(ord(character) - _BYTES for character in match[0])
            decoder = codecs.getincrementaldecoder("utf-8")("replace")
            is_cut = match.end() == len(word) and not decoder.decode(rest)
            # Alone in a file of plain letters, one such byte is the é of Latin-1's café.
            if not (is_cut and (is_utf8 or len(rest) > 1 or rest < b"\xdf")):
                raise ValueError(
                    f"word {row} is not UTF-8. If the file is in Latin-1 or another encoding, "
                    "save it as UTF-8"
                )
    return _INVALID_BYTES.sub("\ufffd", joined).split("\n")


def _read_text(file: IO[bytes]) -> tuple[list[str], np.ndarray]:
    words: list[str] = []
    arrays = []
    declared_count = None
    dim = 0
    for block in _read_line_blocks(file):
        if not dim:
            if header := _HEADER.fullmatch(block["text"][0]):
                declared_count = int(header[1])
                block = block[1:]
            dim = _infer_dimension(block["text"], int(header[2]) if header else None)
        if len(block):
            block_words, array = _parse_rows(block, dim)
            words += block_words
            arrays.append(array)
        last_line = block["line"].last() or 1
    if not dim:
        raise ValueError("the file is empty")
    if not words or declared_count not in (None, len(words)):
        raise ValueError(
            f"line {last_line!s}: the file ends after {len(words)} rows, but its header "
            f"promises {declared_count}; is it cut off?"
        )
    return words, np.concatenate(arrays)


def _read_line_blocks(file: IO[bytes]) -> Iterator[pl.DataFrame]:
    """Blocks of the lines that are not blank. Tokens may hold any line break but \\n."""
    first = 1
    with io.TextIOWrapper(file, encoding="utf-8-sig", errors="kdist.keep", newline="\n") as text:
        while lines := text.readlines(_BLOCK_BYTES):
            stripped = pl.Series("text", lines).str.strip_chars_end(" \t\r\n")
            block = stripped.str.replace_all("\t", " ", literal=True).to_frame()
            block = block.with_row_index("line", first).filter(pl.col("text") != "")
            first += len(lines)
            if len(block):
                yield block


def _infer_dimension(lines: pl.Series, declared: int | None) -> int:
    """How many numbers end most of the first rows, so that one odd row cannot set the width."""
    numbers = lines.head(100).str.extract(r"((?: [-+]?\.?[0-9][-+.0-9eE]*)*)$")
    counts = Counter(numbers.str.count_matches(" "))
    if declared and min(counts, default=0) > declared:
        raise ValueError(f"line 1: the header says {declared} numbers a row, but rows have more")
    return declared or max(1, *sorted(counts, key=lambda count: (counts[count], count))[-1:])


def _parse_rows(block: pl.DataFrame, dim: int) -> tuple[list[str], np.ndarray]:
    """The last `dim` fields of a row are its vector; all before them, its word."""
    fields = pl.col("text").str.split(" ")
    width = fields.list.len().cast(pl.Int64)
    word = fields.list.head((width - dim).clip(0)).list.join(" ")
    vector = fields.list.tail(dim).cast(pl.List(pl.Float32), strict=False).list.drop_nulls()
    widths, words, vectors = block.lazy().select(width=width, word=word, vector=vector).collect()
    is_valid = (widths > dim) & (vectors.list.len() == dim) & vectors.list.sum().is_finite()
    if not is_valid.all():
        line, text = block.filter(~is_valid).row(0)
        if _INVALID_BYTES.search(text):
            raise ValueError(f"line {line}: not UTF-8 text (a binary file must be named .bin)")
        raise ValueError(
            f"line {line}: expected a word and then {dim if dim > 1 else 'its'} finite numbers, "
            f"with single spaces between them, but found {text[:60]!r}"
        )
    return words.to_list(), vectors.list.to_array(dim).to_numpy()


def _read_binary(file: IO[bytes]) -> tuple[list[str], np.ndarray]:
    header = _HEADER.fullmatch(file.readline(64).decode(errors="replace").strip())
    if not header or not int(header[1]):
        raise ValueError("line 1: not a word2vec binary file (of fastText's, use the .vec file)")
    declared_count, dim = int(header[1]), int(header[2])
    words = []
    values = bytearray()
    data = b""
    while chunk := file.read(_BLOCK_BYTES):
        data = data + chunk
        start = 0
        while 0 <= (space := data.find(b" ", start)) < len(data) - 4 * dim:
            words.append(data[start:space].lstrip(b"\n").decode(errors="kdist.keep"))
            start = space + 1 + 4 * dim
            values += data[space + 1 : start]
        data = data[start:]
    if len(words) != declared_count or data.strip():
        raise ValueError(
            f"row {len(words) + 1}: the header promises {declared_count} rows; is the file "
            "cut off, or not in word2vec's binary format?"
        )
    array = np.frombuffer(values, "<f4").reshape(declared_count, dim)
    if not (finite := np.isfinite(array).all(axis=1)).all():
        raise ValueError(f"row {finite.argmin() + 1}: a number is not finite")
    return words, array


def _format_text_rows(words: list[str], array: np.ndarray) -> bytes:
    rows = pl.DataFrame(array, orient="row").insert_column(0, pl.Series("word", words))
    return rows.write_csv(separator=" ", include_header=False, quote_style="never").encode()


def _format_binary_rows(words: list[str], array: np.ndarray) -> bytes:
    rows = zip(words, array.astype("<f4"), strict=True)
    return b"".join(b"%b %b\n" % (word.encode(), row.tobytes()) for word, row in rows)
