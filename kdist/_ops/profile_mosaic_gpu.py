"""Translate a profile written in `jax.numpy` to the operations that Mosaic GPU has.

The profile is traced on scalars. What does not depend on the distances is evaluated outside the
kernel, and the rest is recorded as steps that the kernel applies to whole tiles. A small array, as
in `r2[..., None] / scales`, becomes one step for each element.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial, reduce
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.extend.core import Jaxpr, JaxprEqn, Literal
from jaxlib.mlir.dialects import llvm, vector
from jaxtyping import Float

MAX_STEP_COUNT = 1024


class UnsupportedProfileError(Exception):
    """The profile has an operation that the fused kernel lacks, or has too many."""


def _evaluate_polynomial(coefficients: Sequence[float], x: Array) -> Array:
    total = coefficients[0] * x + coefficients[1]
    for coefficient in coefficients[2:]:
        total = total * x + coefficient
    return total


def _expm1(x: Array) -> Array:
    series = x * _evaluate_polynomial([1 / 720, 1 / 120, 1 / 24, 1 / 6, 1 / 2, 1], x)
    return jnp.where(abs(x) < 0.25, series, lax.exp(x) - 1)


def _log1p(x: Array) -> Array:
    t = x / (2 + x)  # log(1 + x) = 2 atanh(t)
    series = t * _evaluate_polynomial([2 / 9, 2 / 7, 2 / 5, 2 / 3, 2], t * t)
    return jnp.where(abs(t) < 0.2, series, lax.log(1 + x))


def _tanh(x: Array) -> Array:  # the approximate instruction has only 11 bits
    t = _expm1(-2 * abs(x))
    return jnp.where(x < 0, t, -t) / (2 + t)


def _asinh(x: Array) -> Array:
    value = _log1p(abs(x) + x * x / (1 + lax.sqrt(1 + x * x)))
    return jnp.where(x < 0, -value, value)


def _power(x: Array, y: Array) -> Array:
    size = jnp.where(y == 0, 1, lax.exp2(y * lax.log(abs(x)) * np.float32(1 / np.log(2))))
    sign = jnp.where(lax.round(y / 2) == y / 2, 1, jnp.where(lax.round(y) == y, -1, jnp.nan))
    return jnp.where(x < 0, sign * size, size)


def _integer_power(x: Array, *, y: int) -> Array:
    if y < 0:
        return 1 / _integer_power(x, y=-y)
    return reduce(lax.mul, [x] * y) if y else jnp.ones_like(x)


_NATIVE = (
    "abs add and div eq erf exp exp2 ge gt le log lt max min mul ne neg not or rsqrt select_n sign "
    "sqrt sub"
)
_ELEMENTWISE: dict[str, Callable[..., Array]] = {
    **{
        name: getattr(lax, name, None) or getattr(lax, f"bitwise_{name}")
        for name in _NATIVE.split()
    },
    "add_any": lax.add,
    "asinh": _asinh,
    "atan": lambda x: lax.atan2(x, jnp.ones_like(x)),
    "atan2": lax.atan2,
    "cbrt": lambda x: lax.sign(x) * _power(abs(x), jnp.full_like(x, 1 / 3)),
    "clamp": lambda low, x, high: lax.min(lax.max(x, low), high),
    "copy": lambda x: x,
    "expm1": _expm1,
    "is_finite": lambda x: abs(x) < jnp.inf,
    "log1p": _log1p,
    "logistic": lambda x: 1 / (1 + lax.exp(-x)),
    "pow": _power,
    "square": lambda x: x * x,
    "stop_gradient": lambda x: x,
    "tanh": _tanh,
}


def _apply_instruction(instruction: str, x: Array) -> Array:
    layout = plgpu.Layout.WGMMA

    def apply(value: Any) -> Any:
        return llvm.inline_asm(value.type, [value], f"{instruction} $0, $1;", "=f,f")

    def apply_to_vector(values: Any) -> Any:
        return vector.from_elements(values.type, list(map(apply, vector.to_elements(values))))

    @plgpu.inline_mgpu(
        arg_types=(layout,), return_type=plgpu.ShapeDtypeStruct(x.shape, x.dtype, layout)
    )
    def apply_to_tile(_: Any, tile: mgpu.FragmentedArray) -> mgpu.FragmentedArray:
        registers = np.frompyfunc(apply_to_vector, 1, 1)(tile.registers)
        return mgpu.FragmentedArray(_registers=registers, _layout=tile.layout, _is_signed=None)

    return apply_to_tile(x)


_FLUSHING = {
    name: partial(_apply_instruction, f"{name}.approx.ftz.f32") for name in ("sqrt", "rsqrt")
}
"""Mosaic's roots take four instructions each, to scale subnormal numbers. These take one."""


def _broadcast(x: np.ndarray, *, shape: Any, broadcast_dimensions: Any, **_: Any) -> np.ndarray:
    new_axes = [axis for axis in range(len(shape)) if axis not in broadcast_dimensions]
    return np.broadcast_to(np.expand_dims(x, tuple(new_axes)), shape)


_STRUCTURAL: dict[str, Callable[..., np.ndarray]] = {
    "broadcast_in_dim": _broadcast,
    "concatenate": lambda *arrays, dimension: np.concatenate(arrays, dimension),
    "reshape": lambda x, *, new_sizes, **_: x.reshape(new_sizes),
    "squeeze": lambda x, *, dimensions: x.squeeze(dimensions),
    "transpose": lambda x, *, permutation: x.transpose(permutation),
}


