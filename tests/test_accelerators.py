"""What can be known of the programs for a GPU or TPU, on any machine."""

import re
import signal
import subprocess
import sys
import time
from dataclasses import dataclass

import chex
import jax
import jax.numpy as jnp
import pytest

import kdist
from tests import reference
from tests.reference import assert_within_bound, draw_cloud

ENERGY = kdist.Energy()
FUNCTIONS = {
    "gradient": lambda x, y: jax.value_and_grad(kdist.squared_distance)(x, y),
    "potential": lambda x, y: kdist.potential(x, y, kernel=kdist.Gaussian(1.0)),
    "select": lambda x, y: (kdist.select(x, 3), kdist.shares(x, y[:7])),
    "compress": lambda x, y: kdist.compress(x, 6),
    "kmeans": lambda x, y: kdist.kmeans(x, 6),
    "nearest": kdist.nearest,
    "search": lambda x, y: kdist.search(x.reshape(-1, 6, 12), y[None], kernel=kdist.Geodesic()),
    "two_sample_test": kdist.two_sample_test,
    "estimate": lambda x, y: jax.grad(lambda x: kdist.estimate(x, y)[0])(x),
    "estimated test": lambda x, y: kdist.two_sample_test(x, y, method="estimate"),
    "energy_score": lambda x, y: kdist.energy_score(x.reshape(-1, 30, 12), y[:100]),
    "dependence": lambda x, y: (kdist.distance_correlation(x, y), kdist.independence_test(x, y)),
}


def export_module(function, platforms, *arguments):
    return jax.export.export(jax.jit(function), platforms=platforms)(*arguments).mlir_module()


@pytest.mark.parametrize("name", FUNCTIONS)
def test_every_function_exports_in_plain_float32(name):
    points = jax.ShapeDtypeStruct((3000, 12), jnp.float32)
    text = export_module(FUNCTIONS[name], ["cuda", "tpu"], points, points)
    assert not re.search(r"[x<]f64>|callback", text)
    products = [line for line in text.splitlines() if "stablehlo.dot_general" in line]
    assert products
    full_precision = r"precision = \[HIGHEST, HIGHEST\]|tf32.*num_primitive_operations = 3"
    assert all(re.search(full_precision, line) for line in products)


def test_a_program_follows_the_platform_that_it_is_lowered_for():
    points, sizes = jax.ShapeDtypeStruct((65536, 12), jnp.float32), {}
    for platform in ("cpu", "cuda", "tpu"):
        with kdist.use_implementation("xla"):
            text = export_module(kdist.distance, [platform], points, points)
        sizes[platform] = max(map(int, re.findall(r"tensor<\d+x(\d+)x\1xf32>", text)))
        assert ("tf32" in text) == (platform == "cuda")
    assert sizes["cpu"] <= 1024 < sizes["cuda"] == sizes["tpu"]


@dataclass(frozen=True)
class Logarithmic(kdist.Radial):
    scale: float

    def profile(self, r2):
        return jnp.log1p(r2**0.75 / self.scale)


@dataclass(frozen=True)
class Gamma(kdist.Radial):
    def profile(self, r2):
        return jax.scipy.special.gammainc(0.5, r2)


@pytest.mark.slow(keep=4)
@pytest.mark.parametrize(
    ("kernel", "dim", "is_fused"),
    [
        (ENERGY, 3, True),
        (kdist.Energy(0.5, a=0.1) + kdist.Laplace(2.0), 64, True),
        (Logarithmic(2.0), 100, True),
        (kdist.Geodesic(), 4096, True),
        (ENERGY, 4097, False),
        (Gamma(), 64, False),
        (kdist.Poincare(), 64, False),
    ],
)
def test_the_fused_kernel_lowers_for_cuda(rng, kernel, dim, is_fused):
    batch = kdist.ragged([[0, 1], [2]], table=draw_cloud(rng, 3, dim))

    def compute_loss(table, kernel):
        return kdist.squared_distance(batch.with_table(table), batch[::-1], kernel=kernel).sum()

    with kdist.use_implementation("mosaic_gpu"):
        traced = jax.jit(jax.grad(compute_loss)).trace(batch.table, kernel)
        assert ("mosaic_gpu" in traced.lower(lowering_platforms=("cuda",)).as_text()) == is_fused


