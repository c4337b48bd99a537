"""Fit the default weights of keywords on labelled texts, and score each set as if it were unseen.

    python -m benchmarks.fit_keywords inspec.jsonl kdd.jsonl ... --write

The model is a logistic regression. Each set counts equally, and a document as it does in F1@10.
"""

import argparse
import json
from functools import cache, partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
from sklearn.linear_model import LogisticRegression

from benchmarks.keyword_peers import rank_by_counts, rank_runs_by_tfidf
from benchmarks.quality import (
    get_word_labels,
    rank_by_kdist,
    rank_with_padding,
    read_documents,
    score_extractor,
    stem_text,
)
from kdist.text.measures import features
from kdist.text.measures.terms import find_terms
from kdist.text.measures.texts import measure_texts
from kdist.text.measures.words import find_content_words
from kdist.text.settings import configure

PENALTY = 0.01
SHARED = [
    "intercept",
    "log length of the text",
    "log count",
    "log first position",
    "log rank of a single word",
    "before a content word",
    "before a determiner",
    "after a preposition",
    "after a subject or modal",
    "ends with a verb",
]
FOR_WORDS = ["log count × log length of the text", "after a content word"]
USED = {
    "words": SHARED + FOR_WORDS,
    "phrases": [name for name in features.FEATURES if name not in FOR_WORDS],
}


class Examples(NamedTuple):
    features: np.ndarray
    is_keyword: np.ndarray
    weight: np.ndarray


def label_examples(documents, unit, columns, words, start, end):
    """Label the terms from `start` to `end` of the words."""
    is_phrase, spelt = unit == "phrases", list(map(stem_text, words.vocabulary))
    labels = [
        set(map(stem_text, item)) if is_phrase else {(stem,) for stem in get_word_labels(item)}
        for item in (document["keyphrases"] for document in documents)
    ]
    text, word = words.text[start], words.word.tolist()
    spans = zip(text.tolist(), start.tolist(), end.tolist(), strict=True)
    hits = np.array(
        [sum(map(spelt.__getitem__, word[a : b + 1]), ()) in labels[i] for i, a, b in spans]
    )
    weight = 1 / (10 + np.array(list(map(len, labels))))[text]
    return Examples(np.column_stack(columns), hits, weight / weight[hits].sum())


def fit_regression(sets):
    x, y, weight = map(np.concatenate, zip(*sets, strict=True))
    model = LogisticRegression(alpha=PENALTY * len(sets), solver="newton-cholesky", tol=1e-6)
    model.fit(x.astype(float), y, weight)
    return model.coef_[0], model.intercept_[0]


def fit_weights(collections, names):
    """Fit on the named sets, and put the weights in use."""
    for unit, used in USED.items():
        slopes, intercept = fit_regression(
            [label_candidates(collections, name, unit) for name in names]
        )
        model = features.load_coefficients()[unit] = dict(
            zip(used, [intercept, *slopes], strict=True)
        )
        if unit == "words":  # it adds nothing to the evidence for phrases
            model["centrality"] = 0  # and is judged within the measures that the other weights give
            (slope, item), _ = fit_regression(
                [label_kept_words(collections[name]) for name in names]
            )
            model["centrality"] = item / slope
        model |= {name: round(float(value), 3) for name, value in model.items()}


class Collections(dict):
    __hash__ = object.__hash__


@cache
def label_candidates(collections, name, unit):
    documents = collections[name]
    words = find_content_words(
        [item["text"] for item in documents], configure(phrases=unit == "phrases")
    )
    evidence = features.Evidence(words, find_terms(words, unit == "phrases"), True)
    columns = [features.FEATURES[feature](evidence) for feature in USED[unit][1:]]
    return label_examples(documents, unit, columns, words, evidence.start, evidence.end)


def label_kept_words(documents):
    settings = configure(k=10)
    result = measure_texts([item["text"] for item in documents], settings)
    columns = (
        np.log(result.weight / (1 - result.weight)),
        features.compute_centrality(result.batch, settings.kernel),
    )
    return label_examples(documents, "words", columns, result.words, result.start, result.end)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("files", nargs="+", type=Path)
    parser.add_argument("--write", action="store_true", help="replace the package's weights")
    options = parser.parse_args()
    collections = Collections({path.stem: read_documents(path)[:500] for path in options.files})
    peers = [
        partial(rank_with_padding, f)
        for f in (partial(rank_by_counts, idf=True), rank_runs_by_tfidf)
    ]

    held_out = []
    for name, documents in collections.items():
        fit_weights(collections, [other for other in collections if other != name])
        held_out.append(score_extractor(rank_by_kdist, documents))
    fit_weights(collections, list(collections))
    item, *others = (
        [score_extractor(f, item) for item in collections.values()] for f in (rank_by_kdist, *peers)
    )
    table = np.array([held_out, item, np.max(others, axis=0)]).transpose(1, 0, 2)[..., :3]
    print("| Set | Fitted on the others | Fitted on all | The better TF-IDF |\n|---|--:|--:|--:|")
    for name, row in zip([*collections, "Mean"], [*table, table.mean(axis=0)], strict=True):
        print("|", " | ".join([name, *(" / ".join(f"{v:.1f}" for v in cell) for cell in row)]), "|")
    if options.write:
        text = json.dumps(features.load_coefficients(), indent=2, ensure_ascii=False)
        Path(features.__file__).with_name("fitted.json").write_text(f"{text}\n", encoding="utf-8")


if __name__ == "__main__":
    main()
