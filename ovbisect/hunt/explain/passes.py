"""Pass bisection: the smallest sets of passes whose skipping heals a fault, then the single rewrite."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

from ovbisect.hunt.case import Trial
from ovbisect.hunt.explain.formulas import formulas
from ovbisect.hunt.explain.lab import Cure, Lab, Remedy
from ovbisect.model.probe import Changes
from ovbisect.model.trace import Skip, Trace
from ovbisect.results import Rewrite
from ovbisect.search import Outcome, cures

# A fault that only more skips than these heal lies in none of those passes.
_MOST_PASSES = 3
_FALLBACK = "Reference"


def skipping(names: Sequence[str], node: str = "") -> Remedy:
    return Remedy(changes=Changes(skips=tuple(Skip(name, node) for name in names)))


def listed(names: Sequence[str]) -> str:
    return " and ".join(filter(None, (", ".join(names[:-1]), names[-1])))


@dataclass
class PassSearch:
    lab: Lab

    @cached_property
    def _baseline(self) -> Trial:
        return self.lab.attempt(Remedy(), "with the passes logged", traced=True)

    @property
    def _trace(self) -> Trace:
        return _trace_of(self._baseline)

    @property
    def is_possible(self) -> bool:
        """A skip proves nothing unless the fault shows under the filter without it."""
        return self._baseline.outcome is Outcome.BAD

    def sets(self, likely: Sequence[tuple[str, ...]] = ()) -> Sequence[tuple[str, ...]]:
        """`likely` are those that healed earlier faults. A model repeats its blocks, so they are tried first."""
        if not self.is_possible:
            return []
        suspects = self._trace.suspects()
        if self._baseline.record is None:  # a crash is likeliest in the last rewrite
            suspects.sort(key=[each.name for each in reversed(self._trace.rewrites)].index)
        if again := [names for names in likely if names[0] in suspects and self._test(names)[0] is Outcome.GOOD]:
            return again
        return [names for names in cures(suspects, self._test) if len(names) <= _MOST_PASSES]

    def cures(self, sets: Sequence[tuple[str, ...]]) -> Iterator[Cure]:
        """For each set, the skip at the one node that needs it, and then everywhere."""
        layers = {node.key or node.layer.name: node.layer for node in self.lab.small.target.graph.nodes}
        for names in sets:
            # The names of nodes that passes made change from one compile to the next.
            places = dict.fromkeys(r.node for r in self._trace.rewrites if r.name == names[0] and r.node in layers)
            healing = (key for key in places if self.lab.attempt(skipping(names, key), f"skipping it at {key}").heals)
            key = next(healing, "")
            rewrite = Rewrite(names[0], layers[key].name if key else None, *self._formulas(names[0], key))
            if key:
                words = "that rewrite" if len(names) == 1 else "those rewrites"
                yield Cure(skipping(names, key), f"{words} skipped", names, rewrite)
            yield Cure(skipping(names), f"{listed(names)} skipped", names, rewrite)

    def _test(self, names: tuple[str, ...]) -> tuple[Outcome, Sequence[str]]:
        trial = self.lab.attempt(skipping(names), f"skipping {listed(names)}")
        # An op that no pass lowered runs on OpenVINO's slow fallback. If that heals it, the kernel was wrong.
        avoids_kernel = trial.heals and _falls_back(trial) and not _falls_back(self._baseline)
        return Outcome.UNRUNNABLE if avoids_kernel else trial.outcome, _trace_of(trial).suspects()

    def _formulas(self, name: str, key: str) -> tuple[tuple[str, ...], tuple[str, ...]]:
        if self._baseline.record is None or self.lab.small.case.probe.whole:
            return (), ()
        changes = _trace_of(self.lab.attempt(Remedy(), f"watching {name}", traced=True, watch=name)).changes
        guilty = [change for change in changes if change.node == key] or changes
        return formulas(self.lab.small.target.graph, guilty[0]) if guilty else ((), ())


def _trace_of(trial: Trial) -> Trace:
    return (trial.result and trial.result.trace) or Trace()


def _falls_back(trial: Trial) -> bool:
    return trial.record is not None and any(node.kind == _FALLBACK for node in trial.record.executed)
