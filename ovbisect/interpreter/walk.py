"""The order in which a Graph's nodes are visited, over one call or many. Each value is freed after its last use."""

import itertools
from collections.abc import Callable, Container, Iterator, Sequence
from typing import TypeVar, cast

from ovbisect.model.calls import StateWrite
from ovbisect.model.graph import Graph, Port

Value = TypeVar("Value")
Step = Callable[[int, list[Value]], Sequence[Value]]
"""Takes a node and its inputs, and gives its outputs."""
StepInEach = Callable[[int, list[list[Value]]], Sequence[Sequence[Value]]]
"""The same for several calls at once."""
Progress = Callable[[int, int], None]
"""Takes how many of how many steps are done."""
# So many calls of a stateful model go through each layer together, and share one widening of its weights.
_IN_LOCKSTEP = 16


def walk(
    graph: Graph, outputs: Sequence[Port], cuts: Container[Port], fed: Callable[[Port], Value], step: Step[Value]
) -> Iterator[tuple[Port, Value]]:
    """Visit the nodes between `cuts` and `outputs` for a first call, and yield each output."""
    return ((port, value) for _, port, value in walk_calls(graph, outputs, cuts, lambda _, p: fed(p), step, [False]))


def through(body: Graph, values: Sequence[Value], step: Step[Value]) -> list[Value]:
    """From a graph's inputs to its outputs, both in order."""
    given, outputs = dict(zip(body.inputs.values(), values, strict=True)), list(body.outputs.values())
    found = dict(walk(body, outputs, given, given.__getitem__, step))
    return [found[port] for port in outputs]


def walk_calls(
    graph: Graph,
    outputs: Sequence[Port],
    cuts: Container[Port],
    fed: Callable[[int, Port], Value],
    step: Step[Value],
    continues: Sequence[bool],
    step_in_each: StepInEach[Value] | None = None,
    progress: Progress = lambda done, total: None,
    in_turn: bool = False,
    writes: Sequence[StateWrite] = (),
) -> Iterator[tuple[int, Port, Value]]:
    """Yield each call's outputs. `continues` tells for each call whether it finds the state of the one before.

    With `in_turn`, all the outputs of a call are yielded before an input of the next is asked for. `writes` are only
    for a walk whose values are arrays.
    """
    nodes, wanted, calls = graph.cone(outputs, cuts, updates=any(continues)).nodes, set(outputs), range(len(continues))
    inputs = [port for port in wanted if graph.nodes[port.node].op == "Parameter"]
    size = _IN_LOCKSTEP if any(continues) and graph.writers and not in_turn else 1
    order = _order(graph, nodes, cuts, in_lockstep=size > 1)

    written = {(graph.variables.get(write.variable), write.call): write.value for write in writes}

    def carries(index: int, call: int) -> bool:
        return continues[call] and index in graph.writers and (index, call) not in written

    def sources(index: int, call: int) -> list[tuple[Port, int]]:
        if written.get((index, call)):
            return []
        if carries(index, call):
            return [(Port(graph.writers[index]), call - 1)]
        # Weights are computed once for all the calls in lockstep, under the number of the first.
        shared = call - call % size
        return [
            (p, shared if p.node in graph.constant_nodes and p not in cuts else call) for p in graph.nodes[index].inputs
        ]

    visits = [
        (index, [(call, sources(index, call)) for call in together])
        for first in calls[::size]
        for group in order
        for index, together in _visits(graph, group, calls[first : first + size])
    ]
    last_use = {source: at for at, (_, reads) in enumerate(visits) for _, read in reads for source in read}
    live: dict[tuple[Port, int], Value] = {}
    begun = 0
    for at, (index, reads) in enumerate(visits):
        progress(at, len(visits))
        while begun <= reads[0][0]:  # an input may be an output too
            yield from ((begun, port, fed(begun, port)) for port in inputs)
            begun += 1
        values = [[fed(n, port) if port in cuts else live[port, n] for port, n in read] for _, read in reads]
        by_call: Sequence[Sequence[Value]]
        if given := written.get((index, reads[0][0])):
            by_call = [[cast(Value, given.load())]]
        elif carries(index, reads[0][0]):
            by_call = values
        elif step_in_each and len(values) > 1:
            by_call = step_in_each(index, values)
        else:
            by_call = [step(index, each) for each in values]
        ports = graph.ports(index)
        for (call, read), results in zip(reads, by_call, strict=True):
            for port, value in zip(ports, results, strict=True):
                if port in wanted:
                    served = calls[call : call + size] if index in graph.constant_nodes else [call]
                    yield from ((number, port, value) for number in served)
                if (port, call) in last_use and port not in cuts:
                    live[port, call] = value
            for source in read:
                if last_use[source] == at:
                    live.pop(source, None)
    yield from ((call, port, fed(call, port)) for call in calls[begun:] for port in inputs)


def _visits(graph: Graph, group: Sequence[int], calls: range) -> Iterator[tuple[int, Sequence[int]]]:
    """The group's nodes, each with the calls that visit it together. Only in a state's loop do they take turns."""
    varying = [index for index in group if index not in graph.constant_nodes]
    if len(varying) == 1 and varying[0] not in graph.writers:
        yield from ((index, calls if index in varying else calls[:1]) for index in group)
        return
    for call in calls:
        yield from ((index, [call]) for index in (group if call == calls[0] else varying))


def _order(graph: Graph, nodes: Sequence[int], cuts: Container[Port], in_lockstep: bool) -> list[list[int]]:
    """Groups of nodes. One call finishes a group before the next call starts it, so a state's loop is one group.

    Constants, and what derives from them, come only where first needed, which keeps few weights widened at once.
    """
    rank = graph.ranks.__getitem__ if in_lockstep else lambda index: 0
    varying = sorted((index for index in nodes if index not in graph.constant_nodes), key=rank)
    groups, placed = [], set[int]()
    for _, members in itertools.groupby(varying, rank):
        group: list[int] = []
        for index in members:
            needed = [
                port for port in graph.nodes[index].inputs if port.node in graph.constant_nodes and port not in cuts
            ]
            fresh = [each for each in graph.cone(needed, cuts).nodes if each not in placed] if needed else []
            placed.update(fresh)
            group += [*fresh, index]
        groups.append(group)
    return [*groups, [index for index in nodes if index in graph.constant_nodes and index not in placed]]
