"""The kernel matrix-vector product: its derivatives, `vmap`, sharding and implementations."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial
from importlib import import_module
from types import ModuleType
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import ArrayLike, Float, Int, PyTree

from kdist._core.numerics import inner, is_perturbed, partial_jvp
from kdist._ops import matvec_xla
from kdist._ops.loops import sum_over_mesh
from kdist._ops.primitives import call_on_platform, define_derivatives, with_derivative_of
from kdist._ops.problem import Problem, Product
from kdist._ops.segments import Layout, Segments, gather
from kdist._ops.tile import Target, evaluate_by_definition, get_compute_capability
from kdist.kernels import BaseKernel, Radial
from kdist.settings import Settings, get_tile_size

VERIFIED_COMPUTE_CAPABILITIES: tuple[float, ...] = ()
"""The GPUs on which the fused kernel has passed the accuracy tests, and so is the default."""


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Share:
    """One of `count` disjoint parts of an op's work. The results of all the parts add up."""

    index: Int[ArrayLike, ""] = 0
    count: int = field(default=1, metadata={"static": True})


FULL_SHARE = Share()


def compute_matvec(
    kernel: BaseKernel, x: Segments, y: Segments, share: Share = FULL_SHARE
) -> Float[Array, "n k"]:
    """Return Σ_j h(x_i, y_j) W_jk over the j in the segment of i, where W is y's weights."""
    return _compute_matvec(Problem(kernel, x, y, jnp.int32(share.index), share.count))


def compute_means(
    kernel: BaseKernel, x: Segments, y: Segments | None = None, share: Share = FULL_SHARE
) -> Float[Array, "s j k"]:
    """Return Uᵀ·H·W for each segment, where U and W are the weights of x and y. y defaults to x.

    Unlike a product with `compute_matvec`, this yields its gradient in the pass for its value.
    """
    return _compute_means(Problem(kernel, x, y, jnp.int32(share.index), share.count))


def _contract(x: Segments, weights: Float[Array, "n j"], sums: Float[Array, "n k"]) -> Array:
    return x.layout.sum(weights[:, :, None] * sums[:, None])


@jax.custom_jvp
def _compute_means(problem: Problem) -> Float[Array, "s j k"]:
    sums = compute_product(replace(problem, is_triangular=problem.y is None)).sums
    means = _contract(problem.x, problem.x.weights, sums)
    return (means + means.mT) / 2 if problem.y is None else means


@partial(_compute_means.defjvp, symbolic_zeros=True)
def _(primals: tuple[Problem], tangents: tuple[Problem]) -> tuple[Array, Array]:
    (problem,), (tangent,) = primals, tangents
    means = None
    terms = []
    if is_perturbed(tangent.y):
        transposed = replace(problem, x=problem.columns, y=problem.x)
        means, term = (array.mT for array in _differentiate_rows(transposed, tangent.columns))
        terms.append(term)
    if is_perturbed(tangent.x):
        means, term = _differentiate_rows(problem, tangent.x)
        terms.append(term + term.mT if problem.y is None else term)

    def compute_reference(kernel: BaseKernel) -> Array:
        sums = _multiply_by_definition(replace(problem, kernel=kernel)).sums
        return _contract(problem.x, problem.x.weights, sums)

    def compute(kernel: BaseKernel) -> Array:
        return _compute_means(replace(problem, kernel=kernel))

    terms.append(differentiate_kernel(compute, compute_reference, problem.kernel, tangent.kernel))
    means = _compute_means(problem) if means is None else means
    return means, sum(terms, jnp.zeros_like(means))


