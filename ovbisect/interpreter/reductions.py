"""Reductions and running sums."""

from collections.abc import Callable
from typing import Any

import numpy as np

from ovbisect.interpreter.registry import Flow, Rounds, axes_of, define, shrinkage
from ovbisect.model.graph import Node
from ovbisect.numerics.rounding import Array


def _extreme(x: Array, highest: bool) -> Any:
    if x.dtype.kind in "iu":
        return np.iinfo(x.dtype).max if highest else np.iinfo(x.dtype).min
    return highest if x.dtype.kind == "b" else np.inf if highest else -np.inf


def _mean(x: Array, axis: tuple[int, ...], keepdims: bool) -> Array:
    total = x.sum(axis, keepdims=keepdims)
    count = x.size // max(np.size(total), 1)
    return total / count if x.dtype.kind == "f" else (total - np.fmod(total, count)) // count


def _reduction(name: str, function: Callable[..., Array], flow: Flow, rounds: Rounds = Rounds.NEVER) -> None:
    @define(name, flow=flow, rounds=rounds, terms=shrinkage)
    def reduce(node: Node, x: Array, axes: Array) -> Array:
        along = axes_of(axes, x.ndim) if x.ndim else ()
        return function(x, axis=along, keepdims=node.attributes["keep_dims"])


_reduction("ReduceSum", np.sum, Flow.MONOTONE, Rounds.SUM)
_reduction("ReduceMean", _mean, Flow.MONOTONE, Rounds.SUM)
_reduction("ReduceProd", np.prod, Flow.MIXES, Rounds.ARGUMENT)
_reduction("ReduceMax", lambda x, **kw: x.max(initial=_extreme(x, highest=False), **kw), Flow.MONOTONE)
_reduction("ReduceMin", lambda x, **kw: x.min(initial=_extreme(x, highest=True), **kw), Flow.MONOTONE)
_reduction("ReduceL1", lambda x, **kw: np.abs(x).sum(**kw), Flow.MIXES, Rounds.RESULT)
_reduction("ReduceL2", lambda x, **kw: np.sqrt(np.square(x).sum(**kw)), Flow.MIXES, Rounds.RESULT)
_reduction("ReduceLogicalAnd", np.all, Flow.MONOTONE)
_reduction("ReduceLogicalOr", np.any, Flow.MONOTONE)


@define(
    "CumSum",
    flow=Flow.MONOTONE,
    rounds=Rounds.SUM,
    terms=lambda node, inputs, result: result.shape[inputs[1].item() if len(inputs) > 1 else 0],
)
def cum_sum(node: Node, x: Array, axis: Array | None = None) -> Array:
    along = 0 if axis is None else axis.item()
    rows = np.moveaxis(x, along, -1)
    direction = -1 if node.attributes["reverse"] else 1
    sums = np.cumsum(rows[..., ::direction], -1)
    if node.attributes["exclusive"]:
        sums = np.concatenate([np.zeros_like(sums[..., :1]), sums[..., :-1]], -1)
    return np.moveaxis(sums[..., ::direction], -1, along)
