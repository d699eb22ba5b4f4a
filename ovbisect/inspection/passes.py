"""A trace of compilation: each pass in order, its time, and the nodes that it rewrote."""

import uuid
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace
from pathlib import Path

from ovbisect.inspection.bench import Bench
from ovbisect.inspection.pass_logs import read_pass_log
from ovbisect.inspection.steps import Declined, Matcher, Passes, Rewritten, Step, Touched
from ovbisect.model.calls import Calls
from ovbisect.model.exec_graph import read_exec_graph
from ovbisect.model.probe import Changes, Unrunnable
from ovbisect.model.trace import op_name, records_of, short_name

_TIMES, _NODES = 1, 2


def trace_passes(bench: Bench, with_nodes: bool = True, watch: str = "", changes: Changes | None = None) -> Passes:
    """Without `with_nodes` it only times them, and so disturbs them least."""
    pool, title = bench.pool, f"{bench.model} on {bench.device}"
    log, request = pool.folder / f"{uuid.uuid4().hex}.trace", bench.request(Calls.of(), changes, watch)
    executed = log.with_suffix(".xml")
    bench.subject.options.progress(f"Compiling for {bench.device}", 0, 0)
    if problem := bench.filter_problem:
        answer = bench.worker().send("compile", profile=str(log), **request).get()
        passes = read_pass_log(log) if log.exists() else Passes(title)
        passes = replace(passes, limit=f"The pass filter can't be used: {problem}. So there are only times.")
    else:
        detail, graph = _NODES if with_nodes else _TIMES, str(executed) if with_nodes else None
        answer = (
            bench.subject.frontend.worker_for("tracing")
            .send("compile", trace=str(log), detail=detail, exec_graph=graph, **request)
            .get()
        )
        passes = _Reader(bench.name).read(log)
    failure = str(answer) if isinstance(answer, Unrunnable) else ""
    kernels = bench.in_users_names(read_exec_graph(executed)).kernels if executed.exists() else ()
    homes = {layer: f"{bench.name(each.name)} ({each.kind})" for each in kernels for layer in each.layers}
    seconds = None if with_nodes or isinstance(answer, Unrunnable) else answer
    return replace(passes, title=title, failure=failure, kernels=homes, seconds=seconds)


@dataclass
class _Running:
    place: int
    began: int
    rewrites: list[Rewritten] = field(default_factory=list)
    matchers: list[Matcher] = field(default_factory=list)


class _Reader:
    def __init__(self, name: Callable[[str], str]) -> None:
        self._name = name
        self._steps: list[Step] = []
        self._running: list[_Running] = []
        self._touched: dict[str, list[Touched]] = {"X": [], "N": []}
        self._finished = 0

    def read(self, log: Path) -> Passes:
        built, off, declined = dict[str, None](), dict[str, None](), list[Declined]()
        for number, (kind, full_name, rest) in enumerate(records_of(log)):
            name = short_name(full_name)
            if kind == "P":
                self._steps.append(Step(name, len(self._running)))
                self._running.append(_Running(len(self._steps) - 1, int(rest)))
            elif kind in "CE" and self._running:
                self._add_rewrite("", "", number)
                self._finish(int(rest), kind == "C")
            elif kind in self._touched:
                self._touched[kind].append(Touched(self._name(rest), op_name(full_name), rest))
            elif kind == "R" and self._running:
                self._add_rewrite(name, rest, number)
            elif kind == "T" and self._running:
                tries, nanoseconds = map(int, rest.split())
                self._running[-1].matchers.append(Matcher(name, tries, nanoseconds / 1e9))
            elif kind == "D":
                declined.append(Declined(self._name(rest), None if name == "whole" else int(name)))
            elif kind in "MO":
                (built if kind == "M" else off)[name] = None
            elif kind == "I":
                off.pop(name, None)
        while self._running:  # the process died in these
            self._finish(None, False)
        return Passes("", tuple(self._steps), built=tuple(built), disabled=tuple(off), declined=tuple(declined))

    def _add_rewrite(self, matcher: str, node: str, order: int) -> None:
        gone, new = (_without_constants(self._touched[kind]) for kind in "XN")
        if matcher or gone or new:
            self._running[-1].rewrites.append(Rewritten(matcher, self._name(node), gone, new, order))
        self._touched = {"X": [], "N": []}

    def _finish(self, ended: int | None, changed: bool) -> None:
        running, self._finished = self._running.pop(), self._finished + 1
        seconds = None if ended is None else (ended - running.began) / 1e9
        found = {"rewrites": tuple(running.rewrites), "matchers": tuple(running.matchers), "finished": self._finished}
        self._steps[running.place] = replace(self._steps[running.place], seconds=seconds, changed=changed, **found)  # type: ignore[arg-type]


def _without_constants(nodes: Iterable[Touched]) -> tuple[Touched, ...]:
    return tuple(sorted(node for node in nodes if node.op != "Constant"))
