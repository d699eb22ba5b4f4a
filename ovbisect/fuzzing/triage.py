"""Is a suspect's fault a known one? A few compiles tell, where a hunt takes a hundred."""

import contextlib
import re
from dataclasses import dataclass, field

from ovbisect.fuzzing.case import Case
from ovbisect.fuzzing.coverage import matchers_of
from ovbisect.fuzzing.screen import Outcome, Screen
from ovbisect.interpreter.registry import Unsupported
from ovbisect.model.probe import Unrunnable
from ovbisect.model.trace import Skip
from ovbisect.search import smallest

CLEARED, SHARED = "(cleared)", "(shared)"
"""In place of a fault's name: the hunt found none, or the device of `-r` has it too."""
# What an error message says of one model, or of where it was caught. The name of a pass in brackets stays.
_PARTICULARS = re.compile(
    r"While validating node '.*?' with friendly_name '.*?':|\w+ node with name '.*?'|Caught exception:| failed at \S+"
    r"|\b\w+_\d+[\w/.]*|\[(?![A-Z][a-z]\w+\])[^\]]*\]|\{.*?\}"
)
_NUMBER = re.compile(r"-?\b\d+\b")
_GIST_LENGTH = 110
_MOVES_DATA = ("Reorder", "Convert")


@dataclass
class Known:
    passes: dict[str, list[str]] = field(default_factory=dict)
    """For each fault of a pass, by its name: the passes whose skipping heals it."""
    signatures: dict[str, str] = field(default_factory=dict)
    """What came of each kind of suspect that was hunted: a fault's name, CLEARED or SHARED."""

    def fault_with(self, signature: str) -> str | None:
        """A fault stands for all suspects of its kind. A hunt that found none clears only its own model."""
        name = self.signatures.get(signature)
        return None if name in (CLEARED, SHARED) else name


def healed_by_known_pass(screen: Screen, case: Case, outcome: Outcome, known: Known) -> str | None:
    """The name of the fault whose passes rewrote this model, if its failure goes away without them."""
    if not outcome.has_failed:
        return None
    fired = set(outcome.trace.suspects())
    for name, passes in known.passes.items():
        if fired.intersection(passes):
            without = screen.one(case, [Skip(each) for each in passes])
            # A model that runs now may still show a second fault, which other models will show alone.
            if without.kind == "right" or (outcome.kind, without.kind) == ("crash", "wrong"):
                return name
    return None


def shrink(screen: Screen, case: Case, outcome: Outcome) -> tuple[Case, Outcome]:
    """A part of the model that fails in the same way, so that suspects with one cause come to look alike."""
    if not outcome.has_failed or (outcome.failure is not None and outcome.failure.how == "hung"):
        return case, outcome

    def attempt(smaller: Case | None) -> tuple[Case, Outcome] | None:
        with contextlib.suppress(Unsupported):
            if smaller and _is_the_same_failure(found := screen.one(smaller), outcome):
                return smaller, found
        return None

    if case.is_dynamic:
        case, outcome = attempt(case.with_static_shapes()) or (case, outcome)
    if len(case.graph.outputs) > 1:
        alone = (attempt(case.with_outputs([port])) for port in outcome.wrong_outputs or case.graph.outputs.values())
        case, outcome = next(filter(None, alone), (case, outcome))
    return smallest(case.region.layers, (case, outcome), lambda layers: attempt(case.cut(layers)))


def _is_the_same_failure(found: Outcome, before: Outcome) -> bool:
    if found.failure is None or before.failure is None:
        return found.kind == before.kind
    return found.kind == before.kind and gist(found.failure) == gist(before.failure)


def gist(failure: Unrunnable) -> str:
    """The error message without what belongs to one model."""
    if failure.how == "hung":
        return "hang"
    reason = failure.reason.partition(" (")[0] if failure.how == "died" else failure.reason
    return " ".join(_NUMBER.sub("N", _PARTICULARS.sub(" ", reason)).split())[:_GIST_LENGTH].strip()


def signature(case: Case, outcome: Outcome) -> str:
    """Equal for shrunken suspects that fail alike, and that took the same way through OpenVINO."""
    kernels = {f"{each.kind}+" if len(each.names) > 1 else each.kind for each in outcome.kernels}
    kernels -= set(_MOVES_DATA)
    # The execution graph says too little where it is missing, or where one kind of kernel runs any op.
    is_vague = not kernels or not kernels.isdisjoint(("Eltwise", "Subgraph", "Reference", "Math"))
    ops = set(case.ops) if is_vague else set()
    how = gist(outcome.failure) if outcome.failure else outcome.kind
    return " | ".join((how, *(" ".join(sorted(each)) for each in (kernels, ops, matchers_of(outcome)))))
