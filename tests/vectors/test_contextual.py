import sys

import numpy as np
import pytest

from kdist.text.vectors import load_vectors, onnx
from kdist.text.vectors.table import normalize_rows


@pytest.fixture(scope="module")
def encoder(onnxruntime):
    return load_vectors("minilm-contextual")


def test_a_word_lies_nearer_to_its_uses_in_the_same_sense(encoder):
    texts = [
        "bank of the river, muddy and steep",
        "bank of the stream where we fished",
        "bank that raised its interest rates",
    ]
    river, stream, money = normalize_rows(np.stack([tokens.points[0] for tokens in encoder(texts)]))
    assert river @ stream > max(river @ money, stream @ money) + 0.05


def test_spans_count_characters_and_cover_the_whole_word(encoder):
    text = "😀 Cafe\u0301\tembeddings!"
    [tokens] = encoder([text])
    assert [text[a:b] for a, b in tokens.spans] == ["😀", "Cafe\u0301", *["embeddings"] * 4, "!"]
    assert tokens.points.shape == (7, 384)


def test_a_text_does_not_depend_on_its_batch(encoder):
    texts = ["red fox", "", "a much longer sentence about taxes", "blue whale", " "]
    for text, together in zip(texts, encoder(texts), strict=True):
        [alone] = encoder([text])
        np.testing.assert_allclose(together.points, alone.points, atol=1e-4)


def test_every_word_of_a_text_longer_than_the_window_gets_a_vector(encoder):
    names = ["river", "piano", "tax", "horse", "snow"]
    order = np.random.default_rng(0).integers(5, size=700)
    [tokens] = encoder([" ".join(names[i] for i in order)])
    prototypes = normalize_rows(
        np.stack([tokens.points[:200][order[:200] == i].mean(0) for i in range(5)])
    )
    assert ((tokens.points @ prototypes.T).argmax(axis=1) == order).all()


def test_windows_supply_each_piece_once():
    for length in range(900):
        pieces = range(length)
        assert [
            i for read, kept in onnx._split_into_windows(length) for i in pieces[read][kept]
        ] == [*pieces]


def test_a_missing_library_gives_the_install_command(monkeypatch):
    monkeypatch.setitem(sys.modules, "onnxruntime", None)
    with pytest.raises(ImportError, match=r"pip install 'kdist\[contextual\]'"):
        onnx.OnnxEncoder(None)
