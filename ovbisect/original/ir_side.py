"""What the IR means: its tensors as the float64 interpreter computes them."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

from ovbisect.check.baseline import Baseline
from ovbisect.check.check import Check
from ovbisect.model import elements
from ovbisect.model.calls import Calls
from ovbisect.model.graph import Graph, Port
from ovbisect.model.outputs import Outputs
from ovbisect.model.probe import Unrunnable
from ovbisect.subject.reference import Reference
from ovbisect.subject.subject import Subject

# The interpreter's floats are twice as wide as most models' own.
_WIDENING = 2


@dataclass(frozen=True)
class IrSide:
    baseline: Baseline
    """Of the whole workload, on the device run that has the most digits. It lends what the interpreter lacks."""
    device: str
    """The first target, under whose name the findings stand."""
    distrusts_the_reference: bool = False
    """Whether a check has shown the file's own reference to be wrong."""

    @staticmethod
    def of(checks: Sequence[Check]) -> "IrSide":
        first = checks[0].whole_baseline
        ran = [each.whole_baseline for each in checks if each.graph is first.graph and not each.whole_baseline.failure]
        in_f32 = [baseline for baseline in ran if baseline.record.precision == "f32"]
        return IrSide(
            [*in_f32, *ran, first][0], checks[0].target.device, any(each.overrules_its_reference for each in checks)
        )

    @property
    def subject(self) -> Subject:
        return self.baseline.subject

    @property
    def graph(self) -> Graph:
        return self.baseline.graph

    @cached_property
    def interpreter(self) -> Reference:
        own = self.subject.same_file_reference
        return own if own.backend.is_interpreter else self.subject.interpreter()

    @property
    def calls(self) -> Calls:
        """The workload's, with the values that the interpreter borrows."""
        return self.baseline.calls_for(self.interpreter)

    @property
    def reader(self) -> Reference:
        """The reference that says what the file computes."""
        return self.interpreter if self.distrusts_the_reference else self.baseline.references[0]

    @cached_property
    def outputs(self) -> Outputs | None:
        """For every call. Where no reference can run the model they are the device's; None if nothing runs it."""
        found = self.baseline.reference_results[0]
        if self.distrusts_the_reference:
            found = self.interpreter.start_whole(self.calls, "the file, in place of a wrong reference")()
        if not isinstance(found, Unrunnable):
            return found
        return None if self.baseline.failure else self.baseline.actual

    def tensors(self, calls: Calls) -> Calls | None:
        """The calls with every tensor that the memory limit allows; None if the interpreter can't run them."""
        ports = [port for port in self._ports(len(calls)) if port not in calls.last]
        size = _WIDENING * len(calls) * sum(self.interpreter.sizes.get(port, 0) for port in ports)
        self.subject.pool.check_disk(size, "the IR's tensors that --memory-limit allows")
        computed = self.interpreter.compute_calls(ports, calls, "every tensor of the IR")
        return None if isinstance(computed, Unrunnable) else calls.plus(computed)

    def _ports(self, calls: int) -> list[Port]:
        graph, sizes = self.graph, self.interpreter.sizes
        needed = {*graph.outputs.values(), *graph.states(range(len(graph.nodes)))}
        ports = []
        for index, node in enumerate(graph.nodes):
            if index not in graph.constant_nodes and not node.is_source and node.op != "Assign":
                ports += [port for port in graph.ports(index) if graph.is_used(port)]
        ports = [port for port in ports if graph.tensor(port).element in elements.CARRIED]

        def excess() -> float:
            return _WIDENING * calls * sum(sizes.get(port, 0) for port in ports) / self.subject.options.memory_limit

        if excess() > 1:  # the frontend names the tensors that PyTorch has too
            ports = [port for port in ports if graph.tensor(port).names] or ports
        if excess() > 1:
            ports = ports[:: math.ceil(excess())]
        return sorted({*ports, *needed})
