"""Where a device's lossy features act: dynamic quantisation, and a coarse KV cache. No graph shows them."""

from collections.abc import Callable

from ovbisect.model.graph import Graph, Port
from ovbisect.model.paging import PAGED_ATTENTION
from ovbisect.model.probe import Record
from ovbisect.model.quantisation import are_compressed_weights
from ovbisect.model.segments import Segment
from ovbisect.results import Excuse
from ovbisect.runtimes.runtime import Runtime

_PRODUCTS = ("ScaledDotProductAttention", PAGED_ATTENTION, "MatMul")


def _products_with_compressed_weights(graph: Graph, segment: Segment) -> tuple[int, ...]:
    products = [index for index in segment.nodes if graph.nodes[index].op == "MatMul"]
    return tuple(index for index in products if are_compressed_weights(graph, graph.nodes[index].inputs[1:]))


def _products_that_read_a_state(graph: Graph, segment: Segment) -> tuple[int, ...]:
    after = {port.node for port in graph.states(segment.nodes)}
    for index in segment.nodes:
        if any(port.node in after for port in graph.nodes[index].inputs):
            after.add(index)
    products = [index for index in segment.nodes if graph.nodes[index].op in _PRODUCTS]
    return tuple(index for index in products if index in after)


ACTS_AT: dict[Excuse, Callable[[Graph, Segment], tuple[int, ...]]] = {
    "cache": _products_that_read_a_state,
    "dynamic": _products_with_compressed_weights,
}
"""For each feature, the function that finds its nodes in a segment."""


def switched_on(target: Runtime, record: Record) -> list[Excuse]:
    return [feature for feature in ACTS_AT if target.backend.switch_off(feature, target, record)]


def may_be_at_work(target: Runtime, record: Record) -> bool:
    """Whether this run had one of the features switched on, and the model a node at which it acts."""
    everything = Segment(Port(0), tuple(range(len(target.graph.nodes))), ())
    return any(ACTS_AT[feature](target.graph, everything) for feature in switched_on(target, record))
