"""The rules of the allowances that one segment's own tensors decide."""

from dataclasses import replace

import numpy as np

from ovbisect.interpreter.quantising import coded_weights, unquantised
from ovbisect.interpreter.registry import Unsupported, known_op
from ovbisect.interpreter.run import run
from ovbisect.judge import thresholds, tolerances
from ovbisect.judge.allowances import Bound
from ovbisect.judge.sides import SegmentSides
from ovbisect.judge.tolerances import Tolerance
from ovbisect.model.graph import Port
from ovbisect.model.quantisation import STATIC_QUANTISERS, is_quantised
from ovbisect.numerics.metrics import Error, measure
from ovbisect.numerics.rounding import Array


def floor(sides: SegmentSides) -> Bound:
    return Bound(sides.floor, sides.error)


def adds_quantisers(sides: SegmentSides) -> bool:
    """Whether the segment is quantised, and its counterpart in the other file is not."""
    if not sides.reference.is_another_model or not is_quantised(sides.graph, sides.segment.nodes):
        return False
    return not sides.reference.has_quantisers(sides.segment.output, sides.feeds)


def quantising(sides: SegmentSides) -> Bound:
    """The bound is a few times what the segment's own steps cost in a simulation, and never over a flat one.

    Quantising may change an integer, such as a label. It never makes a NaN.
    """
    is_whole = sides.reference.is_the_original and sides.segment.output in sides.graph.outputs.values()
    error, nodes = _without_labels(sides.error), sides.segment.nodes
    most = tolerances.OF_QUANTISING_IN_ALL if is_whole else tolerances.OF_QUANTISING
    flat, weights = Bound(tolerances.OF_QUANTISING, error, nodes), coded_weights(sides.graph, nodes)
    # A few runs may all miss the one flip of a label. Where a later output's limit sees that, it is left to that limit.
    if weights is None or not most.admits(error) or not (is_whole or sides.actual.dtype.kind == "f"):
        return flat
    # Between two files, quantisers leave few tensors to pair. The ranking of the losses finds a bad layer among them.
    if not sides.reference.is_the_original and _quantises_activations(sides):
        return flat
    try:
        return _by_its_steps(sides, weights, most)
    except Unsupported:
        return flat


def _quantises_activations(sides: SegmentSides) -> bool:
    computing = set(sides.segment.nodes) - sides.graph.constant_nodes
    return any(sides.graph.nodes[index].op in STATIC_QUANTISERS for index in computing)


def _without_labels(error: Error) -> Error:
    return error if error.lost else replace(error, mismatches=0)


def _by_its_steps(sides: SegmentSides, weights: frozenset[int], most: Tolerance) -> Bound:
    """Each run can only widen the bound, so the runs end as soon as it holds."""
    graph, output, pins = sides.graph, sides.segment.output, sides.simulation.pins
    as_written, error = sides.actual, sides.error
    if not sides.reference.is_the_original:
        # What a device adds to the file's own result is judged against that file.
        ((_, as_written),) = run(graph, [output], sides.loaders, pins)
        error = min(error, measure(as_written, sides.expected), key=lambda each: each.size)
    cost = 0.0
    for seed in range(thresholds.NOISY_RUNS_FOR_A_CLOSE_CALL):
        cost = max(cost, measure(as_written, unquantised(graph, output, sides.loaders, pins, weights, seed)).size)
        tolerance = replace(most, rel_l2=min(most.rel_l2, sides.floor.rel_l2 + thresholds.SCATTER * cost))
        bound = Bound(tolerance, _without_labels(error), sides.segment.nodes)
        if bound.holds:
            break
    return bound


def has_fused_quantisers(sides: SegmentSides) -> bool:
    """The bound is set around the interpreter's result, so the reference must not contradict the interpreter."""
    if sides.fused_noise is None:
        return False
    return sides.reference.is_the_interpreter or (ties_are_not_yet_counted(sides) and sides.is_exact(sides.expected))


def fused_quantisers(sides: SegmentSides) -> Bound | None:
    fused, left = sides.fused_noise, sides.beyond_fusion
    if fused is None or left is None:
        return None
    return Bound(sides.tolerance_for(fused), left, (*sorted(sides.unrounded), *fused.ties), noise=fused)


def has_rounded_weights(sides: SegmentSides) -> bool:
    return sides.noise is not None and not sides.reference.compressed.isdisjoint(sides.segment.nodes)


def noise(sides: SegmentSides) -> Bound:
    nodes = sides.segment.nodes if sides.noise is None else sides.noise.amplifiers
    return Bound(sides.tolerance, sides.difference(sides.actual, sides.expected), nodes)


