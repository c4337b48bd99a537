"""The default optimizer of `compress`, which needs no learning rate."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import Array
from jaxtyping import Float, PyTree

from kdist._core.numerics import inner

FIRST_STEP, MOMENTUM = 0.15, 0.7


class Gains(NamedTuple):
    """For each row of each leaf: the step size, and the direction of the last gradient."""

    rates: Any
    directions: Any


def scale_by_agreement(first_step: float) -> optax.GradientTransformation:
    """Give each row its own rate, which grows while successive gradients agree, else shrinks.

    The first step has a fixed length, so the loss's scale does not matter. At a kink the
    gradient flips, and the row converges there.
    """

    def init(params: optax.Params) -> Gains:
        rates = jax.tree.map(lambda leaf: jnp.zeros_like(leaf[:, 0]), params)
        return Gains(rates, jax.tree.map(jnp.zeros_like, params))

    def adapt(
        gradient: Float[Array, "k d"], rate: Float[Array, " k"], last: Float[Array, "k d"]
    ) -> tuple[Array, Array, Array]:
        size = jnp.sqrt(inner(gradient, gradient))
        inverse = 1 / jnp.where(size > 0, size, jnp.inf)
        cosine = inner(gradient, last) * inverse
        grown = rate * (1 + cosine * jnp.where(cosine > 0, 0.25, 0.5))
        rate = jnp.minimum(
            jnp.where(rate == 0, first_step * inverse, grown), 4 * first_step * inverse
        )
        return -rate[:, None] * gradient, rate, gradient * inverse[:, None]

    def update(
        updates: optax.Updates, state: PyTree, params: optax.Params | None = None
    ) -> tuple[Any, Gains]:
        rows = jax.tree.map(adapt, updates, *state)
        steps, *gains = jax.tree.transpose(jax.tree.structure(updates), None, rows)
        return steps, Gains(*gains)

    return optax.GradientTransformation(init, update)


DEFAULT_OPTIMIZER = optax.chain(
    scale_by_agreement(FIRST_STEP), optax.trace(MOMENTUM, nesterov=True)
)
