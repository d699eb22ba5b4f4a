"""Running a Graph. Floats are widened to float64; integers stay exact in their own type."""

import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import TypeVar

import numpy as np

from ovbisect.interpreter.registry import OPS, Flow, Op, Unsupported
from ovbisect.model import elements
from ovbisect.model.graph import Graph, Node, Port
from ovbisect.numerics.rounding import FORMATS, Array, round_to

Value = TypeVar("Value")
# A later version of an op may mean something else.
_NEWEST_OPSET = 16


def lacks(node: Node) -> bool:
    """Whether the interpreter can't compute this node."""
    if node.op == "Parameter":
        return False
    if not all(tensor.element in elements.DECODABLE for tensor in node.outputs):
        return True
    if node.op == "Constant":
        return False
    return node.op not in OPS or not 0 < node.version <= _NEWEST_OPSET or not OPS[node.op].supports(node)


def op_of(node: Node) -> Op:
    if lacks(node):
        raise Unsupported(f"the numpy reference lacks {node.op}")
    return OPS[node.op]


def apply(node: Node, inputs: Sequence[Array], **options: bool) -> list[Array]:
    """One node's outputs."""
    op = op_of(node)
    if op.flow not in (Flow.MOVES, Flow.SHAPE):
        inputs = [x.astype(np.float64, copy=False) if x.dtype.kind == "f" else x for x in inputs]
    with np.errstate(all="ignore"), warnings.catch_warnings():
        warnings.simplefilter("ignore", RuntimeWarning)
        try:
            computed = op.compute(node, *inputs, **options)
        except (ValueError, IndexError, KeyError, TypeError, ZeroDivisionError, OverflowError) as error:
            raise Unsupported(f"{node.op} at {node.layer.name}: {error}") from error
        results = computed if isinstance(computed, tuple) else (computed,)
        return [_typed(result, tensor.element) for result, tensor in zip(results, node.outputs, strict=True)]


def _typed(result: Array, element: str) -> Array:
    return np.asarray(result).astype(
        np.float64 if elements.is_float(element) else elements.NATIVE.get(element, np.int8), copy=False
    )


def walk(
    graph: Graph,
    outputs: Sequence[Port],
    cuts: Mapping[Port, object],
    fed: Callable[[Port], Value],
    step: Callable[[int, list[Value]], Sequence[Value]],
) -> Iterator[tuple[Port, Value]]:
    """Visit the nodes between `cuts` and `outputs`, yield each output, and free values after their last use.

    Constants, and what derives from them, are visited only when first needed, which keeps few weights widened at once.
    """
    cone, wanted = graph.cone(outputs, cuts), set(outputs)
    yield from ((port, fed(port)) for port in wanted if graph.nodes[port.node].op == "Parameter")
    order = _late_constants(graph, cone.nodes, cuts)
    last_use = {port: index for index in order for port in graph.nodes[index].inputs}
    live: dict[Port, Value] = {}
    for index in order:
        sources = graph.nodes[index].inputs
        results = step(index, [fed(port) if port in cuts else live[port] for port in sources])
        for port, value in zip(graph.ports(index), results, strict=True):
            if port in wanted:
                yield port, value
            if port in last_use and port not in cuts:
                live[port] = value
        for port in sources:
            if last_use[port] == index:
                live.pop(port, None)


def _late_constants(graph: Graph, nodes: Sequence[int], cuts: Mapping[Port, object]) -> list[int]:
    order: dict[int, None] = {}
    for index in nodes:
        if index not in graph.fixed:
            needed = [port for port in graph.nodes[index].inputs if port.node in graph.fixed and port not in cuts]
            order.update(dict.fromkeys((*graph.cone(needed, cuts).nodes, index)))
    order.update(dict.fromkeys(nodes))
    return list(order)


def run(
    graph: Graph,
    outputs: Sequence[Port],
    feeds: Mapping[Port, Callable[[], Array]],
    pins: Mapping[Port, Array] | None = None,
    nudges: Mapping[Port, Array] | None = None,
    as_declared: bool = False,
    widest: str = "f64",
) -> Iterator[tuple[Port, Array]]:
    """Yield the outputs as they are computed. `as_declared` rounds each result to its type, f64 to `widest`."""

    def finish(port: Port, value: Array) -> Array:
        if pins and port in pins:
            return np.resize(pins[port], value.shape).astype(value.dtype)
        if nudges and port in nudges:
            return value * np.resize(nudges[port], value.shape)
        element = graph.tensor(port).element
        return round_to(value, widest if element == "f64" else element) if as_declared and element in FORMATS else value

    def step(index: int, inputs: list[Array]) -> list[Array]:
        node = graph.nodes[index]
        if node.op == "Constant":
            return [constant(graph, index)]
        return [finish(port, value) for port, value in zip(graph.ports(index), apply(node, inputs), strict=True)]

    return walk(graph, outputs, feeds, lambda port: feeds[port](), step)


def constant(graph: Graph, index: int) -> Array:
    if lacks(graph.nodes[index]):
        raise Unsupported(f"the numpy reference lacks constants of type {graph.nodes[index].outputs[0].element}")
    return graph.constant(index)
