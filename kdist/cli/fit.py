"""`kdist fit`: word vectors from a corpus."""

import sys
from pathlib import Path
from typing import Annotated

from typer import Option

from kdist._core.choices import FitMethod
from kdist.cli.options import Column, Encoding, Files, InputFormat, Per, Sheet
from kdist.cli.terminal import print_message


def fit(
    files: Files,
    output: Annotated[
        Path, Option("--output", "-o", help="The word2vec file to write, for use with --vectors.")
    ],
    method: Annotated[FitMethod, Option(help="How to fit.")] = "glove",
    dim: Annotated[int, Option(help="The length of a vector, or the number of topics.")] = 50,
    min_count: Annotated[int, Option(help="Leave out words that occur less often.")] = 5,
    seed: Annotated[int, Option(help="The same seed gives the same vectors.")] = 0,
    column: Column = None,
    per: Per = "line",
    input_format: InputFormat = None,
    encoding: Encoding = None,
    sheet: Sheet = None,
) -> None:
    """Fit word vectors on your own texts."""
    from kdist.cli.texts import TextReader
    from kdist.cli.writers import protect_inputs
    from kdist.text.fit import fit_vectors
    from kdist.text.vectors.formats import check_writable

    protect_inputs(files, output)
    check_writable(output)  # before the long part
    blocks = TextReader(per, column, None, input_format, encoding, sheet=sheet).read_blocks(files)
    texts = (text for block in blocks for text in block["text"])
    vectors = fit_vectors(
        texts, method, dim, min_count=min_count, seed=seed, progress=sys.stderr.isatty()
    )
    vectors.save(output)
    print_message(f"{len(vectors):,} words in {vectors.dim} dimensions written to {output}")
