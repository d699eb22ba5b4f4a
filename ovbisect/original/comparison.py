"""What comparing an IR with its original showed, and how that joins the checks of the devices."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Protocol

from ovbisect.check.accounts import OutputLoss
from ovbisect.check.baseline import OriginalOutputs
from ovbisect.check.check import Check
from ovbisect.check.problems import BrokenLimit, CheckProblem, Crash
from ovbisect.check.samples import describe_outputs
from ovbisect.evidence.types import Evidence, Found, Gap
from ovbisect.model.outputs import Errors, errors_in_parts, worst
from ovbisect.repair.repair import Repair
from ovbisect.results import Coverage, Layer, Note
from ovbisect.subject.subject import Subject


@dataclass(frozen=True, eq=False)
class FoundInTheIr(Found):
    repair: Repair = field(default_factory=Repair)


@dataclass(frozen=True)
class Comparison:
    """No device has a part in it: the IR's values are the interpreter's."""

    original: OriginalOutputs | None = None
    """None if its outputs can't be compared with a device's, as when they are random."""
    found: tuple[FoundInTheIr, ...] = ()
    loss: OutputLoss | None = None
    """What the IR loses since it holds the weights in fewer bits."""
    notes: tuple[Note, ...] = ()
    doubts: tuple[str, ...] = ()
    coverage: tuple[Coverage, ...] = ()
    layers: tuple[Layer, ...] = ()
    versions: Mapping[str, str] = field(default_factory=dict)

    def added_to(self, checks: Sequence[Check]) -> list[Check]:
        """The checks, with their outputs and the user's limits held against the original."""
        return [self._against_the_original(check) for check in checks]

    @property
    def evidence(self) -> Evidence:
        return Evidence(problems=self.found, gaps=tuple(map(Gap, self.doubts)))

    def _against_the_original(self, check: Check) -> Check:
        whole, samples = check.whole_baseline, check.samples
        if self.original is None or samples is None or whole.failure:
            return check
        if whole.actual.keys() != self.original.outputs.keys():  # another release names the outputs otherwise
            return check
        whole = replace(whole, of_the_original=self.original)
        outputs = describe_outputs(whole, self.original.outputs)
        check = replace(check, samples=replace(samples, baseline=whole, outputs=outputs))
        if self.found:
            return check
        if self.loss is not None:
            total = errors_in_parts(whole.actual, self.original.outputs, whole.output_precision)
            loss = replace(self.loss, errors=_with_the_devices_share(self.loss.errors, total))
            return replace(check, accounts=(*check.accounts, loss)) if check.role == "as asked" else check
        # Only if the IR is the original can a remedy on the device reach the original's outputs.
        return replace(check, baseline=replace(check.baseline, of_the_original=self.original.pick(samples.checked)))

    def without_consequences(self, problems: Sequence[CheckProblem]) -> list[CheckProblem]:
        """A device is not to blame for what follows from a wrong IR."""
        return [each for each in problems if not (self.found and _follows_from_the_ir(each))]


def _follows_from_the_ir(problem: CheckProblem) -> bool:
    return isinstance(problem, BrokenLimit) or (isinstance(problem, Crash) and problem.check.baseline.both_refuse)


def _with_the_devices_share(of_the_weights: Errors, total: Errors) -> Errors:
    """The user gets the total. It goes to the weights' account where they make at least half of it."""
    return total if worst(of_the_weights) < worst(total) <= 2 * worst(of_the_weights) else of_the_weights


class Original(Protocol):
    def with_inputs(self, subject: Subject) -> Subject:
        """The subject, with the original's own inputs where the user gave none."""

    def compare(self, checks: Sequence[Check]) -> Comparison: ...
