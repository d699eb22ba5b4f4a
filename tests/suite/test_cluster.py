"""`--scheduler`, against a real Dask cluster on this machine."""

import contextlib
import json
import os
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

from tests.helpers import COMMAND, command
from tests.suite.test_gate import CNN, scale_a_weight, verdicts, wait_for

pytestmark = pytest.mark.slow


@pytest.fixture
def cluster(tmp_path):
    """The scheduler's address and process, and those of two workers."""
    file, started = tmp_path / "scheduler.json", []

    def launch(role, *arguments):
        places = "--host", "127.0.0.1", "--no-dashboard", "--dashboard-address", "127.0.0.1:0", "--scheduler-file", file
        line = [sys.executable, "-m", f"distributed.cli.dask_{role}", *places, *arguments]
        started.append(psutil.Popen(line, stderr=subprocess.DEVNULL, env={**os.environ, "TMPDIR": str(tmp_path)}))

    try:
        launch("scheduler", "--port", "0")
        for _ in range(2):
            launch("worker", "--nthreads", "1", "--no-nanny")
        assert wait_for(lambda: file.exists() and file.read_text().endswith("}"), 60)
        yield json.loads(file.read_text())["address"], *started
    finally:
        for process in started:
            if process.poll() is None:
                process.kill()
            process.wait()


def start(suite, address, workers):
    """The gate, and a worker that is in the middle of an entry."""
    line = [*COMMAND, "gate", suite, "--scheduler", address, "--json", "gate.json"]
    process = subprocess.Popen(line, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True)

    def is_busy(worker):
        with contextlib.suppress(psutil.NoSuchProcess):
            return any("openvino" in child.cmdline() for child in worker.children())

    assert wait_for(lambda: any(map(is_busy, workers)), 60)
    return process, max(workers, key=lambda worker: bool(is_busy(worker)))


def entries():
    return {entry["name"]: entry for entry in json.loads(Path("gate.json").read_text())["entries"]}


def test_a_killed_worker_costs_no_result_and_a_killed_scheduler_is_no_pass(suite, cluster):
    address, scheduler, *workers = cluster
    scale_a_weight(suite)
    process, busy = start(suite, address, workers)
    busy.kill()
    _, err = process.communicate(timeout=120)
    assert process.returncode == 1, err
    assert (len(entries()), verdicts(entries())) == (4, {CNN: "diverged"})
    assert entries()[CNN]["report"]["findings"][0]["nodes"] == ["block1/conv"]

    process, _ = start(suite, address, [worker for worker in workers if worker is not busy])
    scheduler.kill()
    _, err = process.communicate(timeout=120)
    assert "inconclusive" in verdicts(entries()).values()
    assert process.returncode in (1, 3)
    assert "is gone" in err or "The cluster failed" in json.dumps(entries())
    assert "ovbisect failed" not in err


def test_an_address_that_is_none_is_refused(suite):
    run = command("gate", suite, "--scheduler", "nonsense://127.0.0.1:1")
    assert run.status == 2
    assert "can't be reached" in run.err