@dataclass(frozen=True)
class _Slot:
    """The position of a value in a list: of the profile's inputs and steps, or of its constants."""

    position: int
    constant_dtype: Any = None


class Profile:
    """An elementwise function of some scalars, translated for the fused kernel.

    Attributes:
        constants: The scalars that must be passed to the kernel.

    Raises:
        UnsupportedProfileError: If the function cannot be translated.
    """

    def __init__(
        self, function: Callable[..., Sequence[Array]], input_count: int, *, is_interpreted: bool
    ) -> None:
        self._functions = _ELEMENTWISE if is_interpreted else _ELEMENTWISE | _FLUSHING
        self.constants: list[Float[Array, ""]] = []
        self._input_count = input_count
        self._steps: list[tuple[Callable[..., Array], Sequence[Any]]] = []
        traced = jax.make_jaxpr(function)(*[np.float32(1)] * input_count)
        inputs = [np.asarray(_Slot(index)) for index in range(input_count)]
        outputs = self._record_jaxpr(traced.jaxpr, [*traced.consts, *inputs])
        self._outputs = [self._as_operands(output).item() for output in outputs]

    def __call__(self, constants: Sequence[Array], *inputs: Array) -> list[Array]:
        """Apply the function to tiles, given the values of `self.constants`."""
        values = list(inputs)

        def read(operand: Any) -> Array:
            if isinstance(operand, _Slot) and operand.constant_dtype is None:
                return values[operand.position]
            if isinstance(operand, _Slot):
                operand = constants[operand.position].astype(operand.constant_dtype)
            return jnp.full(inputs[0].shape, operand)

        for function, operands in self._steps:
            values.append(function(*map(read, operands)))
        return list(map(read, self._outputs))

    def _record_jaxpr(self, jaxpr: Jaxpr, arguments: Sequence[Any]) -> list[Any]:
        values = dict(zip([*jaxpr.constvars, *jaxpr.invars], arguments, strict=True))

        def read(variable: Any) -> Any:
            value_type = variable.aval
            is_literal = isinstance(variable, Literal)
            return np.asarray(variable.val, value_type.dtype) if is_literal else values[variable]

        for equation in jaxpr.eqns:
            outputs = self._record_equation(equation, list(map(read, equation.invars)))
            values.update(zip(equation.outvars, outputs, strict=True))
        return list(map(read, jaxpr.outvars))

    def _record_equation(self, equation: JaxprEqn, inputs: list[Any]) -> Sequence[Any]:
        primitive = equation.primitive
        params = equation.params
        name = equation.primitive.name
        if name in ("jit", "custom_jvp_call", "custom_vjp_call", "closed_call"):
            inner = params.get("jaxpr") or params["call_jaxpr"]
            return self._record_jaxpr(inner.jaxpr, [*inner.consts, *inputs])
        if not any(map(_depends_on_inputs, inputs)):
            if name == "convert_element_type" and isinstance(inputs[0], np.ndarray):
                return [inputs[0].astype(params["new_dtype"])]  # which stays a literal
            outputs = primitive.bind(*inputs, **params)
            return outputs if primitive.multiple_results else [outputs]
        operands = list(map(self._as_operands, inputs))
        if name in _STRUCTURAL:
            return [_STRUCTURAL[name](*operands, **params)]
        if name == "reduce_sum":
            add = np.frompyfunc(partial(self._record_step, lax.add), 2, 1)
            (sums,) = operands
            for axis in sorted(params["axes"], reverse=True):
                sums = np.asarray(add.reduce(sums, axis))
            return [sums]
        function: Any = {
            "convert_element_type": lambda x: x.astype(params["new_dtype"]),
            "integer_pow": partial(_integer_power, **params),
        }.get(name) or self._functions.get(name)
        output_type: Any = equation.outvars[0].aval
        if function is None or output_type.dtype not in (np.float32, np.bool_):
            raise UnsupportedProfileError(name)
        record = np.frompyfunc(partial(self._record_step, function), len(operands), 1)
        return [np.asarray(record(*operands))]

    def _record_step(self, function: Callable[..., Array], *operands: object) -> _Slot:
        divisor = operands[-1]
        if function is lax.div and isinstance(divisor, _Slot) and divisor.constant_dtype is None:
            index = divisor.position - self._input_count
            if index >= 0 and self._steps[index][0] is self._functions["sqrt"]:
                inverse = self._record_step(self._functions["rsqrt"], *self._steps[index][1])
                return self._record_step(lax.mul, operands[0], inverse)  # faster than a division
        if len(self._steps) >= MAX_STEP_COUNT:
            raise UnsupportedProfileError(f"over {MAX_STEP_COUNT} steps")
        self._steps.append((function, operands))
        return _Slot(self._input_count + len(self._steps) - 1)

    def _as_operands(self, value: Any) -> np.ndarray:
        """Return an array of objects: a slot or a literal for each element."""
        if _depends_on_inputs(value):
            return value
        operands = np.empty(value.shape, object)
        for index in np.ndindex(value.shape):
            operands[index] = value[index]
            if isinstance(value, Array):
                operands[index] = _Slot(len(self.constants), value.dtype)
                self.constants.append(value[index].astype(jnp.float32))
        return operands


def _depends_on_inputs(value: Any) -> bool:
    return value.dtype == object
