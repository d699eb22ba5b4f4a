"""The kinds of problem that a check can show. Each holds what its diagnosis starts from."""

from collections.abc import Sequence
from dataclasses import dataclass

from ovbisect.check.accounts import OutputLoss
from ovbisect.check.check import Check, MaskedFault, Reuse
from ovbisect.check.draws import Draws, WrongDraws
from ovbisect.check.segment_results import SegmentResult, Sweep
from ovbisect.evidence.decide import Decision
from ovbisect.evidence.types import Loss, Problem
from ovbisect.model.probe import Unrunnable


@dataclass(frozen=True, eq=False)
class CheckProblem(Problem):
    check: Check


@dataclass(frozen=True, eq=False)
class Crash(CheckProblem):
    failure: Unrunnable


@dataclass(frozen=True, eq=False)
class FaultySegment(CheckProblem):
    sweep: Sweep
    result: SegmentResult
    number: int
    """Its place in the sweep, counting from 1."""


@dataclass(frozen=True, eq=False)
class FaultyBody(CheckProblem):
    fault: MaskedFault


@dataclass(frozen=True, eq=False)
class FaultyDraws(CheckProblem):
    """The model is right with its random ops pinned, and wrong without."""

    runs: Draws
    wrong: WrongDraws


@dataclass(frozen=True, eq=False)
class CheckLoss(CheckProblem, Loss):
    """What one source of a loss costs one output."""

    loss: OutputLoss
    cost: str
    """Completes "... costs"."""
    limit_words: str


@dataclass(frozen=True, eq=False)
class BrokenLimit(CheckProblem):
    """No segment is faulty and no loss is too large, but an output fails a test of its own."""

    text: str


@dataclass(frozen=True, eq=False)
class UnexplainedReuse(CheckProblem):
    """A used model gives other outputs than a fresh one, and no segment shows why."""

    reuse: Reuse


def problems_to_diagnose(checks: Sequence[Check], decision: Decision) -> list[CheckProblem]:
    """Returns those of the checks, check by check, with no two that tell of the same thing."""
    by_check: dict[Check, list[CheckProblem]] = {used: [] for check in checks for used in check.with_reuse}
    for problem in decision.problems:
        if isinstance(problem, CheckProblem):
            by_check[problem.check].append(problem)
    return [problem for problems in by_check.values() for problem in _distinct(problems)]


def _distinct(problems: list[CheckProblem]) -> list[CheckProblem]:
    """A broken limit follows from any other problem. A loss is told at its worst output, by the last reference."""
    others: list[CheckProblem] = []
    losses: dict[str, CheckLoss] = {}
    for problem in problems:
        if isinstance(problem, CheckLoss):
            earlier = losses.get(problem.source)
            if earlier is None or earlier.loss is not problem.loss or problem.size > earlier.size:
                losses[problem.source] = problem
        elif not isinstance(problem, BrokenLimit):
            others.append(problem)
    return [*losses.values(), *others] or problems
