"""Models on which a verdict is easily wrong: healthy ones that look faulty, and losses that hide or mislead."""

from typing import Any

import numpy as np
import onnx
import openvino as ov

from ovbisect.numerics.rounding import Array
from reference_models.builder import Builder
from reference_models.stateful import ops, variable

Inputs = dict[str, Array]


def masked_row(mask_value: float = -1e9) -> tuple[onnx.ModelProto, Inputs]:
    """A padded query sees no key. In f32 the mask absorbs its scores; in float64 it doesn't."""
    b, mask = Builder(), np.zeros((4, 4), np.float32)
    mask[-1] = mask[:, -1] = mask_value
    query, key, value = (b.input(name, b.normal(4, 4)) for name in "qkv")
    scores = b.op("Add", "masked", b.op("MatMul", "scores", query, key), mask)
    return b.model(b.op("MatMul", "mix", b.op("Softmax", "softmax", scores), value)), b.inputs


def shifted_and_back(shift: float = 30.0) -> tuple[onnx.ModelProto, Inputs]:
    """Every layer is right in bf16, and the outputs lose between 5% and 50%."""
    b = Builder()
    x = b.op("Sub", "back", b.op("Add", "shift", b.input("x", b.normal(8, 32)), shift), shift)
    return b.model(b.op("Tanh", "tanh", b.op("MatMul", "dense", x, b.normal(32, 32)))), b.inputs


def attention_with_large_scores(score: float) -> tuple[Any, Inputs]:
    """Queries and keys share a large part, so rounding the scores decides which keys win."""
    random = np.random.default_rng(0)
    shared = random.standard_normal(64) * (score / 8) ** 0.5
    inputs = {name: random.standard_normal((1, 2, 32, 64)) for name in "qkv"}
    inputs["q"] += shared
    inputs["k"] = shared + inputs["k"] * (8 / score) ** 0.5
    parameters = [ops.parameter([1, 2, 32, 64], np.float32, name=name) for name in "qkv"]
    attention = ops.scaled_dot_product_attention(*parameters, name="attention")
    return ov.Model([attention], parameters), {name: values.astype(np.float32) for name, values in inputs.items()}


def detector(quantised: bool) -> tuple[onnx.ModelProto, Inputs]:
    """Four rows of pixels and three of scores in one output. One quantiser for both makes every score 0."""
    b = Builder()
    x = b.input("x", b.normal(1, 8, 64))
    boxes = b.op("Mul", "pixels", b.op("Sigmoid", "share", b.op("Conv", "box", x, b.normal(4, 8, 1))), 640.0)
    scores = b.op("Sigmoid", "scores", b.op("Conv", "class", x, b.normal(3, 8, 1)))
    y = b.op("Concat", "both", boxes, scores, axis=1)
    if quantised:
        step, zero = np.float32(640 / 255), np.uint8(0)
        y = b.op("DequantizeLinear", "y", b.op("QuantizeLinear", "quantise", y, step, zero), step, zero)
    else:
        y = b.op("Identity", "y", y)
    return b.model(y), b.inputs


def rotary(first_position: int) -> tuple[onnx.ModelProto, Inputs]:
    """Late positions make large angles, which amplify any rounding of the angles or of their frequencies."""
    b = Builder()
    positions = b.input("positions", np.arange(first_position, first_position + 16, dtype=np.float32)[:, None])
    angles = b.op("Mul", "angle", positions, (1e4 ** -(np.arange(32) / 32) * 0.9).astype(np.float32))
    query = b.op("MatMul", "query", b.input("x", b.normal(16, 32)), b.normal(32, 32, scale=0.2))
    turned = b.op("Mul", "turn", query, b.op("Cos", "cos", angles))
    return b.model(b.op("MatMul", "project", turned, b.normal(32, 32, scale=0.2))), b.inputs


def distances() -> tuple[onnx.ModelProto, Inputs]:
    """|x|^2 - 2 x.c + |c|^2 for points far from the origin: a small difference of large sums."""
    b = Builder()
    x, centres = b.input("x", 30 + b.normal(8, 32)), 30 + b.normal(32, 16)
    lengths = b.op("ReduceSum", "length", b.op("Mul", "square", x, x), [1])
    partial = b.op("Add", "partial", lengths, b.op("MatMul", "cross", x, -2 * centres))
    near = b.op(
        "Softmax", "near", b.op("Mul", "temper", b.op("Add", "distance", partial, (centres**2).sum(0)), -0.05), axis=1
    )
    mixed = b.op("Tanh", "bend", b.op("MatMul", "mix", near, b.normal(16, 64)))
    return b.model(b.op("MatMul", "project", mixed, b.normal(64, 64))), b.inputs


