"""Other keyword extractors, each as `extract(texts, k, phrases) -> a list of strings a text`.

KeyBERT brings gigabytes of its own, so it runs this file in whichever environment has it.
"""

import json
import re
import subprocess
import sys
from collections import Counter
from functools import cache
from math import log

from sklearn.feature_extraction.text import ENGLISH_STOP_WORDS, CountVectorizer, TfidfVectorizer


def find_runs(text):
    """Runs of up to three words between stop words and punctuation."""
    result, run = [], []
    for piece in [*re.findall(r"\w+(?:-\w+)*|[^\w ]", text.lower()), "."]:
        if re.match(r"[^\W\d_]\w", piece) and piece not in ENGLISH_STOP_WORDS:
            run.append(piece)
            continue
        if 0 < len(run) <= 3:
            result.append(" ".join(run))
        run = []
    return result


def find_content_words(text):
    words = re.findall(r"[^\W\d_][^\W_]+", text.lower())
    return [word for word in words if word not in ENGLISH_STOP_WORDS]


def rank_by_counts(texts, k, phrases, idf=False):
    """Stemmed counts, or scikit-learn's TF-IDF. A phrase scores the sum of its words."""
    from Stemmer import Stemmer

    stem = cache(Stemmer("porter").stemWord)
    counts = [Counter(map(stem, find_content_words(text))) for text in texts]
    frequency = Counter(word for count in counts for word in count)
    results = []
    for text, count in zip(texts, counts, strict=True):
        weight = {
            s: n * (1 + idf * log((1 + len(texts)) / (1 + frequency[s]))) for s, n in count.items()
        }
        forms = {}
        for term in find_runs(text) if phrases else find_content_words(text):
            forms.setdefault(tuple(map(stem, find_content_words(term))), term)
        best = sorted(forms, key=lambda stems: -sum(weight.get(s, 0) for s in stems))
        results.append([forms[stems] for stems in best[:k]])
    return results


def rank_runs_by_tfidf(texts, k, phrases):
    """scikit-learn's TF-IDF, in which each run is a term of its own."""
    if not phrases:
        return rank_by_counts(texts, k, False, idf=True)
    vectorizer = TfidfVectorizer(analyzer=find_runs)
    matrix, names = vectorizer.fit_transform(texts), vectorizer.get_feature_names_out()
    return [names[row.indices[(-row.data).argsort(kind="stable")[:k]]].tolist() for row in matrix]


def rank_by_yake(texts, k, phrases):
    import yake

    extractor = yake.KeywordExtractor(n=3 if phrases else 1, top=k)
    return [[word for word, _ in extractor.extract_keywords(text)] for text in texts]


def rank_by_keybert(python, texts, k, phrases):
    return [ranked[:k] for ranked in _run_keybert(python, tuple(texts), phrases)]


@cache
def _run_keybert(python, texts, phrases):
    request = json.dumps([texts, phrases])
    return json.loads(subprocess.check_output([python, __file__], input=request, text=True))


if __name__ == "__main__":
    from keybert import KeyBERT

    texts, phrases = json.load(sys.stdin)
    # Given the runs as candidates, it finds far more labelled phrases than from its own n-grams.
    vectorizer = CountVectorizer(analyzer=find_runs) if phrases else None
    result = KeyBERT("all-MiniLM-L6-v2").extract_keywords(texts, top_n=30, vectorizer=vectorizer)
    json.dump([[word for word, _ in ranked] for ranked in result], sys.stdout)
