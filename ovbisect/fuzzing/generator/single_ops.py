"""Steps that add one op, with any of its attributes."""

import math
from typing import Any

import numpy as np

from ovbisect.fuzzing.generator.maker import Maker, single_op
from ovbisect.interpreter.program import Value, require

REDUCTIONS = ("ReduceSum", "ReduceMean", "ReduceMax", "ReduceMin", "ReduceProd", "ReduceL1", "ReduceL2")
_UNARY = (
    *("Relu", "Relu", "Sigmoid", "Tanh", "Abs", "Negative", "Exp", "Erf", "Sin", "Cos", "Atan", "Sinh", "Cosh"),
    *("Asinh", "HSwish", "HSigmoid", "Swish", "Mish", "SoftPlus", "SoftSign", "Floor", "Ceiling", "Sign"),
)
_TO_THE_END = 2**31 - 1

# Elementwise


@single_op()
def unary(m: Maker, x: Value) -> Value:
    return m.op(m.pick(*_UNARY), x)


@single_op()
def activation(m: Maker, x: Value) -> Value:
    kind = m.pick("Clamp", "Elu", "Gelu", "Swish", "PRelu", "Selu", "HardSigmoid", "Round")
    if kind == "Clamp":
        return m.op(kind, x, min=m.pick(-1.0, 0.0, 0.25), max=m.pick(0.5, 1.0, 6.0))
    if kind == "Elu":
        return m.op(kind, x, alpha=m.pick(1.0, 0.5, -0.5))
    if kind == "Gelu":
        return m.op(kind, x, approximation_mode=m.pick("ERF", "TANH"))
    if kind == "Round":
        return m.op(kind, x, mode=m.pick("half_to_even", "half_away_from_zero"))
    if kind == "PRelu":
        return m.op(kind, x, m.given(m.away_from_zero(m.pick([1], m.along(x, 1), m.along(x, m.axis(x))))))
    if kind == "Swish":
        return m.op(kind, x, m.given(m.away_from_zero([])))
    shape = [1] if kind == "Selu" else []
    return m.op(kind, x, np.abs(m.away_from_zero(shape)), np.abs(m.away_from_zero(shape)))


@single_op()
def root(m: Maker, x: Value) -> Value:
    if m.chance(0.4):
        return m.op("Power", x, m.number(m.pick(2.0, 3.0, 1.0), x))
    x = m.positive(x)
    return (
        m.op("Power", x, m.number(m.pick(0.5, -0.5, -1.0, 1.5), x)) if m.chance(0.5) else m.op(m.pick("Sqrt", "Log"), x)
    )


@single_op()
def with_constant(m: Maker, x: Value) -> Value:
    op = m.pick("Add", "Multiply", "Multiply", "Subtract", "Divide", "Maximum", "Minimum", "SquaredDifference")
    constant = m.given(m.away_from_zero(m.broadcastable(x)))
    return m.op(op, constant, x) if op == "Subtract" and m.chance(0.5) else m.op(op, x, constant)


@single_op()
def binary(m: Maker, x: Value) -> Value:
    op = m.pick(
        "Add", "Add", "Multiply", "Subtract", "Divide", "Maximum", "Minimum", "SquaredDifference", "FloorMod", "Mod"
    )
    if op in ("Divide", "FloorMod", "Mod"):
        return m.op(op, x, m.program.input(m.away_from_zero(m.broadcastable(x))))
    return m.op(op, x, m.vary(m.other(x), x))


@single_op()
def select(m: Maker, x: Value) -> Value:
    comparison = m.pick("Less", "Greater", "LessEqual", "GreaterEqual")
    condition = m.op(comparison, x, m.given(m.normal(m.broadcastable(x))), to="boolean")
    if m.chance(0.3):
        logic = m.pick("LogicalAnd", "LogicalOr", "LogicalXor")
        condition = m.op(logic, condition, m.given(m.normal(m.broadcastable(x)) > 0))
    if m.chance(0.2):
        condition = m.op("LogicalNot", condition)
    if m.chance(0.25):
        return m.op("Multiply", x, m.op("Convert", condition, to="f32", destination_type="f32"))
    sides = m.random.sample([x, m.given(m.normal(m.broadcastable(x)))], 2)
    return m.op("Select", condition, *sides, to="f32")


