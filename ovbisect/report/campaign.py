"""What the report of `ovbisect fuzz` says, in no format."""

import textwrap
from pathlib import Path

from ovbisect.quoting import quoted
from ovbisect.report.findings import ISSUE, finding_rows
from ovbisect.report.text import Block, Row, Table, plain
from ovbisect.results import Finding, Report
from ovbisect.results.fuzzing import Campaign, Fault
from ovbisect.words import counted, listed, percent

_SHORT = 64
_DOUBTS = 5


def campaign_headline(report: Report, campaign: Campaign) -> tuple[str, str]:
    target = f"{campaign.device} ({campaign.precision})" if campaign.precision else campaign.device
    models, faults = counted(report.models_tried, "model"), campaign.faults
    if not faults:
        outcome = "showed no fault" if report.verdict == "pass" else "could not all be judged"
        return report.verdict.upper(), plain(f"{models} on {target} {outcome}.")
    new = sum(fault.is_new for fault in faults)
    if new == len(faults):
        return report.verdict.upper(), plain(f"{models} on {target} showed {counted(new, 'distinct fault')}.")
    known = counted(len(faults) - new, "known fault")
    return report.verdict.upper(), plain(f"{models} on {target} showed {counted(new, 'new fault')}, beside {known}.")


def campaign_blocks(report: Report, campaign: Campaign, everything: bool) -> list[Block]:
    pairs = sorted(zip(campaign.faults, report.findings, strict=True), key=lambda pair: not pair[0].is_new)
    rows = [
        (fault.folder, finding.cause, _short(fault.name), f"{fault.times_met:,}", _remarks(campaign, fault, finding))
        for fault, finding in pairs
    ]
    found: list[Block] = [Table(rows, ("folder", "cause", "fault", "met", "")), _facts(report, campaign, everything)]
    if everything:
        found += [fault_rows(report, fault, finding) for fault, finding in pairs]
    return [block for block in found if block]


def fault_rows(report: Report, fault: Fault, finding: Finding) -> list[Row]:
    rows = [*finding_rows(report, finding, False), ("Seed", fault.seed)]
    if fault.second_reference:
        rows.append(("Second reference", f"{fault.second_reference} gives the same right answer."))
    return rows


def _short(name: str) -> str:
    return textwrap.shorten(name, _SHORT, placeholder=" ...", break_long_words=True)


def _remarks(campaign: Campaign, fault: Fault, finding: Finding) -> str:
    remarks = ["new"] if fault.is_new and not all(each.is_new for each in campaign.faults) else []
    if fault.fixed_in:
        remarks.append(f"fixed in {_release(fault.fixed_in)}")
    elif fault.right_on:
        remarks.append(f"right in {listed([_release(each) for each in fault.right_on])}")
    if finding.cause != "crash" and not fault.second_reference:
        remarks.append("no second reference")
    if not finding.reproducer:
        remarks.append("no reproducer")
    return ", ".join(remarks)


def _release(version: str) -> str:
    return version.partition("-")[0]


def _facts(report: Report, campaign: Campaign, everything: bool) -> list[Row]:
    seconds = report.cost.seconds
    ended = ", until Ctrl-C" if campaign.is_interrupted else ""
    models = [f"{report.models_tried:,} in {seconds:,.0f} s{ended}."]
    if campaign.share_of_hunts:
        models.append(f"Hunts took {percent(campaign.share_of_hunts)} of that.")
    if campaign.models_in_all_runs > report.models_tried:
        models.append(f"With the earlier runs, {campaign.models_in_all_runs:,}.")
    if campaign.unsupported:
        models.append(f"{campaign.device} doesn't support {campaign.unsupported:,} of them.")
    if campaign.cleared:
        models.append(f"{campaign.cleared:,} looked wrong, and a hunt in each found no fault.")
    if campaign.shared:
        models.append(f"{campaign.shared:,} fail on {report.reference} too, and are left out.")
    reached = (
        f"{counted(campaign.matchers, 'matcher')} fired, in {counted(campaign.matcher_pairs, 'pair')}, and "
        f"{counted(campaign.kernels, 'kind')} of kernel ran."
        if campaign.matchers
        else f"{counted(campaign.kernels, 'kind')} of kernel ran."
    )
    rows: list[Row] = [("Models", " ".join(models)), ("Coverage", reached)]
    if campaign.gone:
        rows.append(("Fixed", f"These faults of earlier runs no longer show: {listed(campaign.gone)}."))
    doubts = report.doubts if everything else report.doubts[:_DOUBTS]
    rows += [("Unsettled", doubt) for doubt in doubts]
    if len(doubts) < len(report.doubts):
        rows.append(("", f"{len(report.doubts) - len(doubts)} more are in the report of -v."))
    rows += [("Note", note.text) for note in report.notes]
    if campaign.faults:
        first = Path(
            campaign.folder, next((each for each in campaign.faults if each.is_new), campaign.faults[0]).folder
        )
        rows.append(("Next", f"Each folder has reproduce.py and a bug report, such as {first / ISSUE}."))
    return [*rows, ("To go on", f"Run the same command with -o {quoted(campaign.folder)}.")]
