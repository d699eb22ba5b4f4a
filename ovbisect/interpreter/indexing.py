"""Ops that pick or place elements by index."""

import math
from typing import Any

import numpy as np

from ovbisect.interpreter.registry import Flow, Rounds, always, define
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


def _ranking(node: Node, x: Array) -> Array:
    """Indices along the last axis, best first; among equals, the lowest first."""
    if node.attributes["mode"] == "min":
        return np.argsort(x, axis=-1, kind="stable")
    return x.shape[-1] - 1 - np.argsort(x[..., ::-1], axis=-1, kind="stable")[..., ::-1]


# With sort=none the order of the result is open, so no reference can exist.
@define("TopK", flow=Flow.MONOTONE, steps=always, supports=lambda node: node.attributes["sort"] != "none")
def top_k(node: Node, x: Array, k: Array) -> tuple[Array, Array]:
    axis = node.attributes["axis"]
    rows = np.moveaxis(x, axis, -1)
    best = _ranking(node, rows)[..., : k.item()]
    if node.attributes["sort"] == "index":
        best = np.sort(best, axis=-1)
    return np.moveaxis(np.take_along_axis(rows, best, -1), -1, axis), np.moveaxis(best, -1, axis)


def top_k_ties(node: Node, x: Array, k: Array, doubt: Array) -> Array:
    """The places of TopK's result where a neighbour in rank lies within `doubt` of the value chosen."""
    axis, count = node.attributes["axis"], k.item()
    rows = np.moveaxis(x, axis, -1)
    order = _ranking(node, rows)
    values = np.take_along_axis(rows, order, -1).astype(np.float64)
    reach = np.take_along_axis(np.moveaxis(np.broadcast_to(doubt, x.shape), axis, -1), order, -1)
    distance, overlap = np.abs(np.diff(values, axis=-1)), reach[..., 1:] + reach[..., :-1]
    # Equal values have a defined order only if the sort is stable.
    close = distance < overlap if node.attributes.get("stable") else distance <= overlap
    edge = np.zeros((*close.shape[:-1], 1), bool)
    ahead, behind = np.concatenate([close, edge], -1)[..., :count], np.concatenate([edge, close], -1)[..., :count]
    tied = np.broadcast_to(ahead[..., -1:], ahead.shape) if node.attributes["sort"] == "index" else ahead | behind
    return np.moveaxis(tied, -1, axis)