def _differentiate_rows(problem: Problem, tangent: Segments) -> tuple[Array, Array]:
    """Return the means, and their tangent if only the rows of the kernel matrix vary."""
    x = problem.x
    sums, gradient = _multiply_twice_differentiably(
        replace(problem, with_gradient=is_perturbed(tangent.table))
    )
    term = jnp.zeros((*x.weights.shape, sums.shape[1]), sums.dtype)
    if gradient is not None:
        point_tangents = gather(tangent.table, x.rows)[:, None]
        term += x.weights[:, :, None] * inner(gradient, point_tangents)[:, None]
    if is_perturbed(tangent.weights):
        term += tangent.weights[:, :, None] * sums[:, None]
    return _contract(x, x.weights, sums), x.layout.sum_unordered(term)


@dataclass(frozen=True)
class _ParameterDerivative(Radial):
    """The derivative of a radial kernel along `direction` in one of its leaves."""

    kernel: BaseKernel
    leaf_index: int
    direction: Array

    def profile(self, r2: Array) -> Array:
        leaves, structure = jax.tree.flatten(self.kernel)

        def evaluate(leaf: Array) -> Array:
            varied = [*leaves[: self.leaf_index], leaf, *leaves[self.leaf_index + 1 :]]
            return jax.tree.unflatten(structure, varied).from_squared(r2, (), ())

        return jax.jvp(evaluate, (leaves[self.leaf_index],), (self.direction,))[1]


def differentiate_kernel(
    function: Callable[[BaseKernel], Array],
    reference: Callable[[BaseKernel], Array],
    kernel: BaseKernel,
    tangent: BaseKernel,
) -> Any:
    """Return the tangent in the kernel's parameters of a function that is linear in the kernel.

    The derivative of a radial kernel is another. Other kernels take the `reference` of `function`.
    """
    if not isinstance(kernel, Radial) and is_perturbed(tangent):
        return partial_jvp(lambda kernel: (reference(kernel), None), (kernel,), (tangent,))[1]
    total = 0.0
    for index, leaf in enumerate(jax.tree.leaves(tangent)):
        if is_perturbed(leaf):
            basis = jnp.eye(leaf.size, dtype=leaf.dtype).reshape(leaf.size, *leaf.shape)
            derive = partial(_ParameterDerivative, kernel, index)
            derivatives = lax.map(lambda vector, derive=derive: function(derive(vector)), basis)
            factors = leaf.reshape(-1, *[1] * (derivatives.ndim - 1)).astype(derivatives.dtype)
            total += (factors * derivatives).sum(axis=0)
    return total


