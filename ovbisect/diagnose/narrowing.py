"""Devices compute i64 and f64 in 32 bits."""

from collections.abc import Callable
from functools import partial

import numpy as np

from ovbisect.check.reference_judge import ReferenceJudge
from ovbisect.check.segment_results import SegmentResult
from ovbisect.interpreter.registry import Flow, Unsupported, traits_of
from ovbisect.interpreter.run import run
from ovbisect.judge import ratios, tolerances
from ovbisect.model.graph import Graph, Port
from ovbisect.numerics.metrics import measure
from ovbisect.numerics.rounding import FORMATS, Array, round_to

_NARROW = {"i64": np.int32, "u64": np.int32, "u32": np.int32}
_LARGEST = FORMATS["f32"].largest


def narrowing(judge: ReferenceJudge, result: SegmentResult) -> str | None:
    """The evidence, if the segment needs more than 32 bits for a value that a device holds in 32."""
    graph, segment = judge.graph, result.segment
    written = [port for index in segment.nodes for port in graph.ports(index)]
    ports = [port for port in (*segment.inputs, *written) if _is_wide_data(graph, port)]
    if not ports:
        return None
    feeds = {port: tensor.load for port, tensor in judge.given(segment, result.tensors).items()}
    values = {port: feeds[port]() for port in ports if port in feeds}
    try:
        values |= run(graph, [port for port in ports if port not in feeds], feeds)
    except Unsupported:
        return None
    for port, array in values.items():
        element = graph.tensor(port).element
        if element in _NARROW and array.size and (beyond := _beyond_32_bits(array)) is not None:
            return f"the device computes {element} in 32 bits, and {graph.nodes[port.node].layer.name} needs {beyond}"
    doubles = [array for port, array in values.items() if graph.tensor(port).element == "f64"]
    if doubles and _f32_loses_as_much(judge, result):
        return "the device computes f64 in 32 bits, and the float64 interpreter loses as much when it rounds to them"
    if any((np.abs(array) > _LARGEST).any() for array in doubles) and _clamping_explains(judge, result):
        return f"the device computes f64 in 32 bits, and clamps Inf and other large values to {_LARGEST:.1e}"
    return None


def _is_wide_data(graph: Graph, port: Port) -> bool:
    """Bounds and indices don't count: a Slice to the largest i64 means the same in 32 bits."""
    if graph.tensor(port).element not in (*_NARROW, "f64"):
        return False
    if port.node not in graph.constant_nodes:
        return True
    for index in graph.consumers[port]:
        node = graph.nodes[index]
        op = traits_of(node)
        computes = op is not None and op.flow is not Flow.MOVES
        if computes or node.inputs[0] == port or node.op == "Concat":
            return True
    return False


def _beyond_32_bits(values: Array) -> int | None:
    limits = np.iinfo(np.int32)
    for extreme in (int(values.max()), int(values.min())):
        if not limits.min <= extreme <= limits.max:
            return extreme
    return None


def _f32_loses_as_much(judge: ReferenceJudge, result: SegmentResult) -> bool:
    segment, error = result.segment, result.judgement.error
    exact = {port: tensor.load for port, tensor in judge.given(segment, result.tensors).items()}
    doubles = [port for port in exact if result.tensors[port].element == "f64"]
    narrow: dict[Port, Callable[[], Array]] = {
        **exact,
        **{port: partial(round_to, exact[port](), "f32") for port in doubles},
    }
    ((_, wide_result),) = run(judge.graph, [segment.output], exact)
    ((_, narrow_result),) = run(judge.graph, [segment.output], narrow, as_declared=True, widest="f32")
    lost = measure(narrow_result, wide_result)
    return (
        error is not None
        and not tolerances.floor("f32").admits(lost)
        and not ratios.is_far_below(lost.size, error.size)
    )


def _clamping_explains(judge: ReferenceJudge, result: SegmentResult) -> bool:
    def clamped(port: Port, values: Array) -> Array:
        return np.clip(values, -_LARGEST, _LARGEST) if judge.graph.tensor(port).element == "f64" else values

    port, given = result.segment.output, judge.given(result.segment, result.tensors)
    ((_, values),) = run(judge.graph, [port], {p: partial(clamped, p, tensor.load()) for p, tensor in given.items()})
    return tolerances.floor("f32").admits(measure(result.tensors[port].load(), clamped(port, values)))
