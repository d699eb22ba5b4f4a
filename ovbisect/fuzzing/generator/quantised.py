"""Patterns with quantisers and with compressed weights."""

import math
from collections.abc import Sequence

import numpy as np

from ovbisect.fuzzing.generator import layers
from ovbisect.fuzzing.generator import single_ops as ops
from ovbisect.fuzzing.generator.maker import Maker, pattern, single_op
from ovbisect.interpreter.program import Value
from ovbisect.model import elements
from ovbisect.numerics.rounding import Array

_BETWEEN = (
    *(ops.pool, ops.concat, ops.reshape, ops.transpose, ops.pad, ops.reduce, ops.resize, ops.split, ops.gather),
    *(ops.strided_slice, ops.squeeze, ops.repeat, ops.rearrange, ops.activation, ops.unary, ops.with_constant),
    ops.normalise,
)


@single_op()
def quantiser(m: Maker, x: Value) -> Value:
    shape = m.pick([], [], m.along(x, 1), m.along(x, m.axis(x))) if x.rank else []
    # Steps that are powers of two keep the range's ends exact, so that ONNX can state the same quantiser.
    step = 2.0 ** (math.ceil(math.log2(np.abs(x.array).max() + 0.1)) - 7 + m.integers(0, 2, shape))
    zero = m.pick(np.array(0 if x.array.min() >= 0 else 128), np.array(128), m.integers(64, 192, shape))
    low, high = -zero * step, (255 - zero) * step
    stretch = m.vary(1.0, 2.0, -1.0)
    return m.op("FakeQuantize", x, low, high, stretch * low, stretch * high, levels=m.vary(256, 255, 16))


def _compressed(m: Maker, shape: Sequence[int], terms: int, element: str, via: str = "f32") -> Value:
    """Codes with a scale for each row, and perhaps a zero point."""
    # CPUs without VNNI saturate on codes of over 7 bits, which is known and no fault.
    low, high = elements.integer_range(element)
    low, high = max(low, -63), min(high, 63)
    rows = m.vary([shape[0], *[1] * (len(shape) - 1)], [], [*[1] * (len(shape) - 1), shape[-1]], list(shape))

    def widened(codes: Array) -> Value:
        return m.op("Convert", m.program.constant(codes, element), to=via, destination_type=via)

    values = widened(m.integers(low, high + 1, shape))
    if low == 0 or m.chance(0.2):
        values = m.op("Subtract", values, widened(m.integers(max(low, 0), high + 1, m.vary(rows, []))))
    # Powers of two keep the product exact in f16.
    scale = 2.0 ** (m.integers(-1, 2, rows) - round(math.log2(high * terms**0.5)))
    values = m.op("Multiply", values, m.program.constant(scale, via))
    return values if via == "f32" else m.op("Convert", values, to="f32", destination_type="f32")


@pattern(3, 4, 4, 4)
def quantised_convolution(m: Maker, x: Value) -> Value:
    is_transposed = m.chance(0.15)
    shape = ops.filter_shape(m, x, is_transposed)
    weights = _compressed(m, shape, math.prod(shape[1 - x.rank :]), "i8")
    y = ops.convolve(m, quantiser(m, x), weights, is_transposed)
    y = layers.post_ops(m, y, 1) if m.chance(0.6) else y
    return quantiser(m, y) if m.chance(0.5) else y


@pattern(2, 3, 4)
def quantised_matmul(m: Maker, x: Value) -> Value:
    width, is_transposed = x.shape[-1], m.chance(0.6)
    shape = [m.size(), width] if is_transposed else [width, m.size()]
    if m.chance(0.3):
        other = quantiser(m, m.program.input(m.normal([*x.shape[:-2], *shape])))
    else:
        other = _compressed(m, shape, width, "i8")
    y = m.op("MatMul", quantiser(m, x), other, transpose_a=False, transpose_b=is_transposed)
    return layers.post_ops(m, y, -1) if m.chance(0.5) else y


@pattern()
def between_quantisers(m: Maker, x: Value) -> Value:
    """Passes move the dequantisation past the op in between."""
    y = quantiser(m, x)
    if m.chance(0.25):
        other = quantiser(m, m.other(x))
        y = (
            m.op("Concat", y, other, axis=m.axis(x))
            if m.chance(0.5)
            else m.op(m.pick("Add", "Multiply", "Subtract"), y, other)
        )
    else:
        y = m.step(y, *_BETWEEN)
    return quantiser(m, y) if m.chance(0.4) else y


@pattern()
def folded_into_quantiser(m: Maker, x: Value) -> Value:
    if m.chance(0.3):
        y = quantiser(m, x)
        return m.op("Multiply", y, m.per_channel(y))
    before = (
        m.op("Relu", x) if m.chance(0.3) else m.step(x, ops.with_constant, ops.reduce, ops.normalise, ops.convolution)
    )
    return quantiser(m, before)


@pattern(2, 3)
def compressed_matmul(m: Maker, x: Value) -> Value:
    width, outputs, via = x.shape[-1], m.pick(m.size(), 16), m.pick("f32", "f16")
    element, is_transposed = m.pick("u8", "i8", "u4", "i4"), m.chance(0.75)
    if is_transposed and m.chance(0.4):
        grouped = _compressed(m, [outputs, *m.factors(width, 2)], width, element, via)
        weights = m.op("Reshape", grouped, [outputs, width], special_zero=False)
    else:
        weights = _compressed(m, [outputs, width] if is_transposed else [width, outputs], width, element, via)
    y = m.op("MatMul", x, weights, transpose_a=False, transpose_b=is_transposed)
    return layers.post_ops(m, y, -1) if m.chance(0.4) else y


@pattern(2, 3)
def compressed_lookup(m: Maker, x: Value) -> Value:
    rows, axis = m.size() + 1, m.vary(0, 1)
    table = _compressed(m, [rows, x.shape[-1]], 1, m.pick("u8", "i8", "u4"), m.pick("f32", "f16"))
    ids = m.program.input(m.integers(m.vary(0, -1), table.shape[axis], x.shape[:-1]))
    found = m.op("Gather", table, ids, axis, batch_dims=0)
    return m.op("Add", x, found) if found.shape == x.shape else found


@pattern()
def half_weights(m: Maker, x: Value) -> Value:
    """Constants that were saved in f16."""

    def widened(shape: Sequence[int]) -> Value:
        return m.op("Convert", m.program.constant(m.normal(shape, 0.5), "f16"), to="f32", destination_type="f32")

    if m.chance(0.6):
        x = m.op("MatMul", x, widened([m.size(), x.shape[-1]]), transpose_a=False, transpose_b=True)
    return m.op(m.pick("Add", "Multiply"), x, widened(m.broadcastable(x)))
