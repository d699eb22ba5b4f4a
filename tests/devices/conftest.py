import os
from pathlib import Path

import pytest

from scripts import stand_in_npu


@pytest.fixture
def setting(monkeypatch):
    """Sets variables for the processes that a test starts. Their workers also find the tests."""
    monkeypatch.setenv("PYTHONPATH", str(Path(__file__).parents[2]), prepend=os.pathsep)

    def set_all(variables):
        for name, value in variables.items():
            monkeypatch.setenv(name, value)

    return set_all


@pytest.fixture
def with_a_gpu(setting, gpu_variables):
    setting(gpu_variables)


@pytest.fixture
def npu(setting):
    """Adds the stand-in. It is quick on the CPU, which serves wherever the rounding doesn't matter."""
    return lambda generation="new", on="CPU", spoils="": setting(stand_in_npu.variables(generation, on, spoils))
