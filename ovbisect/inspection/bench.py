"""A model and a device, ready to be compiled and run for a look at what happens."""

import contextlib
import re
import uuid
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any

from ovbisect.check.static_shapes import needs_static_shapes
from ovbisect.errors import InputError, OvbisectError
from ovbisect.model.calls import Calls
from ovbisect.model.exec_graph import ExecGraph, is_exec_graph, read_exec_graph
from ovbisect.model.files import short_name
from ovbisect.model.probe import Changes, Probe, Unrunnable
from ovbisect.runtimes import engines
from ovbisect.runtimes.ledger import Ledger
from ovbisect.runtimes.pool import Pool, open_pool
from ovbisect.runtimes.process import Worker
from ovbisect.subject.generated import workload_from_options
from ovbisect.subject.opening import open_subject
from ovbisect.subject.options import Options
from ovbisect.subject.subject import Subject

_INSERTED = ("reorder", "convert", "const", "input", "output", "result")
# A plugin names what it inserts after its neighbours, and so after their keys.
_KEY_SUFFIX = re.compile(r"#\d+(?!\d)")


@dataclass
class Bench:
    subject: Subject
    engine: str
    calls: Calls | None = None
    """Those of the first sample, once some were seen to run."""
    _renamed: dict[str, str] = field(default_factory=dict)

    @property
    def pool(self) -> Pool:
        return self.subject.pool

    @property
    def model(self) -> str:
        return short_name(self.subject.model.path)

    @property
    def device(self) -> str:
        return self.subject.frontend.release.device(self.engine)

    @cached_property
    def _layers(self) -> dict[str, str]:
        return {node.key: node.layer.name for node in self.subject.graph.nodes if not node.is_source}

    @cached_property
    def filter_problem(self) -> str | None:
        return self.subject.frontend.filter_problem_in("tracing")

    def name(self, key: str) -> str:
        """The user's name for what OpenVINO calls a node."""
        return self._layers.get(key) or self._renamed.get(key) or _KEY_SUFFIX.sub("", key)

    def request(
        self, calls: Calls, changes: Changes | None = None, watch: str = "", counts: bool = False
    ) -> dict[str, Any]:
        """What every action of the worker takes."""
        subject = self.subject
        ordered = calls.map(lambda call: {port: call[port] for port in subject.graph.inputs.values()})
        skips = Changes(subject.skips).plus(changes or Changes())
        properties = {**subject.options.properties, **({"PERF_COUNT": "YES"} if counts else {})}
        probe = Probe((), ordered, properties=properties, changes=skips, watch=watch)
        return {"source": subject.model.source, "engine": self.engine, "probe": probe.to_json()}

    def worker(self) -> Worker:
        return self.subject.frontend.worker_for("tracing" if self.subject.skips else "inspection")

    def executed(self, counts: bool = False) -> ExecGraph:
        """Compile and run. Other guesses at the inputs are tried while the device refuses them."""
        path, options = self.pool.folder / f"{uuid.uuid4().hex}.xml", self.subject.options
        more = {"trace": str(path.with_suffix(".trace"))} if self.subject.skips else {}
        failures = []
        for calls in [self.calls] if self.calls else self._guesses():
            options.progress(f"Compiling for {self.device}", 0, 0)
            request = self.request(calls, counts=counts)
            answer = self.worker().send("compile", exec_graph=str(path), **more, **request).get()
            if not isinstance(answer, Unrunnable):
                self.calls = calls
                if not is_exec_graph(path):
                    raise self._shows_nothing()
                return self.in_users_names(read_exec_graph(path))
            failures.append(answer)
            if (answer.stage, answer.how) == ("build", "threw"):
                raise self._shows_nothing()
            if (answer.stage, answer.how) != ("infer", "threw"):
                raise self.failed(answer)
        raise InputError(f"{self.device} {failures[0]} Give valid inputs with -i, or shapes with --data-shape.")

    def _guesses(self) -> Iterator[Calls]:
        for guess in workload_from_options(self.subject).guesses():
            yield guess.calls.pick(guess.runs[0])

    def in_users_names(self, graph: ExecGraph) -> ExecGraph:
        """Commas in them would run together, so the lists of fused layers are kept apart."""
        for kernel in graph.kernels:  # a name that a pass made up means nothing to the user, and differs between runs
            known = next(filter(None, map(self._layers.get, kernel.layers)), None)
            if known and kernel.kind.lower() not in _INSERTED:
                self._renamed[kernel.name] = known
        kernels = (replace(k, fused=tuple(dict.fromkeys(map(self.name, k.layers)))) for k in graph.kernels)
        return replace(graph, kernels=tuple(kernels))

    def _shows_nothing(self) -> InputError:
        return InputError(
            f"{self.device} shows no execution graph, so its kernels can't be listed. Give another device."
        )

    def failed(self, failure: Unrunnable) -> OvbisectError:
        if needs_static_shapes(self.subject.target(self.engine), failure):
            return InputError(f"{self.device} takes only static shapes. Give the model some with --shape.")
        remedy = "`ovbisect passes` shows how far it got, and `ovbisect accuracy` finds the layer."
        return OvbisectError(f"{self.device} {str(failure).rstrip('.')}. {remedy}")


@contextlib.contextmanager
def open_bench(path: Path, options: Options, needs_device: bool = True) -> Iterator[Bench]:
    engine, _ = engines.split_device(options.device)
    if engines.is_simulation(engine):
        raise InputError(f"{engine} compiles nothing, so there is nothing to look at. Give a real device.")
    with open_pool(options.timeout, Ledger(0, options.log)) as pool:
        options.progress("Reading the model", 0, 0)
        subject = open_subject(engines.open_frontend(pool, options.device, options.announce), path, options)
        if needs_device:
            subject.frontend.validate(engine, options.properties, subject.graph)
        yield Bench(subject, engine)
