"""A Check: all that was measured of one target on one workload. It holds no verdict and names no cause."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Literal

from ovbisect.check.accounts import Account
from ovbisect.check.baseline import Baseline
from ovbisect.check.draws import TriedDraws
from ovbisect.check.files import FileComparison
from ovbisect.check.iterations import Visit
from ovbisect.check.reference_judge import ReferenceJudge
from ovbisect.check.segment_results import SegmentResult, Sweep
from ovbisect.check.taps import Taps
from ovbisect.evidence.types import Gap
from ovbisect.judge.judgement import Unchecked
from ovbisect.model.calls import Calls
from ovbisect.model.graph import Graph
from ovbisect.results import Note, Output
from ovbisect.runtimes.runtime import Runtime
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
    is_stale: bool = False
    """Whether the blob in the user's own cache gives other outputs, though one that is made now doesn't."""

    @property
    def movement(self) -> str:
        if math.isinf(self.moved):
            return f"with {self.name}, the outputs lack the shapes that a fresh compile gives"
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
    unchecked: Sequence[tuple[Unchecked, tuple[str, ...]]] = ()
    """The layers that no reference checked, by the reason."""
    accounts: tuple[Account, ...] = ()
    """Why the outputs differ, if no segment is faulty."""
    nan_outputs: tuple[str, ...] = ()
    """Those that are NaN throughout, in every call."""
    samples: Samples | None = None
    reuse: tuple[Reuse, ...] = ()
    masked: tuple[MaskedFault, ...] = ()
    draws: TriedDraws | None = None
    """For a model with random ops that is right with them pinned."""
    has_no_f32: bool = False
    """Whether the device refused the further run in f32."""
    role: Literal["as asked", "in f32", "reuse"] = "as asked"
    """Whether this is the run that the user has, or a further one on the same device."""
    gaps: tuple[Gap, ...] = ()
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
    def overrules_its_reference(self) -> bool:
        """Whether a second opinion showed the first reference to be wrong, whose values are then not the file's."""
        return bool(self.sweeps) and "reference" in self.sweeps[0].excuses

    @property
    def is_flaky(self) -> bool:
        """Whether the target's results changed from run to run, so that this Check must be made again."""
        return self.taps.trouble == "flaky" or any(each.fresh_compiles_differ for each in self.reuse)

    @property
    def with_reuse(self) -> list["Check"]:
        """This one, and those of the used model."""
        return [self, *(each.check for each in self.reuse if each.check)]

    def judge(self, reference: Reference | None = None) -> ReferenceJudge:
        """For this run's tensors; by default against the first reference."""
        reference = reference or self.baseline.references[0]
        judge = ReferenceJudge(self.graph, reference, self.subject.pins)
        return judge if self.baseline.failure else judge.for_run(self.baseline.record)

    def file_comparison(self, reference: Reference) -> FileComparison:
        # No device runs in this, so no quantiser is fused.
        return FileComparison(self.subject, replace(self.judge(reference), unrounded=frozenset()), self.calls)

    def until(self, call: int) -> "Check":
        """For trying variations on fewer calls: up to and including that one."""
        return replace(self, baseline=self.baseline.pick(range(min(call + 1, len(self.calls)))))
