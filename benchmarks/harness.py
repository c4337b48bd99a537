"""Time each contender of a job in a fresh process, and compare their answers.

A job is a function of a size factor. It builds the input and returns its contenders by name,
kdist first:

    @job("Sum a million numbers", unit="numbers", targets={"NumPy": 2})
    def total(scale):
        x = np.ones(int(1e6 * scale))
        return {"kdist": Entry(lambda: ..., len(x)), "NumPy": Entry(x.sum, len(x))}
"""

import os
import sys
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass, field
from importlib import import_module
from itertools import product
from multiprocessing import get_context
from pathlib import Path
from pkgutil import resolve_name
from statistics import median
from tempfile import TemporaryDirectory
from unittest.mock import patch

import numpy as np

JOBS = {}
MIN_TIMING_SECONDS = 1.5  # seconds


@dataclass
class Entry:
    """One contender.

    Attributes:
        run: Does the job and returns its answer. If there are `settings` it takes one, and the
            fastest is reported.
        count: The units of work done. A slow peer may do only the first few.
        imports: Modules, or `module:name`s, to import before timing starts.
        setup: Prepares what `run` needs, before timing starts.
        score: Converts the answer to a metric to report, instead of comparing it with kdist's.
    """

    run: Callable
    count: float = 1
    settings: tuple = ()
    imports: tuple[str, ...] = ()
    score: Callable | None = None
    setup: Callable | None = None


@dataclass
class Job:
    """A task, the target speedup over each peer, and the tolerance for comparing answers."""

    build: Callable[[float], dict[str, Entry]]
    title: str
    unit: str
    targets: dict[str, float] = field(default_factory=dict)
    tolerance: float | None = 1e-3
    """Relative to the largest answer; None where answers cannot be compared."""


def job(title, *, name=None, **options):
    """Register a job under the function's name."""

    def register(build):
        JOBS[name or build.__name__] = Job(build, title, **options)
        return build

    return register


def load_jobs():
    """Import every module of jobs."""
    for path in sorted((Path(__file__).parent / "jobs").glob("[a-z]*.py")):
        import_module(f"benchmarks.jobs.{path.stem}")
    return JOBS


def add_peer_path():
    """Prefer the packages in $KDIST_PEER_PATH, for peers that need other versions than kdist."""
    sys.path[:0] = filter(None, [os.environ.get("KDIST_PEER_PATH")])


def _read_memory_mib(field):
    lines = Path("/proc/self/status").read_text().splitlines()
    return next(int(line.split()[1]) for line in lines if line.startswith(field)) / 1024


def _time_call(run):
    start = time.perf_counter()
    answer = run()
    return time.perf_counter() - start, answer


def call_in_fresh_process(function, *arguments, source=None):
    """Call a function in a new interpreter, which takes kdist from `source` if that is given."""
    # A spawned process inherits sys.path. The symlink excludes the checkout's benchmarks.
    with TemporaryDirectory() as directory, patch.object(sys, "path", [directory, *sys.path]):
        if source:
            Path(directory, "kdist").symlink_to(Path(source, "kdist").resolve())
        with ProcessPoolExecutor(1, get_context("spawn")) as pool:
            return pool.submit(function, *arguments).result()


def _measure_contender(name, contender, scale, should_compare, settings=()):
    entries = load_jobs()[name].build(scale)
    contender = contender or next(iter(entries))
    entry = entries[contender]
    for module in entry.imports:
        resolve_name(module)
    if entry.setup:
        entry.setup()
    settings = settings or entry.settings
    runs = [lambda s=setting: entry.run(s) for setting in settings] or [entry.run]
    Path("/proc/self/clear_refs").write_text("5")  # Linux: start a new high-water mark
    before = _read_memory_mib("VmRSS")
    first, answer = _time_call(runs[0])
    memory = _read_memory_mib("VmHWM") - before
    best = 0
    if len(settings) > 1:  # a compiled peer's first call includes compilation
        best = int(
            np.argmin([min(_time_call(run)[0] for _ in range(1 + (first < 1))) for run in runs])
        )
    times = []
    while sum(times) < MIN_TIMING_SECONDS and first < 20:
        times.append(_time_call(runs[best])[0])
    result = {"first": first, "seconds": median(times or [first]), "memory": memory}
    result |= {"count": entry.count, "setting": settings[best] if settings else None}
    result["score"] = entry.score and entry.score(answer)
    is_comparable = should_compare and not entry.score and JOBS[name].tolerance is not None
    return list(entries), result, np.asarray(answer, float) if is_comparable else None


def _compute_medians(results):
    medians = {
        key: median(result[key] for result in results) for key in ("first", "seconds", "memory")
    }
    return results[0] | medians | {"rate": results[0]["count"] / medians["seconds"]}


def compare(name, scale=1, peers=None, runs=3, release=None):
    """Yield each contender's name and measurements, which are medians over `runs` fresh processes.

    `error` is its distance from kdist's answer. `peers` names those to run; by default, all.
    `release` is a checkout of kdist to time too.
    """

    def measure(contender, source, settings=()):
        should_compare = peers != [] and not source
        return call_in_fresh_process(
            _measure_contender, name, contender, scale, should_compare, settings, source=source
        )

    names, first, expected = measure(None, None)
    results, answers = {(names[0], None): [first]}, {}
    others = [(contender, None) for contender in names[1:] if peers is None or contender in peers]
    for key in [(names[0], release)] * bool(release) + others:
        try:
            _, result, answers[key] = measure(*key)
            results[key] = [result]
        except (AttributeError, ImportError, TypeError, ValueError) as error:
            if not key[1]:
                raise
            # The release may lack the public function that the job calls.
            print(f"{release} cannot run {name}: {error}", file=sys.stderr)
    # Interleaving the runs spreads variation in machine load over all the contenders.
    for _, (key, run_results) in product(range(runs - 1), results.items()):
        run_results.append(
            measure(*key, (run_results[0]["setting"],) if run_results[0]["setting"] else ())[1]
        )

    baseline = _compute_medians(results.pop((names[0], None)))
    yield names[0], baseline | {"ratio": 1, "first_ratio": 1, "error": None}
    for (contender, source), run_results in results.items():
        result, answer = _compute_medians(run_results), answers[contender, source]
        error = None
        if answer is not None:
            common = tuple(map(slice, answer.shape))
            error = float(np.max(abs(answer - expected[common])) / np.max(abs(expected)))
        # If a peer processed only a prefix of the input, extrapolate at its steady rate.
        extrapolated_first = (
            result["first"] + (baseline["count"] - result["count"]) / result["rate"]
        )
        ratios = {
            "ratio": baseline["rate"] / result["rate"],
            "first_ratio": extrapolated_first / baseline["first"],
        }
        yield "kdist, released" if source else contender, result | ratios | {"error": error}