# Along axes


@single_op()
def reduce(m: Maker, x: Value) -> Value:
    return m.op(m.pick(*REDUCTIONS), x, m.axes(x), keep_dims=m.chance(0.5))


@single_op()
def softmax(m: Maker, x: Value) -> Value:
    return m.op(m.pick("Softmax", "LogSoftmax"), x, axis=m.axis(x))


@single_op()
def cumulative_sum(m: Maker, x: Value) -> Value:
    return m.op("CumSum", x, m.axis(x), exclusive=m.chance(0.5), reverse=m.chance(0.5))


@single_op()
def top_k(m: Maker, x: Value) -> Value:
    axis, attributes = m.axis(x), {"mode": m.pick("max", "min"), "sort": m.pick("value", "index")}
    require(np.unique(x.array.astype(np.float16)).size > x.array.size * 0.9)  # equal values may come in any order
    k = m.random.randint(1, x.shape[axis])
    return m.program.add("TopK", [x, k], ["", "i32"], {**attributes, "axis": axis, "index_element_type": "i32"})[0]


@single_op()
def normalise(m: Maker, x: Value) -> Value:
    axes, eps = m.axes(x), m.pick(1e-5, 0.1)
    require(math.prod(x.shape[axis] for axis in axes) > 2)
    if m.chance(0.4):
        return m.op("NormalizeL2", x, axes, eps=eps, eps_mode=m.pick("add", "max"))
    return m.op(
        "MVN", x, axes, eps=eps, normalize_variance=m.chance(0.8), eps_mode=m.pick("INSIDE_SQRT", "OUTSIDE_SQRT")
    )


@single_op(2, 3, 4, 4, 5)
def normalise_channels(m: Maker, x: Value) -> Value:
    kind, channels = m.pick("BatchNormInference", "GroupNormalization", "LRN"), x.shape[1]
    scale, bias, mean = (m.away_from_zero([channels]) for _ in range(3))
    if kind == "LRN":
        require(x.rank > 2)
        axes = m.pick([1], list(range(2, x.rank)))
        return m.op(kind, x, axes, alpha=0.5, beta=0.75, bias=m.pick(1.0, 2.0), size=m.pick(3, 5))
    if kind == "GroupNormalization":
        return m.op(kind, x, scale, bias, num_groups=m.factors(channels, 2)[0], epsilon=0.01)
    return m.op(kind, x, scale, bias, mean, np.abs(m.away_from_zero([channels])), epsilon=0.01)


# Products and windows


@single_op()
def matmul(m: Maker, x: Value) -> Value:
    flips_x, flips_other, is_left = m.chance(0.2), m.chance(0.4), m.chance(0.8)
    inner = x.shape[-2 if x.rank > 1 and flips_x == is_left else -1]
    matrix = [m.size(), inner] if flips_other == is_left else [inner, m.size()]
    batch = [m.pick(size, 1) for size in x.shape[:-2]]
    other = m.weights(m.pick(matrix, matrix, [*batch, *matrix], [inner], [1, *batch, *matrix]), inner)
    if is_left:
        return m.op("MatMul", x, other, transpose_a=flips_x, transpose_b=flips_other)
    return m.op("MatMul", other, x, transpose_a=flips_other, transpose_b=flips_x)


@single_op(2, 3, 4)
def einsum(m: Maker, x: Value) -> Value:
    sizes = dict(zip("abcd", x.shape, strict=False)) | {"z": m.size()}
    second = m.random.sample(list(sizes), m.random.randint(1, x.rank))
    letters = sorted({*"abcd"[: x.rank], *second})
    kept = m.random.sample(letters, m.random.randint(1, len(letters)))
    other = m.weights([sizes[letter] for letter in second], 4)
    return m.op("Einsum", x, other, equation=f"{'abcd'[: x.rank]},{''.join(second)}->{''.join(kept)}")


