"""Tables as pandas, Polars and spreadsheets write them, with mixed units, categories and gaps."""

import csv
import json
from pathlib import Path

import numpy as np
import openpyxl
import pandas as pd
import polars as pl
import pytest
from sklearn.datasets import load_breast_cancer

import kdist
from kdist.cli import app, main
from kdist.cli.texts import TextReader
from tests import reference


@pytest.fixture(autouse=True)
def _in_a_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def run(capsys):
    def output(command):
        status, (out, err) = main(command.split()), capsys.readouterr()
        assert status == 0, err
        return out, err

    return output


@pytest.fixture
def compare(run):
    def record(arguments):
        kernel = "" if "--kernel" in arguments else "--kernel energy"
        out, err = run(f"compare {arguments} {kernel} --format jsonl")
        return json.loads(out) | {"summary": err}

    return record


def create_people(rng, cities=("Paris", "Rome")):
    table = pd.DataFrame(
        {
            "id": range(40),
            "income": rng.normal(4e4, 9e3, 40).round(2),
            "height": rng.normal(1.7, 0.1, 40),
        }
    )
    table = table.assign(
        city=rng.choice(cities, 40),
        member=rng.random(40) < 0.5,
        day=pd.Timestamp("2024-01-01") + pd.to_timedelta(rng.integers(9, size=40), "D"),
    )
    table.loc[3, "height"], table.loc[5, "city"] = np.nan, None
    return table


def write_titled_sheet(table, path):
    table.to_excel(path, index=False, startrow=2)
    book = openpyxl.load_workbook(path)
    book.active["A1"] = "Members, spring"
    book.save(path)


WRITERS = {
    "pandas.csv": lambda t, p: t.to_csv(p),
    "european.csv": lambda t, p: t.to_csv(
        p, sep=";", decimal=",", index=False, encoding="utf-8-sig"
    ),
    "r.csv": lambda t, p: t.set_axis([f"r{i}" for i in t.index]).to_csv(
        p, index_label=False, na_rep="NA", quoting=csv.QUOTE_NONNUMERIC
    ),
    "pandas.tsv": lambda t, p: t.to_csv(p, sep="\t"),
    "pandas.jsonl": lambda t, p: t.to_json(
        p, orient="records", lines=True, date_format="iso", double_precision=15
    ),
    "pandas.parquet": lambda t, p: t.astype({"city": "category"}).iloc[::-1].to_parquet(p),
    "pandas.xlsx": lambda t, p: t.to_excel(p),
    "titled.xlsx": write_titled_sheet,
    "polars.csv": lambda t, p: pl.from_pandas(t).write_csv(p),
    "polars.ndjson": lambda t, p: pl.from_pandas(t).write_ndjson(p),
    "polars.parquet": lambda t, p: pl.from_pandas(t[t.columns[::-1]]).write_parquet(p),
}


@pytest.mark.slow(keep=2)
@pytest.mark.parametrize("name", WRITERS)
def test_every_writer_gives_the_distance_between_standard_scores(rng, compare, name):
    old, new = create_people(rng), create_people(rng, ("Paris", "Oslo"))
    WRITERS[name](old, name)
    new.assign(city=new["city"].str.upper()).rename(columns=str.title).to_csv(
        "new.csv", index=False
    )
    pool = pd.concat([old, new])
    numbers = pool[["income", "height"]]
    scores = (
        (numbers - numbers.quantile(0.5, interpolation="higher")) / numbers.std(ddof=0)
    ).fillna(0)
    codes = pd.get_dummies(pool[["city", "member"]].astype(object), dummy_na=True)
    points = np.c_[scores, codes, 2**0.5 * numbers["height"].isna()].astype(float)
    expected = reference.squared_distance(kdist.Energy(), points[:40], points[40:]) ** 0.5
    result = compare(f"{name} new.csv")
    assert result["distance"] == pytest.approx(expected, rel=1e-4)
    assert "4 empty cells" in result["summary"]
    assert kdist.distance(*kdist.prepare(old, pl.from_pandas(new)).points) == pytest.approx(
        expected, rel=1e-4
    )


@pytest.mark.slow
def test_a_change_in_small_columns_counts(rng, compare):
    table = load_breast_cancer(as_frame=True).data.sample(frac=1, random_state=0)
    first, second = table[:284], table[284:].copy()
    second[table.mean().nsmallest(6).index] *= 10
    first.to_csv("a.csv", index=False)
    second.to_csv("b.csv", index=False)
    assert compare("a.csv b.csv")["pvalue"] == 0.001
    assert compare("a.csv b.csv --no-standardize")["pvalue"] > 0.05


@pytest.mark.parametrize("change", ["city", "gaps", "a sentinel and a shift"])
def test_categories_and_gaps_count_and_a_sentinel_hides_nothing(rng, compare, change):
    old, new = (
        create_people(rng),
        create_people(rng, ["Oslo"] if change == "city" else ["Paris", "Rome"]),
    )
    if change == "gaps":
        new.loc[:34, "income"] = np.nan
    elif change != "city":
        new["height"] += 0.2
        new.loc[7, "height"] = 999_999_999
    old.to_csv("a.csv")
    new.to_csv("b.csv")
    assert compare("a.csv b.csv")["pvalue"] == 0.001


