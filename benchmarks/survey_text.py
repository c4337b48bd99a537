"""Time every text function and every command on 20, 1,000 and 10,000 rows.

Each cell is `steady ms (first call, s)`. A command's first run has no compiled code in its cache.
"""

import argparse
import os
import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path

import jax
import polars as pl

from benchmarks import data
from benchmarks.jobs.text import create_abstracts
from benchmarks.survey import format_times, time_calls
from kdist import text
from kdist.sklearn import DistanceTransformer, TextVectorizer

SIZES = (20, 1_000, 10_000)
FUNCTIONS = {
    "keywords": text.keywords,
    "keywords, k = 50": partial(text.keywords, k=50),
    "keywords, phrases": partial(text.keywords, phrases=True),
    "keywords, method project": partial(text.keywords, method="project"),
    "paired_distances": lambda texts: text.paired_distances(texts, texts[::-1]),
    "distances": text.distances,
    "similar": text.similar,
    "duplicates": partial(text.duplicates, threshold=0.5),
    "Index and 20 queries": lambda texts: text.Index(texts).search(texts[:20]),
    "TextVectorizer": lambda texts: TextVectorizer().fit_transform(texts),
    "DistanceTransformer": lambda texts: DistanceTransformer().fit_transform(texts),
    "keywords and html_report": lambda texts: text.html_report(texts, text.keywords(texts)),
}
COMMANDS = (
    "keywords texts.jsonl",
    "similar texts.jsonl",
    "score texts.jsonl --columns text other",
    "index texts.jsonl -o index",
    "fit texts.jsonl --dim 10 -o out.vec",
    "compare x.csv y.csv",
    "compress x.csv -k 10",
    "compress x.csv -k 10 --select",
)


def measure_function(name, size):
    jax.clear_caches()
    return format_times(*time_calls(partial(FUNCTIONS[name], create_abstracts(size))))


def measure_command(command, size):
    with tempfile.TemporaryDirectory() as directory:
        texts = create_abstracts(size)
        frame = pl.DataFrame({"text": texts, "other": texts[::-1]})
        frame.write_ndjson(Path(directory, "texts.jsonl"))
        for name, points in zip("xy", data.draw_gaussian_samples(size, 10), strict=True):
            pl.DataFrame(points).write_csv(Path(directory, f"{name}.csv"))
        words = [Path(sys.executable).with_name("kdist"), *command.split()]
        settings = os.environ | {"JAX_COMPILATION_CACHE_DIR": str(Path(directory, "compiled"))}
        return format_times(
            *time_calls(
                partial(
                    subprocess.run,
                    words,
                    cwd=directory,
                    env=settings,
                    capture_output=True,
                    check=True,
                )
            )
        )


def main():
    parser = argparse.ArgumentParser("python -m benchmarks.survey_text", description=__doc__)
    parser.add_argument("rows", nargs="*", default=[""], help="the starts of their names")
    prefixes = tuple(parser.parse_args().rows)
    text.load_vectors()
    rows = {name: partial(measure_function, name) for name in FUNCTIONS}
    rows |= {f"kdist {command}": partial(measure_command, command) for command in COMMANDS}
    print(f"| | {' | '.join(f'{size:,}' for size in SIZES)} |\n|---{'|--:' * len(SIZES)}|")
    for name, cell in rows.items():
        if name.startswith(prefixes):
            print(f"| {name} | {' | '.join(map(cell, SIZES))} |", flush=True)


if __name__ == "__main__":
    main()
