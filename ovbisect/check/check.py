"""A Check: all that was measured of one target on one workload. It holds no verdict and names no cause."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Literal

from ovbisect.check.accounts import Account
from ovbisect.check.allowances import table
from ovbisect.check.allowances.granting import grant_allowances
from ovbisect.check.allowances.kinds import LocalAllowance, ProvenAllowance
from ovbisect.check.baseline import Baseline
from ovbisect.check.files import FileComparison
from ovbisect.check.iterations import Visit
from ovbisect.check.judge import Judge
from ovbisect.check.judgement import Gap, SegmentResult, Sweep
from ovbisect.check.replay import replay_record, taps_around
from ovbisect.check.screen import Screen
from ovbisect.check.sweep import sweep_segments
from ovbisect.check.tap_plan import candidate_taps, tapped_run_under
from ovbisect.check.taps import Taps
from ovbisect.model.calls import Calls
from ovbisect.model.graph import Graph
from ovbisect.model.probe import Probe, Result
from ovbisect.results import Note, Output
from ovbisect.runtimes.runtime import Runtime
from ovbisect.runtimes.variation import Variation
from ovbisect.subject.reference import Reference
from ovbisect.subject.subject import Subject
from ovbisect.words import percent


@dataclass(frozen=True)
class Samples:
    """The whole workload, of which a Check looked closely at some calls."""

    baseline: Baseline
    checked: Sequence[int]
    outputs: Sequence[Sequence[Output]]
    """The statistics of each output, by call. They are empty where either side gave no outputs."""
    worst_call: int
    """Of those that were checked, the one whose outputs are furthest off."""


@dataclass(frozen=True)
class Reuse:
    """The target against a fresh compile of itself, in one way of using a model."""

    name: str
    skipped: str = ""
    """Why it couldn't be tried."""
    moved: float = 0.0
    check: "Check | None" = None
    """The check of those calls, if they failed or their outputs moved."""
    fresh_compiles_differ: bool = False

    @property
    def movement(self) -> str:
        return f"with {self.name}, the outputs move by {percent(self.moved)} from those of a fresh compile"


@dataclass(frozen=True, eq=False)
class MaskedFault:
    """A faulty segment inside a body, whose If or loop gives right outputs."""

    visits: tuple[Visit, ...]
    """The bodies around it, the outermost first."""
    iterations: tuple[int, ...]
    """The wrong one of each of those, counting from 0."""
    check: "Check"
    """That of the innermost body alone."""
    result: SegmentResult


