"""Arithmetic that keeps its digits, and its gradients, where the obvious form does not."""

from collections.abc import Callable
from functools import cache, partial
from math import factorial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.custom_derivatives import SymbolicZero
from jax.typing import DTypeLike
from jaxtyping import ArrayLike, Bool, Float, Int, PyTree

from kdist._core.types import AnyArray


def is_traced(tree: PyTree) -> bool:
    """Tell whether any leaf's values are unknown."""
    return any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(tree))


def dot(a: Array, b: Array) -> Array:
    """Multiply matrices in full precision: accelerators round to TF32 or bfloat16 by default."""
    return _call_in_full_precision(jnp.matmul, a, b)


def compute_gram(x: Float[Array, "n d"], y: Float[Array, "m d"]) -> Float[Array, "n m"]:
    """Return `dot(x, y.T)`, without the transpose that XLA would carry out inside a loop."""
    return _call_in_full_precision(jnp.inner, x, y)


def _call_in_full_precision(multiply: Callable[..., Array], a: Array, b: Array) -> Array:
    on_cpu = partial(multiply, precision=get_cpu_precision(a.dtype))
    return lax.platform_dependent(a, b, cpu=on_cpu, default=partial(multiply, precision="highest"))


def get_cpu_precision(dtype: DTypeLike) -> str:
    """Return a precision that keeps all digits on a CPU.

    "highest" would too, but under it XLA does not vectorize a product with a vector.
    """
    return "F32_F32_F32" if dtype == jnp.float32 else "default"


def sum_rows(values: Array) -> Array:
    """Sum along the last axis, as a product: XLA compiles a small sum to two or three loops."""
    return dot(values, jnp.ones(values.shape[-1], values.dtype))


def compute_prefix_sums(counts: Int[Array, " n"]) -> Int[Array, " n"]:
    """Return the cumulative sum. On a CPU a plain loop compiles and runs three times as fast."""

    def add_in_order(counts: Array) -> Array:
        return lax.scan(lambda total, count: (total + count,) * 2, counts[0] * 0, counts)[1]

    return lax.platform_dependent(counts, cpu=add_in_order, default=lax.cumsum)


def inner(x: Float[Array, "... d"], y: Float[Array, "... d"]) -> Array:
    """Take dot products along the last axis."""
    return jnp.sum(x * y, axis=-1)


def take_root(s: Float[AnyArray, "..."]) -> Any:
    """Take the square root, with derivative 0 instead of infinity at 0. NumPy input stays NumPy."""
    return np.sqrt(s) if isinstance(s, np.ndarray | np.generic) else _take_root(s)


@jax.custom_jvp
def _take_root(s: Array) -> Array:
    return jnp.sqrt(s)


