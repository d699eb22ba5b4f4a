"""Wall time and peak memory of ovbisect against a plain run, side by side."""

import compileall
import contextlib
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

import click
import numpy as np
import onnx
import psutil
from tabulate import tabulate

from reference_models import planting, public
from reference_models.faults import FAULTS

ROOT = Path(__file__).parents[1]
_POLL_SECONDS = 0.01


class Job(NamedTuple):
    command: list[str]
    status: int
    """A run that ends otherwise measured something else."""


def wall_time(job: Job) -> float:
    began = time.perf_counter()
    _check(job, subprocess.run(job.command, stdout=subprocess.DEVNULL).returncode)
    return time.perf_counter() - began


def peak_memory(job: Job) -> float:
    """The largest sum of the resident sizes of all its processes, in MiB. Polling costs time, so this runs apart."""
    process, peak = psutil.Popen(job.command, stdout=subprocess.DEVNULL), 0
    while process.poll() is None:
        with contextlib.suppress(psutil.Error):
            peak = max(peak, sum(each.memory_info().rss for each in (process, *process.children(recursive=True))))
        time.sleep(_POLL_SECONDS)
    _check(job, process.returncode)
    return peak / 2**20


def _check(job: Job, status: int) -> None:
    if status != job.status:
        raise click.ClickException(f"{' '.join(job.command)} exited with {status}, not {job.status}")


def jobs(folder: Path) -> dict[str, Job]:
    model, inputs = str(public.download("minilm")), str(folder / "inputs.npz")
    ids = np.random.default_rng(0).integers(0, 30522, (2, 64))
    np.savez(inputs, input_ids=ids, attention_mask=np.ones_like(ids), token_type_ids=np.zeros_like(ids))
    hunt = [sys.executable, "-m", "ovbisect", "accuracy", "-d", "CPU", "--precision", "f32", "-i", inputs]
    faulty, after = str(folder / "faulty.onnx"), "/encoder/layer.2/output/LayerNorm/Add_1"
    onnx.save(planting.hide(FAULTS["mul_conv_spatial_scale"], onnx.load(model), after), faulty)
    return {
        "plain run": Job([sys.executable, str(ROOT / "scripts" / "plain_run.py"), model, inputs], 0),
        "--locate-only": Job([*hunt, model, "--locate-only"], 0),
        "a hidden fault, to its repair": Job([*hunt, faulty, "--out", str(folder / "out")], 1),
    }


@click.command()
@click.option("--rounds", default=5, show_default=True, help="Each figure is the median of so many runs.")
def main(rounds: int) -> None:
    """MiniLM at 2x64 on the CPU in f32, against onnxruntime."""
    compileall.compile_dir(ROOT / "ovbisect", quiet=1)
    with tempfile.TemporaryDirectory() as folder:
        todo = jobs(Path(folder))
        for job in todo.values():  # warms the caches
            wall_time(job)
        # Interleaved, so that a busy machine slows every job alike.
        runs = [{name: (wall_time(job), peak_memory(job)) for name, job in todo.items()} for _ in range(rounds)]
    medians = {name: [statistics.median(run[name][which] for run in runs) for which in (0, 1)] for name in todo}
    seconds, memory = medians["plain run"]
    rows = [(name, t, t / seconds, m, m / memory) for name, (t, m) in medians.items()]
    click.echo(tabulate(rows, ("", "seconds", "ratio", "peak MiB", "ratio"), floatfmt=("", ".2f", ".2f", ".0f", ".2f")))


if __name__ == "__main__":
    main()
