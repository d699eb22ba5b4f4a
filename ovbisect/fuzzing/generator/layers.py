"""Patterns around heavy ops: what passes fold into their weights, and what kernels take in after them."""

import numpy as np

from ovbisect.fuzzing.generator import single_ops as ops
from ovbisect.fuzzing.generator.maker import Maker, pattern
from ovbisect.interpreter.program import Value, require


def post_ops(m: Maker, x: Value, channel_axis: int) -> Value:
    """Elementwise ops of the kinds that a kernel applies to its own result."""
    for _ in range(m.pick(1, 1, 2, 3)):
        kind = m.pick("Multiply", "Multiply", "Add", "Add", "Subtract", "Divide", "residual", "activation")
        if kind == "residual":
            x = m.op("Add", x, m.vary(m.other(x), m.program.input(m.normal(m.broadcastable(x)))))
        elif kind == "activation" or not x.rank:
            x = m.step(x, ops.unary, ops.activation)
        else:
            x = m.op(kind, x, m.per_channel(x, channel_axis))
    return x


def _product(m: Maker, a: Value, b: Value, transpose_b: bool = False) -> Value:
    return m.op("MatMul", a, b, transpose_a=False, transpose_b=transpose_b)


@pattern(3, 4, 4, 4, 5)
def convolution_block(m: Maker, x: Value) -> Value:
    y = ops.convolution(m, x)
    return ops.normalise_channels(m, y) if m.chance(0.15) else post_ops(m, y, 1)


@pattern(3, 4, 4, 4, 5)
def scaled_convolution(m: Maker, x: Value) -> Value:
    return ops.convolution(m, m.op(m.vary("Multiply", "Add", "Divide"), x, m.per_channel(x)))


@pattern(3, 4, 4, 4, 5)
def padded_window(m: Maker, x: Value) -> Value:
    begin, end = ([m.vary(0, 0, 1), m.vary(0, 0, 1), *(m.pick(0, 1, 2) for _ in x.shape[2:])] for _ in range(2))
    begin[-1] = m.vary(begin[-1], -1)
    if m.chance(0.1):
        padded = m.op("Pad", x, begin, end, pad_mode="edge")
    else:
        padded = m.op("Pad", x, begin, end, m.given(np.float32(m.vary(0, 1.5))), pad_mode="constant")
    return m.step(padded, ops.convolution, ops.pool)


@pattern(4)
def strided_block(m: Maker, x: Value) -> Value:
    """A pass moves the stride of a 1x1 convolution to the layers before it."""
    y = m.step(x, ops.convolution, ops.convolution, ops.pool)
    y = m.op("Relu", y) if m.chance(0.5) else m.op("Add", y, m.pick(m.other(y), m.per_channel(y)))
    weights = m.weights([m.size(), y.shape[1], 1, 1], y.shape[1])
    pads = {"pads_begin": m.vary([0, 0], [1, 0]), "pads_end": m.vary([0, 0], [0, 1]), "auto_pad": "explicit"}
    return m.op("Convolution", y, weights, strides=m.vary([2, 2], [1, 2], [3, 3]), dilations=[1, 1], **pads)


@pattern(4)
def dilated_by_batches(m: Maker, x: Value) -> Value:
    blocks = [1, 1, 2, 2]
    begin = [0, 0, m.pick(0, 2), m.pick(0, 2)]
    end = [0, 0, *(2 + size % 2 for size in x.shape[2:])]
    y = ops.convolution(m, m.op("SpaceToBatch", x, blocks, begin, end))
    return m.op("BatchToSpace", y, m.vary(blocks, [1, 1, 4, 1]), [0, 0, 0, m.vary(0, 1)], [0, 0, m.pick(0, 1), 0])


@pattern(4)
def grouped_by_splitting(m: Maker, x: Value) -> Value:
    parts, outputs, kernel = ops.split_along(m, x, m.vary(1, 2)), m.size(), ops.kernel_for(m, x)
    shared, results = ops.window(m, kernel), []
    for part in parts:
        weights = m.weights([outputs, part.shape[1], *kernel], part.shape[1])
        results.append(m.op("Convolution", part, weights, **shared, dilations=[1, 1]))
    return m.op("Concat", *m.vary(results, results[::-1]), axis=m.vary(1, 2))


@pattern()
def dense_block(m: Maker, x: Value) -> Value:
    return post_ops(m, ops.matmul(m, x), -1)


@pattern()
def scaled_matmul(m: Maker, x: Value) -> Value:
    return ops.matmul(m, m.op("Multiply", x, m.pick(m.number(0.5, x), m.per_channel(x, -1))))


