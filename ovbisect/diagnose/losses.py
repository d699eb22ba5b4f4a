"""A quantised model's layers, ranked by what they cost against its float original. No device has a part in this."""

import math
from collections.abc import Container, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

from ovbisect.check.accounts import OutputLoss
from ovbisect.check.check import Check
from ovbisect.check.files import as_declared
from ovbisect.diagnose.ranking import LARGEST_ERROR, Ranked, rank
from ovbisect.model import elements
from ovbisect.model.calls import Calls, Tensors
from ovbisect.model.graph import Graph, Layer, Port
from ovbisect.model.naming import layer_names
from ovbisect.model.outputs import Outputs, errors_in_parts, of_calls, worst
from ovbisect.model.probe import Unrunnable
from ovbisect.model.quantisation import STATIC_QUANTISERS, are_compressed_weights, is_quantised
from ovbisect.model.segments import Segment, split
from ovbisect.numerics.metrics import measure
from ovbisect.numerics.statistics import sqnr_db
from ovbisect.results import LayerLoss
from ovbisect.subject.memory import windows
from ovbisect.subject.reference import Reference
from ovbisect.subject.subject import Subject

# A round of the ranking tries so many groups of parts, each for about one run of the model.
_GROUPS_IN_A_ROUND = 8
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
                subject = check.subject
                quantised = subject.interpreter() if check.overrules_its_reference else subject.same_file_reference
                expected = expected and of_calls(expected, [0])
                return _Ranking(subject, quantised, sweep.reference, sample, expected).ranked()
    return []


def layers_of_loss(graph: Graph, loss: OutputLoss, ranking: Sequence[LayerLoss]) -> tuple[Layer, ...]:
    """Those to name for a loss. For a model's own quantisation: the worst part's main layer, then its quantisers."""
    if not loss.is_of_quantisers or not ranking or ranking[0].layers > 1:
        return loss.layers
    part = ranking[0]
    layers = dict.fromkeys(node.layer for node in graph.nodes if node.layer.name in part.nodes and not node.is_source)
    main = [layer for layer in layers if layer.name == part.name]
    return (*main, *(layer for layer in layers if layer not in main and layer.op in STATIC_QUANTISERS))


class _Sides(NamedTuple):
    own: Tensors
    exact: Tensors


@dataclass(frozen=True)
class _Ranking:
    """A *part* is a layer with compressed weights, an activation's quantiser, or the one up to the other."""

    subject: Subject
    quantised: Reference
    original: Reference
    sample: Tensors
    """One call, on a fresh state."""
    expected: Outputs | None
    """The float model's outputs."""

    def ranked(self) -> list[LayerLoss]:
        """Empty if a reference can't run its file."""
        losses: dict[Segment, LayerLoss] = {}
        for window in self._windows():
            if (fresh := self._measure(window)) is None:
                return []
            losses |= zip(window, fresh, strict=True)
        # A part's own noise doesn't say how much of it reaches the outputs, so it only breaks ties.
        by_effect = {each.item: each for each in self._by_effect(list(losses))}
        for part, effect in by_effect.items():
            if effect.is_measured:
                losses[part] = replace(losses[part], output_error=effect.error)

        def place(part: Segment) -> tuple[float, float]:
            return -by_effect[part].error if by_effect else 0.0, losses[part].own_sqnr_db

        return [losses[part] for part in sorted(losses, key=place)]

    def _by_effect(self, parts: Sequence[Segment]) -> list[Ranked[Segment]]:
        if self.subject.options.locate_only:
            return []

        def errors_of(groups: Sequence[Sequence[Segment]]) -> list[float] | None:
            errors = [error for group in groups if (error := self._output_error(group)) is not None]
            return errors if len(errors) == len(groups) else None

        # Later rounds split a group in four. So many lead to the worst parts, and one more to the runners-up.
        enough = 2 + math.log(max(len(parts) / _GROUPS_IN_A_ROUND, 1), 4)
        return rank(parts, errors_of, _GROUPS_IN_A_ROUND, lambda rounds: rounds < enough)

    def _output_error(self, group: Sequence[Segment]) -> float | None:
        """Returns that of the float model in which only these neighbouring parts are quantised."""
        ends = [part.output for part in group]
        after = self.subject.graph.downstream([end.node for end in ends])
        earlier = {port for port in self._twins if port.node not in after}
        sides = self._from_floats(ends, earlier, ())
        if sides is None or self.expected is None:
            return None
        graft = as_declared(self.subject.pool, self.subject.graph, {self._twins[end]: sides.own[end] for end in ends})
        outputs = self.original.start_whole(Calls.of({**self.sample, **graft}), "the float model, partly quantised")()
        if isinstance(outputs, Unrunnable):
            return None
        return min(worst(errors_in_parts(outputs, self.expected, "f32")), LARGEST_ERROR)

    @cached_property
    def _twins(self) -> dict[Port, Port]:
        """Where parts end, and for each end the tensor whose float value it stands for."""
        graph, own = self.subject.graph, self.quantised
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
        return self.original.pairs(port) and self.quantised.pairs(port)

    def _windows(self) -> list[list[Segment]]:
        subject, graph = self.subject, self.subject.graph
        parts = [part for part in split(graph, self._twins) if is_quantised(graph, part.nodes)]
        counts = subject.frontend.element_counts(subject.model, self.sample)
        largest = max(counts.values(), default=0)
        sizes = {port: _BYTES_PER_ELEMENT * counts.get(port, largest) for port in graph.consumers}
        planned = windows(parts, lambda part: (part.output, *part.inputs), sizes, subject.options.memory_limit)
        return [window.items for window in planned]

    def _from_floats(self, ends: Sequence[Port], cuts: Container[Port], also: Sequence[Port]) -> _Sides | None:
        """Computes the ends in the quantised model, from the float model's tensors at the cuts."""
        subject, twins, quantised = self.subject, self._twins, self.quantised
        needed = {port for port in (*also, *quantised.cone(ends, cuts).inputs) if port not in self.sample}
        wanted = sorted({twins[port] for port in needed} - self.sample.keys())
        floats = self.original.compute(wanted, self.sample, "the float model's tensors") if wanted else {}
        if isinstance(floats, Unrunnable):
            return None
        known = {**self.sample, **floats}
        exact = as_declared(subject.pool, subject.graph, {port: known[twins[port]] for port in needed})
        own = quantised.compute(ends, {**self.sample, **exact}, "quantised parts, from the float tensors")
        return None if isinstance(own, Unrunnable) else _Sides(own, exact)

    def _measure(self, parts: Sequence[Segment]) -> list[LayerLoss] | None:
        graph, ends = self.subject.graph, [part.output for part in parts]
        running = self.quantised.start(ends, Calls.of(self.sample), "the quantised model's tensors")
        sides, accumulated = self._from_floats(ends, self._twins, also=ends), running()
        if sides is None or isinstance(accumulated, Unrunnable):
            return None
        found = []
        for part in parts:
            port, expected = part.output, sides.exact[part.output].load()
            own_sqnr = sqnr_db(measure(sides.own[port].load(), expected).size)
            accumulated_sqnr = sqnr_db(measure(accumulated.last[port].load(), expected).size)
            weighted = graph.layers(index for index in part.nodes if _has_compressed_weights(graph, index))
            main, names = weighted[0] if weighted else graph.nodes[port.node].layer, layer_names(graph, part.nodes)
            found.append(LayerLoss(main.name, main.op, names, own_sqnr, accumulated_sqnr, layers=len(weighted) or 1))
        return found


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
