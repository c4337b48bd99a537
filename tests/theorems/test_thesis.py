"""The figures of chapter 3, as printed and as corrected."""

from itertools import combinations

import numpy as np
import pytest

import kdist
from benchmarks import thesis


def test_reshaping_instead_of_transposing_gives_the_printed_triplet(alice):
    words, points = alice[0]["words"], alice[0]["points"]
    triplets = np.array(list(combinations(range(len(words)), 3)))
    scrambled = points[triplets].reshape(-1, 50, 3).swapaxes(1, 2)
    distances = kdist.distance(points, scrambled, kernel=kdist.Energy(a=1e-6))
    assert [words[i] for i in triplets[distances.argmin()]] == ["sitting", "book", "reading"]
    assert distances.min() == pytest.approx(0.5872, abs=5e-5)


@pytest.mark.slow
def test_the_script_gives_the_corrected_table(tmp_path, capsys, monkeypatch):
    monkeypatch.delitem(thesis.KERNELS, "geodesic")  # it would double the time to compile
    thesis.main(["--figures", str(tmp_path)])
    output = capsys.readouterr().out
    means = next(line for line in output.splitlines() if line.startswith("| Mean"))
    free, projected, random, _, best = map(float, means.split("|")[2:-1])
    assert (free, best) == pytest.approx((0.253, 0.285), abs=0.003)
    assert (projected, random) == pytest.approx((0.293, 0.347), abs=0.01)
    assert "| sitting, sister, book | 0.307 |" in output
    assert len(list(tmp_path.glob("*.png"))) == 2
