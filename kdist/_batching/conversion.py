"""Convert the arguments that are collections of sets."""

from dataclasses import replace

import numpy as np

from kdist._batching.call import Call, is_wide
from kdist._core.indexing import compact_indices, expand_ids
from kdist._core.sets import Sets, create_sets
from kdist.batches import ragged
from kdist.measures import Measure, MeasureLike


def as_batch(value: MeasureLike) -> MeasureLike:
    """Return a list of arrays or of measures as a ragged batch, and any other value unchanged."""

    def is_set(item: object) -> bool:
        return isinstance(item, Measure) or len(getattr(item, "shape", ())) in (1, 2)

    return ragged(value) if type(value) in (list, tuple) and all(map(is_set, value)) else value


def convert_to_sets(call: Call) -> Sets:
    """Check the one batch of a concrete call, and copy its points of positive weight."""
    [name] = call.measures
    batch = call.move_to_host().flatten(name)
    size = batch.lengths.sum()
    lengths = batch.lengths
    used, rows = compact_indices(batch.rows[:size], len(batch.table))
    table = batch.table[used].astype(np.float64 if is_wide(batch.table.dtype) else np.float32)
    compact = replace(call, measures={name: replace(batch, table=table, rows=rows)})
    if size and (error := compact.find_invalid_point()):
        raise error
    if batch.weights is None:
        return create_sets(table, rows, np.ones(size), lengths)
    is_kept = batch.weights[:size] > 0
    used, rows = compact_indices(rows[is_kept], len(table))
    lengths = np.bincount(expand_ids(lengths)[is_kept], minlength=len(lengths))
    return create_sets(table[used], rows, batch.weights[:size][is_kept], lengths)
