"""How far two language models' next-token distributions are apart."""

from typing import NamedTuple

import numpy as np

from ovbisect.numerics.rounding import Array


class Agreement(NamedTuple):
    tokens: int
    top1: float
    """The share of positions at which both find the same token likeliest."""
    kl_mean: float
    kl_max: float
    """Of KL(reference || target), in nats. NaN if the target's logits hold one."""


def agreement(actual: Array, expected: Array) -> Agreement:
    """Logits of one shape, with the vocabulary last. One position at a time is widened."""
    rows = zip(*(each.reshape(-1, each.shape[-1]) for each in (actual, expected)), strict=True)
    same, divergences = np.array([_compare(*pair) for pair in rows]).T
    return Agreement(len(same), float(same.mean()), float(divergences.mean()), float(divergences.max()))


def _compare(actual: Array, expected: Array) -> tuple[bool, float]:
    with np.errstate(invalid="ignore"):
        ours, theirs = _log_softmax(actual), _log_softmax(expected)
        divergence = np.sum(np.exp(theirs) * (theirs - ours), where=theirs != -np.inf)
    return bool(actual.argmax() == expected.argmax()) and not np.isnan(divergence), np.maximum(divergence, 0)


def _log_softmax(logits: Array) -> Array:
    shifted = logits.astype(np.float64) - logits.max()
    return shifted - np.log(np.exp(shifted).sum())
