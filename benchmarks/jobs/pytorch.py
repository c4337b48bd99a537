"""A PyTorch training loop, on batches that are each padded to their longest sentence."""

from functools import partial

import numpy as np

import kdist
from benchmarks import data
from benchmarks.harness import Entry, job
from benchmarks.jobs.distances import compute_geomloss_energy, get_torch_device

STEP_COUNT, BATCH_SIZE = 1000, 32


def create_batches(step_count, seed):
    """Return each step's row indices and weights."""
    words, lengths = data.draw_sentences(step_count * BATCH_SIZE, seed)
    rows, weights = (np.split(array, step_count) for array in data.pad_sentences(words, lengths))
    widths = lengths.reshape(step_count, -1).max(axis=1)
    return [
        (rows[step][:, :width].copy(), weights[step][:, :width].copy())
        for step, width in enumerate(widths)
    ]


def build_training_loop(dim, scale):
    step_count, table = max(int(STEP_COUNT * scale), 1), data.create_word_table(dim)
    steps = list(zip(create_batches(step_count, 0), create_batches(step_count, 1), strict=True))

    def run_steps(compute_loss):
        import torch

        device = get_torch_device()
        embeddings, losses = torch.from_numpy(table).to(device), []
        for step in steps:
            arguments = []
            for rows, weights in step:
                points = torch.nn.functional.embedding(
                    torch.from_numpy(rows).to(device), embeddings
                )
                arguments += [torch.from_numpy(weights).to(device), points.requires_grad_()]
            loss = compute_loss(*arguments).mean()
            loss.backward()
            losses.append(loss.item())
        return losses

    def compute_kdist_loss(x_weights, x, y_weights, y):
        return kdist.torch.squared_distance(x, y, x_weights > 0, y_weights > 0)

    imports = "kdist.torch", "kdist:squared_distance"
    return {
        "kdist": Entry(partial(run_steps, compute_kdist_loss), step_count, imports=imports),
        "geomloss": Entry(
            partial(run_steps, compute_geomloss_energy), step_count, imports=("geomloss",)
        ),
    }


for dim in (50, 768):
    job(
        f"1,000 PyTorch steps on 32 pairs of sentences, d = {dim}",
        name=f"torch_loop_{dim}",
        unit="Steps",
        targets={"geomloss": 2},
    )(partial(build_training_loop, dim))
