"""The report for a terminal: the answer first, on one screen."""

import textwrap
from collections.abc import Iterable
from pathlib import Path

from ovbisect.model.files import short_name
from ovbisect.model.inputs.decoder import LOGITS
from ovbisect.model.inputs.shapes import show
from ovbisect.numerics.statistics import Statistics
from ovbisect.report.findings import finding_rows, more_findings
from ovbisect.report.layers import layer_tables, losses, output_details, side_by_side
from ovbisect.report.text import Row, figure, percentage, plain, shortened, table, values_at_worst, with_module_paths
from ovbisect.results import Coverage, Output, Report

_LABEL_WIDTH = 20
_FULL_FINDINGS, _ROWS, _STEPS = 2, 8, 9


def render(report: Report, width: int = 100, layers: bool = False) -> str:
    """`layers` adds every segment's statistics, and lists everything that is otherwise cut short."""
    blocks = [_headline(report)]
    if not report.findings:
        blocks.append(_rows([("Why", doubt) for doubt in report.doubts], width))
    blocks.append(_rows([("Odd one out", report.comparison)], width))
    # A fault that several devices share is told once.
    distinct = {(each.cause, each.nodes, each.passes, each.kept_in_f32): each for each in reversed(report.findings)}
    full = [each for each in report.findings if each in distinct.values()][:_FULL_FINDINGS]
    blocks += [_rows(finding_rows(report, finding), width) for finding in full]
    blocks.append(more_findings([each for each in report.findings if each not in full], layers))
    blocks += [side_by_side(report, layers), losses(report.losses, layers)]
    blocks += [_steps(report, layers), _outputs(report, layers)]
    blocks.append(
        _rows([*_worst_element(report), *_coverage(report), *_reuse(report), *_inputs(report), *_notes(report)], width)
    )
    if layers:
        blocks += [layer_tables(report.layers), *output_details(report)]
    return "\n\n".join(filter(None, blocks))


def _headline(report: Report) -> str:
    runs: dict[str, dict[str, None]] = {}
    for each in report.coverage:
        runs.setdefault(each.device.removesuffix(" in f32"), {})[each.precision] = None
    for finding in report.findings:
        runs.setdefault(finding.device, {})
    targets = ", ".join(
        f"{device} ({', '.join(used)})" if used and not device.endswith(tuple(used)) else device
        for device, used in runs.items()
    )
    return plain(f"{report.verdict.upper()}  {short_name(Path(report.model))}: {targets} against {report.reference}")


def _rows(rows: Iterable[Row], width: int) -> str:
    wrapper = textwrap.TextWrapper(max(width, 60) - _LABEL_WIDTH, break_long_words=False, break_on_hyphens=False)
    return "\n".join(
        f"{label if at == 0 else '':<{_LABEL_WIDTH}}{line}"
        for label, text in rows
        for at, line in enumerate(wrapper.wrap(plain(with_module_paths(text))))
    )


def _badness(stats: Statistics) -> tuple[bool, float]:
    return stats.passing_atol is None and stats.outside_limits > 0, stats.rel_l2 or 0.0


def _is_shown(report: Report, output: Output) -> bool:
    return (output.sample, output.call) == (report.sample, report.call)


def _steps(report: Report, everything: bool) -> str:
    errors = {(o.device, o.sample, o.call): o.statistics.rel_l2 for o in report.outputs if o.name == LOGITS}
    steps = [step for step in report.steps if everything or report.sequence or step.sample == report.sample]
    shown = steps if everything else [step for step in steps if step.call <= _STEPS or step.call == report.call]
    several = len({step.device for step in steps}) > 1
    rows = [
        (
            step.name + (f" on {step.device}" if several else ""),
            f"{round(step.top1_agreement * step.tokens)} of {step.tokens}",
            figure(step.kl_divergence),
            figure(step.max_kl_divergence),
            figure(errors.get((step.device, step.sample, step.call))),
        )
        for step in shown
    ]
    return table(rows, ("next token", "top-1 agrees", "mean KL", "max KL", "logits' rel L2"), len(steps) - len(shown))


