"""One finding as a bug report."""

from collections.abc import Collection

from tabulate import tabulate

from ovbisect.report.findings import enclosures, own_error, place, tried_remedies
from ovbisect.report.markdown import escaped, fenced
from ovbisect.report.redaction import without_names, without_values
from ovbisect.report.text import plain
from ovbisect.results import Finding, Report
from ovbisect.runtimes.variation import holds_a_path
from ovbisect.words import listed


def issue_text(report: Report, finding: Finding, private_names: Collection[str]) -> str:
    """Returns the bug report. It holds none of the user's weights, data or paths, and none of `private_names`."""
    environment = report.environment
    device = environment["devices"].get(finding.device)
    release, engine = environment["releases"][finding.device], finding.device.partition("@")[0]

    def public(text: str) -> str:
        return without_names(text.replace(finding.device, engine), private_names)

    # A cause can quote a value that overflows, an op's arguments or a crash. An objection can quote a crash too.
    layers = (*finding.nodes, *finding.context)
    cause = without_values(public(finding.text), layers)
    confirmation = finding.confirmation if finding.confirmed else without_values(public(finding.confirmation), layers)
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
        "Reference": public(finding.reference),
        "Error": own_error(finding),
        "Cause": f"{finding.cause}: {cause}",
        "Confirmed": f"{'yes' if finding.confirmed else 'no'}: {public(confirmation)}".removesuffix(": "),
        "Workaround": public(finding.workaround or "none found"),
        "Output error with": public(tried_remedies(finding.remedies)),
    }
    lines = "\n".join(f"- **{k}:** {escaped(v)}" for k, v in facts.items() if v)
    blocks = [f"# {escaped(_title(finding, engine))}", lines]
    if finding.rewrite and finding.rewrite.before:
        sides = (("before", finding.rewrite.before), ("after", finding.rewrite.after))
        lines = "\n".join(plain(f"{side + ':':8}{'; '.join(formulas) or 'nothing'}") for side, formulas in sides)
        blocks += [f"## What {escaped(finding.rewrite.name)} does", fenced(lines)]
    if finding.experiments:
        cells = ((each.name, each.remedy, each.result) for each in finding.experiments)
        rows = [[escaped(public(cell)) for cell in row] for row in cells]
        blocks += ["## Experiments", tabulate(rows, ("Experiment", "How", "Result"), "github", disable_numparse=True)]
    blocks += [
        "## To reproduce",
        _how_to_reproduce(finding, release),
        f"Found with ovbisect {environment['ovbisect']}.",
    ]
    return "\n\n".join(blocks) + "\n"


def _how_to_reproduce(finding: Finding, release: str) -> str:
    if finding.files_to_add:
        return (
            "No reproducer is attached, since none with synthetic values showed the fault. The reporter has one "
            f"with their own values, and may choose to add its files: {escaped(listed(finding.files_to_add))}."
        )
    packages = f"openvino=={release.partition('-')[0]} numpy"
    if finding.source is not None:
        packages += " torch"
    commands = fenced(f"pip install {packages}\npython reproduce.py")
    return (
        f"{commands}\n\nThe script and its files lie beside this report. Their weights and inputs are synthetic. "
        "It exits with 1 while the fault exists, and with 0 once it is gone."
    )


def _without_a_path(key: str, value: str) -> str:
    return f"{key}=(a path)" if holds_a_path(key, value) else f"{key}={value}"


def _title(finding: Finding, engine: str) -> str:
    ops = " -> ".join(finding.ops[-4:]) or "the model"
    if finding.source is not None:
        return f"PyTorch frontend: wrong results from {finding.source.op}"
    if finding.cause == "model":
        return f"Two model files differ at {ops}; OpenVINO computes each correctly"
    culprit = f" after {finding.passes[0]}" if finding.passes else ""
    return f"{engine}: {'Crash in' if finding.cause == 'crash' else 'Wrong results from'} {ops}{culprit}"
