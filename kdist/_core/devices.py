"""Where calls run: on host threads that feed one device, or across a mesh."""

import os
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from functools import cache

import jax
import numpy as np
from jax.extend.core import get_opaque_trace_state
from jax.sharding import AxisType, Mesh, NamedSharding
from jax.typing import DTypeLike
from jaxtyping import PyTree

from kdist.progress import track
from kdist.settings import Settings, get_default_platform

MAX_CORE_COUNT = 16

CPU_STEP_FLOPS, ACCELERATOR_STEP_FLOPS = 2**33, 2**44
"""The operations in one call from the host: about 0.2 s on a core or on a GPU."""

CPU_COMPILER_OPTIONS = {"xla_backend_optimization_level": 1, "xla_cpu_prefer_vector_width": 512}
"""Higher levels run no faster. Without the width, XLA fills only half of an AVX-512 register."""


def count_cores() -> int:
    """Return the number of cores to keep busy."""
    count = getattr(os, "process_cpu_count", os.cpu_count)()  # GPU hosts may have Python 3.12
    return min(count or 1, MAX_CORE_COUNT)


def is_x64_enabled() -> bool:
    """Tell whether the caller has enabled float64 in JAX."""
    return bool(jax.enable_x64.value)


def is_remote(array: object) -> bool:
    """Tell whether reading a concrete array on the host would transfer it."""
    if not isinstance(array, jax.Array):
        return False
    devices: set = array.sharding.device_set
    return len(devices) > 1 or any(device.platform != "cpu" for device in devices)


def is_top_level() -> bool:
    """Tell whether the calling thread is outside every JAX transformation."""
    return bool(get_opaque_trace_state() == _get_top_level_state())


@cache
def _get_top_level_state() -> object:
    with ThreadPoolExecutor(1) as pool:  # a trace belongs to one thread
        return pool.submit(get_opaque_trace_state).result()


def get_step_flops(platform: str | None = None) -> int:
    """Return the operations that one call from the host may take on one device."""
    return (
        CPU_STEP_FLOPS if (platform or get_default_platform()) == "cpu" else ACCELERATOR_STEP_FLOPS
    )


def is_long(flop_count: float) -> bool:
    """Tell whether work must be divided into calls, to show progress and to stop at Ctrl-C."""
    return flop_count > 16 * get_step_flops()


def compile_function(function: Callable, *static: int, donated: int | tuple = ()) -> Callable:
    """Return `function` under `jit`, with kdist's compiler options where JAX allows them."""
    has_options = get_default_platform() == "cpu" and is_top_level()
    return _compile(function, static, donated, has_options)


@cache
def _compile(function: Callable, static: tuple, donated: int | tuple, has_options: bool) -> PyTree:
    options: dict = CPU_COMPILER_OPTIONS if has_options else {}
    return jax.jit(
        function, static_argnums=static, donate_argnums=donated, compiler_options=options
    )


def _with_automatic_axes(mesh: Mesh) -> Mesh:
    return Mesh(mesh.devices, mesh.axis_names, (AxisType.Auto,) * len(mesh.axis_names))


def call_on_mesh[R](function: Callable[[PyTree], R], arrays: PyTree, mesh: Mesh | None) -> R:
    """Call `function(arrays)` under the active mesh, else that of the arrays, else `mesh`."""
    leaves = [leaf for leaf in jax.tree.leaves(arrays) if isinstance(leaf, jax.Array)]
    meshes = [jax.sharding.get_abstract_mesh(), *(jax.typeof(a).sharding.mesh for a in leaves)]
    chosen = next((candidate for candidate in meshes if not candidate.empty), None)
    if chosen is None and mesh is not None:
        # Inside the caller's jit, only a constraint can name the devices.
        replicated = NamedSharding(_with_automatic_axes(mesh), jax.P())
        arrays = jax.lax.with_sharding_constraint(arrays, replicated)
        chosen = replicated.mesh.abstract_mesh
    if chosen is None:
        return function(arrays)
    with jax.sharding.use_abstract_mesh(chosen):
        if chosen.explicit_axes:
            function = jax.sharding.auto_axes(function, out_sharding=jax.P())
        return function(arrays)


