"""Word vectors: the table, its file formats, and where published ones come from."""

from kdist.text.vectors.load import NAMES, load_vectors
from kdist.text.vectors.table import Embedding, Vectors

__all__ = ["NAMES", "Embedding", "Vectors", "load_vectors"]