@pattern(2, 3, 4)
def transposed_matmul(m: Maker, x: Value) -> Value:
    def swapped(value: Value) -> Value:
        last = value.rank - 1
        require(last > 0)
        return m.transpose(value, m.vary([*range(last - 1), last, last - 1], m.order(value.rank)))

    if m.chance(0.3):
        return _product(m, x, swapped(m.other(x)))
    y = ops.matmul(m, swapped(x) if m.chance(0.7) else x)
    return swapped(y) if m.chance(0.5) else y


@pattern(3, 4)
def flattened_matmul(m: Maker, x: Value) -> Value:
    width, outputs = x.shape[-1], m.size()
    flat = m.reshape(x, [x.array.size // width, width])
    y = _product(m, flat, m.weights([outputs, width], width), transpose_b=True)
    y = m.op("Add", y, m.per_channel(y, -1)) if m.chance(0.5) else y
    return m.reshape(y, m.vary([*x.shape[:-1], outputs], [outputs, *x.shape[:-1]], [*x.shape[-2::-1], outputs]))


@pattern(2, 3)
def parallel_matmuls(m: Maker, x: Value) -> Value:
    shape, results = [m.size(), x.shape[-1]], []
    for _ in range(m.pick(2, 3)):
        y = _product(m, x, m.weights(shape, x.shape[-1]), transpose_b=True)
        results.append(m.op("Add", y, m.per_channel(y, -1)) if m.chance(0.5) else y)
    m.program.extra_outputs += results[2:]
    return m.op("Multiply", m.op("Swish", results[0]), results[1])


@pattern()
def kernel_with_post_ops(m: Maker, x: Value) -> Value:
    kernels = (
        ops.reduce,
        ops.reduce,
        ops.normalise,
        ops.normalise_channels,
        ops.pool,
        ops.resize,
        ops.softmax,
        ops.gather,
    )
    y = m.step(x, *kernels)
    return post_ops(m, y, m.pick(1, -1))


def _keys_for(m: Maker, query: Value) -> tuple[Value, Value]:
    heads = [m.vary(size, 1) for size in query.shape[:-2]]
    count, width = m.size(), query.shape[-1]
    key = m.program.input(m.normal([*heads, count, width]))
    return key, m.program.input(m.normal([*heads, count, m.vary(width, m.size())]))


@pattern(3, 4, 4)
def attention_formula(m: Maker, x: Value) -> Value:
    key, value = _keys_for(m, x)
    scale, when = m.vary(x.shape[-1] ** -0.5, 0.3), m.pick("query", "scores", "scores", "key", "never")
    query = m.op("Multiply", x, m.number(scale, x)) if when == "query" else x
    key = m.op("Multiply", key, m.number(scale, key)) if when == "key" else key
    if m.chance(0.5):
        scores = _product(m, query, key, transpose_b=True)
    else:
        scores = _product(m, query, m.transpose(key, [*range(x.rank - 2), x.rank - 1, x.rank - 2]))
    scores = m.op("Multiply", scores, m.number(scale, scores)) if when == "scores" else scores
    if m.chance(0.6):
        scores = m.op("Add", scores, m.program.input(m.normal(m.broadcastable(scores))))
    y = _product(m, m.op("Softmax", scores, axis=m.vary(m.pick(-1, scores.rank - 1), m.axis(scores))), value)
    return m.transpose(y, [0, 2, 1, 3]) if y.rank == 4 and m.chance(0.3) else y


@pattern(3, 4, 4)
def attention(m: Maker, x: Value) -> Value:
    key, value = _keys_for(m, x)
    if m.chance(0.4):
        x = m.op("Multiply", x, m.number(0.5, x))
    scores = [*(m.pick(size, 1) for size in x.shape[:-1]), key.shape[-2]]
    mask = m.normal(scores[m.random.randint(0, len(scores) - 2) :])
    visible = (mask > 0) | (np.arange(mask.shape[-1]) == 0)
    more = [m.given(m.pick(mask, visible)), m.given(np.float32(0.7))][: m.pick(0, 1, 2)]
    return m.op("ScaledDotProductAttention", x, key, value, *more, causal=not more and m.chance(0.4))


@pattern(3, 4, 4, 4)
def rotary_formula(m: Maker, x: Value) -> Value:
    width = x.shape[-1]
    require(width % 2 == 0)
    cut = m.vary(width // 2, 1)
    first, second = m.slice(x, x.rank - 1, 0, cut), m.slice(x, x.rank - 1, cut, m.pick(width, 2**31 - 1))
    turned = m.op("Concat", m.op("Multiply", second, m.number(-1.0, second)), first, axis=-1)
    shape = m.vary([*[1] * (x.rank - 2), *x.shape[-2:]], m.broadcastable(x))
    cos, sin = (m.program.input(m.normal(shape)) for _ in range(2))
    return m.op("Add", m.op("Multiply", x, cos), m.op("Multiply", turned, sin))
