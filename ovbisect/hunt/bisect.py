"""Bisect: binary-search the graph's prefixes for the first that is wrong."""

from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property

from ovbisect.hunt.judge import Judge
from ovbisect.hunt.judgement import Judgement
from ovbisect.hunt.replay import Checked, needs, replay
from ovbisect.model.calls import Calls, Tensors
from ovbisect.model.graph import Graph, Port
from ovbisect.model.probe import Probe, Record, Unrunnable
from ovbisect.model.segments import Segment, segment_at, split
from ovbisect.numerics import tolerances
from ovbisect.numerics.metrics import Error, is_blank, measure
from ovbisect.runtimes.runtime import Runtime
from ovbisect.search import Outcome, first_bad

STOPPED = "the bisection stops at the first fault"


@dataclass(frozen=True)
class Prefixes:
    """The model cut after each of its segments."""

    graph: Graph
    segments: Sequence[Segment]
    reads: Callable[[Segment], Collection[Port]] = lambda segment: segment.inputs

    @cached_property
    def _last_use(self) -> dict[Port, int]:
        last = {
            port: at
            for at, segment in enumerate(self.segments)
            for port in self.reads(segment)
            if port != segment.output
        }
        return last | dict.fromkeys(self.graph.outputs.values(), len(self.segments))

    def live(self, count: int) -> tuple[Port, ...]:
        """The tensors of the first `count` segments that the rest of the model reads."""
        made = [segment.output for segment in self.segments[:count] if segment.nodes]
        return tuple(port for port in made[:-1] if self._last_use.get(port, -1) >= count) + tuple(made[-1:])


def in_prefix_order(graph: Graph, cuts: Collection[Port]) -> list[Segment]:
    """A prefix that reads a state holds its update too, so such a segment comes no earlier than that."""
    segments = split(graph, cuts)
    return sorted(segments, key=lambda segment: graph.ranks[segment.output.node]) if graph.writers else segments


def gravest(judge: Judge, errors: Iterable[Error]) -> Error:
    return max(errors, key=lambda error: (not tolerances.floor(judge.precision).admits(error), error.size))


def bisect(
    target: Runtime,
    judge: Judge,
    calls: Calls,
    untouched: Record,
    taps: Collection[Port],
    progress: Callable[[str, int, int], None],
) -> list[Checked] | None:
    """The first faulty segment, between what the search showed of the rest; None if Replay doesn't confirm one.

    Prefixes end where the device writes a tensor anyway, so that cutting there breaks few fusions.
    """
    graph, reference = judge.graph, judge.reference
    cuts = {port for port in (*taps, *graph.outputs.values()) if reference.pairs(port)}
    prefixes = Prefixes(graph, in_prefix_order(graph, cuts), lambda segment: needs(reference, segment, cuts))
    size = len(prefixes.segments)
    seen = {0: calls.only(()), size: Calls(untouched.calls)}
    errors: dict[int, dict[Port, Error]] = {0: {}}

    def test(count: int) -> Outcome:
        progress("Bisecting", len(errors) - 1, size.bit_length())
        live = prefixes.live(count)
        running = target.start(Probe(live, calls), f"the first {count} of {size} segments", keep=False)
        expected = reference.compute_calls(live, calls, "the same prefix")
        record = running()
        if isinstance(record, Unrunnable) or isinstance(expected, Unrunnable):
            return Outcome.UNRUNNABLE
        seen[count] = Calls(record.calls)
        sides = list(zip(record.calls, expected, strict=True))
        errors[count] = {
            port: gravest(judge, (measure(got[port].load(), want[port].load(), judge.precision) for got, want in sides))
            for port in live
        }
        return (
            Outcome.GOOD if all(map(tolerances.floor(judge.precision).admits, errors[count].values())) else Outcome.BAD
        )

    good, bad = first_bad(size, test)
    known = calls.plus(seen[good])
    fresh = (port for port in seen[bad].last if port not in known.last and reference.pairs(port))
    checked = replay(
        judge.for_run(untouched), [segment_at(graph, port, known.last) for port in fresh], known, seen[bad]
    )
    if not any(each.is_faulty for each in checked):
        return None
    before = [as_one_segment(judge, port, error, seen[good].last) for port, error in errors[good].items()]
    reason = STOPPED
    return [*before, *checked, *(Checked(s, Judgement("unchecked", reason=reason)) for s in prefixes.segments[bad:])]


def as_one_segment(judge: Judge, port: Port, error: Error, tensors: Tensors) -> Checked:
    """All that lies behind a tensor which agrees with the reference's own run."""
    status = "not exercised" if is_blank(tensors[port].load()) else "healthy"
    return Checked(segment_at(judge.graph, port, ()), Judgement(status, error, tolerances.floor(judge.precision)))  # type: ignore[arg-type]
