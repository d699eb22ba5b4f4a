"""A full disk, and two runs that write to one place."""

import os
import subprocess
import sys
import threading
from pathlib import Path

import pytest

from ovbisect.disks import locked
from ovbisect.repair import publish
from ovbisect.suite.baseline import read_baseline
from ovbisect.suite.gate import Gate
from reference_models import healthy
from tests.helpers import COMMAND, command, save

SLOW = pytest.mark.slow
NEEDS_A_LIMIT = pytest.mark.skipif(sys.platform == "win32", reason="Windows has no limit on the size of a file")
SUITE = '[[model]]\npath = "*.onnx"\nprecisions = ["f32"]\n'


def with_room_for(size):
    """For Popen's `preexec_fn`: no file can grow beyond this size."""
    import resource

    return lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (size, size))


@NEEDS_A_LIMIT
@pytest.mark.parametrize("size", [2048, pytest.param(0, marks=SLOW)])
@pytest.mark.parametrize(
    "line",
    [
        "fuzz --models 20 -j 1 -o out",
        pytest.param("accuracy model.onnx", marks=SLOW),
        pytest.param("tune model.onnx --time 5", marks=SLOW),
        pytest.param("dump model.onnx -o out", marks=SLOW),
        pytest.param("graph model.onnx -o out.xml", marks=SLOW),
        pytest.param("gate --update", marks=SLOW),
    ],
)
def test_a_command_without_room_says_so_and_gives_no_verdict(line, size):
    save(healthy.cnn(), Path("model.onnx"))
    Path("ovbisect.toml").write_text(SUITE)
    environment = {**os.environ, "PYTHONDONTWRITEBYTECODE": "1"}
    run = command(*line.split(), preexec_fn=with_room_for(size), env=environment)
    told = " ".join((run.out + run.err).split())
    assert (run.status, "Free some space" in told, "Traceback" in told) == (3, True, False), told
    assert not Path("out.xml").exists()


@pytest.mark.skipif(not os.path.exists("/dev/full"), reason="there is no device that is always full")
@pytest.mark.parametrize("line", ["--version", "accuracy missing.onnx"])
def test_output_that_goes_to_a_full_disk_is_neither_a_pass_nor_a_divergence(line):
    with open("/dev/full", "w") as full:
        assert subprocess.run([*COMMAND, *line.split()], stdout=full, stderr=full).returncode not in (0, 1)


def test_two_hunts_into_one_folder_never_choose_the_same_name(tmp_path):
    (tmp_path / "finding-2").mkdir()
    with publish._reserved(tmp_path, 1) as first, publish._reserved(tmp_path, 1) as second:
        assert (first.name, second.name) == ("finding-1", "finding-3")
    assert os.listdir(tmp_path) == ["finding-2"]


@SLOW
def test_a_shard_waits_for_another_that_is_writing_the_baseline():
    for name in ("a", "b"):
        save(healthy.cnn(), Path(f"{name}.onnx"))
    Path("ovbisect.toml").write_text(SUITE)
    first, second = (Gate(Path("ovbisect.toml"), update=True, shard=shard) for shard in ("1/2", "2/2"))
    baseline = first.suite.baseline
    list(first.run())
    of_the_first, results = baseline.read_bytes(), second.run()
    baseline.unlink()
    next(results)
    finishing = threading.Thread(target=list, args=(results,))
    with locked(baseline.with_name(f".{baseline.name}.lock")):
        finishing.start()
        finishing.join(2)
        baseline.write_bytes(of_the_first)
    finishing.join()
    assert len(read_baseline(baseline).entries) == 2
    assert not list(Path().glob(".*"))


@SLOW
@pytest.mark.skipif(sys.platform != "linux", reason="only Linux can limit a process that is running")
def test_a_disk_that_fills_up_while_a_program_runs_is_named_as_the_cause():
    fills_it = "import os, resource; resource.prlimit(os.getppid(), resource.RLIMIT_FSIZE, (0, 0))"
    run = command("run", "--save", "capture", "--", sys.executable, "-c", fills_it)
    assert (run.status, "filled up while the program ran" in run.err) == (3, True), run
