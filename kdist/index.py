"""A corpus of point sets that is prepared once, and then searched, changed and saved."""

import json
from collections import Counter
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import replace
from threading import Lock
from typing import Any, ClassVar, NamedTuple, Self

import numpy as np
from jax.sharding import Mesh

from kdist._batching.angles import get_offset
from kdist._batching.call import Call
from kdist._batching.conversion import as_batch, convert_to_sets
from kdist._batching.pair_distances import compute_within_means
from kdist._core import storage
from kdist._core.devices import Placement
from kdist._core.indexing import compact_indices
from kdist._core.inputs import Columns, get_column_names
from kdist._core.options import check_count
from kdist._core.sets import Sets, create_sets
from kdist._solvers.corpus import (
    MAX_FLOAT32_LENGTH,
    Corpus,
    PointTable,
    Records,
    concatenate_records,
    split_into_pages,
)
from kdist._solvers.retrieval import search_corpus
from kdist.kernels import Energy, Kernel
from kdist.measures import MeasureLike

type Ids = Iterable[int] | Iterable[str]


class Hits(NamedTuple):
    """The result of `Index.search`, as NumPy arrays.

    Attributes:
        ids: `[p, k]`, from nearest to farthest. A shortfall is −1, or None among strings.
        distances: `[p, k]`; NaN for a shortfall.
    """

    ids: np.ndarray
    distances: np.ndarray


