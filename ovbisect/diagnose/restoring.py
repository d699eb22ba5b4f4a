"""How to take single quantisers out of a model, and give single layers their float weights back."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from ovbisect.interpreter.run import lacks, run
from ovbisect.model.graph import Graph, Layer, Port
from ovbisect.model.probe import Changes
from ovbisect.model.quantisation import STATIC_QUANTISERS, are_compressed_weights
from ovbisect.runtimes.variation import Variation
from ovbisect.subject.subject import Subject


class Restoration(NamedTuple):
    layer: Layer
    variation: Variation
    readers: tuple[int, ...]
    """The nodes that then compute on floats."""


def without_quantisers(graph: Graph) -> Iterator[Restoration]:
    """One for each quantiser of an activation."""

    def quantises(index: int) -> bool:
        return graph.nodes[index].layer.op in STATIC_QUANTISERS and index not in graph.constant_nodes

    for index in filter(quantises, range(len(graph.nodes))):
        start = end = Port(index)
        readers = tuple(user for user in graph.consumers[end] if graph.nodes[user].layer != graph.nodes[index].layer)
        is_last = graph.nodes[index].layer.op != "QuantizeLinear" and (readers or end in graph.outputs.values())
        if not is_last or graph.nodes[index].op in ("Result", "Parameter"):
            continue
        while quantises(start.node) and graph.nodes[start.node].inputs:
            layer, start = graph.nodes[start.node].layer, graph.nodes[start.node].inputs[0]
            if layer.op != "DequantizeLinear" and graph.nodes[start.node].layer != layer:
                break
        if layer.op != "DequantizeLinear" and graph.tensor(start).element == graph.tensor(end).element:
            changes = Changes(shortcuts=((start, end),))
            yield Restoration(layer, Variation(changes=changes, description=f"no quantiser {layer.name}"), readers)


def with_float_weights(subject: Subject, original: Graph) -> Iterator[Restoration]:
    """One for each layer with compressed weights that the float model has too, under the same name."""
    graph = subject.graph
    theirs = {(node.layer.name, node.op): node for node in original.nodes if len(node.inputs) > 1}
    for index, node in enumerate(graph.nodes):
        twin = theirs.get((node.layer.name, node.op))
        if twin is None or index in graph.constant_nodes or node.layer.op in STATIC_QUANTISERS:
            continue
        constants = {}
        for ours, source in zip(node.inputs, twin.inputs, strict=False):
            is_alike = graph.tensor(ours)[:2] == original.tensor(source)[:2] and graph.tensor(ours).element == "f32"
            if is_alike and are_compressed_weights(graph, [ours]) and _is_a_known_constant(original, source):
                ((_, values),) = run(original, [source], {})
                constants[ours] = subject.pool.store(np.asarray(values, np.float32))
        if constants:
            variation = Variation(constants=constants, description=f"float weights in {node.layer.name}")
            yield Restoration(node.layer, variation, (index,))


def _is_a_known_constant(graph: Graph, port: Port) -> bool:
    return port.node in graph.constant_nodes and not any(lacks(graph.nodes[at]) for at in graph.cone([port]).nodes)
