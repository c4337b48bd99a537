"""One test from several statistics: the maximum of their scores under the same permutations.

The scores and the kernels' scales do not depend on which labelling is the observed one, so the
level stays exact.
"""

from collections.abc import Sequence
from functools import partial
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Float, UInt32

from kdist._core.kernel_forms import RadialStack, split_kernel, stack_kernels
from kdist._core.numerics import inner
from kdist._core.sampling import draw_rows
from kdist._core.types import AnyArray
from kdist._ops.segments import gather
from kdist.kernels import BaseKernel, Energy, Kernel, Laplace
from kdist.measures import Measure

KernelChoice = Kernel | Sequence[Kernel] | Literal["auto"]

PAIR_COUNT, AUTO_SCALE_COUNT = 2048, 2


class AutoStack(RadialStack):
    """The kernels of "auto", before their scales are fitted. The one term is `Energy()`."""


def join_kernels(kernel: KernelChoice) -> Kernel:
    """Return a test's argument `kernel` as one object, which is a `Stack` if it names several."""
    if isinstance(kernel, list | tuple) and kernel:
        return stack_kernels(kernel)
    if isinstance(kernel, str) and kernel == "auto":
        return AutoStack(1.0, (Energy(),))
    if not callable(kernel):
        raise ValueError(
            f'kernel must be like kdist.Energy(), a list of such, or "auto"; got {kernel!r}'
        )
    return kernel


@jax.jit
def fit_scales(
    kernel: BaseKernel, key: UInt32[Array, " 2"], *samples: Measure
) -> Float[Array, " s"]:
    """Return the scales that `kernel` lacks, from random pairs of the pooled rows.

    Of the distances that are not 0, the first scale follows the spread, and so shows a change of
    variance in any dimension. The second follows the shortest, and shows repeats and clusters.
    """
    pool = Measure(*map(jnp.concatenate, zip(*samples, strict=True)))
    if not isinstance(kernel, AutoStack):
        return jnp.zeros(0, pool.points.dtype)
    first, second = gather(pool.points, draw_rows(key, pool.weights, (2, PAIR_COUNT)))
    squares = jnp.sort(inner(first - second, first - second))
    count = (squares > 0).sum(dtype=squares.dtype)
    ranks = PAIR_COUNT - count * (1 - jnp.array([0.03, 0.25, 0.5, 0.75], squares.dtype))
    distances = jnp.sqrt(gather(squares, jnp.minimum(ranks, PAIR_COUNT - 1).astype(jnp.int32)))
    short, lower, median, upper = jnp.where(count > 0, distances, 1)
    # Under an eighth of the median, float32 would round most values of the kernel to 1.
    return jnp.stack([jnp.maximum(0.9 * (upper - lower), median / 8), short / 5])


def list_kernels(kernel: Any, scales: Float[AnyArray, "... s"]) -> list[Any]:
    """Return the kernels of a test. The scales of a batch become the leaves of one kernel."""
    # `unflatten` skips the constructor's check that a scale is one number.
    create_batch = partial(jax.tree.unflatten, jax.tree.structure(Laplace(1.0)))
    values = (scales[..., index] for index in range(scales.shape[-1]))
    fitted = [create_batch([s]) if s.ndim else Laplace(s) for s in values]
    return [*split_kernel(kernel), *fitted]


def count_kernels(kernel: Kernel) -> int:
    """Return the length of `list_kernels`."""
    return len(split_kernel(kernel)) + isinstance(kernel, AutoStack) * AUTO_SCALE_COUNT


class Standardization(NamedTuple):
    """A map from each statistic to its score, which is comparable with those of the others."""

    means: Float[Array, " s"]
    deviations: Float[Array, " s"]
    penalties: Float[Array, " s"]

    @classmethod
    def fit(
        cls, values: Float[Array, "p s"], noise: Float[Array, " s"], column_count: int
    ) -> Standardization:
        """Fit on values under the null hypothesis, whose rounding error is `noise`.

        The last `column_count` statistics are of a table's columns. A penalty makes them all
        together no more likely to reject at 5% than the kernels are.
        """
        means = values.mean(axis=0)
        floors = jnp.maximum(noise, 1e-30)
        units = jnp.maximum(abs(values - means[None]).max(axis=0), floors)  # against overflow
        deviations = units * jnp.sqrt(jnp.mean(((values - means[None]) / units[None]) ** 2, axis=0))
        result = cls(means, jnp.maximum(deviations, floors), jnp.zeros_like(means))
        if not column_count:
            return result
        scores = result.apply(values)
        is_column = np.arange(len(means))[::-1] < column_count
        maxima = jnp.stack([scores[:, mask].max(axis=1) for mask in (is_column, ~is_column)])
        column_limit, kernel_limit = jnp.sort(maxima)[:, int(0.975 * len(values))]
        return result._replace(penalties=jnp.maximum(column_limit - kernel_limit, 0) * is_column)

    def apply(self, values: Float[Array, "p s"]) -> Float[Array, "p s"]:
        """Return the scores."""
        return (values - self.means[None]) / self.deviations[None] - self.penalties[None]


class Ranking(NamedTuple):
    """The observed scores, and for each the number of permutations whose maximum reaches it."""

    scores: Float[AnyArray, "... s"]
    extreme_counts: Float[AnyArray, "... s"]


@jax.jit(static_argnums=2)
def rank_statistics(
    values: Float[Array, "1+p s"], noise: Float[Array, " s"], column_count: int = 0
) -> Ranking:
    """Compare the observed statistics, in the first row, with those under the permutations."""
    standardization = Standardization.fit(values, noise, column_count)
    limits = standardization.apply(values[:1] - noise[None])  # so that ties count as extreme
    maxima = standardization.apply(values[1:]).max(axis=1, keepdims=True)
    return Ranking(limits[0], (maxima >= limits).sum(axis=0).astype(values.dtype))


def merge_passes(values: Float[Array, "c 1+p s"], total: int) -> Float[Array, "1+total s"]:
    """Join passes, each of which starts with the observed statistics."""
    return jnp.concatenate([values[0, :1], jax.lax.collapse(values[:, 1:], 0, 2)[:total]])
