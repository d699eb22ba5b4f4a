"""How a tensor's error is spread: over sizes, and over channels."""

from dataclasses import dataclass

import numpy as np

from ovbisect.numerics.metrics import align
from ovbisect.numerics.rounding import Array

_BINS_A_DECADE, _DECADES = 2, (-10, 4)
_MOST_BARS = 256
_TELLING = 0.25


@dataclass(frozen=True)
class Spread:
    """Errors are relative to the RMS of the reference's whole tensor."""

    tensor: str
    shape: tuple[int, ...]
    exact: int
    lost: int
    """How many elements are equal, and how many are NaN or Inf on one side only."""
    edges: tuple[float, ...]
    counts: tuple[int, ...]
    """A histogram of the others. Its first and last bins also hold whatever lies beyond them."""
    axis: int | None
    """That of the channels, unless the error varies much more along another."""
    by_channel: tuple[float, ...]
    """The RMS error at each index of that axis. A lost element counts as an error of 1."""
    channels_a_bar: int
    """For a long axis, each figure is the largest of so many."""


def spread_of(name: str, actual: Array, expected: Array, precision: str) -> Spread | None:
    if actual.shape != expected.shape or not actual.size:
        return None
    pair = align(actual, expected, precision)
    lost = np.zeros(pair.gap.size, bool) if pair.mismatched is None else pair.mismatched & (pair.gap == 0)
    with np.errstate(over="ignore"):
        errors = np.minimum(pair.gap / (pair.rms or pair.gap.max() or 1.0), 1e100)
    least, most = (_BINS_A_DECADE * decade for decade in _DECADES)
    bins = np.clip(np.floor(_BINS_A_DECADE * np.log10(errors[errors > 0])), least, most - 1).astype(int)
    counts = np.bincount(bins - least, minlength=most - least)
    edges = 10 ** (np.arange(least, most + 1) / _BINS_A_DECADE)

    squares = np.where(lost, 1.0, errors**2).reshape(actual.shape)
    axes = range(squares.ndim)
    profiles = {at: np.sqrt(squares.mean(tuple(set(axes) - {at}))) for at in axes if squares.shape[at] > 1}
    usual = 1 if squares.ndim >= 4 else squares.ndim - 1
    scores = {at: _unevenness(each, squares.size) + _TELLING * (at == usual) for at, each in profiles.items()}
    axis = max(scores, key=scores.__getitem__, default=None)
    profile = np.sqrt(squares.reshape(1)) if axis is None else profiles[axis]
    width = -(-profile.size // _MOST_BARS)
    return Spread(
        name,
        actual.shape,
        int(np.count_nonzero((errors == 0) & ~lost)),
        int(lost.sum()),
        tuple(edges.tolist()),
        tuple(counts.tolist()),
        axis,
        tuple(np.maximum.reduceat(profile, np.arange(0, profile.size, width)).tolist()),
        width,
    )


def _unevenness(profile: Array, elements: int) -> float:
    """Means of fewer elements vary more by chance, so that much is taken off."""
    return float(profile.std() / (profile.mean() or 1) - (2 * elements / profile.size) ** -0.5)