@_take_root.defjvp
def _differentiate_root(primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
    root = _take_root(*primals)
    return root, tangents[0] * _divide_half(root)


@jax.custom_jvp
def _divide_half(root: Array) -> Array:
    return jnp.where(root > 0, 0.5 / root, 0)


@_divide_half.defjvp
def _(primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
    quotient = _divide_half(*primals)
    return quotient, tangents[0] * (-2 * quotient) * quotient


def raise_to_power(s: Array, exponent: Float[ArrayLike, ""]) -> Array:
    """Raise s ≥ 0 to a positive power. XLA vectorizes exp and log, but not pow."""
    return jnp.where(s == 0, 0, jnp.exp(exponent * jnp.log(jnp.where(s == 0, 1, s))))


@jax.custom_jvp
def one_minus_exp(u: Array) -> Array:
    """Return 1 − exp(−u) for u ≥ 0, with full relative precision.

    A Taylor series gives g = 1 − exp(−u / 2ⁿ), and each step g + g(1 − g) doubles its argument.
    XLA's expm1 takes several times as long.
    """
    limit, degree, step_count = (40, 9, 6) if u.dtype == jnp.float64 else (18, 6, 4)
    u = jnp.minimum(u, limit)  # from where the result rounds to 1
    g = jnp.zeros_like(u)
    for power in range(degree, 0, -1):
        g = u * (g - (-(2.0**-step_count)) ** power / factorial(power))
    for _ in range(step_count):
        g += g * (1 - g)
    return g


one_minus_exp.defjvps(lambda tangent, _, u: tangent * jnp.exp(-u))


def compute_cosine(turns: Array) -> Array:
    """Return cos(2π turns), to 1e-6. XLA's cosine is scalar on the CPU."""
    angle = 2 * np.pi * (0.25 - abs(turns - jnp.round(turns)))  # of the sine, within ±π/2
    series = jnp.ones_like(angle)
    for n in range(10, 0, -2):
        series = 1 - series * angle**2 * (1 / (n * (n + 1)))
    return angle * series


def normalize_rows(points: Float[Array, "... d"]) -> Array:
    """Scale rows to length 1. A zero row becomes NaN."""
    return points / jnp.sqrt(inner(points, points))[..., None]


def compute_rejection(x: Float[Array, "... d"], y: Float[Array, "... d"]) -> Array:
    """Return the part of x perpendicular to y, accurate even when they are almost parallel."""

    def truncate_mantissa(z: Array) -> Array:  # so that a product of two is exact
        info = jnp.finfo(z.dtype)
        return lax.stop_gradient(lax.reduce_precision(z, info.nexp, (info.nmant - 1) // 2))

    along = truncate_mantissa(inner(x, y) / inner(y, y))[..., None]
    head = truncate_mantissa(y)
    rest = (x - along * head) - along * (y - head)
    return rest - (inner(rest, y) / inner(y, y))[..., None] * y


@cache
def _fit_angle_polynomial(degree: int) -> list[float]:
    def compute_ratio(s: np.ndarray) -> np.ndarray:
        return 2 * np.arcsin(np.sqrt(s) / 2) / np.sqrt(s)

    series = np.polynomial.Chebyshev.interpolate(compute_ratio, degree, domain=[0, 2])
    return series.convert(kind=np.polynomial.Polynomial).coef[::-1].tolist()


def compute_chord_angle(s: Array) -> Array:
    """Return the angle that a chord of squared length s ≤ 2 spans on the unit sphere."""
    # XLA's arcsin is scalar on the CPU. Each degree of this polynomial gains 0.77 digits.
    ratios = jnp.zeros_like(s)
    for coefficient in _fit_angle_polynomial(19 if s.dtype == jnp.float64 else 8):
        ratios = ratios * s + coefficient
    return take_root(s) * ratios


def get_tolerance(dtype: DTypeLike) -> float:
    """Return the relative gap under which two computed sums count as tied."""
    return 8 * float(jnp.finfo(dtype).eps)


def is_in_range(squared_norms: Float[AnyArray, "..."]) -> Any:
    """Tell which points are finite, and small enough for their distances to be squared."""
    return squared_norms < float(np.finfo(squared_norms.dtype).max) ** 0.8


def find_first_minimum(costs: Array, tolerance: Array | float = 0.0, axis: int = -1) -> Array:
    """Return the lowest index whose cost is within `tolerance` of the minimum."""
    size = costs.shape[axis]
    is_minimal = costs <= jnp.min(costs, axis, keepdims=True) + tolerance
    # Two plain float reductions are several times faster than XLA's argmin.
    index = lax.broadcasted_iota(
        costs.dtype if size < 2**24 else jnp.int32, costs.shape, axis % costs.ndim
    )
    return jnp.min(jnp.where(is_minimal, index, size - 1), axis).astype(jnp.int32)


def take_largest(values: Float[Array, "... n"], k: int) -> tuple[Array, Array]:
    """Do `lax.top_k`. If later operations slice its results, XLA would sort the whole rows."""
    return lax.optimization_barrier(tuple(lax.top_k(values, k)))


def find_first_true(mask: Bool[Array, " n"], count: int) -> Array:
    """Return the first `count` true indices, and `len(mask)` for each one missing."""
    if len(mask) > 512:
        ranks = jnp.cumsum(mask, dtype=jnp.int32)
        return jnp.searchsorted(ranks, jnp.arange(1, count + 1, dtype=jnp.int32))
    # Two matrix products compile far faster.
    ranks = dot(jnp.tri(len(mask), dtype=jnp.float32), mask.astype(jnp.float32))
    earlier = ranks[None] <= jnp.arange(count, dtype=jnp.float32)[:, None]
    return dot(earlier.astype(jnp.float32), jnp.ones_like(ranks)).astype(jnp.int32)


def is_perturbed(tangent: PyTree) -> bool:
    """Tell whether any part of a `custom_jvp` rule's tangent may be other than zero."""
    return any(
        not isinstance(leaf, SymbolicZero) and leaf.dtype != jax.dtypes.float0
        for leaf in jax.tree.leaves(tangent)
    )


def partial_jvp(function: Callable[..., Any], primals: PyTree, tangents: PyTree) -> Any:
    """Do `jax.jvp` with `has_aux` in a `custom_jvp` rule, along only the leaves that vary."""
    leaves, structure = jax.tree.flatten(primals)
    moving = {i: t for i, t in enumerate(jax.tree.leaves(tangents)) if is_perturbed(t)}

    def call_with(perturbed: dict[int, Array]) -> Any:
        return function(
            *jax.tree.unflatten(structure, [perturbed.get(*pair) for pair in enumerate(leaves)])
        )

    return jax.jvp(call_with, ({i: leaves[i] for i in moving},), (moving,), has_aux=True)


def attach_derivative(value: Array, function: Callable[..., Array], *args: PyTree) -> Array:
    """Return `value`, which equals `function(*args)`, with that function's derivative."""

    @jax.custom_jvp
    def attach(value: Array, args: PyTree) -> Array:
        return value

    @partial(attach.defjvp, symbolic_zeros=True)
    def _(primals: PyTree, tangents: PyTree) -> tuple[Array, Array]:
        tangent = partial_jvp(lambda *args: (function(*args), None), primals[1], tangents[1])[1]
        return attach(*primals), tangent

    return attach(lax.stop_gradient(value), args)
