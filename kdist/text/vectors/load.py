"""From a name, a path or another library's table to `Vectors`."""

import hashlib
import os
import re
import tempfile
from functools import cache, lru_cache, partial
from pathlib import Path
from typing import Any

from kdist.text.contextual import Encoder
from kdist.text.vectors import download, formats
from kdist.text.vectors.cache import load_cached, map_table, store_table
from kdist.text.vectors.models import Model
from kdist.text.vectors.onnx import OnnxEncoder
from kdist.text.vectors.table import Vectors
from kdist.text.vectors.wordpieces import WordPieceVectors

_MODELS = {
    "potion": Model("minishlab/potion-base-8M", "bf8b056651a2c21b8d2565580b8569da283cab23"),
    "potion-multilingual": Model(
        "minishlab/potion-multilingual-128M", "73908c3438cf03b6a01bcb9611d62b23d0726f08"
    ),
    "minilm": Model(
        "sentence-transformers/all-MiniLM-L6-v2", "1110a243fdf4706b3f48f1d95db1a4f5529b4d41"
    ),
    "minilm-contextual": Model(
        "Xenova/all-MiniLM-L6-v2", "751bff37182d3f1213fa05d7196b954e230abad9"
    ),
    "multilingual": Model(
        "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2",
        "e8f8c211226b894fcb81acc59f3b34ba3efd5f42",
    ),
}
_CONTEXTUAL = "-contextual"
# A mistyped path must not be sent to the hub as a name.
_HUB_NAME = re.compile(r"(\w[\w.-]*/\w[\w.-]*)(?:@([0-9a-f]{40}))?")
_FILE_NAME = re.compile(r"(?i).*\.(txt|vec|bin|gz|bz2|xz|zip|kv|model|w2v|emb|csv|tsv|npy)")
# The smallest GloVe table has a download of its own, a twelfth the size of Stanford's archive.
_GLOVE_50_URL = (
    "https://github.com/RaRe-Technologies/gensim-data/releases/download/"
    "glove-wiki-gigaword-50/glove-wiki-gigaword-50.gz"
)
_GLOVE_50_CHECKSUM = "md5:c289bc5d7f2f02c6dc9f2f9b67641813"
_GLOVE_ARCHIVES = {
    **{f"glove.6B.{dim}d": "glove.6B.zip" for dim in (100, 200, 300)},
    **{f"glove.twitter.27B.{dim}d": "glove.twitter.27B.zip" for dim in (25, 50, 100, 200)},
    "glove.42B.300d": "glove.42B.300d.zip",
    "glove.840B.300d": "glove.840B.300d.zip",
}
NAMES = (*_MODELS, "glove.6B.50d", *_GLOVE_ARCHIVES)


def load_vectors(source: Any = None, *, contextual: bool = False) -> Vectors | Encoder:
    """Load word vectors. The first call for a name downloads it; later ones use no network.

    A parsed table is cached on disk and memory-mapped, under `$KDIST_CACHE` if that is set.

    Args:
        source: one of `NAMES` (`"potion"` by default); the directory or the hub name, with an
            optional `@commit`, of a sentence-transformers or Model2Vec model; the path of a GloVe,
            word2vec or fastText `.vec` file, which may be compressed; or gensim's `KeyedVectors`.
            `Vectors` and an `Encoder` are returned as they are.
        contextual: run the model's ONNX network, in place of reading its input table. Adding
            `-contextual` to its name or directory does the same.

    Returns:
        `Vectors`, or if contextual an `Encoder`.

    >>> vectors = load_vectors("potion")
    >>> vectors.dim, "smörgås" in vectors
    (256, True)
    """
    source = "potion" if source is None else source
    if isinstance(source, Vectors | Encoder):
        return source
    if hasattr(source, "index_to_key"):
        return Vectors(source.index_to_key, source.vectors)
    if not isinstance(source, str | os.PathLike):
        raise ValueError(
            f"vectors must be a name, a path, Vectors or KeyedVectors, not {type(source).__name__}"
        )
    name = os.path.expanduser(source)
    is_name = isinstance(source, str)
    if name.lower().endswith(_CONTEXTUAL) and not os.path.exists(name):
        name = name[: -len(_CONTEXTUAL)]
        contextual = True
    path = Path(name)
    lower_name = name.lower() if is_name else ""
    if lower_name in _MODELS:
        return _load_model(
            _MODELS.get(lower_name + _CONTEXTUAL * contextual, _MODELS[lower_name]), contextual
        )
    glove = next((known_name for known_name in NAMES if known_name.lower() == lower_name), None)
    if path.is_dir() and not glove:
        return _load_model(
            Model(path.absolute(), _compute_version(*sorted(path.rglob("*")))), contextual
        )
    if (
        is_name
        and (match := _HUB_NAME.fullmatch(name))
        and not (path.parent.exists() or _FILE_NAME.fullmatch(name))
    ):
        return _load_model(Model(match[1], match[2] or download.resolve_commit(name)), contextual)
    if not (glove or path.is_file()):
        raise FileNotFoundError(
            f"vectors: {path} is neither a file nor a model's directory or hub name (owner/model), "
            f"nor one of {', '.join(NAMES)}"
        )
    if contextual:
        raise ValueError(f"vectors: {name} is a table, with no network to run in context")
    return _load_glove(glove) if glove else _load_file(path.absolute(), _compute_version(path))


def _compute_version(*paths: Path) -> str:
    """A name that changes whenever the files do."""
    stats = [path.stat() for path in paths if path.is_file()]
    return _compute_digest(str([(s.st_size, s.st_mtime_ns, s.st_ctime_ns) for s in stats]))


def _compute_digest(name: str | Path) -> str:
    return hashlib.sha256(os.fsencode(name)).hexdigest()[:32]


@lru_cache(maxsize=4)
def _load_model(model: Model, contextual: bool) -> Vectors | Encoder:
    # A directory's new version replaces its old one, but a repository's commits are kept apart.
    name = f"{model.source}" + ("" if isinstance(model.source, Path) else f"@{model.revision}")
    if contextual:
        return _set_source(OnnxEncoder(model), name + _CONTEXTUAL)
    fill = partial(WordPieceVectors.extract, model)
    return _set_source(
        load_cached(_compute_digest(name), f"5-{model.revision}", fill, WordPieceVectors), name
    )


@cache
def _load_glove(name: str) -> Vectors:
    return _set_source(
        Vectors(*load_cached(name, "1", partial(_fetch_glove, name), map_table)), name
    )


@lru_cache(maxsize=4)
def _load_file(path: Path, version: str) -> Vectors:
    table = load_cached(_compute_digest(path), version, partial(_parse_file, path, None), map_table)
    return _set_source(Vectors(*table), str(path))


def _set_source[T: Vectors | OnnxEncoder](vectors: T, source: str) -> T:
    vectors.source = source
    return vectors


def _parse_file(path: Path, member: str | None, directory: Path) -> None:
    store_table(directory, Vectors(*formats.read_vectors(path, member)))


def _fetch_glove(name: str, directory: Path) -> None:
    if name in _GLOVE_ARCHIVES:
        _parse_file(
            download.download_from_hub("stanfordnlp/glove", _GLOVE_ARCHIVES[name]),
            f"{name}.txt",
            directory,
        )
    else:
        with tempfile.TemporaryDirectory(dir=directory) as temporary_directory:
            _parse_file(
                download.download_from_url(
                    _GLOVE_50_URL, _GLOVE_50_CHECKSUM, Path(temporary_directory)
                ),
                None,
                directory,
            )
