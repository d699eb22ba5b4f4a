"""Screening: run generated models on a device, and tell those that are right from the suspects."""

import bisect
import contextlib
import itertools
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal

from ovbisect.arithmetic.measure import measure_device
from ovbisect.fuzzing.case import Case, side_by_side
from ovbisect.fuzzing.onnx_file import to_onnx
from ovbisect.interpreter.program import inline
from ovbisect.judge.counterpart import Counterpart
from ovbisect.judge.segments import Judge
from ovbisect.model.graph import Port
from ovbisect.model.ir_file import write_ir
from ovbisect.model.probe import Executed, Record, Unrunnable
from ovbisect.model.segments import segment_at
from ovbisect.model.stored import Stored
from ovbisect.model.trace import Skip, Trace
from ovbisect.numerics.arithmetic import Arithmetic
from ovbisect.numerics.rounding import Array
from ovbisect.runtimes.engines.openvino.screening import Kernel, Run, Screener, is_refusal
from ovbisect.runtimes.pool import Pool
from ovbisect.scratch import remove

_MODELS_IN_A_COMPILE = 16
# Passes and frontends add to a node's name, and keep its start.
_NODE_NUMBER = re.compile(r"\b[a-z][a-z0-9]*_(\d+)")

Kind = Literal["right", "wrong", "crash", "unchecked", "unsupported"]
"""A model is unchecked if rounding alone could move an output so far that a gross fault would pass for it."""


@dataclass(frozen=True)
class Outcome:
    kind: Kind
    trace: Trace
    kernels: Sequence[Kernel] = ()
    wrong_outputs: tuple[Port, ...] = ()
    failure: Unrunnable | None = None
    precision: str = ""

    @property
    def has_failed(self) -> bool:
        return self.kind in ("wrong", "crash")


@dataclass(frozen=True)
class Screen:
    screener: Screener

    def one(self, case: Case, skips: Sequence[Skip] = ()) -> Outcome:
        result = self._run(case, skips)
        if isinstance(result, Unrunnable) and result.how == "died":
            result = self._run(case, skips)  # an earlier model may have corrupted the worker's memory
        if isinstance(result, Unrunnable):
            return Outcome("unsupported" if is_refusal(result) else "crash", result.trace or Trace(), failure=result)
        return judged(case, result, self._arithmetic)

    def many(self, cases: Sequence[Case]) -> Iterator[tuple[Case, Outcome]]:
        """Several models share a compile. Any outcome but `right` is that of the model on its own."""
        for _, alike in itertools.groupby(sorted(cases, key=_kind_of), _kind_of):
            waiting = list(alike)
            for start in range(0, len(waiting), _MODELS_IN_A_COMPILE):
                yield from self._together(waiting[start : start + _MODELS_IN_A_COMPILE])

    def _together(self, cases: Sequence[Case]) -> Iterator[tuple[Case, Outcome]]:
        if len(cases) == 1:
            yield cases[0], self.one(cases[0])
            return
        result = self._run(side_by_side(cases))
        if isinstance(result, Unrunnable):
            for part in _parts_after(result, cases):
                yield from self._together(part)
            return
        first_node = first_output = 0
        for case in cases:
            nodes = range(first_node, first_node + len(case.graph.nodes))
            outputs = [call[first_output : first_output + len(case.graph.outputs)] for call in result.outputs]
            outcome = judged(case, _share_of(result, nodes)._replace(outputs=outputs), self._arithmetic)
            yield case, outcome if outcome.kind == "right" else self.one(case)
            first_node, first_output = nodes.stop, first_output + len(case.graph.outputs)

    @property
    def _arithmetic(self) -> Arithmetic | None:
        """How the device really rounds, unless it is known to compute as it says."""
        backend, engine, properties = self.screener.backend, self.screener.engine, self.screener.properties
        if backend.is_true_to_its_precision(engine):
            return None
        key = "arithmetic", backend.release, engine, frozenset(properties.items())
        return backend.pool.once(key, lambda: measure_device(backend, engine, properties, afresh=False))

    def _run(self, case: Case, skips: Sequence[Skip] = ()) -> Run | Unrunnable:
        with as_file(case, self.screener.backend.pool) as path:
            return self.screener.run(path, named_inputs(case), skips)


