"""The solvers of `benchmarks.gpu`, in kdist and in plain JAX. Each returns d² or a statistic."""

from itertools import combinations

import numpy as np

DIRAC_COUNT, ADAM_STEP_COUNT, PERMUTATION_COUNT = 256, 100, 999


def run_kdist(kind, *arguments):
    import kdist

    if kind == "triplets":
        return kdist.select(*arguments, 3).squared_distance
    if kind == "compress":
        return kdist.compress(arguments[0], DIRAC_COUNT).squared_distance[None]
    return kdist.two_sample_test(*arguments, method="exact").statistic[None]


def score_triplets(get_distances, table, rows, weights):
    import jax
    import jax.numpy as jnp

    i, j, k = np.array([*combinations(range(rows.shape[1]), 3)]).T

    def score_sentence(sentence):
        points, a = table[sentence[0]], sentence[1]
        h = get_distances(points, points)
        potentials = (h * a).sum(1)
        costs = jnp.where(a > 0, potentials / 3, jnp.inf)
        scores = costs[i] + costs[j] + costs[k] - (h[i, j] + h[i, k] + h[j, k]) / 9
        return scores.min() - (a * potentials).sum() / 2

    return jax.lax.map(score_sentence, (rows, weights), batch_size=2**14)


def compress_with_adam(get_distances, x, _):
    import jax
    import optax

    def compute_loss(z):
        return get_distances(z, x).mean() - get_distances(z, z).mean() / 2

    def apply_update(_, state):
        updates, optimizer_state = adam.update(jax.grad(compute_loss)(state[0]), state[1])
        return state[0] + updates, optimizer_state

    adam, start = optax.adam(0.1), x[:DIRAC_COUNT]
    z = jax.lax.fori_loop(0, ADAM_STEP_COUNT, apply_update, (start, adam.init(start)))[0]
    within = jax.lax.map(lambda point: get_distances(point[None], x).mean(), x, batch_size=4096)
    return (compute_loss(z) - within.mean() / 2)[None]


def permute_labels(get_distances, x, y):
    import jax
    import jax.numpy as jnp

    pool, signs = jnp.concatenate([x, y]), jnp.repeat(jnp.array([1.0, -1.0]), len(x)) / len(x)
    keys = jax.random.split(jax.random.key(0), PERMUTATION_COUNT)
    weights = jnp.vstack([signs, jax.vmap(jax.random.permutation, (0, None))(keys, signs)])
    sums = jnp.matmul(weights, get_distances(pool, pool), precision="highest")
    statistics = -(weights * sums).sum(1) * len(x) / 2
    return jax.lax.optimization_barrier((statistics[:1], (statistics >= statistics[0]).mean()))[0]


PLAIN_SOLVERS = {"triplets": score_triplets, "compress": compress_with_adam, "test": permute_labels}
