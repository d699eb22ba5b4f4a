import math

import numpy as np
import pytest

from ovbisect.numerics.tokens import agreement


def test_agreement_is_that_worked_by_hand():
    reference = np.log([[[0.75, 0.25], [0.5, 0.5]]])
    target = np.log([[[0.25, 0.75], [0.5, 0.5]]]) + 1000  # a shift changes no probability
    assert agreement(target, reference) == pytest.approx((2, 0.5, math.log(3) / 4, math.log(3) / 2))


def test_a_banned_token_costs_nothing_and_a_nan_never_agrees():
    logits = np.array([[1.0, 0.0, -np.inf]])
    assert agreement(logits, logits) == (1, 1, 0, 0)
    spoilt = agreement(np.array([[np.nan, 0.0, 0.0]]), logits)
    assert (spoilt.top1, math.isnan(spoilt.kl_mean), math.isnan(spoilt.kl_max)) == (0, True, True)
