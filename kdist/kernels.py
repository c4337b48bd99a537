"""The kernels h(x, y): the built-in ones, `Radial` for your own, and their sums."""

import math
import sys
from collections.abc import Callable
from dataclasses import dataclass
from functools import reduce
from operator import add, and_
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike
from jaxtyping import Float, PyTree

from kdist._core.numerics import (
    compute_chord_angle,
    compute_rejection,
    inner,
    is_perturbed,
    is_traced,
    normalize_rows,
    one_minus_exp,
    partial_jvp,
    raise_to_power,
    take_root,
)
from kdist._core.types import AnyArray

Kernel = Callable[[Array, Array], Array]
"""Any symmetric, negative definite JAX function from two points `[d]` to a scalar."""

Extras = tuple[Array, ...]

LOW_DIMENSION = 8
"""Up to this dimension, differences are as fast as a Gram matrix and lose no digits."""

_POSITIVE = ("finite and positive", lambda value: (value > 0) & (value < math.inf))
_NOT_NEGATIVE = ("finite and not negative", lambda value: (value >= 0) & (value < math.inf))


def _is_torch_variable(value: Any) -> bool:
    """Tell whether `value` is a PyTorch tensor that is differentiated, traced or on a device."""
    torch = sys.modules.get("torch")
    if torch is None or not isinstance(value, torch.Tensor):
        return False
    return (
        torch.compiler.is_compiling()
        or value.requires_grad
        or not value.is_cpu
        or torch.func.debug_unwrap(value) is not value
        or torch.autograd.forward_ad.unpack_dual(value).tangent is not None
    )


