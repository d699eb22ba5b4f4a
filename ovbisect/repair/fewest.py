"""The search for the fewest steps that make a model exact enough, such as the nodes to keep in f32.

The caller's guesses only order the steps. The device decides, since more steps can be worse.
"""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from typing import NamedTuple

from ovbisect.model.probe import Changes, Record
from ovbisect.runtimes.variation import Variation, together
from ovbisect.search import Outcome, minimise


class Tried(NamedTuple):
    """What one run with some steps showed."""

    is_enough: bool
    record: Record | None = None
    """None if there was no run, as when the caller's budget is spent."""
    error: float = 0.0


def fewest_steps(
    start: Variation, guesses: Iterable[Sequence[Variation]], attempt: Callable[[Variation], Tried]
) -> Variation | None:
    """Returns `start` with those steps of the first sufficient guess that it can't do without; None if none suffices.

    Each guess lists the steps that are most likely to be needed first.
    """
    for steps in filter(None, guesses):
        tried = attempt(_joined(start, steps))
        if not tried.is_enough and not start.changes.in_f32_after_passes:
            start, tried = _with_lasting_marks(start, steps, tried, attempt)
        if tried.is_enough:
            return _joined(start, _needed(start, steps, attempt))
    return None


def _with_lasting_marks(
    start: Variation, steps: Sequence[Variation], tried: Tried, attempt: Callable[[Variation], Tried]
) -> tuple[Variation, Tried]:
    """If some marks had no effect, and running the common passes first helps, the search goes on that way."""
    lost = tried.record.in_16_bits(_joined(start, steps).changes.in_f32) if tried.record else ()
    if not lost:
        return start, tried
    lasting = together([start, Variation(changes=Changes(in_f32_after_passes=lost))])
    again = attempt(_joined(lasting, steps))
    helps = again.is_enough or (again.record is not None and again.error < tried.error)
    return (lasting, again) if helps else (start, tried)


def _needed(start: Variation, steps: Sequence[Variation], attempt: Callable[[Variation], Tried]) -> list[Variation]:
    def test(places: tuple[int, ...]) -> Outcome:
        is_enough = attempt(_joined(start, [steps[at] for at in sorted(places)])).is_enough
        return Outcome.BAD if is_enough else Outcome.GOOD  # `minimise` keeps a sequence bad

    return [steps[at] for at in sorted(minimise(range(len(steps))[::-1], test))]


def _joined(start: Variation, steps: Sequence[Variation]) -> Variation:
    """An earlier step yields to a later one. The same steps in another order give the same run."""
    joined = together([start, *steps])
    marks, shortcuts = tuple(sorted(joined.changes.in_f32)), tuple(sorted(joined.changes.shortcuts))
    return replace(joined, changes=joined.changes._replace(in_f32=marks, shortcuts=shortcuts))
