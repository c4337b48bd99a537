"""Time the loading and fitting of word vectors, and score the vectors.

    python -m benchmarks.vectors CORPUS NEWS [load] [fit] [fit-large] [quality]

Both files are JSON lines with `text`; CORPUS also has `keyphrases`. Each timing has a fresh process
and leaves out imports, so a first call includes compilation.
"""

import argparse
import json
import os
import random
import resource
import sys
import tempfile
import time
from functools import partial
from pathlib import Path

from benchmarks.harness import call_in_fresh_process

DIM = 100
METHODS = ("glove", "word2vec", "lsa", "plsi", "lda", "moments")


def time_call(call):
    start = time.perf_counter()
    call()
    return f"{time.perf_counter() - start:.2f}"


def get_peak_mib():
    unit = 1 if sys.platform == "darwin" else 1024
    return f"{resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit / 2**20:.0f}"


def print_table(header, rows):
    print("\n|", " | ".join(header), "|\n|---|" + "--:|" * (len(header) - 1))
    for row in rows:
        print("|", " | ".join(row), "|", flush=True)


def read_documents(corpus):
    with corpus.open(encoding="utf-8") as file:
        return [json.loads(line) for line in file if line.strip()]


def write_glove(path):
    from benchmarks.data import load_glove
    from kdist.text import Vectors

    Vectors(*load_glove()).save(path)


def time_load(path):
    from kdist.text import load_vectors

    os.environ["KDIST_CACHE"] = os.path.dirname(path)
    return time_call(partial(load_vectors, path))


def print_load_times(options):
    def row(name):
        path = os.path.join(directory, name)
        call_in_fresh_process(write_glove, path)
        return name, *(call_in_fresh_process(time_load, path) for _ in range(2))

    with tempfile.TemporaryDirectory() as directory:
        header = "GloVe 400,000 × 50", "First run, s", "Later runs, s"
        print_table(header, map(row, ["glove.txt", "glove.bin"]))


def time_fit(method, corpus, copies):
    import sklearn.decomposition  # noqa: F401

    from kdist.text import fit_vectors

    texts = [document["text"] for document in read_documents(corpus)]
    # Plain copies would add no new pairs of words, and so flatter GloVe.
    shuffle = random.Random(0).sample
    texts += [" ".join(shuffle(w, len(w))) for w in map(str.split, texts * (copies - 1))]
    call = partial(fit_vectors, texts, method, DIM)
    return method, time_call(call), *([time_call(call)] if copies == 1 else []), get_peak_mib()


def print_fit_times(options, copies=1):
    header = f"Corpus × {copies}", "First call, s", *["Second call, s"] * (copies == 1), "Peak, MiB"
    print_table(
        header, (call_in_fresh_process(time_fit, each, options.corpus, copies) for each in METHODS)
    )


def print_quality(options):
    """How often a text's nearest shares a keyphrase with it; and is of its kind, among news."""
    import numpy as np

    from benchmarks.data import load_glove
    from kdist.text import Vectors, distances, fit_vectors, load_vectors

    documents = read_documents(options.corpus)
    texts = [document["text"] for document in documents]
    labels = [{phrase.lower() for phrase in document["keyphrases"]} for document in documents[:500]]
    news = [item for document in read_documents(options.news) if (item := document["text"].strip())]
    mixed = news + texts[: len(news)]
    is_news = np.arange(len(mixed)) < len(news)

    def nearest(texts, vectors):
        result = distances(texts, vectors=vectors) + np.diag([np.inf] * len(texts))
        return np.nanargmin(result, axis=1)

    def row(name, vectors_for):
        pairs = enumerate(nearest(texts[: len(labels)], vectors_for(texts)))
        related = np.mean([bool(labels[i] & labels[j]) for i, j in pairs])
        same_kind = np.mean(is_news[nearest(mixed, vectors_for(mixed))] == is_news)
        return name, f"{100 * related:.1f}", f"{100 * same_kind:.1f}"

    sources = {
        "potion": lambda _: load_vectors("potion"),
        "minilm": lambda _: load_vectors("minilm"),
        "minilm-contextual": lambda _: load_vectors("minilm-contextual"),
        "glove.6B.50d": lambda _: Vectors(*load_glove()),
        **{f"fitted: {method}": partial(fit_vectors, method=method) for method in METHODS},
    }
    header = "Vectors", "Shares a keyphrase, %", "Is of the same kind, %"
    print_table(header, (row(*source) for source in sources.items()))


PARTS = {
    "load": print_load_times,
    "fit": print_fit_times,
    "fit-large": partial(print_fit_times, copies=10),
    "quality": print_quality,
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("corpus", type=Path)
    parser.add_argument("news", type=Path)
    parser.add_argument("parts", nargs="*", help=f"any of {', '.join(PARTS)}; by default all")
    options = parser.parse_args()
    if unknown := set(options.parts) - set(PARTS):
        parser.error(f"there is no part {unknown.pop()}")
    for part in options.parts or PARTS:
        PARTS[part](options)
