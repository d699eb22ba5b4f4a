"""The hunt on one device: observe every sample, then hunt on the worst."""

from collections.abc import Collection
from dataclasses import dataclass, replace
from functools import cached_property

from ovbisect.hunt.case import Crash
from ovbisect.hunt.crash import locate_crash
from ovbisect.hunt.explain.causes import Explainer
from ovbisect.hunt.explain.lab import Lab
from ovbisect.hunt.fault import Fault, fault_at, named_layers
from ovbisect.hunt.handover.recheck import Recheck
from ovbisect.hunt.handover.remedies import hand_over
from ovbisect.hunt.judge import Judge
from ovbisect.hunt.limits import OverLimit, broken_limit, explain_limit
from ovbisect.hunt.observe import Observation, Outputs, errors_between, output_precision, outputs_of, worst
from ovbisect.hunt.options import Options
from ovbisect.hunt.sample import Outcome, SampleHunt
from ovbisect.hunt.shrink import Small
from ovbisect.hunt.subject import Subject
from ovbisect.model.graph import Layer
from ovbisect.model.probe import Probe, Record, Unrunnable
from ovbisect.numerics import tolerances
from ovbisect.numerics.statistics import describe
from ovbisect.results import Output


@dataclass
class DeviceHunt:
    subject: Subject
    seen: Observation
    hunted: int = 0
    """The sample that the outcome is about."""

    known: Collection[Layer] = ()
    """Layers that an earlier hunt on this device blamed."""

    def run(self) -> Outcome:
        outcome = self._crash(self.seen.result) if isinstance(self.seen.result, Unrunnable) else self._worst_sample()
        if outcome.recheck and not self.subject.options.locate_only:
            hand_over(outcome.recheck, outcome.faults)
        if isinstance(self.seen.result, Record):
            for fault in outcome.faults:
                fault.update(precision=self.seen.result.precision)
        return outcome

    def _worst_sample(self) -> Outcome:
        self.hunted, *others = sorted(range(len(self.seen.calls)), key=self._badness, reverse=True)
        outcome = self._hunt(self.hunted)
        # What excuses the worst sample, such as a tie, needn't excuse the next.
        for number in others:
            if outcome.faults or outcome.doubts:
                break
            if self._differs(number) and ((further := self._hunt(number)).faults or further.doubts):
                self.hunted, outcome = number, further
        options = self.subject.options
        limits = (broken_limit(output.name, output.statistics, options) for output in self.outputs)
        if not outcome.faults and not self.known and (broken := next(filter(None, limits), None)):
            text = f"no segment is faulty, but {broken}"
            outcome.faults.append(
                fault_at((), self.seen.target.name, "tolerance", text, self.seen.references[-1].label)
            )
            self._explain_limit(outcome, outcome.faults[0], options)
        for fault in outcome.faults:
            if fault.finding.segment is None and fault.goal is None and fault.finding.cause in ("precision", "setting"):
                self._explain_limit(outcome, fault, replace(options, max_error=options.most_loss))
        return outcome

    def _explain_limit(self, outcome: Outcome, fault: Fault, limits: Options) -> None:
        recheck, graph = outcome.recheck, self.subject.graph
        expected = next(filter(None, reversed(self._expected(self.hunted))), None)
        if limits.locate_only or recheck is None or recheck.untouched is None or expected is None:
            return
        limits.progress("Looking for a remedy", 0, 0)
        wanted = {port: expected[name] for name, port in graph.outputs.items()}
        goal = OverLimit(recheck.judge, Probe((), (recheck.sample,), whole=True), wanted, limits)
        explain_limit(fault, recheck.target, goal, recheck.untouched, recheck.judge, recheck.checked)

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
        broken = any(broken_limit(output.name, output.statistics, self.subject.options) for output in outputs)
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
                return Outcome([fault_at((), seen.target.name, "history", text, seen.references[0].label)])
            alone = fresh
        hunt = SampleHunt(
            self.subject,
            seen.target,
            sample,
            seen.stand_ins[number],
            alone,
            seen.references,
            self._expected(number),
            self.known,
        )
        return hunt.run()

    def _crash(self, failure: Unrunnable) -> Outcome:
        subject, target, calls = self.subject, self.seen.target, self.seen.calls
        if len(calls) > 1 and failure.stage == "infer":
            alone = (target.run(Probe((), (call.tensors,), whole=True), "one sample alone") for call in calls)
            self.hunted = next((at for at, result in enumerate(alone) if isinstance(result, Unrunnable)), 0)
        sample, graph = calls[self.hunted].tensors, subject.graph
        judge = Judge(subject.pool, graph, self.seen.references[0], subject.pins)
        small = locate_crash(subject, target, judge, sample, failure)
        slow = "; if the model is only slow, raise --timeout" if failure.how == "hung" else ""
        layers = named_layers(graph, small.nodes) if small else ()
        fault = fault_at(layers, target.name, "crash", f"{target.name} {failure}{slow}", judge.reference.label)
        fault.update(reproduced=small is not None)
        if not subject.options.locate_only:
            whole = Crash(judge, Probe(tuple(graph.outputs.values()), (sample,), whole=True), failure)
            small = small or Small(target, whole, whole.assess(failure), ())
            subject.options.progress("Explaining the crash", 0, 0)
            fault.explain(small, Explainer(Lab(subject.pool, small)).crash(fault.finding.text))
        return Outcome([fault], recheck=Recheck(subject, target, judge, sample, {}, self._expected(self.hunted)[0]))
