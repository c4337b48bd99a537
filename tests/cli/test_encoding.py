"""A row's points do not depend on its file or reader, and no column hides another."""

import json
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import openpyxl
import pandas as pd
import polars as pl
import pytest
from scipy.stats import kstest

import kdist
from kdist.cli import large_files, main
from kdist.cli.clouds import PointReader
from kdist.cli.spaces import Space

WRITERS = {
    "csv": lambda frame, path: frame.to_csv(path, index=False),
    "parquet": lambda frame, path: frame.to_parquet(path),
    "xlsx": lambda frame, path: frame.to_excel(path, index=False),
}


@pytest.fixture(autouse=True)
def _change_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def run_compare(capsys):
    def run(arguments):
        status = main(f"compare {arguments} --kernel energy --format jsonl".split())
        stdout, stderr = capsys.readouterr()
        return (json.loads(stdout) if status == 0 else {}) | {"stderr": stderr}

    return run


def draw_table(rng, row_count):
    is_rare = rng.random((3, row_count)) < 0.03
    return pd.DataFrame(
        {
            "age": np.where(is_rare[0], np.nan, rng.normal(40, 9, row_count).round(3)),
            "income": np.where(is_rare[1], -9999, rng.lognormal(0, 1, row_count).round(3)),
            "visits": rng.poisson(2, row_count) + 0.5 * is_rare[2],
            "shop": [f"shop {level % 90}" for level in rng.zipf(1.2, row_count)],
            "code": rng.choice(["1", "2", "x7", "y8"], row_count, p=[0.1, 0.1, 0.7, 0.1]),
            "member": rng.random(row_count) < 0.2,
        }
    )


def split_table(rng, table):
    size = int(np.clip(len(table) * rng.beta(0.7, 0.7), 2, len(table) - 2))
    return table[:size], table[size:]


def read_points(paths, is_chunked):
    reader = PointReader()
    if not is_chunked:
        return Space(reader.read(paths), reader, True, False).pooled
    files = large_files.open_large_files(paths, reader, 0)
    samples = [file.sample(10, 0) for file in files]
    space = Space(samples, reader, True, False, lambda i, name: files[i].read_column(name))
    return np.concatenate([chunk for file in files for chunk in file.read_points(space)])


def compute_pvalue(*tables, **options):
    return kdist.two_sample_test(*kdist.prepare(*tables, **options).points).pvalue


@pytest.mark.parametrize("seed", range(8))
def test_any_split_and_reader_give_the_same_points(seed, monkeypatch):
    monkeypatch.setattr(large_files, "CHUNK_CELLS", 400)
    rng = np.random.default_rng(seed)
    table = draw_table(rng, 300)
    [expected], parts = kdist.prepare(table).points, split_table(rng, table)
    frames = parts[0], pl.from_pandas(parts[1])
    np.testing.assert_allclose(np.concatenate(kdist.prepare(*frames).points), expected, atol=1e-12)
    for suffixes, is_chunked in (rng.choice(list(WRITERS), 2), False), (["parquet"] * 2, True):
        paths = [Path(f"{index}.{suffix}") for index, suffix in enumerate(suffixes)]
        for part, path, suffix in zip(parts, paths, suffixes, strict=True):
            WRITERS[suffix](part, path)
        np.testing.assert_allclose(read_points(paths, is_chunked), expected, atol=1e-12)


@pytest.mark.slow
def test_random_splits_keep_the_level(rng):
    splits = [kdist.prepare(*split_table(rng, draw_table(rng, 64))).points for _ in range(100)]
    width = max(points[0].shape[1] for points in splits)
    padded = [[np.pad(p, [(0, 0), (0, width - p.shape[1])]) for p in pair] for pair in splits]
    samples = map(kdist.ragged, zip(*padded, strict=True))
    assert kstest(kdist.two_sample_test(*samples).pvalue, "uniform").pvalue > 0.01


@pytest.mark.parametrize(
    "draw_noise",
    [
        lambda rng: np.where(rng.random(400) < 0.05, -9999, rng.normal(size=400)),
        lambda rng: np.where(rng.random(400) < 0.45, 1e30, rng.normal(size=400)),
        lambda rng: rng.lognormal(0, 4, 400),
        lambda rng: list(rng.normal(0, 1e4, (400, 3))),
    ],
)
def test_no_column_hides_a_shift(rng, draw_noise):
    for _ in range(5):
        tables = [{"age": rng.normal(shift, 1, 400), "other": draw_noise(rng)} for shift in (0, 1)]
        assert compute_pvalue(*map(pd.DataFrame, tables)) == 0.001


@pytest.mark.slow
def test_replaced_levels_of_a_large_category_are_detected(rng):
    def draw(first_level):
        levels = first_level + rng.integers(60, size=300)
        return {"noise": rng.normal(size=300), "shop": [f"shop {level}" for level in levels]}

    assert sum(compute_pvalue(draw(0), draw(20)) <= 0.05 for _ in range(20)) >= 19


