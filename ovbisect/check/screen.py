"""The screen: a replay whose products are computed in f32, in half the time. What it can't decide goes to float64.

It serves where f32's rounding is lost in what is being measured: the error of 16 bits or of a lossy feature.
It blames nothing, and no error at the level of f32 is reported from it.
"""

from collections.abc import Collection, Sequence
from dataclasses import dataclass

from ovbisect.check.projection import healthy_by_projection
from ovbisect.check.reference_judge import ReferenceJudge
from ovbisect.check.replay import replay_record
from ovbisect.check.segment_results import SegmentResult
from ovbisect.interpreter.registry import traits_of
from ovbisect.interpreter.run import PRODUCTS
from ovbisect.judge.allowances import Feature
from ovbisect.judge.judgement import Judgement
from ovbisect.model.calls import Calls
from ovbisect.model.graph import Port
from ovbisect.model.probe import Record
from ovbisect.model.segments import Segment


@dataclass(frozen=True)
class Screen:
    """For one tapped run of the whole model."""

    judge: ReferenceJudge
    calls: Calls
    record: Record
    taps: Collection[Port]
    is_a_proof: bool = False
    """Whether all that counts is which segments are healthy. Then f32 decides for a run in f32 too."""

    def features_at_work(self, segments: Sequence[Segment]) -> list[Feature]:
        """Those that move the first segment at which they may act. One can be on, and do nothing on this CPU.

        In 16 bits a feature's error is near the floor, so one segment doesn't tell, and none is named.
        """
        if self.record.precision != "f32":
            return []
        first: dict[Feature, Segment] = {}
        for segment in segments:
            for feature in self.judge.features_in(segment):
                first.setdefault(feature, segment)
        results = self._replay(list(dict.fromkeys(first.values())), products_in_f32=self._has_f32_products)
        return [feature for feature, segment in first.items() if results[segment].judgement.is_presumed]

    def replay(self, segments: Sequence[Segment], features: Collection[Feature] = ()) -> list[SegmentResult]:
        """Every segment's result. `features` are those that are at work."""
        chosen = [segment for segment in segments if self._is_worth_screening(segment, features)]
        found = self._project(chosen) if self.is_a_proof else {}
        screened = self._replay([segment for segment in chosen if segment not in found], products_in_f32=True)
        found |= {segment: result for segment, result in screened.items() if self._decides(result.judgement)}
        found |= self._replay([segment for segment in segments if segment not in found], products_in_f32=False)
        return [found[segment] for segment in segments]

    def _project(self, segments: Sequence[Segment]) -> dict[Segment, SegmentResult]:
        tensors = self.calls.plus(Calls(self.record.calls).only(self.taps))
        results = healthy_by_projection(self.judge.for_run(self.record), segments, tensors)
        return {result.segment: result for result in results}

    def _replay(self, segments: Sequence[Segment], products_in_f32: bool) -> dict[Segment, SegmentResult]:
        if not segments:
            return {}
        results = replay_record(
            self.judge, segments, self.calls, self.record, self.taps, products_in_f32=products_in_f32
        )
        return {result.segment: result for result in results}

    @property
    def _has_f32_products(self) -> bool:
        return self.judge.reference.is_the_interpreter

    def _is_worth_screening(self, segment: Segment, features: Collection[Feature]) -> bool:
        graph = self.judge.graph
        nodes = [graph.nodes[index] for index in segment.nodes if index not in graph.constant_nodes]
        if not self._has_f32_products or not any(node.op in PRODUCTS for node in nodes):
            return False
        # A rounding can tip a step, such as a quantiser's, and weighing that costs more than float64 does.
        if any(op.steps(node) for node in nodes if (op := traits_of(node))):
            return False
        if self.is_a_proof or self.record.precision != "f32":
            return True
        return any(feature in features for feature in self.judge.features_in(segment))

    def _decides(self, judgement: Judgement) -> bool:
        if judgement.is_presumed:  # that is still to be proven
            return True
        if judgement.status != "healthy" or judgement.excuse == "reference":
            return False
        return self.is_a_proof or judgement.precision != "f32"
