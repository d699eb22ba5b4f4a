"""Lossy features that no graph shows: activations that are quantised at run time, and a coarse KV cache."""

import functools
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from ovbisect.check.check import Check
from ovbisect.check.features import ACTS_AT, switched_on
from ovbisect.check.reference_judge import Presumption
from ovbisect.check.segment_results import SegmentResult
from ovbisect.judge import ratios, tolerances
from ovbisect.judge.allowances import Bound
from ovbisect.judge.tolerances import Tolerance
from ovbisect.model.quantisation import SIGNIFICANT_BITS
from ovbisect.results import Excuse
from ovbisect.runtimes.variation import Variation


@dataclass(frozen=True)
class Feature:
    """The rules of a feature that the backend can switch off."""

    excuse: Excuse
    tolerance: Callable[[Check], Tolerance]
    is_beyond_rounding: Callable[[float, float], bool]

    def presumption(self, check: Check) -> Presumption:
        acts_in = functools.cache(lambda segment: bool(ACTS_AT[self.excuse](check.graph, segment)))
        return Presumption(self.excuse, acts_in, self.is_beyond_rounding, self.tolerance(check))

    def applies(self, check: Check, result: SegmentResult) -> bool:
        return self.proof(check, ()) is not None and bool(ACTS_AT[self.excuse](check.graph, result.segment))

    def bound(self, check: Check, result: SegmentResult) -> Bound:
        """Every call must keep within it, and not only the first that was faulty."""
        assert result.judgement.error is not None
        tolerance = self.tolerance(check)
        error = tolerance.furthest_of([result.judgement.error, *result.later])
        return Bound(tolerance, error, ACTS_AT[self.excuse](check.graph, result.segment))

    def proof(self, check: Check, suspects: Sequence[SegmentResult]) -> Variation | None:
        return check.target.backend.switch_off(self.excuse, check.target, check.baseline.record)


def _tolerance_of_the_cache(check: Check) -> Tolerance:
    return tolerances.of_a_cache(SIGNIFICANT_BITS[check.target.backend.cache_precision(check.baseline.record)])


DYNAMIC_QUANTISATION = Feature("dynamic", lambda check: tolerances.OF_DYNAMIC_QUANTISATION, operator.lt)
KV_CACHE = Feature("cache", _tolerance_of_the_cache, ratios.is_far_below)


def presumptions(check: Check) -> list[Presumption]:
    at_hand = switched_on(check.target, check.baseline.record)
    return [feature.presumption(check) for feature in (KV_CACHE, DYNAMIC_QUANTISATION) if feature.excuse in at_hand]
