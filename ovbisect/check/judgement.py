"""What a check says of one segment, and of all the segments against one reference."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Literal, NamedTuple

from ovbisect.check.allowances.kinds import Allowance, NoteText, ProvenAllowance
from ovbisect.model.bodies import BodyPath
from ovbisect.model.calls import Calls, Tensors
from ovbisect.model.outputs import Outputs
from ovbisect.model.segments import Segment
from ovbisect.numerics import tolerances
from ovbisect.numerics.metrics import Error
from ovbisect.numerics.statistics import Statistics
from ovbisect.numerics.tolerances import Tolerance
from ovbisect.results import Excuse, Status
from ovbisect.subject.reference import Reference


class Presumption(NamedTuple):
    """The errors that are put down to a lossy feature before their noise is sized."""

    feature: Excuse
    acts_in: Callable[[Segment], bool]
    least_floors: float
    largest_error: float

    def covers(self, error: Error, floor: Tolerance) -> bool:
        return self.least_floors * floor.rel_l2 < error.size <= self.largest_error


@dataclass(frozen=True)
class Gap:
    """Why a segment is unchecked."""

    kind: Literal["no reference", "bisection stopped", "noisy taps", "too sensitive"]
    reason: str


TOO_SENSITIVE = Gap(
    "too sensitive", "rounding alone can move these layers by more than a tenth, and they are that far off"
)


@dataclass(frozen=True)
class Judgement:
    status: Status
    error: Error | None = None
    tolerance: Tolerance | None = None
    allowance: Allowance | None = None
    """What accepts the error. A faulty segment has one if that explains the error, and its bound is exceeded."""
    nodes: tuple[int, ...] = ()
    """Those that the allowance rests on, or else those that were seen to amplify rounding."""
    unexplained: Error | None = None
    """What is left of a faulty segment's error after ties."""
    graph_agrees: bool | None = None
    """Whether the interpreter, on OpenVINO's graph, sides with the target; None if it can't run the segment."""
    gap: Gap | None = None
    precision: str = "f32"
    """The float type whose rounding was allowed for."""
    in_int8: bool = False
    reach: float | None = None
    """The largest error that the segment's noise and ties could pass for, if they were sized."""
    is_presumed: bool = False
    """Whether the error was put down to a lossy feature without sizing the noise, and that is still to be proven."""

    def capped(self, left: Error) -> "Judgement":
        """For an accepted error, of which `left` is not excused element by element.

        A bound so wide that it would accept a gross fault too shows nothing, unless the error is small all the same.
        """
        if self.tolerance is None or self.tolerance.rel_l2 <= tolerances.MOST_ALLOWED:
            return self
        if left.size <= tolerances.MOST_ALLOWED:
            return replace(self, tolerance=replace(self.tolerance, rel_l2=tolerances.MOST_ALLOWED))
        return replace(self, status="unchecked", gap=TOO_SENSITIVE)

    @property
    def is_too_sensitive(self) -> bool:
        """Whether the sides agree where even a gross fault might pass for rounding. Coverage leaves that out."""
        return self.status == "healthy" and (self.reach or 0) > tolerances.MOST_ALLOWED

    @property
    def excuse(self) -> Excuse | None:
        """Why an error above the floor is no fault."""
        return self.allowance.excuse if self.allowance else None

    @property
    def has_lossy_feature(self) -> bool:
        """Whether the error is that of a feature which trades accuracy for speed."""
        return isinstance(self.allowance, ProvenAllowance)

    @property
    def note(self) -> NoteText | None:
        """What a report should say of the allowance that accepted the error."""
        note = self.allowance.note if self.allowance and self.status != "faulty" else None
        if note and note.only_above_the_floor and self.size <= tolerances.floor(self.precision).rel_l2:
            return None
        return note

    @property
    def size(self) -> float:
        return self.error.size if self.error else 0.0


@dataclass(frozen=True)
class SegmentResult:
    """A segment in the first call in which it is faulty, or else in the call in which it is furthest off."""

    segment: Segment
    judgement: Judgement
    tensors: Tensors = field(default_factory=dict)
    """The target's inputs and output of the segment, and its rebuilt state; kept if it is faulty or was excused."""
    history: Calls = field(default_factory=Calls.of)
    """The target's tensors of every call, kept likewise."""
    call: int = 0
    later: Sequence[Error] = ()
    """The own errors of the calls after the faulty one."""
    own: Statistics | None = None
    accumulated: Statistics | None = None
    bodies_run: frozenset[BodyPath] = frozenset()
    """The bodies of its If, Loop and TensorIterator nodes that ran in any call."""

    @staticmethod
    def unchecked(segment: Segment, gap: Gap) -> "SegmentResult":
        return SegmentResult(segment, Judgement("unchecked", gap=gap))

    @property
    def is_faulty(self) -> bool:
        return self.judgement.status == "faulty"

    @property
    def is_healthy(self) -> bool:
        return self.judgement.status == "healthy"

    @property
    def feeds(self) -> Tensors:
        return {port: tensor for port, tensor in self.tensors.items() if port != self.segment.output}

    @property
    def calls(self) -> Calls:
        """The segment's inputs, from the first call to this one."""
        return self.history.until(self.call).without([self.segment.output])


@dataclass(frozen=True)
class Sweep:
    """The model's segments, each judged against one reference."""

    reference: Reference
    results: Sequence[SegmentResult]
    remarks: tuple[str, ...] = ()
    """What a reader should know of how the segments were found."""
    taps_dropped: int = 0
    unpaired: int = 0
    """The tensors that the device writes, and that another file has no name for."""
    over_limit: float = 0
    """The most bytes that a single segment needed, if that broke the memory limit."""
    unproven: Mapping[str, str] = field(default_factory=dict)
    """For a recording: the properties of the run that would prove the allowances that were presumed."""
    outputs_without_features: Outputs | None = None
    """The target's outputs with those lossy features off for which segments were excused."""

    @property
    def compares_files(self) -> bool:
        return self.reference.other_file is not None

    @property
    def faulty(self) -> list[SegmentResult]:
        return [result for result in self.results if result.is_faulty]

    @property
    def excuses(self) -> set[Excuse]:
        return {result.judgement.excuse for result in self.results if result.judgement.excuse}

    @property
    def has_lossy_features(self) -> bool:
        return any(result.judgement.has_lossy_feature for result in self.results)
