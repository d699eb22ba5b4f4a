"""The pairs of two dumps as a Report."""

import time
from collections.abc import Mapping, Sequence
from dataclasses import replace

from ovbisect.compare.completeness import evidence_of_results
from ovbisect.compare.pairs import DumpComparison, Pair, paired
from ovbisect.compare.sides import Side
from ovbisect.dumps.align import align
from ovbisect.evidence.decide import Decision, decide
from ovbisect.evidence.types import Evidence, Found, Gap
from ovbisect.judge.limits import Limits
from ovbisect.numerics.rounding import lossiest
from ovbisect.numerics.spread import spread_of
from ovbisect.report.building import build_coverage, build_finding, build_report
from ovbisect.results import Cost, Finding, Layer, Note, Output, Report
from ovbisect.subject.options import Options
from ovbisect.words import counted


def compare_sides(first: Side, second: Side, options: Options, names: Mapping[str, str]) -> Report:
    began = time.perf_counter()
    first, pairs = paired(first, second, names)
    known = [side.dump.precision for side in (first, second)]
    comparison = DumpComparison(
        first, second, options, lossiest([options.precision or "", *(each or "" for each in known)])
    )
    judged = list(comparison.judged(pairs))
    account = _PairReport(comparison, judged)
    evidence, notes = account.evidence(), []
    if _would_agree_in_f16(comparison, pairs, account.differing):
        if None in known:
            text = (
                f"From {account.differing[0].name} on the dumps differ as rounding in f16 would, and one doesn't "
                "record its precision."
            )
            evidence = replace(
                evidence, problems=(), gaps=(Gap(text, remedy="Say which it was with --precision"), *evidence.gaps)
            )
        else:
            text = "Every difference fits rounding in f16. If a side computed in that, give --precision f16."
            notes.append(Note("scope", text))
    return account.report(decide(evidence, options.allow_unchecked), notes, time.perf_counter() - began)


def _would_agree_in_f16(comparison: DumpComparison, pairs: Sequence[Pair], differing: Sequence[Pair]) -> bool:
    """Whether every difference fits f16, while nothing says for sure that both sides computed in f32."""
    options, dumps = comparison.options, (comparison.first.dump, comparison.second.dump)
    if options.precision or comparison.precision != "f32" or all(dump.manifest for dump in dumps):
        return False
    if not differing or differing[0].judgement.size >= Limits().most_loss:
        return False
    in_f16 = replace(comparison, precision="f16", options=replace(options, layers=False))
    return all(pair.status != "differs" for pair in in_f16.judged(pairs))


