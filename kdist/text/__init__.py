"""Keywords and distances for texts, each seen as a weighted set of word vectors.

The names in `__init__.pyi` load on first use, so the command line reads its options without JAX.
"""

from lazy_loader import attach_stub

__getattr__, __dir__, __all__ = attach_stub(__name__, __file__)
