import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scoringrules

import kdist
from tests import reference


@pytest.mark.parametrize("fair", [False, True])
def test_scores_agree_with_scoringrules(rng, fair):
    forecast, observed = rng.normal(size=(3, 4, 9, 2)) + 1e5, rng.normal(size=(3, 4, 2)) + 1e5
    options = {"estimator": "fair" if fair else "nrg"}
    expected = scoringrules.es_ensemble(observed, forecast, **options)
    np.testing.assert_allclose(
        kdist.energy_score(forecast, observed, fair=fair), expected, atol=1e-5
    )
    forecast, observed = forecast[..., 0], observed[..., 0]
    expected = scoringrules.crps_ensemble(observed, forecast, **options)
    for weights in None, np.ones(9):
        np.testing.assert_allclose(
            kdist.crps(forecast, observed, weights=weights, fair=fair), expected, atol=1e-5
        )


def test_weighted_members_under_another_kernel(rng):
    x, y, a, kernel = (
        rng.normal(size=(7, 12)),
        rng.normal(size=12),
        rng.random(7),
        kdist.Laplace(3.0),
    )
    expected = reference.squared_distance(kernel, x, y[None], a)
    assert kdist.energy_score(kdist.measure(x, a), y, kernel=kernel) == pytest.approx(
        expected, rel=1e-5
    )


@pytest.mark.slow
@pytest.mark.parametrize("wrap", [lambda f: f, jax.jit], ids=["host", "jit"])
def test_missing_values_affect_only_their_item(wrap):
    nan = np.nan
    forecast, observed = (
        np.array([[0, 4, nan], [0, 4, 8], [nan, nan, nan], [nan, 1, nan]]),
        np.array([2, nan, 0, 3]),
    )
    np.testing.assert_allclose(wrap(kdist.crps)(forecast, observed), [1, nan, nan, 2])
    fair = wrap(lambda *pair: kdist.crps(*pair, fair=True))(forecast, observed)
    np.testing.assert_allclose(fair, [0, nan, nan, nan], atol=1e-6)
    fair_gradient = wrap(jax.grad(lambda x: jnp.nansum(kdist.crps(x, observed, fair=True))))
    np.testing.assert_allclose(fair_gradient(forecast), np.zeros((4, 3)), atol=1e-6)
    gradient = wrap(jax.grad(lambda x: jnp.nansum(kdist.crps(x, observed))))(forecast)
    np.testing.assert_allclose(
        gradient, [[-0.25, 0.25, 0], [0] * 3, [0] * 3, [0, -1, 0]], atol=1e-6
    )


@pytest.mark.parametrize(
    ("score", "shapes"),
    [
        (kdist.crps, [(5, 3), (5, 1)]),
        (kdist.crps, [(5, 3), ()]),
        (kdist.energy_score, [(5, 3, 2), (2,)]),
        (kdist.energy_score, [(5, 3, 2), (5, 1)]),
    ],
)
def test_shapes_never_broadcast(score, shapes):
    with pytest.raises(ValueError, match="must have shapes"):
        score(*map(np.ones, shapes))


def test_an_infinite_member_is_an_error():
    with pytest.raises(ValueError, match=r"forecast \(item 1\) must be finite"):
        kdist.crps([[0, 1.0], [0, np.inf]], [0, 0])
