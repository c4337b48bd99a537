"""The arguments of one call of a public function: checked, aligned and broadcast."""

from dataclasses import dataclass, replace
from functools import cached_property
from math import prod
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh
from jaxtyping import Int, PyTree, Real

from kdist._core.devices import Placement, is_remote, is_x64_enabled
from kdist._core.indexing import get_starts
from kdist._core.inputs import Columns, as_points, check_finite, format_item, get_column_order
from kdist._core.kernel_forms import as_kernel
from kdist._core.numerics import is_in_range, is_traced
from kdist._core.types import AnyArray
from kdist.batches import Ragged, normalize_flat_weights
from kdist.kernels import Kernel
from kdist.measures import Measure, MeasureLike

Batch = Measure | Ragged
"""Checked measures, whose weights are None if they are equal."""


def is_wide(dtype: np.dtype) -> bool:
    """Tell whether a cast to float32 could lose digits."""
    return bool(dtype.itemsize > (4 if dtype.kind == "f" else 2))


def get_points(batch: Batch) -> Any:
    """Return the array that holds a batch's coordinates."""
    return batch.table if isinstance(batch, Ragged) else batch.points


def with_points(batch: Batch, points: Real[AnyArray, "... d"]) -> Batch:
    """Return a batch with other coordinates."""
    if isinstance(batch, Ragged):
        return replace(batch, table=points, columns=None)
    return Measure(points, batch.weights)


def get_batch_shape(batch: Batch) -> tuple[int, ...]:
    """Return the shape of a batch's leading axes."""
    return (len(batch),) if isinstance(batch, Ragged) else batch.points.shape[:-2]


def count_items(batch: Batch) -> int:
    """Return the number of measures in a batch of any shape."""
    return prod(get_batch_shape(batch))


