"""Rounding to 16 bits as f32 ops that an input switches on, so that one compile serves many experiments."""

from typing import Any

import numpy as np
import openvino as ov

from ovbisect.model.probe import Rounding
from ovbisect.numerics.rounding import clamped, round_to
from ovbisect.runtimes.workers.openvino_graph import Copy, Loaded
from ovbisect.runtimes.workers.openvino_names import Constant, ops

# Veltkamp's splitting: with c = x * (2^n + 1), c - (c - x) is x without its last n bits.
_SPLITTERS = {"bf16": 2.0**16, "f16": 2.0**13}
# Beside 0.75, f32 has the steps of f16's subnormal numbers.
_SUBNORMAL_STEPS, _SMALLEST_NORMAL, _OVERFLOWS = 0.75, 2.0**-14, 65520.0
# Larger values are masks, and c would overflow.
_HUGE = 1e30


def insert(loaded: Loaded, copy: Copy, rounding: Rounding) -> Any:
    """Returns the new input, which has a 0 or a 1 for each group. No pass can fold what depends on it."""
    switches = ops.parameter([len(rounding.groups)], np.float32, name="switches")
    for number, group in enumerate(rounding.groups):
        switch = ops.gather(switches, np.int64(number), np.int64(0))
        is_on = ops.greater(switch, np.float32(0))
        splitter = ops.add(ops.multiply(switch, np.float32(_SPLITTERS[rounding.precision])), np.float32(1))
        for port in group:
            exact = copy.output(port)
            readers = [each for each in exact.get_target_inputs() if each.get_node().get_type_name() != "ShapeOf"]
            if port.node in loaded.graph.constant_nodes:
                result = ops.select(is_on, _rounded_constant(exact, rounding.precision), exact)
            else:
                result = ops.subtract(scaled := ops.multiply(exact, splitter), ops.subtract(scaled, exact))
                if rounding.precision == "f16":
                    result = ops.select(is_on, _in_the_range_of_f16(exact, result, switch), exact)
                result = ops.select(ops.less(ops.absolute(exact), np.float32(_HUGE)), result, exact)
            for reader in readers:
                reader.replace_source_output(result.output(0))
    return switches


def _in_the_range_of_f16(exact: Any, rounded: Any, switch: Any) -> Any:
    size, offset = ops.absolute(exact), ops.multiply(switch, np.float32(_SUBNORMAL_STEPS))
    small = ops.subtract(ops.add(exact, offset), offset)
    rounded = ops.select(ops.less(size, np.float32(_SMALLEST_NORMAL)), small, rounded)
    return ops.select(ops.less(size, np.float32(_OVERFLOWS)), rounded, ops.multiply(exact, np.float32(3e38)))


def _rounded_constant(exact: Any, precision: str) -> Any:
    folded = ov.Tensor(ov.Type.f32, exact.get_shape())
    ov.Model([ops.result(exact)], []).evaluate([folded], [])
    return Constant(np.asarray(round_to(clamped(folded.data, precision), precision), np.float32))
