"""A tile whose gradient in its points takes matrix products, not their differences."""

import jax.numpy as jnp
from jax import Array
from jaxtyping import Float, PyTree

from kdist._core.kernel_forms import has_gram_form
from kdist._core.numerics import is_perturbed, partial_jvp
from kdist._ops.dense import Points, compute_tile, create_tiles
from kdist._ops.loops import take_rows
from kdist._ops.primitives import call_on_platform, define_derivatives
from kdist._ops.tile import Target, evaluate_by_definition
from kdist.kernels import BaseKernel
from kdist.settings import Settings


def compute_differentiable_tile(kernel: BaseKernel, x: Points, y: Points) -> Float[Array, "n m"]:
    """Do `compute_tile`, with derivatives in the kernel and in the `values` of the points."""
    return (_compute_tile if has_gram_form(kernel) else compute_tile)(kernel, x, y)


def _compute_reference(kernel: BaseKernel, x: Points, y: Points) -> Float[Array, "n m"]:
    return evaluate_by_definition(kernel, x.values, y.values)


def _compute_gradient(
    factors: Float[Array, "n m"], kernel: BaseKernel, x: Points, y: Points
) -> Float[Array, "n d"]:
    """Return the gradient in x of the sum of h times `factors`."""
    settings = Settings.get_current()

    def compute(platform: str, kernel: BaseKernel, factors: Array, *sets: Points) -> Array:
        tiles, rows, columns = create_tiles(kernel, Target.create(platform, settings), *sets)
        ones = jnp.ones_like(factors[:, :1])
        return tiles.multiply(rows, columns, ones, with_gradient=True, factors=factors)[1][0, :, 0]

    return call_on_platform(compute, x.values, kernel, *take_rows((factors, x, y), None))


def _contract_tangent(factors: Float[Array, "n m"], primals: PyTree, tangents: PyTree) -> Array:
    kernel, x, y = primals

    def contract_reference(kernel: BaseKernel) -> tuple[Array, None]:
        return (factors * _compute_reference(kernel, x, y)).sum(), None

    tangent = partial_jvp(contract_reference, primals[:1], tangents[:1])[1]
    sides = (tangents[1], factors, x, y), (tangents[2], factors.T, y, x)
    for direction, side_factors, *sets in sides:
        if is_perturbed(direction.values):
            tangent += (_compute_gradient(side_factors, kernel, *sets) * direction.values).sum()
    return tangent


_compute_tile = define_derivatives(compute_tile, _compute_reference, _contract_tangent)