def _parts_after(failure: Unrunnable, cases: Sequence[Case]) -> list[Sequence[Case]]:
    """How to go on with models that failed together."""
    if named := _NODE_NUMBER.search(failure.reason):
        ends = itertools.accumulate(len(case.graph.nodes) for case in cases)
        at = bisect.bisect_right(list(ends), int(named[1]))
        if at < len(cases):
            return [cases[at : at + 1], [*cases[:at], *cases[at + 1 :]]]
    # A hang costs too much to be met again in each half, and a death costs a new worker.
    size = {"threw": (len(cases) + 1) // 2, "died": (len(cases) + 3) // 4, "hung": 1}[failure.how]
    return [cases[start : start + size] for start in range(0, len(cases), size)]


@contextlib.contextmanager
def as_file(case: Case, pool: Pool) -> Iterator[Path]:
    path = write_model(case, pool.new_file(""))
    try:
        yield path
    finally:
        for each in (path, path.with_suffix(".bin")):
            remove(each)


def write_model(case: Case, stem: Path) -> Path:
    """As ONNX if the case asks for that and ONNX can state it; otherwise as an IR."""
    proto = to_onnx(case) if case.form == "onnx" else None
    if proto is None:
        write_ir(case.graph, stem.with_suffix(".xml"))
        return stem.with_suffix(".xml")
    stem.with_suffix(".onnx").write_bytes(proto.SerializeToString())
    return stem.with_suffix(".onnx")


def named_inputs(case: Case) -> list[dict[str, Stored]]:
    return [{name: inline(call[port]) for name, port in case.graph.inputs.items()} for call in case.calls]


def judged(case: Case, run: Run, arithmetic: Arithmetic | None = None) -> Outcome:
    """Holds each output of each call against the interpreter's, as one segment that starts at the model's inputs."""
    graph = case.graph
    record = Record((), precision=run.precision)
    if arithmetic:
        record = record.with_arithmetic(arithmetic)
    executed = tuple(Executed(each.kind, _nodes_in(each, case), None, record.precision) for each in run.kernels)
    judge = Judge(graph, Counterpart()).for_run(replace(record, executed=executed))
    fed = (*graph.inputs.values(), *graph.states(graph.writers))
    feeds = [{port: inline(values[port]) for port in fed} for values in case.values]
    wrong = []
    kind: Kind = "right"
    for position, port in enumerate(graph.outputs.values()):
        segment = segment_at(graph, port, ())
        statuses = {
            judge.judge(segment, given, outputs[position], values[port]).reported_status
            for given, outputs, values in zip(feeds, run.outputs, case.values, strict=True)
        }
        if "faulty" in statuses:
            wrong.append(port)
        elif "unchecked" in statuses:
            kind = "unchecked"
    return Outcome("wrong" if wrong else kind, run.trace, run.kernels, tuple(wrong), precision=record.precision)


def judged_in_f32(case: Case, outputs: list[list[Array]]) -> Outcome:
    """For the outputs of another reference, by call."""
    return judged(case, Run(outputs, "f32", (), Trace()))


def _nodes_in(kernel: Kernel, case: Case) -> tuple[int, ...]:
    numbers = dict.fromkeys(map(node_number, kernel.names))
    return tuple(number for number in numbers if number is not None and number < len(case.graph.nodes))


def _has_quantisers(case: Case) -> bool:
    return any(node.op == "FakeQuantize" for node in case.graph.nodes)


def _kind_of(case: Case) -> tuple[object, ...]:
    """These change how a whole model is compiled, so only models that agree in them share a compile."""
    return case.form, len(case.calls), case.is_dynamic, _has_quantisers(case)


def node_number(name: str) -> int | None:
    """None for a node that a pass made."""
    match = _NODE_NUMBER.match(name)
    return int(match[1]) if match else None


def _share_of(run: Run, nodes: range) -> Run:
    """What happened to one model of a joint compile, with its own numbers for its nodes."""
    rewrites, is_ours = [], False
    for rewrite in run.trace.rewrites:
        # A node that a pass made is taken to belong to the model that was rewritten last.
        if (number := node_number(rewrite.node)) is not None:
            is_ours = number in nodes
        if is_ours:
            rewrites.append(rewrite)
    kernels = []
    for kernel in run.kernels:
        numbers = [number for name in kernel.names if (number := node_number(name)) is not None and number in nodes]
        if numbers:
            kernels.append(kernel._replace(names=[f"node_{number - nodes.start}" for number in numbers]))
    return run._replace(kernels=kernels, trace=replace(run.trace, rewrites=tuple(rewrites)))
