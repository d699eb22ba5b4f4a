"""Freivalds' test of a linear layer: a random sum of its input's rows must give the same sum of its output's rows.

That takes an eighth of the layer's multiplications. It gives a bound on the error and not the error itself, so it
serves only where none is reported. It blames nothing.
"""

from collections.abc import Sequence

import numpy as np

from ovbisect.check.reference_judge import ReferenceJudge
from ovbisect.check.segment_results import SegmentResult
from ovbisect.judge import tolerances
from ovbisect.judge.judgement import Judgement
from ovbisect.model.calls import Calls
from ovbisect.model.graph import Port
from ovbisect.model.probe import Unrunnable
from ovbisect.model.segments import Segment
from ovbisect.numerics.metrics import Error
from ovbisect.numerics.rounding import Array
from ovbisect.words import counted

# Each row adds its rounding to the sum. That of so many stays far below the floor.
_ROWS_IN_A_SUM = 8
_TOLERANCE = tolerances.of_a_proof()


def healthy_by_projection(judge: ReferenceJudge, segments: Sequence[Segment], tensors: Calls) -> list[SegmentResult]:
    """Those of the segments that pass the test. `tensors` has the target's inputs and outputs of them all."""
    layers = [segment for segment in segments if _is_linear_layer(judge, segment, tensors)]
    if not layers:
        return []
    weights, summed = {}, {}
    with np.errstate(all="ignore"):  # a row that is zero or not finite gives NaN, which no tolerance admits
        for port in {segment.inputs[0] for segment in layers}:
            rows = np.concatenate(_rows_by_call(tensors, port))
            weights[port] = _random_weights(rows)
            summed[port] = judge.pool.store(_sums(rows, weights[port]))
        outputs, purpose = [segment.output for segment in layers], f"projections of {counted(len(layers), 'segment')}"
        expected = judge.reference.with_products_in_f32().compute(outputs, summed, purpose)
        if isinstance(expected, Unrunnable):
            return []
        results = []
        for segment in layers:
            actual = _rows_by_call(tensors, segment.output)
            bound = _error_bound(actual, weights[segment.inputs[0]], expected[segment.output].load())
            if _TOLERANCE.admits(bound):
                results.append(SegmentResult(segment, Judgement("healthy", bound, _TOLERANCE)))
    return results


def _is_linear_layer(judge: ReferenceJudge, segment: Segment, tensors: Calls) -> bool:
    """Whether all that the segment does is to multiply each row of its one input with a constant matrix, in f32."""
    graph, node = judge.graph, judge.graph.nodes[segment.output.node]
    if node.op != "MatMul" or node.attributes["transpose_a"] or segment.inputs != node.inputs[:1]:
        return False
    if node.inputs[1].node not in graph.constant_nodes or len(graph.tensor(node.inputs[1]).shape or ()) != 2:
        return False
    return judge.precision_of(segment) == "f32" and _have_the_same_rows(tensors, segment.inputs[0], segment.output)


def _have_the_same_rows(tensors: Calls, given: Port, result: Port) -> bool:
    """And whether those of all calls can be stacked. A fault may have left any shape."""
    for call in tensors:
        if call[given].shape[:-1] != call[result].shape[:-1]:
            return False
        for port in (given, result):
            tensor = call[port]
            if tensor.element != "f32" or not tensor.nbytes or tensor.shape[-1:] != tensors.last[port].shape[-1:]:
                return False
    return bool(tensors.last[result].shape)


def _rows_by_call(tensors: Calls, port: Port) -> list[Array]:
    return [call[port].load().reshape(-1, call[port].shape[-1]) for call in tensors]


def _row_rms(rows: Array) -> Array:
    return np.sqrt(np.einsum("rc,rc->r", rows, rows) / rows.shape[1])


def _random_weights(rows: Array) -> Array:
    """They give each row about the same size, so that none drowns another. Being unequal, they let no errors cancel."""
    random = np.random.default_rng(0)
    factors = random.uniform(1, 2, len(rows)) * random.choice([-1, 1], len(rows))
    return (factors / _row_rms(rows)).astype(np.float32)


def _groups(count: int) -> list[slice]:
    return [slice(start, start + _ROWS_IN_A_SUM) for start in range(0, count, _ROWS_IN_A_SUM)]


def _sums(rows: Array, weights: Array) -> Array:
    return np.stack([np.einsum("r,rc->c", weights[group], rows[group]) for group in _groups(len(rows))])


def _error_bound(actual: Sequence[Array], weights: Array, expected_sums: Array) -> Error:
    """The error that the output would have if the whole gap of a sum came from the row in which it counts most."""
    sums = _sums(np.concatenate(actual), weights)
    if sums.shape != expected_sums.shape:
        return Error(same_shape=False)
    # A replay measures each call against its own RMS, which may be less than a row's.
    scales = np.concatenate([np.minimum(rms, np.sqrt(np.mean(rms**2))) for rms in map(_row_rms, actual)])
    units = np.array([np.abs(weights[group] * scales[group]).min() for group in _groups(len(weights))])
    gaps = np.abs(sums - expected_sums) / units[:, None]
    return Error(rel_l2=float(_row_rms(gaps).max()), peak=float(gaps.max()))
