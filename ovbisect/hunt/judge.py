"""Judge: is a segment's own error what rounding explains, or a fault?"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Literal

import numpy as np

from ovbisect.hunt.compression import is_quantised
from ovbisect.hunt.reference import Reference
from ovbisect.interpreter.noise import Noise, Simulation
from ovbisect.interpreter.registry import Unsupported
from ovbisect.interpreter.run import run
from ovbisect.model.graph import Graph, Port
from ovbisect.model.probe import Executed, Record, Tensors, Unrunnable
from ovbisect.model.segments import Segment
from ovbisect.numerics import tolerances
from ovbisect.numerics.metrics import Error, is_blank, measure
from ovbisect.numerics.rounding import Array, lossiest
from ovbisect.numerics.tolerances import Tolerance
from ovbisect.results import Status
from ovbisect.runtimes.pool import Pool

Excuse = Literal["tie", "sensitive", "compressed", "quantised", "saturation", "reference"]
_NUDGED_RUNS = 3
_INT32 = np.iinfo(np.int32)


@dataclass(frozen=True)
class Judgement:
    status: Status
    error: Error | None = None
    tolerance: Tolerance | None = None
    excuse: Excuse | None = None
    """Why an error above the floor is no fault."""
    nodes: tuple[int, ...] = ()
    """Those that the excuse rests on."""
    unexplained: Error | None = None
    """What is left of a faulty segment's error after ties."""
    graph_agrees: bool | None = None
    """Whether `numpy`, on OpenVINO's graph, sides with the target; None if it can't run the segment."""
    reason: str = ""
    """Why the segment is unchecked."""


@dataclass(frozen=True)
class Judge:
    pool: Pool
    graph: Graph
    reference: Reference
    pins: Tensors
    precision: str = "f32"
    unrounded: frozenset[int] = frozenset()
    constants: Tensors = field(default_factory=dict)
    """Other values for constants, which both sides were given."""

    def for_run(self, record: Record) -> "Judge":
        """The judge of tensors from this run, which tells the precision and the fusions."""
        return replace(self, precision=record.precision, unrounded=_inner_quantisers(self.graph, record.executed))

    def precision_of(self, segment: Segment) -> str:
        ports = (*segment.inputs, *(Port(index) for index in segment.nodes if index not in self.graph.fixed))
        return lossiest([self.precision, *(self.graph.tensor(port).element for port in ports)])

    def judge(self, segment: Segment, feeds: Tensors, actual: Array, expected: Array) -> Judgement:
        """`feeds` holds the segment's inputs, as both sides got them."""
        precision = self.precision_of(segment)
        expected = self._without_open_ends(segment.output, actual, expected)
        error, floor = measure(actual, expected, precision), tolerances.floor(precision)
        if floor.admits(error):
            idle = segment.output in self.pins or (is_blank(expected) and self._reads_values(segment))
            return Judgement("not exercised" if idle else "healthy", error, floor)
        if error.same_shape and self._adds_quantisers(segment, feeds):
            return Judgement("healthy", error, None, "quantised", segment.nodes)
        try:
            judgement = self._by_simulation(segment, feeds, actual, expected, Judgement("faulty", error, floor))
        except Unsupported:
            tolerance = floor.widened(self._noise_of_reference(segment, feeds, expected))
            healthy = tolerance.admits(measure(actual, expected, precision, median=True))
            excused = Judgement("healthy", error, tolerance, "sensitive", segment.nodes)
            judgement = excused if healthy else Judgement("faulty", error, tolerance)
        if judgement.status == "faulty" and judgement.graph_agrees is not False:
            return self._with_second_opinion(segment, feeds, actual, judgement)
        return judgement

    def _by_simulation(
        self, segment: Segment, feeds: Tensors, actual: Array, expected: Array, faulty: Judgement
    ) -> Judgement:
        precision = self.precision_of(segment)
        loaders = {
            port: tensor.load for port, tensor in {**self.constants, **{p: feeds[p] for p in segment.inputs}}.items()
        }
        pins = {port: pattern.load() for port, pattern in self.pins.items()}
        simulation = Simulation(self.graph, precision, pins, compressed=self.reference.compressed)
        noise = simulation.size(segment.output, loaders)
        tolerance = tolerances.floor(precision).widened(noise.level)

        def residual(first: Array, second: Array, slack: Array | None) -> Error:
            excused = slack if slack is not None and slack.shape == first.shape else None
            return measure(first, second, precision, excused, median=True)

        def agree(first: Array, second: Array, slack: Array | None = None) -> bool:
            return tolerance.admits(residual(first, second, slack))

        def healthy(excuse: Excuse, nodes: Sequence[int]) -> Judgement:
            return Judgement("healthy", faulty.error, tolerance, excuse, tuple(nodes) or (segment.output.node,))

        if agree(actual, expected):
            is_compressed = not self.reference.compressed.isdisjoint(segment.nodes)
            return healthy("compressed" if is_compressed else "sensitive", noise.amplifiers)
        if agree(actual, expected, noise.slack):
            return healthy("tie", noise.ties)
        residuals = [residual(actual, expected, noise.slack)]
        if (inner := self.unrounded.intersection(segment.nodes)) and noise.exact.shape == expected.shape:
            fused = replace(simulation, unrounded=inner).size(segment.output, loaders)
            if agree(actual, fused.exact, fused.slack) and agree(expected, noise.exact, noise.slack):
                return healthy("tie", (*sorted(inner), *fused.ties))
            residuals.append(residual(actual, fused.exact, fused.slack))
        # The model's own types can overflow, or settle a tie that fixes a shape, where float64 doesn't.
        ((_, declared),) = run(self.graph, [segment.output], loaders, pins, as_declared=True)
        if _side_with_either(actual, expected, noise, declared, agree):
            return healthy("sensitive", _first_to_differ(self.graph, segment, loaders, pins, precision))
        unexplained = min(residuals, key=lambda error: error.size)
        return replace(
            faulty, tolerance=tolerance, unexplained=unexplained, graph_agrees=agree(actual, noise.exact, noise.slack)
        )

    def _noise_of_reference(self, segment: Segment, feeds: Tensors, expected: Array) -> Error:
        """Without the interpreter, size the noise by shaking the reference's inputs."""
        sigma, errors = tolerances.op_noise(self.precision_of(segment)), [Error()]
        floats = {port: feeds[port].load() for port in segment.inputs if feeds[port].element.startswith("f")}
        for seed in range(_NUDGED_RUNS if floats else 0):
            random = np.random.default_rng(seed)
            shaken = {
                port: self.pool.store(np.asarray(x * (1 + sigma * random.standard_normal(x.shape))).astype(x.dtype))
                for port, x in floats.items()
            }
            answer = self.reference.compute([segment.output], {**feeds, **shaken}, "a segment with shaken inputs")
            if not isinstance(answer, Unrunnable) and answer[segment.output].shape == expected.shape:
                errors.append(measure(answer[segment.output].load(), expected, median=True))
        return Error(*(max(getattr(error, name) for error in errors) for name in ("rel_l2", "peak", "median")))

    def _with_second_opinion(self, segment: Segment, feeds: Tensors, actual: Array, faulty: Judgement) -> Judgement:
        second = self.reference.second_opinion()
        answer = second.compute([segment.output], feeds, "a second opinion") if second else None
        if answer is None or isinstance(answer, Unrunnable) or faulty.tolerance is None:
            return faulty
        if faulty.tolerance.admits(measure(actual, answer[segment.output].load(), self.precision_of(segment))):
            return replace(faulty, status="healthy", excuse="reference", nodes=segment.nodes)
        return faulty

    def _adds_quantisers(self, segment: Segment, feeds: Tensors) -> bool:
        if self.reference.other_file is None or not is_quantised(self.graph, segment.nodes):
            return False
        return not is_quantised(self.reference.runtime.graph, self.reference.cone([segment.output], feeds).nodes)

    def _reads_values(self, segment: Segment) -> bool:
        """False where one repeated value is all that the segment can give, as for a tensor of ones."""
        nodes = (self.graph.nodes[index] for index in segment.nodes)
        return not segment.nodes or any(
            node.op != "ShapeOf" and set(node.inputs) & set(segment.inputs) for node in nodes
        )

    def _without_open_ends(self, port: Port, actual: Array, expected: Array) -> Array:
        """Inside a model, the largest i64 means "to the end", and still does when a device holds it in 32 bits."""
        if expected.dtype != np.int64 or actual.shape != expected.shape or port in self.graph.outputs.values():
            return expected
        open_end = ((expected > 2**62) & (actual == _INT32.max)) | ((expected < -(2**62)) & (actual == _INT32.min))
        return np.where(open_end, actual, expected)


