"""`compare_groups` by estimates, for samples that are read in chunks."""

from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import Any, NamedTuple

import jax
import numpy as np

from kdist._batching import precision
from kdist._batching.buckets import round_finely
from kdist._batching.call import Call
from kdist._core.devices import Placement
from kdist._core.options import as_key
from kdist._solvers.grouped import group_chunks
from kdist._solvers.maximum import fit_scales, list_kernels
from kdist._solvers.permutations import permute_groups
from kdist.groups import Comparison, create_comparisons, get_decider, list_pairs, plan_stages
from kdist.kernels import Kernel, Radial
from kdist.measures import Measure
from kdist.significance import compute_pvalue


class Stream(NamedTuple):
    """A sample's size, and a function that reads its points from the start, in chunks."""

    size: int
    read: Callable[[], Iterable[np.ndarray]]


def compare_streams(
    streams: dict[Any, Stream],
    sample: np.ndarray,
    control: Any,
    kernel: Kernel,
    permutations: int | None,
    key: Any,
) -> list[Comparison]:
    """Compare named samples, of whose points a `sample` is in memory."""
    pairs = list_pairs(list(streams), control, permutations is None)
    key = as_key(key)
    permutations = permutations or plan_stages(len(pairs))[-1]
    origin = np.median(sample, axis=0, keepdims=True).astype(sample.dtype) * isinstance(
        kernel, Radial
    )
    sizes = np.array([[streams[name].size for name in pair] for pair in pairs])
    offsets = precision.subtract_origin(sample, origin).astype(np.float32)
    scales = np.asarray(fit_scales(kernel, key, Measure(offsets, np.ones_like(offsets[:, 0]))))
    kernels = list_kernels(kernel, scales)
    figures = []
    deciders = []

    def read_measures(name: Any) -> Iterator[Measure]:
        width = 0
        for points in streams[name].read():
            width = max(width, round_finely(len(points)))  # so the last chunk needs no new program
            chunk = np.resize(
                precision.subtract_origin(points, origin).astype(np.float32),
                (width, points.shape[1]),
            )
            if not precision.is_computable(kernel, chunk[None])[0]:  # type: ignore[arg-type]
                raise Call.create(kernel, None, {f"a part of {name}": chunk}).create_error()
            yield Measure(chunk, (np.arange(width) < len(points)).astype(np.float32))

    placement = Placement.get_current()
    for pair, pair_sizes in zip(pairs, sizes.tolist(), strict=True):
        readers: Any = [partial(read_measures, name) for name in pair]
        with placement.apply():
            groups = jax.device_get(group_chunks(kernels, key, pair_sizes, readers))
        with placement.with_float64().apply():  # in which an outlier rounds nothing away
            groups = jax.tree.map(lambda a: a.astype(float) if a.dtype.kind == "f" else a, groups)
            outcome = jax.device_get(permute_groups(groups, scales, key, permutations, True))
        pvalue = compute_pvalue(outcome.ranking.extreme_counts.min(), permutations)
        figures.append([outcome.statistic, pvalue, *outcome.interval])
        deciders.append(get_decider(kernel, scales, outcome.ranking.scores))
    return create_comparisons(pairs, sizes, np.array(figures), ["estimate"] * len(pairs), deciders)
