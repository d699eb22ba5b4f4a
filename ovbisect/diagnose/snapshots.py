"""Without the pass filter: OpenVINO saves the minimal case after each group of passes, and numpy runs those."""

import hashlib
import re
import shutil
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from ovbisect.diagnose.lab import Lab
from ovbisect.errors import OvbisectError
from ovbisect.model.probe import Probe, Record
from ovbisect.model.trace import snapshot_name
from ovbisect.runtimes import engines
from ovbisect.runtimes.runtime import Ends
from ovbisect.search import Outcome, first_bad

_NAME = re.compile(r"(?P<model>.*?)_(?P<index>\d{3,})_(?:[^<]*::)?(?P<group>.+)")
# A compile writes about 300 snapshots, each with all the weights.
_MOST_WEIGHT_BYTES = 8 * 2**20
_SNAPSHOTS = 400


class GuiltyGroup(NamedTuple):
    guilty: str | None = None
    """The group after which the graph is first wrong."""
    doubt: str = ""
    """Why the passes are not cleared either."""
    previous: str = "reading"
    """The last group that changed it before that. Some groups have no name of their own."""


def search_snapshots(lab: Lab, frontend: engines.Frontend) -> GuiltyGroup:
    minimal, graph = lab.minimal, lab.minimal.target.graph
    probe = minimal.case.probe
    if minimal.trial.record is None or probe.whole:
        return GuiltyGroup(doubt="snapshots need a small model that runs")
    values = (graph.nodes[index].value for index in graph.cone(probe.outputs, probe.cuts).nodes)
    weights = sum(each.nbytes for each in (*values, *probe.constants.values()) if each)
    if weights > min(_MOST_WEIGHT_BYTES, shutil.disk_usage(frontend.pool.folder).free // (2 * _SNAPSHOTS)):
        return GuiltyGroup(doubt="its snapshots would be too large")
    folder = frontend.pool.new_folder()
    try:
        ends = minimal.target.snapshots(probe, folder)
        steps = _distinct(folder)
        if ends is None or not steps:
            return GuiltyGroup(doubt="this OpenVINO wrote no snapshots")
        return _first_wrong(lab, frontend, steps, ends)
    finally:
        shutil.rmtree(folder, ignore_errors=True)


def _first_wrong(lab: Lab, frontend: engines.Frontend, steps: list[tuple[str, Path]], ends: Ends) -> GuiltyGroup:
    # Position 0 is the model as it was read, and the last is what the device computes.
    good, bad = first_bad(
        len(steps) + 1, lambda at: _interpreted(lab, frontend, *steps[at - 1], ends), patience=len(steps)
    )
    if bad == 1 and not _is_right_as_read(lab, frontend):
        return GuiltyGroup(doubt="the graph is not right when it is saved before any pass")
    if bad > good + 1:
        return GuiltyGroup(doubt=f"the graph is right until {steps[good][0]}, whose snapshot can't be interpreted")
    if bad > len(steps):  # every snapshot is right, which clears the passes
        return GuiltyGroup()
    if good == 0:
        return GuiltyGroup(guilty=steps[0][0])
    return GuiltyGroup(guilty=steps[bad - 1][0], previous=steps[good - 1][0])


def _is_right_as_read(lab: Lab, frontend: engines.Frontend) -> bool:
    """Otherwise the first group would get the blame for the frontend's fault, or for what saving loses."""
    path = frontend.pool.new_folder() / "unchanged.xml"
    ends = lab.minimal.target.save(lab.minimal.case.probe, path)
    return ends is not None and _interpreted(lab, frontend, "reading", path, ends) is Outcome.GOOD


def _distinct(folder: Path) -> list[tuple[str, Path]]:
    """The groups that changed the model, in order. Their return values can't be trusted, so the files are compared."""
    named = []
    for path in folder.glob("*.xml"):
        if match := _NAME.match(snapshot_name(path)):
            named.append((int(match["index"]), match["model"], match["group"], path))
    named.sort()
    steps, previous = [], b""
    for _, model, group, path in named:
        if model == named[0][1]:  # the others are bodies of loops and kernels
            digest = hashlib.sha256(path.read_bytes() + path.with_suffix(".bin").read_bytes()).digest()
            if digest != previous:
                steps.append((group, path))
            previous = digest
    return steps


def _interpreted(lab: Lab, frontend: engines.Frontend, group: str, path: Path, ends: Ends) -> Outcome:
    case, original = lab.minimal.case, lab.minimal.trial.record
    assert original is not None
    try:
        model = frontend.read(path)()
    except OvbisectError:  # it has a plugin's own ops
        return Outcome.UNRUNNABLE
    inputs, outputs = list(model.graph.inputs.values()), list(model.graph.outputs.values())
    if (len(inputs), len(outputs)) != (len(ends.inputs), len(ends.outputs)):
        return Outcome.UNRUNNABLE
    calls = case.fed.map(lambda call: {theirs: call[ours] for ours, theirs in zip(ends.inputs, inputs, strict=True)})
    interpreter = engines.interpreter(frontend.pool).runtime(model)
    result = interpreter.run(Probe(tuple(outputs), calls), f"the snapshot after {group}", keep=False)
    frontend.forget(model)
    if not isinstance(result, Record):
        return Outcome.UNRUNNABLE
    pairs = list(zip(ends.outputs, outputs, strict=True))
    tensors = tuple({ours: call[theirs] for ours, theirs in pairs} for call in result.calls)
    return case.assess(replace(original, calls=tensors)).outcome
