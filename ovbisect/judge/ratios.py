"""What the sizes of two errors say of each other, as before and after an experiment."""

from ovbisect.judge import thresholds


def is_far_below(size: float, other: float) -> bool:
    """Whether `size` is so much smaller that whatever made `other` is gone from it."""
    return size * thresholds.FAR < other


def is_clearly_below(size: float, other: float) -> bool:
    """Whether `size` is smaller by more than another draw of the same rounding explains."""
    return size * thresholds.CLEARLY < other


def are_of_one_order(first: float, second: float) -> bool:
    """Whether the same fault could have made both errors."""
    return not is_far_below(first, second) and not is_far_below(second, first)


def is_comparable(part: float, whole: float) -> bool:
    """Whether what makes the error `part` on its own is a main source of the error `whole`."""
    return part * thresholds.COMPARABLE >= whole


def is_within_scatter(size: float, other: float) -> bool:
    """Whether the noise that made `other` could make `size` in another run."""
    return size <= thresholds.SCATTER * other


def is_garbage(size: float) -> bool:
    """Whether a relative error is so large that the values have nothing to do with the right ones."""
    return size >= thresholds.SWOLLEN


def is_gross(size: float) -> bool:
    """Whether a relative error is more than any allowance for rounding accepts."""
    return size > thresholds.MOST_ALLOWED


def is_related(size: float) -> bool:
    """Whether two tensors with this relative error between them may be the same one."""
    return size <= thresholds.RELATED


def is_scaled_up(largest: float, before: float) -> bool:
    """Whether preprocessing has made values larger than anyone means it to."""
    return largest > thresholds.MOST_SCALED_UP * before
