"""`compare --explain`, and files that are read in chunks."""

import json
from pathlib import Path

import numpy as np
import polars as pl
import pytest

import kdist
from kdist.cli import large_files, main


@pytest.fixture
def run(capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def run(*args, status=0):
        assert main(list(map(str, args))) == status
        return capsys.readouterr()

    return run


@pytest.fixture
def tables(rng, run):
    frames = []
    for name, shift in ("a", 0), ("b", 1):
        columns = {"age": rng.normal(size=300), "pay": 1e4 * rng.normal(shift, size=300)}
        frames.append(pl.DataFrame(columns | {"city": rng.choice(["Rome", "Oslo"], 300)}))
        frames[-1].write_parquet(f"{name}.parquet")
    return frames


def test_explain_names_the_column_and_the_rows(run, tables):
    out, _ = run(
        "compare", "a.parquet", "b.parquet", "--explain", "--format", "jsonl", "--plot", "d.png"
    )
    record = json.loads(out)
    assert record["columns"][0] == "pay"
    assert record["decided_by"] in ("energy", "column pay")
    assert record["column_adjusted_pvalues"][0] == pytest.approx(0.001)
    assert min(record["column_adjusted_pvalues"][1:]) > 0.05
    for table, rows, sign in zip(tables, ("first_rows", "second_rows"), (-1, 1), strict=True):
        assert (sign * (table["pay"][np.array(record[rows]) - 1] - 5000) > 10_000).all()
    assert record["d2_low"] < record["distance"] ** 2 < record["d2_high"]
    assert Path("d.png").read_bytes().startswith(b"\x89PNG")
    assert (
        "Rows most typical of b.parquet"
        in run("compare", "a.parquet", "b.parquet", "--explain").out
    )


def test_a_missing_scale_is_the_median_distance(run, tables):
    scale = kdist.median_distance(*kdist.prepare(*tables).points)
    assert (
        f"--scale is {scale:.4g}"
        in run("compare", "a.parquet", "b.parquet", "--kernel", "gaussian").err
    )


@pytest.fixture
def small_chunks(monkeypatch):
    monkeypatch.setattr(large_files, "MANY_ROWS", 100)
    monkeypatch.setattr(large_files, "CHUNK_CELLS", 384)
    monkeypatch.setattr("kdist.cli.compare.SAMPLE_ROWS", 200)


@pytest.mark.usefixtures("small_chunks")
@pytest.mark.slow
def test_chunks_give_what_the_whole_files_do(run, tables, rng):
    tables[0].with_columns(age=tables[0]["age"].scatter(299, None)).write_parquet("a.parquet")
    for name, shift in ("a", 0), ("b", 0.5):
        np.save(f"{name}.npy", rng.normal(size=(300, 3)) + shift + 1e9)
    for kind, kernel in ("parquet", "energy"), ("npy", "auto"):
        options = "--kernel", kernel, "--format", "jsonl"
        whole, chunked = (
            json.loads(run("compare", f"a.{kind}", f"b.{kind}", "--method", method, *options).out)
            for method in ("exact", "estimate")
        )
        assert (whole["method"], chunked["method"], chunked["pvalue"]) == (
            "exact",
            "estimate",
            0.001,
        )
        assert chunked["distance"] == pytest.approx(whole["distance"], rel=0.04)
    np.save("b.npy", np.r_[np.ones((250, 3)), np.full((1, 3), np.nan)])
    assert (
        "b.npy: row 251 holds NaN"
        in run("compare", "a.npy", "b.npy", "--method", "estimate", status=1).err
    )


@pytest.mark.usefixtures("small_chunks")
def test_rows_selected_from_a_sample_keep_their_numbers(run, tables):
    out, err = run("compress", "a.parquet", "-k", 3, "--select", "--format", "jsonl")
    for row in map(json.loads, out.splitlines()):
        assert tables[0].row(row.pop("source_row") - 1, named=True) == row
    assert err.startswith("300 points")
    assert "from a sample of 100" in err
