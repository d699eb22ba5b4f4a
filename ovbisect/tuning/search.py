"""Choosing steps for `tune`: those that remove most error for their cost come first."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace

from ovbisect.diagnose.ranking import count_to_leave
from ovbisect.model.families import is_a_product
from ovbisect.model.graph import Graph
from ovbisect.repair.fewest import Tried, fewest_steps
from ovbisect.runtimes.variation import Variation
from ovbisect.tuning.steps import Step, Steps
from ovbisect.tuning.trials import Trial, Trials

# No step counts as cheaper than this share of the model's time, since each also adds conversions.
_LEAST_COST = 0.005
# Up to so many marks are each tried without. Of more, only the products are.
_FEW_MARKS = 16


def search(trials: Trials, steps: Steps, start: Trial, offered: Sequence[Step], goal: float) -> None:
    """What it finds is among the trials."""
    by_worth = sorted(offered, key=lambda step: -(step.error**2) / (steps.cost(step.nodes) + _LEAST_COST))

    def attempt(variation: Variation) -> Tried:
        if not trials.has_time():
            return Tried(is_enough=False)
        trial = trials.run(variation)
        return Tried(trial.error <= goal, trial.record, trial.error)

    errors = [step.error for step in by_worth]
    share_to_leave = goal / start.error if math.isfinite(start.error) else 0.1
    counts = [count_to_leave(errors, share_to_leave * math.hypot(*errors))]
    while counts[-1] < len(by_worth):
        counts.append(2 * counts[-1])
    guesses = ([step.variation for step in by_worth[:count]] for count in counts)
    if best := fewest_steps(start.variation, guesses, attempt):
        _drop_marks(trials.baseline.graph, steps, trials.run(best), lambda variation: attempt(variation).is_enough)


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