class Index:
    """Point sets under the caller's ids, for exact search. It may be shared between threads.

    The sets are copied, and stay on the device between searches. A search evaluates the kernel
    once at each distinct point, and then takes one multiplication for each stored point.

    Args:
        corpus: A batch of measures, as in `pairwise`. It may be empty.
        ids: Distinct integers or distinct strings, one for each set. By default 0, 1, and so on.
        kernel: As in `squared_distance`.
        normalize: As in `distance`.
        mesh: A mesh, among whose local devices the index is divided.

    Example:
        >>> index = Index([np.zeros(1), np.array([8, 9])], ids=["low", "high"])
        >>> index.add([np.ones(1)], ids=["one"]).tolist()
        ['one']
        >>> index.search([np.array([0, 1, 1])], k=2).ids.tolist()
        [['one', 'low']]
    """

    _KIND: ClassVar = "index"

    def __init__(
        self,
        corpus: MeasureLike,
        ids: Ids | None = None,
        kernel: Kernel = Energy(),
        normalize: bool = False,
        *,
        mesh: Mesh | None = None,
    ) -> None:
        if mesh is not None and not isinstance(mesh, Mesh):
            raise ValueError(f"mesh must be a jax.sharding.Mesh; got {mesh!r}")
        self._kernel = kernel
        self._normalize = bool(normalize)
        self._mesh = mesh
        self._corpus = Corpus()
        self._lock = Lock()
        self._next_id = 0
        self._columns: Columns = None
        self._id_set: set[int | str] | None = None  # built by the first change that needs it
        if not (isinstance(corpus, list | tuple) and not corpus and ids is None):
            self.add(corpus, ids)

    def __len__(self) -> int:
        return sum(len(page.records.ids) for page in self._corpus.pages)

    def __repr__(self) -> str:
        return f"<Index of {len(self):,} items under {self._kernel!r}>"

    def __getstate__(self) -> dict[str, Any]:
        with self._lock:
            return vars(self) | {"_lock": None, "_id_set": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _lock=Lock())

    @property
    def ids(self) -> np.ndarray:
        """The ids, in order of addition."""
        return np.concatenate([np.zeros(0, int), *(p.records.ids for p in self._corpus.pages)])

    def search(self, queries: Any, k: int = 5) -> Hits:
        """Find each query's k nearest items. Ties go to the item that was added first.

        Args:
            queries: Items of the corpus's kind. A copy of an item is at exactly 0 from it.
            k: How many to return for each query.
        """
        k = check_count(k, "k")
        corpus = self._corpus
        sets, shape, _ = self._convert(queries, "queries")
        ids = np.full((len(sets.lengths), k), None if corpus.has_string_ids else -1)
        distances = np.full(ids.shape, np.nan, np.result_type(sets.table, corpus.table.values))
        if corpus.pages and len(ids):
            is_wide = distances.dtype != np.float32 or sets.lengths.max() > MAX_FLOAT32_LENGTH
            placement = Placement.get_current(self._mesh, float64=is_wide or corpus.needs_float64)
            offset = self._kernel.offset if self._normalize else None  # type: ignore[attr-defined]
            matches, values = search_corpus(corpus, sets, self._kernel, offset, k, placement)
            is_match = np.isfinite(values).nonzero()
            ids[is_match], distances[is_match] = matches[is_match], values[is_match]
        return Hits(ids.reshape(*shape, k), distances.reshape(*shape, k))

    def add(self, items: Any, ids: Ids | None = None) -> np.ndarray:
        """Add items, and return their ids. After an error the index is unchanged.

        Args:
            items: Items of the corpus's kind.
            ids: New ids. By default the integers after the greatest that was ever in use.
        """
        with self._lock:
            sets, _, columns = self._convert(items, "items")
            count = len(sets.lengths)
            new_ids = self._next_id + np.arange(count) if ids is None else _convert_ids(ids)
            if len(new_ids) != count:
                raise ValueError(f"ids has {len(new_ids)} entries, but there are {count} items")
            if not count:
                return new_ids
            if self._corpus.pages and self._corpus.has_string_ids != (new_ids.dtype == object):
                expected = "strings" if self._corpus.has_string_ids else "integers"
                raise ValueError(f"ids must be {expected}, as those of the index are")
            if ids is not None:
                self._check_ids_are_new(new_ids.tolist())
            self._corpus = self._corpus.add(sets.table, self._create_records(sets, new_ids))
            self._columns = self._columns or columns
            if self._id_set is not None:
                self._id_set.update(new_ids.tolist())
            if new_ids.dtype != object:
                self._next_id = max(self._next_id, int(new_ids.max()) + 1)
            return new_ids

    def remove(self, ids: Ids | int | str) -> None:
        """Remove the items with these ids. If one is unknown, raise `KeyError` and remove none."""
        removed = set(_convert_ids(ids).tolist())
        with self._lock:
            if unknown := removed - self._get_id_set():
                raise KeyError(f"the index has no item with id {min(unknown)!r}")
            self._corpus = self._corpus.remove(removed)
            self._get_id_set().difference_update(removed)

    def save(self, path: storage.Directory) -> None:
        """Write the index into the directory `path`, atomically replacing one that is there."""
        with self._lock:
            corpus = self._corpus
            settings = self._get_settings()
        parts = [page.records for page in corpus.pages]
        records = concatenate_records(parts or [Records(*np.zeros((6, 0), np.int32))])
        # The points of removed items are left out.
        used, rows = compact_indices(records.rows, len(corpus.table.values))
        arrays = records._asdict() | {"rows": rows, "table": corpus.table.values[used]}
        if records.ids.dtype == object:
            arrays["ids"] = np.frombuffer(json.dumps(records.ids.tolist()).encode(), np.uint8)
        storage.save_arrays(path, self._KIND, settings, arrays)

    @classmethod
    def load(cls, path: storage.Directory, *, mesh: Mesh | None = None) -> Self:
        """Open an index that `save` wrote. Its file is checked and memory-mapped."""
        return cls._restore(*storage.load_arrays(path, cls._KIND), mesh)

    @classmethod
    def _restore(
        cls, settings: storage.JsonObject, arrays: dict[str, np.ndarray], mesh: Mesh | None
    ) -> Self:
        index = cls.__new__(cls)
        kernel = storage.decode_kernel(settings["kernel"])
        Index.__init__(index, [], None, kernel, settings["normalize"], mesh=mesh)
        if arrays["ids"].dtype == np.uint8:
            arrays["ids"] = np.array(json.loads(arrays["ids"].tobytes()), object)
        table = PointTable(arrays.pop("table"))
        index._corpus = Corpus(table, split_into_pages(Records(**arrays)))
        index._next_id = settings["next_id"]
        index._columns = settings["columns"] and tuple(settings["columns"])
        return index

    def _get_settings(self) -> storage.JsonObject:
        return {
            "kernel": storage.encode_kernel(self._kernel),
            "normalize": self._normalize,
            "columns": self._columns,
            "next_id": self._next_id,
        }

    def _convert(self, items: Any, name: str) -> tuple[Sets, tuple[int, ...], Columns]:
        """Return the checked items, the shape of their batch, and the names of their columns."""
        table = self._corpus.table.values[:0]
        no_entries = np.zeros(0, int)
        template = create_sets(table, no_entries, no_entries, no_entries).to_batch()
        named = {"the index": replace(template, columns=self._columns), name: as_batch(items)}
        call = Call.create(self._kernel, None, named, broadcast=False).select(name)
        if call.is_traced:
            raise ValueError(f"{name} must be concrete; under a trace, use kdist.search")
        sets = convert_to_sets(call)
        if self._normalize:
            get_offset(replace(call, measures={name: sets.to_batch()}))
        return sets, call.shape, get_column_names(named[name])

    def _create_records(self, sets: Sets, ids: np.ndarray) -> Records:
        call = Call.create(self._kernel, None, {"items": sets.to_batch()})
        within = np.full(len(ids), np.nan, sets.table.dtype)
        if len(sets.rows):
            within[sets.lengths > 0] = compute_within_means(call, "items")
        return Records(*sets[1:], within, ids)

    def _get_id_set(self) -> set[int | str]:
        if self._id_set is None:
            self._id_set = set(self.ids.tolist())
        return self._id_set

    def _check_ids_are_new(self, ids: list[Any]) -> None:
        if len(set(ids)) < len(ids):
            raise ValueError(
                f"ids must be distinct, but {Counter(ids).most_common(1)[0][0]!r} repeats"
            )
        if repeated := self._get_id_set().intersection(ids):
            raise ValueError(
                f"the index has an item with id {min(repeated)!r} already: remove it first"
            )


def _convert_ids(ids: Ids | int | str) -> np.ndarray:
    """Return int64 ids, or strings in an array of objects."""
    given: Any = ids.tolist() if hasattr(ids, "tolist") else ids
    values = list(given) if isinstance(given, Iterable) and not isinstance(given, str) else [given]
    kinds = set(map(type, values))
    if kinds and all(issubclass(kind, str) for kind in kinds):
        return np.array(list(map(str, values)), object)
    if all(issubclass(kind, int | np.integer) and kind is not bool for kind in kinds):
        with suppress(OverflowError):
            return np.array(list(map(int, values)), np.int64)
    names = ", ".join(sorted(kind.__name__ for kind in kinds))
    raise ValueError(f"ids must be all strings or all integers within int64; got {names}")
