"""The first cause that fits a fault, with its evidence and the remedies that heal it."""

import itertools
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace

from ovbisect.hunt.explain import edges
from ovbisect.hunt.explain.history import TRIES, History
from ovbisect.hunt.explain.lab import Cure, Lab
from ovbisect.hunt.explain.narrowing import narrowing
from ovbisect.hunt.explain.passes import PassSearch
from ovbisect.hunt.explain.settings import SETTINGS, Setting, try_settings
from ovbisect.hunt.explain.snapshots import search_snapshots
from ovbisect.hunt.taps import split_fusions
from ovbisect.results import Cause, Experiment, Rewrite
from ovbisect.runtimes.pool import ONNXRUNTIME
from ovbisect.words import listed

WRONG_GRAPH = (
    "OpenVINO's graph of this part is already wrong: run in float64, it gives what the device gives, "
    "and onnxruntime gives something else"
)


@dataclass(frozen=True)
class Explanation:
    cause: Cause
    text: str
    proofs: Iterable[Cure] = ()
    """Remedies that act on the cause itself, best first. They are found only as they are needed."""
    settings: Sequence[Cure] = ()
    repairs: Iterable[Cure] = ()
    passes: tuple[str, ...] = ()
    rewrite: Rewrite | None = None
    blame: str = ""
    """The part of the text that names the passes."""
    experiments: tuple[Experiment, ...] = ()
    unsteady: bool = False


