"""The baseline: the untouched model, run on the target and on each reference."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from ovbisect.check.allowances import lossy
from ovbisect.check.right_answers import is_exact_in_f32, with_nearer_answer
from ovbisect.check.tap_plan import first_tapped_run
from ovbisect.check.taps import tap_forms
from ovbisect.errors import InputError, OvbisectError
from ovbisect.model.calls import Calls
from ovbisect.model.graph import Graph
from ovbisect.model.outputs import Outputs, distance, of_calls, output_errors, output_precision, outputs_of, worst
from ovbisect.model.probe import Probe, Record, Result, Unrunnable
from ovbisect.results import Note
from ovbisect.runtimes.runtime import Runtime
from ovbisect.subject.reference import Reference
from ovbisect.subject.subject import Subject
from ovbisect.subject.workload import Workload


@dataclass(frozen=True)
class OriginalOutputs:
    """Those of the model that this one was converted from, in its own framework."""

    label: str
    outputs: Outputs

    def pick(self, numbers: Sequence[int]) -> "OriginalOutputs":
        return OriginalOutputs(self.label, of_calls(self.outputs, numbers))


@dataclass(frozen=True)
class Baseline:
    """What each side gives for a workload, with no tap and no change."""

    subject: Subject
    """After any fallback to another reference."""
    target: Runtime
    workload: Workload
    result: Result
    references: tuple[Reference, ...]
    reference_results: tuple[Outputs | Unrunnable, ...]
    borrowed_values: Calls
    """The target's values for the nodes that a reference doesn't support."""
    run_to_run_error: float = 0.0
    """For a flaky target: how far its outputs were seen to move between runs."""
    of_the_original: OriginalOutputs | None = None
    lacks_other_answers: bool = False
    """Whether the search for a nearer right answer was put off."""

    @property
    def graph(self) -> Graph:
        return self.subject.graph

    @property
    def calls(self) -> Calls:
        return self.workload.calls

    @property
    def failure(self) -> Unrunnable | None:
        return self.result if isinstance(self.result, Unrunnable) else None

    @property
    def record(self) -> Record:
        """The target's run. Ask only where it is known not to have failed."""
        assert isinstance(self.result, Record)
        return self.result

    @cached_property
    def actual(self) -> Outputs:
        return outputs_of(self.graph, self.record)

    @cached_property
    def output_precision(self) -> str:
        return output_precision(self.graph, self.record)

    @property
    def expected(self) -> tuple[Outputs | None, ...]:
        """By reference; None where it can't run the whole model."""
        return tuple(None if isinstance(each, Unrunnable) else each for each in self.reference_results)

    @property
    def reported_against(self) -> Outputs | None:
        """The outputs of the original, or else of the last reference that can run the whole model."""
        if self.of_the_original is not None:
            return self.of_the_original.outputs
        return next((each for each in reversed(self.expected) if each is not None), None)

    @property
    def reference_label(self) -> str:
        return self.references[-1].label if self.of_the_original is None else self.of_the_original.label

    @cached_property
    def original(self) -> Outputs | None:
        """What the user's model is meant to give: the last reference's outputs, with none of its weights rounded."""
        reference = self.references[-1]
        if reference.runtime.constants and self.expected[-1] is not None:
            unrounded = reference.with_own_weights().start_whole(self.calls_for(reference), "with its own weights")()
            if not isinstance(unrounded, Unrunnable):
                return unrounded
        return self.reported_against

    @cached_property
    def metric_by_call(self) -> dict[int, float]:
        """The user's metric against the original, in the calls that hold something for it."""
        metric = self.subject.options.metric
        if metric is None or self.failure or self.original is None:
            return {}
        return metric.by_call(self.actual, self.original)

    @property
    def metric_error(self) -> float | None:
        metric = self.subject.options.metric
        return metric.overall(self.metric_by_call.values()) if metric else None

    def expected_by(self, reference: Reference) -> Outputs | None:
        return next(each for other, each in zip(self.references, self.expected, strict=True) if other is reference)

    def calls_for(self, reference: Reference) -> Calls:
        """With the values that this reference borrows."""
        return self.calls.plus(self.borrowed_values.only(reference.borrowed_ports))

    @property
    def both_refuse(self) -> bool:
        """Whether the inputs look invalid, since neither the target nor its first reference runs them."""
        if self.failure is None or self.failure.stage != "infer" or self.expected[0] is not None:
            return False
        # A death or a hang is a fault whatever the inputs, unless a reference that has every op refuses them.
        return self.failure.how == "threw" or not self.references[0].unsupported_nodes

    @property
    def file_is_broken(self) -> bool:
        """Whether nothing runs the model's file, while the other file shows that the inputs are valid."""
        other_file_runs = self.references[-1].other_file is not None and self.expected[-1] is not None
        return other_file_runs and self.both_refuse and not self.references[0].unsupported_nodes

    def with_tap_forms(self) -> "Baseline":
        """With a target that reads each tap in the type that this run's execution graph shows."""
        if self.failure or not self.record.executed:
            return self
        return replace(self, target=replace(self.target, tap_forms=tap_forms(self.graph, self.record.executed)))

    def pick(self, numbers: Sequence[int]) -> "Baseline":
        """Only these calls."""
        results: list[Outputs | Unrunnable] = []
        for each in self.reference_results:
            results.append(each if isinstance(each, Unrunnable) else of_calls(each, numbers))
        return replace(
            self,
            workload=self.workload.pick(numbers),
            result=self.failure or self.record.pick(numbers),
            reference_results=tuple(results),
            borrowed_values=self.borrowed_values.pick(numbers),
            of_the_original=self.of_the_original and self.of_the_original.pick(numbers),
        )


