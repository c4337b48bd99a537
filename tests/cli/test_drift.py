"""`DriftDetector` on tables and texts, `compare --window`, and `compare` on texts."""

import json
from datetime import UTC, datetime, timedelta
from pathlib import Path

import numpy as np
import polars as pl
import pytest

import kdist
from kdist.cli import main
from kdist.text import Vectors

FIXTURE = Path(__file__).parents[1] / "fixtures" / "detector-v1"
WORDS = [first + second for first in ("ba", "de", "fi", "go", "ku", "ly") for second in "lmnrst"]


def draw_table(count, seed):
    """Return rows of three coordinates, to share the programs of tests/test_drift.py."""
    rng = np.random.default_rng(seed)
    columns = {"id": np.arange(count), "pay": rng.lognormal(size=count) ** 2}
    return pl.DataFrame(columns | {"city": ["Rome"] * count})


@pytest.fixture
def run(capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def run(arguments, status=0):
        assert main(f"compare {arguments} --format jsonl".split()) == status
        stdout, stderr = capsys.readouterr()
        return stderr if status else [json.loads(line) for line in stdout.splitlines()]

    return run


def test_each_window_gets_a_record_that_names_what_changed(run):
    draw_table(500, 0).write_csv("reference.csv")
    same, richer, moved = (draw_table(count, seed) for seed, count in enumerate([32, 32, 30], 1))
    parts = [same, richer.with_columns(pl.col("pay") * 20), moved]
    stream = pl.concat(parts).with_row_index()
    stream.select(
        "id",
        "pay",
        city=pl.when(pl.col("index") >= 91).then(pl.lit("Riga")).otherwise("city"),
        tax=pl.when(pl.col("index") == 0).then(1),
    ).write_csv("stream.csv")
    first, second, third = run("reference.csv stream.csv --window 32 --plot windows.png")
    assert (first["pvalue"] > 0.05, first["columns"], first["new_columns"]) == (True, [], ["tax"])
    assert (second["pvalue"], second["columns"], second["new_columns"]) == (0.001, ["pay"], [])
    assert (third["first_row"], third["last_row"], third["pvalue"]) == (65, 94, 0.001)
    assert (third["decided_by"], third["new_categories"]) == ("column city", ["city: Riga"])
    assert third["rows"][:3] == [92, 93, 94]
    assert Path("windows.png").read_bytes().startswith(b"\x89PNG")
    assert "two files" in run("reference.csv --label city --window 32", status=1)
    assert "no column is named 'tax'" in run("stream.csv reference.csv --window 32", status=1)


def test_a_detector_of_version_1_continues_its_stream():
    """It has the reference `draw_table(500, 0)`, and its 40th row had a new city."""
    detector = kdist.DriftDetector.load(FIXTURE)
    assert (detector.window_size, detector.run_length, detector.row_count) == (32, 300, 40)
    drift = detector.test_window(draw_table(32, 3))
    assert (drift.pvalue, drift.distance) == pytest.approx((0.659, 0.1113), abs=2e-3)
    update = detector.update({"pay": 1.0, "city": "Riga"})
    assert (update.alarms, update.new_categories) == ([(40, "city")], {"city": ["Riga"]})


def test_every_kind_of_column_is_encoded_alike_after_saving(rng):
    from kdist.drift.encoders import fit_encoder, restore_encoder

    start = datetime(2020, 1, 1, tzinfo=UTC)
    columns = {
        "time": [start + timedelta(seconds=second) for second in range(6)],
        "count": [2**62 + value for value in (0, 1, 2, 3, 4, 10**9)],
        "size": pl.Series([0.1, None, 0.3, 0.2, 0.1, 0.5], dtype=pl.Float32),
        "level": ["a", "b", None, "a", "b", None],
        "vector": rng.normal(size=(6, 2)).tolist(),
    }
    encoder, points = fit_encoder(columns, {"columns": list(columns)})
    settings, arrays = encoder.export()
    restored = restore_encoder(json.loads(json.dumps(settings)), arrays, None)
    np.testing.assert_array_equal(restored.encode(columns, "rows").points, points)


@pytest.mark.slow
def test_texts_in_lines_in_a_column_and_in_a_detector(rng, run):
    Vectors(WORDS, rng.normal(size=(len(WORDS), 8))).save("vectors.txt")
    old, new = ([" ".join(rng.choice(WORDS, 4 + i % 3)) for i in range(30)] for _ in range(2))
    new[:7] = new[:1] * 7
    for name, texts in ("old", old), ("new", new):
        Path(f"{name}.txt").write_text("\n".join(texts))
        pl.DataFrame({"id": range(30), "message": texts}).write_csv(f"{name}.csv")
    [lines], [cells], [named] = (
        run(f"{files} --vectors vectors.txt")
        for files in ("old.txt new.txt", "old.csv new.csv", "old.csv new.csv --column message")
    )
    assert lines["pvalue"] == cells["pvalue"] == named["pvalue"] <= 0.01
    kdist.DriftDetector(old, vectors="vectors.txt").save("detector")
    drift = kdist.DriftDetector.load("detector").test_window(new)
    assert drift.distance == pytest.approx(lines["distance"], rel=1e-4)
    assert sorted(drift.rows[:7]) == list(range(7))
