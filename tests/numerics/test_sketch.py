import math

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from ovbisect.numerics.sketch import sketch
from ovbisect.numerics.spread import spread_of


def test_the_directions_never_change():
    found = sketch([np.arange(70_000) % 7, np.arange(3)], 0.0)
    assert [round(each, 6) for each in found.projections] == [4.681368, 6.106449, -2.492771, -2.930347]


@given(st.integers(2, 140_000), st.integers(0, 2**32), st.sampled_from(["one", "swap", "all"]))
def test_the_distance_is_about_the_rms_of_any_change(size, seed, kind):
    random = np.random.default_rng(seed)
    values = random.standard_normal(size)
    changed, places = values.copy(), random.choice(size, 2, replace=False)
    if kind == "all":
        changed *= 1.01
    else:
        changed[places] = values[places[::-1]] if kind == "swap" else values[places] + [1, 0]
    rms = math.sqrt(np.mean((changed - values) ** 2))
    assert rms / 20 < sketch([values], 0).distance(sketch([changed], 0)) < 3 * rms


def test_a_rounded_sketch_admits_its_own_tensor_whatever_it_holds():
    for values in (
        np.array([np.nan, -np.inf, -3e38, 2.5]),
        np.zeros(3),
        np.zeros((0, 2)),
        np.array(True),
        np.array(1e-40),
    ):
        assert sketch([values], 1e-5).rounded().admits(sketch([values], 1e-5))
    assert not sketch([np.zeros(3)], 1e-5).admits(sketch([np.zeros(4)], 1e-5))


def test_a_spread_counts_every_element_and_finds_the_wrong_channel():
    expected = np.random.default_rng(0).standard_normal((2, 8, 5, 600))
    actual = expected.copy()
    actual[:, 3] += 0.05 * math.sqrt(np.mean(expected**2))
    actual[0, 0, 0, 0] = np.nan
    spread = spread_of("y", actual, expected, "f32")
    assert (spread.axis, int(np.argmax(spread.by_channel))) == (1, 3)
    assert (spread.lost, sum(spread.counts), spread.exact) == (1, 6000, expected.size - 6001)
    fullest = int(np.argmax(spread.counts))
    assert spread.edges[fullest] < 0.05 < spread.edges[fullest + 1]

    actual = expected.copy()
    actual[..., 599] += 1
    spread = spread_of("y", actual, expected, "f32")
    assert (spread.axis, spread.channels_a_bar, int(np.argmax(spread.by_channel))) == (3, 3, 199)
