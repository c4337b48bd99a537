import gzip
import json

import numpy as np
import polars as pl
import pytest
from scipy.spatial.distance import cdist
from sklearn.datasets import load_iris

from kdist.cli import main

A = np.array([[1.5, 2.25], [-0.5, 4.0], [3.0, 1.5], [0.25, 0.5]])
B = np.array([[5.5, 2.0], [7.0, -1.25], [6.5, 3.0]])


def compute_reference_distance(x, y, h=lambda r: r):
    return np.sqrt(h(cdist(x, y)).mean() - (h(cdist(x, x)).mean() + h(cdist(y, y)).mean()) / 2)


def parse_lines(template, points=A):
    return "".join(template.format(i=i, x=x, y=y) + "\n" for i, (x, y) in enumerate(points))


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    np.save("a.npy", A)
    (tmp_path / "b.csv").write_text("x,y\n" + parse_lines("{x},{y}", B))


@pytest.fixture
def run(capsys):
    def records(command):
        status, (out, err) = main([*command.split(), "--format", "jsonl"]), capsys.readouterr()
        assert status == 0, err
        return [json.loads(line) for line in out.splitlines()]

    return records


SAME_POINTS = {
    "no header": parse_lines("{x},{y}"),
    "other order and case": "Y,X\n" + parse_lines("{y},{x}"),
    "decimal commas": "x;y\n" + parse_lines("{x};{y}").replace(".", ","),
    "decimal commas, no header": parse_lines("{x};{y}").replace(".", ","),
    "title and blank rows": "Trial 7\n\nx,y\n" + parse_lines("{x}, {y}\n,"),
    "ids and names": "sample_id,x,name,y\n" + parse_lines("{i},{x},p{i},{y}"),
    "pandas index": ",x,y\n" + parse_lines("{i},{x},{y}"),
    "R": '"x","y"\n' + parse_lines('"r{i}",{x},{y}'),
    "R, with spaces": '"x" "y"\n' + parse_lines('"{i}" {x} {y}'),
    "savetxt": parse_lines("{x:.18e} {y:.18e}"),
    "a separator at the end of each row": "x,y\n" + parse_lines("{x},{y},"),
    "pandas column numbers": "0,1\n" + parse_lines("{x},{y}"),
    "pandas index and column numbers": ",0,1\n" + parse_lines("{i},{x},{y}"),
}


@pytest.mark.parametrize("form", SAME_POINTS)
def test_a_table_as_people_save_it_gives_the_same_distance(run, tmp_path, form):
    (tmp_path / "a.csv").write_text(SAME_POINTS[form])
    [record] = run("compare a.csv b.csv --no-standardize")
    assert record["distance"] == pytest.approx(compute_reference_distance(A, B), rel=1e-5)


def test_commas_beside_a_decimal_point_part_thousands(run, tmp_path):
    (tmp_path / "a.csv").write_text('x,y\n"1,420.5","2,000"\n')
    [record] = run("compare a.csv b.csv --no-standardize")
    assert record["distance"] == pytest.approx(
        compute_reference_distance([[1420.5, 2000]], B), rel=1e-5
    )


def test_arrays_and_columns_of_lists_are_points(run):
    pl.DataFrame({"text": ["p", "q", "r"], "embedding": B.tolist()}).write_parquet("b.parquet")
    [record] = run("compare a.npy b.parquet --kernel laplace --scale 2")
    assert (record["first"], record["second"]) == ("a.npy", "b.parquet")
    expected = compute_reference_distance(A, B, lambda r: 1 - np.exp(-r / 2))
    assert record["distance"] == pytest.approx(expected, rel=1e-5)


def test_a_file_against_itself_is_at_distance_0_with_p_1(run):
    [record] = run("compare a.npy a.npy")
    assert (record["distance"], record["pvalue"]) == (pytest.approx(0, abs=1e-2), 1)


def test_a_column_of_labels_gives_the_published_iris_statistics(run):
    iris = load_iris()
    pl.DataFrame(iris.data).with_columns(Species=iris.target_names[iris.target]).write_csv(
        "iris.csv"
    )
    records = run("compare iris.csv --no-standardize --label species")
    assert [r["statistic"] for r in records] == pytest.approx(
        [123.55381, 195.30396, 38.85415], rel=1e-5
    )
    assert [r["pvalue"] for r in records] == pytest.approx([0.001] * 3)
    records = run("compare iris.csv --no-standardize --label species --control virginica")
    assert [r["statistic"] for r in records] == pytest.approx([195.30396, 38.85415], rel=1e-5)


