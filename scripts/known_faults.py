"""Writes the table of docs/faults.md from a report of `ovbisect fuzz`: `python -m scripts.known_faults REPORT.json`."""

import json
import re
import sys
from pathlib import Path

from ovbisect.interpreter.registry import OPS
from ovbisect.report.markdown import escaped
from ovbisect.results import Finding, Report

PAGE = Path(__file__).parents[1] / "docs" / "faults.md"
_HEAD = "| Fault | Shows as | Ops | Workaround | Seed |\n|---|---|---|---|---|\n"
_MOST_OPS = 4
# A generated node is named after its op.
_OP_OF_A_NAME = {op.lower(): op for op in OPS}


def workaround_of(finding: Finding) -> str:
    """Without the names of one model's nodes."""
    if finding.workaround is None:
        return "None found"
    text = finding.workaround.removeprefix(f"{finding.repaired} has ").replace(" (checked)", "")
    return re.sub(r"\b([a-z][a-z0-9]*)_\d+\b", lambda name: f"the {_OP_OF_A_NAME[name[1]]}", text)


def main(path: Path) -> None:
    report, rows = Report.from_dict(json.loads(path.read_text())), []
    assert report.campaign is not None
    for fault, finding in zip(report.campaign.faults, report.findings, strict=True):
        ops = list(dict.fromkeys(finding.ops))
        listed = ", ".join(ops[:_MOST_OPS]) + (", ..." if len(ops) > _MOST_OPS else "")
        shows = "crash" if finding.cause == "crash" else "wrong result"
        cells = [*map(escaped, (fault.name, shows, listed, workaround_of(finding))), f"`{fault.seed}`"]
        rows.append((not finding.passes, fault.name.lower(), f"| {' | '.join(cells)} |\n"))
    PAGE.write_text(PAGE.read_text().partition(_HEAD)[0] + _HEAD + "".join(row for *_, row in sorted(rows)))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
