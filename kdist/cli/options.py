"""Arguments and options that several commands share."""

from pathlib import Path
from typing import Annotated, Literal

from typer import Argument, Option

InputKind = Literal["text", "csv", "tsv", "jsonl", "parquet", "xlsx"]
OutputKind = Literal["table", "jsonl", "csv"]
Unit = Literal["line", "sentence", "paragraph", "file"]

Files = Annotated[
    list[Path],
    Argument(help="Text, CSV, TSV, JSONL, Parquet or Excel files, or gzipped; - is stdin."),
]
Column = Annotated[
    str | None, Option(help="The column of texts. Default: 'text', or the only one of strings.")
]
Id = Annotated[str | None, Option("--id", help="A column to copy into the output as 'id'.")]
Per = Annotated[Unit, Option(help="What counts as one text in a text file.")]
InputFormat = Annotated[InputKind | None, Option(help="Default: by the file's extension, or text.")]
Encoding = Annotated[
    str | None, Option(help="Such as cp1252. Default: UTF-8, or what a byte-order mark says.")
]
Sheet = Annotated[str | None, Option(help="The sheet of a workbook. Default: the first visible.")]
FORMAT_HELP = "Default: by the output's extension, or table."
Format = Annotated[OutputKind | None, Option("--format", help=FORMAT_HELP)]
Output = Annotated[
    Path | None, Option("--output", "-o", help="A file to write, replaced only on success.")
]
VectorsName = Annotated[
    str | None,
    Option("--vectors", help="A name, a model or a file. Default: potion, or potion-multilingual."),
]
Language = Annotated[str, Option(help="The language of the stop words and stems, such as de.")]
Normalize = Annotated[
    bool,
    Option(
        help="Measure the angle between all the words, or the thesis's d between content words."
    ),
]
StopWords = Annotated[
    Path | None, Option(help="A file of stop words, one a line, to use instead of the language's.")
]
