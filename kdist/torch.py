"""Kernel distances between PyTorch tensors, with derivatives of any order.

Each function gathers its sets into ragged batches whose sizes are rounded up to buckets, and runs
the JAX function of the same name under `jit`. Invalid values give NaN, and invalid shapes an error.
"""

import os
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache, wraps
from itertools import chain, islice, zip_longest
from math import prod
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import torch
from jax import Array
from jaxtyping import ArrayLike, Float, Int, Shaped
from torch import Tensor
from torch.autograd.function import FunctionCtx

import kdist
from kdist import Ragged
from kdist.kernels import Energy, Kernel

# JAX reads this when its backend starts. By default it reserves 75% of a GPU's memory.
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")

MAX_PROGRAM_COUNT = 32
"""The number of compiled programs that are cached. Each holds about 10 MiB."""

MAX_PADDING_LENGTH = 1024
"""A batch of longer sets keeps its size, as extra items would cost more than a compilation."""

type Points = Shaped[Tensor, "*batch n d"] | Sequence[Shaped[Tensor, "_ d"]]
type Weights = Shaped[Tensor, "*#batch n"] | Sequence[Shaped[Tensor, " _"]] | None
type Arrays = tuple[Shaped[Array, "..."], ...]
type Tensors = tuple[Shaped[Tensor, "..."], ...]


def _disable_dynamo[**P, R](function: Callable[P, R]) -> Callable[P, R]:
    """Apply `torch.compiler.disable` only under `torch.compile`, as it takes seconds to import."""

    @wraps(function)
    def call(*args: P.args, **kwargs: P.kwargs) -> R:
        target = torch.compiler.disable(function) if torch.compiler.is_compiling() else function
        return target(*args, **kwargs)

    return call


@_disable_dynamo
def squared_distance(
    x: Points,
    y: Points,
    x_weights: Weights = None,
    y_weights: Weights = None,
    *,
    kernel: Kernel = Energy(),
    unbiased: bool = False,
) -> Float[Tensor, "*batch"]:
    """Return `kdist.squared_distance` between tensors.

    Args:
        x: Points `[..., n, d]`, scalars `[n]`, or a list of sets `[n_i, d]` or `[n_i]`.
        y: Likewise. Batch axes broadcast.
        x_weights: Weights or a boolean mask `[..., n]`, or a list of them; equal by default.
        y_weights: Likewise.
        kernel: As in `kdist.squared_distance`. Its parameters may be tensors.
        unbiased: As in `kdist.squared_distance`.
    """
    batches = _create_batch("x", x, x_weights), _create_batch("y", y, y_weights)
    for name, batch in zip("xy", batches, strict=True):
        if unbiased and batch.lengths.max(initial=0) == 1:
            raise ValueError(f"unbiased=True needs 2 points in each set of {name}; got 1")
    return _evaluate(kdist.squared_distance, kernel, batches, unbiased=bool(unbiased))


@_disable_dynamo
def distance(
    x: Points,
    y: Points,
    x_weights: Weights = None,
    y_weights: Weights = None,
    *,
    kernel: Kernel = Energy(),
    normalize: bool = False,
) -> Float[Tensor, "*batch"]:
    """Return `kdist.distance` between tensors, which are as in `squared_distance`."""
    batches = _create_batch("x", x, x_weights), _create_batch("y", y, y_weights)
    return _evaluate(kdist.distance, kernel, batches, normalize=bool(normalize))


@_disable_dynamo
def pairwise(
    x: Points,
    y: Points | None = None,
    x_weights: Weights = None,
    y_weights: Weights = None,
    *,
    kernel: Kernel = Energy(),
    normalize: bool = False,
) -> Float[Tensor, "p q"]:
    """Return `kdist.pairwise` between two batches as in `squared_distance`, or within x."""
    batches = [_create_batch("x", x, x_weights)]
    if y is not None or y_weights is not None:
        batches.append(_create_batch("y", y, y_weights))
    if not any(batch.lengths.ndim for batch in batches):
        raise ValueError(f"x must be a batch [p, n, d]; got shape {list(batches[0].table.shape)}")
    return _evaluate(kdist.pairwise, kernel, batches, normalize=bool(normalize))