@dataclass(frozen=True, eq=False)
class Check:
    baseline: Baseline
    """Of the calls that were checked."""
    taps: Taps = field(default_factory=Taps)
    sweeps: tuple[Sweep, ...] = ()
    """One for each reference. There are none if the target failed."""
    gaps: Sequence[tuple[Gap, tuple[str, ...]]] = ()
    """The layers that no reference checked, by the reason."""
    accounts: tuple[Account, ...] = ()
    """Why the outputs differ, if no segment is faulty."""
    nan_outputs: tuple[str, ...] = ()
    """Those that are NaN throughout, in every call."""
    samples: Samples | None = None
    reuse: tuple[Reuse, ...] = ()
    masked: tuple[MaskedFault, ...] = ()
    role: Literal["as asked", "in f32", "reuse"] = "as asked"
    """Whether this is the run that the user has, or a further one on the same device."""
    doubts: tuple[str, ...] = ()
    notes: tuple[Note, ...] = ()
    """These two are what a recording adds about itself."""

    @property
    def subject(self) -> Subject:
        return self.baseline.subject

    @property
    def graph(self) -> Graph:
        return self.baseline.graph

    @property
    def target(self) -> Runtime:
        return self.baseline.target

    @property
    def device(self) -> str:
        return self.target.name

    @property
    def calls(self) -> Calls:
        return self.baseline.calls

    @property
    def whole_baseline(self) -> Baseline:
        """That of every sample, and not only of the calls that were checked."""
        return self.samples.baseline if self.samples else self.baseline

    @property
    def results(self) -> Sequence[SegmentResult]:
        """The segments against the first reference, which runs the model's own file."""
        return self.sweeps[0].results if self.sweeps else ()

    @property
    def is_flaky(self) -> bool:
        """Whether the target's results changed from run to run, so that this Check must be made again."""
        return self.taps.trouble == "flaky" or any(each.fresh_compiles_differ for each in self.reuse)

    @property
    def with_reuse(self) -> list["Check"]:
        """This one, and those of the used model."""
        return [self, *(each.check for each in self.reuse if each.check)]

    def judge(self, reference: Reference | None = None) -> Judge:
        """For this run's tensors; by default against the first reference."""
        reference = reference or self.baseline.references[0]
        judge = Judge(self.graph, reference, self.subject.pins, table.of_kind(LocalAllowance))
        return judge if self.baseline.failure else judge.for_run(self.baseline.record)

    def file_comparison(self, reference: Reference) -> FileComparison:
        # No device runs in this, so no quantiser is fused.
        return FileComparison(self.subject, replace(self.judge(reference), unrounded=frozenset()), self.calls)

    def until(self, call: int) -> "Check":
        """For trying variations on fewer calls: up to and including that one."""
        return replace(self, baseline=self.baseline.pick(range(min(call + 1, len(self.calls)))))

    def under(
        self,
        variation: Variation,
        segments: Sequence[SegmentResult] | None = None,
        reference: Reference | None = None,
        result: Result | None = None,
    ) -> "Check":
        """The same calls on the whole model, run in another way and judged against one reference.

        By default every segment is judged again, against the model's own file. With `segments`, a single
        run judges only those; so with none, it gives just the outputs. `result` stands in for the run
        without taps where that was made elsewhere, as from a saved file.
        """
        target, taps = self.target.under(variation), taps_around(segments or (), self.calls)
        if result is None:
            purpose = f"the whole model with {variation.words or 'a remedy'}"
            result = target.run(Probe(taps, self.calls, whole=True), purpose, keep=not taps)
        varied = Check(replace(self.baseline, target=target, result=result))
        if varied.baseline.failure or (segments is not None and not segments):
            return varied

        # Only the interpreter can be given other weights under the target's own names for them.
        judge = varied.judge(self.subject.interpreter() if variation.constants else reference)
        judge = replace(judge, constants=variation.constants)
        if segments is None:
            return self._sweep_again(replace(varied, baseline=varied.baseline.with_tap_forms()), judge)
        chosen = [each.segment for each in segments]
        results = replay_record(judge, chosen, self.calls, varied.baseline.record, taps)
        return replace(varied, sweeps=(Sweep(judge.reference, results),))

    def proven(self, proof: Variation, suspects: Sequence[SegmentResult], reference: Reference) -> "Check":
        """Like `under`, for a caller who asks only which of these segments the variation heals."""
        # The sweep has started this run already, if it saw that a proof would be needed.
        run = None if proof.constants else tapped_run_under(self.baseline, self.taps, proof)
        if run is None:
            return self.under(proof, suspects, reference)
        varied = self.under(proof, [], result=run.run())
        if varied.baseline.failure:  # it may be a tap far from the suspects that made it fail
            return self.under(proof, suspects, reference)
        taps = taps_around(suspects, self.calls)
        screen = Screen(varied.judge(reference), self.calls, varied.baseline.record, taps, is_a_proof=True)
        return replace(varied, sweeps=(Sweep(reference, screen.replay([each.segment for each in suspects])),))

    def _sweep_again(self, varied: "Check", judge: Judge) -> "Check":
        """The same taps make it a controlled trial. They are dropped only if they move the outputs."""
        record = varied.baseline.record
        taps = Taps(self.taps.kept)
        if self.taps.trouble:  # the search that gave up isn't made again
            taps = replace(taps, searches=self.taps.searches)
        # In another precision the plugin fuses otherwise.
        if self.baseline.failure or (record.executed and record.precision != self.baseline.record.precision):
            taps = Taps(candidate_taps(varied.baseline, [judge.reference]))
        without_kernels = replace(varied.baseline, result=replace(record, executed=()))
        taps, sweep = sweep_segments(without_kernels, taps, judge)
        varied = replace(varied, taps=taps)
        if sweep is None:
            return varied
        # A proof costs a compile, so only the features that this check met are looked for again.
        met = {result.judgement.allowance for result in self.results}
        allowances = [
            allowance
            for allowance in table.ALLOWANCES
            if not isinstance(allowance, ProvenAllowance) or allowance in met or self.baseline.failure
        ]
        return replace(varied, sweeps=(grant_allowances(varied, sweep, allowances),))
