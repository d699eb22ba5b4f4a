"""Which of many causes make an error, from few experiments. Independent errors add in their squares."""

import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Generic, TypeVar

Item = TypeVar("Item")
# A group that makes less of the squared error than this is not split further.
_NEGLIGIBLE = 0.002
# An error that is beyond all measure still has to be squared and summed.
LARGEST_ERROR = 1e6


@dataclass(frozen=True)
class Ranked(Generic[Item]):
    item: Item
    error: float
    """The outputs' error with only this cause."""
    is_measured: bool
    """If not, it is an even share of its group's."""


def rank(
    items: Sequence[Item],
    errors_of: Callable[[Sequence[Sequence[Item]]], Sequence[float] | None],
    width: int,
    goes_on: Callable[[int], bool],
) -> list[Ranked[Item]]:
    """The worst first. Each round measures up to `width` groups, by splitting the worst ones so far.

    `goes_on` is told how many rounds were made. `errors_of` gives None if it can't tell. The result is empty if that
    happens at once.
    """
    known: list[tuple[float, Sequence[Item]]] = []
    parents = [items] if items else []
    rounds = itertools.count(1)
    while parents:
        groups = [part for parent in parents for part in _split(parent, max(width // len(parents), 2))]
        if (errors := errors_of(groups)) is None:
            break
        known = [each for each in known if each[1] not in parents] + list(zip(errors, groups, strict=True))
        known.sort(key=lambda each: -each[0])
        least = _NEGLIGIBLE * sum(error**2 for error, _ in known)
        worth_it = [group for error, group in known if len(group) > 1 and error**2 > least]
        parents = worth_it[: max(width // 4, 1)] if goes_on(next(rounds)) else []
    found = [Ranked(item, error / math.sqrt(len(group)), len(group) == 1) for error, group in known for item in group]
    return sorted(found, key=lambda each: -each.error)


def count_to_leave(errors: Sequence[float], most: float) -> int:
    """How many of the first errors must go, so that the rest should make no more than `most`. At least 1."""
    rests = itertools.accumulate(error**2 for error in reversed(errors))
    return max(sum(rest > most**2 for rest in rests), 1)


def _split(items: Sequence[Item], parts: int) -> list[Sequence[Item]]:
    size = math.ceil(len(items) / parts)
    return [items[at : at + size] for at in range(0, len(items), size)]
