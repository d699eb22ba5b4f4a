"""Is the outputs' error on some inputs larger than their error on others, whose layers were all checked, explains?"""

from ovbisect.judge import thresholds, tolerances
from ovbisect.numerics.rounding import FORMATS


def has_grown(size: float, usual: float, positions: int = 0) -> bool:
    """`positions` is how many a longer text spans. A size of NaN has grown."""
    # RoPE multiplies a position by a frequency of up to 1 in f32, so an angle is off by the position's own rounding.
    angles = min(positions * FORMATS["f32"].unit_roundoff, thresholds.MOST_FROM_ANGLES)
    return not size <= thresholds.SCATTER * usual + tolerances.floor("f32").rel_l2 + angles