@dataclass
class Explainer:
    """Runs the experiments on one small model."""

    lab: Lab
    likely: Sequence[tuple[str, ...]] = ()
    """Sets of passes that healed earlier faults."""
    _experiments: list[Experiment] = field(default_factory=list)
    _healing: list[Setting] = field(default_factory=list)
    _doubt: str = ""
    """Why the passes are not cleared."""

    def fault(self) -> Explanation:
        """For wrong numbers."""
        judge, checked = self.lab.small.case.judge, self.lab.small.trial.faulty[0]
        # A skip that heals this would only hide it.
        if evidence := narrowing(judge, checked):
            return Explanation("narrowing", evidence)
        if checked.judgement.graph_agrees and judge.reference.runtime.engine == ONNXRUNTIME:
            return self._wrong_graph()
        if checked.judgement.graph_agrees:
            label = judge.reference.label
            return Explanation("unknown", f"the float64 interpreter sides with the target, so {label} may be wrong")
        if self.lab.small.target.is_simulated:
            return self._by_experiment()
        history, small = History(self.lab), self.lab.small
        if evidence := history.chance():
            return Explanation("unknown", evidence, unsteady=True)
        if not history.is_unsteady:
            return self._history(history) or self._by_experiment()
        self.lab.small = replace(small, target=replace(small.target, tries=TRIES))
        found = self._history(history) or self._by_experiment()
        return replace(found, text=f"{found.text}; its wrong values change from run to run", unsteady=True)

    def _wrong_graph(self) -> Explanation:
        # A kernel may read an op as ONNX does, until a pass spells out what OpenVINO means by it.
        found = None if self.lab.pool.filter_problem else self._transformation()
        if found is None:
            return Explanation("conversion", WRONG_GRAPH)
        return replace(found, cause="conversion", text=f"{WRONG_GRAPH}. It shows through {found.text}")

    def _history(self, history: History) -> Explanation | None:
        if (found := history.cause()) is None:
            return None
        self._try(SETTINGS)
        cures = [cure for cure in found[1:] if cure]
        explanation = self._complete(Explanation("history", found[0], cures))
        return replace(explanation, settings=[*explanation.settings, *cures])

    def _by_experiment(self) -> Explanation:
        self._try(each for each in SETTINGS if each.cause)
        # Skipping the fusion that holds a cache heals whatever a finer cache does.
        is_the_cache = any("KV_CACHE_PRECISION" in each.remedy.properties for each in self._healing)
        found = self._lossy("precision") or (None if is_the_cache else self._transformation())
        return self._complete(found or self._lossy("setting") or self._in_the_plugin())

    def crash(self, text: str) -> Explanation:
        found = self._transformation()
        self._try(each for each in SETTINGS if not found or not each.remedy.environment)
        self._healing.sort(key=lambda each: each.cause is not None)  # another kernel costs less than another precision
        if found is None:
            return self._complete(Explanation("crash", text))
        return self._complete(replace(found, cause="crash", text=f"{text.rstrip('.')}. It takes {found.text}"))

    def limit(self, cause: Cause, text: str) -> Explanation:
        """For the whole model, whose outputs break a limit."""
        self._try(each for each in SETTINGS if each.cause)
        found = self._lossy("precision") or self._lossy("setting")
        text = f"{text}; {found.text}" if found and cause == "tolerance" else text
        return self._complete(replace(found, text=text) if found else Explanation(cause, text))

    def rewrite(self) -> Explanation | None:
        """Only whether a pass is to blame."""
        found = self._transformation()
        return found and self._complete(found)

    def known(self, cause: Cause, text: str) -> Explanation:
        """For a cause that other evidence showed: only look for settings that heal it."""
        self._try(each for each in SETTINGS if each.cause)
        return replace(self._complete(Explanation(cause, text)), repairs=())

    def _complete(self, found: Explanation) -> Explanation:
        # An identity may heal a loss of precision by luck. Its repair is searched for on the whole model.
        repairs = () if found.cause == "precision" else itertools.chain(edges.barriers(self.lab), edges.taps(self.lab))
        settings = [each.cure for each in self._healing]
        return replace(found, settings=settings, repairs=repairs, experiments=tuple(self._experiments))

    def _try(self, settings: Iterable[Setting]) -> None:
        for setting, experiment in try_settings(self.lab, settings):
            self._experiments.append(experiment)
            self._healing += [setting] * (experiment.result == "heals")

    def _lossy(self, cause: Cause) -> Explanation | None:
        setting = next((each for each in self._healing if each.cause == cause), None)
        return Explanation(cause, setting.meaning + self._unsearched, [setting.cure]) if setting else None

    def _transformation(self) -> Explanation | None:
        if self.lab.small.target.is_simulated:
            return None
        if self.lab.pool.filter_problem:
            guilty, self._doubt, previous = search_snapshots(self.lab)
            text = f"a pass of the group {guilty}: OpenVINO's graph is right after {previous}, and wrong after this"
            return Explanation("transformation", text, passes=(guilty,)) if guilty else None
        search = PassSearch(self.lab)
        sets = search.sets(self.likely)
        self._doubt = "" if search.is_possible else "the fault doesn't show under the pass filter"
        for names in sets:
            options = " ".join(f"--skip-pass {name}" for name in names)
            self._experiments.append(Experiment(f"skipping {listed(names)}", "heals", options))
        if not sets:
            return None
        first, proofs = _peek(search.cures(sets))
        assert first is not None
        return Explanation(
            "transformation", first.blame, proofs, passes=first.passes, rewrite=first.rewrite, blame=first.blame
        )

    def _in_the_plugin(self) -> Explanation:
        small = self.lab.small
        self._try(each for each in SETTINGS if not each.cause)
        hint = next((f"; {each.meaning}" for each in self._healing), "")
        if len(small.case.probe.calls) > 1 and small.target.graph.states(small.nodes):
            text = "it is right on a fresh state, and wrong on the state that the call before should have left"
            return Explanation("history", text + hint + self._unsearched)
        tap, taps = _peek(edges.taps(self.lab))
        if len(small.layers) == 1 and not small.case.probe.whole:
            is_open = small.trial.faulty[0].judgement.graph_agrees is None
            is_open &= small.case.judge.reference.runtime.engine == ONNXRUNTIME
            doubt = "; the numpy reference lacks it, so its conversion may be at fault instead" if is_open else ""
            return Explanation("kernel", f"{small.layers[0].op} is wrong on its own{hint}{doubt}{self._unsearched}")
        if tap is not None:
            self._experiments.append(Experiment("a tap", "heals", tap.words))
            return Explanation(*self._why_a_tap_heals(tap), taps)
        if small.case.probe.whole:
            return Explanation("unknown", f"the segment is wrong inside the model, and right when it is cut out{hint}")
        text = f"these {len(small.layers)} layers are wrong together, and right when any one is cut away"
        return Explanation("kernel" if hint and not self._doubt else "unknown", text + hint + self._unsearched)

    def _why_a_tap_heals(self, tap: Cure) -> tuple[Cause, str]:
        before, after = self.lab.small.trial.record, self.lab.attempt(tap.remedy, "the tap that heals").record
        assert before is not None
        assert after is not None
        split = split_fusions(before.executed, after.executed)
        kinds = [node.kind for node in before.executed if node.nodes in split]
        if self._doubt or not before.executed:
            return "unknown", f"it is right with {tap.words}, which may stop a pass or a fusion{self._unsearched}"
        if kinds:
            return "fusion", f"the plugin fuses these layers into one {kinds[0]} kernel, and {tap.words} splits it"
        if {(n.kind, n.nodes) for n in before.executed} <= {(n.kind, n.nodes) for n in after.executed}:
            return "memory", f"a buffer is reused too early: {tap.words} heals it, and every kernel stays the same"
        return "unknown", f"it is right with {tap.words}, which changes the kernels but splits none"

    @property
    def _unsearched(self) -> str:
        return f"; the passes were not cleared, since {self._doubt}" if self._doubt else ""


def _peek(cures: Iterator[Cure]) -> tuple[Cure | None, Iterable[Cure]]:
    first = next(cures, None)
    return first, itertools.chain([first] if first else [], cures)
