"""The one protocol of all runtimes: a Probe goes in, and a Record or the reason for none comes out."""

import functools
import time
from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from ovbisect.errors import OvbisectError
from ovbisect.model.graph import Graph
from ovbisect.model.probe import Probe, Record, Tensors, Unrunnable
from ovbisect.runtimes.process import Worker

Result = Record | Unrunnable


@dataclass
class Ledger:
    """Counts the probes of a run, and keeps the latest results within a budget of bytes."""

    budget: int
    log: Callable[[str], None] = lambda line: None
    probes: int = 0
    compiles: int = 0
    _results: dict[Hashable, tuple[Probe, Result]] = field(default_factory=dict)

    def recall(self, key: Hashable) -> Result | None:
        return self._results[key][1] if key in self._results else None

    def keep(self, key: Hashable, probe: Probe, result: Result) -> None:
        # The probe is kept too: its tensors' files must outlive the key that names them.
        self._results[key] = probe, result
        while sum(_nbytes(*entry) for entry in self._results.values()) > self.budget:
            del self._results[next(iter(self._results))]


def _nbytes(probe: Probe, result: Result) -> int:
    fed = sum(tensor.nbytes for call in probe.calls for tensor in call.values())
    return fed + (result.nbytes if isinstance(result, Record) else 0)


@dataclass(frozen=True)
class Runtime:
    """One way to run one model."""

    name: str
    graph: Graph
    worker: Worker
    source: Callable[[], dict[str, Any]]
    """Tells the worker which model to run."""
    ledger: Ledger
    engine: str = ""
    """The device, for OpenVINO."""
    is_device: bool = False
    properties: Mapping[str, str] = field(default_factory=dict)
    pins: Tensors = field(default_factory=dict)
    constants: Tensors = field(default_factory=dict)
    """Like the properties and the pins, these apply to every probe."""

    def start(self, probe: Probe, purpose: str, keep: bool = True) -> Callable[[], Result]:
        """Begin a probe, and return a function that waits for its result."""
        probe = replace(
            probe,
            properties={**self.properties, **probe.properties},
            pins={**self.pins, **probe.pins},
            constants={**self.constants, **probe.constants},
        )
        key = (id(self.worker), id(self.graph), self.engine, probe.key())
        if (known := self.ledger.recall(key)) is not None:
            return lambda: known
        self.ledger.probes += 1
        self.ledger.compiles += self.is_device
        began = time.perf_counter()
        answer = self.worker.send("run", source=self.source(), engine=self.engine, probe=probe.to_json())

        @functools.cache
        def wait() -> Result:
            fields = answer.get()
            result = fields if isinstance(fields, Unrunnable) else Record.from_json(fields)
            if isinstance(result, Unrunnable) and "No space left on device" in result.reason:
                raise OvbisectError(
                    "The folder for temporary files is full. Free some space, set TMPDIR, or lower --memory-limit."
                )
            outcome = f": {result}" if isinstance(result, Unrunnable) else ""
            self.ledger.log(f"{self.name}: {purpose} ({time.perf_counter() - began:.2f} s){outcome}")
            if keep:
                self.ledger.keep(key, probe, result)
            return result

        return wait

    def run(self, probe: Probe, purpose: str, keep: bool = True) -> Result:
        return self.start(probe, purpose, keep)()
