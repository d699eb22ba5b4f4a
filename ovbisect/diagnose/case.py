"""A probe together with what counts as its fault, so that searches and experiments judge alike."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from ovbisect.check.failures import outcome_of
from ovbisect.check.reference_judge import ReferenceJudge
from ovbisect.check.replay import Comparison, replay_record
from ovbisect.check.segment_results import SegmentResult
from ovbisect.judge import ratios, tolerances
from ovbisect.model.calls import Calls
from ovbisect.model.graph import Port
from ovbisect.model.outputs import Key, Outputs, output_precision, outputs_of, statistics_of
from ovbisect.model.probe import Probe, Record, Result, Unrunnable
from ovbisect.model.segments import segment_at
from ovbisect.numerics.metrics import align, is_all_nan
from ovbisect.numerics.statistics import Statistics
from ovbisect.runtimes.backend import OutputLimit
from ovbisect.runtimes.runtime import Runtime
from ovbisect.search import Outcome
from ovbisect.subject.options import Options
from ovbisect.subject.reference import Answer


@dataclass(frozen=True)
class Trial:
    """A run, judged."""

    outcome: Outcome
    result: Result | None = None
    faulty: Sequence[SegmentResult] = ()

    @property
    def record(self) -> Record | None:
        return self.result if isinstance(self.result, Record) else None

    @property
    def heals(self) -> bool:
        return self.outcome is Outcome.GOOD


@dataclass(frozen=True)
class Case:
    """A cut that gives wrong numbers in its last call."""

    judge: ReferenceJudge
    probe: Probe

    @cached_property
    def fed(self) -> Calls:
        return self.probe.calls.map(lambda call: {**call, **self.probe.constants})

    @cached_property
    def _answers(self) -> Calls | Unrunnable:
        # The cut holds no fed tensor's producer, so each output's whole cone is compared.
        return self.judge.reference.compute_calls(self.probe.outputs, self.fed, "the same cut")

    @property
    def expected(self) -> Answer:
        return self._answers if isinstance(self._answers, Unrunnable) else self._answers.last

    def over(self, calls: Calls) -> "Case":
        return replace(self, probe=replace(self.probe, calls=calls))

    def attempt(self, target: Runtime, purpose: str) -> Trial:
        """A flaky target must be right in each of its tries."""
        for attempt in range(target.tries):
            trial = self.assess(target.run(self.probe, purpose, again=attempt > 0))
            if not trial.heals:
                break
        return trial

    def assess(self, result: Result) -> Trial:
        if isinstance(result, Unrunnable) or isinstance(self._answers, Unrunnable):
            return Trial(Outcome.UNRUNNABLE, result)
        judge, faulty = self.judge.for_run(result), []
        for port in self.probe.outputs:
            segment = segment_at(judge.graph, port, self.fed.last)
            last_call = Comparison(judge, segment, self.fed, Calls(result.calls), self._answers).worst_call(since=-1)
            if last_call.is_faulty:
                faulty.append(last_call)
        return Trial(Outcome.BAD if faulty else Outcome.GOOD, result, faulty)

    def limits(self, trial: Trial) -> dict[Port, OutputLimit]:
        """What a reproducer should test, for each output that was wrong in this trial."""
        limits = {}
        for result in trial.faulty:
            error, tolerance = result.judgement.error, result.judgement.tolerance
            assert error is not None
            assert tolerance is not None
            if result.judgement.precision != "f32" and replace(tolerance, rel_l2=math.inf).admits(error):
                # In 16 bits a small fault shows in the norm, while single elements are as far off by rounding.
                limits[result.segment.output] = OutputLimit(rel_l2=float(f"{tolerance.rel_l2:.1e}"))
                continue
            if error.mismatches or not error.same_shape or ratios.is_garbage(error.peak):
                share = tolerance.peak
            else:
                # Halfway, in orders of magnitude, between rounding and the fault, so that ties pass once it is fixed.
                share = math.sqrt(error.peak * min(tolerance.peak, error.peak / 8))
            limits[result.segment.output] = self._limit(result.segment.output, share)
        return limits

    def _limit(self, port: Port, share: float) -> OutputLimit:
        assert not isinstance(self.expected, Unrunnable)
        expected = self.expected[port].load()
        if expected.dtype.kind != "f":
            return OutputLimit(0, 0)
        rms = align(expected, expected).rms or 1
        return OutputLimit(rtol=float(f"{share:.1e}"), atol=float(f"{share * rms:.1e}"))


@dataclass(frozen=True)
class SameFailureCase(Case):
    """A cut of a faulty segment. Cut loose from its fused kernel, a state can show another fault."""

    original: SegmentResult

    def assess(self, result: Result) -> Trial:
        trial, size = super().assess(result), self.original.judgement.size
        for faulty in trial.faulty:
            states = {port.node for port in self.judge.graph.states(faulty.segment.nodes)}
            if not states or not (faulty.call or self.original.call):
                continue
            is_same_order = ratios.are_of_one_order(size, faulty.judgement.size)
            if not is_same_order or self._is_cut_loose(states, trial):
                return Trial(Outcome.UNRUNNABLE, result)
        return trial

    def _is_cut_loose(self, states: set[int], trial: Trial) -> bool:
        """Whether a state that the model keeps inside a fused kernel stands alone in this run."""
        if not self.judge.listed or trial.record is None:
            return False
        return not (states - self.judge.listed).isdisjoint(self.judge.for_run(trial.record).listed)


@dataclass(frozen=True)
class InPlaceCase(Case):
    """A segment that is wrong only inside the whole model, which the probe runs with that segment's taps."""

    result: SegmentResult

    @cached_property
    def _answers(self) -> Calls | Unrunnable:
        return self.judge.reference.compute_calls([self.result.segment.output], self.result.calls, "the segment")

    def assess(self, result: Result) -> Trial:
        if isinstance(result, Unrunnable):
            return Trial(Outcome.UNRUNNABLE, result)
        (again,) = replay_record(self.judge, [self.result.segment], self.fed, result, self.probe.outputs, since=-1)
        if again.is_faulty:
            return Trial(Outcome.BAD, result, [again])
        # One repeated value shows little by itself. Where there were wrong values before, it shows enough.
        is_blank = again.judgement.status == "not exercised"
        is_right = again.is_healthy or (is_blank and not is_all_nan(result.calls[-1][again.segment.output].load()))
        return Trial(Outcome.GOOD if is_right else Outcome.UNRUNNABLE, result)


