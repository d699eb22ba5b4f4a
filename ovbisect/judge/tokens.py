"""Whether two tokens were so close that rounding may choose either."""

from ovbisect.judge.thresholds import NEAR_TIE


def is_near_tie(margin: float) -> bool:
    """`margin` is the distance of their logits."""
    return margin <= NEAR_TIE
