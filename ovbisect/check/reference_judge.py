"""The judge as a check uses it: against a reference that can be run, and with a shortcut for lossy features."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from ovbisect.judge.judgement import Judgement
from ovbisect.judge.segments import Judge
from ovbisect.judge.sides import SegmentSides
from ovbisect.judge.tolerances import Tolerance
from ovbisect.model.segments import Segment
from ovbisect.results import Excuse
from ovbisect.runtimes.pool import Pool
from ovbisect.subject.reference import Reference


class Presumption(NamedTuple):
    """The errors that are put down to a lossy feature before their noise is sized."""

    feature: Excuse
    acts_in: Callable[[Segment], bool]
    is_beyond_rounding: Callable[[float, float], bool]
    """Takes the floor and the error. A smaller error is more likely to be plain rounding."""
    bound: Tolerance

    def covers(self, sides: SegmentSides) -> bool:
        if not self.acts_in(sides.segment):
            return False
        return self.is_beyond_rounding(sides.floor.rel_l2, sides.error.size) and sides.error.size <= self.bound.rel_l2


@dataclass(frozen=True)
class ReferenceJudge(Judge):
    """It accepts nothing that the judge doesn't. A presumed error stays faulty until an experiment excuses it."""

    reference: Reference
    states_coverage: bool = False
    """Whether to size the noise of segments below the floor too, where it may be large enough to hide a fault."""
    presumptions: Sequence[Presumption] = ()
    """One for each lossy feature that is switched on."""

    @property
    def pool(self) -> Pool:
        return self.reference.backend.pool

    def _weigh(self, sides: SegmentSides) -> Judgement:
        if any(presumption.covers(sides) for presumption in self.presumptions):
            return Judgement("faulty", sides.error, sides.floor, is_presumed=True)
        return super()._weigh(sides)
