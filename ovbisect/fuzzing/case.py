"""A generated model with its inputs, and the ways to cut it down."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Literal

from ovbisect.diagnose.region import Region
from ovbisect.interpreter.program import inline, source_node, static_shape
from ovbisect.interpreter.run import Interpreter
from ovbisect.model import elements
from ovbisect.model.calls import Calls
from ovbisect.model.graph import STATE_OPS, Dimension, Graph, Layer, Node, Port, Tensor
from ovbisect.model.probe import tensors_from_json, tensors_to_json
from ovbisect.numerics.rounding import Array

Form = Literal["ir", "onnx"]
Values = Mapping[Port, Array]
ANY_SIZE = Dimension(0, -1)


@dataclass(frozen=True, eq=False)
class Case:
    graph: Graph
    calls: Sequence[Values]
    """The inputs of each call. A model with state has several."""
    form: Form = "ir"
    """The kind of file that the device is given."""

    @cached_property
    def values(self) -> list[dict[Port, Array]]:
        """Every tensor that isn't constant, by call, as the interpreter computes it. Raises Unsupported."""
        graph, found = self.graph, [dict(call) for call in self.calls]
        ports = [port for port in graph.consumers if not graph.nodes[port.node].is_source]
        feeds = [{port: values.copy for port, values in call.items()} for call in self.calls]
        for call, port, values in Interpreter(graph).run(ports, feeds, [call > 0 for call in range(len(feeds))]):
            found[call][port] = values
        return found

    @property
    def computed_nodes(self) -> list[int]:
        """All but the inputs and what is constant."""
        graph = self.graph
        return [at for at, node in enumerate(graph.nodes) if not node.is_source and at not in graph.constant_nodes]

    @property
    def ops(self) -> list[str]:
        return [self.graph.nodes[index].op for index in self.computed_nodes]

    @property
    def is_dynamic(self) -> bool:
        return any(not size.is_static for port in self.calls[0] for size in self.graph.tensor(port).shape or ())

    def with_outputs(self, outputs: Iterable[Port]) -> "Case":
        return part_of(self.graph.nodes, self.calls, list(dict.fromkeys(outputs)), self.form)

    @cached_property
    def region(self) -> Region:
        """All that it computes. A cut can end at any tensor in f32, and can start at one that an input can replace."""
        graph = self.graph
        nodes = frozenset(self.computed_nodes)
        edges = {port for at in nodes for port in graph.ports(at) if graph.tensor(port).element == "f32"}
        edges -= {Port(at) for at in nodes if graph.nodes[at].op in STATE_OPS}
        known = {*self.calls[0], *(port for port in edges if len(graph.nodes[port.node].outputs) == 1)}
        values = [{port: inline(call[port]) for port in known} for call in self.values]
        return Region(graph, nodes, Calls.of(*values), frozenset(edges), frozenset(graph.outputs.values()))

    def cut(self, layers: Collection[Layer]) -> "Case | None":
        """These layers alone, with inputs in place of what they read from others. None if that is no model."""
        if (probe := self.region.cut(layers)) is None:
            return None
        nodes, calls = list(self.graph.nodes), [dict(call) for call in self.calls]
        for port in probe.calls.last.keys() - self.calls[0].keys():
            shape = self.values[0][port].shape
            is_fixed = not self.is_dynamic and all(call[port].shape == shape for call in self.values)
            dimensions = static_shape(shape) if is_fixed else (ANY_SIZE,) * len(shape)
            nodes[port.node] = source_node("Parameter", Tensor("f32", dimensions))
            for call, values in zip(calls, self.values, strict=True):
                call[port] = elements.cast(values[port], "f32")
        return part_of(nodes, calls, probe.outputs, self.form)

    def with_static_shapes(self) -> "Case":
        nodes = list(self.graph.nodes)
        for port, values in self.calls[0].items():
            if all(call[port].shape == values.shape for call in self.calls):
                tensor = self.graph.tensor(port)._replace(shape=static_shape(values.shape))
                nodes[port.node] = replace(nodes[port.node], outputs=(tensor,))
        return replace(self, graph=Graph(nodes, self.graph.inputs, self.graph.outputs))

    def without_state(self) -> list["Case"]:
        """A model in static shapes for each call. What the state holds is an input, and what it gets an output."""
        graph, found = self.graph, []
        updates = [graph.nodes[index].inputs[0] for index in graph.writers.values()]
        outputs = [*graph.outputs.values(), *updates]
        for values in self.values:
            nodes, call = list(graph.nodes), {}
            for index, node in enumerate(graph.nodes):
                port = Port(index)
                if node.op in ("Parameter", "ReadValue"):
                    nodes[index] = source_node(
                        "Parameter", Tensor(node.outputs[0].element, static_shape(values[port].shape))
                    )
                    call[port] = elements.cast(values[port], node.outputs[0].element)
                elif not node.is_source:
                    shapes = (static_shape(values[each].shape) for each in graph.ports(index))
                    tensors = (tensor._replace(shape=shape) for tensor, shape in zip(node.outputs, shapes, strict=True))
                    nodes[index] = replace(node, outputs=tuple(tensors))
            computed = [port for port in dict.fromkeys(outputs) if not nodes[port.node].is_source]
            found.append(part_of(nodes, [call], computed, self.form))
        return [case for case in found if case.graph.outputs]

    def to_json(self) -> dict[str, Any]:
        calls = [tensors_to_json({port: inline(values) for port, values in call.items()}) for call in self.calls]
        return {"graph": self.graph.to_json(), "calls": calls, "form": self.form}

    @staticmethod
    def from_json(fields: Mapping[str, Any]) -> "Case":
        calls = [{port: each.load() for port, each in tensors_from_json(call).items()} for call in fields["calls"]]
        return Case(Graph.from_json(fields["graph"]), calls, fields["form"])