class BaseKernel:
    """What all kernel objects share. Each subclass is a pytree of its attributes."""

    domain: ClassVar[str] = "finite"
    ranges: ClassVar[dict[str, tuple[str, Callable[[Any], Any]]]] = {}
    """For each number that is to be checked: its range in words, and a test of it."""
    static_types: ClassVar[tuple[type, ...]] = (int, str)
    """Attributes of these types, and functions, are compiled in. The others are leaves."""

    __array_ufunc__ = None  # so that NumPy leaves `number * kernel` to the kernel

    def __init_subclass__(cls) -> None:
        # `register_dataclass` will not do: JAX compares such trees without their class, so its
        # caches now and then hand one kernel the program compiled for another.
        jax.tree_util.register_pytree_node(cls, cls._flatten, cls._unflatten)

    def __post_init__(self) -> None:
        for name, (description, is_in_range) in self.ranges.items():
            value = getattr(self, name)
            if _is_torch_variable(value):  # `kdist.torch` gives NaN if it is out of range
                if value.ndim:
                    raise ValueError(f"{name} must have shape []; got {list(value.shape)}")
                continue
            if type(value) not in (int, float):  # `torch.compile` cannot trace these calls
                if is_traced(value):
                    continue
                if np.ndim(value) or np.asarray(value).dtype.kind not in "fiu":
                    raise ValueError(f"{name} must be a number; got {value!r}")
            if not is_in_range(float(value)):
                raise ValueError(f"{name} must be {description}; got {value}")
            object.__setattr__(self, name, float(value))

    def __call__(self, x: ArrayLike, y: ArrayLike) -> Array:
        """Evaluate h on points `[..., d]` by its definition: slow, and accurate everywhere."""
        return self.evaluate(*jnp.broadcast_arrays(jnp.asarray(x) * 1.0, jnp.asarray(y) * 1.0))

    def __add__(self, other: Kernel | int) -> BaseKernel:
        if isinstance(other, int) and other == 0:  # where Python's `sum` starts
            return self
        if not callable(other):
            return NotImplemented
        radial = isinstance(self, Radial) and isinstance(other, Radial)
        return (RadialSum if radial else Sum)(1.0, (self, other))

    __radd__ = __add__

    def __mul__(self, factor: Float[ArrayLike, ""]) -> BaseKernel:
        return (RadialSum if isinstance(self, Radial) else Sum)(factor, (self,))

    __rmul__ = __mul__

    def evaluate(self, x: Float[Array, "... d"], y: Float[Array, "... d"]) -> Array:
        """Evaluate h on float points of one shape."""
        raise NotImplementedError

    def is_valid(self) -> Any:
        """Tell whether the parameters lie in their ranges, which a trace cannot refuse."""
        return reduce(and_, (rule[1](getattr(self, n)) for n, rule in self.ranges.items()), True)

    def contains(self, squared_norms: Float[AnyArray, "..."]) -> Any:
        """Tell which finite points lie in the domain."""
        return True

    def project(self, points: Float[Array, "n d"]) -> Array:
        """Move free points to where the kernel's Diracs belong."""
        return points

    @property
    def is_builtin(self) -> bool:
        """Whether h is known to be a dissimilarity, with h(x, x) = 0."""
        return type(self).__module__ == __name__

    @property
    def resolution(self) -> Any:
        """The length over which h can change by its whole size; infinite if h grows steadily."""
        return 0.0

    @property
    def smoothing(self) -> Any:
        """The distance below which h is about linear in r²; None if it may have a kink at 0."""
        return None

    @property
    def offset(self) -> Any:
        """A number c for which c − h is positive definite, as `normalize=True` needs; or None."""
        return None

    @property
    def needs_unit_ball(self) -> bool:
        """Whether `offset` holds only for points of length at most 1."""
        return False

    def _flatten(self) -> tuple[list[Any], tuple[Any, ...]]:
        attributes = dict(vars(self))
        static = []
        leaves = {}
        leaf_names = attributes.pop("_leaf_names", ())
        for name, value in attributes.items():
            is_function = callable(value) and jax.tree_util.all_leaves([value])
            if name not in leaf_names and (isinstance(value, self.static_types) or is_function):
                static.append((name, value))
            else:
                leaves[name] = value
        return list(leaves.values()), (tuple(leaves), tuple(static))

    @classmethod
    def _unflatten(cls, structure: tuple[Any, ...], leaves: PyTree) -> BaseKernel:
        kernel = object.__new__(cls)  # leaves may be placeholders, which must not be checked
        vars(kernel).update([*structure[1], *zip(structure[0], leaves, strict=True)])
        # A leaf stays one if it is replaced by a value of a static type, such as `vmap`'s flags.
        vars(kernel)["_leaf_names"] = structure[0]
        return kernel


class GramKernel(BaseKernel):
    """A function of ‖embed(x) − embed(y)‖², which a matrix product can evaluate."""

    farthest: ClassVar[float] = math.inf
    """The squared distance beyond which `from_squared` loses digits, unless it has extras."""

    def embed(self, points: Float[Array, "n d"], centre: Array | None) -> Array:
        """Return the coordinates in which distances are taken, measured from `centre`.

        With no centre, the points have been projected already, and surround the origin.
        """
        return points if centre is None else points - centre[None]

    def extras(self, points: Float[Array, "n d"]) -> Extras:
        """Return whatever else `from_squared` needs to know of each point."""
        return ()

    def from_squared(self, r2: Float[Array, "..."], x: Extras, y: Extras) -> Array:
        """Turn squared distances between embedded points into h."""
        raise NotImplementedError

    def evaluate(self, x: Float[Array, "... d"], y: Float[Array, "... d"]) -> Array:
        return self.from_squared(inner(x - y, x - y), self.extras(x), self.extras(y))


