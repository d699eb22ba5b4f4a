"""Average and maximum pooling."""

import math

import numpy as np

from ovbisect.interpreter.registry import Flow, Rounds, define, ints, shrinkage
from ovbisect.interpreter.windows import covering, offsets, padded, slide
from ovbisect.model.graph import Node
from ovbisect.numerics.rounding import Array


@define("AvgPool", flow=Flow.MONOTONE, rounds=Rounds.SUM, terms=lambda node, *_: math.prod(node.attributes["kernel"]))
def avg_pool(node: Node, x: Array) -> Array:
    axes = slide(node, x.shape[2:], node.attributes["kernel"])
    counted: Array = np.ones(x.shape[2:])
    if node.attributes["exclude-pad"]:
        counted = covering(counted, axes)
    else:
        # Padding counts, but not the overhang that rounding up adds beyond it.
        counted = padded(counted, [(axis.begin, axis.end) for axis in axes], 1)
        counted = padded(counted, [(0, axis.reach - size) for axis, size in zip(axes, counted.shape, strict=True)])
    source = covering(x.astype(np.float64), axes)
    total, count = (sum(values[index] for _, index in offsets(axes)) for values in (source, counted))
    mean = np.asarray(total / np.maximum(count, 1))
    return mean if x.dtype.kind == "f" else np.rint(mean)


@define("MaxPool", flow=Flow.MONOTONE)
def max_pool(node: Node, x: Array) -> tuple[Array, ...]:
    axes = slide(node, x.shape[2:], node.attributes["kernel"])
    source = covering(x, axes, -np.inf if x.dtype.kind == "f" else np.iinfo(x.dtype).min)
    # Indices count from the start of the axes from `axis` on.
    numbered = x.shape[node.attributes.get("axis", 0) :]
    places = covering(np.broadcast_to(np.arange(math.prod(numbered)).reshape(numbered), x.shape), axes, -1)
    windows = [index for _, index in offsets(axes)]
    best, where = source[windows[0]], places[windows[0]]
    for index in windows[1:]:
        where = np.where((source[index] > best) | (where < 0), places[index], where)
        best = np.maximum(best, source[index])
    return (best, where)[: len(node.outputs)]


@define("AdaptiveAvgPool", flow=Flow.MONOTONE, rounds=Rounds.SUM, terms=shrinkage)
def adaptive_avg_pool(node: Node, x: Array, sizes: Array) -> Array:
    for axis, count in enumerate(ints(sizes), start=2):
        size = x.shape[axis]
        bins = [np.arange(i * size // count, -(-(i + 1) * size // count)) for i in range(count)]
        x = np.stack([x.take(indices, axis).mean(axis) for indices in bins], axis)
    return x
