"""Ops that pick or place elements by index."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from ovbisect.interpreter.registry import Flow, Rounds, define, ints
from ovbisect.model.graph import Node
from ovbisect.numerics.rounding import Array

_SCATTER_REDUCTIONS = {"sum": np.add, "sub": np.subtract, "prod": np.multiply, "min": np.minimum, "max": np.maximum}


@define("Gather", flow=Flow.MOVES)
def gather(node: Node, x: Array, indices: Array, axis: Array) -> Array:
    along, batch = axis.item() % x.ndim, node.attributes.get("batch_dims", 0)
    batch += indices.ndim if batch < 0 else 0
    size, count = x.shape[along], math.prod(x.shape[:batch])
    shape = (*x.shape[:along], *indices.shape[batch:], *x.shape[along + 1 :])
    if not size or not math.prod(shape):
        return np.zeros(shape, x.dtype)
    wanted = indices.astype(np.int64).reshape(count, -1)
    rows = x.reshape(count, math.prod(x.shape[batch:along]), size, -1)
    picked = rows[np.arange(count)[:, None], :, wanted % size]
    # The specification gives zeros for an index that is out of range.
    picked[(wanted < -size) | (wanted >= size)] = 0
    return picked.swapaxes(1, 2).reshape(shape)


def _element_index(indices: Array, axis: int) -> tuple[Array, ...]:
    grid: list[Array] = list(np.indices(indices.shape, sparse=True))
    grid[axis] = indices.astype(np.int64)
    return tuple(grid)


@define("GatherElements", flow=Flow.MOVES)
def gather_elements(node: Node, x: Array, indices: Array) -> Array:
    return x[_element_index(indices, node.attributes["axis"])]


@define("GatherND", flow=Flow.MOVES)
def gather_nd(node: Node, x: Array, indices: Array) -> Array:
    batch = node.attributes["batch_dims"]
    leading = np.indices(indices.shape[:-1], sparse=True)[:batch]
    picked = x[(*leading, *np.moveaxis(indices.astype(np.int64), -1, 0))]
    # GatherND-5 merges the batch axes.
    return (
        picked.reshape(math.prod(x.shape[:batch]), *picked.shape[batch:]) if node.version < 8 and batch > 1 else picked
    )


def _scatter(node: Node, x: Array, index: tuple[Array, ...], updates: Array) -> Array:
    result, reduction = x.copy(), node.attributes.get("reduction", "none")
    if reduction == "none":
        result[index] = updates
    else:
        _SCATTER_REDUCTIONS[reduction].at(result, index, updates)
    return result


def _plain_scatter(node: Node) -> bool:
    reduction = node.attributes.get("reduction", "none")
    return reduction == "none" or (reduction in _SCATTER_REDUCTIONS and node.attributes.get("use_init_val", True))


@define("ScatterNDUpdate", flow=Flow.MONOTONE, rounds=Rounds.IF_INEXACT, supports=_plain_scatter)
def scatter_nd(node: Node, x: Array, indices: Array, updates: Array) -> Array:
    shape = (*indices.shape[:-1], *x.shape[indices.shape[-1] :])
    return _scatter(node, x, tuple(np.moveaxis(indices.astype(np.int64), -1, 0)), updates.reshape(shape))


@define("ScatterElementsUpdate", flow=Flow.MONOTONE, rounds=Rounds.IF_INEXACT, supports=_plain_scatter)
def scatter_elements(node: Node, x: Array, indices: Array, updates: Array, axis: Array) -> Array:
    return _scatter(node, x, _element_index(indices, axis.item()), updates)


@define("ScatterUpdate", flow=Flow.MONOTONE)
def scatter_update(node: Node, x: Array, indices: Array, updates: Array, axis: Array) -> Array:
    result = x.copy()
    index: Any = (*[slice(None)] * (axis.item() % x.ndim), indices.astype(np.int64))
    result[index] = updates
    return result


@define("NonZero", flow=Flow.MIXES)
def non_zero(node: Node, x: Array) -> Array:
    return np.array(np.nonzero(np.atleast_1d(x))) if x.ndim or x else np.zeros((0, 0))


@define("OneHot", flow=Flow.MIXES)
def one_hot(node: Node, indices: Array, depth: Array, on: Array, off: Array) -> Array:
    if node.attributes.get("negative_indices_mode") == "normalize":
        indices = np.where(indices < 0, indices + depth.item(), indices)
    hot = np.where(indices[..., None] == np.arange(depth.item()), on.item(), off.item())
    return np.moveaxis(hot, -1, node.attributes["axis"])


@define("ReverseSequence", flow=Flow.MOVES)
def reverse_sequence(node: Node, x: Array, lengths: Array) -> Array:
    axes = (node.attributes["batch_axis"], node.attributes["seq_axis"])
    return np.moveaxis(reversed_within(np.moveaxis(x, axes, (0, 1)), lengths), (0, 1), axes)


def reversed_within(x: Array, lengths: Array) -> Array:
    """Reverse the first `lengths[b]` steps of each x[b]."""
    steps, ends = np.arange(x.shape[1]), lengths.astype(np.int64)[:, None]
    return x[np.arange(len(x))[:, None], np.where(steps < ends, ends - 1 - steps, steps)]


def _bag_terms(node: Node, inputs: Sequence[Array], result: Array) -> float:
    return inputs[1].size


@define("EmbeddingBagPacked", "EmbeddingBagPackedSum", flow=Flow.MIXES, rounds=Rounds.SUM, terms=_bag_terms)
def packed_bags(node: Node, table: Array, indices: Array, weights: Array | None = None) -> Array:
    rows = table[indices] if weights is None else (table[indices].T * weights.T).T
    return rows.mean(1) if node.attributes.get("reduction") == "mean" else rows.sum(1)


@define("EmbeddingBagOffsets", "EmbeddingBagOffsetsSum", flow=Flow.MIXES, rounds=Rounds.SUM, terms=_bag_terms)
def bags(
    node: Node, table: Array, indices: Array, starts: Array, default: Array | None = None, weights: Array | None = None
) -> Array:
    rows = table[indices] if weights is None else (table[indices].T * weights).T
    empty = np.zeros(table.shape[1:]) if default is None or default.item() < 0 else table[default.item()]
    reduce = np.mean if node.attributes.get("reduction") == "mean" else np.sum
    return np.array([reduce(bag, 0) if len(bag) else empty for bag in np.split(rows, ints(starts))[1:]])
