"""What an implementation of the kernel matrix-vector product takes and returns."""

from dataclasses import dataclass, field
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jaxtyping import Float, Int

from kdist._core.kernel_forms import split_kernel
from kdist._ops.segments import Segments
from kdist.kernels import BaseKernel


class Product(NamedTuple):
    """Σ_j h(x_i, y_j) W_jk and its gradient in x_i. Both are 0 in the padding."""

    sums: Float[Array, "n k"]
    gradient: Float[Array, "n k d"] | None


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Problem:
    """A product between each segment of x and the same segment of y, whose weights are W.

    Attributes:
        kernel: A `RadialStack` has no gradient.
        y: None if it is x.
        share: Which of `share_count` disjoint sets of rows to compute. The other rows are 0.
        is_triangular: Whether one of each two mirrored tiles may be skipped, and the other counted
            twice. Then only the symmetric part of Wᵀ·sums is meaningful.
        tolerances: For each entry of x, an absolute error that its distances may have. Entries of
            a tile are then recomputed only if their rounding error can exceed it.
    """

    kernel: BaseKernel
    x: Segments
    y: Segments | None
    share: Int[Array, ""]
    share_count: int = field(metadata={"static": True})
    with_gradient: bool = field(default=False, metadata={"static": True})
    is_triangular: bool = field(default=False, metadata={"static": True})
    tolerances: Float[Array, " n"] | None = None

    @property
    def columns(self) -> Segments:
        """y, or x in its place."""
        return self.x if self.y is None else self.y

    def create_zeros(self, row_count: int | None = None) -> Product:
        """Return a product of zeros, by default for all rows."""
        column_count = self.columns.weights.shape[1] * len(split_kernel(self.kernel))
        table = self.x.table
        shape = (row_count or self.x.layout.size, column_count)
        gradient = jnp.zeros((*shape, table.shape[1]), table.dtype) if self.with_gradient else None
        return Product(jnp.zeros(shape, table.dtype), gradient)


def add_compensated(state: tuple[Array, Array], term: Array) -> tuple[Array, Array]:
    """Take one step of Kahan's summation, whose state is the total and its error."""
    total, error = state
    term = term - error
    new_total = total + term
    return new_total, (new_total - total) - term
