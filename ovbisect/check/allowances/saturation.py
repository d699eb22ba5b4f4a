"""int8 on a CPU without VNNI: pairs of products are added in 16 bits, and large ones saturate."""

import contextlib
from collections.abc import Sequence

import numpy as np

from ovbisect.check.allowances.kinds import KnownCause
from ovbisect.check.check import Check
from ovbisect.check.segment_results import SegmentResult
from ovbisect.interpreter.registry import Unsupported
from ovbisect.interpreter.run import run
from ovbisect.judge.allowances import Bound
from ovbisect.judge.tolerances import OF_SATURATION
from ovbisect.model import elements
from ovbisect.model.graph import Graph, Port
from ovbisect.numerics.rounding import Array
from ovbisect.runtimes.variation import Variation

CAUSE = KnownCause(
    evidence="int8 products saturate, as on CPUs without VNNI",
    confirmation="with 7-bit weights in the whole model, the segment is right",
    remedy=(
        "quantise the weights to 7 bits (NNCF's overflow_fix=ENABLE, onnxruntime's reduce_range), "
        "or use a CPU with VNNI"
    ),
)
_PRODUCTS = ("Convolution", "GroupConvolution", "ConvolutionBackpropData", "GroupConvolutionBackpropData", "MatMul")
_REARRANGES = ("Reshape", "Transpose", "Convert", "Squeeze", "Unsqueeze")


def applies(check: Check, result: SegmentResult) -> bool:
    # A kernel may go by the name of its bias alone, so the products are looked for in the whole segment.
    kernels = [kernel for kernel in check.baseline.record.executed if kernel.precision in ("u8", "i8")]
    runs_in_int8 = any(not set(kernel.nodes).isdisjoint(result.segment.nodes) for kernel in kernels)
    return runs_in_int8 and bool(_products(check.graph, result))


def bound(check: Check, result: SegmentResult) -> Bound:
    error = result.judgement.unexplained or result.judgement.error
    assert error is not None
    return Bound(OF_SATURATION, error, _products(check.graph, result))


def seven_bit_weights(check: Check, suspects: Sequence[SegmentResult]) -> Variation | None:
    """Two products with such weights fit 16 bits, while any other fault remains."""
    graph, constants = check.graph, {}
    for index in sorted({index for suspect in suspects for index in _products(graph, suspect)}):
        with contextlib.suppress(Unsupported):
            for port, values in _halved(graph, graph.nodes[index].inputs[1]).items():
                constants[port] = check.subject.pool.store(values.astype(elements.CARRIED[graph.tensor(port).element]))
    return Variation(constants=constants, description="7-bit weights") if constants else None


def _products(graph: Graph, result: SegmentResult) -> tuple[int, ...]:
    return tuple(index for index in result.segment.nodes if graph.nodes[index].op in _PRODUCTS)


def _halved(graph: Graph, weights: Port) -> dict[Port, Array]:
    """New values for the constants behind these weights: half the codes, at twice the scale."""

    def value(port: Port) -> Array:
        ((_, array),) = run(graph, [port], {})
        return array

    def source(port: Port, through: Sequence[str]) -> Port:
        while graph.nodes[port.node].op in through:
            port = graph.nodes[port.node].inputs[0]
        return port

    port = source(weights, _REARRANGES)
    node = graph.nodes[port.node]
    if port.node not in graph.constant_nodes:
        return {}
    if node.op == "Multiply":
        centred, scale = node.inputs
        codes = source(centred, ("Subtract", "Convert"))
        return {codes: value(codes) - value(centred) + np.trunc(value(centred) / 2), scale: 2 * value(scale)}
    if node.op == "FakeQuantize":
        return {limit: 2 * value(limit) for limit in node.inputs[1:]}
    return {}
