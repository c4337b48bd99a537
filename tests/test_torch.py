"""The PyTorch bridge. Most tests use the same shape buckets, so that they share compilations."""

import gc
import os
import subprocess
import sys
from dataclasses import dataclass
from functools import lru_cache

import jax.extend
import numpy as np
import pytest

import kdist
from tests import reference

torch = pytest.importorskip("torch")

ENERGY = kdist.Energy()


def create_sets(rng, lengths, dim=3):
    return [torch.tensor(rng.normal(size=(n, dim)), requires_grad=True) for n in lengths]


def pad_sets(sets, value=0.0):
    points = torch.nn.utils.rnn.pad_sequence(sets, batch_first=True, padding_value=value)
    return points, torch.arange(points.shape[1]) < torch.tensor([[len(x)] for x in sets])


def compute_expected(kernel, x, y, *weights, **options):
    arrays = (tensor.detach().numpy() for tensor in (x, y, *weights))
    return reference.squared_distance(kernel, *arrays, **options)


def compute_expected_gradient(x, y):
    x, y = x.detach().numpy(), y.detach().numpy()
    between, within = (reference.compute_gradients(ENERGY, x, z).mean(axis=1) for z in (y, x))
    return (between - within) / len(x)


def differentiate_numerically(function, value, step=1e-6):
    return (function(value + step) - function(value - step)) / (2 * step)


def assert_close(actual, expected, tolerance=1e-7):
    np.testing.assert_allclose(
        actual.detach().numpy(), expected, tolerance, tolerance, strict=False
    )


@pytest.mark.parametrize("layout", ["lists", "masks"])
def test_ragged_batches_have_the_reference_values_and_gradients(rng, layout):
    xs, ys = create_sets(rng, [1, 7, 4]), create_sets(rng, [5, 2, 9])
    (x, x_mask), (y, y_mask) = pad_sets(xs, np.nan), pad_sets(ys, np.inf)
    arguments = (xs, ys) if layout == "lists" else (x, y, x_mask, y_mask)
    values, factors = kdist.torch.squared_distance(*arguments), torch.tensor([1.0, -2.0, 3.0])
    (values * factors).sum().backward()
    for value, factor, x, y in zip(values, factors.tolist(), xs, ys, strict=True):
        assert_close(value, compute_expected(ENERGY, x, y))
        assert_close(x.grad, factor * compute_expected_gradient(x, y))
        assert_close(y.grad, factor * compute_expected_gradient(y, x))


def test_batch_axes_broadcast(rng):
    x, y = torch.tensor(rng.normal(size=(2, 1, 6, 3))), torch.tensor(rng.normal(size=(2, 5, 3)))
    values = kdist.torch.squared_distance(x.requires_grad_(), y.requires_grad_())
    values.sum().backward()
    assert_close(values, [[compute_expected(ENERGY, a[0], b) for b in y] for a in x])
    assert_close(x.grad[1, 0], sum(compute_expected_gradient(x[1, 0], b) for b in y))
    assert kdist.torch.squared_distance(x[:0], y).shape == (0, 2)


def test_long_sets_against_short_ones(rng):
    x, y = torch.tensor(rng.normal(size=(3, 1100, 1))), torch.tensor(rng.normal(size=(3, 5, 1)))
    expected = [compute_expected(ENERGY, a, b) for a, b in zip(x, y, strict=True)]
    assert_close(kdist.torch.squared_distance(x, y), expected)


def test_weights_and_a_shared_set_get_gradients(rng):
    x, y = torch.tensor(rng.normal(size=(3, 6, 3))), create_sets(rng, [9])[0]
    weights = torch.tensor(rng.uniform(size=(3, 6)), requires_grad=True)

    def compute_values(y, weights):
        return kdist.torch.squared_distance(x, y, weights, unbiased=True)

    expected = [compute_expected(ENERGY, x[i], y, weights[i], unbiased=True) for i in range(3)]
    assert_close(compute_values(y, weights), expected)
    assert torch.autograd.gradcheck(compute_values, (y, weights), fast_mode=True)


