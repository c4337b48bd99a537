"""`kdist similar`."""

from pathlib import Path
from typing import Annotated, Any

from typer import Option

from kdist.cli import options


def similar(
    files: options.Files,
    within: Annotated[
        list[Path] | None,
        Option("--in", help="Search this index, or these files, and not the texts of FILES."),
    ] = None,
    k: Annotated[int, Option("-k", help="How many matches for each text.")] = 3,
    threshold: Annotated[
        float | None, Option(min=0, help="The greatest distance of a match, such as 0.5.")
    ] = None,
    groups: Annotated[
        bool, Option("--groups", help="Write the groups of texts that --threshold links.")
    ] = False,
    unique: Annotated[
        bool, Option("--unique", help="Write FILE's whole rows, but only the first of each group.")
    ] = False,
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
    output_format: options.Format = None,
    output: options.Output = None,
) -> None:
    """Find the nearest texts to each text."""
    import numpy as np

    from kdist.cli import matches
    from kdist.cli.index import has_index, open_index
    from kdist.cli.terminal import print_message
    from kdist.cli.texts import TextReader, read_word_list
    from kdist.cli.writers import get_output_kind, protect_inputs, write_records
    from kdist.text.scoring import Scorer

    if (groups or unique) and (within or threshold is None or groups == unique):
        raise ValueError("--groups or --unique needs a --threshold, such as 0.5, and takes no --in")
    if unique and files[1:]:
        raise ValueError(f"--unique takes one file; got {len(files)}")
    protect_inputs([*files, *(within or []), stop_words, Path(vectors or "")], output)
    reader = TextReader(per, column, id_column, input_format, encoding, language, sheet)
    words = read_word_list(stop_words, encoding)
    limit = np.inf if threshold is None else threshold
    settings: dict[str, Any] = {"normalize": normalize, "stop_words": words, "language": language}
    if within and any(map(has_index, within)):
        if within[1:]:
            raise ValueError("--in takes one index alone: add the files to it with kdist index")
        kind = get_output_kind(output_format, output)
        queries = reader.adapt_to_files(files).read_all(files)
        index = open_index(within[0], vectors, **settings)
        write_records([matches.search_index(index, queries, k, limit, kind)], kind, output)
        return
    scorer = Scorer(vectors, **settings)
    if unique:
        matches.write_unique_rows(scorer, reader, files[0], limit, output_format, output)
    else:
        kind = get_output_kind(output_format, output)
        # Typed queries are often a plain list, while the texts to search are a table.
        queries = (reader.adapt_to_files(files) if within else reader).read_all(files)
        if groups:
            records = matches.list_groups(scorer, queries, limit, kind)
        else:
            corpus = reader.read_all(within) if within else None
            records = matches.search_texts(scorer, queries, corpus, k, limit, kind, per)
        write_records([records], kind, output)
    scorer.coverage.warn()
    print_message(str(scorer.coverage))
