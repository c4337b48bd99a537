"""Learn an embedding table in which sentences on one topic lie near each other."""

import jax
import numpy as np
import optax

import kdist

WORD_COUNT, TOPIC_COUNT, BATCH_SIZE = 2000, 4, 32
rng = np.random.default_rng(0)


def draw_sentences(topics, table):
    """Draw 4 to 12 row indices for each topic. Word w belongs to topic w % TOPIC_COUNT."""
    rows = [
        TOPIC_COUNT * rng.integers(WORD_COUNT // TOPIC_COUNT, size=rng.integers(4, 13)) + t
        for t in topics
    ]
    return kdist.ragged(rows, table=table)


def compute_loss(table, anchors, others, topics):
    """Each anchor should be nearest to the other sentences on the same topic."""
    distances = kdist.pairwise(anchors.with_table(table), others.with_table(table))
    targets = topics[:, None] == topics[None]
    return optax.softmax_cross_entropy(
        -10 * distances, targets / targets.sum(1, keepdims=True)
    ).mean()


optimizer = optax.adam(0.05)


@jax.jit  # batches with new lengths reuse the compiled step
def update_table(table, state, *batch):
    updates, state = optimizer.update(jax.grad(compute_loss)(table, *batch), state)
    return optax.apply_updates(table, updates), state


def compute_accuracy(table):
    topics = rng.integers(TOPIC_COUNT, size=200)
    nearest = kdist.search(draw_sentences(topics, table), k=1).indices[:, 0]
    return np.mean(topics[np.asarray(nearest)] == topics)


table = jax.random.normal(jax.random.key(0), (WORD_COUNT, 8))
state = optimizer.init(table)
print(f"The nearest sentence is on the same topic: {compute_accuracy(table):.0%} before training,")
for _ in range(100):
    topics = rng.integers(TOPIC_COUNT, size=BATCH_SIZE)
    table, state = update_table(
        table, state, draw_sentences(topics, table), draw_sentences(topics, table), topics
    )
print(f"{compute_accuracy(table):.0%} after.")
