r"""Score distances between texts against people's judgements, and at retrieval.

    python -m benchmarks.similarity stsb-en-dev.csv stsb-de-dev.csv --stories duc2001.jsonl \
        --intents banking77-test.csv banking77-train.csv

A CSV file has two sentences and a score in each row, and its language in its name.
"""

import argparse
import csv
import json
import re
from functools import cache
from pathlib import Path

import numpy as np
from scipy.spatial.distance import cdist

from benchmarks.harness import add_peer_path, call_in_fresh_process
from kdist import text


def read_pairs(path):
    with open(path, encoding="utf-8", newline="") as file:
        first, second, scores = zip(*csv.reader(file), strict=True)
    return list(first), list(second), np.array(scores, float)


def compute_tfidf(texts, **options):
    from sklearn.feature_extraction.text import TfidfVectorizer

    return TfidfVectorizer(**options).fit_transform(texts)


def compute_tfidf_cosines(first, second, **options):
    matrix = compute_tfidf(first + second, **options)
    return np.asarray(matrix[: len(first)].multiply(matrix[len(first) :]).sum(axis=1)).ravel()


@cache
def load_model2vec(language="en"):
    add_peer_path()
    from model2vec import StaticModel

    name = "potion-base-8M" if language == "en" else "potion-multilingual-128M"
    return StaticModel.from_pretrained(f"minishlab/{name}", force_download=False)


def embed_by_model2vec(texts, language="en"):
    model = load_model2vec() if language == "en" else load_model2vec(language)
    return model.encode(texts, max_length=None, normalize=True)


def compute_model2vec_cosines(first, second, language="en"):
    return np.vecdot(*(embed_by_model2vec(texts, language) for texts in (first, second)))


def split_words(sentence):
    return re.findall(r"\w+", sentence.lower())


def compute_transport_cost(x, y):
    """The cost of the cheapest transport between two sentences' unit vectors."""
    import ot

    return ot.emd2([], [], cdist(x, y)) if len(x) and len(y) else np.inf


@cache  # so that repeated calls time the distances alone
def embed_vocabulary(texts):
    words = sorted({word for item in texts for word in split_words(item)})
    return dict(zip(words, text.load_vectors().embed(words).points, strict=True))


def compute_transport_costs(first, second):
    vectors = embed_vocabulary((*first, *second))
    left, right = (
        [[vectors[w] for w in split_words(item)] for item in side] for side in (first, second)
    )
    return np.array(list(map(compute_transport_cost, left, right, strict=True)))


def compute_similarities(first, second, language):
    def by_kdist(*vectors, **options):
        return -text.paired_distances(first, second, *vectors, language=language, **options)

    grams = {"analyzer": "char_wb", "ngram_range": (1, 2) if language == "zh" else (3, 4)}
    yield "kdist", by_kdist()
    yield "kdist, `normalize=False`", by_kdist(normalize=False)
    yield "Model2Vec", call_in_fresh_process(compute_model2vec_cosines, first, second, language)
    yield "TF-IDF of characters", compute_tfidf_cosines(first, second, sublinear_tf=True, **grams)
    if language == "en":
        yield "TF-IDF of words", compute_tfidf_cosines(first, second, sublinear_tf=True)
        yield "kdist, `minilm`", by_kdist("minilm")
        yield "Word mover's distance, by POT", -compute_transport_costs(first, second)
        yield "kdist, `minilm-contextual`", by_kdist("minilm-contextual")


def print_correlations(paths):
    from scipy.stats import spearmanr

    languages, rows = [path.stem.split("-")[1] for path in paths], {}
    for path, language in zip(paths, languages, strict=True):
        first, second, scores = read_pairs(path)
        for name, values in compute_similarities(first, second, language):
            correlation = spearmanr(np.nan_to_num(values, nan=-np.inf), scores)[0]
            rows.setdefault(name, {})[language] = f"{100 * correlation:.1f}"
    print(f"| | {' | '.join(languages)} |\n|---{'|--:' * len(languages)}|")
    for name, row in rows.items():
        print(f"| {name} | {' | '.join(row.get(language, '') for language in languages)} |")


def compute_scores(queries, corpus):
    """Yield each method's name, and its similarity of each query to each text."""
    yield "kdist", -np.nan_to_num(text.distances(queries, corpus), nan=np.inf)
    features = {
        "kdist, `embed_texts`": text.embed_texts(queries + corpus),
        "Model2Vec": call_in_fresh_process(embed_by_model2vec, queries + corpus),
        "TF-IDF, sublinear": compute_tfidf(queries + corpus, sublinear_tf=True),
    }
    for name, matrix in features.items():
        product = matrix[: len(queries)] @ matrix[len(queries) :].T
        yield name, product if isinstance(product, np.ndarray) else product.toarray()


def print_story_ranks(path):
    import sentencex

    with path.open(encoding="utf-8") as file:
        stories = [story for line in file if (story := json.loads(line)["text"].strip())]
    firsts = [sentencex.segment("en", story)[0] for story in stories]
    rests = [story[len(first) :] for story, first in zip(stories, firsts, strict=True)]
    print("\n| | Found first, % | Mean reciprocal rank, % |\n|---|--:|--:|")
    for name, matrix in compute_scores(firsts, rests):
        ranks = (matrix >= matrix.diagonal()[:, None]).sum(axis=1)
        print(f"| {name} | {100 * np.mean(ranks == 1):.1f} | {100 * np.mean(1 / ranks):.1f} |")


def read_labelled_texts(path):
    with open(path, encoding="utf-8", newline="") as file:
        texts, labels = zip(*list(csv.reader(file))[1:], strict=True)
    return list(texts), np.array(labels)


def print_precisions(*paths):
    (queries, expected), (corpus, labels) = map(read_labelled_texts, paths)
    exact = text.similar(queries, corpus, k=10).indices
    print("\n| | P@1 | P@10 | kdist's 10 nearest among its 100, % |\n|---|--:|--:|--:|")
    for name, matrix in compute_scores(queries, corpus):
        best = np.argsort(-matrix, kind="stable")[:, :100]
        is_hit = labels[best[:, :10]] == expected[:, None]
        shares = is_hit[:, 0], is_hit, (exact[..., None] == best[:, None]).any(axis=2)
        print(f"| {name} | {' | '.join(f'{100 * share.mean():.1f}' for share in shares)} |")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("files", nargs="+", type=Path)
    parser.add_argument("--stories", type=Path, help="JSON lines with a `text` field")
    parser.add_argument("--intents", nargs=2, type=Path, help="CSV files of queries and a corpus")
    options = parser.parse_args()
    print_correlations(options.files)
    if options.stories:
        print_story_ranks(options.stories)
    if options.intents:
        print_precisions(*options.intents)
