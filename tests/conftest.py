import json
import os
from collections import defaultdict
from contextlib import ExitStack
from importlib.util import find_spec
from pathlib import Path

import jax
import numpy as np
import pytest

import kdist
from benchmarks import data
from kdist.kernels import BaseKernel


def pytest_addoption(parser):
    parser.addoption("--all", action="store_true", help="run every case of the slow tests")


def pytest_collection_modifyitems(config, items):
    """Without --all, deselect all but `keep` evenly spaced cases of each slow test."""
    cases, deselected = defaultdict(list), set()
    for item in () if config.getoption("--all") else items:
        if marker := item.get_closest_marker("slow"):
            cases[item.nodeid.partition("[")[0], marker.kwargs.get("keep", 0)].append(item)
    for (_, keep), group in cases.items():
        deselected |= set(group) - {
            group[i] for i in np.linspace(0, len(group) - 1, keep, dtype=int)
        }
    config.hook.pytest_deselected(items=list(deselected))
    items[:] = [item for item in items if item not in deselected]


@pytest.fixture(scope="session", autouse=True)
def _private_cache(tmp_path_factory):
    directory = tmp_path_factory.getbasetemp()
    is_worker = "PYTEST_XDIST_WORKER" in os.environ  # workers share the tables that they extract
    os.environ["KDIST_CACHE"] = str((directory.parent if is_worker else directory) / "cache")


@pytest.fixture(scope="session")
def glove():
    """The words and the table of GloVe 6B 50d."""
    return data.load_glove()


@pytest.fixture(scope="session")
def alice(glove):
    """Nine sentences: their unit GloVe vectors, and their best triplets by brute force."""
    words, table = glove
    row_by_word = {word: i for i, word in enumerate(words)}
    sentences = json.loads((Path(__file__).parent / "alice_triplets.json").read_text())
    for sentence in sentences:
        points = table[[row_by_word[word] for word in sentence["words"]]]
        sentence["points"] = points / np.linalg.norm(points, axis=1, keepdims=True)
    return sentences


@pytest.fixture(scope="session")
def onnxruntime():
    if not find_spec("onnxruntime"):
        pytest.skip("onnxruntime is not installed")


@pytest.fixture(params=["xla", "mosaic_gpu"])
def implementation(request):
    """Select each implementation. Without a GPU, the fused kernel runs in Pallas's interpreter."""
    with kdist.use_implementation(request.param), ExitStack() as stack:
        if request.param == "mosaic_gpu" and jax.default_backend() != "gpu":
            from jax.experimental.pallas import mosaic_gpu as plgpu

            parameters = plgpu.InterpretGPUParams(detect_races=True, on_race="raise")
            stack.enter_context(plgpu.force_gpu_interpret_mode(parameters))
        yield request.param


@pytest.fixture
def fast_compilation():
    """Compile a test's own `jit` without optimizations, which suits very small inputs."""
    jax.config.update("jax_disable_most_optimizations", True)
    yield
    jax.config.update("jax_disable_most_optimizations", False)


@pytest.fixture
def rng():
    return np.random.default_rng(0)


@pytest.fixture
def compilations():
    """A list that grows by one with every XLA compilation."""
    events = []

    def record_event(event, *_, **__):
        if event.endswith("backend_compile_duration"):
            events.append(event)

    jax.monitoring.register_event_duration_secs_listener(record_event)
    yield events
    jax.monitoring.unregister_event_duration_listener(record_event)


def pytest_make_parametrize_id(val):
    return repr(val) if isinstance(val, BaseKernel) else None
