import math
import random

from hypothesis import given
from hypothesis import strategies as st

from ovbisect.search import Outcome, first_bad, minimise

GOOD, BAD, UNRUNNABLE = Outcome.GOOD, Outcome.BAD, Outcome.UNRUNNABLE


def counted(predicate):
    def test(argument):
        test.seen.append(argument)
        return predicate(argument)

    test.seen = []
    return test


@st.composite
def boundaries(draw):
    size = draw(st.integers(1, 3000))
    return size, draw(st.integers(1, size))


@st.composite
def culprits(draw):
    size = draw(st.integers(1, 200))
    return size, draw(st.sets(st.integers(0, size - 1), min_size=1, max_size=4))


@given(boundaries())
def test_bisection_finds_the_boundary_in_log_probes(case):
    size, first = case
    test = counted(lambda at: BAD if at >= first else GOOD)
    assert first_bad(size, test) == (first - 1, first)
    assert len(test.seen) <= math.ceil(math.log2(size))


@given(boundaries(), st.sets(st.integers(-6, 6), max_size=8))
def test_unrunnable_positions_are_never_good_and_only_they_remain(case, offsets):
    size, first = case
    broken = {first + offset for offset in offsets} - {0, size}
    test = counted(lambda at: UNRUNNABLE if at in broken else BAD if at >= first else GOOD)
    good, bad = first_bad(size, test)
    assert good < first <= bad
    assert not {good, bad} & broken
    assert set(range(good + 1, bad)) <= broken
    assert len(test.seen) == len(set(test.seen)) <= math.ceil(math.log2(size)) + 2 * len(broken) + 1


def test_bisection_gives_up_when_nothing_runs():
    test = counted(lambda at: UNRUNNABLE)
    assert first_bad(10_000, test, patience=5) == (0, 10_000)
    assert len(test.seen) == 6


@given(st.integers(2, 500), st.integers())
def test_a_flaky_predicate_still_ends_between_what_it_said(size, seed):
    chance, said = random.Random(seed), {0: GOOD, size: BAD}
    good, bad = first_bad(size, lambda at: said.setdefault(at, chance.choice(list(Outcome))))
    assert (said[good], said[bad]) == (GOOD, BAD)
    assert len(said) - 2 <= 2 * math.ceil(math.log2(size)) + 18


@given(culprits())
def test_minimise_keeps_exactly_the_needed_items(case):
    size, needed = case
    test = counted(lambda items: BAD if needed <= set(items) else GOOD)
    assert minimise(range(size), test) == tuple(sorted(needed))
    assert len(test.seen) == len(set(test.seen)) <= 4 * len(needed) * (math.log2(size) + 1)


@given(culprits(), st.integers(0, 199))
def test_minimise_keeps_an_item_without_which_nothing_runs(case, mandatory):
    size, needed = case
    mandatory %= size
    kept = minimise(
        range(size), lambda items: UNRUNNABLE if mandatory not in items else BAD if needed <= set(items) else GOOD
    )
    assert set(kept) == needed | {mandatory}


@given(st.integers(1, 60), st.integers())
def test_minimise_ends_one_minimal_whatever_the_predicate_says(size, seed):
    chance, said = random.Random(seed), {tuple(range(size)): BAD}
    test = counted(lambda items: said.setdefault(items, chance.choice(list(Outcome))))
    kept = minimise(range(size), test)
    assert said[kept] is BAD
    assert all(said[kept[:at] + kept[at + 1 :]] is not BAD for at in range(len(kept)) if len(kept) > 1)
    assert len(test.seen) <= size * size
