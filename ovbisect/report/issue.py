"""One finding as a bug report."""

from tabulate import tabulate

from ovbisect.report.findings import enclosures, own_error, place, tried_remedies
from ovbisect.report.markdown import escaped, fenced
from ovbisect.report.text import plain
from ovbisect.results import Finding, Report


def issue_text(report: Report, finding: Finding) -> str:
    """Returns the bug report. It holds none of the user's weights, data or paths."""
    environment = report.environment
    device = environment["devices"].get(finding.device)
    release, engine = environment["releases"][finding.device], finding.device.partition("@")[0]
    facts = {
        "OpenVINO": release,
        "Device": f"{engine} ({device})" if device else engine,
        "Precision": finding.precision,
        "Properties": ", ".join(_without_a_path(key, value) for key, value in environment["properties"].items()),
        "System": f"{environment['platform']}, Python {environment['python']}",
        "PyTorch": environment.get("torch") if finding.source else None,
        "Op": finding.source.op if finding.source else None,
        "Layers": place(finding),
        "Inside": enclosures(finding),
        "They also need": ", ".join(finding.context),
        "First wrong call": finding.when,
        "Reference": finding.reference,
        "Error": own_error(finding),
        "Cause": f"{finding.cause}: {finding.text}",
        "Confirmed": f"{'yes' if finding.confirmed else 'no'}: {finding.confirmation}".removesuffix(": "),
        "Workaround": finding.workaround or "none found",
        "Output error with": tried_remedies(finding.remedies),
    }
    # The name of a user's own build is its path.
    lines = "\n".join(f"- **{k}:** {escaped(v.replace(finding.device, engine))}" for k, v in facts.items() if v)
    blocks = [f"# {escaped(_title(finding).replace(finding.device, engine))}", lines]
    if finding.rewrite and finding.rewrite.before:
        sides = (("before", finding.rewrite.before), ("after", finding.rewrite.after))
        lines = "\n".join(plain(f"{side + ':':8}{'; '.join(formulas) or 'nothing'}") for side, formulas in sides)
        blocks += [f"## What {escaped(finding.rewrite.name)} does", fenced(lines)]
    if finding.experiments:
        rows = [[escaped(cell) for cell in (each.name, each.remedy, each.result)] for each in finding.experiments]
        blocks += ["## Experiments", tabulate(rows, ("Experiment", "How", "Result"), "github", disable_numparse=True)]
    blocks += [
        "## To reproduce",
        "No reproducer is attached, since it holds the reporter's own weights and inputs.",
        f"Found with ovbisect {environment['ovbisect']}.",
    ]
    return "\n\n".join(blocks) + "\n"


def _without_a_path(key: str, value: str) -> str:
    is_a_path = key.endswith(("_DIR", "_PATH", "_FILE")) or "/" in value or "\\" in value
    return f"{key}=(a path)" if is_a_path else f"{key}={value}"


def _title(finding: Finding) -> str:
    ops = " -> ".join(finding.ops[-4:]) or "the model"
    if finding.source is not None:
        return f"PyTorch frontend: wrong results from {finding.source.op}"
    if finding.cause == "model":
        return f"Two model files differ at {ops}; OpenVINO computes each correctly"
    culprit = f" after {finding.passes[0]}" if finding.passes else ""
    return f"{finding.device}: {'Crash in' if finding.cause == 'crash' else 'Wrong results from'} {ops}{culprit}"