class Radial(GramKernel):
    """A kernel that depends only on r = ‖x − y‖. Subclass it and define `profile`.

    The subclass runs as fast and as accurately as the built-in kernels. It is a pytree, whose
    float and array attributes can be traced and differentiated.

    Example:
        >>> @dataclass(frozen=True)
        ... class Cauchy(Radial):
        ...     scale: float
        ...
        ...     def profile(self, r2):
        ...         return r2 / (r2 + self.scale**2)
        >>> float((Cauchy(5.0) + 2 * Energy())([0, 0], [3, 4]))
        10.5
    """

    def profile(self, r2: Float[Array, "..."]) -> Array:
        """Return h for each squared distance. A kink at 0, as in a root, needs no guard."""
        raise NotImplementedError(f"{type(self).__name__} must define profile(self, r2)")

    def from_squared(self, r2: Float[Array, "..."], x: Extras, y: Extras) -> Array:
        return self.profile(r2) if self.is_builtin else _evaluate_profile(self, r2)


@jax.custom_jvp
def _evaluate_profile(kernel: Radial, r2: Float[Array, "..."]) -> Array:
    return kernel.profile(r2).astype(r2.dtype)


def _differentiate_profile(primals: PyTree, tangents: PyTree) -> tuple[Array, Array]:
    """Differentiate as usual, but take an infinite derivative at r = 0 for 0."""

    def evaluate_safely(kernel: Radial, r2: Float[Array, "..."]) -> tuple[Array, None]:
        fixed = lax.stop_gradient(kernel)
        linear, pull_back = jax.vjp(lambda h, r2: h.profile(r2), fixed, jnp.zeros((), r2.dtype))
        gradients = jax.tree.leaves(pull_back(jnp.ones_like(linear)))
        *gradients, derivative = (
            jnp.nan_to_num(s, posinf=0, neginf=0) if is_perturbed(s) else 0 for s in gradients
        )
        for gradient, leaf, value in zip(
            gradients, *map(jax.tree.leaves, (kernel, fixed)), strict=True
        ):
            linear += jnp.sum(gradient * (leaf - value)).astype(linear.dtype)
        h = kernel.profile(jnp.where(r2 <= 0, 1, r2))
        return jnp.where(r2 <= 0, linear + derivative * r2, h).astype(r2.dtype), None

    return partial_jvp(evaluate_safely, primals, tangents)[:2]


_evaluate_profile.defjvp(_differentiate_profile, symbolic_zeros=True)


@dataclass(frozen=True)
class Energy(Radial):
    """The kernel (a² + r²)^(α/2) − a^α of the energy distance, with r = ‖x − y‖.

    Args:
        alpha: The exponent, in (0, 2]. Small values stress detail; 2 compares means only.
        a: The distance under which the kernel is smoothed. The thesis uses 1e-6 (eq. 2.34).

    Example:
        >>> float(Energy()([0, 0], [3, 4]))
        5.0
    """

    alpha: Any = 1.0
    a: Any = 0.0

    ranges: ClassVar = {"alpha": ("in (0, 2]", lambda v: (v > 0) & (v <= 2)), "a": _NOT_NEGATIVE}
    static_types: ClassVar = (float,)  # α = 1 then compiles to a bare square root

    def profile(self, r2: Float[Array, "..."]) -> Array:
        alpha, a = jnp.asarray(self.alpha, r2.dtype), jnp.asarray(self.a, r2.dtype)
        if _is_constant(self.alpha, 2):
            return r2
        if _is_constant(self.a, 0):
            return take_root(r2) if _is_constant(self.alpha, 1) else raise_to_power(r2, alpha / 2)
        # Factored, because the plain difference cancels where r is far below a.
        if _is_constant(self.alpha, 1):
            return r2 / jnp.where(r2 == 0, a + (a == 0), take_root(a * a + r2) + a)
        share = one_minus_exp(alpha / 2 * jnp.log1p(r2 / jnp.where(a == 0, 1, a * a)))
        return raise_to_power(a * a + r2, alpha / 2) * jnp.where(a == 0, 1, share)

    @property
    def resolution(self) -> Any:
        return math.inf if isinstance(self.alpha, float) and self.alpha >= 1 else self.a

    @property
    def smoothing(self) -> Any:
        return math.inf if _is_constant(self.alpha, 2) else None

    @property
    def offset(self) -> Any:
        # By Jensen's inequality no mean of h in the ball exceeds h between two orthogonal units.
        return (self.a**2 + 2) ** (self.alpha / 2) - self.a**self.alpha

    @property
    def needs_unit_ball(self) -> bool:
        return True


