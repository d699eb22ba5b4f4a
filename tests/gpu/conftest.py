"""A real GPU if there is one, else the emulated one. Only processes that these tests start can see that."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

EMULATOR = Path(__file__).parents[2] / ".venv" / "emulated-gpu" / "env"


def sees_a_gpu(environment):
    code = "import openvino; print(openvino.Core().available_devices)"
    return "GPU" in subprocess.check_output([sys.executable, "-c", code], env=environment, text=True)


@pytest.fixture(scope="session")
def gpu_variables():
    if sees_a_gpu(os.environ):
        return {}
    if EMULATOR.exists():
        listing = subprocess.check_output(["bash", "-c", 'source "$0" && env -0', EMULATOR], text=True)
        variables = dict(entry.split("=", 1) for entry in listing.split("\0") if entry)
        if sees_a_gpu(variables):
            return {
                name: value for name, value in variables.items() if name.startswith(("LD_", "OCL", "OPENCL", "POCL"))
            }
    stop = pytest.fail if os.environ.get("OVBISECT_TESTS_NEED_A_GPU") else pytest.skip
    return stop(f"OpenVINO finds no GPU. To emulate one, run scripts/emulated-gpu/setup.sh {EMULATOR.parent}")


@pytest.fixture(autouse=True)
def _with_a_gpu(gpu_variables, monkeypatch):
    for name, value in gpu_variables.items():
        monkeypatch.setenv(name, value)
