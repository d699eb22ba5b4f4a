"""Did rounding decide which experts a router chose?"""

import numpy as np

from ovbisect.judge import thresholds
from ovbisect.numerics.rounding import Array


def other_choices(scores: Array, chosen: Array) -> int | None:
    """Returns for how many tokens these aren't the best by the reference's scores. None if one is no near tie."""
    if scores.shape[:-1] != chosen.shape[:-1] or not np.isfinite(scores).all() or not chosen.size:
        return None
    if chosen.min() < 0 or chosen.max() >= scores.shape[-1]:
        return None
    best = np.sort(scores, -1)[..., -chosen.shape[-1] :]
    shortfall = (best - np.sort(np.take_along_axis(scores, chosen, -1), -1)).max(-1)
    if np.any(shortfall > thresholds.NEAR_TIE_OF_EXPERTS * np.ptp(scores, axis=-1)):
        return None
    return int(np.count_nonzero(shortfall > 0))
