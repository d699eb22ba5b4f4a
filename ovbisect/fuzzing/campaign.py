"""One run of a campaign: what to hand out next, and what to make of each result."""

import contextlib
import random
import time
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from ovbisect.errors import DiskFullError, InputError
from ovbisect.fuzzing import folder as folders
from ovbisect.fuzzing.accounts import Accounts
from ovbisect.fuzzing.generator.pieces import steps_with_pieces
from ovbisect.fuzzing.generator.recipe import Recipe
from ovbisect.fuzzing.guide import Guide
from ovbisect.fuzzing.hunting import Hunted
from ovbisect.fuzzing.screen import Kind
from ovbisect.fuzzing.target import Target
from ovbisect.fuzzing.tasks import HuntTask, Screened, ScreenTask, Suspect, Task, result_from_json
from ovbisect.fuzzing.triage import CLEARED, SHARED, Known
from ovbisect.results.fuzzing import Fault
from ovbisect.runtimes import engines
from ovbisect.runtimes.farm import Farm
from ovbisect.runtimes.releases import version_of
from ovbisect.subject.options import Progress
from ovbisect.words import as_sentence, counted

_SECONDS_BETWEEN_SAVES = 20
# If so many tasks in a row fail, the next would too.
_MOST_FAILURES = 3
# The first tasks are short, so that guidance starts early. So are the last ones.
_SHORT_TASK = 32


@dataclass(frozen=True)
class Plan:
    target: Target
    seconds: float
    seed: int = 0
    most_models: int | None = None
    replay: Sequence[str] = ()
    """Seeds to try in place of any new ones."""
    is_guided: bool = True
    pieces: Path | None = None


