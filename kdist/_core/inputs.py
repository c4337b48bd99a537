"""Turn what callers have into points and weights, losing no digit, mask or column name."""

from collections.abc import Iterable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Real

from kdist._core.devices import is_remote
from kdist._core.numerics import is_traced
from kdist._core.types import AnyArray, ArrayInput

MAX_SPARSE_SIZE = 2**28
"""The most entries, zeros included, of a sparse matrix that is made dense."""

Columns = tuple[Any, ...] | None


class _NamedArray(np.ndarray):
    """A data frame's values, which remember its columns until they are indexed or changed."""

    columns: Columns = None

    def __array_wrap__(
        self, array: np.ndarray, context: object = None, return_scalar: bool = False
    ) -> Any:
        return array[()] if return_scalar else array.view(np.ndarray)


def with_columns(points: Real[AnyArray, "... d"], columns: Columns) -> Any:
    """Return points from which `as_points` reads these names again."""
    if columns is None or has_jax_array([points]):
        return points
    named = np.asarray(points).view(_NamedArray)
    named.columns = columns
    return named


def as_points(
    points: Real[ArrayInput, "... n d"], weights: Real[ArrayInput, "... n"] | None, name: str
) -> tuple[Any, Any, Columns]:
    """Return points `[..., n, d]`, weights `[..., n]` or None for equal ones, and column names.

    Shapes and concrete weights are checked. A row with a masked entry gets weight 0.
    """
    columns = get_column_names(points)
    points, masked = as_array(points, name)
    if points.ndim == 0:
        raise ValueError(f"{name} must have shape [n, d] or [n], but is a single number")
    if 0 in points.shape[-2:]:
        raise ValueError(f"{name} has no points: its shape is {list(points.shape)}")
    given_shape = points.shape
    points = points[:, None] if points.ndim == 1 else points
    if weights is None and masked is None:
        return points, None, columns
    label = "weights" if name == "points" else f"the weights of {name}"
    weights = np.ones(points.shape[:-1], bool) if weights is None else as_weights(weights, label)
    if masked is not None and weights.dtype == bool and weights.shape == given_shape:
        weights = weights.reshape(points.shape).all(axis=-1)  # such as `~points.mask`
    try:
        shape = np.broadcast_shapes(points.shape[:-1], weights.shape)
    except ValueError:
        shape = ()
    if not shape or weights.shape[-1:] != points.shape[-2:-1]:
        raise ValueError(
            f"{label} have shape {list(weights.shape)}, but the points {list(points.shape)}"
        )
    if masked is not None:
        weights = _get_namespace(weights).where(
            masked.reshape(points.shape).any(axis=-1), 0, weights
        )
    if not is_traced(weights):
        with jax.ensure_compile_time_eval():
            known = weights if is_remote(weights) else np.asarray(weights)
            check_weights(known.min(axis=-1), known.max(axis=-1), label)
    if points.shape[:-1] != shape:
        points = _get_namespace(points).broadcast_to(points, shape + points.shape[-1:])
    if weights.shape != shape:
        weights = _get_namespace(weights).broadcast_to(weights, shape)
    return points, weights, columns


def as_weights(value: Real[ArrayInput, "... n"], name: str) -> Any:
    """Return weights as an array, with 0 for the masked ones."""
    weights, masked = as_array(value, name)
    return weights if masked is None else np.where(masked, 0, weights)


def as_array(value: Any, name: str) -> tuple[Any, np.ndarray | None]:
    """Return real numbers as an array, and which are masked. JAX arrays stay as they are."""
    masked = None
    if type(value) is not np.ndarray and not isinstance(value, jax.Array):
        value = _convert_container(value, name)
        masked = np.ma.getmaskarray(value) if np.ma.is_masked(value) else None
        value = value if isinstance(value, jax.Array) else np.asarray(value)
    if value.dtype.names:
        value = np.stack([value[field] for field in value.dtype.names], axis=-1)
    if value.dtype == object:
        value = _convert_objects(value if masked is None else np.where(masked, 0, value), name)
    if value.dtype.kind not in "fiub" and not jnp.issubdtype(value.dtype, jnp.floating):
        raise ValueError(f"{name} must hold real numbers, not {value.dtype}")
    return value, masked


def _convert_container(value: Any, name: str) -> Any:
    if hasattr(value, "toarray"):  # SciPy's sparse matrices
        if np.prod(value.shape, dtype=float) > MAX_SPARSE_SIZE:
            raise ValueError(
                f"{name} is a sparse matrix of shape {list(value.shape)}, too large to make "
                "dense: reduce its dimension first"
            )
        return value.toarray()
    if hasattr(value, "detach"):  # PyTorch's tensors, whose narrow floats NumPy lacks
        narrow = value.is_floating_point() and value.element_size() < 4
        return (value.float() if narrow else value).detach().cpu().numpy()
    try:
        if _contains_type(value, jax.Array):
            return jnp.asarray(value)
        return (
            np.ma.stack([*map(np.ma.asanyarray, value)])
            if _contains_type(value, np.ma.MaskedArray)
            else np.asanyarray(value)
        )
    except (ValueError, TypeError) as error:
        raise ValueError(f"{name} has rows of unequal size: see kdist.ragged") from error


