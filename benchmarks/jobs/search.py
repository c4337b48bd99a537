"""Search, deduplication and paired distances on short texts, beside the tools made for them."""

from functools import cache
from itertools import cycle
from tempfile import TemporaryDirectory

import numpy as np
from scipy.sparse import coo_array, csgraph, triu

from benchmarks.harness import Entry, job
from benchmarks.jobs.text import KDIST, create_abstracts
from benchmarks.similarity import (
    compute_model2vec_cosines,
    compute_tfidf,
    compute_tfidf_cosines,
    embed_by_model2vec,
    load_model2vec,
)
from kdist import text

TFIDF = ("sklearn.feature_extraction.text",)
THRESHOLD = 0.5
MIN_COSINE = 1 - THRESHOLD**2 / 2


def draw_sentences(count):
    """Return texts of 8 to 20 words, each joined from two random runs of the abstracts."""
    words, rng = " ".join(create_abstracts(2000)).split(), np.random.default_rng(0)
    starts = rng.integers(0, len(words) - 10, (int(count), 2))
    runs = np.stack([starts, starts + rng.integers(4, 11, starts.shape)], axis=2).tolist()
    return [" ".join(words[a:b] + words[c:d]) for (a, b), (c, d) in runs]


def draw_posts(count):
    """Return texts with handles, links, tags, emoji and typos. A fifth are reposts with edits."""
    rng, posts = np.random.default_rng(1), []
    sentences = draw_sentences(count)
    for index, sentence in enumerate(sentences):
        words = (sentences[rng.integers(index + 1)] if rng.random() < 0.2 else sentence).split()
        for position, kind in rng.integers(0, [len(words), 5], (3, 2)).tolist():
            word, number = words[position], rng.integers(10**6)
            edits = f"#{word}", word.upper(), f"{word}!!", word + word[-1] * 2, f"{word} 😂"
            words[position] = edits[kind]
        posts.append(" ".join([f"@user{number}", *words, f"https://t.example/{number:x}"]))
    return posts


def create_search_job(size):
    def build(scale):
        texts = draw_sentences(size * scale + 200)
        corpus, queries = texts[200:], cycle(texts[:200])

        def search_by_kdist():
            if not hasattr(text, "Index"):  # --release may name a checkout from before it
                return lambda query: text.similar(query, corpus, k=10)
            index = text.Index(corpus)
            return lambda query: index.search(query, k=10)

        def search_by_faiss():
            import faiss

            index = faiss.IndexFlatIP(256)
            index.add(embed_by_model2vec(corpus))
            return lambda query: index.search(embed_by_model2vec([query]), 10)

        def search_by_bm25s():
            import bm25s

            index, quiet = bm25s.BM25(), {"show_progress": False}
            index.index(bm25s.tokenize(corpus, **quiet), **quiet)
            return lambda query: index.retrieve(bm25s.tokenize(query, **quiet), k=10, **quiet)

        def create_entry(create_search):
            setup = cache(create_search)
            return Entry(lambda: setup()(next(queries)), setup=setup)

        return {
            "kdist": create_entry(search_by_kdist),
            "Model2Vec with flat FAISS": create_entry(search_by_faiss),
            "bm25s": create_entry(search_by_bm25s),
        }

    return build


for name, size in ("query", 25_000), ("query_million", 1_000_000):
    title = f"The 10 nearest of {size:,} texts to one query"
    job(title, name=name, unit="queries", tolerance=None)(create_search_job(size))


@job(
    "Open a saved index of a million texts",
    unit="texts",
    targets={"kdist, building it": 20},
    tolerance=None,
)
def open_index(scale):
    corpus, directory = draw_sentences(1e6 * scale), TemporaryDirectory()

    def save_index():
        text.Index(corpus).save(directory.name)

    return {
        "kdist": Entry(lambda: text.Index.load(directory.name), len(corpus), setup=save_index),
        "kdist, building it": Entry(lambda: text.Index(corpus), len(corpus), imports=KDIST),
    }


def group_by_tfidf(texts, chunk_size=1000):
    """Link the texts whose cosine reaches the threshold, from one triangle of sparse products."""
    matrix, edges = compute_tfidf(texts, dtype=np.float32), []
    for start in range(0, len(texts), chunk_size):
        product = matrix[start : start + chunk_size] @ matrix[start:].T
        product.data[product.data < MIN_COSINE] = 0
        product.eliminate_zeros()
        edges.append(np.stack(triu(product, 1).coords) + start)
    edges = np.hstack(edges)
    graph = coo_array((np.ones(edges.shape[1]), tuple(edges)), (len(texts),) * 2)
    return csgraph.connected_components(graph, directed=False)[1]


def deduplicate_by_semhash(texts):
    from semhash import SemHash

    return SemHash.from_records(texts).self_deduplicate(MIN_COSINE).selected


@job(
    "Group the duplicates among 45,000 posts",
    unit="texts",
    targets={"chunked TF-IDF": 2},
    tolerance=None,
)
def duplicates(scale):
    posts = draw_posts(45_000 * scale)

    def score_links(groups):
        matches = text.similar(posts[:5000], posts, k=10, threshold=THRESHOLD).indices
        is_link = (matches >= 0) & (matches != np.arange(len(matches))[:, None])
        share = (groups[matches] == groups[: len(matches), None])[is_link].mean()
        return f"{share:.2%} of {is_link.sum():,} exact links"

    return {
        "kdist": Entry(
            lambda: text.duplicates(posts, THRESHOLD), len(posts), imports=KDIST, score=score_links
        ),
        "chunked TF-IDF": Entry(lambda: group_by_tfidf(posts), len(posts), imports=TFIDF),
        "SemHash": Entry(lambda: deduplicate_by_semhash(posts), len(posts), setup=load_model2vec),
    }


@job(
    "Distances of 50,000 pairs of noisy posts",
    unit="pairs",
    targets={"scikit-learn TF-IDF": 1},
    tolerance=None,
)
def post_pairs(scale):
    posts = draw_posts(2 * int(50_000 * scale))
    pairs, count = (posts[::2], posts[1::2]), len(posts) // 2
    return {
        "kdist": Entry(lambda: text.paired_distances(*pairs), count, imports=KDIST),
        "scikit-learn TF-IDF": Entry(lambda: compute_tfidf_cosines(*pairs), count, imports=TFIDF),
        "Model2Vec": Entry(lambda: compute_model2vec_cosines(*pairs), count, setup=load_model2vec),
    }
