import re
import runpy
from pathlib import Path

import numpy as np
import pytest

from kdist import text

EXAMPLES = Path(__file__).parents[1] / "examples"


@pytest.mark.slow
def test_the_generator_learns_the_ring(capsys):
    runpy.run_path(str(EXAMPLES / "train_generator.py"))
    before, after = map(float, re.findall(r"d = ([\d.]+)", capsys.readouterr().out))
    assert after < 0.05 < 0.3 < before


@pytest.mark.slow
def test_groups_are_compared_and_represented(capsys):
    runpy.run_path(str(EXAMPLES / "compare_groups.py"))
    lines = capsys.readouterr().out.splitlines()
    pvalues = {
        name: float(re.findall(r"[\d.]+", line)[-1])
        for name in ("placebo", "shifted", "wider")
        for line in lines
        if name in line and "control" in line
    }
    assert max(pvalues["shifted"], pvalues["wider"]) < 0.01 < 0.05 < pvalues["placebo"]
    assert sum("stands for" in line for line in lines) == 5


@pytest.mark.slow
def test_the_embeddings_learn_their_topics(capsys):
    runpy.run_path(str(EXAMPLES / "learn_embeddings.py"))
    before, after = map(int, re.findall(r"(\d+)%", capsys.readouterr().out))
    assert before < 70 < 95 < after


def test_reranking_the_database_finds_the_exact_nearest():
    example = runpy.run_path(str(EXAMPLES / "search_with_faiss.py"))
    indices, distances = example["search"]("Who gives blood?", k=2, candidate_count=5)
    expected = text.similar("Who gives blood?", example["corpus"], k=2)
    assert indices.tolist() == expected.indices[0].tolist()
    np.testing.assert_allclose(distances, expected.distances[0], rtol=1e-5)
