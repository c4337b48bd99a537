"""Two transformations that JAX lacks, each as a small primitive."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import jax
from jax import Array
from jax.custom_derivatives import SymbolicZero
from jax.extend.core import Primitive, unmapped_aval
from jax.interpreters import ad, batching, mlir
from jax.sharding import ManualAxisType
from jaxtyping import PyTree

from kdist._core.numerics import is_perturbed, partial_jvp

FlatFunction = Callable[..., Sequence[Array]]


def _create_primitive(name: str) -> Primitive:
    primitive = Primitive(name)
    primitive.multiple_results = True
    primitive.def_abstract_eval(lambda *_, output_types, **__: output_types)
    primitive.def_impl(lambda *args, **params: jax.jit(partial(primitive.bind, **params))(*args))
    return primitive


_platform_call = _create_primitive("kdist_platform_call")


def call_on_platform(function: Callable[..., PyTree], like: PyTree, *args: PyTree) -> PyTree:
    """Return `function(platform, *args)`, whose result has the types of the arrays in `like`.

    `lax.platform_dependent` traces every branch. This traces `function` once, when the program is
    lowered, for the platform that will run it. It has no rule for derivatives.
    """
    leaves, structure = jax.tree.flatten(args)
    uses_x64 = any(jax.typeof(leaf).dtype.itemsize == 8 for leaf in leaves)

    def call_flat(platform: str, *leaves: Array) -> list[Array]:
        with jax.enable_x64(uses_x64), jax.numpy_dtype_promotion("standard"):
            return jax.tree.leaves(function(platform, *jax.tree.unflatten(structure, leaves)))

    # Inside a `shard_map`, the result varies along every axis that an argument does.
    axes = frozenset().union(*(jax.typeof(leaf).manual_axis_type.varying for leaf in leaves))
    output_types = tuple(
        jax.typeof(leaf).update(manual_axis_type=ManualAxisType(varying=axes))
        for leaf in jax.tree.leaves(like)
    )
    outputs = _platform_call.bind(*leaves, function=call_flat, output_types=output_types)
    return jax.tree.unflatten(jax.tree.structure(like), outputs)


def _lower_for(
    platform: str,
    context: mlir.LoweringRuleContext,
    *args: object,
    function: FlatFunction,
    **_: object,
) -> Any:
    types = [value.update(manual_axis_type=ManualAxisType()) for value in context.avals_in]
    return mlir.lower_fun(partial(function, platform))(context.replace(avals_in=types), *args)


def _batch_platform_call(
    args: Sequence[Array],
    axes: Sequence[int | None],
    *,
    function: FlatFunction,
    output_types: tuple,
) -> tuple[Sequence[Array], list[int]]:
    def call_batched(platform: str, *args: Array) -> Sequence[Array]:
        return jax.vmap(partial(function, platform), tuple(axes))(*args)

    size = _get_batch_size(args, axes)
    types = tuple(unmapped_aval(size, 0, output_type) for output_type in output_types)
    return _platform_call.bind(*args, function=call_batched, output_types=types), [0] * len(types)


def _get_batch_size(args: Sequence[Array], axes: Sequence[int | None]) -> int:
    return next(arg.shape[axis] for arg, axis in zip(args, axes, strict=True) if axis is not None)


batching.primitive_batchers[_platform_call] = _batch_platform_call
mlir.register_lowering(_platform_call, partial(_lower_for, "other"))
for _platform in ("cpu", "cuda"):
    mlir.register_lowering(_platform_call, partial(_lower_for, _platform), _platform)


_tangent_map = _create_primitive("kdist_tangent_map")


def define_derivatives(
    function: Callable[..., Array],
    reference: Callable[..., Array],
    contract_tangent: Callable[[Array, PyTree, PyTree], Array],
) -> Callable[..., Array]:
    """Give `function` a fast reverse mode and, unlike `jax.custom_vjp`, a forward mode too.

    Args:
        function: It returns one array.
        reference: The same function, in a form that JAX can differentiate. It serves forward mode
            and all higher derivatives.
        contract_tangent: Given a cotangent, the arguments and their tangents, it returns the inner
            product of the cotangent with the result's tangent. Its transpose serves reverse mode.
    """
    differentiable = jax.custom_jvp(function)

    @partial(differentiable.defjvp, symbolic_zeros=True)
    def _(primals: PyTree, tangents: PyTree) -> tuple[Array, Array]:
        leaves, structure = jax.tree.flatten(primals)
        active = {i: t for i, t in enumerate(jax.tree.leaves(tangents)) if is_perturbed(t)}
        indices = list(active)
        count = len(leaves)

        def merge(leaves: Sequence[PyTree], values: Sequence[Array]) -> PyTree:
            merged = dict(enumerate(leaves)) | dict(zip(indices, values, strict=True))
            return jax.tree.unflatten(structure, merged.values())

        def push_forward(*args: Array) -> list[Array]:
            point = [args[i] for i in indices]
            directions = list(args[count:])
            return [jax.jvp(partial(call_reference, args[:count]), [point], [directions])[1]]

        def call_reference(leaves: Sequence[Array], values: Sequence[Array]) -> Array:
            return reference(*merge(leaves, values))

        def pull_back_reference(*args: Array) -> Sequence[Array]:
            point = [args[i] for i in indices]
            return jax.vjp(partial(call_reference, args[:count]), point)[1](args[count])[0]

        @partial(with_derivative_of, pull_back_reference)
        def pull_back(*args: Array) -> Sequence[Array]:
            arguments = jax.tree.unflatten(structure, args[:count])
            zeros = [SymbolicZero(jax.typeof(arg)) for arg in args[:count]]
            return jax.grad(
                lambda directions: contract_tangent(
                    args[count], arguments, merge(zeros, directions)
                )
            )([args[i] for i in indices])

        output = differentiable(*primals)
        (tangent,) = _tangent_map.bind(
            *leaves,
            *active.values(),
            push_forward=push_forward,
            pull_back=pull_back,
            primal_count=count,
            output_types=(jax.typeof(output),),
        )
        return output, tangent

    return differentiable


def with_derivative_of(
    reference: Callable[..., PyTree], function: Callable[..., PyTree]
) -> Callable[..., PyTree]:
    """Return `function` with the derivatives of `reference`, which computes the same values."""
    differentiable = jax.custom_jvp(function)

    @partial(differentiable.defjvp, symbolic_zeros=True)
    def _(primals: PyTree, tangents: PyTree) -> tuple[PyTree, PyTree]:
        tangent = partial_jvp(lambda *args: (reference(*args), None), primals, tangents)[1]
        return differentiable(*primals), tangent

    return differentiable


def _transpose(
    cotangents: Sequence[Array],
    *args: Array,
    pull_back: FlatFunction,
    primal_count: int,
    **_: object,
) -> list[Array | None]:
    gradients = pull_back(*args[:primal_count], ad.instantiate_zeros(cotangents[0]))
    return [None] * primal_count + [
        gradient if ad.is_undefined_primal(arg) else None
        for gradient, arg in zip(gradients, args[primal_count:], strict=True)
    ]


def _differentiate(
    primals: PyTree, tangents: PyTree, *, push_forward: FlatFunction, **_: object
) -> PyTree:
    return jax.jvp(push_forward, tuple(primals), tuple(map(ad.instantiate_zeros, tangents)))


def _batch(
    args: Sequence[Array], axes: Sequence[int | None], *, primal_count: int, **params: Any
) -> tuple[Any, list[int]]:
    size = _get_batch_size(args, axes)
    tangents = [
        batching.bdim_at_front(arg, axis, size)
        for arg, axis in zip(args[primal_count:], axes[primal_count:], strict=True)
    ]
    primal_axes = tuple(axes[:primal_count])
    (output_type,) = params["output_types"]
    return _tangent_map.bind(
        *args[:primal_count],
        *tangents,
        push_forward=jax.vmap(params["push_forward"], primal_axes + (0,) * len(tangents)),
        pull_back=jax.vmap(params["pull_back"], (*primal_axes, 0)),
        primal_count=primal_count,
        output_types=(unmapped_aval(size, 0, output_type),),
    ), [0]


mlir.register_lowering(
    _tangent_map, mlir.lower_fun(lambda *args, push_forward, **_: push_forward(*args))
)
ad.primitive_transposes[_tangent_map] = _transpose
ad.primitive_jvps[_tangent_map] = _differentiate
batching.primitive_batchers[_tangent_map] = _batch
