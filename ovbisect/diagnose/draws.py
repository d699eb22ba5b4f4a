"""A model that is right with its random ops pinned, and wrong with the device's own draws."""

from dataclasses import dataclass, replace

from ovbisect.check.draws import Draws
from ovbisect.check.problems import FaultyDraws
from ovbisect.diagnose.case import Case, Trial
from ovbisect.diagnose.diagnosis import Diagnosis
from ovbisect.diagnose.experiments import Experiments
from ovbisect.diagnose.lab import Lab
from ovbisect.diagnose.shrink import MinimalCase
from ovbisect.judge.draws import Moments
from ovbisect.model.graph import RANDOM_OPS
from ovbisect.model.naming import named_layers
from ovbisect.model.probe import Result, Unrunnable
from ovbisect.search import Outcome
from ovbisect.words import counted

_RIGHT_WITH_PINS = "the model is right with fixed values in the place of its random ones"


def moments_in_words(moments: Moments) -> str:
    """Completes "... draws"."""
    return (
        f"values whose mean is {abs(moments.offset):.2g} standard deviations off, and whose spread is "
        f"{moments.spread:.3g} times the right one, in {counted(moments.draws, 'draw')}"
    )


def diagnose_draws(problem: FaultyDraws) -> Diagnosis:
    check, wrong = problem.check, problem.wrong
    diagnosis = Diagnosis(check, "unknown", "", named_layers(check.graph, wrong.nodes), check.baseline.reference_label)
    if wrong.failure is not None:
        return replace(
            diagnosis, cause="crash", text=f"{_RIGHT_WITH_PINS}. With its own, {check.device} {wrong.failure}"
        )
    if wrong.moments is not None:
        text = f"it draws {moments_in_words(wrong.moments)}"
        if check.graph.nodes[wrong.nodes[0]].op in RANDOM_OPS:
            return replace(diagnosis, cause="kernel", text=text)
        return replace(diagnosis, text=f"{text}, though the uniform numbers that OpenVINO makes them of are right")
    if wrong.reader is not None:
        return _with_its_pass(replace(diagnosis, measured=wrong.reader.judgement), problem.runs)
    return replace(diagnosis, text="the outputs are the same in every call, and follow the draws once those are tapped")


@dataclass(frozen=True)
class _WithOwnDraws(Case):
    """The whole model. Each run has other random values, so each is judged on its own."""

    draws: Draws

    def assess(self, result: Result) -> Trial:
        if isinstance(result, Unrunnable):
            return Trial(Outcome.UNRUNNABLE, result)
        faulty = [each for each in self.draws.readers_in(result) if each.is_faulty]
        return Trial(Outcome.BAD if faulty else Outcome.GOOD, result, faulty)


def _with_its_pass(diagnosis: Diagnosis, draws: Draws) -> Diagnosis:
    check = diagnosis.check
    text = f"the draws are right, and these layers compute wrongly from them; {_RIGHT_WITH_PINS}"
    if check.subject.options.locate_only:
        return replace(diagnosis, text=text)
    case = _WithOwnDraws(check.judge(), replace(draws.probe, calls=draws.probe.calls.until(0)), draws)
    lab = Lab(MinimalCase(draws.target, case, case.attempt(draws.target, "one call with its own random values"), ()))
    guilty = Experiments(lab, check.subject.frontend).guilty_pass
    if guilty is None:
        return replace(diagnosis, text=text)
    return replace(
        diagnosis,
        cause=guilty.cause,
        text=guilty.text,
        explanation=replace(guilty, proofs=()),
        confirmation="with that rewrite skipped in the whole model, these layers are right on its own random values",
    )
