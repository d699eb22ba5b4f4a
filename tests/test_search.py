import math
import random

from hypothesis import given
from hypothesis import strategies as st

from ovbisect.search import Outcome, cures, first_bad, minimise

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


@st.composite
def pipelines(draw):
    """Passes that fire, the one that does harm, and those without which nothing runs."""
    size = draw(st.integers(1, 60))
    guilty = draw(st.integers(0, size - 1))
    return list(range(size)), guilty, draw(st.sets(st.integers(0, size - 1), max_size=6)) - {guilty}


@given(pipelines(), st.integers(0, 59))
def test_every_suspect_that_cures_alone_is_found_in_one_probe_each(case, enabler):
    suspects, guilty, mandatory = case
    healers = {guilty, enabler % len(suspects)} - mandatory
    test = counted(lambda out: (UNRUNNABLE if mandatory & set(out) else GOOD if healers & set(out) else BAD, suspects))
    assert cures(suspects, test) == [(each,) for each in sorted(healers)]
    assert len(test.seen) == len(suspects)


@given(pipelines(), st.integers(1, 3))
def test_suspects_that_step_in_for_one_another_are_found_together(case, understudies):
    suspects, guilty, mandatory = case
    chain = [guilty, *(f"understudy {number}" for number in range(understudies))]

    def run(out):
        acting = [each for each in chain if each not in out][:1]
        return UNRUNNABLE if mandatory & set(out) else BAD if acting else GOOD, [*suspects, *acting]

    test, count = counted(run), len(suspects) + understudies
    assert cures(suspects, test) == [tuple(chain)]
    assert len(test.seen) == len(set(test.seen)) <= 2 * count + 4 * len(chain) * (math.log2(count) + 1)


@given(pipelines())
def test_where_nothing_cures_nothing_is_blamed(case):
    suspects, _, mandatory = case
    test = counted(lambda out: (UNRUNNABLE if mandatory & set(out) else BAD, suspects))
    assert cures(suspects, test) == []
    assert len(test.seen) <= 2 * len(suspects)


@given(st.integers(1, 40), st.integers(), st.floats(0, 0.2))
def test_with_flaky_probes_only_what_was_seen_to_cure_is_returned(size, seed, luck):
    chance, said = random.Random(seed), {}
    test = counted(lambda out: (said.setdefault(out, chance.choices(list(Outcome), (luck, 1, 0.3))[0]), range(size)))
    found = cures(range(size), test)
    assert all(said[each] is GOOD for each in found)
    assert bool(found) == (GOOD in said.values())
    assert len(test.seen) == len(set(test.seen)) <= 2 * size + size * size
