"""Train a small generator to draw a ring, with the energy distance as its loss."""

import jax
import jax.numpy as jnp
import optax

import kdist


def sample_ring(key, count):
    angles = jax.random.uniform(key, (count,), maxval=2 * jnp.pi)
    return jnp.stack([jnp.cos(angles), jnp.sin(angles)], axis=1)


def generate_points(params, key, count):
    hidden = jnp.tanh(jax.random.normal(key, (count, 2)) @ params["in"] + params["bias"])
    return hidden @ params["out"]


def compute_loss(params, key):
    real_key, fake_key = jax.random.split(key)
    # On minibatches the biased distance would reward a generator for too little spread.
    return kdist.squared_distance(
        generate_points(params, fake_key, 256), sample_ring(real_key, 256), unbiased=True
    )


optimizer = optax.adam(1e-2)


@jax.jit
def update_params(params, state, key):
    updates, state = optimizer.update(jax.grad(compute_loss)(params, key), state)
    return optax.apply_updates(params, updates), state


first_key, second_key, evaluation_key, *keys = jax.random.split(jax.random.key(0), 1003)
params = {
    "in": jax.random.normal(first_key, (2, 64)),
    "bias": jnp.zeros(64),
    "out": 0.01 * jax.random.normal(second_key, (64, 2)),
}
state = optimizer.init(params)
target = sample_ring(first_key, 2000)
print(f"before: d = {kdist.distance(generate_points(params, evaluation_key, 2000), target):.3f}")
for key in keys:
    params, state = update_params(params, state, key)
print(f"after: d = {kdist.distance(generate_points(params, evaluation_key, 2000), target):.3f}")
