"""Loops over blocks of rows, on one device or divided among those of the active mesh.

Under a trace they are JAX's loops. On concrete arrays they run from Python, a fraction of a second
at a time, so that long work shows its progress and stops at Ctrl-C. A loop's body is a `Partial` of
a top-level function, which keeps its compiled code between calls. It must not close over arrays,
which would not reach every device.
"""

from collections.abc import Callable, Iterator
from functools import partial

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.tree_util import Partial
from jaxtyping import ArrayLike, Bool, Int, PyTree

from kdist._core.devices import (
    Placement,
    compile_function,
    count_cores,
    get_step_flops,
    is_long,
    is_x64_enabled,
)
from kdist._core.indexing import ceil_div, round_up
from kdist._core.numerics import is_traced
from kdist._ops.problem import add_compensated
from kdist._ops.segments import gather
from kdist.progress import track


def get_length(tree: PyTree) -> int:
    """Return the size of the first axis of the leaves."""
    return len(jax.tree.leaves(tree)[0])


def take_rows(tree: PyTree, index: PyTree) -> PyTree:
    """Index the first axis of each leaf."""
    return jax.tree.map(lambda leaf: leaf[index], tree)


def gather_rows(tree: PyTree, indices: Int[Array, "..."]) -> PyTree:
    """Do `gather` on each leaf."""
    return jax.tree.map(lambda leaf: gather(leaf, indices), tree)


def split_rows(tree: PyTree, count: int, size: int | None = None, mode: str = "edge") -> PyTree:
    """Reshape each leaf `[n, ...]` to `[count, size, ...]`, padding its end as `jnp.pad` does."""

    def reshape(leaf: Array) -> Array:
        block_size = size or ceil_div(len(leaf), count)
        if padding := count * block_size - len(leaf):
            leaf = jnp.pad(leaf, [(0, padding)] + [(0, 0)] * (leaf.ndim - 1), mode)
        return leaf.reshape(count, block_size, *leaf.shape[1:])

    return jax.tree.map(reshape, tree)


def merge_rows(tree: PyTree, size: int) -> PyTree:
    """Merge each leaf's first two axes, and truncate to `size` rows."""
    return jax.tree.map(lambda leaf: lax.collapse(leaf, 0, 2)[:size], tree)


def choose_block_size(size: int, max_size: int) -> int:
    """Return the size of the least number of equal blocks that cover `size` rows."""
    return round_up(ceil_div(size, ceil_div(size, max_size)), 8)


def count_free_devices() -> int:
    """Return the size of the active mesh, or 1 outside one and inside a `shard_map`."""
    mesh = jax.sharding.get_abstract_mesh()
    return 1 if mesh.empty or mesh.manual_axes else mesh.size


def sum_over_mesh(function: Callable[..., PyTree], *arguments: PyTree) -> PyTree:
    """Sum `function(share, share_count, *arguments)` over a share for each free device."""
    if (device_count := count_free_devices()) == 1:
        return function(jnp.int32(0), 1, *arguments)
    axes = jax.sharding.get_abstract_mesh().axis_names

    @jax.shard_map(in_specs=jax.P(), out_specs=jax.P(), check_vma=False)
    def sum_shares(arguments: PyTree) -> PyTree:
        return lax.psum(function(lax.axis_index(axes), device_count, *arguments), axes)

    return sum_shares(arguments)


def run_steps(function: Partial, count: int) -> Iterator[PyTree]:
    """Yield `function(i)` for each i < `count`, from one compiled call each."""

    def run_step(index: int) -> PyTree:
        return jax.block_until_ready(compile_function(_call)(function, jnp.int32(index)))

    if not jax.sharding.get_abstract_mesh().empty:
        return map(run_step, track(range(count), count))
    return Placement.get_current(float64=is_x64_enabled()).map_lazily(run_step, range(count))


def _call(function: Partial, index: Int[Array, ""]) -> PyTree:
    return function(index)


def map_blocks(
    function: Partial, blocks: PyTree, flop_count: float = 0, checkpoint: bool = True
) -> PyTree:
    """Stack `function(block)` for all blocks, each of which takes about `flop_count` operations.

    Without a `checkpoint`, a gradient keeps the residuals of every block.
    """
    if is_traced((function, blocks)):
        return _map_on_devices(function, blocks, checkpoint)
    count = get_length(blocks)
    if is_long(flop_count):  # then the loops inside the function run from Python too
        steps = track(range(count), count)
        results = [take_rows(function(take_rows(blocks, i)), None) for i in steps]
    else:
        stride = ceil_div(get_step_flops(), int(flop_count) + 1) * count_free_devices()
        step_count = min(round_up(ceil_div(count, stride), count_cores()), count)
        step = Partial(_map_step, function, split_rows(blocks, step_count))
        results = list(run_steps(step, step_count))
    return jax.tree.map(lambda *leaves: jnp.concatenate(leaves)[:count], *results)


def _map_step(function: Partial, steps: PyTree, index: Int[Array, ""]) -> PyTree:
    return _map_on_devices(function, gather_rows(steps, index))


