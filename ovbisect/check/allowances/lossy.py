"""Lossy features that no graph shows: activations that are quantised at run time, and a coarse KV cache."""

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from ovbisect.check.allowances.kinds import Bound
from ovbisect.check.judgement import Presumption, SegmentResult
from ovbisect.model.graph import Graph, Port
from ovbisect.model.paging import PAGED_ATTENTION
from ovbisect.model.probe import Record
from ovbisect.model.quantisation import SIGNIFICANT_BITS, are_compressed_weights
from ovbisect.model.segments import Segment
from ovbisect.numerics import tolerances
from ovbisect.numerics.tolerances import Tolerance
from ovbisect.results import Excuse
from ovbisect.runtimes.runtime import Runtime
from ovbisect.runtimes.variation import Variation

if TYPE_CHECKING:
    from ovbisect.check.check import Check

# Softmax magnifies the keys' rounding. So many of the cache's steps are a loss, up to half the signal.
_CACHE_STEPS, _MOST_CACHE_LOSS = 64, 0.5
_PRODUCTS = ("ScaledDotProductAttention", PAGED_ATTENTION, "MatMul")


@dataclass(frozen=True)
class Feature:
    """The rules of a feature that the backend can switch off."""

    excuse: Excuse
    acts_at: Callable[[Graph, Segment], tuple[int, ...]]
    largest_error: Callable[["Check"], float]
    presumed_from: float
    """In floors. Below that, an error at its nodes is more likely to be plain rounding."""

    def presumption(self, check: "Check") -> Presumption:
        acts_in = functools.cache(lambda segment: bool(self.acts_at(check.graph, segment)))
        return Presumption(self.excuse, acts_in, self.presumed_from, self.largest_error(check))

    def applies(self, check: "Check", result: SegmentResult) -> bool:
        return self.proof(check, ()) is not None and bool(self.acts_at(check.graph, result.segment))

    def bound(self, check: "Check", result: SegmentResult) -> Bound:
        """Every call must keep within it, and not only the first that was faulty."""
        assert result.judgement.error is not None
        tolerance = Tolerance(self.largest_error(check), math.inf, math.inf)
        error = tolerance.furthest_of([result.judgement.error, *result.later])
        return Bound(tolerance, error, self.acts_at(check.graph, result.segment))

    def proof(self, check: "Check", suspects: Sequence[SegmentResult]) -> Variation | None:
        return check.target.backend.switch_off(self.excuse, check.target, check.baseline.record)


def _products_with_compressed_weights(graph: Graph, segment: Segment) -> tuple[int, ...]:
    products = [index for index in segment.nodes if graph.nodes[index].op == "MatMul"]
    return tuple(index for index in products if are_compressed_weights(graph, graph.nodes[index].inputs[1:]))


def _products_that_read_a_state(graph: Graph, segment: Segment) -> tuple[int, ...]:
    after = {port.node for port in graph.states(segment.nodes)}
    for index in segment.nodes:
        if any(port.node in after for port in graph.nodes[index].inputs):
            after.add(index)
    products = [index for index in segment.nodes if graph.nodes[index].op in _PRODUCTS]
    return tuple(index for index in products if index in after)


def _error_of_int8(check: "Check") -> float:
    return tolerances.floor("bf16").rel_l2  # int8 has about as many digits


def _error_of_the_cache(check: "Check") -> float:
    step = 2.0 ** -SIGNIFICANT_BITS[check.target.backend.cache_precision(check.baseline.record)]
    return min(_CACHE_STEPS * step, _MOST_CACHE_LOSS)


DYNAMIC_QUANTISATION = Feature("dynamic", _products_with_compressed_weights, _error_of_int8, presumed_from=1)
KV_CACHE = Feature("cache", _products_that_read_a_state, _error_of_the_cache, presumed_from=10)


def may_be_at_work(target: Runtime, record: Record) -> bool:
    """Whether this run had one of the features switched on, and the model a node at which it acts."""
    everything = Segment(Port(0), tuple(range(len(target.graph.nodes))), ())
    return any(feature.acts_at(target.graph, everything) for feature in _switched_on(target, record))


def presumptions(check: "Check") -> list[Presumption]:
    return [feature.presumption(check) for feature in _switched_on(check.target, check.baseline.record)]


def _switched_on(target: Runtime, record: Record) -> list[Feature]:
    features = (KV_CACHE, DYNAMIC_QUANTISATION)
    return [feature for feature in features if target.backend.switch_off(feature.excuse, target, record)]
