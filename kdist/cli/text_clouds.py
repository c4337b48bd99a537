"""Reading files of texts as points, for `kdist compare`."""

import re
from collections.abc import Sequence
from dataclasses import replace
from itertools import cycle, islice
from pathlib import Path

import polars as pl

import kdist
from kdist._tables.categories import fit_category_encoder
from kdist._tables.columns import is_identifier
from kdist.cli.clouds import Cloud, PointReader
from kdist.cli.streams import STANDARD_INPUT, get_extension, open_text
from kdist.cli.tables import Table, get_input_kind
from kdist.cli.texts import TextReader

_TWO_WORDS = r"[^\W\d]{2,}[,.:;!?]? [^\W\d]{2,}"


def holds_sentences(path: Path, reader: PointReader) -> bool:
    """Tell whether a file of no table format starts with lines of words, of unequal lengths."""
    if path == STANDARD_INPUT or get_extension(path) in ("npy", "npz"):
        return False
    if reader.columns or reader.label or (reader.kind or get_input_kind(path)) != "text":
        return False
    with open_text(path, reader.encoding) as stream:
        lines = [line for line in islice(stream, 200) if line.strip()]
    has_words = 2 * sum(bool(re.search(_TWO_WORDS, line)) for line in lines) > len(lines)
    field_counts = [{len(line.split(mark)) for line in lines} for mark in (None, *"\t,;|")]
    return has_words and all(len(counts) > 1 or counts == {1} for counts in field_counts)


def read_text_clouds(
    paths: Sequence[Path], reader: PointReader, column: str | None, vectors: str | None
) -> list[Cloud]:
    """Read a text from each line of text files, or from each cell of a table's `column`."""
    clouds = []
    sheets = cycle(reader.sheets)
    for path in paths:
        options = reader.label, reader.kind, reader.encoding
        frame = TextReader("line", column, *options, sheet=next(sheets, None)).read_all([path])
        if not len(frame):
            raise ValueError(f"{path}: there are no texts")
        cells = frame.select(pl.col("id").alias(reader.label or "id"))
        clouds.append(_embed(Cloud(Table(path, "text"), cells, cells), frame["text"], vectors))
    return clouds


def embed_text_column(clouds: list[Cloud], vectors: str | None) -> list[Cloud]:
    """Return the clouds as they are, unless free text is all that they could be compared by."""
    columns = [
        [c for c in cloud.values if not (is_identifier(c.name) or c.dtype.is_temporal())]
        for cloud in clouds
    ]
    if any([c.dtype for c in candidates] != [pl.String] for candidates in columns):
        return clouds
    texts = [candidates[0] for candidates in columns]
    has_words = 2 * texts[0].str.contains(_TWO_WORDS).sum() > texts[0].count()
    if not has_words or fit_category_encoder("text", texts[:1], is_required=False):
        return clouds
    return [_embed(*pair, vectors) for pair in zip(clouds, texts, strict=True)]


def _embed(cloud: Cloud, texts: pl.Series, vectors: str | None) -> Cloud:
    points = kdist.text.embed_texts(texts.to_list(), vectors=vectors)
    return replace(cloud, values=pl.DataFrame([pl.Series("text", points)]), texts=texts)