def window(m: Maker, kernel: list[int]) -> dict[str, Any]:
    mode = m.vary("explicit", "same_upper", "same_lower", "valid")
    begin, end = ([m.random.randrange(size) if mode == "explicit" else 0 for size in kernel] for _ in range(2))
    strides = m.pick([1] * len(kernel), [2] * len(kernel), [m.pick(1, 2, 3) for _ in kernel])
    return {"strides": strides, "pads_begin": begin, "pads_end": m.pick(begin, end), "auto_pad": mode}


def kernel_for(m: Maker, x: Value) -> list[int]:
    common = m.pick(1, 1, 2, 3, 3)
    return [min(m.vary(common, 1, 2, 3), size) for size in x.shape[2:]]


def convolve(m: Maker, x: Value, weights: Value, is_transposed: bool = False) -> Value:
    """With groups if the weights have one axis more than x."""
    kernel = list(weights.shape[2 - x.rank :])
    attributes = {**window(m, kernel), "dilations": [m.vary(1, 2) for _ in kernel]}
    op = "GroupConvolution" if weights.rank > x.rank else "Convolution"
    if is_transposed:
        attributes["output_padding"] = [0] * len(kernel)
    return m.op(op + "BackpropData" * is_transposed, x, weights, **attributes)


def filter_shape(m: Maker, x: Value, is_transposed: bool = False) -> list[int]:
    groups = m.pick([], [], [x.shape[1]], m.factors(x.shape[1], 2)[:1])
    inputs, outputs = x.shape[1] // math.prod(groups), m.pick(1, m.size()) if groups else m.size()
    return [*groups, *((inputs, outputs) if is_transposed else (outputs, inputs)), *kernel_for(m, x)]


@single_op(3, 4, 4, 4, 5)
def convolution(m: Maker, x: Value) -> Value:
    is_transposed = m.chance(0.25)
    shape = filter_shape(m, x, is_transposed)
    return convolve(m, x, m.weights(shape, math.prod(shape[1 - x.rank :])), is_transposed)


@single_op(3, 4, 4, 4, 5)
def pool(m: Maker, x: Value) -> Value:
    if m.chance(0.1):
        return m.op("AdaptiveAvgPool", x, [m.random.randint(1, size) for size in x.shape[2:]])
    kernel = kernel_for(m, x)
    attributes = {**window(m, kernel), "kernel": kernel, "rounding_type": "floor"}
    if m.chance(0.5):
        return m.op("MaxPool-1", x, **attributes)
    return m.op("AvgPool", x, **attributes, **{"exclude-pad": m.chance(0.5)})


@single_op(3, 4, 4, 5)
def resize(m: Maker, x: Value) -> Value:
    axes, by_scale = list(range(2, x.rank)), m.chance(0.5)
    wanted = [m.pick(2.0, 3.0, 0.5) if by_scale else m.size() for _ in axes]
    attributes = {
        "mode": m.pick("nearest", "linear_onnx", "linear", "cubic" if x.rank == 4 else "nearest"),
        "shape_calculation_mode": "scales" if by_scale else "sizes",
        "coordinate_transformation_mode": m.pick("half_pixel", "pytorch_half_pixel", "asymmetric", "align_corners"),
        "nearest_mode": m.pick("round_prefer_floor", "floor"),
        "pads_begin": [0] * x.rank,
        "pads_end": [0] * x.rank,
    }
    return m.op("Interpolate", x, wanted, axes, **attributes, antialias=False, cube_coeff=-0.75)


@single_op(3)
def recurrent(m: Maker, x: Value) -> Value:
    op, gates, activations = m.pick(
        ("LSTMSequence", 4, ["sigmoid", "tanh", "tanh"]),
        ("GRUSequence", 3, ["sigmoid", "tanh"]),
        ("RNNSequence", 1, ["tanh"]),
    )
    (batch, steps, width), hidden = x.shape, m.size()
    direction = m.pick("forward", "reverse", "bidirectional")
    ways, count = 2 if direction == "bidirectional" else 1, 2 if gates == 4 else 1
    states = [m.given(m.normal([batch, ways, hidden])) for _ in range(count)]
    lengths = m.vary(np.full(batch, steps), m.integers(1, steps + 1, [batch]))
    weights = [m.normal([ways, gates * hidden, *last], 0.4) for last in ([width], [hidden], [])]
    attributes = {"direction": direction, "hidden_size": hidden, "activations": activations, "clip": m.vary(0.0, 0.5)}
    if gates == 3:
        attributes["linear_before_reset"] = False
    return m.pick(*m.program.add(op, [x, *states, lengths, *weights], [""] * (count + 1), attributes))


