"""Pass bisection: the smallest sets of passes whose skipping heals a fault, then the single rewrite."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property

from ovbisect.hunt.case import Trial
from ovbisect.hunt.explain.formulas import formulas, layer_names
from ovbisect.hunt.explain.lab import Cure, Lab, Remedy
from ovbisect.model.probe import Changes
from ovbisect.model.trace import Skip, Trace
from ovbisect.results import Rewrite
from ovbisect.search import Outcome, cures
from ovbisect.words import listed

# A fault that only more skips than these heal lies in none of those passes.
_MOST_PASSES = 3
_FALLBACK = "Reference"


def skipping(names: Sequence[str], node: str = "") -> Remedy:
    return Remedy(changes=Changes(skips=tuple(Skip(name, node) for name in names)))


@dataclass
class PassSearch:
    lab: Lab
    _trials: dict[tuple[str, ...], Trial] = field(default_factory=dict)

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
        found = [names for names in cures(suspects, self._test) if len(names) <= _MOST_PASSES]
        # If skipping a later pass heals, the graph was right until then, and the earlier ones only set it up.
        return sorted(
            found, key=lambda names: (not self._trace.has_matcher(names[0]), -len(self.enablers(names, found)))
        )

    def enablers(self, names: tuple[str, ...], sets: Sequence[tuple[str, ...]]) -> list[str]:
        """The passes of the other sets without which this one doesn't fire."""
        others = [each for each in sets if each != names]
        return [each[0] for each in others if names[0] not in self._test(each)[1] and each[0] in self._test(names)[1]]

    def cures(self, sets: Sequence[tuple[str, ...]]) -> Iterator[Cure]:
        """For each set, the skip at the one node that needs it, and then everywhere."""
        layers = layer_names(self.lab.small.target.graph)
        for names in sets:
            # The names of nodes that passes made change from one compile to the next.
            places = dict.fromkeys(r.node for r in self._trace.rewrites if r.name == names[0] and r.node in layers)
            healing = (key for key in places if self.lab.attempt(skipping(names, key), f"skipping it at {key}").heals)
            key = next(healing, "")
            rewrite = Rewrite(names[0], layers.get(key), *self._formulas(names[0], key))
            blame = f"the pass {names[0]}" + (f", applied at {layers[key]}" if key else "")
            if enablers := self.enablers(names, sets):
                blame += f", to what {listed(enablers)} made" if key else f", after {listed(enablers)}"
            if names[1:]:
                blame += f"; {listed(names[1:])} must be skipped with it"
            if key:
                words = "that rewrite" if len(names) == 1 else "those rewrites"
                yield Cure(skipping(names, key), f"{words} skipped", names, rewrite, blame)
            yield Cure(skipping(names), f"{listed(names)} skipped", names, rewrite, blame)

    def _test(self, names: tuple[str, ...]) -> tuple[Outcome, Sequence[str]]:
        if names not in self._trials:
            self._trials[names] = self.lab.attempt(skipping(names), f"skipping {listed(names)}")
        trial = self._trials[names]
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