def _inner_quantisers(graph: Graph, executed: Sequence[Executed]) -> frozenset[int]:
    """A kernel that ends in a quantiser may only clamp at the earlier ones fused into it."""
    fused = ([index for index in node.nodes if graph.nodes[index].op == "FakeQuantize"] for node in executed)
    return frozenset(index for quantisers in fused for index in quantisers[:-1])


def _side_with_either(
    actual: Array, expected: Array, noise: Noise, declared: Array, agree: Callable[[Array, Array, Array | None], bool]
) -> bool:
    """Whether each side gives the exact result or the one in the declared types, element by element if need be."""
    if declared.shape != noise.exact.shape:
        return all(agree(side, noise.exact, noise.slack) or agree(side, declared, None) for side in (actual, expected))
    if not actual.shape == expected.shape == declared.shape:
        return False
    overflows = np.isfinite(declared) != np.isfinite(noise.exact)
    for side in (actual, expected):
        as_declared = (side == declared) | (np.isnan(side) & np.isnan(declared))
        nearest = np.where(overflows & as_declared, declared, noise.exact)
        if not agree(side, nearest, noise.slack) and not agree(side, declared, noise.slack):
            return False
    return True


def _first_to_differ(
    graph: Graph,
    segment: Segment,
    loaders: Mapping[Port, Callable[[], Array]],
    pins: Mapping[Port, Array],
    precision: str,
) -> list[int]:
    ports = [Port(index) for index in segment.nodes if index not in graph.fixed]
    both = zip(run(graph, ports, loaders, pins), run(graph, ports, loaders, pins, as_declared=True), strict=True)
    floor = tolerances.floor(precision)
    return next(([port.node] for (port, exact), (_, own) in both if not floor.admits(measure(own, exact))), [])
