"""A target that throws, dies or hangs: find the smallest model that fails the same way."""

import re
from dataclasses import replace

from ovbisect.hunt.bisect import Prefixes
from ovbisect.hunt.reference import Reference
from ovbisect.hunt.region import Region, fill, grown
from ovbisect.hunt.shrink import GROWTH, Small, Trial, smallest
from ovbisect.hunt.subject import Subject
from ovbisect.model import elements
from ovbisect.model.graph import STATE_OPS
from ovbisect.model.probe import Probe, Record, Tensors, Unrunnable
from ovbisect.model.segments import split
from ovbisect.runtimes.runtime import Result, Runtime
from ovbisect.search import Outcome, first_bad

# Names, sizes and addresses change with the cut, while the failure stays the same.
_INCIDENTAL = re.compile(r"'[^']*'|\"[^\"]*\"|\[[^\]]*\]|\([^)]*\)|\S*[\d/#]\S*")
_WORDS_THAT_TELL = 12


def outcome_of(result: Result, failure: Unrunnable) -> Outcome:
    """Bad only for the same failure. Another one says nothing about this one."""
    if isinstance(result, Record):
        return Outcome.GOOD
    return Outcome.BAD if _signature(result) == _signature(failure) else Outcome.UNRUNNABLE


def _signature(failure: Unrunnable) -> tuple[str, ...]:
    # Corrupted memory kills with any signal, at any later stage.
    if failure.how == "died":
        return ("died",)
    return (failure.how, failure.stage, *_INCIDENTAL.sub("", failure.reason).split()[:_WORDS_THAT_TELL])


def locate_crash(
    subject: Subject, target: Runtime, reference: Reference, sample: Tensors, failure: Unrunnable
) -> Small | None:
    graph = subject.graph
    ends = {
        port
        for port, users in graph.consumers.items()
        if port.node not in graph.fixed and reference.pairs(port) and graph.tensor(port).element in elements.CARRIED
        if not graph.nodes[port.node].is_source and graph.nodes[port.node].op not in STATE_OPS and users
    }
    prefixes = Prefixes(graph, split(graph, ends | set(graph.outputs.values())))

    def attempt(probe: Probe | None, purpose: str) -> Trial:
        return Trial(Outcome.UNRUNNABLE if probe is None else outcome_of(target.run(probe, purpose), failure))

    def test(count: int) -> Outcome:
        subject.options.progress("Bisecting the crash", 0, 0)
        return attempt(Probe(prefixes.live(count), (sample,)), f"the first {count} layers").outcome

    good, bad = first_bad(len(prefixes.segments), test)
    suspects = prefixes.segments[good:bad]
    nodes = {index for segment in suspects for index in segment.nodes}
    # Each probe of a hang costs the whole timeout, and a bigger cut may be merely slow.
    for steps in (0,) if failure.how == "hung" else (0, *GROWTH):
        region = _region(subject, target, reference, grown(graph, nodes, steps), sample)
        for candidate in [region, replace(region, static=True)] if region else []:
            if small := smallest(candidate, candidate.layers, attempt):
                return small
    return None


def _region(subject: Subject, target: Runtime, reference: Reference, nodes: set[int], sample: Tensors) -> Region | None:
    graph = subject.graph
    if region := fill(subject.pool, graph, reference, nodes, sample):
        return region
    # The reference can't run these nodes, but the target can still give their inputs.
    inside = frozenset(index for index in nodes if not graph.nodes[index].is_source)
    entering = {
        p for i in inside for p in graph.nodes[i].inputs if p.node not in inside and not graph.nodes[p.node].is_source
    }
    before = (
        target.run(Probe(tuple(sorted(entering)), (sample,)), "the inputs of the crash") if entering else Record(({},))
    )
    if isinstance(before, Unrunnable):
        return None
    used = (p for i in inside for p in graph.ports(i) if graph.consumers[p] or p in graph.outputs.values())
    return Region(graph, inside, {**sample, **before.last}, frozenset(used))