def ties_are_not_yet_counted(sides: SegmentSides) -> bool:
    """The bound for quantising holds the ties too. Their worst case, through many quantisers, would admit anything."""
    return not (sides.reference.is_the_original and sides.actual.dtype.kind == "f" and adds_quantisers(sides))


def ties(sides: SegmentSides) -> Bound | None:
    if sides.noise is None or sides.beyond_finite_ties is None:
        return None
    return Bound(sides.tolerance, sides.beyond_finite_ties, sides.noise.ties)


def undefined(sides: SegmentSides) -> Bound | None:
    """Where the specification allows any value, every value is right. The other elements are held to their noise."""
    noise = sides.noise
    if noise is None or not noise.undefined or noise.slack is None or sides.beyond_ties is None:
        return None
    return Bound(sides.tolerance, sides.beyond_ties, noise.undefined, compares_nothing=_is_all_open(noise.slack))


def any_order(sides: SegmentSides) -> Bound | None:
    """Where the specification allows any order, both sides are sorted."""
    node = sides.graph.nodes[sides.segment.output.node]
    op = known_op(node)
    axis = None if op is None else op.open_order(node)
    if axis is None or sides.noise is None or not sides.error.same_shape:
        return None
    slack = sides.noise.slack
    if slack is not None:
        slack = np.broadcast_to(slack.max(axis, keepdims=True), slack.shape)
    in_order = np.sort(sides.actual, axis), np.sort(sides.expected, axis)
    return Bound(sides.tolerance, sides.difference(*in_order, slack), compares_nothing=_is_all_open(slack))


def _is_all_open(slack: Array | None) -> bool:
    return slack is not None and bool(np.isinf(slack).all())


def open_ties(sides: SegmentSides) -> Bound | None:
    """A tie can pick another branch, or leave an op's domain. The result is then no fault, but shows nothing."""
    if sides.noise is None or sides.beyond_ties is None or sides.beyond_finite_ties is None:
        return None
    if sides.noise.size_is_open and not sides.error.same_shape:
        # Nothing can be compared, so the cap makes the segment unchecked.
        return Bound(sides.tolerance, Error(), sides.noise.ties, sides.error)
    return Bound(sides.tolerance, sides.beyond_ties, sides.noise.ties, sides.beyond_finite_ties)


def declared_types(sides: SegmentSides) -> Bound | None:
    """The model's own types can overflow, or settle a tie that fixes a shape, where float64 doesn't.

    Then each side may give the exact result or the one in those types; where they overflow, element by element.
    """
    if sides.noise is None or (declared := sides.in_declared_types) is None:
        return None
    exact, slack = sides.noise.exact, sides.noise.slack if ties_are_not_yet_counted(sides) else None

    def error_of(side: Array) -> Error:
        nearest = exact
        if side.shape == declared.shape == exact.shape:
            as_declared = (side == declared) | (np.isnan(side) & np.isnan(declared))
            nearest = np.where(as_declared & (np.isfinite(declared) != np.isfinite(exact)), declared, exact)
        error = sides.difference(side, nearest, slack)
        return error if sides.tolerance.admits(error) else sides.difference(side, declared, slack)

    for side in (sides.actual, sides.expected):
        error = error_of(side)
        if not sides.tolerance.admits(error):
            return Bound(sides.tolerance, error)
    return Bound(sides.tolerance, error, _first_changed_by_types(sides))


def _first_changed_by_types(sides: SegmentSides) -> tuple[int, ...]:
    graph, pins, loaders = sides.graph, sides.simulation.pins, sides.loaders
    nodes = graph.cone([sides.segment.output], loaders, updates=False).nodes
    ports = [Port(index) for index in nodes if index not in graph.constant_nodes]
    in_float64, in_own_types = run(graph, ports, loaders, pins), run(graph, ports, loaders, pins, as_declared=True)
    for (port, exact), (_, own) in zip(in_float64, in_own_types, strict=True):
        if not sides.floor.admits(measure(own, exact)):
            return (port.node,)
    return ()


def interpreter_does_not_object(sides: SegmentSides) -> bool:
    return sides.graph_agrees is not False


def second_opinion(sides: SegmentSides) -> Bound | None:
    """The target must agree with a second reference as closely as it should have with the first."""
    answer = sides.reference.second_answer(sides.segment.output, sides.feeds)
    if answer is None:
        return None
    return Bound(sides.tolerance, measure(sides.actual, answer, sides.precision), sides.segment.nodes)
