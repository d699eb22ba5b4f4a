"""Do a random op's draws have the mean and the spread that they should?"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from ovbisect.judge.thresholds import BY_CHANCE, MOST_ALLOWED
from ovbisect.numerics.rounding import FORMATS, Array


class Law(NamedTuple):
    """The mean and the standard deviation of each element. They broadcast to the draws."""

    mean: Array | float
    spread: Array | float
    widest: float = 0.0
    """For a law that may have rare, distant values: how far one can lie from the mean. Only the mean is tested then."""


class Moments(NamedTuple):
    """What the draws showed, in units of the right standard deviation."""

    draws: int
    offset: float
    """Right draws give 0."""
    spread: float
    """Right draws give 1."""
    excess: float
    """How far the worse of the two lies beyond what chance and rounding explain."""

    @property
    def are_off(self) -> bool:
        return not self.excess <= 0

    @property
    def are_wrong(self) -> bool:
        """Whether they are off by more than any allowance accepts. A NaN is."""
        return not self.excess <= MOST_ALLOWED


def moments_of(calls: Sequence[tuple[Array, Law]], precision: str) -> Moments | None:
    """Returns the moments of one op's independent draws; None if no element has a spread."""
    from scipy.special import chdtri

    scores, rounding, reach = [], 0.0, 0.0
    for values, law in calls:
        mean, deviation = (np.broadcast_to(each, values.shape) for each in (law.mean, law.spread))
        varies = deviation > 0
        if varies.any():
            scores.append((values[varies] - mean[varies]) / deviation[varies])
            reach = max(reach, law.widest / deviation[varies].min())
            if values.dtype.kind == "f":
                rounding = max(
                    rounding, FORMATS[precision].unit_roundoff * np.abs(mean[varies] / deviation[varies]).max()
                )
    if not scores:
        return None
    pooled = np.concatenate(scores)
    count, offset, spread = pooled.size, float(pooled.mean()), math.sqrt(np.mean(pooled**2))
    # Bernstein's bound for the mean, and the quantiles of chi-squared for the spread. A uniform law stays within both.
    rarity = -math.log(BY_CHANCE) / count
    excesses = [abs(offset) - math.sqrt(2 * rarity) - reach * rarity]
    if not reach:
        least, most = (math.sqrt(chdtri(count, tail) / count) for tail in (1 - BY_CHANCE, BY_CHANCE))
        excesses += [least - spread, spread - most]
    return Moments(count, offset, float(pooled.std()), float(np.max(excesses)) - rounding)
