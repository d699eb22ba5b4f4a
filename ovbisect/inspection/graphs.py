"""Getting a model's graph at any stage, and saving it as a model."""

import json
import re
import shutil
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from ovbisect.disks import writing
from ovbisect.errors import InputError, OvbisectError
from ovbisect.files import write_atomically
from ovbisect.inspection import view
from ovbisect.inspection.bench import Bench
from ovbisect.inspection.passes import trace_passes
from ovbisect.inspection.view import View
from ovbisect.model import graph_json
from ovbisect.model.calls import Calls
from ovbisect.model.exec_graph import read_exec_graph
from ovbisect.model.probe import Probe, Unrunnable, cut_name
from ovbisect.model.stored import Stored
from ovbisect.model.trace import short_name, snapshot_name
from ovbisect.words import choices, in_units

READ, EXECUTED = "read", "executed"


@dataclass(frozen=True)
class Staged:
    view: View
    snapshot: Path | None = None
    """The IR after a pass."""


def staged(bench: Bench, stage: str, after: str | None) -> Staged:
    if after is not None:
        path, words = _snapshot(bench, after)
        title = f"{bench.model} on {bench.device}, after {words}"
        return Staged(view.of_xml(read_exec_graph(path, any_ir=True), title, "after", bench.name), path)
    if stage == EXECUTED:
        ops = {node.layer.name: node.op for node in bench.subject.graph.nodes if not node.is_source}
        title = f"{bench.model} as {bench.device} executes it"
        return Staged(view.of_xml(bench.executed(), title, EXECUTED, bench.name, ops))
    return Staged(view.of_model(bench.subject.graph, f"{bench.model} as read"))


def _snapshot(bench: Bench, given: str) -> tuple[Path, str]:
    """OpenVINO saves a model only after a whole pass, so for a matcher that is the group which holds it."""
    name, _, number = short_name(given).partition("#")
    steps = sorted(trace_passes(bench, with_nodes=False).steps, key=lambda step: step.finished)
    runs = [step for step in steps if step.name == name] or [
        s for s in steps if any(m.name == name for m in s.matchers)
    ]
    if not runs:
        known = dict.fromkeys(each for step in steps for each in (step.name, *(m.name for m in step.matchers)))
        raise InputError(f"No pass called {name} ran on this model. {choices(name, known, nearest=True)}")
    if number and not (number.isdecimal() and 1 <= int(number) <= len(runs)):
        raise InputError(f"{name} ran {len(runs)} times. After the #, give a number from 1 to that.")
    active = (s for s in runs if any(name in (s.name, r.matcher) for r in s.rewrites) or (s.name == name and s.changed))
    step = runs[int(number) - 1] if number else next(active, runs[0])

    folder, graph = bench.pool.new_folder(), bench.subject.graph
    copies = sum(step.name in each.name for each in steps)
    bench.pool.check_disk(copies * sum(node.value.nbytes for node in graph.nodes if node.value), "OpenVINO's snapshots")
    more = {"trace": str(folder / "trace")} if bench.subject.skips else {}
    answer = (
        bench.worker().send("compile", snapshots=[str(folder), step.name], **more, **bench.request(Calls.of())).get()
    )
    pattern = re.compile(rf".*?_(\d{{3,}})_(.*::)?{re.escape(step.name)}")
    matches = ((pattern.fullmatch(snapshot_name(path)), path) for path in folder.glob("*.xml"))
    files = sorted((int(match[1]), path) for match, path in matches if match)
    place = [each for each in steps if each.name == step.name].index(step)
    if place >= len(files):
        why = f"It {answer}".rstrip(".") if isinstance(answer, Unrunnable) else "That pass may not have ended"
        raise OvbisectError(f"OpenVINO saved no graph after {name}. {why}. Name an earlier pass.")
    words = name if step.name == name else f"{step.name}, the group that holds {name}"
    return files[place][1], words + f" (run {runs.index(step) + 1} of {len(runs)})" * (len(runs) > 1)


def save_model(bench: Bench, shown: Staged, around: Sequence[str], steps: int, path: Path) -> None:
    """As IR, or as JSON."""
    if shown.view.stage == EXECUTED or (around and shown.snapshot):
        what = "An execution graph" if shown.view.stage == EXECUTED else "A part of the graph after a pass"
        raise InputError(f"{what} can't be saved as a model. Write DOT, a picture or --json.")
    saved = shown.snapshot or bench.pool.new_folder() / "model.xml"
    if around:
        _extract(bench, {view.shown_nodes(bench.subject.graph)[at] for at in shown.view.near(around, steps)}, saved)
    elif not shown.snapshot:
        answer = bench.worker().send("write_ir", source=bench.subject.model.source, path=str(saved)).get()
        if isinstance(answer, Unrunnable):
            raise OvbisectError(f"OpenVINO can't save this model: {answer.reason} Write DOT or --json.")
    weights = saved.with_suffix(".bin")
    if path.suffix.lower() == ".xml":
        _move(saved, path)
    elif (size := weights.stat().st_size) > graph_json.MOST_WEIGHT_BYTES:
        raise InputError(
            f"JSON holds {in_units(graph_json.MOST_WEIGHT_BYTES)} of weights, not {in_units(size)}. Write IR."
        )
    else:
        fields = graph_json.from_ir(saved.read_bytes(), weights.read_bytes())
        nodes = ",\n".join(map(json.dumps, fields.pop("nodes")))
        data = fields.pop("weights")
        write_atomically(path, f'{json.dumps(fields)[:-1]},\n"nodes": [\n{nodes}\n],\n"weights": "{data}"}}\n')


def _move(saved: Path, path: Path) -> None:
    """The XML comes last, so that it never lies beside weights that aren't whole."""
    with writing("The model", path):
        path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=".partial-", dir=path.parent) as scratch:
            staging = [
                Path(shutil.copyfile(saved.with_suffix(end), Path(scratch, f"model{end}"))) for end in (".bin", ".xml")
            ]
            for file, place in zip(staging, (path.with_suffix(".bin"), path), strict=True):
                file.replace(place)


def _extract(bench: Bench, nodes: set[int], path: Path) -> None:
    """What the nodes read becomes an input, unless it comes from constants; what others read becomes an output."""
    graph = bench.subject.graph
    working = {index for index in nodes if not graph.nodes[index].is_source}
    ends = [
        p
        for i in sorted(working)
        for p in graph.ports(i)
        if p in graph.outputs.values() or set(graph.consumers[p]) - working
    ]
    cuts = {
        port
        for i in working
        for port in graph.nodes[i].inputs
        if port.node not in working and port.node not in graph.constant_nodes
    }
    inputs = graph.cone(ends, cuts).inputs
    if not ends or any(graph.tensor(port).shape is None for port in inputs):
        raise InputError("That part has no result, or an input of unknown rank. Give a larger --depth, or --shape.")
    blanks = {port: Stored(graph.tensor(port).element, ()) for port in inputs}
    request = {
        "source": bench.subject.model.source,
        "probe": Probe(tuple(ends), Calls.of(blanks)).to_json(),
        "names": {cut_name(p): graph.nodes[p.node].layer.name + f":{p.output}" * bool(p.output) for p in inputs},
    }
    if isinstance(answer := bench.worker().send("write_part", path=str(path), **request).get(), Unrunnable):
        raise OvbisectError(f"OpenVINO can't save that part as a model: {answer.reason} Give another --depth.")
