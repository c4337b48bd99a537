import subprocess
import sys

import numpy as np
import pytest
from safetensors.numpy import load_file

from kdist.text.vectors import load, load_vectors
from kdist.text.vectors.models import Splitter


@pytest.fixture(scope="module")
def minilm():
    return load_vectors("minilm")


def test_a_word_is_the_normalised_sum_of_its_centred_pieces(minilm):
    model = load._MODELS["minilm"]
    weights = load_file(model.find_file("model.safetensors"))
    table = weights["embeddings.word_embeddings.weight"].astype(float)
    table -= table.mean(axis=0)
    number = Splitter(model.find_file("tokenizer.json").read_bytes()).tokenizer.token_to_id
    pieces = {
        "river": ["river"],
        "Café": ["cafe"],
        "embeddings": ["em", "##bed", "##ding", "##s"],
        "anti-aircraft": ["anti", "aircraft"],
    }
    sums = np.array([table[list(map(number, parts))].sum(axis=0) for parts in pieces.values()])
    expected = sums / np.linalg.norm(sums, axis=1, keepdims=True)
    np.testing.assert_allclose(minilm.embed(pieces).points, expected, atol=1e-6)


def test_rarer_words_rank_later(minilm):
    ranks = minilm.embed(["the", "river", "café", "nitrate", "nitrates", "москва"]).ranks
    assert ranks[0] == 0
    assert (np.diff(ranks) > 0).all()


def test_scripts_that_are_only_spelt_out_are_unknown(minilm):
    assert minilm.embed(["smörgås", "covid-19", "straße", "β-blocker"]).known.all()
    assert not minilm.embed(["москва", "東京", "λόγος", "😀", "--", "", "x" * 200]).known.any()


def test_a_cached_run_loads_no_download_client_and_no_jax(minilm):
    script = (
        "import sys; from kdist.text.vectors import load_vectors;"
        "load_vectors('minilm').embed(['xyzzy']);"
        "print({'huggingface_hub', 'pooch', 'jax'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "set()\n"


def test_remembered_pieces_are_the_same_and_bounded(monkeypatch):
    monkeypatch.setattr("kdist.text.vectors.models.MAX_CACHED_WORDS", 3)
    splitter = Splitter(load._MODELS["minilm"].find_file("tokenizer.json").read_bytes())
    for words in ["embeddings", "river", "embeddings"], ["river", "zqx", "smörgås"], ["zqx"]:
        pieces = [splitter.tokenizer.encode(word, add_special_tokens=False).ids for word in words]
        ids, counts = splitter.split(words)
        assert [item.tolist() for item in np.split(ids, counts.cumsum()[:-1])] == pieces
    assert list(splitter._known) == ["zqx"]
