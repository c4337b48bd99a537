"""`keywords`: the few words or phrases whose measure is nearest to a text's."""

from collections.abc import Iterable
from typing import Any

from kdist._core.choices import KeywordMethod, Pool, Preset
from kdist._core.inputs import as_labels
from kdist.text.blocks import as_texts, split_into_blocks
from kdist.text.extraction.groups import extract_by_group
from kdist.text.extraction.pipeline import Extractor
from kdist.text.settings import Weights, configure
from kdist.text.tokens import Texts


def keywords(
    texts: Texts,
    vectors: Any = None,
    *,
    k: int = 3,
    phrases: bool = False,
    preset: Preset = "default",
    method: KeywordMethod = "subset",
    weights: Weights | None = None,
    kernel: Any = None,
    candidates: Pool | Iterable[str] = "text",
    seeds: Iterable[str] = (),
    stop_words: Iterable[str] | None = None,
    language: str = "en",
    max_terms: int | None = None,
    groups: Iterable[Any] | None = None,
) -> Any:
    """Find the keywords of each text.

    A text is a weighted set of word vectors. Its keywords are the `k` words whose uniform measure
    is nearest to it under a kernel distance.

    Args:
        texts: Strings, or lists of the caller's own tokens. A bare string is one text.
        vectors: Anything that `load_vectors` takes, or an `Encoder`. Default: `"potion"`, or for
            another language `"potion-multilingual"`.
        k: How many keywords. A text with fewer distinct words gets fewer.
        phrases: Find phrases of one to four words. A name or a negation may be longer.
        preset: `"thesis"` is section 3.5 of the thesis: GloVe 6B 50d, its filters, equal weights
            and `Energy(a=1e-6)`. Any other option overrides the preset.
        method: `"subset"` searches for the best `k` candidates. `"mean"`, `"kmeans"`,
            `"geodesic-kmeans"` and `"project"` take the candidates nearest to the mean, the cluster
            centres or `k` free Diracs. `"context"` matches the free Diracs one word at a time.
        weights: `"default"` is the chance that a word or phrase is a keyword, by a fitted model.
            Or each occurrence weighs by `"equal"`, `"rarity"`, `"sublinear"`,
            `"inverse-frequency"`, `"tfidf"`, a function of the lower-case word, or a mapping in
            which absent words weigh 1.
        kernel: Default: `Gaussian(0.4)`; `Gaussian(0.3)` with other weights; or `Energy()` with a
            list of candidates.
        candidates: Where keywords come from: each `"text"`, the whole `"input"`, the vectors'
            whole `"vocabulary"`, or a list of words and phrases.
        seeds: Words whose neighbours in meaning weigh more.
        stop_words: Words and phrases to ignore, instead of the language's.
        language: Chooses the stop words and the stemmer: `"de"` or `"german"`, for example.
        max_terms: How many of a text's heaviest words or phrases make up its measure. With the
            default weights, 32 or 3k if that is more. Otherwise all words, or 5,000 phrases.
        groups: A label for each text, to find the keywords that set each group apart.

    Returns:
        One `Keywords` for each text, in a list. With `groups`, one for each label, in a dict.

    >>> text = "Blood donors are scarce in winter, so the blood bank thanks every donor."
    >>> [result] = keywords(text, k=2)
    >>> sorted(result.words)
    ['blood', 'donors']
    >>> sorted(keywords(text, k=2, phrases=True)[0].words)
    ['Blood donors', 'blood bank']
    """
    items = as_texts(texts)
    settings = configure(
        vectors,
        k=k,
        phrases=phrases,
        preset=preset,
        method=method,
        weights=weights,
        kernel=kernel,
        candidates=candidates,
        seeds=seeds,
        stop_words=stop_words,
        language=language,
        max_terms=max_terms,
    )
    extract = Extractor(settings)
    blocks = split_into_blocks(items, scale=settings.block_scale)
    results: Any
    if groups is None:
        results = [result for block in blocks for result in extract(items[block]).list_results()]
    else:
        labels = as_labels(groups, "groups", len(items))
        names, extraction = extract_by_group(extract, ((items[b], labels[b]) for b in blocks))
        results = dict(zip(names, extraction.list_results(), strict=True))
    extract.coverage.warn()
    return results
