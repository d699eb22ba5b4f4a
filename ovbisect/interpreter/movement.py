"""Ops that make or rearrange tensors by shape alone."""

import math
from typing import Any

import numpy as np

from ovbisect.interpreter.registry import Flow, Rounds, axes_of, define, ints
from ovbisect.interpreter.windows import padded
from ovbisect.model import elements
from ovbisect.model.graph import Node
from ovbisect.numerics.rounding import Array


@define("Identity", "Assign", flow=Flow.MOVES)
def identity(node: Node, x: Array) -> Array:
    return x


@define("ReadValue", flow=Flow.MOVES)
def read_value(node: Node, initial: Array | None = None) -> Array:
    """The state as it is on a fresh request."""
    return np.zeros([d.least for d in node.outputs[0].shape or ()]) if initial is None else initial


@define("RandomUniform", flow=Flow.SHAPE)
def random_uniform(node: Node, shape: Array, low: Array, high: Array) -> Array:
    """Only the shape counts: every probe pins random values."""
    return np.full(ints(shape), (low.item() + high.item()) / 2)


@define("ShapeOf", flow=Flow.SHAPE)
def shape_of(node: Node, x: Array) -> Array:
    return np.array(x.shape, np.int64)


@define("Reshape", flow=Flow.MOVES)
def reshape(node: Node, x: Array, pattern: Array) -> Array:
    sizes = ints(pattern)
    copied = [axis for axis, size in enumerate(sizes) if size == 0 and node.attributes["special_zero"]]
    if -1 in sizes and x.size == 0:
        # Copied axes cancel, so that -1 has a value even when one of them is empty.
        rest = math.prod(size for axis, size in enumerate(x.shape) if axis not in copied)
        given = math.prod(size for axis, size in enumerate(sizes) if axis not in copied and size != -1)
        sizes[sizes.index(-1)] = rest // given if given else 0
    return x.reshape([x.shape[axis] if axis in copied else size for axis, size in enumerate(sizes)])


@define("Squeeze", flow=Flow.MOVES)
def squeeze(node: Node, x: Array, axes: Array | None = None) -> Array:
    if axes is None or not axes.size or not x.ndim:
        return x.squeeze()
    return x.squeeze(tuple(axis for axis in axes_of(axes, x.ndim) if x.shape[axis] == 1))


@define("Unsqueeze", flow=Flow.MOVES)
def unsqueeze(node: Node, x: Array, axes: Array) -> Array:
    return np.expand_dims(x, tuple(set(ints(axes))))


@define("Transpose", flow=Flow.MOVES)
def transpose(node: Node, x: Array, order: Array) -> Array:
    return x.transpose(ints(order) or None)


@define("Concat", flow=Flow.MOVES)
def concat(node: Node, *parts: Array) -> Array:
    return np.concatenate(parts, node.attributes["axis"])


@define("Split", flow=Flow.MOVES)
def split(node: Node, x: Array, axis: Array) -> tuple[Array, ...]:
    return tuple(np.split(x, node.attributes["num_splits"], axis.item()))


@define("VariadicSplit", flow=Flow.MOVES)
def variadic_split(node: Node, x: Array, axis: Array, lengths: Array) -> tuple[Array, ...]:
    sizes = ints(lengths)
    rest = x.shape[axis.item()] - sum(size for size in sizes if size != -1)
    return tuple(np.split(x, np.cumsum([rest if size == -1 else size for size in sizes])[:-1], axis.item()))


@define("Broadcast", flow=Flow.MOVES, supports=lambda node: node.attributes["mode"].lower() != "pdpd")
def broadcast(node: Node, x: Array, target: Array, mapping: Array | None = None) -> Array:
    shape, mode = tuple(ints(target)), node.attributes["mode"].lower()
    if mode == "bidirectional":
        shape = np.broadcast_shapes(x.shape, shape)
    elif mode != "numpy" and mapping is not None and x.ndim:
        sizes = dict(zip(ints(mapping), x.shape, strict=True))
        x = x.reshape([sizes.get(axis, 1) for axis in range(len(shape))])
    return np.broadcast_to(x, shape)


@define("Tile", flow=Flow.MOVES)
def tile(node: Node, x: Array, repeats: Array) -> Array:
    return np.tile(x, [max(count, 0) for count in ints(repeats)])


@define("Pad", flow=Flow.MOVES)
def pad(node: Node, x: Array, begin: Array, end: Array, fill: Array | None = None) -> Array:
    pads = list(zip(ints(begin), ints(end), strict=True))
    return padded(x, pads, 0 if fill is None else fill.item(), node.attributes["pad_mode"])


@define("Slice", flow=Flow.MOVES)
def slice_(node: Node, x: Array, start: Array, stop: Array, step: Array, axes: Array | None = None) -> Array:
    index = [slice(None)] * x.ndim
    along = range(start.size) if axes is None else ints(axes)
    for axis, *bounds in zip(along, ints(start), ints(stop), ints(step), strict=True):
        index[axis] = slice(*bounds)
    return x[tuple(index)]


