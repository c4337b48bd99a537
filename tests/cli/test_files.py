import gzip
from pathlib import Path

import polars as pl
import pytest

from kdist.cli import streams
from kdist.cli.texts import TextReader
from kdist.cli.writers import write_records

ROWS = [("7", "Café, au lait"), ("8", ""), ("09", 'a 5" disk')]
CLEAN = 'id,text\n7,"Café, au lait"\n8,\n09,"a 5"" disk"\n'
TABS = 'id\ttext\n7\tCafé, au lait\n8\t\n09\ta 5" disk\n'


@pytest.fixture
def read(tmp_path):
    def read(name, content, **options):
        path = tmp_path / name
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return TextReader(**options).read_all([path]).rows()

    return read


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("clean.csv", CLEAN),
        ("UPPER.CSV", CLEAN.replace("id,text", " ID , Text ")),
        ("excel.csv", CLEAN.replace("\n", "\r\n").encode("utf-8-sig")),
        ("mac.csv", CLEAN.replace("\n", "\r")),
        ("zipped.csv.gz", gzip.compress(CLEAN.encode(), mtime=0)),
        ("european.csv", TABS.replace("\t", ";")),
        ("unicode.tsv", TABS.encode("utf-16")),
        ("titled.csv", "Survey, spring\n\n" + CLEAN),
        ("padded.csv", "Survey,\n,\n" + CLEAN + ",\n  \n\n"),
        ("declared.csv", "sep=;\n" + TABS.replace("\t", ";")),
        ("ragged.csv", CLEAN.replace("8,", "8").replace('lait"', 'lait",,')),
        (
            "lines.jsonl",
            '\ufeff{"id": "7", "text": "Café, au lait"}\n\n{"id": "8", "x": [1]}\n'
            '{"text": "a 5\\" disk", "id": "09", "x": []}',
        ),
    ],
)
def test_tables_as_people_save_them(read, name, content):
    assert read(name, content, id="id") == ROWS


def test_parquet(read, tmp_path):
    pl.DataFrame({"n": [7, 8], "body": ["fox", None]}).write_parquet(tmp_path / "source")
    content = (tmp_path / "source").read_bytes()
    assert read("a.parquet", content, id="N") == [(7, "fox"), (8, "")]
    assert read("a.parquet.gz", gzip.compress(content)) == [(1, "fox"), (2, "")]


def test_a_single_column_keeps_its_commas_and_empty_cells(read):
    assert read("a.csv", "text\nred, white\n\nblue, green\n") == [
        (1, "red, white"),
        (2, ""),
        (3, "blue, green"),
    ]


def test_the_only_column_with_words_needs_no_name(read):
    assert read("a.csv", "Reviews\nstars;review\n5;good\n1;bad\n") == [(1, "good"), (2, "bad")]


def test_a_legacy_encoding_is_named_not_guessed(read):
    with pytest.raises(ValueError, match="--encoding cp1252"):
        read("a.csv", CLEAN.encode("cp1252"))
    assert read("a.csv", CLEAN.encode("cp1252"), id="id", encoding="cp1252") == ROWS


@pytest.mark.parametrize(
    ("name", "content", "options", "message"),
    [
        ("a.csv", "title,body\nred,fox\n", {}, r"--column.*\['title', 'body'\]"),
        ("a.csv", CLEAN, {"column": "body"}, r"no column is named 'body'.*\['id', 'text'\]"),
        ("a.csv", CLEAN + "10,red,fox\n", {}, "line 5: 3 cells under a header of 2"),
        ("a.csv", CLEAN + '10,"open\n11,fox\n', {}, "line 6.*quotes"),
        ("a.jsonl", '{"text": "fox"}\n{"text": ', {}, "line 2 is not one JSON object"),
        ("a.jsonl", '{"text": {"a": 1}}', {}, "not texts"),
        ("a.parquet", "fox", {}, "not valid parquet"),
        ("a.txt.gz", gzip.compress(b"fox" * 99, mtime=0)[:-9], {}, "ended before"),
        ("a.csv", "id,stars\n1,5\n", {"id": "id"}, "--column"),
        ("a.txt", "fox", {"column": "text"}, "no columns"),
        ("a.txt", "fox", {"encoding": "nope"}, "unknown encoding"),
        ("a.xlsx", "PK", {}, "not a valid workbook"),
        ("a.h5ad", b"\x89HDF\r\n\x1a\n\0\0\0", {}, r"binary format \(.h5ad\)"),
        ("a.parquet.gz", gzip.compress(b"PAR1" * 99, mtime=0)[:-9], {}, "cut off"),
    ],
)
def test_bad_files_name_the_file_and_the_cause(read, name, content, options, message):
    with pytest.raises(ValueError, match=f"{name}.*{message}"):
        read(name, content, **options)


@pytest.mark.parametrize("block", [5, 1000])
@pytest.mark.parametrize(
    ("per", "expected"),
    [
        ("line", ["One fox ran. Dr. Oak", "saw it.", " ", "", "The end\u2028here"]),
        ("sentence", ["One fox ran.", "Dr. Oak\nsaw it.", "The end\u2028here"]),
        ("paragraph", ["One fox ran. Dr. Oak\nsaw it.", "The end\u2028here"]),
        ("file", ["One fox ran. Dr. Oak\nsaw it.\n \n\nThe end\u2028here\n"]),
    ],
)
def test_units_of_a_text_file(read, monkeypatch, block, per, expected):
    monkeypatch.setattr(streams, "BLOCK_CHARACTERS", block)
    content = "One fox ran. Dr. Oak\r\nsaw it.\r\n \r\n\r\nThe end\u2028here".encode("utf-16")
    assert read("notepad.txt", content, per=per) == list(enumerate(expected, 1))


def test_cells_stay_text(capsys):
    block = pl.DataFrame(
        {"id": ["=1+1", "@x\x1b[2J"], "words": [["-a", "b"], []], "d": [-1.5, None]}
    )
    write_records([block], "csv", None)
    assert capsys.readouterr().out == "id,words,d\n'=1+1,'-a; b,-1.5\n'@x\ufffd[2J,\"\",\n"
    write_records([block], "table", None)
    assert capsys.readouterr().out == "id      words  d\n=1+1    -a, b  -1.5\n@x\ufffd[2J\n"


def test_a_failure_leaves_the_old_output(tmp_path):
    def blocks():
        yield pl.DataFrame({"id": [1]})
        raise KeyboardInterrupt

    (output := tmp_path / "out.csv").write_text("old")
    with pytest.raises(KeyboardInterrupt):
        write_records(blocks(), "csv", output)
    assert [path.read_text() for path in Path(tmp_path).iterdir()] == ["old"]
