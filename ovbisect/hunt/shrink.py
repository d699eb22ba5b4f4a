"""Shrink: cut a faulty segment out, and drop layers until dropping any other loses the fault."""

import itertools
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial

from ovbisect.hunt.case import Alike, Case, InPlace, Trial
from ovbisect.hunt.judge import Judge
from ovbisect.hunt.ranges import beyond_f16
from ovbisect.hunt.region import Region, fill, grown
from ovbisect.hunt.replay import Checked
from ovbisect.model.calls import Calls
from ovbisect.model.graph import Layer
from ovbisect.model.probe import Probe
from ovbisect.runtimes.runtime import Runtime
from ovbisect.search import Outcome, minimise
from ovbisect.words import counted

# How far a segment is grown, in layers, when its fault needs the neighbours.
GROWTH = (1, 3, 9)
# A state can need every one of its calls, and showing that takes two probes for each.
_MOST_HISTORIES = 48


@dataclass(frozen=True)
class Small:
    """A smallest model that shows a fault. Where no cut shows it, that is the whole model."""

    target: Runtime
    case: Case
    trial: Trial
    nodes: tuple[int, ...]
    """Those at which to look for the cause."""

    @property
    def layers(self) -> tuple[Layer, ...]:
        return self.target.graph.layers(self.nodes)


@dataclass
class Shrinker:
    """Runs each set of a region's layers at most once."""

    target: Runtime
    region: Region
    case_of: Callable[[Probe], Case]

    def __post_init__(self) -> None:
        self._bad: dict[tuple[Layer, ...], Small] = {}

    def test(self, layers: tuple[Layer, ...]) -> Outcome:
        if layers in self._bad:
            return Outcome.BAD
        if (probe := self.region.cut(layers)) is None:
            return Outcome.UNRUNNABLE
        case = self.case_of(probe)
        trial = case.attempt(self.target, f"a cut of {counted(len(layers), 'layer')}")
        if trial.outcome is Outcome.BAD:
            self._bad[layers] = Small(self.target, case, trial, tuple(self.region.nodes_of(layers)))
        return trial.outcome

    def smallest(self, layers: Sequence[Layer]) -> Small | None:
        """None if these layers don't show the fault."""
        if not layers or self.test(tuple(layers)) is not Outcome.BAD:
            return None
        return with_fewest_calls(self._bad[minimise(layers, self.test)])


def shrink(
    target: Runtime, judge: Judge, checked: Checked, calls: Calls, blamed: Collection[Layer] = ()
) -> list[Small] | None:
    """The faults of a segment besides those in `blamed` layers; None if no cut reproduces any."""
    assert checked.judgement.error is not None
    for region in _regions(judge, checked, calls.until(checked.call)):
        if checked.judgement.precision == "f16":
            # Fed a value that it can't hold, any layer goes wrong. The one that makes it must stay.
            inner = {port: tensor for port, tensor in region.values.last.items() if port.node in region.nodes}
            region = replace(region, unfed=beyond_f16(inner))
        shrinker = Shrinker(target, region, partial(Alike, judge, original=checked.judgement.error))
        if shrinker.test(region.layers) is not Outcome.BAD:
            continue
        found: list[Small] = []
        rest = [layer for layer in region.layers if layer not in blamed]
        while (small := shrinker.smallest(rest)) is not None:
            found.append(small)
            rest = [layer for layer in rest if layer not in small.layers]
        # A grown region can reproduce a neighbour's fault, which says nothing of this segment's.
        own = set(judge.graph.layers(checked.segment.nodes))
        found = [small for small in found if own.intersection(small.layers)]
        if found or own.intersection(blamed):
            return found
    return None


def in_place(target: Runtime, judge: Judge, checked: Checked, calls: Calls) -> Small | None:
    """The whole model with only this segment's taps, if that shows the fault."""
    taps = tuple(sorted(checked.history.last.keys() - calls.last.keys() | {checked.segment.output}))
    case = InPlace(judge, Probe(taps, calls.until(checked.call), whole=True), checked)
    trial = case.attempt(target, "the whole model, tapped around one segment")
    if trial.outcome is not Outcome.BAD:
        return None
    small = Small(target, case, trial, checked.segment.nodes)
    # With state, other calls would change the segment's inputs, and so what is expected of it.
    return small if judge.graph.writers else with_fewest_calls(small)


def with_fewest_calls(small: Small) -> Small:
    """Drop earlier calls, until dropping any other loses the fault in the last."""
    calls, tries = small.case.probe.calls, itertools.count()
    earlier = tuple(range(len(calls) - 1))
    bad = {earlier: small}

    def test(kept: tuple[int, ...]) -> Outcome:
        if next(tries) >= _MOST_HISTORIES:
            return Outcome.UNRUNNABLE
        case = small.case.over(calls.pick([*kept, len(earlier)]))
        trial = case.attempt(small.target, f"after {len(kept)} of {len(earlier)} earlier calls")
        if trial.outcome is Outcome.BAD:
            bad[kept] = replace(small, case=case, trial=trial)
        return trial.outcome

    return bad[() if not earlier or test(()) is Outcome.BAD else minimise(earlier, test)]


def _regions(judge: Judge, checked: Checked, calls: Calls) -> Iterator[Region]:
    graph, segment = judge.graph, checked.segment
    if alone := fill(judge.pool, graph, judge.reference, segment.nodes, checked.calls, [segment.output]):
        yield alone
        yield replace(alone, static=True)
    sizes = {len(alone.nodes) if alone else 0}
    for steps in GROWTH:
        region = fill(judge.pool, graph, judge.reference, grown(graph, segment.nodes, steps), calls, [segment.output])
        if region and len(region.nodes) not in sizes:
            sizes.add(len(region.nodes))
            yield region
