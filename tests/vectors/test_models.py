"""Models by their hub name or directory."""

import shutil
from itertools import product
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import save_file

from kdist.text import Encoder, Index, distances, load_vectors, scoring
from kdist.text.vectors import download, load


def test_a_model2vec_directory(tmp_path, empty_cache, describe_tokenizer):
    pieces = ["[UNK]", "[PAD]", "the", "cat", "dog", "##s"]
    (tmp_path / "tokenizer.json").write_bytes(describe_tokenizer(pieces))
    table = np.random.default_rng(0).normal(size=(6, 8)).astype(np.float32)
    save_file({"embeddings": table}, tmp_path / "model.safetensors")
    vectors = load_vectors(tmp_path)
    assert vectors.words == ["the", "cat", "dog"]
    cats = table[[3, 5]].sum(axis=0)
    np.testing.assert_allclose(vectors["cats"], cats / np.linalg.norm(cats), atol=1e-5)
    assert "zebra" not in vectors


def build_static_model(directory, describe_tokenizer):
    """Return vectors from random numbers, for enough words to be whitened."""
    words = ["".join(letters) for letters in product("abcdefghijk", repeat=3)]
    pieces = ["[UNK]", "the", "cat", "cats", "tax", "##es", "12", "##34", *words]
    (directory / "tokenizer.json").write_bytes(describe_tokenizer(pieces))
    table = np.random.RandomState(0).normal(0.5, np.arange(1, 13), (len(pieces), 12))
    save_file({"embeddings": table.astype(np.float32)}, directory / "model.safetensors")
    return load_vectors(directory)


def test_a_text_index_of_format_1_keeps_its_measures(tmp_path, describe_tokenizer, monkeypatch):
    texts = ["the cats", "taxes taxes abc", "1234 👍🏽", "?!"]  # those of the fixture
    vectors = build_static_model(tmp_path, describe_tokenizer)
    expected = np.sort(distances("cat tax", texts[:3], vectors))
    monkeypatch.setattr(scoring, "_KERNELS", {})
    index = Index.load(Path(__file__).parents[1] / "fixtures" / "index-1", vectors)
    np.testing.assert_allclose(index.search("cat tax", 3).distances, expected, rtol=1e-4)
    hits = index.search(texts, 1)
    assert hits.ids.ravel().tolist() == [0, 1, 2, 3]
    assert hits.distances.max() < 2e-3


def test_a_hub_name_gives_what_its_short_name_does():
    named = load_vectors("minishlab/potion-base-8M")
    np.testing.assert_array_equal(named["embeddings"], load_vectors()["embeddings"])


@pytest.mark.usefixtures("onnxruntime")
def test_a_directory_with_a_network_runs_in_context(tmp_path):
    with pytest.raises(ValueError, match=r"has no onnx/model\.onnx"):
        load_vectors(tmp_path, contextual=True)
    model = load._MODELS["minilm-contextual"]
    (tmp_path / "model.onnx").symlink_to(model.find_file("onnx/model.onnx"))
    shutil.copy(model.find_file("tokenizer.json"), tmp_path)
    encoder = load_vectors(f"{tmp_path}-contextual")
    assert isinstance(encoder, Encoder)
    [item], [named] = encoder(["red fox"]), load_vectors("minilm", contextual=True)(["red fox"])
    np.testing.assert_allclose(item.points, named.points, atol=1e-5)


@pytest.mark.parametrize("name", ["private/vectors.txt", "tests/nothing", "a/b/c"])
def test_a_mistyped_path_is_not_sent_to_the_hub(name, monkeypatch):
    monkeypatch.delattr(download, "resolve_commit")
    with pytest.raises(FileNotFoundError, match="neither a file nor"):
        load_vectors(name)


@pytest.mark.slow
def test_the_multilingual_ranks_follow_frequency():
    ranks = (
        load_vectors("potion-multilingual")
        .embed(["und", "haus", "hausdurchsuchung"], language="de")
        .ranks
    )
    assert (np.diff(ranks) > 0).all()