def part_of(nodes: Sequence[Node], calls: Sequence[Values], outputs: Sequence[Port], form: Form) -> Case:
    """The nodes that these outputs need, numbered and named afresh."""
    cone = Graph(list(nodes), {}, {}).cone(outputs)
    return _renumbered(nodes, sorted({*cone.nodes, *(port.node for port in cone.inputs)}), calls, outputs, form)


def _renumbered(
    nodes: Sequence[Node], kept: Collection[int], calls: Sequence[Values], outputs: Sequence[Port], form: Form
) -> Case:
    places = {old: new for new, old in enumerate(kept)}

    def moved(port: Port) -> Port:
        return Port(places[port.node], port.output)

    found = []
    for old, new in places.items():
        node = nodes[old]
        layer = Layer(new, f"{node.op.lower()}_{new}", node.op)
        found.append(replace(node, layer=layer, inputs=tuple(map(moved, node.inputs))))
    inputs = {node.layer.name: Port(at) for at, node in enumerate(found) if node.op == "Parameter"}
    graph = Graph(found, inputs, {f"output{number}": moved(port) for number, port in enumerate(outputs)})
    fed = [{moved(port): values for port, values in call.items() if port.node in places} for call in calls]
    return Case(graph, fed if graph.writers else fed[:1], form)


def side_by_side(cases: Sequence[Case]) -> Case:
    """One model that holds them all, since most of a compile's time is the same for any small model.

    They must be of one form, with equally many calls. Inputs and outputs keep their order.
    """
    nodes: list[Node] = []
    calls: list[dict[Port, Array]] = [{} for _ in cases[0].calls]
    outputs: list[Port] = []
    for number, case in enumerate(cases):
        start = len(nodes)
        for node in case.graph.nodes:
            attributes = dict(node.attributes)
            if "variable_id" in attributes:
                attributes["variable_id"] += f"_of_{number}"
            inputs = tuple(Port(start + port.node, port.output) for port in node.inputs)
            nodes.append(replace(node, inputs=inputs, attributes=attributes))
        outputs += [Port(start + port.node, port.output) for port in case.graph.outputs.values()]
        for joint, call in zip(calls, case.calls, strict=True):
            joint.update({Port(start + port.node): values for port, values in call.items()})
    return _renumbered(nodes, range(len(nodes)), calls, outputs, cases[0].form)
