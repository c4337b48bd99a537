import pytest

from kdist.cli import main
from kdist.text import load_vectors

LINES = ["Cats purr and cats nap", "Banks lend and banks charge"] * 5


@pytest.fixture
def corpus(tmp_path):
    path = tmp_path / "corpus.csv"
    path.write_text("id;body\n" + "".join(f"{i};{line}\n" for i, line in enumerate(LINES)))
    return path


def test_fitted_vectors_serve_keywords(corpus, tmp_path, capsys):
    output = str(tmp_path / "vectors.txt")
    assert main(["fit", str(corpus), "-o", output, "--method", "lsa", "--dim", "2"]) == 0
    assert "7 words in 2 dimensions" in capsys.readouterr().err
    assert load_vectors(output).words[:3] == ["and", "banks", "cats"]
    assert main(["keywords", str(corpus), "--vectors", output, "-k", "1", "--format", "csv"]) == 0
    assert "banks" in capsys.readouterr().out.splitlines()[2].lower()


@pytest.mark.parametrize(
    ("output", "message"),
    [
        ("old.txt", "too small for dim=50"),
        ("corpus.csv", "also an input"),
        ("no/v.txt", "directory"),
    ],
)
def test_a_mistake_costs_one_line_and_no_file(corpus, tmp_path, capsys, output, message):
    (tmp_path / "old.txt").write_text("old")
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    assert main(["fit", str(corpus), "-o", str(tmp_path / output)]) == 1
    [line] = capsys.readouterr().err.splitlines()
    assert message in line
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before