@dataclass(frozen=True)
class Call:
    """A kernel, and batches by the names of their parameters.

    Attributes:
        shape: The batches' shapes, broadcast.
        is_traced: Whether any value is unknown.
        device: The device of the caller's JAX arrays, if there are concrete ones.
    """

    kernel: Kernel
    measures: dict[str, Any]
    mesh: Mesh | None
    shape: tuple[int, ...]
    dim: int
    is_traced: bool
    device: jax.Device | None

    @classmethod
    def create(
        cls,
        kernel: Kernel,
        mesh: Mesh | None,
        named: dict[str, MeasureLike],
        others: PyTree = (),
        *,
        broadcast: bool = True,
    ) -> Call:
        """Check the `named` measures. `others` are further arguments that may be traced."""
        if mesh is not None and not isinstance(mesh, Mesh):
            raise ValueError(f"mesh must be a jax.sharding.Mesh; got {mesh!r}")
        measures = _align_columns({name: _convert(value, name) for name, value in named.items()})
        dims = {name: dim for name, mu in measures.items() if (dim := get_points(mu).shape[-1])}
        if len(set(dims.values())) > 1:
            raise ValueError(f"the dimensions must agree, but {_format_values(dims, 'has')}")
        dim = max(dims.values(), default=1)
        shapes = {name: get_batch_shape(batch) for name, batch in measures.items()}
        try:
            is_batched = broadcast and any(shapes.values())
            shape = np.broadcast_shapes(*shapes.values()) if is_batched else ()
        except ValueError:
            listed = _format_values(shapes, "has batch shape")
            raise ValueError(f"the batches must broadcast, but {listed}") from None
        arrays = [a for a in jax.tree.leaves([*measures.values()]) if isinstance(a, jax.Array)]
        has_tracers = is_traced((arrays, as_kernel(kernel, dim, np.float32), others))
        device = None if has_tracers or not arrays else min(arrays[0].devices(), key=lambda d: d.id)
        return cls(kernel, measures, mesh, shape, dim, has_tracers, device)

    def select(self, name: str) -> Call:
        """Return the call with one of its batches, in that one's shape."""
        batch = self.measures[name]
        return replace(self, measures={name: batch}, shape=get_batch_shape(batch))

    @cached_property
    def is_on_device(self) -> bool:
        """Whether the arrays are traced, or lie where the host cannot slice them."""
        return self.is_traced or any(map(is_remote, jax.tree.leaves([*self.measures.values()])))

    @property
    def is_wide(self) -> bool:
        """Whether the points hold more digits than float32."""
        return any(is_wide(get_points(batch).dtype) for batch in self.measures.values())

    @property
    def requires_float64(self) -> bool:
        """Whether the caller has enabled x64 for wide points."""
        return is_x64_enabled() and self.is_wide

    @property
    def result_dtype(self) -> type[np.floating]:
        """The type of the results on the host."""
        return np.float64 if self.is_wide else np.float32

    def get_placement(self) -> Placement:
        """Return where the call runs from the host."""
        return Placement.get_current(self.mesh, self.device, self.requires_float64)

    def get_lengths(self, name: str) -> Int[np.ndarray, "..."]:
        """Return the number of rows in each item of a batch, or an upper bound of it."""
        batch = self.measures[name]
        if not isinstance(batch, Ragged):
            return np.full(get_batch_shape(batch), batch.points.shape[-2])
        if is_traced(batch.lengths):
            return np.full(len(batch), batch.width)
        return np.asarray(batch.lengths)

    def get_mean_length(self, name: str) -> float:
        """Return the mean number of rows in an item; under a trace, an upper bound of it."""
        batch = self.measures[name]
        if not isinstance(batch, Ragged):
            return batch.points.shape[-2]
        is_known = isinstance(batch.lengths, np.ndarray)
        return (batch.lengths.sum() if is_known else len(batch.rows)) / max(len(batch), 1)

    def count_weighted_points(self, name: str) -> Int[np.ndarray, "..."]:
        """Return the number of points of positive weight in each item, or an upper bound of it."""
        batch = self.measures[name]
        if batch.weights is None or self.is_on_device or not count_items(batch):
            return self.get_lengths(name)
        mask = np.asarray(batch.weights) > 0
        if isinstance(batch, Ragged):
            return np.add.reduceat(mask, np.asarray(batch.starts), dtype=int)
        return np.asarray(mask.sum(axis=-1))

    def flatten(self, name: str) -> Ragged:
        """Return a batch as a ragged one, without copying its points."""
        batch = self.measures[name]
        if isinstance(batch, Ragged):
            return batch
        size = batch.points.shape[-2]
        count = count_items(batch)
        lengths = np.full(count, size, np.int32)
        weights = None if batch.weights is None else batch.weights.reshape(-1)
        table = batch.points.reshape(-1, self.dim)
        rows = np.arange(count * size, dtype=np.int32)
        return Ragged(table, rows, weights, get_starts(lengths), lengths, size)

    def get_item_indices(self, name: str) -> Int[np.ndarray, " items"]:
        """Return which item of a batch goes into each item of the call."""
        shape = get_batch_shape(self.measures[name])
        return np.broadcast_to(np.arange(prod(shape)).reshape(shape), self.shape).ravel()

    def move_to_host(self) -> Call:
        """Return the call with NumPy arrays. An array that occurs twice stays one object."""
        if self.device is None:
            return self
        copies = {id(leaf): np.asarray(leaf) for leaf in jax.tree.leaves([*self.measures.values()])}
        batches = jax.tree.map(lambda leaf: copies[id(leaf)], [*self.measures.values()])
        return replace(self, measures=dict(zip(self.measures, batches, strict=True)))

    def transfer_results(self, results: PyTree) -> Any:
        """Transfer results from the host to the device of the caller's arrays."""
        if self.device is None or self.is_on_device:
            return results
        return jax.device_put(results, self.device if self.mesh is None else None)

    def create_error(self) -> ValueError:
        """Return an error that names why an item has no result."""
        return self.find_invalid_point() or ValueError(
            f"kernel={self.kernel!r} fails on these points: it returns NaN, perhaps for a point "
            "with itself; or it is a similarity k, and must be a dissimilarity such as 1 − k; "
            "or the coordinates are too small to square"
        )

    def find_invalid_point(self) -> ValueError | None:
        """Return an error that names the first point outside the kernel's domain, if any."""
        call = self.move_to_host()
        kernel = as_kernel(self.kernel, self.dim, np.float32)
        for name, value in call.measures.items():
            batch = call.flatten(name)
            size = batch.lengths.sum()
            table = batch.table
            with np.errstate(all="ignore"):
                norms = np.einsum("ij,ij->i", table, table, dtype=float, casting="unsafe")
            is_invalid = ~(is_in_range(norms) & kernel.contains(norms))[batch.rows[:size]]
            if batch.weights is not None:
                normalize_flat_weights(batch.weights[:size], batch.lengths)
                is_invalid &= batch.weights[:size] != 0
            if is_invalid.any():
                entry = is_invalid.argmax()
                item = int(np.searchsorted(batch.starts, entry, side="right")) - 1
                label = format_item(name, np.unravel_index(item, get_batch_shape(value)))
                check_finite(batch[item].points, batch[item].weights, label)
                is_too_large = not is_in_range(norms)[batch.rows[entry]]
                reason = "too large to square" if is_too_large else f"not {kernel.domain}"
                return ValueError(
                    f"{label} has a point of positive weight that is {reason}: "
                    f"row {entry - batch.starts[item]}"
                )
        return None


def _convert(value: MeasureLike, name: str) -> tuple[Batch, Columns]:
    if isinstance(value, Ragged):
        return value, value.columns
    points, weights = value if isinstance(value, Measure) else (value, None)
    points, weights, columns = as_points(points, weights, name)
    return Measure(points, weights), columns


def _align_columns(named: dict[str, tuple[Batch, Columns]]) -> dict[str, Batch]:
    """Put the columns of each argument that names them in the order of the first that does."""
    first = next((name for name, (_, columns) in named.items() if columns), "")
    measures = {}
    for name, (batch, columns) in named.items():
        if columns and (order := get_column_order(columns, named[first][1], (name, first))):
            batch = with_points(batch, get_points(batch)[..., order])
        measures[name] = batch
    return measures


def _format_values(values: dict[str, Any], relation: str) -> str:
    return " and ".join(f"{name} {relation} {value}" for name, value in values.items())