def test_the_implementation_is_part_of_the_cache_key():
    compute, points = jax.jit(kdist.distance), jax.ShapeDtypeStruct((9, 12), jnp.float32)
    for name in ("xla", "mosaic_gpu", "xla"):
        with kdist.use_implementation(name):
            text = compute.trace(points, points).lower(lowering_platforms=("cuda",)).as_text()
        assert ("mosaic_gpu" in text) == (name == "mosaic_gpu")
    with pytest.raises(ValueError, match=r"name must be one of .* got 'triton'"):
        kdist.use_implementation("triton")


@pytest.mark.slow
def test_a_memory_limit_shrinks_the_program_and_keeps_the_value(rng):
    x, y = draw_cloud(rng, 3000, 12), draw_cloud(rng, 2000, 12)
    with kdist.memory_limit(2**22):
        compiled = jax.jit(jax.value_and_grad(kdist.squared_distance)).lower(x, y).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < 2**22
    assert_within_bound(compiled(x, y)[0], ENERGY, x, y)


@pytest.mark.slow
def test_valid_input_is_quiet_under_debug_nans(rng):
    a = rng.normal(size=(300, 16)).astype("f")
    with jax.debug_nans(True):
        assert_within_bound(kdist.squared_distance(a, a + 1e-3), ENERGY, a, a + 1e-3)
        chex.assert_tree_all_finite(jax.jit(jax.value_and_grad(kdist.distance))(a, a + 1e-3))
        chex.assert_tree_all_finite(
            [kdist.select(a, 3), kdist.compress(a[:20], 3), kdist.two_sample_test(a, a)]
        )


@pytest.mark.slow
def test_long_work_runs_in_steps_that_agree_with_one_program(rng, monkeypatch):
    x, y, totals = draw_cloud(rng, 1500, 3), draw_cloud(rng, 1100, 3), []

    def call_functions():
        result = kdist.distance(x, y), kdist.potential(x, y), kdist.select(x, 5), kdist.kmeans(x, 3)
        return (
            *result,
            kdist.compress(x, 3).squared_distance,
            kdist.two_sample_test(x, y, permutations=9),
            kdist.distance_correlation(x[:1100], y**2),
        )

    expected = call_functions()
    monkeypatch.setattr("kdist._core.devices.CPU_STEP_FLOPS", 2**21)
    with kdist.show_progress(lambda steps, total: totals.append(total) or steps):
        chex.assert_trees_all_close(call_functions(), expected, rtol=5e-3, atol=1e-5)
    assert len(totals) >= 4


def test_threads_keep_the_callers_precision(rng, monkeypatch):
    monkeypatch.setattr("kdist._core.devices.CPU_STEP_FLOPS", 2**23)
    x, y = rng.normal(size=(2, 1200, 3))
    with jax.enable_x64(True):
        result = kdist.squared_distance(x, y)
    means = [
        reference.compute_matrix(kdist.Energy(), *pair).mean() for pair in ((x, y), (x, x), (y, y))
    ]
    assert result == pytest.approx(means[0] - means[1] / 2 - means[2] / 2, rel=1e-10)


@pytest.mark.skipif(sys.platform == "win32", reason="sends SIGINT")
@pytest.mark.parametrize(
    ("name", "options"), [("distance", ""), ("two_sample_test", "method='exact'")]
)
@pytest.mark.slow(keep=1)
def test_ctrl_c_stops_long_work(name, options):
    program = f"""
import numpy as np, kdist
def announce(steps, total):
    print(flush=True)
    return steps
with kdist.show_progress(announce):
    kdist.{name}(*np.random.default_rng(0).random((2, 500_000, 3), "f"), {options})
"""
    with subprocess.Popen(
        [sys.executable, "-c", program], stdout=subprocess.PIPE, stderr=subprocess.PIPE
    ) as process:
        try:
            process.stdout.readline()
            time.sleep(2)
            process.send_signal(signal.SIGINT)
            assert b"KeyboardInterrupt" in process.communicate(timeout=60)[1]
            assert process.returncode == -signal.SIGINT
        finally:
            process.kill()
