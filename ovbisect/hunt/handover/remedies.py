"""Remedies tried on the whole model: one that confirms each cause, and one that works without ovbisect."""

import itertools
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field

from ovbisect.hunt.explain.lab import Cure, Remedy, together
from ovbisect.hunt.fault import Fault
from ovbisect.hunt.handover.precision import PrecisionCure
from ovbisect.hunt.handover.recheck import Recheck, Rechecked
from ovbisect.hunt.handover.repair import REPAIRED, check_repair
from ovbisect.hunt.handover.reproducer import Reproducers
from ovbisect.report.text import figure

# How many of a fault's cures get a check on the whole model.
_MOST_TRIED = 4
# Of a longer sequence, remedies are checked up to the last call in which a fault begins.
_LEAST_CALLS = 16


def hand_over(recheck: Recheck, faults: Sequence[Fault]) -> None:
    """Give each fault its reproducer, its confirmation and its workaround."""
    reproducers = Reproducers(recheck.subject.pool, recheck.target)
    for fault in faults if not recheck.target.is_simulated else ():
        reproducers.start(fault)
    last = max((len(recheck.calls) if fault.checked is None else fault.checked.call for fault in faults), default=0)
    Remedies(recheck.until(max(last, _LEAST_CALLS - 1))).apply(
        [fault for fault in faults if fault.small and fault.small.target.is_device]
    )
    reproducers.finish()


@dataclass
class Remedies:
    """Faults are independent under Replay, so one check of the whole model serves them all."""

    recheck: Recheck
    _done: list[tuple[Remedy, Rechecked]] = field(default_factory=list)

    def apply(self, faults: Sequence[Fault]) -> None:
        explained = {fault: fault.explanation for fault in faults if fault.explanation}
        for cause in dict.fromkeys(each.cause for each in explained.values()):
            self._confirm({f: e.proofs for f, e in explained.items() if e.cause == cause and not f.finding.confirmed})
        if lossy := [fault for fault, each in explained.items() if each.cause == "precision"]:
            PrecisionCure(self.recheck, lossy).apply()
        # A repair touches only the faulty place, where a property changes the whole model; but it can't mend a kernel.
        self._set(
            {f: e.settings for f, e in explained.items() if e.cause in ("setting", "kernel", "crash") and not e.passes}
        )
        self._repair({f: e.repairs for f, e in explained.items() if not f.finding.workaround})
        self._set({f: e.settings for f, e in explained.items() if not f.finding.workaround})
        for fault in explained:
            if not fault.finding.confirmation:
                fault.update(confirmation="no remedy was found to try on the whole model")

    def _confirm(self, proofs: Mapping[Fault, Iterable[Cure]]) -> None:
        for fault, cure in self._settle(proofs, self._check, "Confirming").items():
            if cure.rewrite and cure.passes != fault.finding.passes:
                assert fault.explanation is not None
                fault.update(text=fault.finding.text.replace(fault.explanation.blame, cure.blame))
                fault.update(passes=cure.passes, rewrite=cure.rewrite)

    def _set(self, settings: Mapping[Fault, Iterable[Cure]]) -> None:
        def check(remedy: Remedy) -> Rechecked:
            return self._check(remedy, plain=True)

        for fault, cure in self._settle(settings, check, "Checking a setting").items():
            advice = fault.finding.workaround
            fault.update(
                workaround=f"{cure.advice or f'set {cure.words}'} (checked)" + (f"; or {advice}" if advice else "")
            )

    def _repair(self, repairs: Mapping[Fault, Iterable[Cure]]) -> None:
        path = self.recheck.subject.pool.new_folder() / REPAIRED
        chosen = self._settle(repairs, lambda remedy: check_repair(self.recheck, remedy, path), "Checking a repair")
        for fault, cure in chosen.items():
            fault.repaired = path
            fault.update(workaround=f"has {cure.words} (checked)")

    def _check(self, remedy: Remedy, plain: bool = False) -> Rechecked:
        pool, target = self.recheck.subject.pool, self.recheck.target
        if plain and target.changes.skips:
            return self.recheck.run(remedy.on(pool, pool.unfiltered(target)))
        if not any(remedy == earlier for earlier, _ in self._done):
            self._done.append((remedy, self.recheck.run(remedy.on(pool, target))))
        return next(result for earlier, result in self._done if earlier == remedy)

    def _settle(
        self, cures: Mapping[Fault, Iterable[Cure]], check: Callable[[Remedy], Rechecked], doing: str
    ) -> dict[Fault, Cure]:
        """A cure for as many faults as possible. The last call of `check` was with exactly those."""
        queues = {fault: itertools.islice(each, _MOST_TRIED) for fault, each in cures.items()}
        chosen = {fault: cure for fault, queue in queues.items() if (cure := next(queue, None))}
        while chosen:
            self.recheck.subject.options.progress(doing, 0, 0)
            result = check(together(cure.remedy for cure in chosen.values()))
            problems = {fault: problem for fault in chosen if (problem := result.problem_for(fault))}
            for fault, problem in problems.items():
                if not fault.finding.confirmed:
                    fault.update(
                        confirmation=f"it is right alone with {chosen[fault].words}, but in the model {problem}"
                    )
                if cure := next(queues[fault], None):
                    chosen[fault] = cure
                else:
                    del chosen[fault]
            if not problems:
                for fault, cure in chosen.items():
                    if not fault.finding.confirmed:
                        fault.update(confirmed=True, confirmation=self._evidence(fault, cure, result, len(chosen)))
                break
        return chosen

    def _evidence(self, fault: Fault, cure: Cure, result: Rechecked, remedies: int) -> str:
        before, own = self.recheck.error_of(self.recheck.untouched), result.own_error(fault)
        effects = ["the model runs"] if fault.finding.cause == "crash" else []
        if own is not None and fault.finding.own_error is not None:
            effects.append(f"its own error falls to {figure(own, '.0e')}")
        if result.error is not None:
            jointly = " with all such remedies" if remedies > 1 else ""
            if self.recheck.has_nans(self.recheck.untouched) and not self.recheck.has_nans(result.untouched):
                effects.append(f"the outputs are finite, with an error of {figure(result.error, '.0e')}{jointly}")
            elif before is not None and before > 2 * result.error:
                effects.append(f"the output error falls from {before:.0e} to {figure(result.error, '.0e')}{jointly}")
            else:
                effects.append(f"the output error is {figure(result.error, '.0e')}{jointly}")
        where = "in the simulation " if self.recheck.target.is_simulated else ""
        return f"{where}with {cure.words}, {' and '.join(effects)}"
