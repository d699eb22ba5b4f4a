"""The outputs that the program got, against those of the same calls made again."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from ovbisect.capture.reading import Call, Capture, Recorded
from ovbisect.check.baseline import Baseline
from ovbisect.check.check import Check
from ovbisect.check.gathering import problems_in
from ovbisect.judge import tolerances
from ovbisect.judge.reruns import of_a_rerun
from ovbisect.model.outputs import Errors, Outputs, errors_between, worst
from ovbisect.numerics.rounding import lossiest
from ovbisect.original.comparison import Comparison, FoundInTheIr, Original
from ovbisect.report.building import build_finding
from ovbisect.results import Finding, Note
from ovbisect.runtimes.variation import PRECISION_HINT
from ovbisect.subject.subject import Subject
from ovbisect.words import listed, percent

RECORDED = "the program's own outputs"


@dataclass(frozen=True)
class RecordedOutputs:
    """It takes the place of a hunt's original, and passes the work on to that if there is one."""

    capture: Capture
    recorded: Recorded
    calls: Sequence[Call]
    differences: Sequence[str]
    """How the replay's setup differs from the program's, in words."""
    original: Original | None = None

    def with_inputs(self, subject: Subject) -> Subject:
        return subject

    def compare(self, checks: Sequence[Check]) -> Comparison:
        comparison = Comparison() if self.original is None else self.original.compare(checks)
        baseline = checks[0].whole_baseline
        if baseline.failure:
            return comparison
        found, notes = self._judge(checks, baseline)
        return replace(comparison, found=(*comparison.found, *found), notes=(*notes, *comparison.notes))

    def _outputs(self, baseline: Baseline) -> Outputs:
        found = {}
        for number, call in enumerate(self.calls):
            if call.result is not None and len(call.result.outputs) == len(baseline.graph.outputs):
                for name, tensor in zip(baseline.graph.outputs, call.result.outputs, strict=True):
                    found[number, name] = self.capture.tensor(tensor)
        return found

    def _judge(self, checks: Sequence[Check], baseline: Baseline) -> tuple[list[FoundInTheIr], list[Note]]:
        recorded, options = self._outputs(baseline), baseline.subject.options
        if not recorded or baseline.subject.pins:
            why = "the model has random ops" if recorded else "none were recorded"
            return [], [Note("unchecked", f"The outputs that the program got were not compared: {why}.")]
        precision = lossiest([baseline.output_precision, (self.recorded.used or {}).get(PRECISION_HINT, "")])
        moved = errors_between(recorded, baseline.actual, precision)
        rounding = tolerances.floor(baseline.output_precision)
        if rounding.admits_all(moved.values()):
            return [], []

        # Where the replay is as far from the reference, the model merely amplifies any change in rounding.
        expected = baseline.expected[0] or baseline.actual
        own, replayed = (
            errors_between({key: each[key] for key in recorded}, expected, precision)
            for each in (recorded, baseline.actual)
        )
        allowed = of_a_rerun(worst(replayed), baseline.output_precision)
        if precision != baseline.output_precision:
            allowed = max(allowed, options.limits().most_loss)
        wrong = {key: error for key, error in own.items() if error.size > allowed}
        if not wrong or any(map(problems_in, checks)):
            return [], [
                Note("scope", f"The outputs that the program got differ from the replay's by {percent(worst(moved))}.")
            ]
        return [FoundInTheIr(self._finding(baseline, wrong, allowed))], []

    def _finding(self, baseline: Baseline, wrong: Errors, allowed: float) -> Finding:
        number, name = min(wrong)
        error, call, inputs = wrong[number, name], self.calls[number], list(baseline.graph.inputs)
        text = f"the program got another {name} than the same call gives when it is made again, which is right"
        advice = "Look for a request or a buffer that two calls use at once"
        finding = replace(
            build_finding(baseline.target.device, "program", f"{text}. {advice}", baseline.references[0].label),
            precision=baseline.record.precision,
            own_error=error.size,
            tolerance=allowed,
            call=number + 1,
            when=baseline.workload.labels[number].words,
        )
        assert call.result is not None
        places = [at for at, tensor in enumerate(call.event.inputs) if tensor is not None]
        if changed := [inputs[places.index(at)] for at in call.result.changed_inputs if at in places]:
            return replace(
                finding,
                text=f"{text}. The memory of {listed(changed)} was overwritten while the call ran",
                confirmed=True,
                confirmation="it held other values when the call ended than when it began",
                workaround="give each call memory of its own, or let OpenVINO copy the inputs (not checked)",
            )
        if self.differences:
            text += (
                f". But the replay ran with {listed(self.differences)}, so the fault may lie in the program's own setup"
            )
            return replace(finding, cause="unknown", text=text)
        return finding