def _map_on_devices(function: Partial, blocks: PyTree, checkpoint: bool = True) -> PyTree:
    """Do `map_blocks` in one program, with the blocks divided among the mesh's devices."""
    device_count = count_free_devices()
    count = get_length(blocks)
    if count == 1:
        return take_rows(function(take_rows(blocks, 0)), None)

    def map_locally(function: Partial, blocks: PyTree) -> PyTree:
        body = jax.checkpoint(function, prevent_cse=False) if checkpoint else function
        return lax.map(body, blocks)

    if device_count == 1:
        return map_locally(function, blocks)
    axes = jax.sharding.get_abstract_mesh().axis_names

    @jax.shard_map(in_specs=(jax.P(), jax.P(axes)), out_specs=jax.P(), check_vma=False)
    def map_shards(function: Partial, shard: PyTree) -> PyTree:
        return lax.all_gather(map_locally(function, take_rows(shard, 0)), axes)

    return merge_rows(map_shards(function, split_rows(blocks, device_count)), count)


def map_rows(function: Partial, rows: PyTree, max_size: int, row_flops: float = 0) -> PyTree:
    """Apply a row-wise function to blocks of at most `max_size` rows."""
    size = get_length(rows)
    if size <= max_size:
        return function(rows)
    blocks = split_rows(rows, ceil_div(size, max_size), choose_block_size(size, max_size))
    return merge_rows(map_blocks(function, blocks, row_flops * max_size), size)


def iterate(
    step: Partial,
    state: PyTree,
    count: int,
    flop_count: float = 0,
    condition: Callable[[PyTree], Array] | None = None,
) -> PyTree:
    """Repeat `state = step(i, state)` `count` times, or until `condition(state)` is false."""
    if is_traced((step, state)):
        return _iterate(condition, step, state, 0, count)
    stride = 1 if is_long(flop_count) else ceil_div(4 * get_step_flops(), int(flop_count) + 1)
    for start in track(range(0, count, stride), ceil_div(count, stride)):
        if condition and not condition(state):
            break
        if is_long(flop_count):  # then the loops inside the step run from Python too
            state = step(jnp.int32(start), state)
        else:
            bounds = jnp.int32(start), jnp.int32(min(start + stride, count))
            state = compile_function(_iterate, 0)(condition, step, state, *bounds)
            jax.block_until_ready(state)
    return state


def _iterate(
    condition: Callable | None, step: Partial, state: PyTree, start: ArrayLike, stop: ArrayLike
) -> PyTree:
    if condition is None:
        return lax.fori_loop(start, stop, lambda i, state: step(jnp.int32(i), state), state)
    return lax.while_loop(
        lambda loop: (loop[0] < stop) & condition(loop[1]),
        lambda loop: (loop[0] + 1, step(*loop)),
        (jnp.int32(start), state),
    )[1]


def sum_terms(term: Partial, count: int, flop_count: float = 0) -> Array:
    """Sum the arrays `term(i)` for i < `count`, with Kahan's compensation."""
    if count == 1:
        return term(jnp.int32(0))
    zeros = jnp.zeros_like(jax.eval_shape(term, jnp.int32(0)))
    return iterate(Partial(_add_term, term), (zeros, zeros), count, flop_count)[0]


def _add_term(term: Partial, index: Int[Array, ""], state: tuple[Array, Array]) -> PyTree:
    # A checkpoint would turn a long term that runs from Python into one program.
    function = jax.checkpoint(term, prevent_cse=False) if is_traced((term, index)) else term
    return add_compensated(state, function(index))


def stack_terms(term: Partial, count: int, flop_count: float = 0) -> Array:
    """Stack the arrays `term(i)` for i < `count`. Unlike `map_blocks`, each has the whole mesh."""
    if count == 1:
        return term(jnp.int32(0))[None]
    like = jax.eval_shape(term, jnp.int32(0))
    zeros = jnp.zeros((count, *like.shape), like.dtype)
    return iterate(Partial(_store_term, term), zeros, count, flop_count)


def _store_term(term: Partial, index: Int[Array, ""], stack: Array) -> Array:
    return lax.dynamic_update_index_in_dim(stack, term(index), index, 0)


@jax.custom_batching.custom_vmap
def is_any_in_batch(flag: Bool[Array, ""]) -> Bool[Array, ""]:
    """Tell whether `flag` is set for this item or, under `vmap`, for any other."""
    return flag


@is_any_in_batch.def_vmap
def _(size: int, is_batched: list[bool], flag: Bool[Array, " b"]) -> tuple[Array, bool]:
    return is_any_in_batch(flag.any()), False


def compute_if(flag: Bool[Array, ""], compute: Callable[[], PyTree], default: PyTree) -> PyTree:
    """Return `compute()` if `flag` is set. Unlike `lax.cond`, this stays lazy under `vmap`."""
    if not is_traced(flag):
        return compute() if flag else default

    def select(default: PyTree) -> PyTree:
        return jax.tree.map(partial(jnp.where, flag), compute(), default)

    return lax.cond(is_any_in_batch(flag), select, lambda default: default, default)
