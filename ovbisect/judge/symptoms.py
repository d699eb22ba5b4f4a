"""What is wrong with a tensor, where its relative L2 error doesn't say it."""

from ovbisect.judge.tolerances import Tolerance
from ovbisect.numerics.metrics import Error
from ovbisect.words import percent


def symptom_of(error: Error, tolerance: Tolerance) -> str:
    if not error.same_shape:
        return "the output has the wrong shape"
    if error.mismatches:
        elements = "1 element is" if error.mismatches == 1 else f"{error.mismatches:,} elements are"
        return f"{elements} NaN or Inf on one side only" if error.lost else f"{elements} wrong"
    if error.rel_l2 > tolerance.rel_l2:
        return ""
    if error.peak > tolerance.peak:
        which, size, limit = "worst", error.peak, tolerance.peak
    else:
        which, size, limit = "median", error.median, tolerance.median
    return f"the {which} element is off by {percent(size)} of the RMS, where rounding explains {percent(limit)}"