def test_a_training_loop_compiles_once_for_each_bucket(rng, compilations):
    for step in range(40):
        count, (x_length, y_length) = rng.integers(5, 9), rng.integers(2, 33, 2)
        x, y = (
            torch.randn(count, x_length, 12, requires_grad=True),
            torch.randn(count, y_length, 12),
        )
        x = x.bfloat16() if step % 2 else x
        mask = torch.arange(x_length) < torch.tensor(rng.integers(1, x_length + 1, (count, 1)))
        values = kdist.torch.squared_distance(x, y.mT.contiguous().mT, mask)
        values.sum().backward()
        assert (values.dtype, values.shape) == (torch.float32, (count,))
        points = x[-1, mask[-1]].detach().float()
        reference.assert_within_bound(values[-1].item(), ENERGY, points.numpy(), y[-1].numpy())
    assert len(compilations) <= 2


@pytest.mark.slow
def test_long_plain_sets_share_a_bucket_that_is_not_a_power_of_2(compilations):
    for x_length, y_length in ((160, 50), (70, 129)):
        x, y = torch.randn(x_length, 3), torch.randn(y_length, 3)
        value = kdist.torch.squared_distance(x, y).item()
        reference.assert_within_bound(value, ENERGY, x.numpy(), y.numpy())
    assert len(compilations) <= 1


@pytest.mark.slow
def test_evicted_programs_are_freed(monkeypatch):
    cache = lru_cache(1)(kdist.torch._jit_program.__wrapped__)
    monkeypatch.setattr(kdist.torch, "_jit_program", cache)
    counts = []
    for dim in (1, 2):
        kdist.torch.squared_distance(torch.ones(2, dim), torch.ones(2, dim))
        gc.collect()
        counts.append(len(jax.extend.backend.get_backend().live_executables()))
    assert counts[1] <= counts[0]


@pytest.mark.slow
def test_pairwise_and_its_gradient(rng):
    sets = create_sets(rng, [2, 7, 4])
    matrix = kdist.torch.pairwise(sets)
    assert_close(matrix**2, [[compute_expected(ENERGY, x, y) for y in sets] for x in sets])
    (matrix[0] ** 2).sum().backward()
    assert_close(sets[0].grad, sum(compute_expected_gradient(sets[0], y) for y in sets[1:]))
    points, mask = pad_sets(sets)
    assert_close(
        kdist.torch.pairwise(sets[:2], points, y_weights=mask) ** 2, matrix[:2].detach() ** 2
    )


@pytest.mark.slow
def test_energy_score_and_its_gradient(rng):
    members, observed = create_sets(rng, [2, 7, 4]), torch.tensor(rng.normal(size=(3, 3)))
    scores = kdist.torch.energy_score(members, observed)
    scores.sum().backward()
    for score, x, y in zip(scores, members, observed[:, None], strict=True):
        assert_close(score, compute_expected(ENERGY, x, y))
        assert_close(x.grad, compute_expected_gradient(x, y))
    score = kdist.torch.energy_score(torch.tensor([0.0, 4.0]), torch.tensor([1.0]), fair=True)
    assert score.item() == pytest.approx(0, abs=1e-6)


@pytest.mark.parametrize("origin", [1_700_000_000, 1_700_000_000 * 10**9])
def test_integer_timestamps_lose_no_digits(origin):
    x, y = np.array([0, 3, 10]), np.array([1, 7])
    value = kdist.torch.distance(torch.tensor(origin + x), torch.tensor(origin + y))
    assert value.dtype == torch.float64
    assert_close(value**2, reference.squared_distance(ENERGY, x, y))