def _contains_type(value: object, kind: type) -> bool:
    """Tell whether a list has arrays of this kind, which NumPy's conversion would not preserve."""
    if not isinstance(value, list | tuple):
        return False
    kinds = set(map(type, value))
    nested = kinds <= {list, tuple} and any(_contains_type(row, kind) for row in value[:64])
    return (
        nested
        or any(issubclass(item_type, kind) or item_type is jax.core.Tracer for item_type in kinds)
        or any(isinstance(v, kind) for v in value[:1])
    )


def _convert_objects(cells: np.ndarray, name: str) -> np.ndarray:
    """Return an array of objects as numbers. A cell may hold a vector, as in a data frame."""
    try:
        if cells.size and any(np.ndim(cell) for cell in cells.reshape(len(cells), -1)[0]):
            columns = cells.reshape(len(cells), -1).T
            return np.column_stack([as_array(column.tolist(), name)[0] for column in columns])
        if not any(isinstance(cell, str | bytes) for cell in cells.flat):
            is_integer = all(isinstance(cell, int) and abs(cell) < 2**63 for cell in cells.flat)
            return cells.astype(np.int64 if is_integer else float)
    except TypeError:
        pass
    for index, cell in np.ndenumerate(cells):
        if not hasattr(cell, "__float__") or np.ndim(cell):
            raise ValueError(
                f"{name} must hold real numbers, but {_format_index(index)} holds {cell!r:.40}"
            )
    raise ValueError(f"{name} must hold real numbers")


def as_labels(
    value: Any, name: str, count: int, needed: Real[AnyArray, " n"] | None = None
) -> list[Any]:
    """Return `count` labels as Python's own objects. None of those `needed` may be missing."""
    masked = np.ma.getmask(value)
    labels = np.asarray(value if hasattr(value, "__len__") else list(value), dtype=object)
    if labels.shape != (count,):
        raise ValueError(f"{name} must have shape [{count}], one a row, not {list(labels.shape)}")
    items = labels.tolist()
    if any(issubclass(kind, np.generic) for kind in set(map(type, items))):
        items = [item.item() if isinstance(item, np.generic) else item for item in items]
    # NaN differs from itself, and pandas' NA does not know whether it does.
    if missing := {id(item) for item in set(items) if item is None or (item == item) is not True}:
        masked = masked | np.array([id(item) in missing for item in items])
    require(~(masked & (True if needed is None else np.asarray(needed) > 0)), name, "is missing")
    return items


def get_column_names(value: Any) -> Columns:
    """Return the names of a data frame's or a record array's columns, if it has any."""
    if type(value) is np.ndarray:
        return value.dtype.names
    names = getattr(value, "column_names", getattr(value, "columns", None))
    return None if names is None else tuple(names)


def get_column_order(
    columns: Columns, expected: Columns, names: tuple[str, str]
) -> list[int] | None:
    """Return where each expected column stands among `columns`, or None if they need no change."""
    if columns is None or expected is None or columns == expected:
        return None
    if set(columns) == set(expected) and len(set(columns)) == len(columns) == len(expected):
        return [columns.index(name) for name in expected]
    for labels in (columns, expected):  # the names that pandas and Polars give an array's columns
        if labels in (tuple(range(len(labels))), tuple(f"column_{i}" for i in range(len(labels)))):
            return None
    raise ValueError(
        f"{names[1]} has the columns {list(expected)}, but {names[0]} has {list(columns)}: "
        "give them the same names, or pass plain arrays to match them by position"
    )


def check_weights(
    minimum: Real[ArrayInput, "..."], maximum: Real[ArrayInput, "..."], name: str
) -> None:
    """Refuse weights, given the extremes of each item's."""
    require(maximum < np.inf, name, "must be finite")
    require(minimum >= 0, name, "must not be negative")
    require(maximum > 0, name, "must not all be 0")


def check_finite(
    points: Real[AnyArray, "... n d"], weights: Real[AnyArray, "... n"] | None, name: str
) -> None:
    """Refuse NaN or infinity in a row of positive weight, and say where it is."""
    with jax.ensure_compile_time_eval():
        xp = jnp if is_remote(points) or is_remote(weights) else np
        is_valid = xp.isfinite(points) | (
            weights is not None and xp.asarray(weights)[..., None] == 0
        )
        if is_valid.all():
            return
    *item, row, column = index = np.unravel_index(np.asarray(is_valid).argmin(), is_valid.shape)
    raise ValueError(
        f"{format_item(name, item)} must be finite where the weight is positive, but "
        f"{_format_index((row, column))} is not finite: it holds {np.asarray(points)[index]}"
    )


def require(condition: Any, name: str, message: str) -> None:
    """Raise a `ValueError` that names the argument and the first item that fails `condition`."""
    if not condition.all() if hasattr(condition, "all") else not np.all(condition):
        item = np.unravel_index(np.argmin(np.asarray(condition)), np.shape(condition))
        raise ValueError(f"{format_item(name, item)} {message}")


def format_item(name: str, item: Iterable[Any]) -> str:
    """Name one item of a batch."""
    index = ", ".join(map(str, item))
    return f"{name} (item {index})" if index else name


def has_jax_array(values: Iterable[Any]) -> bool:
    """Tell whether any of the arrays is JAX's, traced or not."""
    return any(isinstance(value, jax.Array) for value in values)


def _get_namespace(array: object) -> Any:
    return jnp if isinstance(array, jax.Array) else np


def _format_index(index: tuple[Any, ...]) -> str:
    axes = ("row", "column") if len(index) <= 2 else ["item"] * (len(index) - 2) + ["row", "column"]
    return ", ".join(f"{axis} {i}" for axis, i in zip(axes, index, strict=False))
