"""Common blocks whose inner values can be made as large as wanted, to see where f16 gives way."""

import math
from collections.abc import Callable

import onnx

from reference_models.builder import Builder

Block = Callable[[Builder, str, float], str]
"""Takes values of about 1, and the size that its largest inner values should reach."""

BLOCKS: dict[str, Block] = {}
_WIDTH = 32
# The largest of a few hundred normal numbers, in standard deviations.
_PEAK = 3.0


def build(name: str, size: float) -> onnx.ModelProto:
    b = Builder()
    x = _dense(b, "first", b.input("x", b.normal(8, _WIDTH)), 1)
    return b.model(_dense(b, "last", BLOCKS[name](b, x, size), 1))


def _block(block: Block) -> Block:
    BLOCKS[block.__name__] = block
    return block


def _dense(b: Builder, name: str, x: str, gain: float) -> str:
    return b.op("MatMul", name, x, b.normal(_WIDTH, _WIDTH, scale=gain / _WIDTH**0.5))


def _up(b: Builder, x: str, peak: float, name: str = "up") -> str:
    """In two steps, so that no weight is out of range."""
    gain = (peak / _PEAK) ** 0.5
    return _dense(b, name, b.op("Abs", f"{name}_abs", _dense(b, f"{name}_half", x, gain)), gain)


def _rms(b: Builder, x: str) -> str:
    mean = b.op("ReduceMean", "mean_square", b.op("Pow", "square", x, 2.0), axes=[-1])
    return b.op("Div", "normal", x, b.op("Sqrt", "root", b.op("Add", "epsilon", mean, 1e-6)))


@_block
def product_then_layer_norm(b: Builder, x: str, size: float) -> str:
    return b.op("LayerNormalization", "norm", _up(b, x, size), 1 + b.normal(_WIDTH, scale=0.1), b.normal(_WIDTH))


@_block
def squares_in_a_layer_norm(b: Builder, x: str, size: float) -> str:
    x = _up(b, x, size**0.5)
    return _rms(b, b.op("Sub", "centre", x, b.op("ReduceMean", "mean", x, axes=[-1])))


@_block
def squares_in_an_rms_norm(b: Builder, x: str, size: float) -> str:
    return b.op("Mul", "gamma", _rms(b, _up(b, x, size**0.5)), b.normal(_WIDTH))


@_block
def gated_product(b: Builder, x: str, size: float) -> str:
    gated = b.op("Mul", "gated", _up(b, x, size**0.5), b.op("Relu", "gate", _up(b, x, size**0.5, "other")))
    return _rms(b, _dense(b, "down", gated, 1e-2))


@_block
def attention_scores(b: Builder, x: str, size: float) -> str:
    query, key = (_up(b, x, (size / 2) ** 0.5, name) for name in ("query", "key"))
    scores = b.op("MatMul", "scores", query, b.op("Transpose", "flip", key))
    return b.op("MatMul", "context", b.op("Softmax", "softmax", b.op("Div", "scale", scores, size / 8)), x)


@_block
def cube_in_a_gelu(b: Builder, x: str, size: float) -> str:
    x = _up(b, x, size ** (1 / 3))
    inner = b.op("Add", "inner", x, b.op("Mul", "damp", b.op("Pow", "cube", x, 3.0), 0.044715))
    gate = b.op("Add", "gate", b.op("Tanh", "tanh", b.op("Mul", "slope", inner, 0.7978846)), 1.0)
    return b.op("Mul", "gelu", b.op("Mul", "half", x, 0.5), gate)


@_block
def exponentials(b: Builder, x: str, size: float) -> str:
    powers = b.op("Exp", "exp", b.op("Mul", "stretch", b.op("Tanh", "bound", x), math.log(size)))
    return b.op("Div", "share", powers, b.op("ReduceSum", "total", powers, [-1]))


@_block
def long_sum(b: Builder, x: str, size: float) -> str:
    x = b.op("Abs", "positive", _up(b, x, size / 10))
    return b.op("Div", "share", x, b.op("ReduceSum", "total", x, [-1]))


@_block
def product_then_a_scale(b: Builder, x: str, size: float) -> str:
    return b.op("Mul", "back", _up(b, x, size), 100 / size)


@_block
def residual_stream(b: Builder, x: str, size: float) -> str:
    parts = [b.op("Abs", f"part{at}_size", _up(b, x, size / 4, f"part{at}")) for at in range(2)]
    total = b.op("Add", "sum", *parts)
    return _dense(b, "down", b.op("Add", "twice", total, b.op("Add", "more", total, parts[0])), 1e-2)


@_block
def convolutions(b: Builder, x: str, size: float) -> str:
    x = b.op("Reshape", "image", x, [1, 4, 8, 8])
    for at, gain in enumerate(((size / _PEAK) ** 0.5, (size / _PEAK) ** 0.5, 1e-2)):
        x = b.op("Conv", f"conv{at}", x, b.normal(4, 4, 3, 3, scale=gain / 4), pads=[1] * 4)
        x = b.op("Relu", f"relu{at}", x)
    return b.op("Reshape", "rows", x, [8, _WIDTH])


@_block
def distances(b: Builder, x: str, size: float) -> str:
    x = _up(b, x, (size / 4) ** 0.5)
    lengths = b.op("Sqrt", "length", b.op("ReduceSum", "squares", b.op("Mul", "square", x, x), [-1]))
    return b.op("Add", "offset", x, lengths)