def test_compress_writes_the_units_of_a_column_with_sentinels(rng):
    table = pd.DataFrame({"level": np.where(rng.random(400) < 0.2, -9999, rng.normal(50, 1, 400))})
    prepared = kdist.prepare(table)
    assert prepared.decode(prepared.points[0])["level"].to_list() == pytest.approx(table.level)
    levels = prepared.decode(kdist.compress(prepared.points[0], 5).points)["level"].sort()
    assert levels.to_list() == pytest.approx([-9999, 49, 50, 50, 51], abs=1)


@pytest.mark.slow
def test_declared_categories_are_kept(rng, run_compare):
    tables = [pd.DataFrame({"store": rng.choice(s, 200)}) for s in ([101, 305], [102, 304])]
    assert compute_pvalue(*tables, categorical=["store"]) == 0.001
    assert compute_pvalue(*(table.astype("category") for table in tables)) == 0.001
    for name, table in zip("ab", tables, strict=True):
        table.to_csv(f"{name}.csv", index=False)
        table.astype("category").to_parquet(f"{name}.parquet")
    assert run_compare("a.csv b.csv --categorical store")["pvalue"] == 0.001
    assert run_compare("a.parquet b.parquet")["pvalue"] == 0.001


@pytest.mark.slow
def test_an_index_is_no_coordinate_in_a_file_or_a_directory(rng, run_compare):
    table = pd.DataFrame(
        {"x": rng.normal(size=200)}, pd.Index(np.arange(200) ** 2, name="order_no")
    )
    table[:100].to_parquet("a.parquet")
    Path("parts").mkdir()
    for start in 100, 150:
        table[start : start + 50].to_parquet(f"parts/{start}.parquet")
    assert run_compare("a.parquet parts")["pvalue"] == compute_pvalue(table[:100], table[100:])


def test_a_float32_copy_is_no_difference(rng):
    table = pd.DataFrame({"rate": 0.1, "x": rng.normal(size=50)})
    np.testing.assert_array_equal(*kdist.prepare(table, table.astype("float32")).points)


def test_times_are_compared_as_instants():
    times = pd.DataFrame({"t": pd.date_range("2024-01-01", periods=9, tz="UTC", unit="ms")})
    prepared = kdist.prepare(times, columns=["t"])
    other = times.t.dt.as_unit("ns").dt.tz_convert("Asia/Tokyo").to_frame()
    np.testing.assert_array_equal(prepared.encode(other), prepared.points[0])
    np.testing.assert_array_equal(*kdist.prepare(times, other, columns=["t"]).points)


def test_a_new_empty_cell_differs_from_every_fitted_value():
    prepared = kdist.prepare({"x": [1.0, 2.0, 3.0]})
    assert abs(prepared.encode({"x": [None]}) - prepared.points[0]).min() > 1


def test_two_columns_of_one_name_are_refused():
    with pytest.raises(ValueError, match="'age'"):
        kdist.prepare(pd.DataFrame(np.eye(2), columns=["age", "age"]))


@pytest.mark.parametrize("suffix", ["xlsx", "xlsm"])
def test_workbooks_keep_numeric_cells_and_choose_a_sheet(suffix, capsys):
    book, values = openpyxl.Workbook(), [1.125, 5.375, 12.875]
    book.active.append(["hidden"])
    book.active.sheet_state = "hidden"
    for name, rows in ("Data", [(v, "2,5") for v in values]), ("Notes", [("cats", "cats")]):
        sheet = book.create_sheet(name)
        for row in [("a", "b"), *rows]:
            sheet.append(row)
    book.save(path := Path(f"book.{suffix}"))
    with pytest.warns(UserWarning, match="--sheet"):
        [cloud] = PointReader().read([path])
    assert cloud.values.to_dict(as_series=False) == {"a": values, "b": [2.5] * 3}
    Path("vectors.txt").write_text("cats 1 0\ndogs 0 1\n")
    options = "--columns a b --sheet notes --vectors vectors.txt --format jsonl"
    assert main(f"score {path} {options}".split()) == 0
    assert json.loads(capsys.readouterr().out) == {"id": 1, "distance": 0}


def test_a_repeated_option_is_used_twice_or_refused(rng, run_compare):
    draw_table(rng, 40).to_csv("a.csv")
    assert "age, visits" in run_compare("a.csv a.csv --columns age --columns visits")["stderr"]
    assert "--label" in run_compare("a.csv --label shop --label member")["stderr"]


@pytest.mark.skipif(sys.platform == "win32", reason="Windows has no SIGTERM handlers")
def test_sigterm_leaves_no_temporary_file(tmp_path):
    script = """
import os, signal, sys
from kdist.cli import main
os.replace = lambda *paths: signal.raise_signal(signal.SIGTERM)
sys.exit(main("compress a.csv -k 1 -o out.csv".split()))"""
    Path("a.csv").write_text("x\n1\n2\n3\n")
    assert subprocess.run([sys.executable, "-c", script]).returncode == 128 + signal.SIGTERM
    assert [path.name for path in tmp_path.iterdir()] == ["a.csv"]
