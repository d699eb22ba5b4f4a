"""The kinds of allowance that take an experiment on the device, or the results of other segments."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from ovbisect.check.check import Check
from ovbisect.check.segment_results import SegmentResult, Sweep
from ovbisect.judge.allowances import Allowance, Bound
from ovbisect.runtimes.variation import Variation


@dataclass(frozen=True, kw_only=True)
class ProvenAllowance(Allowance):
    """A lossy feature of the device. It is granted only if the segment is right when the model runs without it."""

    applies: Callable[[Check, SegmentResult], bool]
    bound: Callable[[Check, SegmentResult], Bound]
    proof: Callable[[Check, Sequence[SegmentResult]], Variation | None]
    is_a_feature: bool = True
    changes_weights: bool = False
    """Such a proof takes a run of its own. Those that only set properties share one."""
    finding: "KnownCause | None" = None
    """Set if it is still the cause of an error beyond its bound."""


class KnownCause(NamedTuple):
    evidence: str
    confirmation: str
    remedy: str


@dataclass(frozen=True, kw_only=True)
class ContextAllowance(Allowance):
    """Decided from the other segments, or from how the tensors were recorded."""

    applies: Callable[[Check, Sweep], bool] = lambda check, sweep: True
    grant: Callable[[Check, Sweep, Allowance], Sequence[SegmentResult]]
    """Returns all the sweep's results, with those that it accepts no longer faulty."""