@dataclass(frozen=True)
class Placement:
    """The JAX settings of one job. They are local to a thread, so each worker applies them."""

    mesh: Mesh | None
    device: jax.Device
    float64: bool
    settings: Settings

    @classmethod
    def get_current(
        cls, mesh: Mesh | None = None, device: jax.Device | None = None, float64: bool = False
    ) -> Placement:
        """Use `mesh`, else the active mesh, else `device`, else the default device."""
        if mesh is None and not jax.sharding.get_abstract_mesh().empty and is_top_level():
            mesh = jax.sharding.get_mesh()
        if mesh is not None:
            mesh, device = _with_automatic_axes(mesh), mesh.devices.flat[0]
        device = device or jax.default_device.value
        if device is None or isinstance(device, str):
            device = jax.local_devices(backend=device)[0]
        return cls(mesh, device, float64, Settings.get_current())

    def with_float64(self) -> Placement:
        """Return where float64 runs: on the host's CPU, unless the caller has enabled it."""
        if not (self.float64 or self.is_cpu):
            with suppress(RuntimeError):  # the CPU platform may be disabled
                cpu = jax.local_devices(backend="cpu")[0]
                return replace(self, mesh=None, device=cpu, float64=True)
        return replace(self, float64=True)

    @property
    def is_cpu(self) -> bool:
        """Whether the device shares the host's memory."""
        return bool(self.device.platform == "cpu")

    @property
    def dtype(self) -> DTypeLike:
        """The type that the job computes in."""
        return np.float64 if self.float64 else np.float32

    @property
    def tile_size(self) -> int:
        """The side of the largest square tile that one step may hold."""
        return self.settings.get_tile_size(self.device.platform)

    @property
    def step_flops(self) -> int:
        """The operations that one call from the host may take."""
        return get_step_flops(self.device.platform) * (self.mesh.size if self.mesh else 1)

    @contextmanager
    def apply(self) -> Iterator[None]:
        """Apply the settings in the calling thread."""
        context = jax.default_device(self.device) if self.mesh is None else jax.set_mesh(self.mesh)
        with jax.enable_x64(self.float64), self.settings.apply(), context:
            yield

    def replicate(self, tree: PyTree) -> PyTree:
        """Copy arrays to every device."""
        if self.mesh is None:
            return self.map(lambda _: jax.device_put(tree, self.device), [None])[0]
        sharding = NamedSharding(self.mesh, jax.P())

        def copy(leaf: np.ndarray) -> jax.Array:
            return jax.make_array_from_callback(leaf.shape, sharding, leaf.__getitem__)

        return jax.tree.map(lambda leaf: copy(np.asarray(leaf)), tree)

    def map[T, R](self, function: Callable[[T], R], jobs: Sequence[T]) -> list[R]:
        """Return the results of `map_lazily` as a list."""
        return list(self.map_lazily(function, jobs))

    def map_lazily[T, R](self, function: Callable[[T], R], jobs: Sequence[T]) -> Iterator[R]:
        """Run `function` on each job, on threads and outside the caller's `jit`.

        XLA uses the cores far better for many programs than for one.
        """

        def run_job(job: T) -> R:
            with self.apply():
                return function(job)

        # Processes must reach their collectives in one order, and Pallas's interpreter is local
        # to a thread.
        is_interpreted = self.is_cpu and self.settings.implementation == "mosaic_gpu"
        is_parallel = len(jobs) > 1 and self.mesh is None and not is_interpreted
        if not is_parallel and is_top_level():
            yield from map(run_job, track(jobs, len(jobs)))
            return
        thread_count = 1 + (count_cores() if self.is_cpu else 2)  # one packs while the others wait
        pool = ThreadPoolExecutor(thread_count if is_parallel else 1)
        try:
            yield from track(pool.map(run_job, jobs), len(jobs))
        finally:
            pool.shutdown(cancel_futures=True)
