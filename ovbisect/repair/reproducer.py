"""A folder that shows a fault without ovbisect. It is handed over only once its script was seen to fail."""

import contextlib
import re
import shutil
import subprocess
import zipfile
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import NamedTuple

import numpy as np

from ovbisect.diagnose.case import CrashCase
from ovbisect.diagnose.diagnosis import Diagnosis
from ovbisect.diagnose.shrink import MinimalCase, in_place
from ovbisect.model.calls import Tensors
from ovbisect.model.graph import Graph, Node, Port
from ovbisect.model.paging import cache_blocks
from ovbisect.model.probe import Probe, Unrunnable
from ovbisect.repair.repair import Repair, Repairs
from ovbisect.runtimes.backend import ReproducerPlan
from ovbisect.runtimes.pool import Pool
from ovbisect.runtimes.releases import INSTALLED, Release
from ovbisect.runtimes.runtime import Ends, Runtime
from ovbisect.runtimes.variation import Variation

SCRIPT = "reproduce.py"
_MOST_WEIGHT_BYTES = 2**30
_AT_ONCE = 2
# Each costs two compiles of the whole model, and a copy of it.
_MOST_WHOLE_MODELS = 1
_SAFE_IN_AN_ARCHIVE = re.compile(r"\w[\w.:-]*", re.ASCII)
# Beyond the script's own timeout, for starting Python.
_GRACE_SECONDS = 60
_LONGEST_WAIT = 1e6
_SHOWS_THE_FAULT = 1


def start_check(pool: Pool, folder: Path, release: Release = INSTALLED) -> Callable[[], bool]:
    """Starts a folder's script in a process of its own. The result waits, and tells whether it showed the fault."""
    process = pool.run_script(folder / SCRIPT, release)

    def shows_the_fault() -> bool:
        with contextlib.suppress(subprocess.TimeoutExpired):
            process.wait(min(pool.timeout + _GRACE_SECONDS, _LONGEST_WAIT))
        pool.ledger.log(f"the reproducer exits with {process.returncode}")
        return process.returncode == _SHOWS_THE_FAULT

    return shows_the_fault


class _Running(NamedTuple):
    diagnosis: Diagnosis
    minimal: MinimalCase
    folder: Path
    shows_the_fault: Callable[[], bool]


@dataclass
class Reproducers:
    """The scripts run in the background, while the remedies are checked."""

    device: Runtime
    _running: list[_Running] = field(default_factory=list)
    _failed: list[Diagnosis] = field(default_factory=list)
    """Those whose script didn't show the fault."""
    _done: dict[Diagnosis, Repair] = field(default_factory=dict)

    def start(self, diagnosis: Diagnosis) -> None:
        if diagnosis.innermost.minimal is not None and not self.device.backend.is_simulation:
            self._start(diagnosis, diagnosis.innermost.minimal)

    def finish(self) -> Repairs:
        """A cut may have been wrong only through what earlier probes left in memory. Then the whole model is tried."""
        self._wait_until(0)
        for diagnosis in self._failed[:_MOST_WHOLE_MODELS]:
            if whole := _in_the_whole_model(diagnosis):
                self._start(diagnosis, whole)
        self._wait_until(0)
        return self._done

    def _start(self, diagnosis: Diagnosis, minimal: MinimalCase) -> None:
        pool = self.device.backend.pool
        folder = pool.new_folder()
        if _write(minimal, self.device, folder, blames_frontend=diagnosis.cause == "conversion"):
            self._wait_until(_AT_ONCE - 1)
            check = start_check(pool, folder, self.device.backend.release)
            self._running.append(_Running(diagnosis, minimal, folder, check))

    def _wait_until(self, still_running: int) -> None:
        while len(self._running) > still_running:
            diagnosis, minimal, folder, shows_the_fault = self._running.pop(0)
            if shows_the_fault():
                self._done[diagnosis] = Repair(reproducer=folder, reproduced_by=minimal)
            else:
                self._failed.append(diagnosis)