def _multiply_by_definition(problem: Problem) -> Product:
    """Compute the product from differences: slowly, but JAX can differentiate it to any order."""
    x, y = problem.x, problem.columns
    offsets = jnp.arange(y.layout.max_length, dtype=jnp.int32)

    def compute_sums(point: Float[Array, " d"], segment_id: Array) -> Float[Array, " k"]:
        index = segment_id if len(y) > 1 else 0
        length = y.layout.lengths[index]
        entries = y.layout.starts[index] + jnp.minimum(offsets, length - 1)
        columns = gather(y.table, gather(y.rows, entries))
        h = jnp.where(
            offsets < length, evaluate_by_definition(problem.kernel, point[None], columns)[0], 0
        )
        return (h[:, None] * gather(y.weights, entries)).sum(axis=0)

    def compute_row(row: tuple[Array, Array]) -> Product:
        gradient = jax.jacrev(compute_sums)(*row) if problem.with_gradient else None
        return Product(compute_sums(*row), gradient)

    step_size = get_tile_size() ** 2
    batch_size = max(step_size // (len(offsets) * x.table.shape[1]), 1)
    rows = x.gather_points(), x.layout.get_segment_ids()
    product = lax.map(jax.checkpoint(compute_row), rows, batch_size=batch_size)
    return jax.tree.map(x.layout.clear_padding, product)


@jax.custom_batching.custom_vmap
def compute_product(problem: Problem) -> Product:
    """Compute a product, with a share for each device of the active mesh. It has no derivative."""

    def compute_share(index: Array, count: int, problem: Problem) -> Product:
        share = problem.share * count + index
        return _dispatch(replace(problem, share=share, share_count=problem.share_count * count))

    return sum_over_mesh(compute_share, problem)


@compute_product.def_vmap
def _(size: int, is_batched: list[Problem], problem: Problem) -> tuple[Product, PyTree]:
    (batched,) = is_batched
    if any(jax.tree.leaves(batched.kernel)):

        def multiply_item(index: Array) -> Product:
            item = jax.tree.map(lambda leaf, has: leaf[index] if has else leaf, problem, batched)
            return compute_product(item)

        product = lax.map(multiply_item, jnp.arange(size))
    else:
        x = _merge_batch_axis(problem.x, batched.x, size)
        y = problem.y
        layout = x.layout
        if y is not None and len(y) == 1 and not any(jax.tree.leaves(batched.y)):
            x = replace(x, layout=Layout.create_dense(1, layout.size))
        elif y is not None:
            y = _merge_batch_axis(y, batched.columns, size)
        if problem.tolerances is not None:
            tolerances = jnp.broadcast_to(problem.tolerances, (size, problem.x.layout.size))
            problem = replace(problem, tolerances=tolerances.ravel())
        product = jax.tree.map(
            lambda array: layout.clear_padding(array).reshape(size, -1, *array.shape[1:]),
            compute_product(replace(problem, x=x, y=y)),
        )
    return product, jax.tree.map(lambda _: True, product)


def _merge_batch_axis(segments: Segments, batched: Segments, size: int) -> Segments:
    """Put the segments of all `size` items end to end. A table that they share is not copied."""
    table, rows, weights, starts, lengths = (
        leaf if has_axis else jnp.broadcast_to(leaf, (size, *leaf.shape))
        for leaf, has_axis in zip(*map(jax.tree.leaves, (segments, batched)), strict=True)
    )
    items = jnp.arange(size, dtype=jnp.int32)[:, None]
    if batched.table:
        rows += items * table.shape[1]
    layout = replace(
        segments.layout,
        starts=(starts + items * segments.layout.size).ravel(),
        lengths=lengths.ravel(),
        size=size * segments.layout.size,
    )
    table = lax.collapse(table, 0, 2) if batched.table else segments.table
    return Segments(table, rows.ravel(), lax.collapse(weights, 0, 2), layout)


def _dispatch(problem: Problem) -> Product:
    """Compute the product with the selected implementation, or else with XLA's."""
    settings = Settings.get_current()

    def compute(platform: str, problem: Problem) -> Product:
        target = Target.create(platform, settings)
        product = None
        if platform == "cuda" and _is_fused(settings):
            product = _import_fused().compute_matvec(problem, target, is_interpreted=False)
        return product or matvec_xla.compute_matvec(problem, target)

    # The interpreter has effects, which must be known while tracing.
    if settings.implementation == "mosaic_gpu" and _import_fused().is_interpreter_active():
        target = Target.create("cuda", settings)
        if product := _import_fused().compute_matvec(problem, target, is_interpreted=True):
            return product
    return call_on_platform(compute, problem.create_zeros(), problem)


def _is_fused(settings: Settings) -> bool:
    if settings.implementation is None:
        return get_compute_capability() in VERIFIED_COMPUTE_CAPABILITIES
    return settings.implementation == "mosaic_gpu"


def _import_fused() -> ModuleType:
    return import_module("kdist._ops.matvec_mosaic_gpu")  # on demand, as Pallas loads slowly


def _contract_tangent(cotangent: Float[Array, "n k"], primals: PyTree, tangents: PyTree) -> Array:
    def contract(problem: Problem) -> tuple[Array, None]:
        means = _compute_means(replace(problem, x=problem.x.with_weights(cotangent)))
        return jnp.einsum("skk->", means), None

    return partial_jvp(contract, primals, tangents)[1]


_multiply_twice_differentiably = with_derivative_of(
    _multiply_by_definition, lambda problem: compute_product(problem)
)
_compute_matvec = define_derivatives(
    lambda problem: compute_product(problem).sums,
    lambda problem: _multiply_by_definition(problem).sums,
    _contract_tangent,
)
