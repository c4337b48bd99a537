"""The arguments of a function of paired rows, whose two variables lie in different spaces."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.sharding import Mesh
from jaxtyping import Float, PyTree, Real

from kdist._batching import precision
from kdist._batching.buckets import Widths, choose_widths
from kdist._batching.call import Call, get_batch_shape
from kdist._batching.operands import build_segments
from kdist._batching.program import check_sign, mask_items
from kdist._batching.rounding import round_batches
from kdist._core.devices import call_on_mesh, compile_function, is_long
from kdist._core.kernel_forms import as_kernel
from kdist._core.numerics import is_traced
from kdist._core.types import ArrayInput
from kdist._ops.dense import count_flops
from kdist.kernels import BaseKernel, Energy, Kernel, Radial
from kdist.measures import Measure


@dataclass(frozen=True)
class Variables:
    """One checked call for each variable, without the rows that either lacks."""

    calls: list[Call]

    @classmethod
    def create(
        cls,
        kernel: Kernel,
        mesh: Mesh | None,
        x: Real[ArrayInput, "n ..."],
        y: Real[ArrayInput, "n ..."],
        min_count: int,
        others: PyTree = (),
    ) -> Variables:
        """Check two variables, which need `min_count` rows. `others` may be traced too."""
        if isinstance(x, Measure) or isinstance(y, Measure):
            raise ValueError("x and y must be arrays of paired rows, which have no weights")
        calls = [Call.create(kernel, mesh, named, others) for named in ({"x": x}, {"y": y})]
        measures = [mu for call in calls for mu in call.measures.values()]
        if any(map(get_batch_shape, measures)) or len({len(mu.points) for mu in measures}) > 1:
            shapes = f"{list(np.shape(x))} and {list(np.shape(y))}"
            raise ValueError(f"x and y must have shapes [n, d] and [n, e]; got {shapes}")
        if not any(call.is_on_device for call in calls):
            for error in filter(None, map(Call.find_invalid_point, calls)):
                raise error
        if masks := [np.asarray(mu.weights) > 0 for mu in measures if mu.weights is not None]:
            x, y = (mu.points[np.logical_and.reduce(masks)] for mu in measures)
            return cls.create(kernel, mesh, x, y, min_count, others)
        if (count := len(measures[0].points)) < min_count:
            raise ValueError(f"x and y need at least {min_count} rows; got {count}")
        return cls(calls)

    @property
    def kernel(self) -> Kernel:
        """The caller's kernel."""
        return self.calls[0].kernel

    @property
    def size(self) -> int:
        """The number of rows."""
        return len(self.calls[0].measures["x"].points)

    @property
    def is_on_device(self) -> bool:
        """Whether either variable is traced, or lies on another device."""
        return any(call.is_on_device for call in self.calls)

    def rescale(self) -> tuple[Variables, Any]:
        """Scale floats to about 1 if the kernel is a power of r. Return the covariance's factor."""
        kernel = self.kernel
        calls = []
        factor = 1.0
        if not isinstance(kernel, Energy) or is_traced(kernel) or kernel.a:
            return self, factor
        for call in self.calls:
            ((name, (points, _)),) = call.measures.items()
            xp: Any = jnp if call.is_on_device else np
            if points.dtype.kind == "f" and points.dtype.itemsize > 2:
                size = xp.abs(jax.lax.stop_gradient(points) if xp is jnp else points).max()
                unit = xp.ldexp(xp.ones_like(size), xp.frexp(size)[1] - 1)
                call = replace(call, measures={name: Measure(points / unit, None)})
                factor = factor * unit ** (kernel.alpha / 2)
            calls.append(call)
        return Variables(calls), factor

    def get_points(self) -> list[Any]:
        """Return both variables: on a device in JAX's floats, or else in float64.

        For a radial kernel, wide points are measured from a central one.
        """
        if self.is_on_device:
            arrays = [round_batches(call)[0][0].points for call in self.calls]
            return [jnp.asarray(array, jnp.result_type(*arrays)) for array in arrays]
        arrays = [np.asarray(mu.points) for call in self.calls for mu in call.measures.values()]
        if not isinstance(self.kernel, Radial):
            return [array.astype(float) for array in arrays]
        results = []
        for array in (x if x.dtype.kind in "iu" else x.astype(float) for x in arrays):
            sample = np.sort(array[:: len(array) // 9 + 1], axis=0)
            results.append(precision.subtract_origin(array, sample[None, len(sample) // 2]))
        return results

    def transfer_results(self, values: PyTree) -> Any:
        """Return results from the host in the caller's precision, on the caller's device."""
        dtype = np.result_type(*(call.result_dtype for call in self.calls))
        values = jax.tree.map(lambda leaf: leaf.astype(dtype)[()], values)
        return max(self.calls, key=lambda call: call.device is not None).transfer_results(values)

    def run(self, function: Callable, arrays: dict, options: dict, pass_count: float) -> Any:
        """Return `function(kernels, x, y, **arrays, **options)`, with weight 1 on each row.

        It visits all pairs of rows about `pass_count` times.
        """
        static = (function, tuple(options.items()))
        call = self.calls[0]
        points = self.get_points()

        def count_total_flops(widths: Widths) -> float:
            return count_flops(pass_count * widths[0] ** 2, sum(x.shape[1] for x in points))

        is_traced_call = any(call.is_traced for call in self.calls)
        is_eager = is_long(count_total_flops((self.size,))) and not is_traced_call

        def evaluate(arguments: PyTree) -> PyTree:
            kernels = [as_kernel(self.kernel, x.shape[1], x.dtype) for x in arguments[0]]
            run = _evaluate if is_eager else compile_function(_evaluate, 0)
            return run(static, kernels, *arguments)

        if self.is_on_device:
            mask = jnp.ones(self.size, points[0].dtype)
            return call_on_mesh(evaluate, (points, mask, arrays), call.mesh)
        placement = call.get_placement()
        (width,) = choose_widths([self.size], count_total_flops)
        if self.calls[1].requires_float64 or any(map(_requires_float64, points)):
            placement = placement.with_float64()
        points = [np.resize(x.astype(placement.dtype), (width, x.shape[1])) for x in points]
        weights = (np.arange(width) < self.size).astype(placement.dtype)
        arguments = *placement.replicate((points, weights)), arrays
        (values,) = jax.device_get(placement.map(evaluate, [arguments]))
        if any(np.isnan(leaf).any() for leaf in jax.tree.leaves(values)):
            raise call.create_error()
        return self.transfer_results(values)


@np.errstate(all="ignore")
def _requires_float64(points: Float[np.ndarray, "n d"]) -> bool:
    """Tell whether there are outliers, or values whose fourth powers float32 cannot hold."""
    return precision.has_outliers(points) or not 1e-6 < abs(points).max() < 1e6


def _evaluate(
    static: tuple, kernels: list[BaseKernel], points: list[Array], mask: Array, arrays: dict
) -> PyTree:
    is_valid = jnp.array(True)
    variables = []
    for kernel, values in zip(kernels, points, strict=True):
        segments, is_in_domain = build_segments(kernel, Measure(values, None))
        is_valid &= is_in_domain[0] & check_sign(kernel, segments)
        variables.append(Measure(segments.table, mask))
    return mask_items(is_valid, static[0](kernels, *variables, **arrays, **dict(static[1])))