def _in_the_whole_model(diagnosis: Diagnosis) -> MinimalCase | None:
    check, cut = diagnosis.check, diagnosis.minimal
    if cut is None or cut.is_whole or diagnosis.segment is None or diagnosis.inside or diagnosis.is_baked_in:
        return None
    return in_place(cut.target, cut.case.judge, diagnosis.segment, check.calls)


def _write(minimal: MinimalCase, device: Runtime, folder: Path, blames_frontend: bool) -> bool:
    """False if there can be no reproducer for this case."""
    case, graph = minimal.case, minimal.target.graph
    if sum(node.value.nbytes for node in _nodes_of(graph, case.probe) if node.value) > _MOST_WEIGHT_BYTES:
        return False
    model_file, ends = _save_model(minimal, folder, blames_frontend)
    if ends is None or any(graph.tensor(port).element == "bf16" for port in (*ends.inputs, *ends.outputs)):
        return False  # NumPy has no bf16

    steps = []
    for number, call in enumerate(case.fed):
        name = "inputs.npz" if number == len(case.fed) - 1 else f"prior_inputs_{number}.npz"
        _save_arrays(folder / name, graph, ends.inputs, call)
        if graph.writers and number in case.fed.resets:
            steps.append("reset")
        steps.append(name)
    limits = case.limits(minimal.trial)
    expected = {} if isinstance(case.expected, Unrunnable) else case.expected
    _save_arrays(folder / "expected.npz", graph, list(limits), expected)

    by_position = {ends.outputs.index(port): limit for port, limit in limits.items()}
    plan = ReproducerPlan(device, model_file, steps, by_position, minimal.trial.record, isinstance(case, CrashCase))
    if minimal.target.backend.is_device and any(node.is_custom for node in _nodes_of(graph, case.probe)):
        libraries = [shutil.copy(library, folder) for library in minimal.target.model.extensions]
        plan = plan._replace(extensions=[Path(library).name for library in libraries])
    plan = plan._replace(cache_blocks=cache_blocks(_nodes_of(graph, case.probe), case.probe.loaders))
    script = minimal.target.backend.reproducer_script(minimal.target, plan)
    if script is None:
        return False
    (folder / SCRIPT).write_text(script, "utf-8")
    return True


def _nodes_of(graph: Graph, probe: Probe) -> list[Node]:
    indices = range(len(graph.nodes)) if probe.whole else graph.cone(probe.outputs, probe.cuts).nodes
    return [graph.nodes[index] for index in indices]


def _save_model(minimal: MinimalCase, folder: Path, blames_frontend: bool) -> tuple[str, Ends | None]:
    """The file's name, and its ends as the case's own tensors."""
    probe, reference = minimal.case.probe, minimal.case.judge.reference
    has_the_file_as_written = not reference.backend.shares_frontend and reference.other_file is None
    if not (blames_frontend and has_the_file_as_written and minimal.target.backend.is_device):
        file = f"model{minimal.target.backend.model_suffix}"
        return file, minimal.target.under(Variation(as_deployed=True)).save(probe, folder / file)

    # An IR would keep the frontend's mistake for ever, so the reference cuts the original file.
    file = f"model{reference.backend.model_suffix}"
    outputs = tuple(reference.pairing.ports[port] for port in probe.outputs)
    theirs = Probe(outputs, probe.calls.map(reference.theirs), constants=reference.theirs(probe.constants))
    ends = reference.runtime.save(replace(theirs, static=True), folder / file)
    if ends is None:
        return file, None
    return file, Ends([reference.ours[port] for port in ends.inputs], list(probe.outputs))


def _save_arrays(path: Path, graph: Graph, ports: Sequence[Port], tensors: Tensors) -> None:
    """In order. `np.savez` would mistake some names for its own arguments."""
    own = {port: name for name, port in (*graph.outputs.items(), *graph.inputs.items())}
    names = [own.get(port, "") for port in ports]
    if not all(map(_SAFE_IN_AN_ARCHIVE.fullmatch, names)):
        names = [f"arr_{at}" for at in range(len(ports))]
    with zipfile.ZipFile(path, "w") as archive:
        for name, port in zip(names, ports, strict=True):
            with archive.open(f"{name}.npy", "w", force_zip64=True) as file:
                np.lib.format.write_array(file, tensors[port].load(), allow_pickle=False)
