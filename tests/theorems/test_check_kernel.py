import ast
import re

import jax.numpy as jnp
import numpy as np
import pytest

from kdist import Energy, Gaussian, Geodesic, Laplace, Poincare
from kdist.testing import check_kernel, points

pytestmark = pytest.mark.usefixtures("fast_compilation")


def compute_squared_norm(x):
    return jnp.sum(x**2)


@pytest.mark.parametrize(
    "kernel",
    [Energy(), Energy(0.25, a=1e-6), Gaussian(0.3), Laplace(2.0), Poincare()],
    ids=repr,
)
@pytest.mark.slow(keep=1)
def test_the_built_in_kernels_give_metrics(kernel):
    assert check_kernel(kernel, strict=True, max_examples=25) is None


@pytest.mark.slow
@pytest.mark.parametrize("kernel", [Geodesic(), Energy(2)], ids=repr)
def test_a_pseudometric_passes_unless_strict(kernel):
    check_kernel(kernel, max_examples=25)
    with pytest.raises(AssertionError, match="not strictly negative definite"):
        check_kernel(kernel, strict=True)


def test_r_cubed_is_rejected_with_a_small_valid_counterexample():
    with pytest.raises(AssertionError, match="not negative definite") as raised:
        check_kernel(lambda x, y: compute_squared_norm(x - y) ** 1.5)
    match = re.search(r"x = (.*) and c = (.*)", str(raised.value))
    x, c = (np.array(ast.literal_eval(text)) for text in match.groups())
    assert len(x) == 3
    assert c.sum() == pytest.approx(0, abs=1e-3)
    assert c @ np.linalg.norm(x[:, None] - x, axis=-1) ** 3 @ c > 0


INVALID_KERNELS = {
    "not finite": lambda x, y: jnp.log(compute_squared_norm(x - y)),
    "not symmetric": lambda x, y: compute_squared_norm(x - 2 * y),
    "not negative definite": lambda x, y: jnp.exp(-compute_squared_norm(x - y)),  # a similarity
    "gradient of d² is not finite": lambda x, y: jnp.sqrt(jnp.abs(x[0] - y[0])),
}


@pytest.mark.parametrize("message", INVALID_KERNELS)
def test_the_error_names_the_violated_property(message):
    with pytest.raises(AssertionError, match=message):
        check_kernel(INVALID_KERNELS[message], max_examples=20)


@pytest.mark.slow
def test_a_kernel_is_checked_on_the_given_support():
    def kernel(x, y):  # negative definite on the line, but not in space
        return jnp.minimum(jnp.sum(jnp.abs(x - y)), 1)

    check_kernel(kernel, points(dim=1), max_examples=25)
    with pytest.raises(AssertionError, match="not negative definite"):
        check_kernel(kernel, points(dim=3, radius=1))