@pytest.mark.parametrize(
    ("content", "options", "message"),
    [
        ("x,y\n1,2\n3,4o\n", "b.csv", "row 2 of column 'y' holds '4o'"),
        ("x,y\n1,2\n3,inf\n", "b.csv", "holds 'inf'"),
        ("x;y\n1.250;2\n980;4\n12.500;1\n", "b.csv", "holds '1.250', which is ambiguous"),
        ("x,y\nMazda,1.5,2\nFord,2.5,3\n", "b.csv", "line 1 has 2 cells and the next 3"),
        ("1,2,setosa\n3,4,setosa\n", "b.csv", "looks like data"),
        ("x,y\n1,2\n", "b.csv --permutations 1000000000000", "at most 10,000,000"),
        ("x;y\n1,234;2\n3;4\n", "b.csv", "holds '1,234'"),
        ("x,y\n5%,2\n7%,4\n", "b.csv", "holds '5%'"),
        ("x,z\n1,2\n", "b.csv", "['x', 'z'], but another has ['x', 'y']"),
        ("1,2,3\n", "a.npy", "c.csv has 3 coordinates, but a.npy has 2"),
        ("5.1,3.5,setosa\n4.9,3.0,setosa\n", "b.csv", "looks like data"),
        ("id,x,y\n1,2,3\nTotal,2,3\n", "b.csv", "last row is a total"),
        ("name\nAda\nBo\nCy\n", "c.csv --kernel geodesic", "no column holds coordinates"),
        ("id,x,y\n1,2,3\nSource: survey\n", "b.csv", "row 2 is a note"),
        ("x,y\n", "b.csv", "no rows"),
        ("x,kind\n1,p\n2,\n", "--label kind", "row 2 has no kind"),
        ("x,y\n1,2\n", "--label kind", "the columns are ['x', 'y']"),
        ("x,y\n" + parse_lines("{x},{i}", np.ones((150, 2))), "--label y", "150 groups"),
        ("x,y\n1,2\n", "", "two or more files"),
        ("x,y\n1,2\n", "b.csv --scale 2", "--scale"),
        ("x,y\n1,2\n", "b.csv --alpha 3", "alpha"),
        ("x,y\n1,2\n", "b.csv -o b.csv", "also an input"),
    ],
)
def test_a_mistake_is_one_line_that_names_the_cause(tmp_path, capsys, content, options, message):
    (tmp_path / "c.csv").write_text(content)
    assert main(["compare", "c.csv", *options.split()]) == 1
    out, err = capsys.readouterr()
    assert (out, err.count("\n")) == ("", 1)
    assert message in err


def test_a_pickled_array_is_not_loaded(capsys):
    np.save("objects.npy", np.array([{}], object))
    assert main(["compare", "objects.npy", "a.npy"]) == 1
    assert "objects.npy: Object arrays cannot be loaded" in capsys.readouterr().err


@pytest.fixture
def clusters(tmp_path):
    """Two clusters far from the origin, each symmetric about its middle row."""
    points = 1_700_000_000 + np.array([[0, 0], [1, 1], [2, 2], [90, 0], [91, 1], [92, 2]])
    (tmp_path / "two.csv").write_text("name,x,y\n" + parse_lines("=p{i},{x},{y}", points))
    return points[[1, 4]]


@pytest.mark.parametrize("name", ["out.npy", "out.csv", "out.parquet", "out.jsonl", "out.txt"])
def test_compress_writes_points_in_full_that_compare_reads_back(run, clusters, capsys, name):
    assert main(["compress", "two.csv", "-k", "2", "--no-standardize", "-o", name]) == 0
    reported = float(capsys.readouterr().err.split()[-1])
    [record] = run(f"compare two.csv {name} --no-standardize")
    best = compute_reference_distance(pl.read_csv("two.csv").drop("name").to_numpy(), clusters)
    assert [reported, record["distance"]] == pytest.approx([best] * 2, rel=0.01)


def test_select_keeps_whole_rows(run, clusters):
    records = run("compress two.csv -k 2 --select")
    assert [(r["source_row"], r["name"]) for r in records] == [(2, "=p1"), (5, "=p4")]
    assert [[r["x"], r["y"]] for r in records] == clusters.tolist()


def test_fitted_weights_follow_the_mass(run):
    np.save("line.npy", [0, 0, 0, 10])
    result = sorted(tuple(r.values()) for r in run("compress line.npy -k 2 --fit-weights"))
    np.testing.assert_allclose(result, [[0, 0.75], [10, 0.25]], atol=0.02)


def test_an_output_holds_what_its_name_says(tmp_path, capsys):
    assert main(["compare", "a.npy", "b.csv", "-o", "out.csv.gz"]) == 0
    written = pl.read_csv(gzip.decompress((tmp_path / "out.csv.gz").read_bytes()))
    assert written["distance"].item() == pytest.approx(compute_reference_distance(A, B), rel=1e-5)
    for command in ("compare a.npy b.csv -o out.parquet", "compress a.npy -k 2 -o out.xlsx"):
        assert main(command.split()) == 1
        assert "Use .csv or .jsonl" in capsys.readouterr().err
        assert not (tmp_path / command.split()[-1]).exists()
