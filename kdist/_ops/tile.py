"""Batches of tiles of the kernel matrix, in XLA operations.

‖x‖² + ‖y‖² − 2x·y is fast, but cancels where the points are close relative to their norms.
Duplicates are set to distance 0. A row with any other cancelled entry is recomputed by differences.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial, reduce
from operator import add
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Bool, Float, Int, PyTree, UInt32

from kdist._core.indexing import ceil_div
from kdist._core.kernel_forms import RadialStack, evaluate_terms, has_gram_form
from kdist._core.numerics import get_cpu_precision, inner, normalize_rows, take_largest
from kdist._ops.cancellation import (
    MIN_SQUARED_CHORD,
    MIN_TYPICAL_RATIO,
    compute_fingerprints,
    gains_from_typical_centre,
    get_margin,
    get_threshold,
)
from kdist._ops.segments import Table, gather, scatter
from kdist.kernels import LOW_DIMENSION, BaseKernel, Extras, Geodesic, GramKernel
from kdist.settings import Settings

MAX_NARROW_WEIGHTS = 8
"""With more columns of weights, their product with a tile costs more than a pass over it."""

MAX_TRANSPOSED_DIMENSION = 16
"""XLA vectorizes along the last axis. Up to this many coordinates would leave it mostly idle."""

TENSOR_CORE_DEPTH = 128
"""Tensor cores truncate as they accumulate, so longer products are summed in parts."""


@dataclass(frozen=True)
class Target:
    """The device that a program is lowered for.

    Attributes:
        platform: "cpu", "cuda" or "other".
        tile_size: The side of the largest square tile that one step may hold.
    """

    platform: str
    tile_size: int

    @classmethod
    def create(cls, platform: str, settings: Settings) -> Target:
        """Return the target of `platform`, with the tile size that `settings` has for it."""
        return cls(platform, settings.get_tile_size(platform))

    def multiply(self, subscripts: str, a: Array, b: Array) -> Array:
        """Return an `einsum` of two matrices with float32's precision, on tensor cores if any."""
        precision = "highest"
        if self.platform == "cpu":
            precision = get_cpu_precision(a.dtype)
        elif a.dtype == jnp.float32 and self._has_tensor_cores:
            precision = "TF32_TF32_F32_X3"
        return jnp.einsum(subscripts, a, b, precision=precision)

    def compute_gram(self, x: Float[Array, "b n d"], y: Float[Array, "b m d"]) -> Array:
        """Return the inner products `[b, n, m]`."""
        if not self._has_tensor_cores or x.shape[2] <= TENSOR_CORE_DEPTH:
            return self.multiply("bid,bjd->bij", x, y)
        count = ceil_div(x.shape[2], TENSOR_CORE_DEPTH)
        parts = zip(jnp.array_split(x, count, 2), jnp.array_split(y, count, 2), strict=True)
        return reduce(add, (self.multiply("bid,bjd->bij", *pair) for pair in parts))

    def apply_weights(self, tiles: Float[Array, "b n m"], weights: Float[Array, "b k m"]) -> Array:
        """Return the weighted row sums `[b, k, n]`."""
        if self.platform != "cpu" and weights.shape[1] <= 4:  # a sum fuses with the profile
            return (tiles[:, None] * weights[:, :, None]).sum(axis=3)
        if weights.shape[1] > MAX_NARROW_WEIGHTS:  # these transposes cancel the caller's
            return self.multiply("bij,bjk->bik", tiles, weights.mT).mT
        # XLA's loop for one vector is faster than its library on two of them, or on tiny tiles.
        is_split = weights.shape[1] == 2 or min(tiles.shape[1:]) < 8
        parts = jnp.split(weights, weights.shape[1] if is_split else 1, axis=1)
        return jnp.hstack([self.multiply("bkj,bij->bki", part, tiles) for part in parts])

    @property
    def _has_tensor_cores(self) -> bool:
        return self.platform == "cuda" and (get_compute_capability() or 8) >= 8


def get_compute_capability() -> float | None:
    """Return the compute capability of the first NVIDIA GPU, or None without one."""
    try:
        return float(jax.local_devices(backend="cuda")[0].compute_capability)
    except RuntimeError:
        return None


def prepare_table(kernel: BaseKernel, points: Float[Array, "v d"]) -> Table:
    """Compute what this kernel's tiles need of each point."""
    return Table(points, _project(kernel, points), compute_fingerprints(points))


def _project(kernel: BaseKernel, points: Float[Array, "... d"]) -> Float[Array, "... d"]:
    is_spherical = isinstance(kernel, Geodesic) and points.shape[-1] > LOW_DIMENSION
    return _normalize(points) if is_spherical else points