@pytest.mark.slow
def test_second_derivatives(rng):
    x, y = create_sets(rng, [4, 5])
    y, direction = y.detach(), torch.tensor(rng.normal(size=(4, 3)))

    def compute_loss(x):
        return kdist.torch.squared_distance(x, y)

    def multiply_by_hessian(vector):
        return differentiate_numerically(lambda t: compute_expected_gradient(x + t * vector, y), 0)

    (gradient,) = torch.autograd.grad(compute_loss(x), x, create_graph=True)
    gradient.square().sum().backward()  # a gradient penalty
    assert_close(x.grad, 2 * multiply_by_hessian(gradient))
    for hessian in (
        torch.autograd.functional.hessian(compute_loss, x),
        torch.func.hessian(compute_loss)(x.detach()),
    ):
        assert_close(torch.tensordot(hessian, direction), multiply_by_hessian(direction))


@dataclass(frozen=True)
class Cauchy(kdist.Radial):
    scale: float

    def profile(self, r2):
        return r2 / (r2 + self.scale**2)


def test_kernel_parameters_get_gradients(rng):
    def create_kernel(scale, factor, alpha, width):
        return kdist.Gaussian(scale) + factor * kdist.Energy(alpha) + Cauchy(width)

    def compute_reference(scale, factor, alpha, width):
        def cauchy(p, q):
            return 1 - width**2 / (((p - q) ** 2).sum() + width**2)

        terms = (1, kdist.Gaussian(scale)), (factor, kdist.Energy(alpha)), (1, cauchy)
        return sum(weight * compute_expected(kernel, x, y) for weight, kernel in terms)

    x, y = (points.detach() for points in create_sets(rng, [4, 5]))
    parameters = [torch.nn.Parameter(torch.tensor(value)) for value in (0.5, 2.0, 1.5, 3.0)]
    kernel = create_kernel(*parameters)
    optimizer = torch.optim.SGD(parameters, lr=0.1)
    for _ in range(2):  # the kernel follows the optimizer's updates
        optimizer.zero_grad()
        kdist.torch.squared_distance(x, y, kernel=kernel).backward()
        values = np.array([parameter.item() for parameter in parameters])
        for parameter, step in zip(parameters, 1e-6 * np.eye(4), strict=True):
            difference = compute_reference(*values + step) - compute_reference(*values - step)
            assert_close(parameter.grad, difference / 2e-6, 1e-6)
        optimizer.step()


def test_vmap_over_a_kernel_parameter(rng):
    x, y = (points.detach() for points in create_sets(rng, [4, 5]))
    alphas = [0.5, 2.0, -1.0]
    values = torch.vmap(lambda alpha: kdist.torch.distance(x, y, kernel=kdist.Energy(alpha)))(
        torch.tensor(alphas)
    )
    assert_close(values[:2] ** 2, [compute_expected(kdist.Energy(a), x, y) for a in alphas[:2]])
    assert values[2].isnan()
    assert kdist.Gaussian(torch.tensor(2.0)) == kdist.Gaussian(2.0)


def test_a_function_as_the_kernel(rng):
    def manhattan(p, q):
        return abs(p - q).sum()

    x, y = (points.detach() for points in create_sets(rng, [4, 5]))
    expected = compute_expected(manhattan, x, y) + compute_expected(ENERGY, x, y)
    assert_close(kdist.torch.squared_distance(x, y, kernel=ENERGY + manhattan), expected)


def test_func_grad_and_vmap(rng):
    xs, y = torch.tensor(rng.normal(size=(4, 9, 3))), torch.tensor(rng.normal(size=(5, 3)))
    compute_gradient = torch.func.grad(kdist.torch.squared_distance)
    expected = [compute_expected_gradient(x, y) for x in xs.unbind(1)]
    assert_close(compute_gradient(xs[:, 0], y), expected[0])
    assert_close(torch.vmap(compute_gradient, (1, None))(xs, y), expected)


