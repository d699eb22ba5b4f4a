"""A quantised model's layers, ranked by what they cost against its float original. No device has a part in this."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

from ovbisect.check.accounts import OutputLoss
from ovbisect.check.check import Check
from ovbisect.check.files import as_declared
from ovbisect.model import elements
from ovbisect.model.calls import Calls, Tensors
from ovbisect.model.graph import Graph, Layer, Port
from ovbisect.model.naming import layer_names
from ovbisect.model.outputs import Outputs, errors_between, of_calls, worst
from ovbisect.model.probe import Unrunnable
from ovbisect.model.quantisation import STATIC_QUANTISERS, are_compressed_weights, is_quantised
from ovbisect.model.segments import Segment, split
from ovbisect.model.stored import Stored
from ovbisect.numerics.metrics import measure
from ovbisect.numerics.statistics import sqnr_db
from ovbisect.results import LayerLoss
from ovbisect.subject.memory import windows
from ovbisect.subject.reference import Reference
from ovbisect.subject.subject import Subject

# Each costs a run of the float model.
_MOST_TRACED = 10
# Three runs, each in up to 64 bits.
_BYTES_PER_ELEMENT = 24


def rank_losses(checks: Sequence[Check]) -> list[LayerLoss]:
    """The worst first. The ranking holds for every device; it is empty unless the other file is a float original."""
    for check in checks:
        for sweep in check.sweeps:
            if "quantised" in sweep.excuses:
                check.subject.options.progress("Ranking the losses", 0, 0)
                sample = check.calls.plus(check.baseline.borrowed_values)[0]
                expected = check.baseline.expected_by(sweep.reference)
                return _Ranking(check.subject, sweep.reference, sample, expected and of_calls(expected, [0])).ranked()
    return []


def layers_of_loss(graph: Graph, loss: OutputLoss, ranking: Sequence[LayerLoss]) -> tuple[Layer, ...]:
    """Those to name for a loss. For a model's own quantisation: the worst part's main layer, then its quantisers."""
    if not loss.is_of_quantisers or not ranking:
        return loss.layers
    part = ranking[0]
    layers = dict.fromkeys(node.layer for node in graph.nodes if node.layer.name in part.nodes and not node.is_source)
    main = [layer for layer in layers if layer.name == part.name]
    return (*main, *(layer for layer in layers if layer not in main and layer.op in STATIC_QUANTISERS))


class _Measured(NamedTuple):
    loss: LayerLoss
    port: Port
    own: Stored | None
    """The part's result from the float model's tensors."""


@dataclass(frozen=True)
class _Ranking:
    """A *part* is a layer with compressed weights, an activation's quantiser, or the one up to the other."""

    subject: Subject
    original: Reference
    sample: Tensors
    """One call, on a fresh state."""
    expected: Outputs | None
    """The float model's outputs."""

    def ranked(self) -> list[LayerLoss]:
        """Empty if a reference can't run its file."""
        measured: list[_Measured] = []
        for window in self._windows():
            if (fresh := self._measure(window)) is None:
                return []
            measured = sorted([*measured, *fresh], key=lambda each: each.loss.own_sqnr_db)
            measured[_MOST_TRACED:] = [each._replace(own=None) for each in measured[_MOST_TRACED:]]
        # A layer's own noise doesn't say how much of it reaches the outputs.
        losses = [self._traced(each) for each in measured]
        return sorted(losses, key=lambda loss: -(loss.output_error or 0))

    @cached_property
    def _twins(self) -> dict[Port, Port]:
        """Where parts end, and for each end the tensor whose float value it stands for."""
        graph, own = self.subject.graph, self.subject.same_file_reference
        paired = set(filter(self._is_a_shared_float, graph.consumers))
        twins = {port: port for port in paired}
        for port in graph.consumers.keys() - paired:
            if (
                _ends_a_quantiser(graph, port)
                and own.pairs(port)
                and (source := _quantised_input(graph, port)) in paired
            ):
                twins[port] = source
        # A quantiser's range may stand in for the Relu before it, so what leads only to one is no end.
        leading: set[Port] = set()
        for port in sorted(graph.consumers.keys() - graph.outputs.values(), reverse=True):
            users = graph.consumers[port]
            if len(users) != 1 or _has_compressed_weights(graph, users[0]) or _ends_a_quantiser(graph, port):
                continue
            after = Port(users[0])
            if after in leading or (_ends_a_quantiser(graph, after) and after in twins):
                leading.add(port)
        return {port: twin for port, twin in twins.items() if port not in leading or port in self.sample}

    def _is_a_shared_float(self, port: Port) -> bool:
        graph, element = self.subject.graph, self.subject.graph.tensor(port).element
        if port.node in graph.constant_nodes or element not in elements.CARRIED or not elements.is_float(element):
            return False
        return self.original.pairs(port) and self.subject.same_file_reference.pairs(port)

    def _windows(self) -> list[list[Segment]]:
        subject, graph = self.subject, self.subject.graph
        parts = [part for part in split(graph, self._twins) if is_quantised(graph, part.nodes)]
        counts = subject.frontend.element_counts(subject.model, self.sample)
        largest = max(counts.values(), default=0)
        sizes = {port: _BYTES_PER_ELEMENT * counts.get(port, largest) for port in graph.consumers}
        planned = windows(parts, lambda part: (part.output, *part.inputs), sizes, subject.options.memory_limit)
        return [window.items for window in planned]

    def _measure(self, parts: Sequence[Segment]) -> list[_Measured] | None:
        subject, graph, twins = self.subject, self.subject.graph, self._twins
        quantised = subject.same_file_reference
        ends = [part.output for part in parts]
        needed = {port for port in (*ends, *quantised.cone(ends, twins).inputs) if port not in self.sample}
        wanted = sorted({twins[port] for port in needed} - self.sample.keys())
        running = quantised.start(ends, Calls.of(self.sample), "the quantised model's tensors")
        floats = self.original.compute(wanted, self.sample, "the float model's tensors")
        accumulated = running()
        if isinstance(floats, Unrunnable) or isinstance(accumulated, Unrunnable):
            return None
        known = {**self.sample, **floats}
        exact = as_declared(subject.pool, graph, {port: known[twins[port]] for port in needed})
        own = quantised.compute(ends, {**self.sample, **exact}, "each quantised part, from the float tensors")
        if isinstance(own, Unrunnable):
            return None
        found = []
        for part in parts:
            port, expected = part.output, exact[part.output].load()
            own_sqnr = sqnr_db(measure(own[port].load(), expected).size)
            accumulated_sqnr = sqnr_db(measure(accumulated.last[port].load(), expected).size)
            main = _main_layer(graph, part)
            loss = LayerLoss(main.name, main.op, layer_names(graph, part.nodes), own_sqnr, accumulated_sqnr)
            found.append(_Measured(loss, port, own[port]))
        return found

    def _traced(self, measured: _Measured) -> LayerLoss:
        if measured.own is None or self.expected is None or self.subject.options.locate_only:
            return measured.loss
        graft = as_declared(self.subject.pool, self.subject.graph, {self._twins[measured.port]: measured.own})
        grafted = self.original.start_whole(
            Calls.of({**self.sample, **graft}), "the float model, with one part's loss"
        )()
        if isinstance(grafted, Unrunnable):
            return measured.loss
        return replace(measured.loss, output_error=worst(errors_between(grafted, self.expected, "f32")))


def _ends_a_quantiser(graph: Graph, port: Port) -> bool:
    layer = graph.nodes[port.node].layer
    is_last = all(graph.nodes[user].layer != layer for user in graph.consumers[port])
    return (
        layer.op in STATIC_QUANTISERS
        and layer.op != "QuantizeLinear"
        and port.node not in graph.constant_nodes
        and is_last
    )


def _quantised_input(graph: Graph, port: Port) -> Port:
    while not (node := graph.nodes[port.node]).is_source and node.layer.op in STATIC_QUANTISERS:
        port = node.inputs[0]
    return port


def _has_compressed_weights(graph: Graph, index: int) -> bool:
    node = graph.nodes[index]
    computes = index not in graph.constant_nodes and node.layer.op not in STATIC_QUANTISERS
    return computes and are_compressed_weights(graph, node.inputs)


def _main_layer(graph: Graph, part: Segment) -> Layer:
    weighted = (index for index in part.nodes if _has_compressed_weights(graph, index))
    return graph.nodes[next(weighted, part.output.node)].layer
