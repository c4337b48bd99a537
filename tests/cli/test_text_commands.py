import csv
import json
import runpy
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from kdist.cli import main
from kdist.text import keywords, paired_distances

EXAMPLES = Path(__file__).parents[2] / "examples"
SAMPLE = EXAMPLES / "sample.txt"
KDIST = [sys.executable, "-c", "import sys, kdist.cli; sys.exit(kdist.cli.main())"]


@pytest.fixture
def run(capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def run(*args, status=0):
        assert main(list(map(str, args))) == status
        return capsys.readouterr()

    return run


def parse_records(output):
    return [json.loads(line) for line in output.splitlines()]


def test_json_lines_match_python(run):
    out, err = run("keywords", SAMPLE, "-k", 2, "--phrases", "--format", "jsonl")
    expected = keywords(SAMPLE.read_text().splitlines(), k=2, phrases=True)
    for number, (record, result) in enumerate(zip(parse_records(out), expected, strict=True), 1):
        assert (record["id"], record["words"]) == (number, result.words)
        assert record["spans"] == [list(span) for span in result.spans]
        assert [*record["scores"], record["distance"]] == pytest.approx(
            [*result.scores, result.distance]
        )
    assert err == "8 texts, 0 empty, 100.0% of words known\n"


def test_every_text_of_several_files_keeps_its_row(run):
    Path("a.txt").write_text("fox\n\nthe\n")
    Path("b.csv").write_text("n,text\n1,oak\n")
    _, err = run("keywords", "a.txt", "b.csv", "-o", "out.jsonl")
    result = [
        (r["file"], r["id"], r["words"], r["distance"])
        for r in parse_records(Path("out.jsonl").read_text())
    ]
    assert result == [
        ("a.txt", 1, ["fox"], 0),
        ("a.txt", 2, [], None),
        ("a.txt", 3, [], None),
        ("b.csv", 1, ["oak"], 0),
    ]
    assert err.startswith("4 texts, 2 empty")


@pytest.mark.slow
def test_options_reach_the_pipeline(run):
    Path("a.txt").write_text("oak elm elm the\n")
    Path("stop.txt").write_text("Elm\n")
    Path("labels.txt").write_text("tax\n\noak tree\n")

    def words(*args):
        return parse_records(run("keywords", "a.txt", "--format", "jsonl", *args).out)[0]["words"]

    assert words("--stop-words", "stop.txt") == ["oak", "the"]
    assert words("-k", 1, "--weights", "tfidf") == ["elm"]
    assert words("-k", 1, "--seed-word", "oak") == ["oak"]
    assert words("-k", 1, "--candidates", "labels.txt") == ["oak tree"]
    assert words("--preset", "thesis", "--vectors", "minilm") == []


@pytest.mark.parametrize("args", [[], ["--highlight"], ["--format", "csv"], ["--format", "html"]])
def test_a_hostile_text_stays_text(run, args):
    Path("a.tsv").write_text("id\ttext\n=cmd<b>\x1b[2J\t[red] <b>fox</b> \x1b[2J\n")
    out, _ = run("keywords", "a.tsv", "--id", "id", *args)
    assert "\x1b[2J" not in out
    if "csv" in args:
        assert next(csv.DictReader(out.splitlines()))["id"] == "'=cmd<b>\ufffd[2J"
    elif "html" in args:
        assert "<b>" not in out
    else:
        assert "=cmd<b>" in out
        assert "</b> \ufffd[2J" in out


def test_page_and_picture(run):
    run("keywords", SAMPLE, "-o", "report.html", "--plot", "words.png")
    assert Path("report.html").read_text().count("<article>") == 8
    assert Path("words.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.filterwarnings("default::kdist.text.CoverageWarning")
def test_an_uncovered_language_gets_one_warning(run):
    Path("a.txt").write_text("Вулкан в Исландии\n" * 3, encoding="utf-8")
    warning, summary = run("keywords", "a.txt").err.splitlines()
    assert warning.startswith("kdist: warning: the vectors cover only 0%")
    assert summary == "3 texts, 0 empty, 0.0% of words known"


@pytest.mark.parametrize(
    ("args", "status", "message"),
    [
        (["missing.txt"], 1, "missing.txt: No such file"),
        (["."], 1, "Is a directory"),
        (["a.txt", "-k", "0"], 1, "k must be"),
        (["a.txt", "--method", "best"], 2, "'subset'"),
        (["a.txt", "--vectors", "nope"], 1, "neither a file nor"),
        (["a.txt", "-o", "a.txt"], 1, "also an input"),
        (["a.txt", "-o", "no/such/out.csv"], 1, "no directory"),
        (["a.txt", "--plot", "words.nope"], 1, "not supported"),
    ],
)
def test_a_mistake_costs_one_line(run, args, status, message):
    Path("a.txt").write_text("fox")
    [line] = run("keywords", *args, status=status).err.splitlines()
    assert message in line
    assert [path.read_text() for path in Path().iterdir()] == ["fox"]


def test_similar(run):
    result = parse_records(run("similar", SAMPLE, "-k", 1, "--format", "jsonl").out)
    assert (result[2]["match_ids"], result[7]["match_ids"]) == ([8], [3])
    Path("queries.txt").write_text("kitten\n\n")
    Path("pages.csv").write_text("name,text\nlaw,income tax\npets,cat\n")
    out, _ = run("similar", "queries.txt", "--in", "pages.csv", "--id", "name", "--format", "jsonl")
    assert [record["match_ids"] for record in parse_records(out)] == [["pets", "law"], []]


def test_groups_of_near_duplicates(run):
    Path("a.txt").write_text("Prices went up\nA cat\nprices went up again\nTax law\na cat!\n")
    result = parse_records(
        run("similar", "a.txt", "--threshold", 0.5, "--groups", "--format", "jsonl").out
    )
    assert [(record["group"], record["id"]) for record in result] == [
        (1, 1),
        (1, 3),
        (2, 2),
        (2, 5),
    ]
    result = parse_records(run("similar", "a.txt", "--threshold", 0, "--format", "jsonl").out)
    assert [record["match_ids"] for record in result] == [[], [5], [], [], [2]]
    assert "--threshold" in run("similar", "a.txt", "--groups", status=1).err


def test_an_index_is_built_extended_and_searched(run):
    Path("queries.txt").write_text("kitten\n\nviolin\n")
    Path("a.csv").write_text("name,text\n007,income tax\npets,cat\n")
    Path("b.csv").write_text("name,text\nmusic,a cello\n")
    run("index", "a.csv", "--id", "name", "-o", "index")
    assert "holds 3" in run("index", "b.csv", "--id", "name", "-o", "index").err
    assert "'music' already" in run("index", "b.csv", "--id", "name", "-o", "index", status=1).err
    assert "give --id" in run("index", "queries.txt", "-o", "index", status=1).err
    search = "similar", "queries.txt", "--format", "jsonl", "--in"
    actual = parse_records(run(*search, "index").out)
    expected = parse_records(run(*search, "a.csv", "--in", "b.csv", "--id", "name").out)
    for record, other in zip(actual, expected, strict=True):
        assert record["match_ids"] == other["match_ids"]
        assert record["distances"] == pytest.approx(other["distances"], abs=1e-4)
    assert "--language" in run(*search, "index", "--language", "de", status=1).err
    for numbering in "1 to 3", "4 to 6":
        assert numbering in run("index", "queries.txt", "-o", "lines").err
    matches = parse_records(run(*search, "lines", "--threshold", 0).out)
    assert [record["match_ids"] for record in matches] == [[1, 4], [], [3, 6]]


def test_whole_rows_are_written_without_their_duplicates(run):
    options = "--unique", "--threshold", 0.5
    Path("a.csv").write_text("zip;text;note\n007;A cat;=1+2\n08;a cat!;x\n09;;\n10;Tax law;1,50\n")
    output = run("similar", "a.csv", *options).out
    assert output == 'zip,text,note\n007,A cat,\'=1+2\n09,,\n10,Tax law,"1,50"\n'
    rows = [{"text": "A cat", "tags": {"a": [1]}}, {"text": "a cat!"}, {"text": "Tax", "n": 2**70}]
    Path("a.jsonl").write_text("".join(f"{json.dumps(row)}\n" for row in rows))
    assert parse_records(run("similar", "a.jsonl", *options).out) == rows[::2]
    Path("a.txt").write_text("A cat\n\na cat!\n- Tax law\n")
    run("similar", "a.txt", *options, "-o", "b.txt")
    assert Path("b.txt").read_text() == "A cat\n\n- Tax law\n"


def test_identical_texts_without_words_match(run):
    Path("a.txt").write_text("👍\n👎\n?!\n👍\n?!\n", encoding="utf-8")
    output = run("similar", "a.txt", "--threshold", 0, "--groups", "--format", "jsonl").out
    assert [(row["group"], row["id"]) for row in parse_records(output)] == [
        (1, 1),
        (1, 4),
        (2, 3),
        (2, 5),
    ]
    Path("a.csv").write_text("a,b\n👍,👍\n?!,?!\n", encoding="utf-8")
    output = run("score", "a.csv", "--columns", "a", "b", "--format", "jsonl").out
    assert [row["distance"] for row in parse_records(output)] == [0, 0]


def test_score_gives_each_rows_distance(run):
    Path("a.csv").write_text("Pairs\n\nn;Old;New\nx;a cat;a kitten\ny;tax;\nz;up;up\n")
    out, _ = run("score", "a.csv", "--columns", "old", "new", "--id", "n", "--format", "jsonl")
    near = pytest.approx(paired_distances("a cat", "a kitten")[0])
    assert [tuple(record.values()) for record in parse_records(out)] == [
        ("x", near),
        ("y", None),
        ("z", 0),
    ]
    assert "no column is named 'b'" in run("score", "a.csv", "--columns", "old", "b", status=1).err


def test_keywords_by_group(run):
    Path("a.csv").write_text("stars,text\n1,dirty hotel\n5,hotel garden\n1,a dirty hotel\n")
    result = parse_records(
        run("keywords", "a.csv", "--group", "stars", "-k", 1, "--format", "jsonl").out
    )
    assert [(record["group"], record["words"]) for record in result] == [
        ("1", ["dirty"]),
        ("5", ["garden"]),
    ]
    assert "garden 100%" in run("keywords", "a.csv", "--group", "stars").out


def test_help_imports_no_heavy_library():
    check = "import sys, kdist.cli; kdist.cli.main(['keywords', '--help']); print(*sys.modules)"
    output = subprocess.check_output([sys.executable, "-c", check], text=True)
    assert "--phrases" in output
    assert not {"jax", "polars", "numpy"} & set(output.split())


@pytest.mark.parametrize("ending", ["closed pipe", "interrupt"])
@pytest.mark.slow(keep=1)
def test_standard_input_streams_and_ends_quietly(ending, monkeypatch):
    monkeypatch.delenv("PYTHONUNBUFFERED", raising=False)
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    with subprocess.Popen([*KDIST, "keywords", "-"], **pipes) as process:
        process.stdin.write(b"red fox\n" * 20_000)
        process.stdin.close()
        assert process.stdout.readline().split() == [b"id", b"keywords", b"distance", b"text"]
        if ending == "interrupt":
            process.send_signal(signal.SIGINT)
            process.stdout.read()
        process.stdout.close()
        assert process.stderr.read() == b""
    assert process.returncode == (130 if ending == "interrupt" else 1)


def test_the_example_scores_two_columns(capsys, monkeypatch):
    monkeypatch.setattr(sys, "argv", ["score_pairs.py"])
    runpy.run_path(str(EXAMPLES / "score_pairs.py"))
    scores = [row["distance"] for row in csv.DictReader(capsys.readouterr().out.splitlines())]
    assert max(float(scores[0]), float(scores[2])) < float(scores[1])
    assert scores[3] == "NaN"
