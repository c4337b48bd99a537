"""From strings to keywords, in Python and through the command line.

The abstracts are generated, unless $KDIST_TEXTS names a JSON lines file with a `text` field.
So are the pairs, unless $KDIST_PAIRS names a CSV file of the STS Benchmark.
"""

import json
import os
import re
import subprocess
import sys
import tempfile
from functools import cache
from itertools import combinations, cycle, islice
from pathlib import Path

import numpy as np
from Stemmer import Stemmer

from benchmarks import data
from benchmarks.harness import Entry, job
from benchmarks.keyword_peers import rank_by_yake
from benchmarks.similarity import (
    compute_model2vec_cosines,
    compute_tfidf_cosines,
    compute_transport_costs,
    load_model2vec,
    read_pairs,
)
from kdist import text

KDIST = ("kdist:select", "kdist.text:keywords", "kdist.text:distances")
WORD = re.compile(r"\w+(?:[-']\w+|\.\d+)*")
STEMMER = Stemmer("english")
COMMAND = (Path(sys.executable).with_name("kdist"), "keywords")


def create_abstracts(count):
    """Six sentences of about 21 words by Zipf's law, a third of them repeats within the text."""
    if path := os.environ.get("KDIST_TEXTS"):
        with open(path, encoding="utf-8") as file:
            return list(islice(cycle(json.loads(line)["text"] for line in file), int(count)))
    rng = np.random.default_rng(0)
    words = np.array([word for word in data.load_glove()[0][:30_000] if word.isalpha()], object)
    frequency = 1 / np.arange(2, len(words) + 2)
    drawn = rng.choice(words, (int(count), 126), p=frequency / frequency.sum())
    positions = np.where(
        rng.random(drawn.shape) < 1 / 3, rng.integers(0, 126, drawn.shape), range(126)
    )
    return [
        " ".join(" ".join(part).capitalize() + "." for part in np.split(row, np.sort(cuts)))
        for row, cuts in zip(
            np.take_along_axis(drawn, positions, axis=1),
            np.arange(21, 126, 21) + rng.integers(-7, 8, (int(count), 5)),
            strict=True,
        )
    ]


def rank_by_tfidf(texts):
    from sklearn.feature_extraction.text import TfidfVectorizer

    vectorizer = TfidfVectorizer(stop_words="english")
    matrix, names = vectorizer.fit_transform(texts), vectorizer.get_feature_names_out()
    return [
        names[matrix.indices[start:stop][np.argsort(-matrix.data[start:stop])[:10]]].tolist()
        for start, stop in zip(matrix.indptr[:-1], matrix.indptr[1:], strict=True)
    ]


@job(
    "Top 10 words of 10,000 abstracts",
    unit="texts",
    targets={"scikit-learn TF-IDF": 1.1, "YAKE": 100},
    tolerance=None,
)
def keywords(scale):
    texts = create_abstracts(10_000 * scale)
    few = texts[:200]
    return {
        "kdist": Entry(lambda: text.keywords(texts, k=10), len(texts), imports=KDIST),
        "scikit-learn TF-IDF": Entry(
            lambda: rank_by_tfidf(texts), len(texts), imports=("sklearn.feature_extraction.text",)
        ),
        "YAKE": Entry(lambda: rank_by_yake(few, 10, False), len(few), imports=("yake",)),
    }


@job("Top 10 words, one abstract a call", unit="texts", targets={"YAKE": 2}, tolerance=None)
def keyword_calls(scale):
    texts = create_abstracts(200 * scale)
    return {
        "kdist": Entry(
            lambda: [text.keywords(one, k=10) for one in texts], len(texts), imports=KDIST
        ),
        "YAKE": Entry(lambda: rank_by_yake(texts, 10, False), len(texts), imports=("yake",)),
    }


@job("Top 10 phrases of 10,000 abstracts", unit="texts", targets={"YAKE": 30}, tolerance=None)
def keyphrases(scale):
    texts = create_abstracts(10_000 * scale)
    few = texts[:200]
    return {
        "kdist": Entry(lambda: text.keywords(texts, k=10, phrases=True), len(texts), imports=KDIST),
        "YAKE": Entry(lambda: rank_by_yake(few, 10, True), len(few), imports=("yake",)),
    }


@job("Top 10 of one text of 200,000 words", unit="words", tolerance=None)
def book(scale):
    whole = " ".join(create_abstracts(1_600 * scale))
    size = len(whole.split())
    return {
        "kdist": Entry(lambda: text.keywords(whole, k=10), size, imports=KDIST),
        "YAKE": Entry(lambda: rank_by_yake([whole], 10, False), size, imports=("yake",)),
    }


