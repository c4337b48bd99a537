"""The names that options take. The command line reads them without loading JAX."""

from typing import Literal, get_args

SelectMethod = Literal["auto", "exact", "swap", "greedy"]
SignificanceMethod = Literal["auto", "exact", "estimate"]
KeywordMethod = Literal["subset", "mean", "kmeans", "geodesic-kmeans", "project", "context"]
FitMethod = Literal["glove", "word2vec", "lsa", "plsi", "lda", "moments"]
Preset = Literal["default", "thesis"]
Weighting = Literal["default", "equal", "rarity", "sublinear", "inverse-frequency", "tfidf"]
Pool = Literal["text", "input", "vocabulary"]


def check_choice(name: str, value: object, choices: object) -> None:
    """Refuse a value that is not among the choices."""
    if value not in get_args(choices):
        raise ValueError(f"{name} must be one of {', '.join(get_args(choices))}; got {value!r}")
