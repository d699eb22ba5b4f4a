"""All that is measured of a model on one workload, before anything is diagnosed."""

from collections.abc import Sequence
from typing import NamedTuple

from ovbisect.check.check import Check
from ovbisect.check.gathering import evidence_of
from ovbisect.check.plan import check_all
from ovbisect.evidence.decide import Decision, decide
from ovbisect.evidence.types import Evidence
from ovbisect.original.comparison import Comparison, Original
from ovbisect.subject.subject import Subject
from ovbisect.subject.workload import Workload

NO_ORIGINAL = Comparison()


class Examination(NamedTuple):
    checks: Sequence[Check]
    comparison: Comparison = NO_ORIGINAL

    def evidence(self) -> Evidence:
        of_the_references = tuple(dict.fromkeys(gap for check in self.checks for gap in check.subject.gaps))
        return self.comparison.all_evidence + evidence_of(self.checks) + Evidence(gaps=of_the_references)

    def decision(self) -> Decision:
        return decide(self.evidence(), self.checks[0].subject.options.allow_unchecked)


def examine(subject: Subject, workload: Workload, original: Original | None) -> Examination:
    """Checks every device that the options name, and compares the model with its original."""
    checks = check_all(subject, workload)
    comparison = NO_ORIGINAL if original is None else original.compare(checks)
    return Examination(comparison.added_to(checks), comparison)