def test_autograd_around_func_grad(rng):
    x, y = create_sets(rng, [4, 5])
    _, value = torch.func.grad_and_value(kdist.torch.squared_distance)(x.detach(), y)
    value.backward()
    assert_close(y.grad, compute_expected_gradient(y, x))


def test_vmap_over_masks(rng):
    xs, (y,) = create_sets(rng, [1, 7, 4]), create_sets(rng, [5])
    values = torch.vmap(lambda x, mask: kdist.torch.squared_distance(x, y.detach(), mask))(
        *pad_sets(xs)
    )
    assert_close(values, [compute_expected(ENERGY, x, y) for x in xs])


@pytest.mark.slow
def test_compile(rng):
    @torch.compile(backend="aot_eager")
    def run_step(x, y, factor):
        loss = 3 * kdist.torch.squared_distance(2 * x, y, kernel=factor * kdist.Energy(1))
        loss.backward()
        return loss

    (x, y), factor = create_sets(rng, [4, 5]), torch.nn.Parameter(torch.tensor(0.5))
    expected = 3 * compute_expected(ENERGY, 2 * x, y)
    assert_close(run_step(x, y.detach(), factor), expected / 2)
    assert_close(x.grad, 3 * compute_expected_gradient(2 * x, y))
    assert_close(factor.grad, expected)


@pytest.mark.slow
def test_import_disables_preallocation_before_the_backend_starts():
    program = """
import os, kdist.torch
from jax._src import xla_bridge
from jaxlib import xla_client
assert not xla_bridge.backends_are_initialized()
assert xla_client.generate_pjrt_gpu_plugin_options()["preallocate"] is False
"""
    environment = {name: value for name, value in os.environ.items() if "PREALLOCATE" not in name}
    subprocess.run([sys.executable, "-c", program], env=environment, check=True)


SET, BATCH = torch.ones(4, 3), torch.ones(2, 4, 3)


@pytest.mark.parametrize(
    ("name", "arguments", "message"),
    [
        ("distance", (SET.numpy(), SET), "x must be a tensor of real numbers; got ndarray"),
        ("distance", (SET, SET[:0]), r"y must have shape .* got \[0, 3\]"),
        ("distance", (SET, SET[:, :2]), "x and y must have .* got 3 and 2"),
        ("distance", (BATCH, torch.ones(3, 4, 3)), r"must broadcast; got \[2\] and \[3\]"),
        ("distance", (BATCH, SET, torch.ones(2, 5)), r"weights of x .* \[2, 4\]; got \[2, 5\]"),
        ("distance", (BATCH, SET, torch.ones(2, 1)), r"weights of x .* \[2, 4\]; got \[2, 1\]"),
        ("distance", ([], SET), "x must hold at least one set"),
        ("distance", ([SET, SET[:, :2]], SET), r"x\[1\] must have shape \[n, 3\]; got \[4, 2\]"),
        ("distance", (SET, [SET, SET], None, [SET[:, 0]]), "y has 2 sets, but weights for 1"),
        ("distance", (SET, SET.to("meta")), "one device; got cpu and meta"),
        ("pairwise", (SET,), r"x must be a batch \[p, n, d\]; got shape \[4, 3\]"),
        ("energy_score", (BATCH, SET), r"observed must have shape \[2, 3\]; got \[4, 3\]"),
    ],
)
def test_invalid_arguments_are_named(name, arguments, message):
    with pytest.raises(ValueError, match=message):
        getattr(kdist.torch, name)(*arguments)


def test_invalid_options_are_named():
    with pytest.raises(ValueError, match="unbiased=True needs 2 points in each set of y; got 1"):
        kdist.torch.squared_distance(SET, SET[:1], unbiased=True)
    with pytest.raises(ValueError, match=r"scale must have shape \[\]; got \[2\]"):
        kdist.Gaussian(torch.nn.Parameter(torch.ones(2)))
    with pytest.raises(ValueError, match=r"kernel must be .*'energy'"):
        kdist.torch.distance(SET, SET, kernel="energy")