def is_euclidean(kernel: object) -> bool:
    """Tell whether a kernel is known to be ‖x − y‖."""
    return (
        isinstance(kernel, Energy) and _is_constant(kernel.alpha, 1) and _is_constant(kernel.a, 0)
    )


def _is_constant(parameter: object, number: float) -> bool:
    return isinstance(parameter, float) and parameter == number


@dataclass(frozen=True)
class _Scaled(Radial):
    scale: Any

    ranges: ClassVar = {"scale": _POSITIVE}

    @property
    def resolution(self) -> Any:
        return self.scale

    @property
    def offset(self) -> Any:
        return 1.0


class Gaussian(_Scaled):
    """The kernel 1 − exp(−r²/2σ²), with σ = `scale` > 0. Its d² is MMD²/2."""

    def profile(self, r2: Float[Array, "..."]) -> Array:
        return one_minus_exp(r2 * (0.5 / jnp.asarray(self.scale, r2.dtype) ** 2))

    @property
    def smoothing(self) -> Any:
        return self.scale if self.is_builtin else None


class Laplace(_Scaled):
    """The kernel 1 − exp(−r/σ), with σ = `scale` > 0. Its d² is MMD²/2."""

    def profile(self, r2: Float[Array, "..."]) -> Array:
        return one_minus_exp(take_root(r2) * (1 / jnp.asarray(self.scale, r2.dtype)))


@dataclass(frozen=True)
class Geodesic(GramKernel):
    """The angle between two non-zero vectors (eq. 2.39). Their lengths do not matter.

    Example:
        >>> round(float(Geodesic()([2, 0], [0, 5])), 4)
        1.5708
    """

    domain: ClassVar = "a finite vector other than 0"
    farthest: ClassVar = 4 - 2**-6

    def evaluate(self, x: Float[Array, "... d"], y: Float[Array, "... d"]) -> Array:
        across = compute_rejection(x, y)
        return jnp.arctan2(take_root(inner(across, across)), inner(x, normalize_rows(y)))

    def from_squared(self, r2: Float[Array, "..."], x: Extras, y: Extras) -> Array:
        sums = [(u + v) ** 2 for u, v in zip(x, y, strict=True)]
        return self.from_chords(r2, reduce(add, sums) if sums else jnp.maximum(4 - r2, 0))

    def from_chords(self, r2: Float[Array, "..."], to_antipode: Array) -> Array:
        """Return the angle between unit vectors, given ‖x − y‖² and ‖x + y‖²."""
        # Obtuse angles are measured from the antipode, where 4 − r² has cancelled.
        angle = compute_chord_angle(jnp.where(r2 <= 2, r2, to_antipode))
        return jnp.where(r2 <= 2, angle, jnp.pi - angle)

    def embed(self, points: Float[Array, "n d"], centre: Array | None) -> Array:
        if centre is None:
            return points
        # unit(points) − unit(centre), without the rounding that would swamp a tight cluster.
        centre = jnp.where(inner(centre, centre) > 2.0**-80, centre, 1)
        pole = normalize_rows(centre)
        length = jnp.sqrt(inner(points, points))
        across = compute_rejection(points, centre[None]) / length[:, None]
        cosine = inner(points, pole[None]) / length
        drop = jnp.where(cosine > 0, inner(across, across) / (1 + abs(cosine)), 1 - cosine)
        return across - drop[:, None] * pole[None]

    def extras(self, points: Float[Array, "n d"]) -> Extras:
        return tuple(normalize_rows(points).T) if points.shape[-1] <= LOW_DIMENSION else ()

    def contains(self, squared_norms: Float[AnyArray, "..."]) -> Any:
        return squared_norms > 0

    def project(self, points: Float[Array, "n d"]) -> Array:
        return normalize_rows(points)

    @property
    def resolution(self) -> Any:
        return math.inf

    @property
    def offset(self) -> Any:
        return math.pi / 2


