"""Following a model into its bodies: which of them run, and on which values."""

import contextlib
import itertools
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from ovbisect.interpreter import weights
from ovbisect.interpreter.control import Control
from ovbisect.interpreter.registry import Unsupported
from ovbisect.interpreter.run import Feeds, Interpreter, as_unsupported
from ovbisect.interpreter.walk import through
from ovbisect.interpreter.weights import Weight
from ovbisect.model.bodies import BodyPath, BodyPlace, control_nodes
from ovbisect.model.calls import StateWrite
from ovbisect.model.graph import Graph, Node, Port
from ovbisect.numerics.rounding import Array

_NOT_READ = np.zeros(0)


class Iteration(NamedTuple):
    """One run of a body. A branch of an If has only one."""

    body: int
    inputs: Sequence[Array]


class _Enough(Exception):
    """Leaves a loop once all that was wanted is known."""


def iterations(node: Node, inputs: Sequence[Array], most: int) -> list[Iteration]:
    """The first runs of a node's body. They end early where the interpreter can't compute the body."""
    found: list[Iteration] = []

    def visit(body: int, values: Sequence[Array]) -> None:
        found.append(Iteration(body, values))
        if len(found) >= most:
            raise _Enough

    _follow(node, inputs, visit)
    return found


def bodies_run(
    graph: Graph,
    nodes: Iterable[int],
    calls: Sequence[Feeds],
    continues: Sequence[bool] = (False,),
    pins: Mapping[Port, Array] | None = None,
    writes: Sequence[StateWrite] = (),
) -> set[BodyPath]:
    """The bodies of these nodes, at any depth, that run in at least one call.

    A body is left out if the interpreter can't compute what decides whether it runs.
    """
    owners, found = control_nodes(graph, nodes), set[BodyPath]()
    deciding = [port for index in owners for port in deciding_inputs(graph.nodes[index])]
    try:
        values = values_of(Interpreter(graph, pins or {}), deciding, calls, continues, writes)
    except Unsupported:
        for index in owners if len(owners) > 1 else ():
            found |= bodies_run(graph, [index], calls, continues, pins, writes)
        return found
    for known, index in itertools.product(values, owners):
        node = graph.nodes[index]
        found |= _bodies_of(index, node, [known.get(port, _NOT_READ) for port in node.inputs])
    return found


def deciding_inputs(node: Node) -> Sequence[Port]:
    """Those that can decide which of a node's bodies run."""
    is_nested = any(control_nodes(body.graph) for body in node.bodies)
    return node.inputs[:1] if node.op == "If" and not is_nested else node.inputs


def values_of(
    interpreter: Interpreter,
    ports: Sequence[Port],
    calls: Sequence[Feeds],
    continues: Sequence[bool],
    writes: Sequence[StateWrite] = (),
) -> list[dict[Port, Array]]:
    """These tensors in each call: as they are fed, or else as the interpreter computes them."""
    found = [{port: feeds[port]() for port in ports if port in feeds} for feeds in calls]
    if missing := [port for port in dict.fromkeys(ports) if port not in calls[0]]:
        if not set(interpreter.graph.cone(missing, calls[0], updates=any(continues)).inputs) <= calls[0].keys():
            raise Unsupported("not every tensor that these are computed from is known")
        for call, port, values in interpreter.run(missing, calls, continues, writes=writes):
            found[call][port] = values
    return found


def _bodies_of(index: int, node: Node, inputs: Sequence[Array]) -> set[BodyPath]:
    found: set[BodyPath] = set()

    def visit(body: int, values: Sequence[Array]) -> None:
        place, graph = BodyPlace(index, body), node.bodies[body].graph
        found.add((place,))
        if not control_nodes(graph):
            raise _Enough
        feeds = {port: value.view for port, value in zip(graph.inputs.values(), values, strict=True)}
        found.update((place, *path) for path in bodies_run(graph, range(len(graph.nodes)), [feeds]))

    _follow(node, inputs, visit)
    return found


def _follow(node: Node, inputs: Sequence[Array], visit: Callable[[int, Sequence[Array]], None]) -> None:
    """Run a node, and show `visit` each run of a body before it is computed."""

    def evaluate(graph: Graph, values: Sequence[Array]) -> list[Array]:
        visit([body.graph for body in node.bodies].index(graph), values)
        results = through(graph, list[Array | Weight](values), Interpreter(graph).step)
        return [weights.whole(result) for result in results]

    with contextlib.suppress(_Enough, Unsupported), as_unsupported(node):
        Control(evaluate).run(node, inputs)
