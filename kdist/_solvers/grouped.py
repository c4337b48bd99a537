"""The mean features of random groups of points, which a test can permute in place of the points.

All groups are of one size, whatever their sample, and the features depend on them all alike. So
if the samples share one distribution, the groups are exchangeable, and the test's level is exact.
The points that fill no group count too, but always for their own sample.
"""

from collections.abc import Callable, Iterable, Sequence
from itertools import combinations
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.tree_util import Partial
from jaxtyping import Float, Int, UInt32

from kdist._core.sampling import shuffle_indices
from kdist._ops.features import (
    Features,
    compute_max_radius,
    compute_mean_and_error,
    draw_features,
    prepare_points,
    sum_features,
)
from kdist.kernels import Geodesic, Kernel
from kdist.measures import Measure
from kdist.progress import track

DIRECTION_COUNT, BIN_COUNT = 256, 32
FEATURE_COUNT = DIRECTION_COUNT * BIN_COUNT

MIN_GROUP_COUNT, MAX_GROUP_COUNT = 100, 2048
"""The groups of the smallest sample, and of all."""


class Groups(NamedTuple):
    """Each sample's groups.

    Attributes:
        sums: For each sample, the sums of the features over each group and then over all other
            points, with the weight 1 / `size` on each point.
        counts: How many of each sample's groups hold points.
        sizes: How many points each sample has.
        size: How many points each group has.
    """

    features: Features
    sums: list[Array]
    counts: Int[Array, " g"]
    sizes: Float[Array, " g"]
    size: Float[Array, ""]

    def embed(self) -> list[Array]:
        """Return each sample's sums as vectors, between whose means d² is ‖x − y‖²."""
        roots = jnp.sqrt(self.features.get_cell_weights() / len(self.features.directions))
        vectors = [self.features.accumulate(sums) * roots for sums in self.sums]
        return [lax.collapse(array.transpose(1, 0, 2), 1) for array in vectors]

    def get_measures(self) -> list[Measure]:
        """Return each sample as a measure on its groups, with the mean and error of all rows."""
        measures = []
        for vectors, group_counts, size in zip(self.embed(), self.counts, self.sizes, strict=True):
            weights = (jnp.arange(len(vectors) - 1) < group_counts) / group_counts.astype(
                size.dtype
            )
            deviations = vectors[:-1] - vectors[:-1].sum(axis=0, keepdims=True) * weights[0]
            mean = vectors.sum(axis=0, keepdims=True) * (self.size / size)
            measures.append(
                Measure(mean + deviations * (self.size / size / weights[0]) ** 0.5, weights)
            )
        return measures

    def estimate_statistic(self) -> tuple[Array, Array]:
        """Return the estimate of the test's statistic, and its standard error."""
        features, sizes = self.features, self.sizes
        means = [
            sums.sum(1, keepdims=True) * (self.size / size)
            for sums, size in zip(self.sums, sizes, strict=True)
        ]
        values: Any = sum(
            2
            / (1 / sizes[i] + 1 / sizes[j])
            * features.get_cell_weights()
            * features.accumulate(means[i] - means[j]) ** 2
            for i, j in combinations(range(len(means)), 2)
        )
        return compute_mean_and_error(values.sum(axis=(1, 2)), features.directions.shape[1])


