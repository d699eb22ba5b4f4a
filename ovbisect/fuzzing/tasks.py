"""The two kinds of work that a campaign hands out. Each is plain data, and so is its result."""

import functools
import tempfile
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import msgspec

from ovbisect.fuzzing import triage
from ovbisect.fuzzing.case import Case
from ovbisect.fuzzing.coverage import features_of
from ovbisect.fuzzing.generator.pieces import steps_with_pieces
from ovbisect.fuzzing.generator.recipe import Recipe, build
from ovbisect.fuzzing.hunting import Hunted, hunt_suspect
from ovbisect.fuzzing.onnx_file import to_onnx
from ovbisect.fuzzing.screen import Kind
from ovbisect.fuzzing.target import Target
from ovbisect.runtimes.ledger import Ledger
from ovbisect.runtimes.pool import Pool, open_pool


@dataclass(frozen=True)
class Suspect:
    seed: str
    signature: str
    shrunken: dict[str, Any]
    whole: dict[str, Any]


@dataclass
class Screened:
    kinds: dict[str, Kind] = field(default_factory=dict)
    """By each seed that gave a model."""
    features: dict[str, list[str]] = field(default_factory=dict)
    """By the seed of each model that was right."""
    features_of_others: list[str] = field(default_factory=list)
    met: list[tuple[str, str]] = field(default_factory=list)
    """The seed of each model that shows a known fault, with that fault's name."""
    suspects: list[Suspect] = field(default_factory=list)
    precision: str = ""


class ScreenTask(msgspec.Struct, tag=True):
    target: Target
    seeds: list[str]
    known: triage.Known
    pieces: str | None
    """The folder with the pieces of the user's model."""

    def perform(self, pool: Pool) -> Screened:
        screen, result = self.target.screen(pool), Screened()
        seeds = dict(self._cases())
        for case, outcome in screen.many(list(seeds)):
            result.kinds[seeds[case]] = outcome.kind
            result.precision = result.precision or outcome.precision
            if outcome.kind == "right":
                result.features[seeds[case]] = features_of(case, outcome)
            else:
                result.features_of_others += features_of(case, outcome)
            if outcome.kind in ("right", "unsupported"):
                continue
            if name := triage.healed_by_known_pass(screen, case, outcome, self.known):
                result.met.append((seeds[case], name))
                continue
            small, outcome = triage.shrink(screen, case, outcome)
            signature = triage.signature(small, outcome)
            if name := self.known.fault_with(signature):
                result.met.append((seeds[case], name))
            else:
                result.suspects.append(Suspect(seeds[case], signature, small.to_json(), case.to_json()))
        return result

    def _cases(self) -> list[tuple[Case, str]]:
        found, steps = [], steps_with_pieces(Path(self.pieces) if self.pieces else None)
        for seed in self.seeds:
            if (case := build(Recipe.parse(seed, steps), steps)) is not None:
                lacks_an_op = case.form == "onnx" and to_onnx(case) is None
                found.append((replace(case, form="ir") if lacks_an_op else case, seed))
        return found


class HuntTask(msgspec.Struct, tag=True):
    target: Target
    suspect: Suspect
    known: triage.Known

    def perform(self, pool: Pool) -> Hunted:
        """The shrunken model is quicker to hunt. But it may have kept a harmless difference and lost a fault."""
        suspect = self.suspect
        if suspect.shrunken != suspect.whole and suspect.signature not in self.known.signatures:
            hunted = self._hunt(pool, Case.from_json(suspect.shrunken))
            if hunted.name not in (triage.CLEARED, triage.SHARED):
                return hunted
            pool.reset(pool.timeout, self.target.options().new_ledger())
        return self._hunt(pool, Case.from_json(suspect.whole))

    def _hunt(self, pool: Pool, case: Case) -> Hunted:
        screen = self.target.screen(pool)
        outcome = screen.one(case)
        # Its fault may have been found since it was screened.
        if name := triage.healed_by_known_pass(screen, case, outcome, self.known):
            return Hunted(name)
        return hunt_suspect(pool, self.target, case, outcome)


Task = ScreenTask | HuntTask


def perform_alone(fields: dict[str, Any]) -> dict[str, Any]:
    """For a cluster. Each task starts its own workers, so that none outlives the campaign."""
    with open_pool(0, Ledger(0)) as pool:
        return _perform(fields, pool)


def perform_warm(fields: dict[str, Any]) -> dict[str, Any]:
    """For a process of this machine's farm, whose workers stay warm from task to task."""
    return _perform(fields, _warm_pool())


@functools.cache
def _warm_pool() -> Pool:
    """Its workers end with this process, and its folder with the farm's."""
    return Pool(Path(tempfile.mkdtemp()), 0, Ledger(0))


def _perform(fields: dict[str, Any], pool: Pool) -> dict[str, Any]:
    task: Task = msgspec.convert(fields, Task)
    options = task.target.options()
    pool.reset(options.timeout, options.new_ledger())
    return msgspec.to_builtins(task.perform(pool))


def result_from_json(task: Task, fields: dict[str, Any]) -> Screened | Hunted:
    if isinstance(task, ScreenTask):
        return msgspec.convert(fields, Screened)
    return msgspec.convert(fields, Hunted)
