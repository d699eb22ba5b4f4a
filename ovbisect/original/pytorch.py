"""A PyTorch module as the original."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from ovbisect.check.accounts import OutputLoss
from ovbisect.check.baseline import OriginalOutputs
from ovbisect.check.check import Check
from ovbisect.judge import tolerances
from ovbisect.model.calls import Calls
from ovbisect.model.inputs.given import Labelled
from ovbisect.model.module_run import Setup
from ovbisect.model.outputs import Errors, Outputs, errors_between, errors_in_parts, of_calls, worst
from ovbisect.model.probe import Probe, Unrunnable
from ovbisect.original.comparison import Comparison, FoundInTheIr
from ovbisect.original.coverage import Account
from ovbisect.original.examining import Examined, Examiner, Sample
from ovbisect.original.ir_side import IrSide
from ovbisect.original.outputs import OwnRuns, outputs_on, run_alone
from ovbisect.original.storage import loss_of_storage
from ovbisect.original.variants import variants_of
from ovbisect.original.warnings import place_words
from ovbisect.results import Note
from ovbisect.runtimes.engines.pytorch import Module
from ovbisect.subject.subject import Subject
from ovbisect.words import listed, percent

_FLOOR = tolerances.floor("f32").rel_l2
_MOST_SAMPLES, _MOST_LINES = 4, 3
_GROSSLY = 10


@dataclass(frozen=True)
class ModuleOriginal:
    module: Module
    has_users_inputs: bool
    """Whether the user chose the inputs or their shapes. Otherwise the example serves, and others are tried too."""

    def with_inputs(self, subject: Subject) -> Subject:
        if self.has_users_inputs or self.module.origin.kind != "file" or not self.module.facts.has_example:
            return subject
        arrays = {name: each.load() for name, each in self.module.for_ir(subject.model).example().items()}
        options = replace(subject.options, inputs=[Labelled(arrays, f"inputs() of {self.module.origin}")])
        if (options.samples or 1) > 1:  # the further ones are generated, in the example's shapes
            shapes = {name: [str(size) for size in values.shape] for name, values in arrays.items()}
            options = replace(options, inputs=[*options.inputs, {}], data_shape=shapes)
        return replace(subject, options=options)

    def compare(self, checks: Sequence[Check]) -> Comparison:
        ir = IrSide.of(checks)
        ir.subject.options.progress(f"Loading {self.module.label}", 0, 0)
        module = self.module.for_ir(ir.subject.model)
        comparer = _Comparer(module, ir, run_alone(module, ir), checks[0], explores=not self.has_users_inputs)
        return replace(comparer.compare(), versions=module.facts.versions)


@dataclass(frozen=True)
class _Comparer:
    module: Module
    ir: IrSide
    runs: OwnRuns
    check: Check
    explores: bool

    @cached_property
    def _examiner(self) -> Examiner:
        return Examiner(self.module, self.ir, self.runs)

    def compare(self) -> Comparison:
        if self.ir.outputs is None:
            return self._without_the_irs_outputs()
        first: Comparison | None = None
        # What excuses the worst sample, such as a tie, needn't excuse the next.
        for numbers in sorted(self.ir.baseline.workload.runs, key=self._error_in, reverse=True)[:_MOST_SAMPLES]:
            if first is not None and (first.loss is not None or self._error_in(numbers) <= _FLOOR):
                break
            comparison = self._of_one_sample(numbers)
            if comparison.found or comparison.doubts:
                return comparison
            first = first or comparison
        assert first is not None
        return self._with_what_tracing_fixed(first)

    def _without_the_irs_outputs(self) -> Comparison:
        baseline = self.ir.baseline
        if not baseline.both_refuse:
            return Comparison(doubts=(f"Nothing ran the model, so it was not compared with {self.module.label}.",))
        failure = baseline.reference_results[0]
        assert isinstance(failure, Unrunnable)
        numbers = next(
            run for run in baseline.workload.runs if self.check.samples and self.check.samples.checked[0] in run
        )
        return Comparison(found=(FoundInTheIr(self._examiner.of_a_refusal(self._sample(numbers), failure.reason)),))

    # The workload's samples

    @cached_property
    def _errors(self) -> Errors:
        assert self.ir.outputs is not None
        return errors_between({key: self.ir.outputs[key] for key in self.runs.outputs}, self.runs.outputs, "f32")

    def _error_in(self, numbers: Sequence[int]) -> float:
        return max(self._errors[number, name].size for number in numbers for name in self.runs.positions)

    def _sample(self, numbers: Sequence[int]) -> Sample:
        labels = self.ir.baseline.workload.labels
        words = [labels[number].words if len(labels) > 1 else "" for number in numbers]
        of_the_ir = self.ir.outputs and of_calls(self.ir.outputs, numbers)
        return Sample(self.ir.calls.pick(numbers), words, of_calls(self.runs.outputs, numbers), of_the_ir)

    def _calls_to_follow(self, numbers: range) -> range:
        """The first two show the layers with and without state. A later one is needed only if it is far worse."""
        usual = max(self._error_in(numbers[:2]), _FLOOR)
        worse = [at for at, number in enumerate(numbers) if self._error_in([number]) > _GROSSLY * usual]
        return numbers[: worse[0] + 1 if worse else 2]

    def _of_one_sample(self, numbers: range) -> Comparison:
        sample, options = self._sample(self._calls_to_follow(numbers)), self.ir.subject.options
        examined = self._examiner.examine(sample)
        if examined.differences.steps and self._device_sides_with_the_module(numbers):
            text = (
                f"{self.ir.baseline.target.name} gives the outputs of {self.module.label}, and the interpreter doesn't."
            )
            return Comparison(
                self._original(), notes=(Note("reference", f"{text} So no layer was held against the IR."),)
            )
        precision = "f32" if self.check.baseline.failure else self.check.baseline.record.precision
        account = Account(examined.differences, self.check.device, precision, self.module.label)
        found = tuple(self._examiner.found_in(sample, examined))
        doubts = () if options.allow_unchecked else (*account.doubts(), *self._on_unpaired_outputs())
        if failure := examined.differences.followed.run.failure:
            doubts += (f"{self.module.label} raised {failure} once it had the IR's tensors, so not all were compared.",)
        comparison = Comparison(self._original(), found, None, tuple(account.notes()), doubts)
        if not self.check.baseline.failure:
            comparison = replace(comparison, coverage=(account.coverage,), layers=tuple(account.layers()))
        if self._examiner.storage.is_calibrated:
            text = f"The model was quantised with data, so only its outputs were compared with {self.module.label}."
            comparison = replace(comparison, notes=(Note("scope", text),), coverage=(), layers=())
        if found or doubts:
            return comparison
        loss = self._loss(examined, account)
        notes = (*comparison.notes, *(() if loss else self._on_amplification(numbers)), *self._on_training_mode(sample))
        return replace(comparison, loss=loss, notes=notes)

    def _device_sides_with_the_module(self, numbers: range) -> bool:
        """Then it is in dispute what the IR means, and that is for the check of the device to settle."""
        baseline, own = self.ir.baseline, of_calls(self.runs.outputs, numbers)
        if baseline.failure or self._error_in(numbers) <= _GROSSLY * _FLOOR:
            return False
        return not _differ(of_calls(baseline.actual, numbers), own, _FLOOR)

    def _original(self) -> OriginalOutputs | None:
        """A report's outputs are against the original only if it has them all, and draws no random numbers."""
        has_all = self.runs.positions.keys() == self.ir.graph.outputs.keys()
        if not has_all or any(step.is_random for step in self.runs.first.steps):
            return None
        return OriginalOutputs(self.module.label, self.runs.outputs)

    def _on_unpaired_outputs(self) -> Iterator[str]:
        if unpaired := [name for name in self.ir.graph.outputs if name not in self.runs.positions]:
            yield (
                f"{self.module.label} has no output for {listed(unpaired[:4])}, so that was not compared with it. "
                "Give a module that returns it, or accept that with --allow-unchecked."
            )

    def _loss(self, examined: Examined, account: Account) -> OutputLoss | None:
        is_lossy = examined.weights.lossy or not account.excuses.isdisjoint(("compressed", "quantised"))
        if not is_lossy or self._original() is None or worst(self._errors) <= _FLOOR:
            return None
        assert self.ir.outputs is not None
        errors = errors_in_parts(self.ir.outputs, self.runs.outputs, "f32")
        return loss_of_storage(self.ir.graph, self._examiner.storage, self.module.label, errors)

    def _on_amplification(self, numbers: range) -> Iterator[Note]:
        error = self._error_in(numbers)
        if self._original() is not None and error > tolerances.accumulated("f32", len(self.ir.graph.nodes)).rel_l2:
            text = (
                f"The IR's outputs differ from those of {self.module.label} by {percent(error)}, since the model "
                "amplifies rounding: each layer agrees when it gets the IR's tensors as its inputs."
            )
            yield Note("sensitive", text)

    def _on_training_mode(self, sample: Sample) -> Iterator[Note]:
        if not (training := self.module.facts.training):
            return
        outputs = outputs_on(
            self.module, sample.calls, self.runs, Setup(self.runs.in_float64, training=tuple(training))
        )
        if outputs is not None and (error := worst(errors_between(outputs, sample.own, "f32"))) > _FLOOR:
            text = (
                f"The module came in training mode, in which its outputs differ by {percent(error)}. It was compared "
                "in evaluation mode, as convert_model converts it. Call eval() before you compare it yourself."
            )
            yield Note("reference", text)

    # Other inputs

    def _with_what_tracing_fixed(self, comparison: Comparison) -> Comparison:
        """The IR is right on these inputs. If the tracer warns, it may be wrong on others."""
        ir = self.ir
        if self.module.origin.kind == "hub" or ir.graph.writers or ir.subject.options.locate_only:
            return comparison
        sample = self._sample(ir.baseline.workload.runs[0][:1])
        if not (warnings := self._examiner.reconversions(sample).warnings):
            return comparison
        if self.explores and not ir.interpreter.borrowed_ports and (found := self._in_other_inputs(sample)):
            return replace(comparison, found=found, loss=None, notes=())
        lines = list(dict.fromkeys(place_words(each.line) for each in warnings))
        places = listed(lines[:_MOST_LINES]) + (" and elsewhere" if len(lines) > _MOST_LINES else "")
        text = f"Tracing turns a tensor into a constant at {places}. The IR may be wrong for inputs that change it."
        return replace(comparison, notes=(Note("unchecked", text), *comparison.notes))

    def _in_other_inputs(self, usual: Sample) -> tuple[FoundInTheIr, ...]:
        ir, least = self.ir, _GROSSLY * max(self._error_in([0]), _FLOOR)
        for words, call in variants_of(ir.subject.pool, ir.graph, usual.calls[0]):
            ir.subject.options.progress("Trying other inputs, since the tracer warns", 0, 0)
            own = outputs_on(self.module, Calls.of(call), self.runs, Setup(self.runs.in_float64))
            if own is None:
                continue
            answer = ir.interpreter.start_whole(Calls.of(call), words)()
            if isinstance(answer, Unrunnable):
                finding = self._examiner.of_a_refusal(Sample(Calls.of(call), [words], own, None), answer.reason)
                if finding.confirmed and self._device_refuses(Calls.of(call)):
                    return (FoundInTheIr(finding),)
            elif _differ(answer, own, least):
                sample = Sample(Calls.of(call), [words], own, answer)
                if found := self._examiner.found_in(sample, self._examiner.examine(sample), only_baked_in=True):
                    return tuple(found)
        return ()

    def _device_refuses(self, calls: Calls) -> bool:
        return isinstance(self.ir.baseline.target.run(Probe((), calls, whole=True), "other inputs"), Unrunnable)


def _differ(of_the_ir: Outputs, own: Outputs, least: float) -> bool:
    return worst(errors_between({key: of_the_ir[key] for key in own}, own, "f32")) > least
