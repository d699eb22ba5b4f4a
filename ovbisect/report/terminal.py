"""The report for a terminal: the answer first, on one screen."""

import itertools
import textwrap
from collections.abc import Iterable, Sequence
from pathlib import Path

from tabulate import tabulate

from ovbisect.model.inputs.shapes import show
from ovbisect.numerics.statistics import Statistics
from ovbisect.results import Coverage, Finding, Layer, Report

_LABEL_WIDTH = 20
_FULL_FINDINGS, _LISTED_FINDINGS, _ROWS = 2, 12, 8
_NAME_ROOM = 180

Row = tuple[str, str]


def plain(text: str) -> str:
    """Names come from the model, and must not steer the terminal."""
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)


def render(report: Report, width: int = 100, layers: bool = False) -> str:
    """`layers` adds every segment's statistics, and lists everything that is otherwise cut short."""
    blocks = [_headline(report)]
    if not report.findings:
        blocks.append(_rows([("Why", doubt) for doubt in report.doubts], width))
    for number, finding in enumerate(report.findings[:_FULL_FINDINGS]):
        blocks.append(_rows(_finding(report, finding, is_first=number == 0), width))
    blocks.append(_more_findings(report.findings[_FULL_FINDINGS:], layers))
    blocks.append(_outputs(report, layers))
    blocks.append(_rows([*_worst_element(report), *_coverage(report), *_inputs(report), *_notes(report)], width))
    if layers:
        blocks += [_layers(report.layers), *_details(report)]
    return "\n\n".join(filter(None, blocks))


def _headline(report: Report) -> str:
    devices = dict.fromkeys(f"{c.device.removesuffix(' in f32')} ({c.precision})" for c in report.coverage)
    targets = ", ".join(devices or dict.fromkeys(finding.device for finding in report.findings))
    return plain(f"{report.verdict.upper()}  {Path(report.model).name}: {targets} against {report.reference}")


def _rows(rows: Iterable[Row], width: int) -> str:
    wrapper = textwrap.TextWrapper(max(width, 60) - _LABEL_WIDTH, break_long_words=False, break_on_hyphens=False)
    return "\n".join(
        f"{label if at == 0 else '':<{_LABEL_WIDTH}}{line}"
        for label, text in rows
        for at, line in enumerate(wrapper.wrap(plain(text)))
    )


def _shortened(names: Sequence[str], separator: str = ", ") -> str:
    """The first names and the last, as many as fit a few lines."""
    if len(names) <= 2 or sum(map(len, names)) <= _NAME_ROOM:
        return separator.join(names)
    fitting = sum(used <= _NAME_ROOM - len(names[-1]) for used in itertools.accumulate(map(len, names[:-2])))
    first = names[: max(fitting, 1)]
    return separator.join([*first, f"({len(names) - len(first) - 1} more)", names[-1]])


def place(finding: Finding) -> str:
    separator = ", " if finding.cause in ("tolerance", "precision") and finding.segment is None else " -> "
    return _shortened([f"{name} ({op})" for name, op in zip(finding.nodes, finding.ops, strict=True)], separator)


def _finding(report: Report, finding: Finding, is_first: bool) -> list[Row]:
    rows = []
    if finding.nodes:
        label = "Where" if finding.segment is None else "First wrong layer" if is_first else "Next wrong layer"
        counts = (
            c.segments
            for c in report.coverage
            if c.reference == finding.reference and c.device.startswith(finding.device)
        )
        position = f", segment {finding.segment} of {next(counts, '?')}" if finding.segment else ""
        device = f", on {finding.device}" if len({c.device for c in report.coverage}) > 1 else ""
        rows.append((label, place(finding) + position + device))
    rows.append(("Its own error", own_error(finding)))
    if finding.context:
        rows.append(("It also needs", f"{_shortened(finding.context)}, which were found right"))
    rows.append(("Cause", f"{finding.cause}: {finding.text}"))
    if (rewrite := finding.rewrite) and rewrite.before != rewrite.after:
        rows += [("  before", "; ".join(rewrite.before)), ("  after", "; ".join(rewrite.after) or "nothing")]
    return [*rows, *_remedies(finding)]


def own_error(finding: Finding) -> str:
    if finding.symptom or finding.own_error is None:
        return finding.symptom
    return f"{finding.own_error:.1e}, where rounding explains {finding.tolerance:.0e}"


def _remedies(finding: Finding) -> list[Row]:
    rows = []
    if finding.confirmed:
        rows.append(("Confirmed", finding.confirmation))
    elif finding.cause != "model" and (finding.confirmation or finding.segment or finding.cause == "crash"):
        alone = "the fault shows in these layers alone; " if finding.reproduced else ""
        rows.append(("Confirmed", f"no: {alone}{finding.confirmation or 'no remedy was tried on the whole model'}"))
    rows.append(("Workaround", finding.workaround or ("none found" if finding.confirmation else "")))
    told = f"{finding.text} {finding.confirmation} {finding.workaround}"
    healing = (each.remedy for each in finding.experiments if each.result == "heals")
    rows.append(("Also heals it alone", "; ".join(each for each in healing if each.split()[-1] not in told)))
    if finding.reproducer:
        count = len(finding.nodes) + len(finding.context)
        size = f" ({count} node{'s' * (count > 1)})" if finding.reproduced else ""
        rows.append(("Reproducer", f"{Path(finding.reproducer, 'reproduce.py')}{size}, with issue.md beside it"))
    elif finding.confirmation:
        rows.append(("Reproducer", "none: no saved model showed the fault"))
    return rows