class _PairReport:
    def __init__(self, comparison: DumpComparison, pairs: Sequence[Pair]) -> None:
        self._comparison, self._pairs, self._label = comparison, pairs, comparison.first.label
        self.differing = [pair for pair in pairs if pair.status == "differs"]

    def evidence(self) -> Evidence:
        first, second, pairs = self._comparison.first, self._comparison.second, self._pairs
        unreadable = [pair.words for pair in pairs if pair.status == "unchecked"]
        if len(unreadable) > 1:
            unreadable[1:] = [f"{len(unreadable) - 1} more tensors can't be read."]
        evidence = Evidence(gaps=tuple(Gap(text, can_be_accepted=True) for text in unreadable))
        if source := next((pair for pair in self.differing if pair.is_source), None):
            text = f"The dumps are not of the same run: the input or constant {source.name} differs ({source.words})."
            evidence += Evidence(gaps=(Gap(text, remedy="Record both on the same model and inputs"),))
        elif self.differing:
            evidence += Evidence(problems=(Found(self._finding(self.differing[0])),))
        elif not pairs:
            ours, theirs = (side.dump.items[-1].title for side in (first, second))
            text = f"No tensor has the same name and call on both sides; one has {ours}, and the other {theirs}."
            evidence += Evidence(gaps=(Gap(text, remedy="Pair them with --map, or give --exec-graph or --model"),))
        else:
            evidence += evidence_of_results(first, second, pairs)
            has_doubts = decide(evidence, self._comparison.options.allow_unchecked).doubts
            if not has_doubts and not any(map(self._shows_something, pairs)):
                text = "Nothing was compared: each pair is an input, or empty or constant on both sides."
                evidence += Evidence(gaps=(Gap(text),))
        return evidence + Evidence(gaps=tuple(map(Gap, (*first.doubts, *second.doubts))))

    def _shows_something(self, pair: Pair) -> bool:
        """Equal inputs say nothing of two runs, unless the dumps are only of inputs."""
        items = (item for side in (self._comparison.first, self._comparison.second) for item in side.dump.items)
        return pair.status == "healthy" and (not pair.is_source or all(item.role == "input" for item in items))

    def _finding(self, pair: Pair) -> Finding:
        comparison, later = self._comparison, len(self.differing) - 1
        dumps = comparison.first.dump, comparison.second.dump
        is_ordered = any(dump.is_ordered for dump in dumps)
        if is_ordered or not later:
            shown, text = (
                [pair],
                "the dumps first differ here" + f", and in {counted(later, 'later tensor')}" * bool(later),
            )
            text += ". --model tells whether this layer is wrong, or only amplifies an earlier difference"
        else:
            shown, text = self.differing, f"these {later + 1} tensors differ. Neither dump has an order, so the first "
            text += "is unknown; --model or --exec-graph gives one"
        if (pair.ours.may_be_fused or pair.theirs.may_be_fused) and dumps[0].format != dumps[1].format:
            text += ". If a plugin fused later layers into this one, its file holds their result: give --exec-graph"
        sides = align(pair.ours, pair.theirs)
        return replace(
            build_finding(self._label, "unknown", text, comparison.second.label, shown),
            precision=comparison.precision,
            segment=self._pairs.index(pair) + 1 if len(shown) == 1 else None,
            symptom=pair.words if len(shown) == 1 else "",
            call=pair.ours.call + 1 if len(dumps[0].calls) > 1 else None,
            when=f"call {pair.ours.call + 1}" * (len(dumps[0].calls) > 1),
            spread=spread_of(pair.name, sides.first, sides.second, comparison.precision)
            if comparison.options.layers
            else None,
        )

    def report(self, decision: Decision, notes: Sequence[Note], seconds: float) -> Report:
        comparison, pairs = self._comparison, self._pairs
        first, second = comparison.first, comparison.second
        compared = [pair for pair in pairs if pair.status in ("healthy", "differs")]
        outputs = [
            pair for pair in pairs if "output" in (pair.ours.role, pair.theirs.role) and pair.status != "unchecked"
        ]
        shown = list({id(pair): pair for pair in (*self.differing[:1], *(outputs or compared[-1:]))}.values())
        notes = [*notes, *first.notes, *second.notes]
        if samples := tuple(dict.fromkeys(pair.name for pair in pairs if pair.is_sample)):
            notes.append(Note("scope", "The log leaves values out, so only those that it has were compared.", samples))
        summaries = first.summary(pair.ours for pair in pairs), second.summary(pair.theirs for pair in pairs)
        judgements, tensors = [pair.judgement for pair in pairs], len(first.dump.items)
        coverage = build_coverage(self._label, comparison.precision, second.label, judgements, tensors, len(compared))
        calls, report = len(first.dump.calls), build_report(decision, str(first.dump.path), second.label, notes=notes)
        return replace(
            report,
            outputs=tuple(map(self._output, shown)),
            layers=tuple(self._layer(at, pair) for at, pair in enumerate(pairs)),
            coverage=(replace(coverage, unpaired=tensors - len(pairs)),),
            samples=1,
            cost=Cost(0, 0, seconds),
            environment=report.environment | {"devices": {self._label: None}},
            calls=calls,
            call=shown[0].ours.call + 1 if shown and calls > 1 else 1,
            records=summaries,
        )

    def _call(self, pair: Pair) -> int:
        return pair.ours.call + 1 if len(self._comparison.first.dump.calls) > 1 else 1

    def _output(self, pair: Pair) -> Output:
        statistics = pair.statistics or self._comparison.describe(align(pair.ours, pair.theirs))
        exact = pair.theirs if pair.ours.mangling else pair.ours
        return Output(self._label, exact.title, 0, statistics, self._call(pair))

    def _layer(self, position: int, pair: Pair) -> Layer:
        return Layer(
            *(self._label, self._comparison.second.label, pair.name, pair.op, (pair.name,)),
            *(pair.status, None, pair.judgement.limit, position, self._comparison.precision),
            accumulated=pair.statistics if self._comparison.options.layers else None,
            call=self._call(pair),
            error=None if pair.status == "unchecked" else pair.judgement.size,
        )
