"""Run a program on input from the host, slice by slice."""

from collections import defaultdict
from dataclasses import replace
from functools import partial
from itertools import compress
from math import prod
from threading import Lock
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import Array
from jaxtyping import Bool, Float, Int, PyTree

from kdist._batching.call import Call
from kdist._batching.program import NO_ARRAYS, Arrays, ItemProgram, Program
from kdist._batching.rounding import MAX_EXTENT_RATIO, may_use_float32
from kdist._batching.slices import (
    Group,
    Packed,
    Slice,
    get_batch,
    pack_slice,
    plan_slices,
    share_table,
)
from kdist._core.devices import Placement, compile_function, is_long
from kdist._core.kernel_forms import as_kernel
from kdist._ops.loops import take_rows
from kdist._ops.matvec import Share
from kdist._ops.segments import Layout, Segments, Table
from kdist._ops.tile import prepare_table
from kdist.batches import Ragged
from kdist.kernels import GramKernel


class Part(NamedTuple):
    """The results of some items. The last axis of a leaf may end with padding."""

    items: Int[np.ndarray, " p"]
    values: PyTree


def map_slices(program: Program, call: Call, arrays: Arrays = NO_ARRAYS) -> list[Part]:
    """Return the results of a concrete call. Later parts replace items of earlier ones."""
    if not (count := prod(call.shape)):
        return []
    call = call.move_to_host()
    keeps_rows = isinstance(program, ItemProgram)
    batches = [get_batch(call, name, keeps_rows) for name in call.measures]
    groups = [[batch] for batch in batches]
    if program.joins:
        first = np.zeros(count, int)
        groups = [[batch if len(batch) == count else batch.view(first) for batch in batches]]
    run = partial(_run_slices, program, call, arrays, groups)
    placement = call.get_placement()
    placement = placement if may_use_float32(call) else placement.with_float64()
    parts, failed = run(np.arange(count), placement)
    if len(failed) and not placement.float64:
        more_parts, failed = run(failed, placement.with_float64())
        parts += more_parts
    if len(failed):
        raise call.create_error()
    return parts


def find_valid_items(program: Program, values: PyTree, is_float64: bool) -> Bool[np.ndarray, " s"]:
    """Tell which items have results that neither are NaN nor need float64."""
    leaves = [leaf for leaf in jax.tree.leaves(values) if leaf.dtype.kind == "f"]
    is_invalid: Any = sum((leaf != leaf).reshape(len(leaf), -1).any(axis=1) for leaf in leaves)
    if isinstance(program, ItemProgram) and program.requires_float64 and not is_float64:
        is_invalid += program.requires_float64(values)
    return is_invalid == 0


def _run_packed(
    program: Program,
    tables: list[Table | None],
    kernel: GramKernel,
    groups: list[Packed],
    arrays: Arrays,
    squared_extents: Float[Array, " s"] | None,
    share: Share,
) -> tuple[PyTree, Float[Array, " s"] | None]:
    """Return a slice's results, and the least mean of h at which its rounding is harmless."""
    operands = []
    for table, (points, rows, weights) in zip(tables, groups, strict=True):
        if table is None:
            operands.append(Segments.create_dense(points, weights))
        else:
            layout = Layout.create_dense(*rows.shape)
            weights = weights.reshape(layout.size, -1)
            operands.append(Segments(table.points, rows.ravel(), weights, layout, table))
    values = program(kernel, operands, share, arrays)
    if squared_extents is None:
        return values, None
    return values, kernel.from_squared(squared_extents / MAX_EXTENT_RATIO**2, (), ())


def _run_slices(
    program: Program,
    call: Call,
    arrays: Arrays,
    groups: list[Group],
    items: Int[np.ndarray, " p"],
    placement: Placement,
) -> tuple[list[Part], Int[np.ndarray, " failed"]]:
    """Return the results of some items in one precision, and which of them failed."""
    dtype = placement.dtype
    locks = defaultdict[tuple, Lock](Lock)
    item_program = program if isinstance(program, ItemProgram) else None
    rejects_outliers = bool(item_program and item_program.rejects_outliers)
    if item_program and not placement.float64:
        program = item_program.without_outliers()
    with jax.enable_x64(placement.float64):
        kernel = as_kernel(call.kernel, call.dim, dtype)

    def prepare(points: Float[Any, "v d"]) -> Table:
        points = placement.replicate(points)
        if item_program:
            return Table(points, points, placement.replicate(np.zeros(0, np.uint32)))
        # Outside `jit`, which would return copies of the points.
        return placement.map(partial(prepare_table, kernel), [points])[0]

    shared = table = None
    if len(items) == prod(call.shape) and any(type(v) is Ragged for v in call.measures.values()):
        batches = [batch for group in groups for batch in group]
        with np.errstate(all="ignore"):
            shared = share_table(kernel, batches, dtype, may_round=not item_program)
    if shared:
        table = prepare(shared.rounded.points[0][0])
    elif isinstance(program, ItemProgram):
        program = replace(program, is_packed=True)

    def run_slice(part: Slice) -> tuple[Part | None, np.ndarray]:
        with np.errstate(all="ignore"):
            packed, rounded = pack_slice(kernel, groups, part, shared, dtype, rejects_outliers)
        if not rounded.is_valid.any():
            return None, part.items
        tables: list[Table | None] = [table] * len(packed)
        if table is None and part.share_count > 1:  # or each share would prepare all the points
            tables = [prepare(group.points.reshape(-1, call.dim)) for group in packed]
            packed = [group.with_rows() for group in packed]
        item_arrays = arrays._replace(by_item=take_rows(arrays.by_item, part.padded_items))
        arguments = kernel, packed, item_arrays, None if item_program else rounded.squared_extents

        def run_share(index: int) -> PyTree:
            inputs = *arguments, Share(np.int32(index), part.share_count)
            inputs = inputs if placement.mesh is None else placement.replicate(inputs)
            if is_long(part.flop_count / part.share_count) and item_program:
                return jax.device_get(_run_packed(program, tables, *jax.device_put(inputs)))
            # One thread compiles each shape. The call does not wait for its result.
            with locks[part.size, part.widths]:
                results = compile_function(_run_packed)(program, tables, *inputs)
            return jax.tree.map(np.asarray, results)

        if part.share_count == 1:
            values, min_means = run_share(0)
        else:
            results = placement.map(run_share, range(part.share_count))
            values = sum(result[0].astype(float) for result in results)
            min_means = results[0][1]
        is_valid = rounded.is_valid & find_valid_items(program, values, placement.float64)
        if min_means is not None:
            is_valid &= abs(values).max(axis=1) >= min_means
        if item_program and item_program.returns_points and rounded.origins is not None:
            values = values._replace(points=values.points.astype(float) + rounded.origins)
        count = len(part.items)
        return Part(part.items, take_rows(values, slice(count))), part.items[~is_valid[:count]]

    slices = plan_slices(program, groups, items, placement, is_shared=bool(shared))
    is_divided = [part.share_count > 1 or is_long(part.flop_count) for part in slices]
    results = placement.map(
        run_slice, [s for s, x in zip(slices, is_divided, strict=True) if not x]
    )
    for part in compress(slices, is_divided):  # each of these has threads of its own
        results += placement.map(run_slice, [part])
    return [part for part, _ in results if part], np.concatenate([failed for _, failed in results])
