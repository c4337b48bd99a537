"""Score keyword extractors on labelled texts: JSON lines with `text` and `keyphrases`.

    python -m benchmarks.quality inspec.jsonl kdd.jsonl

Scores are means over the documents of a file, then over files. docs/quality.md defines them.
"""

import argparse
import json
import re
from functools import partial
from itertools import combinations
from pathlib import Path

import jax.numpy as jnp
import numpy as np
from sklearn.feature_extraction.text import ENGLISH_STOP_WORDS
from Stemmer import Stemmer

import kdist
from benchmarks.data import load_glove
from benchmarks.keyword_peers import rank_by_counts, rank_by_keybert, rank_by_yake
from kdist.text import Vectors, keywords

COLUMNS = ("Word P@3", "Word F1@10", "Phrase F1@10", "Alike words", "Nested phrases")
_PORTER = Stemmer("porter")


def split_words(text):
    return re.findall(r"[^\W_]+", text.lower())


def stem_text(text):
    return tuple(_PORTER.stemWords(split_words(text)))


def read_documents(path):
    with path.open(encoding="utf-8") as file:
        return [json.loads(line) for line in file if line.strip()]


def get_word_labels(keyphrases):
    labelled = [
        word for word in split_words(" ".join(keyphrases)) if word not in ENGLISH_STOP_WORDS
    ]
    return set(_PORTER.stemWords(labelled))


def count_word_hits(predicted, keyphrases, k):
    """Hits among the first k distinct stems, and the number of labels."""
    labels = get_word_labels(keyphrases)
    guesses = list(dict.fromkeys(stem_text(" ".join(predicted))))[:k]
    return len(labels.intersection(guesses)), len(labels)


def count_phrase_hits(predicted, keyphrases):
    labels = set(map(stem_text, keyphrases))
    guesses = list(dict.fromkeys(map(stem_text, predicted)))[:10]
    return len(labels.intersection(guesses)), len(labels)


def compute_f1(hits, labels):
    return 2 * hits / (10 + labels)


def measure_similar_words(words, vectors):
    """The share of the words whose cosine with an earlier one is over 0.75."""
    points = vectors.embed(words).points
    points = points / np.linalg.norm(points, axis=1, keepdims=True)
    return (np.tril(points @ points.T, -1) > 0.75).any(axis=1).sum() / max(len(words), 1)


def measure_nested_phrases(phrases):
    """The share of the phrases that contain an earlier one or lie inside it."""
    spelt = [f" {' '.join(stem_text(phrase))} " for phrase in phrases]
    pairs = combinations(range(len(spelt)), 2)
    return len({j for i, j in pairs if spelt[i] in spelt[j] or spelt[j] in spelt[i]}) / max(
        len(spelt), 1
    )


def score_extractor(extract, documents, judge=None):
    """The mean of each column over the documents, in per cent."""
    texts, labels = zip(*((each["text"], each["keyphrases"]) for each in documents), strict=True)
    calls = extract(texts, 3, False), extract(texts, 10, False), extract(texts, 10, True)
    rows = [
        (
            count_word_hits(three, keyphrases, 3)[0] / 3,
            compute_f1(*count_word_hits(ten, keyphrases, 10)),
            compute_f1(*count_phrase_hits(phrases, keyphrases)),
            measure_similar_words(ten[:10], judge) if judge else np.nan,
            measure_nested_phrases(phrases[:10]),
        )
        for keyphrases, three, ten, phrases in zip(labels, *calls, strict=True)
    ]
    return 100 * np.mean(rows, axis=0)


def rank_with_padding(rank, texts, k, phrases):
    """A longer ranking, so that a peer loses no place to two forms of one word."""
    return rank(texts, 3 * k, phrases)


def rank_by_kdist(texts, k, phrases, **options):
    return [result.words for result in keywords(texts, k=k, phrases=phrases, **options)]


def compute_discrete_kernel(x, y):
    """The kernel that knows only whether two words are the same."""
    return jnp.any(x != y).astype(x.dtype)


def list_extractors(glove_vectors, keybert_python):
    variants = {
        "kdist": {},
        "kdist, all terms": {"max_terms": 100_000},
        "kdist, 0/1 kernel": {"kernel": compute_discrete_kernel},
        "kdist, Energy()": {"kernel": kdist.Energy()},
        "kdist, GloVe 50d": {"vectors": glove_vectors},
        "kdist, minilm-contextual": {"vectors": "minilm-contextual"},
        **{f"kdist, {name} weights": {"weights": name} for name in ("equal", "tfidf")},
        **{
            f"kdist, method {name}": {"method": name}
            for name in ("mean", "kmeans", "geodesic-kmeans", "project", "context")
        },
        "kdist, thesis preset": {"preset": "thesis", "vectors": glove_vectors},
    }
    peers = {
        "Word counts": rank_by_counts,
        "TF-IDF": partial(rank_by_counts, idf=True),
        "YAKE": rank_by_yake,
    }
    if keybert_python:
        peers["KeyBERT"] = partial(rank_by_keybert, keybert_python)
    return {
        **{name: partial(rank_with_padding, peer) for name, peer in peers.items()},
        **{name: partial(rank_by_kdist, **options) for name, options in variants.items()},
    }


def main(args=None):
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("files", nargs="+", type=Path)
    parser.add_argument("--start", type=int, default=0, help="the first document of each file")
    parser.add_argument("--stop", type=int, default=500, help="the document to stop before")
    parser.add_argument("--untitled", action="store_true", help="drop each text's first line")
    parser.add_argument("--only", default="", metavar="REGEX", help="the extractors to score")
    parser.add_argument("--keybert", metavar="PYTHON", help="an interpreter that has KeyBERT")
    options = parser.parse_args(args)

    collections = []
    for path in options.files:
        documents = read_documents(path)
        for document in documents if options.untitled else ():
            document["text"] = document["text"].split("\n", 1)[-1]
        collections.append(documents[options.start : options.stop])
        if not collections[-1]:
            parser.error(f"{path} has no documents from {options.start} to {options.stop}")

    judge = Vectors(*load_glove())
    print("| Extractor |", " | ".join(COLUMNS), "|\n|---|" + "--:|" * len(COLUMNS))
    for name, extract in list_extractors(judge, options.keybert).items():
        if re.search(options.only, name):
            means = np.mean(
                [score_extractor(extract, documents, judge) for documents in collections], axis=0
            )
            print(f"| {name} |", " | ".join(f"{mean:.1f}" for mean in means), "|", flush=True)


if __name__ == "__main__":
    main()
