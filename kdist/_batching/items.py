"""Run a program on every item of a call: whole on a device, or else from the host."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial, reduce
from operator import and_
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.tree_util import Partial
from jaxtyping import PyTree

from kdist._batching.call import Batch, Call, count_items
from kdist._batching.host import Part, find_valid_items, map_slices
from kdist._batching.operands import broadcast_batch, build_segments
from kdist._batching.program import NO_ARRAYS, Arrays, Program, mask_items
from kdist._batching.rounding import round_batches
from kdist._core.devices import call_on_mesh, is_long
from kdist._core.indexing import ceil_div, round_to_power_of_2, round_up
from kdist._core.kernel_forms import as_kernel
from kdist._ops.loops import count_free_devices, map_blocks, merge_rows, split_rows
from kdist._ops.matvec import FULL_SHARE, Share
from kdist.batches import Ragged
from kdist.kernels import BaseKernel
from kdist.measures import Measure
from kdist.progress import track
from kdist.settings import get_tile_size


def map_items(program: Program, call: Call, arrays: Arrays = NO_ARRAYS) -> Any:
    """Return the program's results in the call's batch shape.

    They are in JAX if the call `is_on_device`, and else in NumPy. `arrays.by_item` have one row for
    each item.
    """

    def reshape(results: PyTree) -> PyTree:
        return jax.tree.map(lambda leaf: leaf.reshape(call.shape + leaf.shape[1:])[()], results)

    count = math.prod(call.shape)
    if count and call.is_on_device:
        results = _run_on_device(program, call, arrays)
        if call.is_traced or find_valid_items(program, results, call.requires_float64).all():
            return reshape(results)
    # For a concrete call on a device, this names the error, or computes in float64.
    parts = map_slices(program, call, arrays) or [_create_empty_part(program, call, arrays)]

    def assemble(*leaves: np.ndarray) -> Any:
        shape = max(leaf.shape[1:] for leaf in leaves)
        dtype = call.result_dtype if leaves[0].dtype.kind == "f" else leaves[0].dtype
        result = np.zeros((count, *shape), dtype)
        for (items, _), leaf in zip(parts, leaves, strict=True):
            index: tuple = items, *map(slice, leaf.shape[1:])
            result[index] = leaf
        return jnp.asarray(result) if call.is_on_device else result

    return reshape(jax.tree.map(assemble, *(values for _, values in parts)))


def _create_empty_part(program: Program, call: Call, arrays: Arrays) -> Part:
    """Return the results of no items, in the right shapes."""
    lengths = [max(int(call.get_mean_length(name)), 1) for name in call.measures]
    batches = [Measure(np.ones((length, call.dim), np.float32), None) for length in lengths]
    by_item = jax.tree.map(lambda a: np.zeros((1, *a.shape[1:]), a.dtype), arrays.by_item)
    kernel = as_kernel(call.kernel, call.dim, np.float32)
    arrays = arrays._replace(by_item=by_item)
    types = _run_compiled.eval_shape(program, (), kernel, _Unique.wrap(batches), arrays, FULL_SHARE)
    values = jax.tree.map(lambda leaf: np.zeros((0, *leaf.shape[1:]), leaf.dtype), types)
    return Part(np.zeros(0, int), values)


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class _Unique:
    """A pytree in which an array that occurs twice, as a table may, is one array inside `jit`."""

    leaves: list[Any]
    structure: Any = field(metadata={"static": True})
    indices: tuple[int, ...] = field(metadata={"static": True})

    @classmethod
    def wrap(cls, tree: PyTree) -> _Unique:
        leaves, structure = jax.tree.flatten(tree)
        unique = {id(leaf): leaf for leaf in leaves}
        return cls([*unique.values()], structure, tuple(map([*unique].index, map(id, leaves))))

    def unwrap(self) -> Any:
        return self.structure.unflatten(self.leaves[index] for index in self.indices)


def _run_on_device(program: Program, call: Call, arrays: Arrays) -> PyTree:
    kernel = as_kernel(call.kernel, call.dim, np.float64 if call.requires_float64 else np.float32)
    run: Callable = _run_compiled
    batches, origin = round_batches(call)
    share_count = 1
    if not call.is_traced:
        lengths = list(map(call.get_mean_length, call.measures))
        lengths = [sum(lengths)] if program.joins else lengths
        flop_count = program.count_flops(call.dim, lengths) * math.prod(call.shape)
        if program.is_shareable:
            share_count = round_to_power_of_2(int(flop_count / call.get_placement().step_flops) + 1)
        elif is_long(flop_count):
            run = _run

    def run_share(share: Share) -> PyTree:
        arguments = kernel, _Unique.wrap(batches), arrays
        return call_on_mesh(lambda a: run(program, call.shape, *a, share), arguments, call.mesh)

    if share_count > 1:
        shares = (Share(index, share_count) for index in track(range(share_count), share_count))
        return sum(run_share(share).block_until_ready() for share in shares)
    results = run_share(FULL_SHARE)
    if origin is not None and getattr(program, "returns_points", False):
        origin = jnp.asarray(origin, results.points.dtype).reshape(-1, 1, call.dim)
        return results._replace(points=results.points + origin)
    return results


def _run(
    program: Program,
    shape: tuple[int, ...],
    kernel: BaseKernel,
    batches: _Unique,
    arrays: Arrays,
    share: Share,
) -> PyTree:
    batched: dict[int, Any] = {}
    shared: dict[int, Batch] = {}
    for index, batch in enumerate(batches.unwrap()):
        if count_items(batch) == 1:
            shared[index] = batch
        else:
            batched[index] = broadcast_batch(batch, shape)
    function = Partial(_run_chunk, program, kernel, share, shared, arrays.shared)
    if not batched or any(isinstance(batch, Ragged) for batch in batched.values()):
        return function((batched, arrays.by_item))
    # The ops copy their points, so a dense batch goes in chunks, which also stay on their devices.
    chunk_count = _count_chunks(
        math.prod(shape), sum(batch.points.size for batch in batched.values())
    )
    flat = {
        index: jax.tree.map(partial(_flatten_batch_axes, batch.points.ndim - 2), batch)
        for index, batch in batched.items()
    }
    chunks = split_rows((flat, arrays.by_item), chunk_count)
    # Outside a trace the chunks run one by one, each with its own loops.
    return merge_rows(map_blocks(function, chunks, math.inf, checkpoint=False), math.prod(shape))


_run_compiled = jax.jit(_run, static_argnums=1)


def _run_chunk(
    program: Program,
    kernel: BaseKernel,
    share: Share,
    shared: dict[int, Batch],
    shared_arrays: dict[str, Array],
    chunk: tuple[dict[int, Batch], dict[str, Array]],
) -> PyTree:
    batches = [batch for _, batch in sorted((shared | chunk[0]).items())]
    groups = [[batch] for batch in batches]
    if program.joins:
        shape = (max(map(count_items, batches)),)
        groups = [[broadcast_batch(batch, shape) for batch in batches]]
    operands, masks = zip(*(build_segments(kernel, *group) for group in groups), strict=True)
    results = program(kernel, operands, share, Arrays(shared_arrays, chunk[1]))
    return mask_items(reduce(and_, masks), results)


def _flatten_batch_axes(axis_count: int, array: Array) -> Array:
    return lax.collapse(array, 0, axis_count)


def _count_chunks(item_count: int, coordinate_count: int) -> int:
    """Return a number of chunks that fits the memory limit, and if possible needs no padding."""
    device_count = count_free_devices()
    min_count = round_up(ceil_div(coordinate_count, get_tile_size() ** 2), device_count)
    if min_count > item_count:  # with fewer items than devices, the op divides their rows
        return item_count if item_count >= device_count else 1
    counts = range(min_count, 2 * min_count, device_count)
    return next((count for count in counts if item_count % count == 0), min_count)
