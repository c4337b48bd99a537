"""What `kdist keywords` writes: records, coloured text, a page, a picture and a summary."""

import tempfile
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Literal

import polars as pl

from kdist._core.atomic import replace_atomically
from kdist.cli.options import OutputKind
from kdist.cli.streams import get_extension
from kdist.cli.terminal import print_message, track_blocks
from kdist.cli.writers import get_output_kind, open_output, to_lists, truncate_texts, write_records
from kdist.text.display import highlighting
from kdist.text.display.plot import draw_keywords
from kdist.text.display.style import replace_control_codes
from kdist.text.extraction.pipeline import Extraction, Extractor

Finished = Iterable[tuple[pl.DataFrame, Extraction]]
"""Blocks of the input, each with its keywords."""


def write_keywords(
    finished: Finished,
    extractor: Extractor,
    kind: OutputKind | Literal["html", "highlight"] | None,
    output: Path | None,
    plot: Path | None,
    with_text: bool,
) -> None:
    """Write the blocks as they come, then say how the run went."""
    finished = _track_blocks(finished, plot)
    if kind is None and get_extension(output or Path()) in ("html", "htm"):
        kind = "html"
    if kind == "html" or kind == "highlight":
        with open_output(output) as stream:
            for part in (_render_page if kind == "html" else _render_highlights)(
                finished, extractor.settings.language
            ):
                stream.write(part.encode())
    else:
        kind = get_output_kind(kind, output)
        write_records((_create_records(*each, kind, with_text) for each in finished), kind, output)
    extractor.coverage.warn()
    print_message(str(extractor.coverage))


def _track_blocks(finished: Finished, plot: Path | None) -> Finished:
    for block, extraction in track_blocks(finished, lambda each: len(each[0])):
        if plot and extraction.counts.any():
            with replace_atomically(plot) as temporary_path:
                draw_keywords(extraction).savefig(
                    temporary_path, format=get_extension(plot) or "png"
                )
            plot = None
        yield block, extraction
    if plot:
        raise ValueError("there is nothing to plot: no text has a usable word")


def _create_records(
    block: pl.DataFrame, extraction: Extraction, kind: OutputKind, with_text: bool
) -> pl.DataFrame:
    labels = block.drop("text", strict=False)
    counts = extraction.counts
    word_counts = extraction.word_counts
    result = pl.DataFrame(
        {"word": extraction.words, "score": extraction.scores}, schema_overrides={"word": pl.String}
    )
    if kind == "table":
        percent = (100 * pl.col("score")).round().cast(pl.Int32)
        scored = result.select(pl.format("{} {}%", "word", percent)).to_series()
        records = labels.with_columns(
            keywords=to_lists(scored, counts), distance=extraction.distance
        )
        return (
            records.with_columns(text=truncate_texts(block["text"])) if "text" in block else records
        )
    records = labels.with_columns(
        words=to_lists(result["word"], counts),
        scores=to_lists(result["score"], counts),
        distance=extraction.distance,
    )
    if "text" not in block:
        return records
    records = records.with_columns(
        unknown=to_lists(word_counts.unknown, word_counts.unknown_counts)
    )
    if kind != "csv":
        spans = pl.select(
            pl.when(pl.Series(extraction.spans[:, 0] >= 0)).then(pl.Series(extraction.spans))
        )
        records = records.with_columns(spans=to_lists(spans.to_series(), counts))
    return records.with_columns(block["text"]) if with_text else records


def _render_page(finished: Finished, language: str) -> Iterator[str]:
    """The overview comes first but is known last, so the rest waits in a temporary file."""
    overview = highlighting.Overview(language)
    with tempfile.TemporaryFile("w+", encoding="utf-8", newline="") as articles:
        for block, extraction in finished:
            texts = block["text"].to_list()
            results = extraction.list_results()
            articles.write(
                highlighting.render_articles(texts, results, _format_labels(block), language)
            )
            overview.add(results)
        articles.seek(0)
        yield highlighting.HTML_START + overview.render_html()
        yield from articles
    yield highlighting.HTML_END


def _render_highlights(finished: Finished, language: str) -> Iterator[str]:
    for block, extraction in finished:
        texts = highlighting.highlight(block["text"], extraction.list_results(), language=language)
        for label, text in zip(_format_labels(block), texts, strict=True):
            yield f"{replace_control_codes(label)}  {text}\n"


def _format_labels(block: pl.DataFrame) -> list[str]:
    return [" ".join(map(str, row)) for row in block.drop("text").iter_rows()]