@_disable_dynamo
def energy_score(
    forecast: Points,
    observed: Shaped[Tensor, "*batch d"],
    *,
    weights: Weights = None,
    kernel: Kernel = Energy(),
    fair: bool = False,
) -> Float[Tensor, "*batch"]:
    """Return `kdist.energy_score` of `forecast` `[..., m, d]`, or a list, against `observed`."""
    members = _create_batch("forecast", forecast, weights)
    _check_tensor("observed", observed)
    if list(observed.shape) != (expected := [*members.lengths.shape, members.table.shape[1]]):
        raise ValueError(f"observed must have shape {expected}; got {list(observed.shape)}")
    batches = members, _create_batch("observed", observed[..., None, :], None)
    return _evaluate(_score_forecast, kernel, batches, fair=bool(fair))


def _score_forecast(
    forecast: Ragged, observed: Ragged, kernel: Kernel, fair: bool
) -> Float[Array, " count"]:
    points = observed.table[observed.starts]
    return kdist.energy_score(forecast.padded(), points, kernel=kernel, fair=fair)


class _Batch(NamedTuple):
    """Sets of the `rows` of a table, end to end. `weights` is None if they are equal."""

    table: Shaped[Tensor, "v d"]
    weights: Shaped[Tensor, " v"] | None
    rows: Int[np.ndarray, " r"]
    lengths: Int[np.ndarray, "*batch"]


def _check_tensor(name: str, value: object) -> None:
    if not isinstance(value, Tensor) or value.is_complex():
        description = value.dtype if isinstance(value, Tensor) else type(value).__name__
        raise ValueError(f"{name} must be a tensor of real numbers; got {description}")


def _check_sets(
    name: str, points: Shaped[Tensor, "*batch n d"], weights: Shaped[Tensor, "*#batch n"] | None
) -> tuple[Shaped[Tensor, "*batch n d"], Shaped[Tensor, "*batch n"] | None]:
    """Return points `[..., n, d]` and weights `[..., n]` whose batch axes are broadcast."""
    _check_tensor(name, points)
    if points.ndim == 0 or 0 in points.shape[-2:]:
        raise ValueError(f"{name} must have shape [..., n, d], n, d > 0; got {list(points.shape)}")
    points = points[:, None] if points.ndim == 1 else points
    if weights is None:
        return points, None
    _check_tensor(f"the weights of {name}", weights)
    if weights.shape == (expected := points.shape[:-1]):
        return points, weights
    with suppress(ValueError):
        if weights.shape[-1:] == expected[-1:]:
            shape = np.broadcast_shapes(expected, weights.shape)
            return points.expand(*shape, -1), weights.expand(shape)
    shapes = f"{list(expected)}; got {list(weights.shape)}"
    raise ValueError(f"the weights of {name} must have shape {shapes}")


def _create_batch(name: str, points: Points, weights: Weights) -> _Batch:
    """Validate one argument, and leave out the rows that its mask excludes."""
    if isinstance(points, list | tuple):
        if not points:
            raise ValueError(f"{name} must hold at least one set; got an empty list")
        if weights is not None and len(weights) != len(points):
            raise ValueError(f"{name} has {len(points)} sets, but weights for {len(weights)}")
        pairs = enumerate(zip_longest(points, () if weights is None else weights))
        sets, parts = zip(*(_check_sets(f"{name}[{i}]", *pair) for i, pair in pairs), strict=True)
        for index, item in enumerate(sets):
            if item.shape[1:] != sets[0].shape[-1:]:
                shapes = f"[n, {sets[0].shape[-1]}]; got {list(item.shape)}"
                raise ValueError(f"{name}[{index}] must have shape {shapes}")
        table = torch.cat(sets)
        weights = None if weights is None else torch.cat(parts)
        lengths = np.array([len(item) for item in sets])
    else:
        points, weights = _check_sets(name, points, weights)
        table = points.flatten(0, -2)
        weights = None if weights is None else weights.flatten()
        lengths = np.full(points.shape[:-2], points.shape[-2])
    # A float weight of 0 has a gradient, so its row stays. Under `vmap`, a mask cannot be read.
    if weights is not None and not weights.is_floating_point() and lengths.size:
        with suppress(RuntimeError):
            mask = weights.numpy(force=True) != 0
            counts = np.add.reduceat(mask, lengths.cumsum() - lengths.ravel(), dtype=int)
            if counts.all():
                weights = None if weights.dtype == torch.bool else weights
                return _Batch(table, weights, mask.nonzero()[0], counts.reshape(lengths.shape))
    return _Batch(table, weights, np.arange(len(table)), lengths)


