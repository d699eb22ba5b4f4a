"""The sweep: tap, replay and judge every segment, in as many windows as the memory limit asks for."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from ovbisect.hunt.judge import Judge
from ovbisect.hunt.reference import Reference
from ovbisect.hunt.replay import Checked, needs, replay
from ovbisect.hunt.subject import Subject
from ovbisect.hunt.taps import Tapper
from ovbisect.model import elements
from ovbisect.model.graph import Port
from ovbisect.model.probe import Probe, Record, Tensors, Unrunnable
from ovbisect.model.segments import Segment, split
from ovbisect.model.stored import Stored
from ovbisect.numerics.metrics import Error, measure
from ovbisect.numerics.statistics import Statistics, describe

# A tapped tensor is held by the device, in its file, and by the reference at up to twice the width.
COPIES_OF_A_TENSOR = 4


@dataclass
class Sweep:
    subject: Subject
    tapper: Tapper
    candidates: set[Port]
    """The taps that some reference has a tensor for."""
    stand_ins: Tensors
    over_limit: int = 0
    """The most bytes that a single segment needed, if that broke the memory limit."""

    @property
    def taps(self) -> set[Port]:
        return self.candidates - {*self.tapper.dropped, *self.subject.graph.outputs.values()}

    def check(self, judge: Judge, with_statistics: bool) -> list[Checked]:
        options, checked = self.subject.options, list[Checked]()

        def statistics(segment: Segment, actual: Stored, expected: Stored) -> Statistics | None:
            if not with_statistics:
                return None
            return describe(actual.load(), expected.load(), judge.precision_of(segment), options.rtol, options.atol)

        for segments, record, left in self._windows(judge.reference):
            options.progress(f"Replaying on {judge.reference.label}", len(checked), len(checked) + left)
            window = replay(judge.for_run(record), segments, {**self.tapper.sample, **record.last}, describe=statistics)
            own_run = self._own_run(judge.reference, segments) if with_statistics else {}
            checked += [
                replace(each, accumulated=statistics(each.segment, record.last[port], own_run[port]))
                if (port := each.segment.output) in own_run
                else each
                for each in window
            ]
        return checked

    def accumulated(self, reference: Reference) -> dict[Port, Error]:
        """Each tap's error against the reference's own run."""
        return {
            port: measure(record.last[port].load(), expected.load(), record.precision)
            for segments, record, _ in self._windows(reference)
            for port, expected in self._own_run(reference, segments).items()
        }

    def _own_run(self, reference: Reference, segments: Sequence[Segment]) -> Tensors:
        lacked = {port: tensor for port, tensor in self.stand_ins.items() if port in reference.stand_ins}
        ports = [segment.output for segment in segments if segment.output not in lacked]
        answer = reference.compute(ports, {**self.tapper.sample, **lacked}, "its own run with taps") if ports else {}
        return {} if isinstance(answer, Unrunnable) else answer

    def _windows(self, reference: Reference) -> Iterator[tuple[list[Segment], Record, int]]:
        """Runs of segments, each with a quiet record of their tensors and the count of segments still to do."""
        graph, done = self.subject.graph, set[Port]()
        plan: list[Segment] | None = None
        while plan is None or plan:
            if plan is None:
                cuts = {port for port in (*self.taps, *graph.outputs.values()) if reference.pairs(port)}
                plan = [segment for segment in split(graph, cuts) if segment.output not in done]
            window, taps = self._next_window(reference, plan, cuts)
            self.subject.options.progress("Tapping the model", len(done), len(done) + len(plan))
            record = self.tapper.record(taps)
            if record is None:
                plan = None
                continue
            # Another reference's taps would cut this one's segments short.
            yield window, replace(record, calls=({p: t for p, t in record.last.items() if p in cuts},)), len(plan)
            done.update(segment.output for segment in window)
            plan = plan[len(window) :]

    def _next_window(
        self, reference: Reference, plan: list[Segment], cuts: set[Port]
    ) -> tuple[list[Segment], set[Port]]:
        budget, available = self.subject.options.memory_limit // COPIES_OF_A_TENSOR, self.taps
        if sum(self._bytes[port] for port in available) <= budget:
            return plan, available
        taps: set[Port] = set()
        held = 0
        for count, segment in enumerate(plan):
            fresh = (needs(reference, segment, cuts) & available) - taps
            extra = sum(self._bytes[port] for port in fresh)
            if count and extra and held + extra > budget:
                return plan[:count], taps
            taps, held = taps | fresh, held + extra
            if held > budget:
                self.over_limit = max(self.over_limit, held * COPIES_OF_A_TENSOR)
        return plan, taps

    @cached_property
    def _bytes(self) -> dict[Port, int]:
        subject, ports = self.subject, sorted(self.taps)
        counts = subject.pool.sizes(subject.model, self.tapper.sample, ports)
        if unknown := tuple(port for port in ports if port not in counts):
            probe = Probe(unknown, (self.tapper.sample,), whole=True, shapes_only=True)
            result = self.tapper.target.run(probe, "the shapes that depend on values")
            if isinstance(result, Record):
                counts |= {port: math.prod(result.last[port].load().tolist()) for port in unknown}
        largest = max(counts.values(), default=0)
        return {p: elements.byte_size(subject.graph.tensor(p).element, (counts.get(p, largest),)) for p in ports}
