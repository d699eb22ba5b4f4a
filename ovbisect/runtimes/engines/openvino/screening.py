"""Running a small model's file once, with none of a Runtime's cuts and records."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

from ovbisect.model.probe import Unrunnable
from ovbisect.model.stored import Stored
from ovbisect.model.trace import Skip, Trace, read_trace
from ovbisect.numerics.rounding import Array, lossiest
from ovbisect.runtimes.engines.openvino.backend import OpenVino
from ovbisect.runtimes.engines.openvino.settings import without_the_cache

_ROLE = "screening"
_REFUSAL = re.compile(r"(not|n't|un) ?(support|implement)|supports only|only supports?", re.IGNORECASE)
REFERENCE_KERNELS = "OpenVINO's reference kernels"

NamedTensors = Mapping[str, Stored]


class Kernel(NamedTuple):
    kind: str
    implementation: str
    names: Sequence[str]
    """Of the nodes that it holds."""


class Run(NamedTuple):
    outputs: list[list[Array]]
    """By call, in the model's order."""
    precision: str
    kernels: Sequence[Kernel]
    trace: Trace


@dataclass(frozen=True)
class Screener:
    backend: OpenVino
    engine: str
    properties: Mapping[str, str]

    @property
    def filter_problem(self) -> str | None:
        return self.backend.filter_problem_in(_ROLE)

    @property
    def version(self) -> str:
        return self.backend.pool.once(("version", self.backend.release), lambda: str(self._ask_version()))

    def _ask_version(self) -> object:
        return self.backend.worker_for(_ROLE).send("version").get()

    def run(self, path: Path, calls: Sequence[NamedTensors], skips: Sequence[Skip] = ()) -> Run | Unrunnable:
        worker = self.backend.worker_for(_ROLE)
        log = None if self.filter_problem else self.backend.pool.new_file(".trace")
        fields = worker.send(
            "screen",
            path=str(path),
            engine=self.engine,
            properties=without_the_cache(self.properties),
            calls=[_as_json(call) for call in calls],
            trace=log and str(log),
            skips=skips,
        ).get()
        trace = read_trace(log) if log else Trace()
        if isinstance(fields, Unrunnable):
            if self._cannot_take_its_shapes(path):
                return Unrunnable("threw", "compile", "the device supports only static shapes", trace)
            return replace(fields, trace=trace)
        outputs = [[Stored.from_json(tensor).load() for tensor in call] for call in fields["outputs"]]
        return Run(outputs, lossiest([fields["precision"]]), [Kernel(*each) for each in fields["kernels"]], trace)

    def _cannot_take_its_shapes(self, path: Path) -> bool:
        """A shape may be dynamic inside the model too, as that of a growing state is."""
        if not self.backend.trials(self.engine).takes_only_static_shapes(without_the_cache(self.properties)):
            return False
        return self.backend.worker_for(_ROLE).send("is_dynamic", path=str(path)).get() is True

    def evaluate(self, path: Path, call: NamedTensors) -> list[Array] | None:
        """By the reference kernels; None if they can't run the model."""
        fields = self.backend.worker_for(_ROLE).send("evaluate", path=str(path), call=_as_json(call)).get()
        return [Stored.from_json(tensor).load() for tensor in fields] if isinstance(fields, list) else None


def is_refusal(failure: Unrunnable) -> bool:
    """Whether OpenVINO says that it can't take such a model, and so does nothing wrong."""
    return failure.how == "threw" and (failure.stage == "read" or bool(_REFUSAL.search(failure.reason)))


def _as_json(call: NamedTensors) -> dict[str, object]:
    return {name: tensor.to_json() for name, tensor in call.items()}
