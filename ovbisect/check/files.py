"""Where two files differ. The device has no part in this: each file runs on its own reference."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from ovbisect.check.reference_judge import ReferenceJudge
from ovbisect.check.replay import needs, replay
from ovbisect.check.segment_results import SegmentResult, Sweep
from ovbisect.model import elements
from ovbisect.model.calls import Calls, Tensors
from ovbisect.model.graph import Graph, Port
from ovbisect.model.probe import Unrunnable
from ovbisect.model.segments import Segment
from ovbisect.model.stored import Stored
from ovbisect.runtimes.pool import Pool
from ovbisect.subject.subject import Subject


@dataclass(frozen=True)
class FileComparison:
    subject: Subject
    judge: ReferenceJudge
    """Judges against the other file."""
    calls: Calls

    def own_values(self, ports: Sequence[Port], calls: Calls | None = None) -> Calls | None:
        """The calls, with these tensors as the model's own file computes them; None if its reference can't."""
        own, calls = self.subject.same_file_reference, calls or self.calls
        if not all(map(own.pairs, ports)):
            return None
        computed = own.compute_calls(ports, calls, "the model's own values")
        if isinstance(computed, Unrunnable):
            return None
        return calls.plus(as_declared(self.subject.pool, self.subject.graph, call) for call in computed)

    def compare(self, segments: Sequence[Segment], tensors: Calls, since: int = 0) -> list[SegmentResult] | None:
        """Replay on both files from the same tensors; None if the model's own reference can't."""
        own, ports = self.subject.same_file_reference, [segment.output for segment in segments]
        if not all(map(own.pairs, ports)) or not set(own.cone(ports, tensors.last).inputs) <= set(tensors.last):
            return None
        ours = own.compute_calls(ports, tensors, "replay on the model's own file")
        if isinstance(ours, Unrunnable):
            return None
        return replay(self.judge, segments, tensors, ours, since=since)

    def shared_tensors(self, segment: Segment) -> list[Port]:
        """Returns those inside a segment, and at its end, that both files have."""
        graph, own, found = self.subject.graph, self.subject.same_file_reference, []
        for index in segment.nodes:
            if graph.nodes[index].is_source:
                continue
            for port in graph.ports(index):
                is_needed = port == segment.output or set(graph.consumers[port]).intersection(segment.nodes)
                isshared = self.judge.reference.pairs(port) and own.pairs(port)
                if is_needed and isshared and graph.tensor(port).element in elements.CARRIED:
                    found.append(port)
        return found

    def with_masked_differences(self, sweep: Sweep, on_its_own_file: Sweep) -> Sweep:
        """A device's fault can cancel a difference, as when it turns a NaN into 0. Compare the files there."""
        wrong = {index for result in on_its_own_file.faulty for index in result.segment.nodes}
        cuts = {result.segment.output for result in sweep.results}
        suspects = {}
        for result in sweep.results:
            segment = result.segment
            if result.judgement.status in ("healthy", "not exercised") and wrong.intersection(segment.nodes):
                suspects[segment] = needs(sweep.reference, segment, cuts) - {segment.output}
        if not suspects:
            return sweep
        values = self.own_values(sorted(set[Port]().union(*suspects.values()) - set(self.calls.last)))
        if values is None:
            return sweep
        masked = {}
        for segment, inputs in suspects.items():
            for again in self.compare([segment], values.only(inputs)) or ():
                if again.is_faulty:
                    masked[segment] = again
        return replace(sweep, results=[masked.get(result.segment, result) for result in sweep.results])


def as_declared(pool: Pool, graph: Graph, tensors: Tensors) -> dict[Port, Stored]:
    """A reference's tensors in the model's own types, so that both sides can be fed the very same values."""
    found = dict(tensors)
    for port, tensor in tensors.items():
        element = graph.tensor(port).element
        if tensor.element != element:
            with np.errstate(over="ignore"):
                found[port] = pool.store(tensor.load().astype(elements.CARRIED[element]))
    return found
