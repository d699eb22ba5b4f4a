"""Choosing steps. The estimates only order them: the device decides, since more steps can be worse."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace

from ovbisect.diagnose.ranking import count_to_leave
from ovbisect.model.graph import Graph
from ovbisect.model.probe import Changes
from ovbisect.runtimes.variation import Variation, together
from ovbisect.search import Outcome, minimise
from ovbisect.tuning.steps import Step, Steps, is_a_product
from ovbisect.tuning.trials import Trial, Trials

# No step counts as cheaper than this share of the model's time, since each also adds conversions.
_LEAST_COST = 0.005
# Up to so many marks are each tried without. Of more, only the products are.
_FEW_MARKS = 16


def search(trials: Trials, steps: Steps, start: Trial, offered: Sequence[Step], goal: float) -> None:
    """What it finds is among the trials."""
    by_worth = sorted(offered, key=lambda step: -(step.error**2) / (steps.cost(step.nodes) + _LEAST_COST))

    def with_steps(chosen: Sequence[Step]) -> Variation:
        return _tidy(together([start.variation, *(step.variation for step in chosen)]))

    def meets(variation: Variation) -> bool:
        return trials.has_time() and trials.run(variation).error <= goal

    errors = [step.error for step in by_worth]
    share_to_leave = goal / start.error if math.isfinite(start.error) else 0.1
    guess = count_to_leave(errors, share_to_leave * math.hypot(*errors))
    if trials.has_time():
        start = _with_lasting_marks(trials, start, with_steps(by_worth[:guess]))
    count = fewest(len(by_worth), guess, lambda count: meets(with_steps(by_worth[:count])))
    if count is None:
        return
    # By their places, with the least worthy first, since those are dropped first.
    needed = minimise(range(count)[::-1], lambda some: _outcome(meets(with_steps([by_worth[at] for at in some[::-1]]))))
    best = with_steps([by_worth[at] for at in needed[::-1]])
    _drop_marks(trials.baseline.graph, steps, trials.run(best), meets)


def _with_lasting_marks(trials: Trials, start: Trial, marked: Variation) -> Trial:
    """If some marks have no effect, and running the common passes first helps, the search goes on that way."""
    trial = trials.run(marked)
    if trial.record is None or not (lost := trial.record.in_16_bits(marked.changes.in_f32)) or not trials.has_time():
        return start
    lasting = Variation(changes=Changes(in_f32_after_passes=lost))
    if trials.run(together([marked, lasting])).error < trial.error:
        return start._replace(variation=together([start.variation, lasting]))
    return start


def fewest(most: int, guess: int, is_enough: Callable[[int], bool]) -> int | None:
    """A count from 1 to `most` that is enough, and near one that is not. None if no count that was tried is."""
    low, high = 0, min(guess, most)
    while high and not is_enough(high):
        if high == most:
            return None
        low, high = high, min(2 * high, most)
    while high - low > max(high // 8, 1):
        middle = (low + high) // 2
        low, high = (low, middle) if is_enough(middle) else (middle, high)
    return high or None


def _drop_marks(graph: Graph, steps: Steps, best: Trial, meets: Callable[[Variation], bool]) -> None:
    """A step marks a tensor's maker and all its readers, and the device may not need them all."""
    marks = best.variation.changes.in_f32
    assert best.record is not None
    idle = list(best.record.in_16_bits(marks))
    tried = [[index] for index in marks if len(marks) <= _FEW_MARKS or is_a_product(graph, index)]
    for nodes in (*filter(None, [idle]), *sorted(tried, key=steps.cost, reverse=True)):
        fewer = tuple(index for index in marks if index not in nodes)
        if fewer != marks and meets(replace(best.variation, changes=best.variation.changes._replace(in_f32=fewer))):
            marks = fewer


def _tidy(variation: Variation) -> Variation:
    """So that the same steps in another order are known as the same trial."""
    changes = variation.changes
    return replace(
        variation,
        changes=changes._replace(in_f32=tuple(sorted(changes.in_f32)), shortcuts=tuple(sorted(changes.shortcuts))),
    )


def _outcome(meets: bool) -> Outcome:
    """`minimise` keeps a sequence bad."""
    return Outcome.BAD if meets else Outcome.GOOD