def take_baseline(subject: Subject, target: Runtime, workload: Workload, for_a_check: bool = False) -> Baseline:
    """A reference that can't run the workload gives way to another, and so does one with a nearer right answer.

    Looking for that answer costs a further run of the reference. A lossy feature moves the outputs of nearly every
    language model, so `for_a_check` leaves the search to `check_target`, which first sees what the feature explains.
    """
    baseline = run_both_sides(subject, target, workload, for_a_check)
    if fallback := _without_failed_reference(baseline):
        return take_baseline(fallback, target, workload, for_a_check)
    if for_a_check and not baseline.failure and lossy.may_be_at_work(target, baseline.record):
        return replace(baseline, lacks_other_answers=True)
    if for_a_check and not baseline.failure and is_exact_in_f32(baseline):
        return baseline
    if fallback := with_nearer_answer(baseline):
        return take_baseline(fallback, target, workload)
    return baseline


def run_both_sides(subject: Subject, target: Runtime, workload: Workload, for_a_check: bool = False) -> Baseline:
    """`for_a_check` has the target go on to its run with taps, while the references are still at work."""
    calls, references = workload.calls, subject.references(target.engine)
    running = target.start(Probe((), calls, whole=True), "the untouched model")
    to_borrow = tuple(dict.fromkeys(port for reference in references for port in reference.borrowed_ports))
    borrowed = calls.only(())
    if to_borrow and isinstance(running(), Record):
        tapped = target.run(Probe(to_borrow, calls, whole=True), "the ops that the reference lacks")
        if isinstance(tapped, Record):
            borrowed = borrowed.plus(tapped.calls).only(to_borrow)
    pending = []
    for reference in references:
        fed = calls.plus(borrowed.only(reference.borrowed_ports))
        pending.append(reference.start_whole(fed, "the untouched model"))
    baseline = Baseline(subject, target, workload, running(), references, (), borrowed).with_tap_forms()
    for run in first_tapped_run(baseline) if for_a_check else ():
        run.start()
    baseline = replace(baseline, reference_results=tuple(wait() for wait in pending))
    if target.tries > 1 and baseline.failure is None:
        return _worst_of_several(baseline)
    return baseline


def _worst_of_several(baseline: Baseline) -> Baseline:
    """A fault that comes and goes is checked on a run that shows it."""
    graph, target, records = baseline.graph, baseline.target, [baseline.record]
    for _ in range(target.tries):
        again = target.run(Probe((), baseline.calls, whole=True), "the untouched model again", again=True)
        if isinstance(again, Record):
            records.append(again)
    chosen = records[0]
    if (expected := baseline.expected[0]) is not None:
        chosen = max(records, key=lambda record: worst(output_errors(graph, record, expected)))
    return replace(baseline, result=chosen, run_to_run_error=max(distance(graph, each, chosen) for each in records))


def _without_failed_reference(baseline: Baseline) -> Subject | None:
    """The subject to go on with, if a reference failed that has a substitute or can be done without."""
    subject = baseline.subject
    for reference, failure in _failures(baseline.references, baseline.reference_results):
        if failure.how == "hung" and not reference.is_substitute:
            raise OvbisectError(f"The reference, {reference.label}, {failure}. Raise --timeout.")
        if failure.stage == "infer" and baseline.failure is not None:
            continue  # the inputs may be invalid
        # Another engine for the same file is still independent of OpenVINO's frontend, which the interpreter isn't.
        if failure.stage == "compile" and (runtime := reference.backend.second_opinion(reference.runtime)):
            note = Note("reference", f"{runtime.name} stood in for {reference.runtime.name}, which {failure}")
            return subject.with_substitute(
                reference, replace(reference, runtime=runtime, is_substitute=True)
            ).with_note(note)
        if reference is subject.same_file_reference:
            if not reference.backend.is_interpreter:
                return _with_interpreter(subject, failure)
        elif reference is subject.source_reference and not subject.options.names_a_reference:
            note = Note("reference", f"The conversion was not checked: {reference.label} {failure}")
            return replace(subject, source_reference=None).with_note(note)
        elif not reference.unsupported_nodes:
            raise InputError(f"The reference, {reference.label}, {failure} Choose another reference or other inputs.")
    return None


def _failures(
    references: Sequence[Reference], results: Sequence[Outputs | Unrunnable]
) -> list[tuple[Reference, Unrunnable]]:
    return [(each, result) for each, result in zip(references, results, strict=True) if isinstance(result, Unrunnable)]


def _with_interpreter(subject: Subject, failure: Unrunnable) -> Subject:
    failed, interpreter = subject.same_file_reference.label, subject.interpreter()
    text = f"{interpreter.label} stood in for {failed}, so the conversion was not checked. {failed} {failure}"
    return subject.with_substitute(subject.same_file_reference, interpreter).with_note(Note("reference", text))