@jax.jit
def _normalize(points: Float[Array, "... d"]) -> Float[Array, "... d"]:
    return jnp.nan_to_num(normalize_rows(points))  # as a centre may be 0


class Edge(NamedTuple):
    """The points along one edge of each of b tiles.

    Attributes:
        norms: The squared norms of the coordinates, if the tiles use a Gram matrix.
        coordinates: One array `[b, n, d]`; in low dimension, one `[b, n]` for each coordinate.
    """

    rows: Int[Array, "b n"]
    ids: UInt32[Array, "b n"]
    norms: Float[Array, "b n"]
    coordinates: tuple[Array, ...]
    extras: Extras


def create_edge(
    kernel: BaseKernel,
    rows: Int[Array, "b n"],
    points: Float[Array, "b n d"],
    ids: UInt32[Array, "b n"],
    centres: Float[Array, "b d"],
) -> Edge:
    """Compute what the kernel needs of each projected point."""
    # Fused into the tile's loop, a slice or a sum would stop its vectorization.
    coordinates, extras = lax.optimization_barrier(_embed(kernel, points, centres))
    has_norms = _uses_gram(kernel, points.shape[2])
    norms = inner(*coordinates * 2) if has_norms else jnp.zeros(ids.shape, points.dtype)
    norms, ids = map(lax.optimization_barrier, (norms, ids))
    return Edge(rows, ids, norms, coordinates, extras)


def _uses_gram(kernel: BaseKernel, dim: int) -> bool:
    return isinstance(kernel, GramKernel) and dim > LOW_DIMENSION


def _embed(
    kernel: BaseKernel, points: Float[Array, "b n d"], centres: Float[Array, "b d"]
) -> tuple[tuple[Array, ...], Extras]:
    if not isinstance(kernel, GramKernel):
        return (points,), ()
    extras = jax.vmap(kernel.extras)(points)
    if _uses_gram(kernel, points.shape[2]):
        return (points - _project(kernel, centres)[:, None],), extras
    if isinstance(kernel, Geodesic):  # for any other kernel, a shift would only round
        points = jax.vmap(kernel.embed)(points, centres)
    return jnp.unstack(points, axis=2), extras


class Columns(NamedTuple):
    """The edge y of a batch of tiles, and its Gram matrix with x, if the tiles use one."""

    y: Edge
    gram: Float[Array, "b n m"] | None


