"""`kdist index`, and opening its result for `kdist similar`."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Option

from kdist.cli import options

if TYPE_CHECKING:
    from kdist.text import Index


def index(
    files: options.Files,
    output_directory: Annotated[
        Path, Option("--output", "-o", help="The index's directory. An index there is extended.")
    ],
    normalize: options.Normalize = True,
    per: options.Per = "line",
    column: options.Column = None,
    id_column: options.Id = None,
    input_format: options.InputFormat = None,
    encoding: options.Encoding = None,
    sheet: options.Sheet = None,
    vectors: options.VectorsName = None,
    language: options.Language = "en",
    stop_words: options.StopWords = None,
) -> None:
    """Build or extend an index of texts, for `kdist similar --in`."""
    import polars as pl
    from filelock import FileLock

    from kdist.cli.terminal import print_message
    from kdist.cli.texts import TextReader, read_word_list
    from kdist.text import Index

    reader = TextReader(per, column, id_column, input_format, encoding, language, sheet)
    records = reader.read_all(files)
    words = read_word_list(stop_words, encoding)
    ids = records["id"].cast(pl.String)
    if (is_missing := ids.fill_null("").str.strip_chars() == "").any():
        raise ValueError(f"text {is_missing.arg_true()[0] + 1} has no {id_column}: fill that cell")
    settings: dict[str, Any] = {"normalize": normalize, "stop_words": words, "language": language}
    with FileLock(output_directory / ".lock"):  # or one of two writers would lose its texts
        if has_index(output_directory):
            corpus = open_index(output_directory, vectors, **settings)
        else:
            corpus = Index([], vectors=vectors, **settings)
        existing = corpus.ids
        if id_column is None and existing.dtype == object:
            raise ValueError(f"the texts of {output_directory} have names: give --id")
        if id_column is None:
            new_ids: Any = None if len(existing) else range(1, len(records) + 1)
        elif existing.dtype != object and (len(existing) or records["id"].dtype.is_integer()):
            integers = records["id"].cast(pl.Int64, strict=False)
            new_ids = ids if integers.has_nulls() else integers
        else:
            new_ids = ids
        added = corpus.add(records["text"].to_list(), new_ids)
        corpus.save(output_directory)
    numbering = f", with ids {added[0]} to {added[-1]}" if len(added) and not id_column else ""
    count = f"{len(added):,} text{'s' * (len(added) != 1)}"
    print_message(f"added {count}{numbering}; {output_directory} holds {len(corpus):,}")


def has_index(path: Path) -> bool:
    """Tell whether `path` is the directory of a saved index of texts."""
    from kdist._core.storage import get_file_path
    from kdist.text.index import KIND

    return get_file_path(path, KIND).is_file()


def open_index(
    path: Path, vectors: str | None, normalize: bool, stop_words: list[str] | None, language: str
) -> Index:
    """Load an index. Options other than the defaults must be those that it was built with."""
    from kdist.text import Index
    from kdist.text.language import as_stop_list, get_language_code

    corpus = Index.load(path, vectors)
    saved = corpus.scorer.settings
    conflicts = {
        "--no-normalize": not normalize and corpus.scorer.normalize,
        "--language": get_language_code(language) not in ("en", saved.language),
        "--stop-words": stop_words and as_stop_list(stop_words, saved.language) != saved.stop_words,
    }
    if option := next(filter(conflicts.get, conflicts), None):
        raise ValueError(f"{path} was not built with this {option}: omit it, or build a new index")
    return corpus
