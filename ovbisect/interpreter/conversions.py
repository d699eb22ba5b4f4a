"""Changes of type, and quantisers."""

import numpy as np

from ovbisect.interpreter.registry import Flow, Rounds, always, define
from ovbisect.model import elements
from ovbisect.model.graph import Node
from ovbisect.numerics.rounding import FORMATS, Array, round_to


def _to_integer(node: Node) -> bool:
    return not elements.is_float(node.outputs[0].element)


def _to_carried(node: Node) -> bool:
    return node.outputs[0].element in elements.CARRIED


@define("Convert", "ConvertLike", flow=Flow.ELEMENTWISE, steps=_to_integer, supports=_to_carried)
def convert(node: Node, x: Array, like: Array | None = None) -> Array:
    element = node.outputs[0].element
    if element in FORMATS:
        return round_to(x, element)
    dtype = elements.NATIVE[element]
    if x.dtype.kind != "f" or dtype.kind == "b":
        return x.astype(dtype)
    limits = np.iinfo(dtype)
    return np.where(x >= limits.max, dtype.type(limits.max), np.maximum(np.nan_to_num(x), limits.min).astype(dtype))


def undefined_conversions(node: Node, x: Array) -> Array | None:
    """The floats that don't fit the integer type. The specification leaves their result open."""
    element = node.outputs[0].element
    if x.dtype.kind != "f" or not _to_integer(node) or element == "boolean":
        return None
    limits = np.iinfo(elements.NATIVE[element])
    outside = ~((x > limits.min - 1.0) & (x < limits.max + 1.0))
    return outside if outside.any() else None


@define("FakeQuantize", flow=Flow.ELEMENTWISE, rounds=Rounds.ARGUMENT, steps=always)
def fake_quantize(
    node: Node, x: Array, low: Array, high: Array, out_low: Array, out_high: Array, rounded: bool = True
) -> Array:
    steps = node.attributes["levels"] - 1
    code = np.clip((x - low) / (high - low) * steps, 0, steps)
    # Multiplying first keeps integer output ranges exact, so that a Convert after this truncates nothing.
    inside = (np.rint(code) if rounded else code) * (out_high - out_low) / steps + out_low
    if np.all(low < high):
        return inside
    return np.where(x <= np.minimum(low, high), out_low, np.where(x > np.maximum(low, high), out_high, inside))


@define("FakeConvert", flow=Flow.ELEMENTWISE, rounds=Rounds.ARGUMENT, steps=always)
def fake_convert(node: Node, x: Array, scale: Array, shift: Array | float = 0.0) -> Array:
    import ml_dtypes  # slow to import, and rarely needed

    small = getattr(ml_dtypes, elements.SMALL_FLOATS[node.attributes["destination_type"]])
    largest = float(ml_dtypes.finfo(small).max)
    # OpenVINO goes through f16, and so rounds twice.
    codes = np.clip(x * scale - shift, -largest, largest).astype(np.float16).astype(small)
    return (codes.astype(np.float64) + shift) / scale