def outliers_before_compressed_weights() -> tuple[Any, Inputs]:
    """One huge activation in each group, whose weights are zero, leaves the others no steps of int8."""
    random = np.random.default_rng(0)
    x, codes = random.standard_normal((1, 6, 128), np.float32), random.integers(0, 256, (64, 128), np.uint8)
    x[..., ::32], codes[:, ::32] = 300, 128
    centred = ops.subtract(
        *(ops.convert(ops.constant(each), "f32") for each in (codes, np.full((64, 1), 128, np.uint8)))
    )
    weights = ops.multiply(centred, np.full((64, 1), 0.001, np.float32))
    parameter = ops.parameter([1, -1, 128], np.float32, name="x")
    return ov.Model([ops.matmul(parameter, weights, False, True, name="dense")], [parameter]), {"x": x}


def cached_attention(is_causal: bool = False, key_bias: float = 0) -> tuple[Any, list[Inputs]]:
    """One attention over a KV cache, with a prompt and a decode step. A large `key_bias` ruins a u8 cache."""
    random, sinks = np.random.default_rng(0), []
    x, beams = ops.parameter([-1, -1, 64], np.float32, name="x"), ops.parameter([-1], np.int32, name="beam_idx")

    def heads(bias: float = 0) -> Any:
        flat = ops.matmul(x, random.standard_normal((64, 64), np.float32) / 8, False, False)
        flat = ops.add(flat, np.where(np.arange(64) % 32, 0, bias).astype(np.float32))
        return ops.transpose(ops.reshape(flat, [0, 0, 2, 32], True), [0, 2, 1, 3])

    def cached(name: str, new: Any) -> Any:
        state, batch = variable(name, [-1, 2, -1, 32]), ops.gather(ops.shape_of(x), [0], 0)
        empty = ops.broadcast(np.float32(0), ops.concat([batch, ops.constant([2, 0, 32])], 0))
        both = ops.concat([ops.gather(ops.read_value(empty, state), beams, 0), new], 2)
        sinks.append(ops.assign(both, state))
        return both

    operands = heads(), cached("keys", heads(key_bias)), cached("values", heads())
    attention = ops.scaled_dot_product_attention(*operands, causal=is_causal, name="attention")
    calls = [{"x": random.standard_normal((1, n, 64), np.float32), "beam_idx": np.zeros(1, np.int32)} for n in (8, 1)]
    return ov.Model([ops.result(attention)], sinks, [x, beams]), calls


def batch_first_lstm() -> tuple[onnx.ModelProto, Inputs]:
    """onnxruntime refuses `layout=1`, and OpenVINO up to 2025.4 ignores it."""
    b = Builder()
    x, weights = b.input("x", b.normal(3, 3, 4)), (b.normal(1, 16, 4), b.normal(1, 16, 4))
    return b.model(b.op("Tanh", "tanh", b.op("LSTM", "lstm", x, *weights, hidden_size=4, layout=1))), b.inputs


def roi_align_by_default() -> tuple[onnx.ModelProto, Inputs]:
    """It leaves `sampling_ratio` to its default, which OpenVINO's frontend takes for another value."""
    b, boxes = Builder(), np.array([[0, 0, 15, 15], [2, 2, 12, 14]], np.float32)
    x = b.op("Relu", "relu", b.input("x", b.normal(1, 2, 16, 16)))
    y = b.op("RoiAlign", "roi", x, boxes, np.array([0, 0]), output_height=2, output_width=2)
    return b.model(b.op("Tanh", "tanh", y)), b.inputs


def tensorflow_suppression() -> tuple[str, Inputs]:
    """A TensorFlow graph as text. Up to 2025.4, OpenVINO drops its threshold, and keeps one box of two."""

    def node(name: str, op: str, *fields: str) -> str:
        return f'node {{ name: "{name}" op: "{op}" {" ".join(fields)} }}\n'

    def attribute(key: str, value: str) -> str:
        return f'attr {{ key: "{key}" value {{ {value} }} }}'

    def placeholder(name: str, *shape: int) -> str:
        dimensions = " ".join(f"dim {{ size: {size} }}" for size in shape)
        return node(
            name, "Placeholder", attribute("dtype", "type: DT_FLOAT"), attribute("shape", f"shape {{ {dimensions} }}")
        )

    def scalar(name: str, dtype: str, value: str) -> str:
        tensor = f"tensor {{ dtype: {dtype} tensor_shape {{ }} {value} }}"
        return node(name, "Const", attribute("dtype", f"type: {dtype}"), attribute("value", tensor))

    operands = (f'input: "{name}"' for name in ("boxes", "scores", "count", "overlap"))
    text = placeholder("boxes", 2, 4) + placeholder("scores", 2)
    text += scalar("count", "DT_INT32", "int_val: 2") + scalar("overlap", "DT_FLOAT", "float_val: 0.5")
    text += node("suppress", "NonMaxSuppressionV2", *operands, attribute("T", "type: DT_FLOAT"))
    boxes = np.array([[0, 0, 1, 1], [0, 0.8, 1, 1.8]], np.float32)
    return text, {"boxes:0": boxes, "scores:0": np.array([0.9, 0.8], np.float32)}
