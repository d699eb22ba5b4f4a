"""What came of each model of a run, as Evidence."""

from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, field

from ovbisect.evidence.types import Evidence, Found, Gap, Scope, ScopeItem
from ovbisect.results import Finding
from ovbisect.words import counted

_SETTLED = frozenset([ScopeItem("model", "the settled models")])


@dataclass
class Accounts:
    """Each model is open until it is settled or left out. `decide` raises if an open one is in no Gap.

    A night's run settles millions, so one item of the scope stands for all of those.
    """

    _open: set[str] = field(default_factory=set)
    _gaps: list[Gap] = field(default_factory=list)
    _has_compared: bool = False

    def add(self, seeds: Iterable[str]) -> None:
        self._open.update(seeds)

    def settle(self, seed: str) -> None:
        """The model was right, or it shows a fault that the report has, or a hunt in it found none."""
        self._open.discard(seed)
        self._has_compared = True

    def leave_out(self, seed: str) -> None:
        """No model came of a generated seed, or the report counts it as unsupported. The user didn't ask for it."""
        self._open.discard(seed)

    def add_gap(self, seeds: Collection[str], text: str, remedy: str = "") -> None:
        self._gaps.append(Gap(text, _scope(seeds), remedy=remedy))

    def end_early(self, cause: str, remedy: str) -> None:
        """All that is still open becomes one Gap. `cause` begins a sentence."""
        left = self._open - {item.name for gap in self._gaps for item in gap.items}
        before = f", with {counted(len(left), 'model')} still to be tried" if left else ""
        self.add_gap(left, f"{cause}{before}.", remedy)

    def evidence(self, findings: Sequence[Finding], device: str) -> Evidence:
        compared = _SETTLED if self._has_compared else frozenset()
        gaps = list(self._gaps)
        if not (compared or gaps):
            gaps.append(Gap(f"No model ran on {device}, so nothing was compared."))
        return Evidence(_scope(self._open) | compared, compared, tuple(map(Found, findings)), gaps=tuple(gaps))


def _scope(seeds: Iterable[str]) -> Scope:
    return frozenset(ScopeItem("model", seed) for seed in seeds)
