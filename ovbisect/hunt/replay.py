"""Replay: run each segment on the reference, fed with the target's tensors, so that no error is inherited."""

from collections.abc import Callable, Container, Sequence
from dataclasses import dataclass, field

from ovbisect.hunt.judge import Judge
from ovbisect.hunt.judgement import Judgement
from ovbisect.hunt.reference import Reference
from ovbisect.model.graph import Port
from ovbisect.model.probe import Probe, Tensors, Unrunnable
from ovbisect.model.segments import Segment
from ovbisect.model.stored import Stored
from ovbisect.numerics.statistics import Statistics
from ovbisect.runtimes.runtime import Runtime


@dataclass(frozen=True)
class Checked:
    segment: Segment
    judgement: Judgement
    tensors: Tensors = field(default_factory=dict)
    """The target's inputs and output of the segment; kept only where it is faulty or was excused."""
    own: Statistics | None = None
    accumulated: Statistics | None = None

    @property
    def is_faulty(self) -> bool:
        return self.judgement.status == "faulty"

    @property
    def feeds(self) -> Tensors:
        return {port: tensor for port, tensor in self.tensors.items() if port != self.segment.output}


def needs(reference: Reference, segment: Segment, cuts: Container[Port]) -> set[Port]:
    """The target's tensors that it takes to replay and judge a segment."""
    return {segment.output, *segment.inputs, *reference.cone([segment.output], cuts).inputs}


def replay(
    judge: Judge,
    segments: Sequence[Segment],
    tensors: Tensors,
    actual: Tensors | None = None,
    describe: Callable[[Segment, Stored, Stored], Statistics | None] = lambda *_: None,
) -> list[Checked]:
    """Judge all the segments from one run of the reference. `actual` holds their outputs, if `tensors` doesn't."""
    reference, outputs = judge.reference, tensors if actual is None else actual
    lacked = {s: reference.lacks_in(reference.cone([s.output], tensors)) for s in segments if reference.lacking}
    expected = _compute(reference, [s.output for s in segments if not lacked.get(s)], {**tensors, **judge.constants})
    checked = []
    for segment in segments:
        result = expected.pop(segment.output, None)
        if isinstance(result, Stored):
            needed = {port: tensors[port] for port in needs(reference, segment, tensors) - {segment.output}}
            got = outputs[segment.output]
            feeds = needed if segment.nodes else {segment.output: tensors[segment.output]}
            judgement = judge.judge(segment, feeds, got.load(), result.load())
            kept = {**needed, segment.output: got} if judgement.status == "faulty" or judgement.excuse else {}
            checked.append(Checked(segment, judgement, kept, describe(segment, got, result)))
        else:
            ops = ", ".join(sorted({node.op for node in lacked.get(segment, ())}))
            reason = f"{reference.label} has no reference for {ops}" if ops else f"{reference.label} {result}"
            checked.append(Checked(segment, Judgement("unchecked", reason=reason)))
    return checked


def _compute(reference: Reference, ports: Sequence[Port], tensors: Tensors) -> dict[Port, Stored | Unrunnable]:
    """One segment that can't run, as after a wrong shape, must not cost the others their check."""
    if not ports:
        return {}
    answer = reference.compute(ports, tensors, f"replay of {len(ports)} segment{'s' * (len(ports) > 1)}")
    if not isinstance(answer, Unrunnable):
        return dict(answer)
    if len(ports) == 1 or answer.how == "hung":
        return dict.fromkeys(ports, answer)
    middle = len(ports) // 2
    return _compute(reference, ports[:middle], tensors) | _compute(reference, ports[middle:], tensors)


def healed_by(
    target: Runtime, judge: Judge, sample: Tensors, suspects: Sequence[Checked], purpose: str
) -> set[Segment]:
    """The segments that are healthy when the whole model runs on this target, with the judge's constants."""
    taps = {port for each in suspects for port in (*each.tensors, *each.segment.inputs)} - set(sample)
    record = target.run(Probe(tuple(sorted(taps)), (sample,), whole=True, constants=judge.constants), purpose)
    if isinstance(record, Unrunnable):
        return set()
    # The other segments' tensors would cut these short.
    tensors = {**sample, **{port: record.last[port] for port in taps}}
    again = replay(judge.for_run(record), [each.segment for each in suspects], tensors)
    return {each.segment for each in again if each.judgement.status == "healthy"}
