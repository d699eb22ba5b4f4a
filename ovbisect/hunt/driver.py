"""A hunt from its start to its end: check, decide, diagnose, repair, report."""

from collections.abc import Sequence
from typing import NamedTuple

from ovbisect.check.check import Check
from ovbisect.check.gathering import evidence_of
from ovbisect.check.plan import check_all
from ovbisect.check.problems import problems_to_diagnose
from ovbisect.diagnose.losses import rank_losses
from ovbisect.diagnose.problems import diagnose
from ovbisect.evidence.decide import decide
from ovbisect.evidence.types import Evidence
from ovbisect.hunt.findings import to_finding
from ovbisect.hunt.report import to_report, with_original
from ovbisect.original.comparison import Comparison, Original
from ovbisect.repair.handover import repair
from ovbisect.repair.publish import check_folder, publish
from ovbisect.repair.repair import Repair
from ovbisect.results import Report
from ovbisect.subject.subject import Subject
from ovbisect.subject.workload import Workload

_NO_ORIGINAL = Comparison()


class Hunt(NamedTuple):
    report: Report
    checks: Sequence[Check]
    """Their workers can be asked for more until the pool is reset or closed."""
    evidence: Evidence


def hunt(subject: Subject, workload: Workload, original: Original | None = None) -> Hunt:
    """Judge a model on these calls, on every device that its options name."""
    check_folder(subject.options.out)
    checks = check_all(subject, workload)
    comparison = _NO_ORIGINAL if original is None else original.compare(checks)
    return conclude(comparison.added_to(checks), comparison)


def conclude(checks: Sequence[Check], comparison: Comparison = _NO_ORIGINAL) -> Hunt:
    """All that follows from the checks, whether they are of a device or of a dump."""
    options = checks[0].subject.options
    evidence = comparison.all_evidence + evidence_of(checks) + _of_the_references(checks)
    decision = decide(evidence, options.allow_unchecked)
    ranking = rank_losses(checks)
    diagnoses = diagnose(comparison.without_consequences(problems_to_diagnose(checks, decision)), ranking)
    accepted = [diagnosis for diagnosis in diagnoses if options.is_accepted(to_finding(diagnosis, Repair()))]
    found = {} if options.locate_only else repair(diagnoses, accepted)
    repairs = [found.get(diagnosis, Repair()) for diagnosis in diagnoses]
    report = with_original(to_report(checks, decision, diagnoses, repairs, ranking), comparison)
    report = publish(report, [*(each.repair for each in comparison.found), *repairs], checks[0].subject)
    return Hunt(report, checks, evidence)


def _of_the_references(checks: Sequence[Check]) -> Evidence:
    return Evidence(gaps=tuple(dict.fromkeys(gap for check in checks for gap in check.subject.gaps)))
