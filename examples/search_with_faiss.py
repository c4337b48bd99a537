"""Keep a corpus in a vector database, and rerank its best matches by the exact distance.

It needs `pip install faiss-cpu`. Any database with inner-product search will do.
"""

from pathlib import Path

import faiss
import numpy as np

from kdist import text

corpus = (Path(__file__).parent / "sample.txt").read_text().splitlines()
vectors = text.embed_texts(corpus)
database = faiss.IndexFlatIP(vectors.shape[1])
database.add(vectors)


def search(query, k, candidate_count=100):
    """Return the indices and distances of the k nearest texts."""
    [candidates] = database.search(text.embed_texts(query), min(candidate_count, len(corpus)))[1]
    [distances] = text.distances(query, [corpus[index] for index in candidates])
    order = np.argsort(distances)[:k]
    return candidates[order], distances[order]


for index, distance in zip(*search("Who gives blood?", k=3), strict=True):
    print(f"{distance:.3f}  {corpus[index]}")