def extract_with_numpy(lines):
    """Rarity weights and the exact best three, a line at a time. It remembers each word."""
    records = []
    for line in lines:
        terms = {}
        for known in filter(None, map(look_up_word, WORD.findall(line.lower()))):
            word, stem, point, rarity = known
            terms.setdefault(stem, [word, point, 0])[2] += rarity
        record = {"words": [], "scores": [], "distance": None}
        if terms:
            words, points, weights = zip(*terms.values(), strict=True)
            x, a, every = (
                np.array(points),
                np.array(weights) / sum(weights),
                list_subsets(len(words)),
            )
            h, k = 1 - np.exp((x @ x.T - 1) / 0.3**2), len(every)
            potential = h @ a
            among = sum(h[first, second] for first, second in combinations(every, 2))
            costs = potential[every].sum(axis=0) / k - among / k**2
            best = every[:, costs.argmin()]
            record = {
                "words": [words[i] for i in best],
                "scores": np.bincount(h[best].argmin(axis=0), a, k).tolist(),
                "distance": max(costs.min() - a @ potential / 2, 0) ** 0.5,
            }
        records.append(json.dumps(record))
    return records


@cache
def look_up_word(word):
    word = word.removesuffix("'s")
    if word in text.stop_list("en") or len(word) < 2 or not any(map(str.isalpha, word)):
        return None
    [point], [rank], _ = text.load_vectors().embed([word])
    return word, STEMMER.stemWord(word), point, float(np.log(2 + rank))


@cache
def list_subsets(size):
    return np.array(list(combinations(range(size), min(size, 3)))).T


def measure_peak_memory(command):
    """Run a command to its end, and return the MiB that it took."""
    process = subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    process.returncode = os.waitstatus_to_exitcode(status)
    if process.returncode:
        raise subprocess.CalledProcessError(process.returncode, command)
    return usage.ru_maxrss / 1024


@job("kdist keywords on a million one-sentence lines", unit="lines", targets={"NumPy loop": 5})
def keyword_lines(scale):
    sentences = re.split(r"(?<=[a-z]{3}\.) (?=[A-Z])|\n(?!\t)", "\n".join(create_abstracts(20_000)))
    lines = list(islice(cycle(" ".join(each.split()) for each in sentences), int(1e6 * scale)))
    few = lines[:20_000]

    @cache
    def directory():
        scratch = tempfile.TemporaryDirectory()
        Path(scratch.name, "lines.txt").write_text("\n".join(lines), encoding="utf-8")
        return scratch

    def run():
        source, output = (Path(directory().name, name) for name in ("lines.txt", "out.jsonl"))
        return measure_peak_memory([*COMMAND, source, "-o", output]), output

    return {
        "kdist": Entry(
            run, len(lines), score=lambda answer: f"the command took {answer[0]:.0f} MiB"
        ),
        "NumPy loop": Entry(
            lambda: extract_with_numpy(few), len(few), score=lambda _: "simpler weights"
        ),
    }


@job(
    "Distances of 100,000 pairs of sentences, from strings",
    unit="pairs",
    targets={"scikit-learn TF-IDF": 2, "POT, word mover's": 100},
    tolerance=None,
)
def text_pairs(scale):
    count = int(100_000 * scale)
    if path := os.environ.get("KDIST_PAIRS"):
        first, second = (list(islice(cycle(item), count)) for item in read_pairs(path)[:2])
        second = [
            item.removesuffix(".") + f" {i // 1500}." for i, item in enumerate(second)
        ]  # no repeats
    else:
        words = " ".join(create_abstracts(count // 5)).split()
        first, second = (
            [" ".join(words[i : i + 12]) for i in range(item, 24 * count, 24)] for item in (0, 12)
        )

    return {
        "kdist": Entry(lambda: text.paired_distances(first, second), count, imports=KDIST),
        "scikit-learn TF-IDF": Entry(
            lambda: compute_tfidf_cosines(first, second),
            count,
            imports=("sklearn.feature_extraction.text",),
        ),
        "Model2Vec": Entry(
            lambda: compute_model2vec_cosines(first, second), count, setup=load_model2vec
        ),
        "POT, word mover's": Entry(
            lambda: compute_transport_costs(first[:1000], second[:1000]),
            1000,
            imports=("ot",),
        ),
    }


@job("One sentence, whole process", unit="runs", targets={"import jax": 1 / 2.5}, tolerance=None)
def keyword_start(scale):
    def run(*command):
        sentence = b"Blood donors are scarce in winter, so the blood bank thanks every donor."
        return lambda: subprocess.run(command, input=sentence, capture_output=True, check=True)

    return {
        "kdist": Entry(run(*COMMAND, "-")),
        "import jax": Entry(run(sys.executable, "-c", "import jax")),
    }
