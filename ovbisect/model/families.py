"""Which family of ops a node belongs to, as far as a device's arithmetic goes."""

from collections.abc import Iterable

from ovbisect.model import elements
from ovbisect.model.graph import Graph
from ovbisect.model.paging import PAGED_ATTENTION
from ovbisect.model.quantisation import are_compressed_weights
from ovbisect.model.weights import stored_type
from ovbisect.numerics.arithmetic import Family

_ATTENTION = ("ScaledDotProductAttention", PAGED_ATTENTION)
_CONVOLUTIONS: dict[str, Family] = {
    "Convolution": "convolutions",
    "GroupConvolution": "grouped convolutions",
    "ConvolutionBackpropData": "transposed convolutions",
    "GroupConvolutionBackpropData": "grouped transposed convolutions",
}
# OpenVINO computes an Einsum as matrix products.
_MATRIX_PRODUCTS = ("MatMul", "Einsum")


def is_a_product(graph: Graph, index: int) -> bool:
    """Whether the node is a matrix product or a convolution of any kind. Attention is not counted."""
    node = graph.nodes[index]
    return node.op in _CONVOLUTIONS or (node.op in _MATRIX_PRODUCTS and len(node.inputs) > 1)


def family_of(graph: Graph, index: int) -> Family:
    """Returns the family of a node. What is constant is folded before a device sees it, and so is no product."""
    node = graph.nodes[index]
    if index in graph.constant_nodes or not (node.op in _ATTENTION or is_a_product(graph, index)):
        return "other ops"
    if not elements.is_float(node.outputs[0].element):
        return "other ops"
    if node.op in _ATTENTION:
        return "attention"
    if node.op in _CONVOLUTIONS:
        return _CONVOLUTIONS[node.op]
    weights = node.inputs[1]
    if weights.node not in graph.constant_nodes:
        return "products of activations"
    if not are_compressed_weights(graph, [weights]):
        return "products with weights"
    element, bits = stored_type(graph, weights)
    if bits is not None and elements.bits_of(element) < 8:
        return "products with 4-bit weights"
    return "products with 8-bit weights"


def families_in(graph: Graph, among: Iterable[int] | None = None) -> set[Family]:
    """Returns the families of these nodes, and of those in their bodies."""
    found: set[Family] = set()
    for index in range(len(graph.nodes)) if among is None else among:
        found.add(family_of(graph, index))
        for body in graph.nodes[index].bodies:
            found |= families_in(body.graph)
    return found
