"""Shrink: cut a faulty segment out, and drop layers until dropping any other loses the fault."""

from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, replace

from ovbisect.hunt.judge import Judge
from ovbisect.hunt.region import Region, fill, grown
from ovbisect.hunt.replay import Checked
from ovbisect.model.graph import Layer
from ovbisect.model.probe import Probe, Record, Tensors, Unrunnable
from ovbisect.model.segments import segment_at
from ovbisect.runtimes.runtime import Runtime
from ovbisect.search import Outcome, minimise

# How far a segment is grown, in layers, when its fault needs the neighbours.
GROWTH = (1, 3, 9)


@dataclass(frozen=True)
class Trial:
    """A cut, run on the target and judged."""

    outcome: Outcome
    record: Record | None = None
    faulty: Sequence[Checked] = ()


@dataclass(frozen=True)
class Small:
    """A smallest model that shows a fault."""

    region: Region
    layers: tuple[Layer, ...]
    probe: Probe
    trial: Trial


def try_cut(target: Runtime, judge: Judge, probe: Probe | None, purpose: str) -> Trial:
    if probe is None:
        return Trial(Outcome.UNRUNNABLE)
    feeds = {**probe.calls[-1], **probe.constants}
    running = target.start(probe, purpose)
    # The cut holds no fed tensor's producer, so each output's whole cone is compared.
    expected = judge.reference.compute(probe.outputs, feeds, purpose)
    record = running()
    if isinstance(record, Unrunnable) or isinstance(expected, Unrunnable):
        return Trial(Outcome.UNRUNNABLE)
    faulty = []
    for port in probe.outputs:
        segment, actual = segment_at(judge.graph, port, feeds), record.last[port]
        judgement = judge.for_run(record).judge(segment, feeds, actual.load(), expected[port].load())
        if judgement.status == "faulty":
            faulty.append(Checked(segment, judgement, {**feeds, port: actual}))
    return Trial(Outcome.BAD if faulty else Outcome.GOOD, record, faulty)


def smallest(region: Region, layers: Sequence[Layer], attempt: Callable[[Probe | None, str], Trial]) -> Small | None:
    """None if these layers don't show the fault."""
    trials: dict[tuple[Layer, ...], Trial] = {}

    def test(subset: tuple[Layer, ...]) -> Outcome:
        trials[subset] = attempt(region.cut(subset), f"a cut of {len(subset)} layer{'s' * (len(subset) > 1)}")
        return trials[subset].outcome

    if not layers or test(tuple(layers)) is not Outcome.BAD:
        return None
    kept = minimise(layers, test)
    probe = region.cut(kept)
    assert probe is not None
    return Small(region, kept, probe, trials[kept])


def shrink(
    target: Runtime, judge: Judge, checked: Checked, sample: Tensors, blamed: Collection[Layer]
) -> list[Small] | None:
    """The faults of a segment besides those in `blamed` layers; None if no cut reproduces any."""

    def attempt(probe: Probe | None, purpose: str) -> Trial:
        return try_cut(target, judge, probe, purpose)

    for region in _regions(judge, checked, sample):
        if attempt(region.cut(region.layers), "the segment alone").outcome is not Outcome.BAD:
            continue
        found: list[Small] = []
        rest = [layer for layer in region.layers if layer not in blamed]
        while (small := smallest(region, rest, attempt)) is not None:
            found.append(small)
            rest = [layer for layer in rest if layer not in small.layers]
        # A grown region can reproduce a neighbour's fault, which says nothing of this segment's.
        own = set(judge.graph.layers(checked.segment.nodes))
        found = [small for small in found if own.intersection(small.layers)]
        if found or own.intersection(blamed):
            return found
    return None


def _regions(judge: Judge, checked: Checked, sample: Tensors) -> Iterator[Region]:
    graph, segment = judge.graph, checked.segment
    if alone := fill(judge.pool, graph, judge.reference, segment.nodes, checked.feeds, [segment.output]):
        yield alone
        yield replace(alone, static=True)
    sizes = {len(alone.nodes) if alone else 0}
    for steps in GROWTH:
        region = fill(judge.pool, graph, judge.reference, grown(graph, segment.nodes, steps), sample, [segment.output])
        if region and len(region.nodes) not in sizes:
            sizes.add(len(region.nodes))
            yield region
