import bz2
import gzip
import io
import zipfile
from types import SimpleNamespace

import numpy as np
import pytest

from kdist.text.vectors import Vectors, formats, load_vectors

ROWS = "the 0.1 0.2 0.3\ncat -1 2e-1 .5\ndog 4 5 6\n"
WORDS = ["the", "cat", "dog"]
ARRAY = np.float32([[0.1, 0.2, 0.3], [-1, 0.2, 0.5], [4, 5, 6]])


def write_archive(files):
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, content in files.items():
            archive.writestr(name, content)
    return buffer.getvalue()


@pytest.fixture
def load(tmp_path):
    def write_and_load(content, name="vectors.txt"):
        (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return load_vectors(tmp_path / name)

    return write_and_load


SAME_TABLE = {
    "glove.txt": ROWS,
    "header.vec": "3 3\n" + ROWS,
    "trailing-space.vec": ("3 3\n" + ROWS).replace("\n", " \n"),
    "crlf.txt": ("3 3\n" + ROWS).replace("\n", "\r\n"),
    "bom.txt": "\ufeff" + ROWS,
    "bom-and-header.txt": "\ufeff3 3\n" + ROWS,
    "no-last-newline.txt": ROWS.rstrip(),
    "blank-lines.txt": "\n" + ROWS.replace("\n", "\n\n"),
    "tabs.tsv": ROWS.replace(" ", "\t"),
    "unk.txt": ROWS + "<unk> 0 0 1\n",
    "vectors.txt.gz": gzip.compress(ROWS.encode()),
    "VECTORS.GZ": gzip.compress(ROWS.encode()),
    "vectors.bz2": bz2.compress(ROWS.encode()),
    "vectors.zip": write_archive(
        {"directory/": "", "directory/v.txt": ROWS, "__MACOSX/._v.txt": "?"}
    ),
}


@pytest.mark.parametrize("name", SAME_TABLE)
def test_every_way_to_save_a_table_gives_the_same_table(load, name):
    vectors = load(SAME_TABLE[name], name)
    assert vectors.words == WORDS
    np.testing.assert_array_equal(vectors.array, ARRAY)


ODD_TOKENS = [". . .", "route 66", "a\xa0b", "\xa0", "\x85", "\u2028", "a\rb", "\x0c", "1990"]


@pytest.mark.parametrize("token", [*ODD_TOKENS, "nan", "null", "n/a", '"', "#"])
def test_any_token_is_an_ordinary_word_even_in_the_first_row(load, token):
    vectors = load(f"{token} 7 8 9\n{ROWS}")
    assert vectors.words == [token, *WORDS]
    np.testing.assert_array_equal(vectors.array, [[7, 8, 9], *ARRAY])


def test_of_a_repeated_token_the_first_is_kept_and_rows_stay_aligned(load):
    vectors = load("4 2\na 1 1\nb 2 2\na 3 3\nc 4 4\n")
    assert vectors.words == ["a", "b", "c"]
    assert [vectors[word][0] for word in "abc"] == [1, 2, 4]


LONG = "".join(f"w{i} {i} {i * i}.5\n" for i in range(3000)).encode()
BINARY_ROW = b"a " + np.float32([1, 2]).tobytes()
FAULTS = {
    "page.txt": ("<!DOCTYPE html>\n<html>\n<h1>Error 404</h1>\n", "line 1.*DOCTYPE"),
    "short.txt": (ROWS + "\nfox 1 2\n", "line 5.*3 finite numbers.*fox"),
    "short-first.txt": ("fox 1 2\n" + ROWS, "line 1.*fox"),
    "nan.txt": (ROWS + "fox 1 nan 2\n", "line 4"),
    "decimal-commas.txt": (ROWS.replace(".", ","), "line 1"),
    "cut.vec": ("5 3\n" + ROWS, "line 4.*cut off"),
    "header-only.vec": ("5 3\n", "line 1.*cut off"),
    "narrow-header.vec": ("3 2\n" + ROWS, "line 1.*rows have more"),
    "empty.txt": ("", "empty"),
    "only-unk.txt": ("<unk> 1 2\n", "no words"),
    "latin.txt": ("caf\xe9 1 2\n".encode("latin-1"), "not UTF-8"),
    "cut.gz": (gzip.compress(LONG)[:5000], "cut off"),
    "page.gz": ("<html>", "damaged"),
    "page.bz2": ("<html>", "damaged"),
    "cut.zip": (write_archive({"v.txt": LONG})[:5000], "cut off"),
    "two.zip": (write_archive({"a.txt": ROWS, "b.txt": ROWS}), "a.txt.*b.txt"),
    "cut.bin": (b"2 2\n" + BINARY_ROW + BINARY_ROW[:-1], "row 2.*cut off"),
    "fasttext.bin": (b"\xba\x16\x4f\x2f\x0c\0\0\0", r"\.vec"),
}


@pytest.mark.parametrize("name", FAULTS)
def test_a_bad_file_names_the_file_and_the_line_and_is_not_cached(load, name, empty_cache):
    content, message = FAULTS[name]
    with pytest.raises(ValueError, match=f"{name}: .*{message}"):
        load(content, name)
    assert not list(empty_cache.rglob("*.npy"))


def test_rows_and_line_numbers_carry_across_blocks(load, monkeypatch):
    monkeypatch.setattr(formats, "_BLOCK_BYTES", 1000)
    np.testing.assert_array_equal(load(LONG).array[:, 0], np.arange(3000))
    with pytest.raises(ValueError, match="line 3001"):
        load(LONG + b"short 1\n")


@pytest.fixture
def awkward():
    random = np.random.default_rng(0)
    words = ["the", '"', "nan", "smörgås", "東京", "a,b", *(f"w{i}" for i in range(200))]
    return Vectors(words, random.normal(size=(206, 7)) * 10.0 ** random.integers(-9, 9, (206, 1)))


def read_word2vec(content, binary):
    """The format, read a word at a time."""
    file, words, rows = io.BytesIO(content), [], []
    count, dim = map(int, file.readline().split())
    for _ in range(count):
        words.append(b"".join(iter(lambda: file.read(1), b" ")).lstrip(b"\n").decode())
        rows.append(np.frombuffer(file.read(4 * dim), "<f4") if binary else file.readline().split())
    assert not file.read().strip()
    return words, np.array(rows).astype(np.float32)


@pytest.mark.parametrize("name", ["v.txt", "v.txt.gz", "v.bin", "v.bin.gz"])
def test_saved_files_are_word2vecs_bit_for_bit(awkward, tmp_path, name, monkeypatch):
    monkeypatch.setattr(formats, "_BLOCK_BYTES", 1000)
    monkeypatch.setattr(formats, "_BLOCK_ROWS", 64)
    awkward.save(path := tmp_path / name)
    content = gzip.decompress(path.read_bytes()) if ".gz" in name else path.read_bytes()
    words, array = read_word2vec(content, ".bin" in name)
    keyed = SimpleNamespace(index_to_key=words, vectors=array)  # as gensim's KeyedVectors
    for vectors in map(load_vectors, [keyed, path]):
        assert vectors.words == awkward.words
        np.testing.assert_array_equal(vectors.array, awkward.array)


def test_a_word_that_the_format_cannot_hold_is_refused_and_the_old_file_kept(tmp_path):
    path = tmp_path / "vectors.txt"
    path.write_text(ROWS)
    with pytest.raises(ValueError, match="new york"):
        Vectors(["new york"], [[1, 2]]).save(path)
    assert path.read_text() == ROWS


def test_an_unknown_name_lists_the_known_ones():
    with pytest.raises(FileNotFoundError, match=r"glove\.6B\.5d is neither a file.*glove\.6B\.50d"):
        load_vectors("glove.6B.5d")


@pytest.mark.parametrize("binary", [False, True])
def test_a_word_cut_inside_a_character_loads_but_another_encoding_does_not(tmp_path, binary):
    def written(*words):
        row = np.float32([1, 2]).tobytes() if binary else b"1 2"
        path = tmp_path / ("table.bin" if binary else "table.txt")
        path.write_bytes(b"2 2\n" + b"".join(b"%b %b\n" % (word, row) for word in words))
        return path

    assert formats.read_vectors(written(b"cat", "水果".encode()[:-1]))[0] == ["cat", "水\ufffd"]
    with pytest.raises(ValueError, match=r"not UTF-8.*Latin-1"):
        formats.read_vectors(written("sää".encode("latin-1"), "söö".encode("latin-1")))
