"""`kdist score`."""

from collections.abc import Iterator
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from kdist.cli import options


def score(
    file: Annotated[Path, Argument(help="A CSV, TSV, JSONL, Parquet or Excel file; - is stdin.")],
    columns: Annotated[tuple[str, str], Option(metavar="A B", help="The two columns of texts.")],
    id_column: options.Id = None,
    normalize: options.Normalize = True,
    input_format: options.InputFormat = None,
    encoding: options.Encoding = None,
    sheet: options.Sheet = None,
    vectors: options.VectorsName = None,
    language: options.Language = "en",
    stop_words: options.StopWords = None,
    output_format: options.Format = None,
    output: options.Output = None,
) -> None:
    """Give the distance between two texts in each row."""
    import polars as pl

    from kdist._tables.columns import find_column
    from kdist.cli.streams import prefix_errors
    from kdist.cli.tables import Table, get_input_kind
    from kdist.cli.terminal import print_message, track_blocks
    from kdist.cli.texts import get_text_cells, read_word_list
    from kdist.cli.writers import get_output_kind, protect_inputs, truncate_texts, write_records
    from kdist.text.scoring import Scorer

    protect_inputs([file, stop_words, Path(vectors or "")], output)
    kind = get_output_kind(output_format, output)
    words = read_word_list(stop_words, encoding)
    scorer = Scorer(vectors, normalize=normalize, stop_words=words, language=language)
    required = [*columns, *filter(None, [id_column])]
    table = Table(file, input_format or get_input_kind(file), encoding, columns[0], required, sheet)

    def create_records() -> Iterator[pl.DataFrame]:
        count = 0
        for block in track_blocks(table.read_blocks(), len):
            with prefix_errors(file):
                first, second = (get_text_cells(block, name) for name in columns)
                row_numbers = pl.int_range(count + 1, count + len(block) + 1, eager=True)
                ids = block[find_column(id_column, block.columns)] if id_column else row_numbers
            count += len(block)
            result = {
                "id": ids,
                "distance": scorer.compute_paired(first.to_list(), second.to_list()),
            }
            excerpts = (
                {"first": truncate_texts(first), "second": truncate_texts(second)}
                if kind == "table"
                else {}
            )
            yield pl.DataFrame(result | excerpts)

    write_records(create_records(), kind, output)
    scorer.coverage.warn()
    print_message(str(scorer.coverage))
