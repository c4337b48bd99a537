"""A corpus of texts that is embedded once, and then searched, changed and saved."""

from typing import Any, ClassVar, Self

from jax.sharding import Mesh

from kdist import index
from kdist._core import storage
from kdist._core.inputs import Columns
from kdist._core.sets import Sets
from kdist.text.blocks import as_texts
from kdist.text.measures.coverage import Coverage
from kdist.text.scoring import Scorer
from kdist.text.tokens import Texts

KIND = "text-index"


class Index(index.Index):
    """A `kdist.Index` whose items and queries are texts. It keeps their measures, not the strings.

    Its distances are those of `distances`, and never depend on other queries or later additions.

    Args:
        texts: Strings, or lists of tokens. There may be none.
        ids: As in `kdist.Index`.
        vectors: As in `distances`.
        mesh: As in `kdist.Index`.
        **options: As in `distances`. `weights="tfidf"` is fitted on `texts`, once.

    Example:
        >>> corpus = Index(["cats purr", "income tax law"], ids=["pets", "finance"])
        >>> corpus.search("taxes", k=1).ids.tolist()
        [['finance']]
    """

    _KIND: ClassVar = KIND

    def __init__(
        self,
        texts: Texts,
        ids: index.Ids | None = None,
        vectors: Any = None,
        *,
        mesh: Mesh | None = None,
        **options: Any,
    ) -> None:
        texts = as_texts(texts)
        self.scorer = Scorer(vectors, **options).fit(texts)
        super().__init__(texts, ids, self.scorer.kernel, self.scorer.normalize, mesh=mesh)

    @classmethod
    def load(
        cls, path: storage.Directory, vectors: Any = None, *, mesh: Mesh | None = None
    ) -> Self:
        """Open an index that `save` wrote, with the options and the model's revision of that time.

        Pass `vectors` if they were an object, or if their file has moved. They must be the same.
        """
        settings, arrays = storage.load_arrays(path, cls._KIND)
        result = cls._restore(settings, arrays, mesh)
        result.scorer = Scorer.from_settings(settings["text"], vectors)
        return result

    def _get_settings(self) -> storage.JsonObject:
        return super()._get_settings() | {"text": self.scorer.get_settings()}

    def _convert(self, items: Any, name: str) -> tuple[Sets, tuple[int, ...], Columns]:
        texts = as_texts(items, name)
        coverage = Coverage()
        sets = self.scorer.measure(texts, coverage)
        coverage.warn()
        return sets, (len(texts),), None
