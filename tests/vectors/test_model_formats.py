"""Layouts, tokenizers and networks of small models that the tests build."""

import json
import shutil

import numpy as np
import pytest
from safetensors.numpy import save

from kdist.text import keywords, load_vectors
from kdist.text.vectors.table import normalize_rows

pytestmark = pytest.mark.usefixtures("empty_cache")

PIECES = ["[UNK]", "[CLS]", "[SEP]", "a", "the", "cat", "dog", "##s"]
TABLE = np.random.default_rng(0).normal(size=(300, 4)).astype(np.float32)
WEIGHTS = save({"embeddings.word_embeddings.weight": TABLE[: len(PIECES)]})
CENTRED = TABLE[: len(PIECES)] - TABLE[: len(PIECES)].mean(axis=0)
LFS_POINTER = b"version https://git-lfs.github.com/spec/v1\noid sha256:%b\nsize 9\n" % (b"0" * 64)


def write_files(directory, files):
    for name, content in files.items():
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        data = content if isinstance(content, bytes) else json.dumps(content).encode()
        (directory / name).write_bytes(data)
    return directory


def load_tokenizer_model(directory, piece_count, **description):
    files = {
        "tokenizer.json": {"version": "1.0", "added_tokens": [], **description},
        "model.safetensors": save({"embeddings": TABLE[:piece_count]}),
    }
    return load_vectors(write_files(directory / "model", files))


@pytest.mark.parametrize("module", ["0_Transformer", "modules/encoder", ".", ""])
def test_modules_json_names_the_directory(tmp_path, describe_tokenizer, module):
    other_weights = save({"embeddings": TABLE[10:18]})
    write_files(tmp_path / "m", {"model.safetensors": other_weights})
    write_files(tmp_path / "m", {"modules.json": [{"path": module}, {"path": "1_Pooling"}]})
    files = {"model.safetensors": WEIGHTS, "tokenizer.json": describe_tokenizer(PIECES)}
    write_files(tmp_path / "m" / module, files)
    np.testing.assert_allclose(
        load_vectors(tmp_path / "m").array, normalize_rows(CENTRED[4:7]), 1e-4
    )


def test_the_shard_with_the_table_is_read(tmp_path, describe_tokenizer):
    shards = {"layer.weight": "1.safetensors", "embeddings.word_embeddings.weight": "2.safetensors"}
    files = {
        "model.safetensors.index.json": {"weight_map": shards},
        "2.safetensors": WEIGHTS,
        "tokenizer.json": describe_tokenizer(PIECES),
    }
    vectors = load_vectors(write_files(tmp_path / "m", files))
    np.testing.assert_allclose(vectors.array, normalize_rows(CENTRED[4:7]), 1e-4)


@pytest.mark.parametrize("name", ["model.safetensors", "tokenizer.json", "modules.json"])
@pytest.mark.parametrize(("content", "cause"), [(LFS_POINTER, "Git LFS"), (b"{", "cannot load")])
def test_an_invalid_file_is_named(tmp_path, describe_tokenizer, name, content, cause):
    files = {"model.safetensors": WEIGHTS, "tokenizer.json": describe_tokenizer(PIECES)}
    with pytest.raises(ValueError, match=cause) as error:
        load_vectors(write_files(tmp_path / "m", files | {name: content}))
    assert name in str(error.value)
    assert "\n" not in str(error.value)


def test_a_pointer_for_a_vector_file_is_named(tmp_path):
    with pytest.raises(ValueError, match="Git LFS pointer"):
        load_vectors(write_files(tmp_path, {"v.bin.gz": LFS_POINTER}) / "v.bin.gz")


def test_loaded_vectors_survive_the_removal_of_the_cache(tmp_path, describe_tokenizer, empty_cache):
    files = {"model.safetensors": WEIGHTS, "tokenizer.json": describe_tokenizer(PIECES)}
    vectors = load_vectors(write_files(tmp_path / "m", files))
    shutil.rmtree(empty_cache)
    assert keywords("cats", vectors)[0].unknown == []


