"""A Diagnosis and its Repair, as the Finding that a report shows."""

from dataclasses import replace

from ovbisect.diagnose.diagnosis import Diagnosis
from ovbisect.model.graph import Layer
from ovbisect.model.naming import names_of
from ovbisect.repair.repair import Repair
from ovbisect.report.building import build_finding
from ovbisect.results import Finding


def to_finding(diagnosis: Diagnosis, repair: Repair) -> Finding:
    check, innermost = diagnosis.check, diagnosis.innermost
    layers = layers_shown(diagnosis, repair)
    finding = replace(
        build_finding(
            check.target.device, diagnosis.cause, diagnosis.text, diagnosis.reference, layers, diagnosis.measured
        ),
        precision=_precision(diagnosis),
        segment=diagnosis.segment_number,
        reproduced=diagnosis.is_reproduced,
        context=names_of(innermost.context),
        inside=diagnosis.inside.enclosures if diagnosis.inside else (),
        kept_in_f32=repair.kept_in_f32,
        remedies=repair.remedies,
        sources=diagnosis.sources,
        shares=diagnosis.shares,
        confirmed=repair.is_confirmed or bool(diagnosis.confirmation),
        confirmation=repair.confirmation or diagnosis.confirmation,
        workaround="; or ".join(filter(None, (repair.workaround, diagnosis.advice))) or None,
    )
    if diagnosis.call is not None and len(check.calls) > 1:
        finding = replace(finding, call=diagnosis.call + 1, when=check.baseline.workload.labels[diagnosis.call].words)
    if diagnosis.explanation is not None:
        explanation = diagnosis.explanation
        finding = replace(finding, experiments=explanation.experiments, unsteady=explanation.is_flaky)
    if diagnosis.blame is not None and repair.acquits:
        text = finding.text.replace(diagnosis.blame.words, "a pass that rewrites only the extracted subgraph")
        cause = "unknown" if finding.cause == "transformation" else finding.cause
        finding = replace(finding, cause=cause, text=f"{text}; the cause in the full model was not found")
    elif diagnosis.blame is not None:
        # The passes that were confirmed on the whole model count, where they are others than the likeliest.
        blame = repair.blame or diagnosis.blame
        text = finding.text.replace(diagnosis.blame.words, blame.words)
        finding = replace(finding, text=text, passes=blame.passes, rewrite=blame.rewrite)
    if excess := innermost.excess if diagnosis.inside else repair.excess or diagnosis.excess:
        text = f"{excess.describe(innermost.check.graph)}; {finding.text}"
        finding = replace(finding, text=text, needs=excess.needs)
    if held := repair.reproduced_by:
        is_reproduced = finding.reproduced and held is innermost.minimal
        finding = replace(finding, reproduced=is_reproduced, reproducer_calls=len(held.case.probe.calls))
    return finding


def layers_shown(diagnosis: Diagnosis, repair: Repair) -> tuple[Layer, ...]:
    if diagnosis.inside:
        return diagnosis.innermost.layers
    return repair.layers or diagnosis.layers


def _precision(diagnosis: Diagnosis) -> str | None:
    """None if the model never ran."""
    baseline = diagnosis.check.whole_baseline
    return None if baseline.failure else baseline.record.precision
