import os
import socket
import subprocess
import sys
from pathlib import Path

import pytest


def run_processes(device_count, *argument_lists):
    processes = [
        subprocess.Popen(
            [sys.executable, "-m", "tests.mesh_checks", *arguments],
            cwd=Path(__file__).parents[1],
            env=os.environ | {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": str(device_count)},
        )
        for arguments in argument_lists
    ]
    try:
        return [process.wait(timeout=400) for process in processes]
    finally:
        for process in processes:
            process.kill()


@pytest.mark.slow(keep=2)
@pytest.mark.parametrize(
    "arguments",
    [
        "check_host_input Explicit",
        "check_traced_input Auto",
        "check_device_input Auto",
        "check_index Auto",
        "check_traced_input Explicit",
    ],
)
def test_four_simulated_devices(arguments):
    assert run_processes(4, arguments.split()) == [0]


@pytest.mark.slow
def test_two_processes_on_loopback():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    arguments = [["check_host_input", "Explicit", address, rank] for rank in "01"]
    assert run_processes(2, *arguments) == [0, 0]