@dataclass(frozen=True)
class CrashCase(Case):
    """A model that throws, dies or hangs. It is healed only if it then gives no wrong numbers."""

    failure: Unrunnable

    def assess(self, result: Result) -> Trial:
        if isinstance(result, Unrunnable) or isinstance(self.expected, Unrunnable):
            return Trial(outcome_of(result, self.failure), result)
        return Trial(Outcome.GOOD if super().assess(result).heals else Outcome.UNRUNNABLE, result)

    def limits(self, trial: Trial) -> dict[Port, OutputLimit]:
        if isinstance(self.expected, Unrunnable):
            return {}
        # With no noise to measure, only a gross error can be told from it.
        share = math.sqrt(tolerances.floor(self.judge.precision).peak)
        return {port: self._limit(port, share) for port in self.expected}


@dataclass(frozen=True)
class OverLimit(Case):
    """The whole model, with outputs that break the limits in `options`."""

    wanted: Outputs
    options: Options

    @property
    def _last_call(self) -> int:
        return len(self.probe.calls) - 1

    @property
    def expected(self) -> Answer:
        return {port: self.wanted[self._last_call, name] for name, port in self.judge.graph.outputs.items()}

    def assess(self, result: Result) -> Trial:
        if isinstance(result, Unrunnable):
            return Trial(Outcome.UNRUNNABLE, result)
        return Trial(Outcome.GOOD if self.first_broken_call(result) is None else Outcome.BAD, result)

    def limits(self, trial: Trial) -> dict[Port, OutputLimit]:
        assert trial.record is not None
        found = {}
        for (call, name), stats in self._broken(trial.record):
            if call == self._last_call:
                limits = self.options.limits(name)
                by_element = OutputLimit(stats.rtol or 0, stats.atol or 0) if limits.are_by_element else OutputLimit()
                part = (stats.worst_part.axis, stats.worst_part.indices) if stats.worst_part else None
                found[self.judge.graph.outputs[name]] = by_element._replace(rel_l2=limits.max_error, part=part)
        return found

    def first_broken_call(self, record: Record) -> int | None:
        metric, most = self.options.metric, self.options.metric_limit
        if metric is not None and most is not None:
            errors = metric.by_call(outputs_of(self.judge.graph, record), self.wanted)
            if (metric.overall(errors.values()) or 0) > most:
                return next(call for call, error in errors.items() if error > most)
        return next((call for (call, _), _ in self._broken(record)), None)

    def _broken(self, record: Record) -> Iterator[tuple[Key, Statistics]]:
        precision = output_precision(self.judge.graph, record)
        for (call, name), actual in outputs_of(self.judge.graph, record).items():
            limits = self.options.limits(name)
            stats = statistics_of(actual, self.wanted[call, name], precision, limits.rtol, limits.atol)
            if self.options.breach(name, stats):
                yield (call, name), stats