def _count_slots(widths: Sequence[int], min_size: int) -> list[int]:
    """Return how many groups to make room for, if the smallest sample has about `min_size` rows."""
    # The size of a group, if `min_size` has been rounded up.
    size = max((min(min_size, *widths) - 64) * 7 // 8 // MIN_GROUP_COUNT, 1)
    return [
        min(width // size, max(MAX_GROUP_COUNT // len(widths), 2 * MIN_GROUP_COUNT))
        for width in widths
    ]


def _plan_groups(counts: Int[Array, " g"], slots: list[int]) -> tuple[Array, Array]:
    """Return the size of a group, and how many each sample fills."""
    size = jnp.maximum(counts.min() // MIN_GROUP_COUNT, 1)
    return size, jnp.minimum(counts // size, np.array(slots, np.int32))


@jax.jit(static_argnums=7)
def _assign_groups(
    key: UInt32[Array, " 2"],
    sample_index: int,
    first: int,
    count: Array,
    size: Array,
    group_counts: Array,
    mu: Measure,
    slots: int,
) -> tuple[Array, Array, Array]:
    """Assign a sample's points, from its `first` on, to random groups.

    Return their weights in their groups, those groups, and a point from each that starts here.
    """
    mask = mu.weights > 0
    positions = jnp.clip(first + jnp.cumsum(mask, dtype=jnp.int32) - 1, 0, count - 1)
    rank = shuffle_indices(key, 2**31 - 1 - sample_index, positions, count)
    is_grouped = mask & (rank < size * group_counts)
    targets = jnp.where(is_grouped & (rank % size == 0), rank // size, slots)
    indices = jnp.arange(len(mask), dtype=jnp.int32)
    rows = jnp.full(slots, -1, jnp.int32).at[targets].set(indices, mode="drop")
    sample = jnp.where(rows[:, None] < 0, jnp.nan, mu.points[rows])
    return mask / size.astype(mu.points.dtype), jnp.where(is_grouped, rank // size, slots), sample


def _draw_features(
    kernel: Kernel, key: UInt32[Array, " 2"], samples: list[Array], get_radius: Partial
) -> Features:
    dim = samples[0].shape[1] - isinstance(kernel, Geodesic)
    has_whole_frames = 2 * dim <= DIRECTION_COUNT
    count = DIRECTION_COUNT // dim * dim if has_whole_frames else DIRECTION_COUNT
    return draw_features(kernel, key[::-1], jnp.concatenate(samples), get_radius, count, BIN_COUNT)


def group_samples(
    kernel: Kernel, key: UInt32[Array, " 2"], samples: Sequence[Measure], min_size: int
) -> Groups:
    """Split samples into groups, and sum their features. `min_size` is as in `_count_slots`."""
    samples = [Measure(prepare_points(kernel, mu.points), mu.weights) for mu in samples]
    counts = jnp.stack([(mu.weights > 0).sum(dtype=jnp.int32) for mu in samples])
    slots = _count_slots([len(mu.points) for mu in samples], min_size)
    size, group_counts = _plan_groups(counts, slots)
    assignments = [
        _assign_groups(key, i, 0, counts[i], size, group_counts[i], mu, slots[i])
        for i, mu in enumerate(samples)
    ]
    get_radius = Partial(compute_max_radius, [mu.points for mu in samples])
    features = _draw_features(
        kernel, key, [assignment[2] for assignment in assignments], get_radius
    )
    sums = [
        sum_features(features, mu.points, weights, groups, count + 1)
        for mu, (weights, groups, _), count in zip(samples, assignments, slots, strict=True)
    ]
    return Groups(
        features, sums, group_counts, counts.astype(sums[0].dtype), size.astype(sums[0].dtype)
    )


def group_chunks(
    kernels: Sequence[Kernel],
    key: UInt32[Array, " 2"],
    sizes: list[int],
    readers: list[Callable[[], Iterable[Measure]]],
) -> list[Groups]:
    """Do `group_samples` with each kernel, for samples that are read twice, in chunks.

    Only a single kernel may be `Geodesic`.
    """
    counts = jnp.array(sizes, jnp.int32)
    size, group_counts = _plan_groups(counts, slots := _count_slots(sizes, min(sizes)))

    def assign_chunks(i: int) -> Iterable[tuple[Measure, tuple[Array, ...]]]:
        first = 0
        for points, weights in readers[i]():
            mu = Measure(prepare_points(kernels[0], points), weights)
            yield mu, _assign_groups(key, i, first, counts[i], size, group_counts[i], mu, slots[i])
            first += int(np.count_nonzero(mu.weights))

    samples = []
    corners = []
    chunks = [0] * len(sizes)
    for i in range(len(sizes)):
        samples.append(np.full((slots[i], 1), np.nan, np.float32))
        for mu, (*_, sample) in assign_chunks(i):
            samples[i], chunks[i] = np.fmax(samples[i], sample), chunks[i] + 1
            corners += [mu.points.min(axis=0), mu.points.max(axis=0)]
    get_radius = Partial(_measure_bounding_box, jnp.array(corners))
    features = [_draw_features(h, key, [*map(jnp.asarray, samples)], get_radius) for h in kernels]
    sums: list[list[Any]] = [[0] * len(sizes) for _ in kernels]
    for i in range(len(sizes)):
        for mu, (weights, groups, _) in track(assign_chunks(i), chunks[i]):
            for kernel_features, totals in zip(features, sums, strict=True):
                term = _sum_chunk(kernel_features, mu.points, weights, groups, slots[i] + 1)
                totals[i] = jax.block_until_ready(totals[i] + term)
    shared = group_counts, counts.astype(term.dtype), size.astype(term.dtype)
    return [Groups(*pair, *shared) for pair in zip(features, sums, strict=True)]


_sum_chunk = jax.jit(sum_features, static_argnums=4)


def _measure_bounding_box(corners: Array, centre: Array) -> Array:
    return jnp.linalg.norm(abs(corners - centre[None]).max(axis=0))