@pytest.mark.parametrize("scores", ["length", "constant", "frequency"])
def test_unigram_ranks_follow_frequency(tmp_path, scores):
    words = ["the", "of", "people", "river", "ox", "telecommunications"]
    pieces = ["[UNK]", *"▁abc", *(f"▁{word}" for word in words)]
    if scores == "frequency":  # the scores, not the ids, give the order
        values, pieces[5:] = np.arange(len(pieces)) - 20.0, pieces[:4:-1]
    else:  # Model2Vec 0.7's formula
        weights = np.array([len(p) + p.count("▁") if scores == "length" else 1 for p in pieces])
        values = np.log(weights / weights.sum())
    vocabulary = list(zip(pieces, values.tolist(), strict=True))
    vectors = load_tokenizer_model(
        tmp_path,
        len(pieces),
        model={"type": "Unigram", "unk_id": 0, "vocab": vocabulary},
        pre_tokenizer={"type": "Metaspace", "replacement": "▁", "prepend_scheme": "always"},
    )
    assert vectors.embed(words).ranks.tolist() == [0, 1, 2, 3, 4, 5]


def test_byte_level_pieces_are_decoded(tmp_path):
    printable = [*range(33, 127), *range(161, 173), *range(174, 256)]
    others = [byte for byte in range(256) if byte not in printable]
    alphabet = {b: chr(b) for b in printable} | {b: chr(256 + i) for i, b in enumerate(others)}
    english = [f" {first}{second}" for first in "ab" for second in "abcdefghij"]
    pieces, merges = dict.fromkeys(alphabet.values()), {}
    for word in [*english, " кошка", "猫"]:
        name = "".join(alphabet[byte] for byte in word.encode())
        for size in range(2, len(name) + 1):
            pieces[name[:size]] = merges[name[: size - 1], name[size - 1]] = None
    ids = {piece: i for i, piece in enumerate(pieces)}
    vectors = load_tokenizer_model(
        tmp_path,
        len(ids),
        model={"type": "BPE", "vocab": ids, "merges": list(merges)},
        pre_tokenizer={"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": True},
    )
    assert "кошка" in vectors.words
    assert vectors.embed(["кошка", "猫", "λόγος"]).known.tolist() == [True, True, False]
    row = ids["".join(alphabet[byte] for byte in " кошка".encode())]
    np.testing.assert_allclose(vectors["кошка"], normalize_rows(TABLE)[row], 1e-4)


@pytest.mark.usefixtures("onnxruntime")
@pytest.mark.parametrize(
    ("prefix", "suffix"), [(["[CLS]"], ["[SEP]"]), ([], ["[SEP]"]), (["[CLS]"] * 2, []), ([], [])]
)
@pytest.mark.parametrize("dtype", ["int32", "int64"])
def test_a_network_gets_its_declared_inputs(
    tmp_path, build_network, describe_tokenizer, prefix, suffix, dtype
):
    names = "input_ids", "attention_mask", "position_ids", "past_key_values.0.key"
    files = {
        "model.onnx": build_network(TABLE, names, dtype),
        "tokenizer.json": describe_tokenizer(PIECES, prefix, suffix),
    }
    [tokens] = load_vectors(write_files(tmp_path, files), contextual=True)(["the cats"])
    expected = TABLE[[4, 5, 7]] + TABLE[len(prefix) + np.arange(3)]
    np.testing.assert_allclose(tokens.points, expected, 1e-5)
    assert tokens.spans.tolist() == [[0, 3], [4, 8], [4, 8]]


@pytest.mark.usefixtures("onnxruntime")
def test_an_unusable_network_is_explained(tmp_path, build_network, describe_tokenizer):
    external = build_network(TABLE, location="model.onnx_data")
    for files, message in [
        ({"model.onnx": build_network(TABLE, ["input_ids", "offsets"])}, "offsets"),
        ({"model.onnx": LFS_POINTER}, "Git LFS pointer"),
        ({"model.onnx": external}, r"has no model\.onnx_data"),
        ({"model.onnx_data": LFS_POINTER}, "onnx_data is a Git LFS pointer"),
    ]:
        write_files(tmp_path, files | {"tokenizer.json": describe_tokenizer(PIECES)})
        with pytest.raises(ValueError, match=message):
            load_vectors(tmp_path, contextual=True)