@dataclass
class Run:
    plan: Plan
    folder: Path
    state: folders.State
    gone: set[str]
    """The names of the faults that no longer show."""
    progress: Progress
    log: Callable[[str], None]
    began: float
    models_tried: int = 0
    outcomes: Counter[str] = field(default_factory=Counter)
    """Of the screening; and for CLEARED and SHARED, of the suspects."""
    accounts: Accounts = field(default_factory=Accounts)
    precision: str = ""
    busy: dict[type, float] = field(default_factory=lambda: {ScreenTask: 0.0, HuntTask: 0.0})
    """The seconds that each kind of task took."""

    def __post_init__(self) -> None:
        # A later run goes on with other models, even if it has the same seed.
        chooser = random.Random(f"{self.plan.seed} {self.state.models}")
        steps = steps_with_pieces(self.plan.pieces)
        self._guide = Guide(self.state.experience, steps, chooser)
        self._first = list(dict.fromkeys(self.plan.replay))
        """The seeds that come before any new one."""
        if not self.plan.replay:
            for seed in self.state.unhunted:
                with contextlib.suppress(InputError):  # an earlier release of ovbisect may have had other steps
                    self._first.append(str(Recipe.parse(seed, steps)))
            self.state.unhunted = list(self._first)
        self.accounts.add(self._first)
        self._waiting: dict[str, list[Suspect]] = {}
        """By their signature. One of each is hunted at a time, and a fault in it stands for the rest."""
        self._hunted: set[str] = set()
        self._handed_out = self._failures = 0
        self._saved = self.began

    @property
    def seconds(self) -> float:
        return time.perf_counter() - self.began

    @property
    def share_of_hunts(self) -> float:
        return self.busy[HuntTask] / (sum(self.busy.values()) or 1)

    def work(self, farm: Farm[Task], models_in_a_task: int) -> None:
        """Until the time is up, and the suspects that were found by then are hunted."""
        running: dict[int, float] = {}
        while self._failures < _MOST_FAILURES:
            while len(running) < farm.size and (task := self._next_task(models_in_a_task, farm.size)):
                farm.start(task)
                running[id(task)] = time.perf_counter()
            if not running:
                return
            faults = counted(len(self.state.entries) - len(self.gone), "fault")
            self.progress(f"{counted(self.models_tried, 'model')}, {faults}", *self._share_done())
            task, answer = farm.next_finished()
            if isinstance(answer, DiskFullError):
                raise answer
            self.busy[type(task)] += time.perf_counter() - running.pop(id(task))
            self._take(task, result_from_json(task, answer) if isinstance(answer, dict) else str(answer))
            if time.perf_counter() - self._saved > _SECONDS_BETWEEN_SAVES:
                self.save()
        self.end_early(f"The run ended after {_MOST_FAILURES} tasks in a row had failed")

    def end_early(self, cause: str) -> None:
        """Puts each model that has no result yet into a Gap. `cause` begins a sentence."""
        for alike in self._waiting.values():
            self.accounts.add_gap([each.seed for each in alike], f"{_naming(alike)}, and no hunt was finished.")
        self.accounts.end_early(cause, "Run it again")

    def save(self) -> None:
        folders.write_state(self.folder, self.state)
        self._saved = time.perf_counter()

    def _share_done(self) -> tuple[int, int]:
        by_count = self.models_tried / self.plan.most_models if self.plan.most_models else 0
        return min(round(100 * max(self.seconds / self.plan.seconds, by_count)), 100), 100

    def _next_task(self, size: int, at_once: int) -> Task | None:
        """Hunts come first: until a fault is known, each of its suspects is shrunk."""
        for signature, alike in self._waiting.items():
            if signature not in self._hunted:
                self._hunted.add(signature)
                return HuntTask(self.plan.target, alike[0], self._known())
        # The pace so far includes the hunts that the models led to, so the run ends near its time.
        in_time = (self.plan.seconds - self.seconds) * max(self.models_tried, 1) / self.seconds / at_once
        seeds = self._next_seeds(int(min(size, _SHORT_TASK + self.models_tried // 2, max(in_time / 2, _SHORT_TASK))))
        seeds = list(dict.fromkeys(seeds))
        if not seeds:
            return None
        self._handed_out += len(seeds)
        self.accounts.add(seeds)
        return ScreenTask(self.plan.target, seeds, self._known(), str(self.plan.pieces) if self.plan.pieces else None)

    def _next_seeds(self, count: int) -> list[str]:
        if self._first or self.plan.replay:
            seeds, self._first = self._first[:count], self._first[count:]
            return seeds
        if self.plan.most_models is not None:
            count = min(count, self.plan.most_models - self._handed_out)
        if self._handed_out and self.seconds >= self.plan.seconds:
            return []
        return self._guide.guided(count) if self.plan.is_guided else self._guide.unguided(count)

    def _known(self) -> Known:
        showing = [entry for entry in self.state.entries if entry.fault.name not in self.gone]
        passes = {entry.fault.name: list(entry.finding.passes) for entry in showing if entry.finding.passes}
        return Known(passes, self.state.signatures)

    def _take(self, task: Task, result: Screened | Hunted | str) -> None:
        if isinstance(task, HuntTask):
            self._take_hunt(task.suspect, result if isinstance(result, Hunted) else Hunted("", doubt=str(result)))
        elif isinstance(result, Screened):
            self._failures = 0
            self._take_screening(task, result)
        else:
            self._failures += 1
            text = f"{counted(len(task.seeds), 'model')} could not be screened: {as_sentence(str(result))}"
            self.accounts.add_gap(task.seeds, text)

    def _take_screening(self, task: ScreenTask, result: Screened) -> None:
        self._handed_out -= len(task.seeds) - len(result.kinds)  # no model came of the rest
        self.models_tried += len(result.kinds)
        self.state.models += len(result.kinds)
        self.outcomes.update(result.kinds.values())
        for seed in task.seeds:
            self._account_for(seed, result.kinds.get(seed))
        self.precision = self.precision or result.precision
        for seed, features in result.features.items():
            self.state.experience.learn(seed, features)
        # A model that failed is no example to vary: its variations would fail alike.
        self.state.experience.count_as_reached(result.features_of_others)
        for seed, name in result.met:
            self._meet(seed, name)
        known = self._known()
        for suspect in result.suspects:
            if name_of_fault := known.fault_with(suspect.signature):
                self._meet(suspect.seed, name_of_fault)
            else:
                self._waiting.setdefault(suspect.signature, []).append(suspect)
        screened = set(task.seeds)
        self.state.unhunted = [seed for seed in self.state.unhunted if seed not in screened] + [
            each.seed for each in result.suspects if each.signature in self._waiting
        ]

    def _account_for(self, seed: str, kind: Kind | None) -> None:
        """A suspect stays open until it meets a fault, or is hunted."""
        if kind == "right":
            self.accounts.settle(seed)
        elif kind in (None, "unsupported") and not self.plan.replay:
            self.accounts.leave_out(seed)
        elif kind is None:
            self.accounts.add_gap([seed], f"No model comes of the seed {seed}.", "Copy a seed from a recent report")
        elif kind == "unsupported":
            self.accounts.add_gap([seed], f"{self.plan.target.device} doesn't support the model {seed}.")

    def _take_hunt(self, suspect: Suspect, hunted: Hunted) -> None:
        alike = self._waiting[suspect.signature]
        if hunted.name in (CLEARED, SHARED):
            alike = alike[:1]  # each of the others needs a hunt of its own
        if hunted.name:
            self._take_name(alike, hunted)
        else:
            text = f"{_naming(alike)}, and the hunt settled nothing: {as_sentence(hunted.doubt)}"
            self.accounts.add_gap([each.seed for each in alike], text)
        done = {each.seed for each in alike}
        self.state.unhunted = [seed for seed in self.state.unhunted if seed not in done]
        if rest := self._waiting.pop(suspect.signature)[len(alike) :]:
            self._waiting[suspect.signature] = rest
        self._hunted.remove(suspect.signature)
        if hunted.finding is not None:
            self.save()

    def _take_name(self, alike: Sequence[Suspect], hunted: Hunted) -> None:
        suspect = alike[0]
        name = self._known_name(hunted)
        if name is None:
            name = hunted.name
            self._add_fault(suspect, hunted)
        else:
            self.log(f"[{self.seconds:.0f} s] {suspect.seed} shows nothing new: {name}")
        self.gone.discard(name)
        self.state.signatures[suspect.signature] = name
        for each in alike:
            self._meet(each.seed, name)

    def _known_name(self, hunted: Hunted) -> str | None:
        """Faults that share a guilty pass count as one."""
        if hunted.finding is None:
            return hunted.name
        for entry in self.state.entries:
            if entry.fault.name == hunted.name or set(entry.finding.passes) & set(hunted.finding.passes):
                return entry.fault.name
        return None

    def _add_fault(self, suspect: Suspect, hunted: Hunted) -> None:
        assert hunted.finding is not None
        folder = folders.unused_name(self.folder, self.state)
        installed = hunted.right_on.get(engines.split_device(self.plan.target.device)[0], "")
        is_newer = _number_of(installed) > _number_of(self.state.release)
        fault = Fault(
            hunted.name,
            folder,
            suspect.seed,
            times_met=0,
            is_new=True,
            found_after=round(self.seconds, 1),
            second_reference=hunted.second_reference,
            right_on=tuple(dict.fromkeys(hunted.right_on.values())),
            fixed_in=installed if is_newer else None,
        )
        entry = folders.Entry(fault, hunted.finding)
        folders.write_finding(self.folder, self.state.subject, entry, hunted.files)
        self.state.entries.append(entry)
        self.log(f"[{self.seconds:.0f} s] {folder}: {hunted.name}")

    def _meet(self, seed: str, name: str) -> None:
        self.accounts.settle(seed)
        self.state.experience.learn(seed, is_known=True)
        if name in (CLEARED, SHARED):
            self.outcomes[name] += 1
        for entry in self.state.entries:
            if entry.fault.name == name:
                entry.fault = replace(entry.fault, times_met=entry.fault.times_met + 1)


def _naming(alike: Sequence[Suspect]) -> str:
    if len(alike) == 1:
        return f"The model {alike[0].seed} is suspect"
    return f"The model {alike[0].seed} and {len(alike) - 1:,} like it are suspect"


def _number_of(version: str) -> tuple[int, ...]:
    """From OpenVINO's own text, in which the build follows a hyphen."""
    return version_of(version.partition("-")[0]) or ()
