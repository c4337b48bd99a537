"""Scoring rules, dependence, and the loss for PyTorch."""

from functools import partial

import numpy as np
from joblib import parallel_config

import kdist
from benchmarks import data
from benchmarks.harness import Entry, job
from benchmarks.jobs.distances import get_torch_device

KDIST = ("kdist:crps", "kdist:distance_correlation")


def draw_ensembles(count, *shape):
    rng = np.random.default_rng(0)
    return tuple(
        rng.standard_normal((int(count), *item_shape), np.float32)
        for item_shape in ((50, *shape), shape)
    )


@job(
    "Energy score of 100,000 forecasts of 50 members, d = 4",
    unit="Forecasts",
    targets={"scoringrules": 3},
)
def energy_score(scale):
    forecast, observed = draw_ensembles(100_000 * scale, 4)
    peer_count = min(len(observed), 10_000)

    def run_scoringrules(backend):
        import scoringrules

        return np.asarray(
            scoringrules.es_ensemble(observed[:peer_count], forecast[:peer_count], backend=backend)
        )

    return {
        "kdist": Entry(
            lambda: kdist.energy_score(forecast, observed), len(observed), imports=KDIST
        ),
        "scoringrules": Entry(
            run_scoringrules, peer_count, ("numba", "jax", "numpy"), ("scoringrules",)
        ),
    }


@job("CRPS of a million forecasts of 50 members", unit="Forecasts", targets={"scoringrules": 2})
def crps(scale):
    forecast, observed = draw_ensembles(1e6 * scale)

    def run_scoringrules(backend):
        import scoringrules

        return scoringrules.crps_ensemble(observed, forecast, estimator="qd", backend=backend)

    return {
        "kdist": Entry(lambda: kdist.crps(forecast, observed), len(observed), imports=KDIST),
        "scoringrules": Entry(
            run_scoringrules, len(observed), ("numba", "numpy"), ("scoringrules",)
        ),
    }


def draw_dependent_samples(size, dim):
    x, noise = data.draw_gaussian_samples(int(size), dim)
    return x, x**2 + noise


@job(
    "Distance correlation of 10,000 rows, d = 10", unit="Rows", targets={"dcor": 10}, tolerance=1e-2
)
def correlation(scale):
    x, y = draw_dependent_samples(10_000 * scale, 10)

    def run_dcor():
        import dcor

        return [dcor.distance_correlation(x, y)]

    return {
        "kdist": Entry(lambda: [kdist.distance_correlation(x, y)], len(x), imports=KDIST),
        "dcor": Entry(run_dcor, len(x), imports=("dcor",)),
    }


@job("Distance correlation of a million scalars", unit="Rows", targets={"dcor": 2})
def scalar_correlation(scale):
    x, y = (sample[:, 0].astype(float) for sample in draw_dependent_samples(1e6 * scale, 1))

    def run_dcor(method):
        import dcor

        return [dcor.distance_correlation(x, y, method=method)]

    return {
        "kdist": Entry(lambda: [kdist.distance_correlation(x, y)], len(x), imports=KDIST),
        "dcor": Entry(run_dcor, len(x), ("mergesort", "avl"), ("dcor",)),
    }


@job(
    "Independence test of 1,000 rows, d = 10, 999 permutations",
    unit="Permutations",
    targets={"dcor": 5, "hyppo": 5},
    tolerance=None,
)
def independence(scale):
    x, y = (sample.astype(float) for sample in draw_dependent_samples(1000 * scale, 10))

    def run_dcor():
        import dcor

        with parallel_config("threading"):
            return dcor.independence.distance_covariance_test(x, y, num_resamples=199, n_jobs=2)

    def run_hyppo():
        from hyppo.independence import Dcorr

        with parallel_config("threading"):
            return Dcorr().test(x, y, reps=99, auto=False, workers=2)

    return {
        "kdist": Entry(lambda: kdist.independence_test(x, y), 999, imports=KDIST),
        "dcor": Entry(run_dcor, 199, imports=("dcor",)),
        "hyppo": Entry(run_hyppo, 99, imports=("hyppo.independence",)),
    }


@job(
    "The PyTorch loss with its gradient, 4,096 points a side, d = 64",
    unit="Steps",
    targets={"geomloss": 2},
    tolerance=1e-2,
)
def torch_loss(scale):
    x, y = data.draw_gaussian_samples(int(4096 * scale), 64)

    def run_step(loss):
        import torch

        p, q = (torch.from_numpy(sample).to(get_torch_device()) for sample in (x, y))
        loss(p.requires_grad_(), q).backward()
        return p.grad.cpu().numpy()

    def compute_geomloss_energy(p, q):
        import geomloss

        return geomloss.SamplesLoss("energy", backend="tensorized")(p, q)

    return {
        "kdist": Entry(
            lambda: run_step(kdist.torch.squared_distance), imports=("kdist.torch", *KDIST)
        ),
        "geomloss": Entry(partial(run_step, compute_geomloss_energy), imports=("geomloss",)),
    }