# Moving data


@single_op()
def reshape(m: Maker, x: Value) -> Value:
    at = m.random.randrange(x.rank)
    merged = [*x.shape[:at], math.prod(x.shape[at : at + 2]), *x.shape[at + 2 :]]
    divided = [*x.shape[:at], *m.factors(x.shape[at], 2), *x.shape[at + 1 :]]
    with_a_one = [*x.shape[:at], 1, *x.shape[at:]]
    shuffled = [x.shape[axis] for axis in m.order(x.rank)]
    return m.reshape(x, m.pick(merged, divided, with_a_one, shuffled, m.factors(x.array.size, m.pick(1, 2, 3, 4))))


@single_op()
def squeeze(m: Maker, x: Value) -> Value:
    ones = [axis for axis, size in enumerate(x.shape) if size == 1]
    if ones and m.chance(0.6):
        return m.op("Squeeze", x, [m.spelled(axis, x.rank) for axis in m.pick(ones, ones[:1], ones[-1:])])
    rank = x.rank + m.pick(1, 1, 2)
    return m.op("Unsqueeze", x, [m.spelled(axis, rank) for axis in sorted(m.order(rank)[: rank - x.rank])])


@single_op(2, 3, 3, 4, 4, 5)
def transpose(m: Maker, x: Value) -> Value:
    return m.transpose(x, m.order(x.rank))


@single_op()
def concat(m: Maker, x: Value) -> Value:
    axis = m.axis(x)
    shape = [m.size() if at == axis % x.rank else size for at, size in enumerate(x.shape)]
    parts = [x, m.pick(m.other(x), m.given(m.normal(shape)), x), *m.vary([], [m.other(x)])]
    return m.op("Concat", *m.random.sample(parts, len(parts)), axis=axis)


def split_along(m: Maker, x: Value, axis: int) -> list[Value]:
    size = x.shape[axis]
    require(size > 1)
    count = m.pick(*(each for each in (2, 3, 4, size) if size % each == 0))
    if count <= 8 and m.chance(0.5):
        return m.program.add("Split", [x, axis], [""] * count, {"num_splits": count})
    first = m.random.randint(1, size - 1)
    return m.program.add("VariadicSplit", [x, axis, [first, m.pick(size - first, -1)]], ["", ""], {})


@single_op()
def split(m: Maker, x: Value) -> Value:
    first, second = m.random.sample(split_along(m, x, m.axis(x)), 2)
    if m.chance(0.5):
        m.program.extra_outputs.append(second)
    return first


@single_op()
def sliced(m: Maker, x: Value) -> Value:
    axis = m.axis(x)
    size, step = x.shape[axis], m.pick(1, 1, 2, -1)
    start = m.random.randrange(size)
    stop = (
        m.pick(m.random.randint(start + 1, size), _TO_THE_END) if step > 0 else m.pick(-_TO_THE_END, start - size - 1)
    )
    return m.slice(x, axis, m.spelled(start, size), stop, step)


@single_op()
def strided_slice(m: Maker, x: Value) -> Value:
    count = m.random.randint(1, x.rank)
    begin = [m.random.randrange(size) for size in x.shape[:count]]
    end = [m.random.randint(start + 1, size) for start, size in zip(begin, x.shape, strict=False)]
    masks = {name: [int(m.chance(0.4)) for _ in begin] for name in ("begin_mask", "end_mask")}
    masks |= {name: [0] * count for name in ("new_axis_mask", "shrink_axis_mask", "ellipsis_mask")}
    if m.chance(0.5):
        at, special = m.random.randrange(count), m.pick("new_axis_mask", "shrink_axis_mask", "ellipsis_mask")
        masks["begin_mask"][at], masks["end_mask"][at], masks[special][at] = 0, 0, 1
    strides = [1 if shrinks else m.pick(1, 1, 2) for shrinks in masks["shrink_axis_mask"]]
    return m.op("StridedSlice", x, begin, end, strides, **masks)