@pytest.mark.parametrize("name", ["x", 0])
def test_an_index_is_no_coordinate(rng, compare, name):
    x = rng.normal(size=50)
    for path, values in (("a.csv", x), ("b.csv", x + 3)):
        pd.DataFrame({name: values}).to_csv(path)
    result = compare("a.csv b.csv")
    assert result["pvalue"] == 0.001
    assert "50 + 50 points in 1 dimension;" in result["summary"]


def test_vectors_and_arrays_are_never_rescaled(rng, compare):
    x, y = rng.normal(size=(2, 9, 3)) * [1, 10, 100]
    np.savez("x.npz", x)
    np.savez("both.npz", points=np.r_[x, y], group=np.repeat(["a", "b"], 9))
    pd.DataFrame(y).to_csv("y.csv")
    pd.DataFrame({"v": x.tolist()}).to_csv("lists.csv", index=False)
    pd.DataFrame({"v": list(y)}).to_csv("arrays.csv", index=False)
    expected = reference.squared_distance(kdist.Energy(), x, y) ** 0.5
    for files in (
        "x.npz y.csv",
        "lists.csv arrays.csv",
        "lists.csv y.csv",
        "both.npz --label group",
    ):
        assert compare(files)["distance"] == pytest.approx(expected, rel=1e-4)


def test_thousands_are_read_where_the_file_shows_its_decimal_mark(compare):
    Path("a.csv").write_text("x;y\n1.250;0,5\n980;1\n1.012.500;2\n")
    Path("b.csv").write_text("x,y\n1250,0.5\n980,1\n1012500,2\n")
    assert compare("a.csv b.csv")["distance"] < 1e-2


def test_compress_writes_rows_in_the_files_units(rng, run):
    table = create_people(rng)
    table.to_csv("a.csv", index=False)
    run("compress a.csv -k 6 -o out.csv")
    result = pd.read_csv("out.csv")
    assert list(result) == ["income", "height", "city", "member"]
    assert set(result["city"]) == {"Paris", "Rome"}
    assert result["income"].mean() == pytest.approx(table["income"].mean(), rel=0.05)
    assert result["height"].between(1.4, 2).all()


def test_selected_rows_are_written_cell_for_cell(run):
    rows = [
        ["", "x", "zip", "big", "note"],
        ["0", "-3.50", "01234", "9007199254740993", "a, b"],
        ["1", "+1e3", "99999", "7", ""],
    ]
    with open("a.csv", "w", newline="") as file:
        csv.writer(file).writerows(rows)
    written = list(csv.reader(run("compress a.csv -k 2 --select")[0].splitlines()))
    assert written == [
        [*row, number] for row, number in zip(rows, ["source_row", "1", "2"], strict=True)
    ]


def test_selected_objects_keep_their_nesting_and_their_mixed_types(run):
    records = [
        {"x": 1, "meta": {"tags": ["a"], "n": None}, "flag": False, "big": 2**70},
        {"x": -2.5, "meta": {"other": 1}, "flag": 3, "big": 1},
    ]
    Path("a.jsonl").write_text("\n".join(map(json.dumps, records)) + '\n{"x": NaN}')
    out = run("compress a.jsonl -k 3 --select --format jsonl")[0]
    assert list(map(json.loads, out.splitlines()))[:2] == [
        r | {"source_row": i} for i, r in enumerate(records, 1)
    ]
    first = next(csv.DictReader(run("compress a.jsonl -k 3 --select")[0].splitlines()))
    assert json.loads(first["meta"]) == records[0]["meta"]


TEXTS = ['"Quoted at the start', "plain, with a comma", 'ends with 5"', '"Hello" he said']


@pytest.mark.parametrize("name", ["review", "text"])
@pytest.mark.parametrize("separator", [",", "\t"])
def test_every_text_of_a_pandas_column_is_kept(name, separator):
    texts = [*TEXTS, "two\nlines"]
    pd.DataFrame({name: texts}).to_csv("a.csv", sep=separator)
    assert TextReader().read_all([Path("a.csv")])["text"].to_list() == texts


def test_a_typed_tsv_has_one_record_a_line():
    Path("a.tsv").write_text("id\ttext\n" + "".join(f"{i}\t{t}\n" for i, t in enumerate(TEXTS)))
    assert TextReader().read_all([Path("a.tsv")])["text"].to_list() == TEXTS


def test_unused_json_fields_may_hold_anything():
    Path("a.jsonl").write_text(
        '{"text": "a", "x": false}\n{"text": "b", "x": 3}\n{"text": NaN, "x": NaN}'
    )
    assert TextReader().read_all([Path("a.jsonl")])["text"].to_list() == ["a", "b", ""]


def test_typer_gets_to_expand_wildcards(monkeypatch):
    seen = []
    monkeypatch.setattr("sys.argv", ["kdist", "keywords", "*.txt"])
    monkeypatch.setattr(app, "app", lambda args, **_: seen.append(args))
    main()
    assert seen == [None]
