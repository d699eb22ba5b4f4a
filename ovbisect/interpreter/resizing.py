"""Interpolate, one axis at a time."""

from collections.abc import Sequence

import numpy as np

from ovbisect.interpreter.registry import Flow, Rounds, define, ints
from ovbisect.model.graph import Node
from ovbisect.numerics.rounding import Array


def _supported(node: Node) -> bool:
    modes = ("nearest", "linear", "linear_onnx", "cubic")
    return node.version >= 4 and node.attributes["mode"] in modes


def _terms(node: Node, inputs: Sequence[Array], result: Array) -> float:
    # A coordinate's rounding grows with the coordinate, and shifts the weights by as much.
    return 0 if node.attributes["mode"] == "nearest" else max(inputs[0].shape) ** 2


@define("Interpolate", flow=Flow.MIXES, rounds=Rounds.SUM, terms=_terms, supports=_supported)
def interpolate(node: Node, x: Array, *inputs: Array) -> Array:
    by_scale = node.attributes["shape_calculation_mode"] == "scales"
    wanted, rest = (inputs[0], inputs[1:]) if node.version >= 11 else (inputs[by_scale], inputs[2:])
    pads = [([*node.attributes[key], *[0] * x.ndim])[: x.ndim] for key in ("pads_begin", "pads_end")]
    result = np.pad(x, list(zip(*pads, strict=True)))
    steps = []
    for axis, value in zip(ints(rest[0]) if rest else range(x.ndim), wanted.reshape(-1), strict=True):
        size = result.shape[axis]
        # The epsilon is OpenVINO's, against scales such as 1/3 that were rounded down.
        count = int(np.float32(size) * (np.float32(value) + np.float32(1e-6))) if by_scale else int(value)
        scale = np.float32(value) if by_scale else np.float32(count) / np.float32(size)
        if count != size or scale != 1:
            steps.append((axis, _coordinates(node, size, count, scale), float(scale)))
    antialias = node.attributes["antialias"] and any(scale < 1 for _, _, scale in steps)
    for step in steps:
        result = _resize_axis(node, result, *step, antialias)
    return result if x.dtype.kind == "f" or node.attributes["mode"] == "nearest" else np.rint(result)


def _coordinates(node: Node, size: int, count: int, scale: np.float32) -> Array:
    """Where each output lies in the input. In f32, as specified, since that decides `nearest` at ties."""
    at, half = np.arange(count, dtype=np.float32), np.float32(0.5)
    mode = node.attributes["coordinate_transformation_mode"]
    if count == 1 and mode in ("align_corners", "pytorch_half_pixel"):
        return at
    if mode == "align_corners":
        return at * np.float32(size - 1) / np.float32(count - 1)
    if mode == "asymmetric":
        return at / scale
    return (at + half) / scale - (0 if mode == "tf_half_pixel_for_nn" else half)


def _resize_axis(node: Node, x: Array, axis: int, coordinates: Array, scale: float, antialias: bool) -> Array:
    mode, last, at = node.attributes["mode"], x.shape[axis] - 1, coordinates.astype(np.float64)
    if mode == "nearest":
        return x.take(np.clip(_nearest(node.attributes["nearest_mode"], at, scale), 0, last).astype(np.int64), axis)
    if mode == "cubic":
        places = np.floor(at)[:, None] + np.arange(-1, 3)
        weights = cubic_kernel(np.abs(places - at[:, None]), node.attributes["cube_coeff"])
    else:
        squeeze = scale if mode == "linear" and antialias else 1.0
        radius = int(np.ceil(1 / squeeze))
        at = np.clip(at, 0, last) if mode == "linear_onnx" else at
        places = np.floor(at)[:, None] + np.arange(1 - radius, radius + 1)
        weights = np.maximum(1 - np.abs(places - at[:, None]) * squeeze, 0) * ((places >= 0) & (places <= last))
        weights /= np.maximum(weights.sum(1, keepdims=True), np.finfo(np.float64).tiny)
    rows, index = np.moveaxis(x, axis, -1), np.clip(places, 0, last).astype(np.int64)
    return np.moveaxis(np.asarray(sum(rows[..., index[:, k]] * weights[:, k] for k in range(index.shape[1]))), -1, axis)


def _nearest(mode: str, at: Array, scale: float) -> Array:
    if mode == "simple":
        return np.ceil(at) if scale < 1 else np.trunc(at)
    return {
        "round_prefer_floor": np.ceil(at - 0.5),
        "round_prefer_ceil": np.floor(at + 0.5),
        "floor": np.floor(at),
        "ceil": np.ceil(at),
    }[mode]


def cubic_kernel(distance: Array, a: float) -> Array:
    """Keys' cubic convolution kernel."""
    near = ((a + 2) * distance - (a + 3)) * distance**2 + 1
    far = a * (((distance - 5) * distance + 8) * distance - 4)
    return np.where(distance <= 1, near, far)
