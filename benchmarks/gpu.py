"""Run the suite of the implementations on a GPU, then time kdist beside its peers there.

It downloads nothing: the word table is random. Contenders compile in parallel processes while the
tests run, and are then timed one at a time.
"""

import argparse
import multiprocessing
import os
import subprocess
import sys
import time
from statistics import median

import numpy as np

from benchmarks.gpu_jobs import CONTENDERS, JOBS

TESTS = [f"tests/test_{name}.py" for name in ("implementations", "accuracy", "neighbours")]
TESTS += ["--all", "-k", "not nearest_words"]  # which needs GloVe
COMPILATION_TIMEOUT, MIN_TIMING_SECONDS = 170, 0.4  # seconds


def time_call(run):
    start = time.perf_counter()
    answer = run()
    return time.perf_counter() - start, answer


def serve_contender(contender, names, scale, connection):
    """Compile each job and report it; then, on each request, time one."""
    runs = {}
    for name in names:
        try:
            if run := CONTENDERS[contender](JOBS[name], scale):
                first, _ = time_call(run)
                runs[name] = run, first
        except Exception as error:  # a peer may be missing, or run out of memory
            print(f"{contender} cannot run {name}: {error!r:.300}", file=sys.stderr, flush=True)
    connection.send(list(runs))
    while name := connection.recv():
        (run, first), times = runs[name], []
        while sum(times) < MIN_TIMING_SECONDS or (len(times) < 3 and sum(times) < 3):
            seconds, answer = time_call(run)
            times.append(seconds)
        connection.send((first, median(times), np.array(answer[:64].tolist())))


def start_workers(contenders, names, scale):
    """Start processes for each contender; several for those that compile slowly."""
    context, workers = multiprocessing.get_context("spawn"), []
    for contender in contenders:
        count = 3 if contender == "torch.compile" else 2 if contender == "KeOps" else 1
        for group in filter(None, (names[i::count] for i in range(count))):
            connection, child_connection = context.Pipe()
            arguments = contender, group, scale, child_connection
            process = context.Process(target=serve_contender, args=arguments)
            process.start()
            workers.append((contender, process, connection))
    return workers


def print_job(name, workers):
    print(f"\n### {name}: {JOBS[name].title}\n")
    print("| Contender | First, s | Steady, ms | Lead | Answer |\n|---|--:|--:|--:|---|")
    baseline = None
    for contender, connection, compiled in workers:
        if name in compiled:
            connection.send(name)
            first, seconds, answer = connection.recv()
            baseline = baseline or (seconds, answer)
            error = abs(answer - baseline[1]).max() / abs(baseline[1]).max()
            cells = f"{first:.1f} | {1000 * seconds:.3g} | {seconds / baseline[0]:.2f}x"
            is_quality = JOBS[name].kind == "compress"
            outcome = f"d² {answer[0]:.3g}" if is_quality else f"differs by {error:.0e}"
            print(f"| {contender} | {cells} | {outcome} |", flush=True)


def main():
    parser = argparse.ArgumentParser("python -m benchmarks.gpu", description=__doc__)
    parser.add_argument("jobs", nargs="*", default=list(JOBS), help=", ".join(JOBS))
    parser.add_argument("--contenders", nargs="+", choices=CONTENDERS, default=list(CONTENDERS))
    parser.add_argument("--scale", type=float, default=1, help="multiply each job's size")
    parser.add_argument("--no-tests", action="store_true")
    options = parser.parse_args()
    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"  # as many processes share the GPU
    deadline = time.monotonic() + COMPILATION_TIMEOUT
    workers, ready = start_workers(options.contenders, options.jobs, options.scale), []
    try:
        process_count = str(max(os.cpu_count() // 2, 1))
        command = [sys.executable, "-m", "pytest", "-q", "--tb=line", "-n", process_count, *TESTS]
        status = 0 if options.no_tests else subprocess.run(command).returncode
        for contender, process, connection in workers:
            if connection.poll(max(deadline - time.monotonic(), 0)):
                ready.append((contender, connection, connection.recv()))
            else:
                print(f"{contender} did not compile in {COMPILATION_TIMEOUT} s", file=sys.stderr)
                process.kill()
        for name in options.jobs:
            print_job(name, ready)
    finally:
        for _, process, _ in workers:
            process.terminate()
    sys.exit(status)


if __name__ == "__main__":
    main()
