"""int8 on a CPU without VNNI: pairs of products are added in 16 bits, and large ones saturate."""

import contextlib
from collections.abc import Collection, Sequence

import numpy as np

from ovbisect.check.check import Check
from ovbisect.interpreter.registry import Unsupported
from ovbisect.interpreter.run import run
from ovbisect.model import elements
from ovbisect.model.graph import Graph, Port
from ovbisect.model.segments import Segment
from ovbisect.numerics.rounding import Array
from ovbisect.runtimes.variation import Variation

_REARRANGES = ("Reshape", "Transpose", "Convert", "Squeeze", "Unsqueeze")


def runs_in_int8(check: Check, segment: Segment) -> bool:
    """A kernel may go by the name of its bias alone, so any node of the segment counts."""
    kernels = [kernel for kernel in check.baseline.record.executed if kernel.precision in ("u8", "i8")]
    return any(not set(kernel.nodes).isdisjoint(segment.nodes) for kernel in kernels)


def seven_bit_weights(check: Check, products: Collection[int]) -> Variation | None:
    """Two products with such weights fit 16 bits, while any other fault remains."""
    graph, constants = check.graph, {}
    for index in sorted(products):
        with contextlib.suppress(Unsupported):
            for port, values in _halved(graph, graph.nodes[index].inputs[1]).items():
                constants[port] = check.subject.pool.store(values.astype(elements.CARRIED[graph.tensor(port).element]))
    return Variation(constants=constants, description="7-bit weights") if constants else None


def _halved(graph: Graph, weights: Port) -> dict[Port, Array]:
    """New values for the constants behind these weights: half the codes, at twice the scale."""

    def value(port: Port) -> Array:
        ((_, array),) = run(graph, [port], {})
        return array

    def source(port: Port, through: Sequence[str]) -> Port:
        while graph.nodes[port.node].op in through:
            port = graph.nodes[port.node].inputs[0]
        return port

    port = source(weights, _REARRANGES)
    node = graph.nodes[port.node]
    if port.node not in graph.constant_nodes:
        return {}
    if node.op == "Multiply":
        centred, scale = node.inputs
        codes = source(centred, ("Subtract", "Convert"))
        return {codes: value(codes) - value(centred) + np.trunc(value(centred) / 2), scale: 2 * value(scale)}
    if node.op == "FakeQuantize":
        return {limit: 2 * value(limit) for limit in node.inputs[1:]}
    return {}
