"""The hunt on one device: observe every sample, then hunt on the worst."""

from dataclasses import dataclass, replace
from functools import cached_property

from ovbisect.hunt.crash import locate_crash
from ovbisect.hunt.findings import finding_at, named_layers
from ovbisect.hunt.observe import Observation, Outputs, errors_between, output_precision, outputs_of, worst
from ovbisect.hunt.sample import Outcome, SampleHunt
from ovbisect.hunt.subject import Subject
from ovbisect.hunt.symptom import broken_limit
from ovbisect.model.probe import Probe, Record, Unrunnable
from ovbisect.numerics import tolerances
from ovbisect.numerics.statistics import describe
from ovbisect.results import Finding, Output


@dataclass
class DeviceHunt:
    subject: Subject
    seen: Observation
    hunted: int = 0
    """The sample that the outcome is about."""

    def run(self) -> Outcome:
        if isinstance(self.seen.result, Unrunnable):
            return self._crash(self.seen.result)
        self.hunted, *others = sorted(range(len(self.seen.calls)), key=self._badness, reverse=True)
        outcome = self._hunt(self.hunted)
        # What excuses the worst sample, such as a tie, needn't excuse the next.
        for number in others:
            if outcome.findings or outcome.doubts:
                break
            if self._differs(number) and ((further := self._hunt(number)).findings or further.doubts):
                self.hunted, outcome = number, further
        limits = (broken_limit(output, self.subject.options) for output in self.outputs)
        if not outcome.findings and (broken := next(filter(None, limits), None)):
            text = f"no segment is faulty, but {broken}"
            outcome.findings.append(
                Finding(self.seen.target.name, "tolerance", (), (), text, self.seen.references[-1].label)
            )
        return outcome

    @cached_property
    def outputs(self) -> list[Output]:
        """Against the last reference that can run the whole model."""
        record, options, graph = self.seen.result, self.subject.options, self.subject.graph
        expected = next((each for each in reversed(self.seen.expected) if not isinstance(each, Unrunnable)), None)
        if isinstance(record, Unrunnable) or expected is None:
            return []
        precision = output_precision(graph, record)
        return [
            Output(
                self.seen.target.name,
                name,
                number,
                describe(tensors[port].load(), expected[number][name].load(), precision, options.rtol, options.atol),
            )
            for number, tensors in enumerate(record.calls)
            for name, port in graph.outputs.items()
        ]

    def _expected(self, number: int) -> list[Outputs | None]:
        return [None if isinstance(each, Unrunnable) else each[number] for each in self.seen.expected]

    def _sizes(self, record: Record, call: int, number: int) -> list[float]:
        """Each reference's symptom, or 0 where rounding explains it."""
        graph = self.subject.graph
        precision, actual = output_precision(graph, record), outputs_of(graph, record.calls[call])
        errors = [errors_between(actual, expected, precision) for expected in self._expected(number) if expected]
        return [0.0 if all(map(tolerances.floor(precision).admits, each.values())) else worst(each) for each in errors]

    def _badness(self, number: int) -> tuple[float, ...]:
        if len(self.seen.calls) == 1:
            return ()
        assert isinstance(self.seen.result, Record)
        outputs = [output for output in self.outputs if output.sample == number]
        broken = any(broken_limit(output, self.subject.options) for output in outputs)
        return (
            broken,
            *self._sizes(self.seen.result, number, number),
            max((o.statistics.rel_l2 or 0 for o in outputs), default=0),
        )

    def _differs(self, number: int) -> bool:
        assert isinstance(self.seen.result, Record)
        return any(self._sizes(self.seen.result, number, number))

    def _hunt(self, number: int) -> Outcome:
        seen, record, sample = self.seen, self.seen.result, self.seen.calls[number].tensors
        assert isinstance(record, Record)
        alone = replace(record, calls=(record.calls[number],))
        if number:
            # Every later probe is a first call on a fresh compile, so the symptom must be that too.
            fresh = seen.target.run(Probe((), (sample,), whole=True), "the sample alone")
            if isinstance(fresh, Unrunnable):
                return self._crash(fresh)
            before, after = (max(self._sizes(each, 0, number)[:1], default=0) for each in (alone, fresh))
            if before > 10 * after:
                text = (
                    f"sample {number + 1} is off by {before:.1e} after the earlier ones, and right on a fresh compile"
                )
                return Outcome([Finding(seen.target.name, "history", (), (), text, seen.references[0].label)])
            alone = fresh
        hunt = SampleHunt(
            self.subject, seen.target, sample, seen.stand_ins[number], alone, seen.references, self._expected(number)
        )
        return hunt.run()

    def _crash(self, failure: Unrunnable) -> Outcome:
        subject, target, calls = self.subject, self.seen.target, self.seen.calls
        if len(calls) > 1 and failure.stage == "infer":
            alone = (target.run(Probe((), (call.tensors,), whole=True), "one sample alone") for call in calls)
            self.hunted = next((at for at, result in enumerate(alone) if isinstance(result, Unrunnable)), 0)
        small = locate_crash(subject, target, self.seen.references[0], calls[self.hunted].tensors, failure)
        layers = named_layers(subject.graph, small.region.nodes_of(small.layers)) if small else ()
        text = f"{target.name} {failure}" + (
            "; if the model is only slow, raise --timeout" if failure.how == "hung" else ""
        )
        return Outcome([replace(finding_at(layers, target.name, "crash", text), reproduced=small is not None)])