@dataclass(frozen=True)
class Tiles:
    """Evaluates a kernel on batches of tiles.

    Attributes:
        kernel: A `BaseKernel`. One that `has_gram_form` is evaluated through squared distances.
        centres: The origin of each tile's coordinates.
        is_typical: Whether the centres are known to be typical.
        tolerances: Those of a `Problem`, for the rows of each tile.
        mask: Which rows are in use, if not all. The others may stay inaccurate, or not finite.
    """

    kernel: Any
    target: Target
    x_table: Table
    y_table: Table
    centres: Float[Array, "b d"]
    is_typical: bool = False
    tolerances: Float[Array, "b n"] | None = None
    mask: Bool[Array, "b n"] | None = None

    def gather_edge(self, table: Table, rows: Int[Array, "b n"]) -> Edge:
        """Gather points, and compute what the kernel needs of each."""
        # Without a barrier, XLA computes each index again for every coordinate.
        rows = lax.optimization_barrier(rows)
        points, ids = gather(table.projected, rows), gather(table.ids, rows)
        return create_edge(self.kernel, rows, points, ids, self.centres)

    def pair(self, x: Edge, y: Edge) -> Columns:
        """Take the product between two edges."""
        gram = self.target.compute_gram(*x.coordinates, *y.coordinates) if self._uses_gram else None
        return Columns(y, gram)

    def pair_with_itself(self, x: Edge) -> Columns:
        """Do `pair(x, x)`, with the norms from the diagonal, so that their own pass is unused."""
        gram = self.pair(x, x).gram
        if gram is None:
            return Columns(x, None)
        diagonal = gram.reshape(len(gram), -1)[:, :: gram.shape[1] + 1]
        return Columns(x._replace(norms=lax.optimization_barrier(diagonal)), gram)

    def evaluate(self, x: Edge, columns: Columns) -> Float[Array, "b n m"]:
        """Return h for all pairs."""
        y = columns.y
        if not has_gram_form(self.kernel):
            return self._evaluate_by_definition(*x.coordinates, *y.coordinates)
        if not isinstance(self.kernel, GramKernel):
            return self._sum_terms(Tiles.evaluate, x, y)
        h = self._evaluate_marked(x, columns)
        sums = self.target.apply_weights(h, jnp.ones_like(h[:, :1]))

        def evaluate_rows(tiles: Array, rows: Array, *points: Array) -> Array:
            return self._evaluate_by_definition(*points)

        return self._recompute_rows(h, jnp.isfinite(sums[:, 0]), x, y, evaluate_rows)

    def multiply(
        self,
        x: Edge,
        columns: Columns,
        weights: Float[Array, "b k m"],
        *,
        with_gradient: bool,
        factors: Float[Array, "b n m"] | None = None,
    ) -> tuple[Float[Array, "b n k"], PyTree[Float[Array, "b n k d"]]]:
        """Return Σ_j h(x_i, y_j) W_kj and, `with_gradient`, its gradient in x_i.

        `factors` scale the entries of the gradient's sum.
        """
        y = columns.y
        is_stack = isinstance(self.kernel, RadialStack)
        if is_stack or (weights.shape[1] > MAX_NARROW_WEIGHTS and not with_gradient):
            # Cancelled rows are replaced before the weights, which then apply only once.
            tiles = replace(self, is_typical=self.is_typical and not is_stack)
            terms = evaluate_terms(
                self.kernel, lambda kernel: replace(tiles, kernel=kernel).evaluate(x, columns)
            )
            return jnp.hstack([self.target.apply_weights(h, weights) for h in terms]).mT, None
        multiply_exactly = partial(self._multiply_by_definition, with_gradient)
        if not has_gram_form(self.kernel):
            return multiply_exactly(weights, factors, *x.coordinates, *y.coordinates)
        if not isinstance(self.kernel, GramKernel):
            options = {"weights": weights, "with_gradient": with_gradient, "factors": factors}
            return self._sum_terms(Tiles.multiply, x, y, **options)
        # A centre is assumed to be typical, and then checked for each row.
        is_assumed = self._uses_gram and gains_from_typical_centre(self.kernel)
        is_assumed &= not self.is_typical and factors is None and self.tolerances is None
        assumed = replace(self, is_typical=True) if is_assumed else self
        h = assumed._evaluate_marked(x, columns)
        gradient = (
            assumed._compute_gradient(x, columns, weights, factors) if with_gradient else None
        )
        if is_assumed:
            masses = abs(weights).sum(axis=1, keepdims=True)
            all_sums = self.target.apply_weights(h, jnp.hstack([weights, masses]))
            sums, scales = all_sums[:, :-1], all_sums[:, -1]
            limits = MIN_TYPICAL_RATIO * self.kernel.from_squared(x.norms, (), ())
            is_accurate = jnp.isfinite(scales) & (scales >= limits * masses.sum(axis=2))
        else:
            sums = self.target.apply_weights(h, weights)
            is_accurate = jnp.isfinite(sums[:, 0])

        def multiply_rows(tiles: Array, rows: Array, *points: Array) -> PyTree:
            row_factors = None if factors is None else gather(_merge_axes(factors), rows)
            return multiply_exactly(gather(weights, tiles), row_factors, *points)

        return self._recompute_rows((sums.mT, gradient), is_accurate, x, y, multiply_rows)

    @property
    def _uses_gram(self) -> bool:
        return _uses_gram(self.kernel, self.centres.shape[1])

    def _sum_terms(self, method: Callable[..., PyTree], x: Edge, y: Edge, **options: Any) -> Any:
        """Apply a method that is linear in the kernel to each term of a `Sum`."""
        results = []
        for term in self.kernel.terms:
            tiles = replace(self, kernel=term)
            rows, columns = (
                create_edge(term, s.rows, _project(term, *s.coordinates), s.ids, self.centres)
                for s in (x, y)
            )
            results.append(method(tiles, rows, tiles.pair(rows, columns), **options))
        factor = jnp.asarray(self.kernel.factor, self.centres.dtype)
        return jax.tree.map(lambda *terms: factor * reduce(add, terms), *results)

    def _compute_squared_distances(
        self, x: Edge, y: Edge, gram: Array | None
    ) -> tuple[Array, Array, Array | None]:
        """Return r², which entries were set to 0, and which have cancelled, if any can."""
        is_duplicate = x.ids[:, :, None] == y.ids[:, None]
        if gram is not None:
            norms = x.norms[:, :, None] + y.norms[:, None]
            r2 = norms - 2 * gram
            limits = (
                get_threshold(self.kernel, self.centres.shape[1], is_typical=self.is_typical)
                * norms
            )
            if self.is_typical and (margin := get_margin(self.kernel)) is not None:
                limits -= jnp.where(is_duplicate, 0, margin.astype(r2.dtype))
            is_close = r2 <= limits
            is_antipodal = jnp.zeros((), bool)
            if isinstance(self.kernel, Geodesic):
                is_close |= r2 <= MIN_SQUARED_CHORD
                is_antipodal = r2 > self.kernel.farthest
            has_cancelled = (is_close & ~is_duplicate) | is_antipodal
            if self.tolerances is not None:
                error = 8 * jnp.finfo(r2.dtype).eps * norms
                is_tolerated = error < self.tolerances[:, :, None] ** 2
                is_close &= ~is_tolerated | is_duplicate | (r2 <= error)
                has_cancelled &= ~is_tolerated
        else:
            r2 = reduce(add, map(jnp.square, _subtract_coordinates(x, y)))
            is_close = jnp.zeros((), bool)
            has_cancelled = None
            if isinstance(self.kernel, Geodesic):  # duplicates may be embedded a rounding apart
                is_close = is_duplicate & (r2 < 2**-30)
        return jnp.where(is_close, 0, r2), is_close, has_cancelled

    def _evaluate_marked(self, x: Edge, columns: Columns) -> Float[Array, "b n m"]:
        """Return h, with infinity where it has cancelled: that reaches a row's sum at no cost."""
        r2, _, has_cancelled = self._compute_squared_distances(x, *columns)
        h = self.kernel.from_squared(r2, *_align_extras(x, columns.y))
        return h if has_cancelled is None else h + jnp.where(has_cancelled, jnp.inf, 0)

    def _compute_gradient(
        self, x: Edge, columns: Columns, weights: Array, factors: Array | None
    ) -> Float[Array, "b n k d"]:
        """Apply the chain rule to the derivatives of h in r² and in the extras of x."""
        if self.target.platform == "cpu":  # where storing what h has computed is slower than this
            x, columns = lax.optimization_barrier((x, columns))
        y = columns.y
        r2, is_close, _ = self._compute_squared_distances(x, *columns)
        x_extras, y_extras = _align_extras(x, y)
        x_extras = tuple(jnp.broadcast_to(extra, r2.shape) for extra in x_extras)
        differentiate = jax.vjp(partial(self.kernel.from_squared, y=y_extras), r2, x_extras)[1]
        derivatives = differentiate(jnp.ones_like(r2) if factors is None else factors)
        by_r2, by_extras = jax.tree.map(partial(jnp.where, is_close, 0), derivatives)
        by_coordinates: tuple[Array, ...]
        apply_weights = partial(self.target.apply_weights, weights=weights)
        if self._uses_gram:
            (u,), (v,) = x.coordinates, y.coordinates
            factors = (2 * weights[:, :, None] * by_r2[:, None]).reshape(len(u), -1, v.shape[1])
            totals = self.target.apply_weights(factors, jnp.ones_like(weights[:, :1]))
            product = self.target.multiply("bij,bjd->bid", factors, v)
            shape = len(u), weights.shape[1], u.shape[1], -1
            by_coordinates = (totals.reshape(shape) * u[:, None] - product.reshape(shape),)
        else:
            if self.target.platform == "cpu":  # or each coordinate's loop repeats a part of it
                by_r2 = lax.optimization_barrier(by_r2)
            differences = _subtract_coordinates(x, y)
            by_coordinates = tuple(2 * apply_weights(by_r2 * value) for value in differences)
        by_embedding = by_coordinates, tuple(map(apply_weights, by_extras))
        points = gather(self.x_table.points, x.rows)

        def embed(points: Float[Array, "b n d"]) -> PyTree:
            return _embed(self.kernel, _project(self.kernel, points), self.centres)

        return jax.vmap(jax.vjp(embed, points)[1], 1, 2)(by_embedding)[0]

    def _evaluate_by_definition(self, x: Float[Array, "b n d"], y: Float[Array, "b m d"]) -> Array:
        return jax.vmap(partial(evaluate_by_definition, self.kernel))(x, y)

    def _multiply_by_definition(
        self, with_gradient: bool, weights: Array, factors: Array | None, x: Array, y: Array
    ) -> tuple[Array, Array | None]:
        if not with_gradient:
            return self.target.apply_weights(self._evaluate_by_definition(x, y), weights).mT, None
        factors = jnp.ones_like(weights[:, :1]) if factors is None else factors
        if x.shape[2] <= MAX_TRANSPOSED_DIMENSION:
            evaluate = partial(_map_transposed, jax.value_and_grad(self.kernel.evaluate))
            h, terms = jax.vmap(evaluate)(x, y)
            terms = lax.collapse(terms * factors[:, :, None], 1, 3)
            sums = self.target.apply_weights(terms, weights)
            gradient = sums.reshape(len(x), -1, *x.shape[1:]).swapaxes(1, 2)
        else:
            h, differentiate = jax.vjp(lambda x: self._evaluate_by_definition(x, y), x)
            cotangents = weights[:, :, None] * (factors * jnp.ones_like(h))[:, None]
            (gradient,) = jax.vmap(differentiate, 1, 2)(cotangents)
        return self.target.apply_weights(h, weights).mT, gradient

    def _recompute_rows(
        self,
        results: PyTree,
        is_accurate: Bool[Array, "b n"],
        x: Edge,
        y: Edge,
        compute_rows: Callable[..., PyTree],
    ) -> PyTree:
        """Replace the rows of `results` `[b, n, ...]` that are not accurate.

        One step takes t groups of q rows, each of which shares one tile's columns. `compute_rows`
        gets those tiles' indices `[t]`, the rows' indices `[t, q]` among all b·n, their points
        `[t, q, d]`, and the columns `[t, m, d]`.
        """
        if not self._uses_gram:
            return results
        size = x.rows.shape[1]
        max_row_count = self.target.tile_size**2 // (y.rows.shape[1] * self.centres.shape[1])
        # A small tile seldom has enough cancelled rows to fill a group.
        group_size = max(min(size * y.rows.shape[1] // 2**15, size, max_row_count), 1)
        # On a CPU, a longer sum would be divided among threads, which takes longer than the sum.
        group_count = max(min(max_row_count // 64, x.rows.size) // group_size, 1)

        def recompute(state: tuple[PyTree, Array]) -> tuple[PyTree, Array]:
            results, pending = state
            flags, indices = take_largest(pending, group_count * group_size)
            rows = indices.reshape(group_count, group_size)
            tiles = lax.div(rows[:, 0], jnp.int32(size))
            x_points = gather(self.x_table.points, gather(x.rows.ravel(), rows))
            y_points = gather(self.y_table.points, gather(y.rows, tiles))
            exact = jax.tree.map(_merge_axes, compute_rows(tiles, rows, x_points, y_points))
            if group_size > 1:  # a row outside its group's tile stays pending
                is_inside = lax.div(rows, jnp.int32(size)) == tiles[:, None]
                indices = jnp.where(is_inside.ravel(), indices, len(pending))
            results = jax.tree.map(lambda old, new: scatter(old, indices, new), results, exact)
            return results, pending.at[indices].subtract(flags, wrap_negative_indices=False)

        def is_pending(state: tuple[PyTree, Array]) -> Array:
            return state[1].sum() > 0

        is_needed = ~is_accurate if self.mask is None else ~is_accurate & self.mask
        pending = is_needed.ravel().astype(jnp.float32)
        flat = jax.tree.map(_merge_axes, results)
        flat = lax.while_loop(is_pending, recompute, (flat, pending))[0]
        return jax.tree.map(lambda new, old: new.reshape(old.shape), flat, results)


def evaluate_by_definition(
    kernel: BaseKernel, x: Float[Array, "n d"], y: Float[Array, "m d"]
) -> Float[Array, "n m"]:
    """Return h for all pairs, from their differences. JAX can differentiate it to any order."""
    if x.shape[1] <= MAX_TRANSPOSED_DIMENSION:
        return _map_transposed(kernel.evaluate, x, y)
    return jax.vmap(jax.vmap(kernel.evaluate, (None, 0)), (0, None))(x, y)


def _map_transposed(
    function: Callable[[Array, Array], PyTree], x: Float[Array, "n d"], y: Float[Array, "m d"]
) -> PyTree[Float[Array, "n ... m"]]:
    """Apply `function` to all pairs, with the points of y along the last axis."""
    pairs = jnp.broadcast_arrays(x[:, :, None], lax.optimization_barrier(y.T)[None])
    return jax.vmap(jax.vmap(function, 1, -1))(*pairs)


def _merge_axes(array: Float[Array, "b n ..."]) -> Float[Array, "b*n ..."]:
    return lax.collapse(array, 0, 2)


def _subtract_coordinates(x: Edge, y: Edge) -> list[Float[Array, "b n m"]]:
    pairs = zip(x.coordinates, y.coordinates, strict=True)
    return [u[:, :, None] - v[:, None] for u, v in pairs]


def _align_extras(x: Edge, y: Edge) -> tuple[Extras, Extras]:
    return tuple(u[:, :, None] for u in x.extras), tuple(v[:, None] for v in y.extras)