def _outputs(report: Report, everything: bool) -> str:
    several = len({output.device for output in report.outputs}) > 1
    outputs = [output for output in report.outputs if _is_shown(report, output) or everything]
    shown = (
        outputs
        if everything or len(outputs) <= _ROWS
        else sorted(outputs, key=lambda o: _badness(o.statistics))[: -_ROWS - 1 : -1]
    )
    rows = []
    for output in shown:
        stats = output.statistics
        name = output.name + (f" on {output.device}" if several else "")
        name += f", sample {output.sample + 1}" if everything and report.samples > 1 else ""
        name += f", call {output.call}" if report.calls > 1 else ""
        outside = percentage(stats.outside_limits)
        if stats.shape != stats.reference_shape:
            outside = f"shape {show(stats.shape)}, not {show(stats.reference_shape)}"
        elif stats.nan or stats.inf or stats.reference_nan or stats.reference_inf:
            outside += f" (NaN {stats.nan}/{stats.reference_nan}, Inf {stats.inf}/{stats.reference_inf})"
        figures = (
            figure(stats.rel_l2),
            figure(stats.max_abs),
            figure(stats.cosine, ".5f"),
            figure(stats.sqnr_db, ".1f"),
        )
        rows.append((name, *figures, outside))
    return table(
        rows, ("output", "rel L2", "max abs", "cosine", "SQNR dB", "outside limits"), len(outputs) - len(shown)
    )


def _worst_element(report: Report) -> list[Row]:
    output = max(
        (o for o in report.outputs if _is_shown(report, o)), key=lambda o: _badness(o.statistics), default=None
    )
    if output is None or output.statistics.worst_index is None or not output.statistics.outside_limits:
        return []
    stats = output.statistics
    limits = ""
    if stats.passing_atol is not None:
        limits = f"; the limits are rtol {stats.rtol:.2g} and atol {stats.atol:.2g}, "
        limits += f"and atol {stats.passing_atol * 1.05:.2g} would pass"
    device = f" on {output.device}" if len({each.device for each in report.outputs}) > 1 else ""
    return [("Worst element", f"{output.name}{values_at_worst(stats)}{device}{limits}")]


def _coverage(report: Report) -> list[Row]:
    several = len(report.coverage) > 1
    return [("Coverage" if at == 0 else "", _covered(each, several)) for at, each in enumerate(report.coverage)]


def _reuse(report: Report) -> list[Row]:
    tried = ", ".join(dict.fromkeys(check.name for check in report.reuse))
    more = ". --thorough tries more" if tried == "new values" else ""
    return (
        [("Used model", f"compared with a fresh compile, with {tried}{more}.")] if tried and not report.findings else []
    )


def _covered(coverage: Coverage, named: bool) -> str:
    text = f"{coverage.device} against {coverage.reference}: " if named else ""
    text += f"{coverage.nodes_checked:,} of {coverage.nodes:,} nodes, "
    text += f"in {coverage.segments:,} segment{'s' * (coverage.segments != 1)}"
    counts = {
        "not exercised": coverage.not_exercised,
        "unchecked": coverage.unchecked,
        "taps dropped": coverage.taps_dropped,
        "taps unpaired": coverage.unpaired,
    }
    if gaps := ", ".join(f"{what}: {count:,}" for what, count in counts.items() if count):
        text += f" ({gaps})"
    typical, noisiest = coverage.smallest_fault, coverage.smallest_fault_everywhere
    if typical is not None and noisiest is not None:
        text += f"; a fault of {typical:.0e} would show" + (
            f", or {noisiest:.0e} in the noisiest" if noisiest > 2 * typical else ""
        )
    return text


def _inputs(report: Report) -> list[Row]:
    lines = [f"{each.name} {each.type}{show(each.shape)}, {each.origin}" for each in report.inputs[:_ROWS]]
    if len(report.inputs) > _ROWS:
        lines.append(f"({len(report.inputs) - _ROWS} more: see --json)")
    if report.samples > 1 and not report.sequence:
        lines.append(f"Sample {report.sample + 1} of {report.samples}, the worst.")
    if report.calls > 1:
        lines.append(f"There were {report.calls} calls in order, on one request.")
    if any(each.origin.startswith("generated") for each in report.inputs):
        lines.append(f"Seed {report.seed}. Override with -i FILE, --data-shape or --seed.")
    return [("Inputs" if at == 0 else "", line) for at, line in enumerate(lines)]


def _notes(report: Report) -> list[Row]:
    several = len({coverage.device for coverage in report.coverage}) > 1
    return [
        (
            f"Note: {note.kind}",
            (f"{note.device}: " if several and note.device else "")
            + note.text
            + (f" At {shortened(note.nodes)}." if note.nodes else ""),
        )
        for note in report.notes
    ]
