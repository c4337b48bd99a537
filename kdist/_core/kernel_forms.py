"""A kernel given as a plain function, in the form that compiled programs take as an argument."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from itertools import groupby
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
from jax import Array
from jax.extend.core import ClosedJaxpr, jaxpr_as_fun
from jax.typing import DTypeLike
from jaxtyping import Float, PyTree

from kdist._core.numerics import is_perturbed
from kdist.kernels import BaseKernel, Energy, GramKernel, Kernel, Radial, RadialSum, Sum


@dataclass(frozen=True)
class _Program:
    """A traced function. Two are equal when they come from one function and read the same."""

    identity: tuple[Any, ...]
    jaxpr: Any = field(compare=False)
    keep_alive: Any = field(compare=False)


@dataclass(frozen=True)
class FunctionKernel(BaseKernel):
    """A traced function whose captured arrays are leaves.

    Tracing on every call lets gradients reach what the function closes over, and keeps a
    compiled program from being reused after those values have changed.
    """

    constants: list[Any]
    program: _Program

    static_types: ClassVar = (_Program,)

    def evaluate(self, x: Float[Array, " d"], y: Float[Array, " d"]) -> Array:
        return _evaluate(self.program, self.constants, x, y)


class Stack(Sum):
    """The kernels of one test. As their sum it has the domain and the precision that all need."""

    def __repr__(self) -> str:
        return repr(list(self.terms))


class RadialStack(Stack, RadialSum):
    """Radial kernels that share each Gram tile. A product has the columns of each term in turn."""


def stack_kernels(kernels: Sequence[Kernel]) -> Stack:
    """Return kernels as one pytree."""
    is_radial = all(isinstance(kernel, Radial) for kernel in kernels)
    return (RadialStack if is_radial else Stack)(1.0, tuple(kernels))


def split_kernel(kernel: Kernel) -> tuple[Any, ...]:
    """Return the terms of a `Stack`, or any other kernel by itself."""
    return kernel.terms if isinstance(kernel, Stack) else (kernel,)


def evaluate_terms(kernel: BaseKernel, evaluate: Callable[[BaseKernel], Array]) -> list[Array]:
    """Return `evaluate(kernel)`; for a `RadialStack`, that of each term, from one tile of r²."""
    if not isinstance(kernel, RadialStack):
        return [evaluate(kernel)]
    r2 = evaluate(Energy(2))
    return [term.from_squared(r2, (), ()) for term in kernel.terms]


def group_kernels(kernels: Sequence[BaseKernel]) -> list[BaseKernel]:
    """Return kernels for the ops, with each run of radial ones in a `RadialStack`."""
    groups: list[BaseKernel] = []
    for is_radial, (*run,) in groupby(kernels, lambda kernel: isinstance(kernel, Radial)):
        groups += [stack_kernels(run)] if is_radial and len(run) > 1 else run
    return groups


def has_gram_form(kernel: BaseKernel) -> bool:
    """Tell whether a kernel is a `GramKernel`, or a plain `Sum` of such."""
    if type(kernel) is Sum:
        return all(map(has_gram_form, kernel.terms))
    return isinstance(kernel, GramKernel)


def as_kernel(kernel: Kernel, dim: int, dtype: DTypeLike) -> BaseKernel:
    """Return any kernel as a pytree, for points of this dimension and type."""
    if isinstance(kernel, Sum) and type(kernel) in (Sum, Stack):
        return replace(kernel, terms=tuple(as_kernel(h, dim, dtype) for h in kernel.terms))
    if isinstance(kernel, BaseKernel):
        return kernel
    if isinstance(kernel, type) or not callable(kernel):
        raise ValueError(
            f"kernel must be like kdist.Energy() or a function h(x, y); got {kernel!r}"
        )
    point = jax.ShapeDtypeStruct((dim,), dtype)
    closed = jax.make_jaxpr(lambda x, y: jnp.asarray(kernel(x, y), dtype))(point, point)
    if (shapes := [value.shape for value in closed.out_avals]) != [()]:
        raise ValueError(f"kernel must map two points [{dim}] to a scalar, but gives {shapes}")
    leaves, structure = jax.tree.flatten(kernel)
    functions = [leaf for leaf in leaves if callable(leaf)]
    identity = (structure, *map(id, functions), str(closed.jaxpr))
    return FunctionKernel(list(closed.consts), _Program(identity, closed.jaxpr, functions))


def _run(
    program: _Program, constants: list[Any], x: Float[Array, " d"], y: Float[Array, " d"]
) -> Array:
    return jaxpr_as_fun(ClosedJaxpr(program.jaxpr, constants))(x, y)[0]


def _differentiate(program: _Program, primals: PyTree, tangents: PyTree) -> tuple[Array, Array]:
    """Differentiate as usual, but give a kink at x = y, as in ‖x − y‖, gradient 0 and not NaN.

    The ops need the gradient in x to mirror that in y. Where x_k = y_k, JAX's derivative of
    |x_k − y_k| does not, so this takes the mean over both orders of the points.
    """

    def run_both_orders(constants: list[Any], x: Array, y: Array) -> Array:
        return (_run(program, constants, x, y) + _run(program, constants, y, x)) / 2

    value = _evaluate(program, *primals)
    pull_back = jax.vjp(run_both_orders, *primals)[1]
    is_apart = (primals[1] != primals[2]).any()
    result = jnp.zeros_like(value)
    gradients = jax.tree.leaves(pull_back(jnp.ones_like(value)))
    for gradient, tangent in zip(gradients, jax.tree.leaves(tangents), strict=True):
        if is_perturbed(tangent):
            result += jnp.sum(jnp.where(is_apart | jnp.isfinite(gradient), gradient, 0) * tangent)
    return value, result


_evaluate = jax.custom_jvp(_run, nondiff_argnums=(0,))
_evaluate.defjvp(_differentiate, symbolic_zeros=True)


@dataclass(frozen=True)
class _ZeroDiagonal(Sum):
    def evaluate(self, x: Float[Array, " d"], y: Float[Array, " d"]) -> Array:
        h = super().evaluate
        return jnp.where((x == y).all(), 0, h(x, y) - (h(x, x) + h(y, y)) / 2)

    @property
    def is_builtin(self) -> bool:
        return True


class _ZeroProfile(RadialSum):
    def profile(self, r2: Array) -> Array:
        return jnp.where(r2 == 0, 0, super().profile(r2) - super().profile(jnp.zeros((), r2.dtype)))

    @property
    def is_builtin(self) -> bool:
        return True


def remove_diagonal(kernel: BaseKernel) -> BaseKernel:
    """Return a kernel with the same distances and h(x, x) = 0."""
    if kernel.is_builtin:
        return kernel
    return (_ZeroProfile if isinstance(kernel, Radial) else _ZeroDiagonal)(1.0, (kernel,))


def is_dissimilarity(kernel: BaseKernel, points: Float[Array, "n d"]) -> Array:
    """Tell whether h is finite, and puts no point nearer to the first than that is to itself.

    A similarity has the wrong sign, and its d² would be clamped to a plausible 0.
    """
    if isinstance(kernel, Stack):
        return jnp.stack([is_dissimilarity(term, points) for term in kernel.terms]).all()
    diagonal = jax.vmap(kernel)(points, points)
    across = jax.vmap(kernel, (None, 0))(points[0], points)
    return (
        2 * across - diagonal - diagonal[0] >= -1e-3 * (abs(diagonal) + abs(across)).max()
    ).all()
