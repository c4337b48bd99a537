"""Hypothesis strategies for points and measures, and a check for user-defined kernels.

This module needs the `testing` extra: `pip install 'kdist[testing]'`.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import numpy as np
from hypothesis import HealthCheck, Phase, given, settings
from hypothesis import strategies as st

import kdist

__all__ = ["check_kernel", "measures", "points"]

_SET_SIZE, _POOL_SIZE = 8, 256
_TOLERANCE = 1e-7  # relative to max |h|; a square root halves float64's significant digits


@st.composite
def points(draw: st.DrawFn, dim: int = 3, radius: float = 100.0) -> np.ndarray:
    """A strategy for points `[dim]`, which shrink towards small integer coordinates.

    They lie on three grids, so that repeats, collinear points and several scales all occur.
    None is the origin, which has no direction for `Geodesic`.

    Args:
        dim: the number of coordinates.
        radius: the maximum norm. Points with a larger norm are scaled to it.

    >>> from hypothesis import find
    >>> find(points(dim=2), lambda point: point[0] > 1).tolist()
    [2.0, 0.0]
    """
    point = np.array([draw(st.integers(-8, 8)) for _ in range(dim)], float)
    point[0] += not point.any()
    point *= draw(st.sampled_from([1, 1 / 16, 8]))
    return point * min(1.0, radius / float(np.linalg.norm(point)))


@st.composite
def measures(
    draw: st.DrawFn, support: st.SearchStrategy[np.ndarray] | None = None, size: int = _SET_SIZE
) -> kdist.Measure:
    """A strategy for measures of 1 to `size` weighted points.

    Each is padded to `size` rows with zero weights, so a jitted test compiles once.

    Args:
        support: a strategy for their points. By default, `points()`.
        size: the number of rows.

    >>> @given(measures(), measures())
    ... @settings(deadline=None, max_examples=5, database=None)
    ... def test_distances_are_not_negative(mu, nu):
    ...     assert kdist.distance(mu, nu) >= 0
    >>> test_distances_are_not_negative()
    """
    dirac = st.tuples(points() if support is None else support, st.integers(1, 9))
    locations, weights = zip(*draw(st.lists(dirac, min_size=1, max_size=size)), strict=True)
    return kdist.measure(_pad_rows(locations, size), np.pad(weights, (0, size - len(weights))))


def check_kernel(
    kernel: Callable[[jax.Array, jax.Array], jax.Array],
    support: st.SearchStrategy[np.ndarray] | None = None,
    *,
    strict: bool = False,
    max_examples: int = 100,
) -> None:
    """Search for an example on which `kernel` does not give a distance. The search is seeded.

    In order: h is finite and symmetric; h is negative definite; d is zero from a measure to
    itself, symmetric, and obeys the triangle inequality; the gradient of d² is finite, also
    where points coincide.

    Args:
        kernel: a JAX function of two points.
        support: a strategy for points where it is defined. By default `points()`, inside the
            unit ball for `Poincare`.
        strict: also require that d is never zero between different measures, which `Geodesic`
            and `Energy(alpha=2)` do not meet.
        max_examples: how many examples to try for each property.

    Raises:
        AssertionError: naming the first property that fails, with a shrunk counterexample.

    >>> import jax.numpy as jnp
    >>> check_kernel(lambda x, y: jnp.log1p(jnp.sum((x - y) ** 2)), max_examples=10)
    >>> check_kernel(lambda x, y: jnp.sum((x - y) ** 2) ** 1.5)  # doctest: +ELLIPSIS
    Traceback (most recent call last):
    AssertionError: the kernel is not negative definite: ...
    """
    if support is None:
        support = points(radius=0.99) if isinstance(kernel, kdist.Poincare) else points()
    compute_padded_matrix = jax.jit(
        lambda x: jax.vmap(jax.vmap(kernel, (None, 0)), (0, None))(x, x)
    )
    compute_squared_distance = jax.jit(partial(kdist.squared_distance, kernel=kernel))

    def compute_matrix(x: Any) -> np.ndarray:
        padded = _pad_rows(x, 3 * _SET_SIZE if len(x) <= 3 * _SET_SIZE else _POOL_SIZE)
        return np.asarray(compute_padded_matrix(padded), float)[: len(x), : len(x)]

    seen: dict[tuple[float, ...], np.ndarray] = {}

    def check_set(x: list[np.ndarray]) -> None:
        seen.update(zip(map(_get_point_key, x), x, strict=True))
        _check_negative_definite(np.array(x), compute_matrix(x), strict)

    search = partial(_search_counterexample, max_examples)
    measure = measures(support)
    with jax.enable_x64(True):
        search(partial(_check_symmetric, compute_matrix), st.tuples(support, support))
        search(
            check_set, st.lists(support, min_size=2, max_size=_SET_SIZE, unique_by=_get_point_key)
        )
        pool = np.array(list(seen.values())[:_POOL_SIZE])
        _check_pool(pool, compute_matrix(pool), strict)
        search(
            partial(_check_metric, compute_matrix, compute_squared_distance),
            st.tuples(measure, measure, measure),
        )
    search(
        partial(_check_gradient, jax.jit(jax.grad(compute_squared_distance))),
        st.tuples(measure, measure),
    )


def _search_counterexample(
    max_examples: int, check: Callable[[Any], None], examples: st.SearchStrategy
) -> None:
    @given(examples)
    @settings(
        max_examples=max_examples,
        derandomize=True,
        database=None,
        deadline=None,
        phases=[Phase.generate, Phase.shrink],
        report_multiple_bugs=False,
        suppress_health_check=list(HealthCheck),
    )
    def kernel_property(example: Any) -> None:
        check(example)

    kernel_property()


def _check_symmetric(
    compute_matrix: Callable[..., np.ndarray], pair: tuple[np.ndarray, ...]
) -> None:
    h = compute_matrix(pair)
    if not np.isfinite(h).all():
        raise AssertionError(
            f"the kernel is not finite: on {_format_array(pair)}, h is {_format_array(h)}"
        )
    if abs(h[0, 1] - h[1, 0]) > _TOLERANCE * np.abs(h).max() + 1e-14:  # h may be rounding error
        raise AssertionError(
            f"the kernel is not symmetric: on {_format_array(pair)}, h is {_format_array(h)}"
        )


def _maximize_quadratic_form(h: np.ndarray) -> tuple[float, np.ndarray]:
    """Return max Σ c_i c_j h_ij / max |h| over unit vectors c that sum to 0, and the maximizer."""
    zero_sum_basis = np.linalg.svd(np.ones((1, len(h))))[2][1:]
    values, vectors = np.linalg.eigh(zero_sum_basis @ h @ zero_sum_basis.T)
    return values[-1] / np.abs(h).max(initial=1e-8), vectors[:, -1] @ zero_sum_basis


def _check_negative_definite(x: np.ndarray, h: np.ndarray, strict: bool) -> None:
    if not np.isfinite(h).all():
        raise AssertionError(f"the kernel is not finite on some pair of {_format_array(x)}")
    form, c = _maximize_quadratic_form(h)
    if form > (-1e-14 if strict else _TOLERANCE):
        raise AssertionError(
            f"the kernel is not {'' if form > _TOLERANCE else 'strictly '}negative definite: "
            f"Σ c_i c_j h(x_i, x_j) = {c @ h @ c:.4g} "
            f"for x = {_format_array(x)} and c = {_format_array(c)}"
        )


def _check_pool(x: np.ndarray, h: np.ndarray, strict: bool) -> None:
    """Check all drawn points as one set, since many violations appear only in large sets."""
    mask = np.ones(len(x), bool)
    if np.isfinite(h).all() and (maximum := _maximize_quadratic_form(h))[0] > _TOLERANCE:
        # Shrink the counterexample: remove points while the violation remains.
        for i in np.argsort(np.abs(maximum[1])):
            mask[i] = False
            mask[i] = mask.sum() < 2 or _maximize_quadratic_form(h[mask][:, mask])[0] <= _TOLERANCE
    _check_negative_definite(x[mask], h[mask][:, mask], strict=False)
    # A smooth kernel's eigenvalues on many points are below rounding error, so check one pair.
    gaps = 2 * h - np.diag(h) - np.diag(h)[:, None] + np.diag([np.inf] * len(h))
    pair = list(np.unravel_index(gaps.argmin(), gaps.shape))
    _check_negative_definite(x[pair], h[pair][:, pair], strict)


def _check_metric(
    compute_matrix: Callable[..., np.ndarray],
    compute_squared_distance: Callable[..., Any],
    triple: tuple[kdist.Measure, ...],
) -> None:
    a, b, c = triple
    max_entry = np.abs(compute_matrix(np.concatenate([mu.points for mu in triple]))).max()
    tolerance = np.sqrt(_TOLERANCE * max_entry)
    pairs = (a, a), (a, b), (b, a), (b, c), (a, c)
    aa, ab, ba, bc, ac = np.sqrt([compute_squared_distance(mu, nu) for mu, nu in pairs])
    axioms = {
        "d(a, a) = 0": aa <= tolerance,
        "d(a, b) = d(b, a)": abs(ab - ba) <= tolerance,
        "d(a, c) ≤ d(a, b) + d(b, c)": ac <= ab + bc + tolerance,
    }
    for axiom, holds in axioms.items():
        if not holds:
            raise AssertionError(
                f"{axiom} fails for a, b, c = {', '.join(map(_format_measure, triple))}"
            )


def _check_gradient(compute_gradient: Callable[..., Any], pair: tuple[kdist.Measure, ...]) -> None:
    mu, nu = pair
    for other in mu, nu:
        if not np.isfinite(compute_gradient(mu, other).points).all():
            raise AssertionError(
                f"the gradient of d² is not finite between {_format_measure(mu)} "
                f"and {_format_measure(other)}. "
                "If the kernel takes a root at distance 0, guard the root's input with jnp.where"
            )


def _get_point_key(point: np.ndarray) -> tuple[float, ...]:
    return tuple(np.round(point, 9))


def _pad_rows(rows: Any, size: int) -> np.ndarray:
    return np.resize(rows, (size, len(rows[0])))


def _format_array(array: Any) -> str:
    return str(np.round(np.asarray(array, float), 4).tolist())


def _format_measure(mu: kdist.Measure) -> str:
    mask = np.asarray(mu.weights) > 0
    locations, weights = np.asarray(mu.points)[mask], np.asarray(mu.weights)[mask]
    return f"measure({_format_array(locations)}, {_format_array(weights)})"
