"""Is an error on a longer text larger than the same sides' error on the usual one explains?"""

from ovbisect.judge import thresholds, tolerances
from ovbisect.numerics.rounding import FORMATS


def has_grown(size: float, usual: float, positions: int) -> bool:
    """Whether the longer text, which spans so many positions, needs a look at every layer. A size of NaN does."""
    # RoPE multiplies a position by a frequency of up to 1 in f32, so an angle is off by the position's own rounding.
    angles = min(positions * FORMATS["f32"].unit_roundoff, thresholds.MOST_FROM_ANGLES)
    return not size <= thresholds.SCATTER * usual + tolerances.floor("f32").rel_l2 + angles