def _more_findings(findings: Sequence[Finding], everything: bool) -> str:
    shown = findings if everything else findings[:_LISTED_FINDINGS]
    rows = [
        (_last_layer(f), f.device, " ".join((f.cause, *f.passes[:1])), _number(f.own_error), f.reproducer or "-")
        for f in shown
    ]
    return _table(rows, ("also wrong", "device", "cause", "own error", "reproducer"), len(findings) - len(shown))


def _last_layer(finding: Finding) -> str:
    more = f" and {len(finding.nodes) - 1} before it" if len(finding.nodes) > 1 else ""
    return f"{finding.nodes[-1]} ({finding.ops[-1]}){more}" if finding.nodes else "-"


def _table(rows: Sequence[Sequence[object]], headers: Sequence[str], hidden: int = 0) -> str:
    if not rows:
        return ""
    cells = [[plain(str(cell)) for cell in row] for row in rows]
    table = tabulate(cells, headers, tablefmt="plain", disable_numparse=True)
    return table + (f"\n({hidden} more: see --layers or --json)" if hidden else "")


def _number(value: float | None, form: str = ".1e") -> str:
    return "-" if value is None else "0" if value == 0 else format(value, form)


def _share(value: float) -> str:
    return "0%" if not value else "<0.1%" if value < 1e-3 else f"{100 * value:.3g}%"


def _badness(stats: Statistics) -> tuple[bool, float]:
    return stats.passing_atol is None and stats.outside_limits > 0, stats.rel_l2 or 0.0


def _outputs(report: Report, everything: bool) -> str:
    several = len({output.device for output in report.outputs}) > 1
    outputs = [output for output in report.outputs if output.sample == report.sample or everything]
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
        outside = _share(stats.outside_limits)
        if stats.shape != stats.reference_shape:
            outside = f"shape {show(stats.shape)}, not {show(stats.reference_shape)}"
        elif stats.nan or stats.inf or stats.reference_nan or stats.reference_inf:
            outside += f" (NaN {stats.nan}/{stats.reference_nan}, Inf {stats.inf}/{stats.reference_inf})"
        figures = (
            _number(stats.rel_l2),
            _number(stats.max_abs),
            _number(stats.cosine, ".5f"),
            _number(stats.sqnr_db, ".1f"),
        )
        rows.append((name, *figures, outside))
    return _table(
        rows, ("output", "rel L2", "max abs", "cosine", "SQNR dB", "outside limits"), len(outputs) - len(shown)
    )


def _worst_element(report: Report) -> list[Row]:
    output = max(
        (o for o in report.outputs if o.sample == report.sample), key=lambda o: _badness(o.statistics), default=None
    )
    if output is None or output.statistics.worst_index is None or not output.statistics.outside_limits:
        return []
    stats = output.statistics
    limits = f"the limits are rtol {stats.rtol:.2g} and atol {stats.atol:.2g}"
    passing = "" if stats.passing_atol is None else f", and atol {stats.passing_atol * 1.05:.2g} would pass"
    return [("Worst element", f"{output.name}{_values_at_worst(stats)}; {limits}{passing}")]


def _values_at_worst(stats: Statistics) -> str:
    got, want = (str(v) if isinstance(v, int) else f"{v:.7g}" for v in (stats.worst_value, stats.worst_reference_value))
    return f"{show(stats.worst_index)} is {got}, not {want}"


def _coverage(report: Report) -> list[Row]:
    several = len(report.coverage) > 1
    return [("Coverage" if at == 0 else "", _covered(each, several)) for at, each in enumerate(report.coverage)]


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
    if report.samples > 1:
        lines.append(f"Sample {report.sample + 1} of {report.samples}, the worst.")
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
            + (f" At {_shortened(note.nodes)}." if note.nodes else ""),
        )
        for note in report.notes
    ]


def _layers(layers: Sequence[Layer]) -> str:
    groups: dict[str, list[Layer]] = {}
    for layer in layers:
        groups.setdefault(f"{layer.device} against {layer.reference}", []).append(layer)
    headers = ("#", "layer", "op", "status", "own error", "limit", "accumulated", *_DETAILS)
    return "\n\n".join(
        f"Layers, {plain(title)}. The columns after `accumulated` are of the own error.\n"
        + _table(
            [
                (
                    *(number, each.name, each.op, each.status, _number(each.own_error), _number(each.tolerance, ".0e")),
                    _number(each.accumulated.rel_l2 if each.accumulated else None),
                    *_detail_cells(each.own),
                )
                for number, each in enumerate(group, start=1)
            ],
            headers,
        )
        for title, group in groups.items()
    )


_DETAILS = (
    "max abs",
    "mean abs",
    "p50",
    "p99",
    "cosine",
    "SQNR dB",
    "max ULPs",
    "outside",
    "NaN/Inf",
    "atol to pass",
    "worst element",
)


def _detail_cells(stats: Statistics | None) -> list[str]:
    if stats is None:
        return ["-"] * len(_DETAILS)
    return [
        *map(_number, (stats.max_abs, stats.mean_abs, stats.percentiles.get("p50"), stats.percentiles.get("p99"))),
        _number(stats.cosine, ".5f"),
        _number(stats.sqnr_db, ".1f"),
        _number(stats.max_ulps, ".3g"),
        _share(stats.outside_limits),
        f"{stats.nan}/{stats.inf}",
        _number(stats.passing_atol),
        _values_at_worst(stats) if stats.worst_index is not None and (stats.max_abs or stats.outside_limits) else "-",
    ]


def _details(report: Report) -> list[str]:
    rows = [(o.name, o.device, o.sample + 1, *_detail_cells(o.statistics)) for o in report.outputs]
    return [_table(rows, ("output", "device", "sample", *_DETAILS))]
