import numpy as np
import pytest

from benchmarks.quality import score_extractor
from kdist.text import Vectors


def test_scores_of_a_worked_example():
    document = {"text": "", "keyphrases": ["neural networks", "theory of graphs"]}
    words = ["Networks", "network", "tax", "graph", "neural"]
    phrases = ["Neural Network", "networks", "graphs"]

    def extract(texts, k, as_phrases):
        return [phrases if as_phrases else words[:k]]

    judge = Vectors(["networks", "network", "tax", "graph", "neural"], np.eye(4)[[0, 0, 1, 2, 3]])
    expected = [1 / 3, 2 * 3 / (10 + 4), 2 * 1 / (10 + 2), 1 / 5, 1 / 3]
    assert score_extractor(extract, [document], judge) / 100 == pytest.approx(expected)