def _round_count(count: int) -> int:
    """Round up to a power of 2; beyond 128, to one of four sizes in each octave."""
    power = 1 << (count - 1).bit_length()
    return power if count <= 128 else count + -count % (power // 8)


def _round_sizes(sizes: Sequence[int], min_size: int) -> tuple[int, ...]:
    """Round up to powers of 2. Similar sizes share a bucket, so that buckets do not multiply."""
    powers = tuple(1 << (max(size, min_size) - 1).bit_length() for size in sizes)
    return (max(powers),) * len(powers) if max(powers) <= 4 * min(powers) else powers


def _choose_widths(batches: Sequence[_Batch], min_width: int) -> tuple[int, ...]:
    """Return for each batch a bound of its sets' lengths."""
    max_lengths = [int(batch.lengths.max()) for batch in batches]
    widths = _round_sizes(max_lengths, min_width)
    if any(batch.weights is not None or np.ptp(batch.lengths) for batch in batches):
        return widths
    # Plain arrays seldom change their shape, so the longest takes a finer bucket.
    max_width = _round_count(max(*max_lengths, min_width))
    return tuple(min(width, max_width) for width in widths)


def _pad_items(batch: _Batch, shape: tuple[int, ...], is_rounded: bool) -> _Batch:
    """Broadcast to `shape` and flatten, unless there is one set, and round up the item count."""
    lengths = batch.lengths.ravel()
    count = _round_count(prod(shape)) if is_rounded else prod(shape)
    if len(lengths) in (1, count):
        return batch._replace(lengths=lengths)
    items = np.full(count, lengths.argmin())  # copies, as an empty item would give NaN
    items[: prod(shape)].reshape(shape)[...] = np.arange(len(lengths)).reshape(batch.lengths.shape)
    shifts = np.repeat(lengths.cumsum()[items] - lengths[items].cumsum(), lengths[items])
    return batch._replace(rows=batch.rows[np.arange(len(shifts)) + shifts], lengths=lengths[items])


class _Packed(NamedTuple):
    """A batch in its bucket's shapes: each row's point, weight and item, and each item's rows."""

    table: Shaped[Tensor, "capacity d"]
    weights: Float[Tensor, " capacity"] | None
    items: Int[Tensor, " capacity"]
    starts_and_lengths: Int[Tensor, "2 count"]


def _pack_batches(
    batches: Sequence[_Batch], widths: Sequence[int], dtype: torch.dtype
) -> Iterator[_Packed]:
    capacities = _round_sizes([len(batch.rows) for batch in batches], 128)
    for batch, width, capacity in zip(batches, widths, capacities, strict=True):
        table, weights, rows, lengths = batch
        entries = np.zeros((2, min(capacity, len(lengths) * width)), np.int64)
        entries[:, : len(rows)] = rows, np.arange(len(lengths)).repeat(lengths)
        bounds = np.array([lengths.cumsum() - lengths, lengths], np.int32)
        indices, items, bounds = (torch.from_numpy(a).to(table.device) for a in (*entries, bounds))
        is_integer = not table.is_floating_point() and table.itemsize > 2  # kdist shifts it exactly
        table = table.index_select(0, indices).to(torch.int64 if is_integer else dtype)
        weights = None if weights is None else weights.to(table.device, dtype)[indices]
        yield _Packed(table, weights, items, bounds)


def _convert_leaf(leaf: ArrayLike | Tensor, dtype: torch.dtype, device: torch.device) -> Tensor:
    tensor = leaf if isinstance(leaf, Tensor) else torch.from_numpy(np.array(leaf))
    return tensor.to(device, dtype if tensor.is_floating_point() else None)


def _evaluate(
    function: Callable[..., Array], kernel: Kernel, batches: Sequence[_Batch], **options: bool
) -> Float[Tensor, "..."]:
    """Pad the batches, apply the JAX `function` to them, and remove the padding of its result."""
    (x, x_shape), (y, y_shape) = ((batches[i].table, batches[i].lengths.shape) for i in (0, -1))
    if not callable(kernel):
        raise ValueError(f"kernel must be like kdist.Energy() or a function; got {kernel!r}")
    if x.shape[1] != y.shape[1]:
        raise ValueError(
            f"x and y must have the same dimension d; got {x.shape[1]} and {y.shape[1]}"
        )
    if x.device != y.device:
        raise ValueError(f"the points must be on one device; got {x.device} and {y.device}")
    is_matrix = function is kdist.pairwise
    try:
        shapes = [x_shape, y_shape] if is_matrix else [np.broadcast_shapes(x_shape, y_shape)]
    except ValueError:
        message = f"the batch shapes must broadcast; got {list(x_shape)} and {list(y_shape)}"
        raise ValueError(message) from None
    is_wide = any(table.itemsize > (4 if table.is_floating_point() else 2) for table in (x, y))
    dtype = torch.float64 if is_wide else torch.float32
    shape = sum(shapes, ())
    if not prod(shape):
        return (x[:0] + y[:0]).to(dtype).reshape(shape)

    is_rounded = all(batch.lengths.min() <= MAX_PADDING_LENGTH for batch in batches)
    batches = [_pad_items(batch, shapes[-i], is_rounded) for i, batch in enumerate(batches)]
    min_width = 4 if function is _score_forecast else 32  # only a dense batch computes its padding
    widths = _choose_widths(batches, min_width)
    leaves, structure = jax.tree.flatten(kernel)
    functions = tuple(leaf if callable(leaf) else None for leaf in leaves)
    tensors = [*chain(*_pack_batches(batches, widths, dtype))]
    tensors += [_convert_leaf(leaf, dtype, x.device) for leaf in leaves if not callable(leaf)]
    program = _Program(_call_kdist, (function, (*options.items(),), widths, structure, functions))

    # If each differentiated row belongs to one value, the forward pass can give its gradient too.
    indices = tuple(i for i, t in enumerate(tensors) if t is not None and t.requires_grad)
    counts = [len(batch.lengths) for batch in batches for _ in _Packed._fields]
    is_itemwise = all(i < len(counts) and counts[i] == max(counts) for i in indices)
    if indices and is_itemwise and not is_matrix:
        program = _Program(_add_gradients, (program, indices))
    values = _Bridge.apply(program, *tensors)[0]
    if values.shape != shape:
        values = values[*(slice(prod(axes)) for axes in shapes)].reshape(shape)
    return values


@dataclass(frozen=True)
class _Program:
    """A JAX function from arrays to arrays. Unlike a `partial`, it is compared by value."""

    function: Callable[..., Arrays]
    static_arguments: tuple[Hashable, ...]

    def __call__(self, *arrays: Array) -> Arrays:
        return self.function(*self.static_arguments, *arrays)


def _call_kdist(
    function: Callable[..., Array],
    options: tuple[tuple[str, bool], ...],
    widths: tuple[int, ...],
    structure: jax.tree_util.PyTreeDef,
    functions: tuple[Callable[..., Array] | None, ...],
    *arrays: Array,
) -> Arrays:
    """Take each `_Packed` batch, and then the kernel's leaves that are not `functions`."""
    batches = []
    remaining = iter(arrays)
    for width in widths:
        table, weights, _, (starts, lengths) = islice(remaining, len(_Packed._fields))
        rows = jnp.arange(len(table), dtype=jnp.int32)
        batches.append(Ragged(table, rows, weights, starts, lengths, width))
    kernel = structure.unflatten(next(remaining) if leaf is None else leaf for leaf in functions)
    return (function(*batches, kernel=kernel, **dict(options)),)


def _restrict_inputs(
    program: Callable[..., Arrays], indices: tuple[int, ...], arrays: Arrays
) -> tuple[Callable[..., Arrays], Arrays]:
    """Return `program` as a function of the arrays at `indices`, and those arrays."""

    def call(*values: Array) -> Arrays:
        replacements = dict(zip(indices, values, strict=True))
        return program(*(replacements.get(i, array) for i, array in enumerate(arrays)))

    return call, tuple(arrays[i] for i in indices)


def _add_gradients(program: _Program, indices: tuple[int, ...], *arrays: Array) -> Arrays:
    """Return the values, and each item's gradient in the arrays at `indices`, from one pass."""
    function, primals = _restrict_inputs(program, indices, arrays)
    (values,), pull_back = jax.vjp(function, *primals)
    return values, *pull_back((jnp.ones_like(values),))


def _compute_vjp(
    program: _Program, indices: tuple[int, ...], output_indices: tuple[int, ...], *arrays: Array
) -> Arrays:
    """Take the inputs, and then the cotangents of the outputs at `output_indices`."""
    count = len(arrays) - len(output_indices)
    function, primals = _restrict_inputs(program, indices, arrays[:count])

    def select_outputs(*values: Array) -> Arrays:
        return tuple(array for i, array in enumerate(function(*values)) if i in output_indices)

    return jax.vjp(select_outputs, *primals)[1](arrays[count:])


def _compute_jvp(program: _Program, indices: tuple[int, ...], *arrays: Array) -> Arrays:
    """Take the inputs, and then the tangents of those at `indices`."""
    count = len(arrays) - len(indices)
    return jax.jvp(*_restrict_inputs(program, indices, arrays[:count]), arrays[count:])[1]


def _map_items(program: _Program, axes: tuple[int | None, ...], *arrays: Array) -> Arrays:
    return jax.vmap(program, axes)(*arrays)


@lru_cache(MAX_PROGRAM_COUNT)
def _jit_program(program: _Program, device_type: str, signature: Hashable) -> Callable[..., Arrays]:
    """Return a separate `jit` for each `signature`, so that eviction frees its executable."""
    # On a CPU, higher optimization levels compile for longer and run no faster.
    options = {"xla_backend_optimization_level": 1, "xla_cpu_prefer_vector_width": 512}
    return jax.jit(
        lambda *arrays: program(*arrays), compiler_options=options if device_type == "cpu" else None
    )


def _convert_tensor(tensor: Tensor | None) -> Array | np.ndarray | None:
    if tensor is None:
        return None
    if tensor.is_cpu:  # `jit` imports a NumPy array faster, and accepts any strides
        return tensor.numpy(force=True)
    return jax.dlpack.from_dlpack(tensor.detach().contiguous())


class _Bridge(torch.autograd.Function):
    """Runs a program on tensors. Each derivative and `vmap` of it is the `_Bridge` of another."""

    @staticmethod
    @_disable_dynamo
    def forward(program: _Program, *tensors: Shaped[Tensor, "..."]) -> Tensors:
        device = tensors[0].device
        signature = tuple(None if t is None else (t.shape, t.dtype) for t in tensors)
        # DLPack orders JAX's stream after the current stream of the current CUDA device.
        select = jax.default_device("cpu") if device.type == "cpu" else torch.cuda.device(device)
        with select, jax.enable_x64(tensors[0].itemsize == 8):
            arrays = _jit_program(program, device.type, signature)(*map(_convert_tensor, tensors))
            # The inputs are not copied, so the program must finish before they can be modified.
            return tuple(torch.from_dlpack(array.block_until_ready()) for array in arrays)

    @staticmethod
    def setup_context(context: FunctionCtx, inputs: tuple[Any, ...], outputs: Tensors) -> None:
        context.program, *tensors = inputs
        gradients = outputs[1:] if context.program.function is _add_gradients else ()
        context.set_materialize_grads(False)
        context.save_for_backward(*tensors, *gradients)
        context.save_for_forward(*tensors)

    @staticmethod
    def backward(context: FunctionCtx, *cotangents: Tensor | None) -> tuple[Tensor | None, ...]:
        program = context.program
        needs_gradient = context.needs_input_grad[1:]
        saved = context.saved_tensors
        count = len(needs_gradient)
        indices = tuple(i for i in range(count) if needs_gradient[i])
        present = {i: cotangent for i, cotangent in enumerate(cotangents) if cotangent is not None}
        if not present:
            return (None,) * (1 + count)
        # An enclosing transformation may differentiate more inputs than the forward pass did.
        is_saved = program.function is _add_gradients and program.static_arguments[1] == indices
        if is_saved and list(present) == [0]:
            gradients = []
            for index, gradient in zip(indices, saved[count:], strict=True):
                start = index - index % len(_Packed._fields)
                items = _Packed(*saved[start : start + len(_Packed._fields)]).items
                factors = present[0].index_select(0, items)
                gradients.append(gradient * (factors[:, None] if gradient.ndim == 2 else factors))
        else:
            program = _Program(_compute_vjp, (program, indices, tuple(present)))
            gradients = _Bridge.apply(program, *saved[:count], *present.values())
        return None, *map(dict(zip(indices, gradients, strict=True)).get, range(count))

    @staticmethod
    def jvp(context: FunctionCtx, _: None, *tangents: Tensor | None) -> Tensors:
        present = {i: tangent for i, tangent in enumerate(tangents) if tangent is not None}
        program = _Program(_compute_jvp, (context.program, tuple(present)))
        return _Bridge.apply(program, *context.saved_tensors, *present.values())

    @staticmethod
    def vmap(
        info: Any, in_dims: tuple[int | None, ...], program: _Program, *tensors: Tensor
    ) -> tuple[Tensors, int]:
        items = torch.arange(_round_count(info.batch_size)) % info.batch_size
        inputs = [
            tensor if axis is None else tensor.movedim(axis, 0)[items]
            for tensor, axis in zip(tensors, in_dims[1:], strict=True)
        ]
        axes = tuple(None if axis is None else 0 for axis in in_dims[1:])
        outputs = _Bridge.apply(_Program(_map_items, (program, axes)), *inputs)
        return tuple(output[: info.batch_size] for output in outputs), 0
