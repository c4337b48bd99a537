"""Compile the jobs of `benchmarks.gpu` for an H100, without a GPU, and print their resource use.

It needs NVIDIA's compiler beside JAX: pip install ".[cuda]". It fails if a fused kernel spills.
"""

import os

os.environ.update(JAX_PLATFORMS="cpu", JAX_SKIP_CUDA_CONSTRAINTS_CHECK="1")
os.environ["MOSAIC_GPU_DUMP_PTXAS"] = "1"

import re
import subprocess
import sys
from unittest import mock

import jax
from jax.experimental.topologies import get_topology_desc

from benchmarks.gpu_jobs import JOBS, create_program

H100 = """
    platform_name: "CUDA"
    device_description_str: "NVIDIA H100 80GB HBM3"
    dnn_version_info { major: 9 minor: 7 }
    runtime_version { major: 12 minor: 9 }
    gpu_device_info {
        cuda_compute_capability { major: 9 }
        clock_rate_ghz: 1.98  core_count: 132  fpus_per_core: 128
        device_memory_size: 84929347584  memory_bandwidth: 3352320000000  l2_cache_size: 52428800
        threads_per_warp: 32  threads_per_block_limit: 1024  threads_per_core_limit: 2048
        registers_per_block_limit: 65536  registers_per_core_limit: 65536
        shared_memory_per_block: 49152  shared_memory_per_block_optin: 232448
        shared_memory_per_core: 233472
        block_dim_limit_x: 2147483647  block_dim_limit_y: 65535  block_dim_limit_z: 65535
    }
"""


def compile_job(name):
    """Compile a job, so that ptxas prints a report on each fused kernel, and print its memory."""
    (device,) = get_topology_desc(platform="cuda", target_config=H100, topology="1x1x1").devices
    sharding = jax.NamedSharding(jax.sharding.Mesh([device], "card"), jax.P())
    function, *arguments = create_program("mosaic_gpu", JOBS[name], 1)
    shapes = jax.tree.map(
        lambda array: jax.ShapeDtypeStruct(array.shape, array.dtype, sharding=sharding), arguments
    )
    with mock.patch("jax.default_backend", return_value="gpu"):  # which sets the size of a step
        program = jax.jit(function).lower(*shapes).compile()
    print(program.memory_analysis().temp_size_in_bytes, "temporary bytes")


def main():
    print("| Job | Temporary MiB | Fused kernels | Most registers | Spilled bytes |")
    print("|---|--:|--:|--:|--:|")
    has_spills = False
    for name, job in JOBS.items():
        command = [sys.executable, "-m", "benchmarks.h100", name]
        report = subprocess.check_output(command, stderr=subprocess.STDOUT, text=True)
        memory, registers, spills = (
            [int(count) for count in re.findall(rf"(\d+) {unit}", report)]
            for unit in ("temporary bytes", "registers", "bytes spill stores")
        )
        has_spills |= any(spills)
        cells = memory[0] >> 20, len(registers), max(registers, default=0), sum(spills)
        print(f"| {job.title} |", *(f"{cell:,} |" for cell in cells), flush=True)
    sys.exit(has_spills)


if __name__ == "__main__":
    compile_job(sys.argv[1]) if sys.argv[1:] else main()
