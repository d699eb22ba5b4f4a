"""Which segments below the floor are worth sizing.

Coverage promises that a fault of ten times the stated size is caught. That fails only where noise is amplified so
much that an allowance would take the fault for it. Sizing costs several runs in float64, so signs of that are enough.
"""

import math

import numpy as np

from ovbisect.check.allowances.evidence import SegmentEvidence
from ovbisect.check.judgement import Judgement
from ovbisect.interpreter.registry import Rounds, traits_of
from ovbisect.model import elements
from ovbisect.numerics import tolerances
from ovbisect.numerics.metrics import USUAL_MASK
from ovbisect.numerics.rounding import Array

# Counts of elements, in a segment's inputs, constants and output. Up to the first, sizing takes a few milliseconds.
_SMALL, _LARGE = 2**14, 2**21
# In f32 a tolerance is some 60 times the real error, so it reaches ten floors when that error is a sixth of the floor.
# An error this many times below the floor rules that out, and is still above that of an ordinary matrix product.
_QUIET = 16
# Exponentials, periodic functions and differences amplify the rounding of values by about their size.
_LARGE_VALUE = 10
_SAMPLE = 1024


def may_amplify(evidence: SegmentEvidence, judgement: Judgement) -> bool:
    graph, segment = evidence.judge.graph, evidence.segment
    ops = [traits_of(graph.nodes[index]) for index in segment.nodes if index not in graph.constant_nodes]
    rounding = [op for op in ops if op is not None and op.rounds is not Rounds.NEVER]
    if not rounding or None in ops:
        return False
    if len(rounding) == 1 and rounding[0].rounds in (Rounds.IF_INEXACT, Rounds.RESULT) and evidence.precision == "f32":
        return False  # its one rounding is the last
    constants = [value for index in segment.nodes if (value := graph.nodes[index].value) is not None]
    inputs = [evidence.feeds[port] for port in segment.inputs if port in evidence.feeds]
    size = evidence.expected.size + sum(math.prod(tensor.shape) for tensor in (*inputs, *constants))
    if size <= _SMALL:
        return True
    if evidence.precision == "f32" and judgement.size > tolerances.floor("f32").rel_l2 / _QUIET:
        return True
    if size > _LARGE:
        return False
    # The other signs are for kernels that happen to round less than they may, or just as the reference does.
    if evidence.precision != "f32" and any(op.rounds_inside or op.rounds is Rounds.ARGUMENT for op in rounding):
        return True
    at_hand = [*inputs, *(value for value in constants if value.path is None)]
    return any(_is_large(tensor.load()) for tensor in at_hand if elements.is_float(tensor.element))


def _is_large(values: Array) -> bool:
    """Judged by a sample. Mask values don't count, nor do a few outliers."""
    sample = np.abs(values.reshape(-1)[:: max(1, values.size // _SAMPLE) | 1], dtype=np.float64)
    ordinary = sample[sample < USUAL_MASK]
    return bool(ordinary.size and ordinary.mean() > _LARGE_VALUE)
