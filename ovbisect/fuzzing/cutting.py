"""Cutting the user's model into small pieces, each with the values that reach it."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from ovbisect.errors import InputError
from ovbisect.fuzzing.case import Case, part_of
from ovbisect.fuzzing.generator.pieces import MOST_ELEMENTS, write_piece
from ovbisect.interpreter.program import source_node, static_shape
from ovbisect.interpreter.run import lacks
from ovbisect.model import elements
from ovbisect.model.calls import Tensors
from ovbisect.model.graph import RANDOM_OPS, STATE_OPS, Cone, Graph, Port, Tensor
from ovbisect.model.probe import Unrunnable
from ovbisect.model.stored import Stored
from ovbisect.subject.generated import workload_from_options
from ovbisect.subject.subject import Subject
from ovbisect.words import in_units

_MOST_PIECES, _MOST_NODES = 200, 6
_MOST_WEIGHT_BYTES = 2**22


def write_pieces(subject: Subject, folder: Path) -> int:
    """Returns how many there are. Of the pieces that have the same ops, only the first is taken."""
    graph, inputs = subject.graph, workload_from_options(subject).calls[0]
    counts = subject.frontend.element_counts(subject.model, inputs)
    distinct: dict[tuple[str, ...], tuple[Port, Cone]] = {}
    for output, cone in _candidates(graph):
        if all(0 < counts.get(port, 1) <= MOST_ELEMENTS for port in (output, *cone.inputs)):
            distinct.setdefault(tuple(graph.nodes[index].op for index in cone.nodes), (output, cone))
    chosen = list(distinct.values())[:: -(-len(distinct) // _MOST_PIECES) or 1]
    if not chosen:
        raise InputError(
            f"{subject.model.path} has no part in f32 with at most {MOST_ELEMENTS:,} elements in a tensor and "
            f"{in_units(_MOST_WEIGHT_BYTES)} of weights. Give smaller inputs with --data-shape."
        )
    cuts = sorted({port for _, cone in chosen for port in cone.inputs} - inputs.keys())
    values = subject.interpreter().compute(cuts, inputs, "the pieces' inputs") if cuts else {}
    if isinstance(values, Unrunnable):
        raise InputError(f"The interpreter {values} Give valid inputs with -i, or leave out the model.")
    graph.fetch_weights()
    for number, (output, cone) in enumerate(chosen):
        write_piece(folder, number, _piece(graph, output, cone, {**inputs, **values}))
    return len(chosen)


def _candidates(graph: Graph) -> Iterator[tuple[Port, Cone]]:
    """Behind each node, the nearest few."""
    for index, node in enumerate(graph.nodes):
        if _can_be_inside(graph, index) and node.outputs[0].element == "f32":
            inside = [index]
            for member in inside:  # it grows meanwhile, breadth first
                sources = dict.fromkeys(port.node for port in graph.nodes[member].inputs)
                inside += [at for at in sources if at not in inside and _can_be_inside(graph, at)]
                del inside[_MOST_NODES:]
            cone = graph.cone([Port(index)], _ports_around(graph, inside))
            if _fits(graph, cone):
                yield Port(index), cone


def _can_be_inside(graph: Graph, index: int) -> bool:
    node = graph.nodes[index]
    is_plain = not (node.is_source or node.bodies or node.op in STATE_OPS | RANDOM_OPS or lacks(node))
    return is_plain and index not in graph.constant_nodes


def _ports_around(graph: Graph, inside: Sequence[int]) -> set[Port]:
    sources = (port for index in inside for port in graph.nodes[index].inputs)
    return {port for port in sources if port.node not in inside and port.node not in graph.constant_nodes}


def _fits(graph: Graph, cone: Cone) -> bool:
    nodes = [graph.nodes[index] for index in cone.nodes]
    can_be_fed = all(graph.tensor(port).element in elements.NATIVE for port in cone.inputs)
    weights = sum(node.value.nbytes for node in nodes if node.value)
    return can_be_fed and weights <= _MOST_WEIGHT_BYTES and not any(map(lacks, nodes))


def _piece(graph: Graph, output: Port, cone: Cone, values: Tensors) -> Case:
    places = {port: Port(at) for at, port in enumerate(cone.inputs)}
    nodes, call = [], {}
    for port in cone.inputs:
        element = graph.tensor(port).element
        nodes.append(source_node("Parameter", Tensor(element, static_shape(values[port].shape))))
        call[places[port]] = elements.cast(values[port].load(), element)
    for index in cone.nodes:
        node = graph.nodes[index]
        value = node.value and Stored(node.value.element, node.value.shape, node.value.raw().tobytes())
        places |= {port: Port(len(nodes), port.output) for port in graph.ports(index)}
        nodes.append(replace(node, inputs=tuple(places[port] for port in node.inputs), value=value))
    return part_of(nodes, [call], [places[output]], "ir")
