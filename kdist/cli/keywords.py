"""`kdist keywords`."""

from pathlib import Path
from typing import Annotated, Any, Literal, get_args

from typer import Option

from kdist._core.choices import KeywordMethod, Pool, Preset, Weighting
from kdist.cli import options


def keywords(
    files: options.Files,
    k: Annotated[int, Option("-k", help="How many keywords for each text.")] = 3,
    phrases: Annotated[bool, Option("--phrases", help="Find phrases of up to 4 words.")] = False,
    per: options.Per = "line",
    column: options.Column = None,
    id_column: options.Id = None,
    group: Annotated[
        str | None, Option(help="A column of labels: find the keywords that set each group apart.")
    ] = None,
    input_format: options.InputFormat = None,
    encoding: options.Encoding = None,
    sheet: options.Sheet = None,
    vectors: options.VectorsName = None,
    language: options.Language = "en",
    stop_words: options.StopWords = None,
    seeds: Annotated[
        list[str] | None, Option("--seed-word", help="Favour words like this one. Repeatable.")
    ] = None,
    candidates: Annotated[
        str, Option(help="Choose from: text, input, vocabulary, or a file with one on each line.")
    ] = "text",
    preset: Annotated[Preset, Option(help="thesis: section 3.5 of the thesis.")] = "default",
    method: Annotated[KeywordMethod, Option(help="How the keywords are picked.")] = "subset",
    weights: Annotated[Weighting | None, Option(help="Default: the preset's.")] = None,
    max_terms: Annotated[
        int | None, Option(help="How many of a text's heaviest words count. Default: 32, or 3k.")
    ] = None,
    output_format: Annotated[
        Literal["table", "jsonl", "csv", "html"] | None,
        Option("--format", help=options.FORMAT_HELP),
    ] = None,
    output: options.Output = None,
    highlight: Annotated[
        bool, Option("--highlight", help="Print each text with its keywords in colour.")
    ] = False,
    plot: Annotated[
        Path | None, Option(help="Draw the first text's words and keywords into this image.")
    ] = None,
) -> None:
    """Find the keywords of each text."""
    import polars as pl

    from kdist.cli.keyword_output import write_keywords
    from kdist.cli.texts import TextReader, read_text_labels, read_word_list
    from kdist.cli.writers import protect_inputs
    from kdist.text.blocks import split_into_blocks
    from kdist.text.extraction.groups import extract_by_group
    from kdist.text.extraction.pipeline import Extractor
    from kdist.text.settings import configure

    if highlight and output_format:
        raise ValueError("--highlight is a format of its own: leave out --format")
    is_page = output_format == "html" or (output or Path()).suffix.lower() in (".html", ".htm")
    if group and (id_column or highlight or is_page):
        raise ValueError("--group gives one record a group: leave out --id, --highlight and html")
    candidate_file = None if candidates in get_args(Pool) else Path(candidates)
    protect_inputs([*files, stop_words, candidate_file, Path(vectors or "")], output, plot)
    reader = TextReader(per, column, group or id_column, input_format, encoding, language, sheet)
    listed = read_word_list(candidate_file, encoding)
    settings = configure(
        vectors,
        k=k,
        phrases=phrases,
        preset=preset,
        method=method,
        weights=weights,
        candidates=candidates if listed is None else listed,
        seeds=seeds or (),
        stop_words=read_word_list(stop_words, encoding),
        language=language,
        max_terms=max_terms,
    )
    extract = Extractor(settings)
    blocks = [reader.read_all(files)] if settings.needs_whole_input else reader.read_blocks(files)
    parts = (
        block[part]
        for block in blocks
        for part in split_into_blocks(block["text"].to_list(), scale=settings.block_scale)
    )
    finished: Any = ((part, extract(part["text"].to_list())) for part in parts)
    if group:
        labelled = ((part["text"].to_list(), read_text_labels(part["id"], group)) for part in parts)
        labels, extraction = extract_by_group(extract, labelled)
        finished = [(pl.DataFrame({"group": labels}), extraction)]
    write_keywords(
        finished,
        extract,
        "highlight" if highlight else output_format,
        output,
        plot,
        with_text=per in ("sentence", "paragraph"),
    )