@define("SliceScatter", flow=Flow.MONOTONE)
def slice_scatter(node: Node, x: Array, updates: Array, *bounds: Array) -> Array:
    result = x.copy()
    slice_(node, result, *bounds)[...] = updates
    return result


@define("StridedSlice", flow=Flow.MOVES)
def strided_slice(node: Node, x: Array, begin: Array, end: Array, stride: Array | None = None) -> Array:
    def masked(name: str, position: int) -> bool:
        mask = node.attributes[f"{name}_mask"]
        return position < len(mask) and bool(mask[position])

    index: list[Any] = []
    steps = [1] * begin.size if stride is None else ints(stride)
    for at, (first, last, step) in enumerate(zip(ints(begin), ints(end), steps, strict=True)):
        if masked("ellipsis", at):
            index.append(...)
        elif masked("new_axis", at):
            index.append(None)
        elif masked("shrink_axis", at):
            index.append(0 if masked("begin", at) else first)
        else:
            index.append(slice(None if masked("begin", at) else first, None if masked("end", at) else last, step))
    return x[tuple(index)]


@define("Reverse", flow=Flow.MOVES)
def reverse(node: Node, x: Array, axes: Array) -> Array:
    return np.flip(x, tuple(ints(np.flatnonzero(axes) if node.attributes["mode"] == "mask" else axes)))


@define("Roll", flow=Flow.MOVES)
def roll(node: Node, x: Array, shift: Array, axes: Array) -> Array:
    return np.roll(x, ints(shift), ints(axes))


@define("Range", flow=Flow.MIXES, rounds=Rounds.SUM, terms=lambda node, inputs, result: result.size)
def range_(node: Node, start: Array, stop: Array, step: Array) -> Array:
    bounds = [value.item() for value in (start, stop, step)]
    first, last, by = bounds if elements.is_float(node.outputs[0].element) else map(int, bounds)
    return first + by * np.arange(max(0, int(-((first - last) // by))))


@define("Eye", flow=Flow.MIXES)
def eye(node: Node, rows: Array, columns: Array, diagonal: Array, batch: Array | None = None) -> Array:
    matrix = np.eye(rows.item(), columns.item(), diagonal.item())
    return matrix if batch is None else np.broadcast_to(matrix, (*ints(batch), *matrix.shape))


@define("DepthToSpace", flow=Flow.MOVES)
def depth_to_space(node: Node, x: Array) -> Array:
    block, (batch, depth, *space) = node.attributes["block_size"], x.shape
    rank, channels = len(space), depth // block ** len(space)
    if node.attributes["mode"] == "blocks_first":
        x = np.moveaxis(x.reshape(batch, *[block] * rank, channels, *space), rank + 1, 1)
    x = x.reshape(batch, channels, *[block] * rank, *space)
    order = [axis for i in range(rank) for axis in (2 + rank + i, 2 + i)]
    return x.transpose(0, 1, *order).reshape(batch, channels, *[size * block for size in space])


@define("SpaceToDepth", flow=Flow.MOVES)
def space_to_depth(node: Node, x: Array) -> Array:
    block, (batch, channels, *space) = node.attributes["block_size"], x.shape
    x = x.reshape(batch, channels, *[part for size in space for part in (size // block, block)])
    blocks, coarse = range(3, x.ndim, 2), range(2, x.ndim, 2)
    depth = (*blocks, 1) if node.attributes["mode"] == "blocks_first" else (1, *blocks)
    shape = (batch, channels * block ** len(space), *[size // block for size in space])
    return x.transpose(0, *depth, *coarse).reshape(shape)


@define("SpaceToBatch", flow=Flow.MOVES)
def space_to_batch(node: Node, x: Array, blocks: Array, begin: Array, end: Array) -> Array:
    x, sizes = padded(x, list(zip(ints(begin), ints(end), strict=True))), ints(blocks)[1:]
    coarse = [size // block for size, block in zip(x.shape[1:], sizes, strict=True)]
    split = x.reshape(len(x), *[part for pair in zip(coarse, sizes, strict=True) for part in pair])
    return split.transpose(*range(2, split.ndim, 2), 0, *range(1, split.ndim, 2)).reshape(-1, *coarse)


@define("BatchToSpace", flow=Flow.MOVES)
def batch_to_space(node: Node, x: Array, blocks: Array, begin: Array, end: Array) -> Array:
    sizes, rank = ints(blocks)[1:], x.ndim - 1
    order = [axis for at in range(rank) for axis in (rank + 1 + at, at)]
    spread = x.reshape(*sizes, -1, *x.shape[1:]).transpose(rank, *order)
    whole = spread.reshape(-1, *[size * block for size, block in zip(x.shape[1:], sizes, strict=True)])
    return padded(whole, [(-a, -b) for a, b in zip(ints(begin), ints(end), strict=True)])


@define("ShuffleChannels", flow=Flow.MOVES)
def shuffle_channels(node: Node, x: Array) -> Array:
    axis, groups = node.attributes["axis"] % x.ndim, node.attributes["group"]
    grouped = x.reshape(*x.shape[:axis], groups, x.shape[axis] // groups, *x.shape[axis + 1 :])
    return grouped.swapaxes(axis, axis + 1).reshape(x.shape)
