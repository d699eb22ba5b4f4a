"""Segments: the parts into which taps split a Graph."""

from collections.abc import Collection, Container
from dataclasses import dataclass

from ovbisect.model.graph import Graph, Port


@dataclass(frozen=True)
class Segment:
    """One tensor, and the nodes back to the nearest known tensors. Segments share the nodes that no tap separates."""

    output: Port
    nodes: tuple[int, ...]
    inputs: tuple[Port, ...]


def segment_at(graph: Graph, output: Port, cuts: Container[Port]) -> Segment:
    """A segment holds whole layers, as a reference that runs the user's own ops computes them."""
    cone = graph.cone([output], _OutsideLayer(graph, cuts, output.node))
    return Segment(output, cone.nodes, cone.inputs)


def split(graph: Graph, taps: Collection[Port]) -> list[Segment]:
    """The segment behind each tap, in execution order."""
    cuts = frozenset(taps)
    return [segment_at(graph, port, cuts) for port in sorted(cuts, key=lambda p: (graph.nodes[p.node].layer, p))]


@dataclass(frozen=True)
class _OutsideLayer:
    graph: Graph
    cuts: Container[Port]
    node: int

    def __contains__(self, port: object) -> bool:
        nodes = self.graph.nodes
        return port in self.cuts and nodes[port.node].layer != nodes[self.node].layer  # type: ignore[attr-defined]