@single_op()
def gather(m: Maker, x: Value) -> Value:
    axis = m.axis(x)
    size, batch = x.shape[axis], m.vary(0, axis % x.rank)
    shape = [*x.shape[:batch], *m.pick([], [1], [size], [m.size()], m.shape(2))]
    indices = m.integers(m.vary(0, -size), size, shape)
    if shape == [size] and m.chance(0.5):
        indices = np.array(m.pick(list(range(size)), m.order(size)))
    return m.op("Gather", x, m.given(indices), axis, batch_dims=batch)


@single_op()
def gather_elements(m: Maker, x: Value) -> Value:
    axis = m.axis(x)
    if m.chance(0.5):
        indices = [m.integers(0, size, [3]) for size in x.shape[: m.random.randint(1, x.rank)]]
        return m.op("GatherND", x, m.given(np.stack(indices, -1)), batch_dims=0)
    shape = [m.size() if at == axis % x.rank else size for at, size in enumerate(x.shape)]
    return m.op("GatherElements", x, m.given(m.integers(0, x.shape[axis], shape)), axis=axis)


@single_op()
def scatter(m: Maker, x: Value) -> Value:
    axis = m.axis(x)
    places = np.array(m.order(x.shape[axis])[: m.size()])
    shape = [len(places) if at == axis % x.rank else size for at, size in enumerate(x.shape)]
    updates = m.given(m.normal(shape))
    if m.chance(0.5):
        return m.op("ScatterUpdate", x, m.given(places), updates, axis)
    indices = np.broadcast_to(places.reshape([-1 if at == axis % x.rank else 1 for at in range(x.rank)]), shape)
    reduction = m.pick("none", "sum", "prod", "max", "mean")
    return m.op(
        "ScatterElementsUpdate", x, m.given(indices), updates, axis, reduction=reduction, use_init_val=m.chance(0.7)
    )


@single_op()
def pad(m: Maker, x: Value) -> Value:
    mode = m.pick("constant", "constant", "edge", "reflect", "symmetric")
    begin, end = ([min(m.pick(0, 0, 1, 2), size - 1) for size in x.shape] for _ in range(2))
    if mode != "constant":
        return m.op("Pad", x, begin, end, pad_mode=mode)
    begin[m.axis(x)] = m.vary(1, -1)
    return m.op("Pad", x, begin, end, m.given(np.float32(m.pick(0, 1.5))), pad_mode=mode)


@single_op()
def repeat(m: Maker, x: Value) -> Value:
    if m.chance(0.5):
        return m.op("Tile", x, [m.pick(1, 1, 2, 3) for _ in range(m.vary(x.rank, x.rank + 1, 1))])
    shape = [*m.shape(m.pick(0, 1)), *(m.size() if size == 1 else size for size in x.shape)]
    return m.op("Broadcast", x, shape, mode=m.pick("numpy", "bidirectional"))


@single_op()
def rearrange(m: Maker, x: Value) -> Value:
    kind, axis = m.pick("Roll", "ShuffleChannels", "ReverseSequence", "DepthToSpace", "SpaceToDepth"), m.axis(x)
    if kind == "Roll":
        return m.op(kind, x, [m.pick(-2, -1, 1, 5)], [axis])
    if kind == "ShuffleChannels":
        return m.op(kind, x, axis=axis, group=m.factors(x.shape[axis], 2)[0])
    if kind == "ReverseSequence":
        require(x.rank > 1)
        batch, sequence = m.order(x.rank)[:2]
        lengths = m.integers(1, x.shape[sequence] + 1, [x.shape[batch]])
        return m.op(kind, x, m.given(lengths), batch_axis=batch, seq_axis=sequence)
    require(x.rank > 2)
    return m.op(kind, x, block_size=2, mode=m.pick("blocks_first", "depth_first"))