@dataclass(frozen=True)
class Poincare(GramKernel):
    """The hyperbolic distance between two points inside the unit ball.

    Example:
        >>> round(float(Poincare()([0, 0], [0.5, 0])), 4)  # log 3
        1.0986
    """

    domain: ClassVar = "inside the unit ball"

    def from_squared(self, r2: Float[Array, "..."], x: Extras, y: Extras) -> Array:
        t = r2 * x[0] * y[0]
        return jnp.log1p(2 * t + 2 * take_root(t) * jnp.sqrt(1 + t))

    def extras(self, points: Float[Array, "n d"]) -> Extras:
        # 1 − ‖x‖² cancels near the boundary. On a coarse grid its leading part is exact.
        grid = 2.0 ** ((jnp.finfo(points.dtype).nmant - 1) // 2)
        head = lax.stop_gradient(jnp.round(points * grid) / grid)
        margin = (1 - inner(head, head)) - inner(points - head, points + head)
        return (jnp.where(margin > 0, 1 / margin, jnp.nan),)

    def contains(self, squared_norms: Float[AnyArray, "..."]) -> Any:
        return squared_norms < 1

    def project(self, points: Float[Array, "n d"]) -> Array:
        limit = 1 - 8 * float(jnp.finfo(points.dtype).eps)
        return points * (limit / jnp.maximum(take_root(inner(points, points)), limit))[..., None]


@dataclass(frozen=True)
class Sum(BaseKernel):
    """A multiple of a sum of kernels, as `k1 + k2` and `0.5 * k` give."""

    factor: Any
    terms: tuple[Any, ...]

    domain: ClassVar = "in the domain of every term of the kernel"
    ranges: ClassVar = {"factor": _NOT_NEGATIVE}

    def evaluate(self, x: Float[Array, "... d"], y: Float[Array, "... d"]) -> Array:
        return jnp.asarray(self.factor, x.dtype) * reduce(add, (h(x, y) for h in self.terms))

    def is_valid(self) -> Any:
        return reduce(and_, (h.is_valid() for h in self.terms), super().is_valid())

    def contains(self, squared_norms: Float[AnyArray, "..."]) -> Any:
        return reduce(and_, (h.contains(squared_norms) for h in self.terms))

    def project(self, points: Float[Array, "n d"]) -> Array:
        return reduce(
            lambda z, h: h.project(z) if isinstance(h, Poincare) else z, self.terms, points
        )

    @property
    def is_builtin(self) -> bool:
        return all(h.is_builtin for h in self.terms)

    @property
    def resolution(self) -> Any:
        lengths = [h.resolution for h in self.terms]
        return 0.0 if is_traced(lengths) else min(lengths)

    @property
    def smoothing(self) -> Any:
        lengths = [h.smoothing for h in self.terms]
        return None if any(length is None for length in lengths) else reduce(jnp.minimum, lengths)

    @property
    def offset(self) -> Any:
        offsets = [getattr(h, "offset", None) for h in self.terms]
        return None if any(c is None for c in offsets) else self.factor * reduce(add, offsets)

    @property
    def needs_unit_ball(self) -> bool:
        return any(h.needs_unit_ball for h in self.terms)


class RadialSum(Radial, Sum):
    """A `Sum` of radial kernels, whose terms share one Gram matrix."""

    domain: ClassVar = "finite"

    def profile(self, r2: Float[Array, "..."]) -> Array:
        total = reduce(add, (h.from_squared(r2, (), ()) for h in self.terms))
        return jnp.asarray(self.factor, r2.dtype) * total
