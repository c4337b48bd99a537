"""Fitting word vectors on a corpus. Each method maps a `Corpus` to one vector a word."""

from kdist.text.fit.methods import fit_vectors

__all__ = ["fit_vectors"]
