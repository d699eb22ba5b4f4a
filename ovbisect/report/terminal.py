"""Reports for a terminal."""

import textwrap
from collections.abc import Callable, Iterable, Sequence

from tabulate import tabulate

from ovbisect.report import several, summary
from ovbisect.report.blocks import blocks, headline
from ovbisect.report.gate import ROWS, entry_blocks, gate_headline, overview, worst_first
from ovbisect.report.text import Block, Lines, Row, Table, plain, readable
from ovbisect.results import Report
from ovbisect.results.gate import GateReport

_LABEL_WIDTH, _SHORT_LABEL_WIDTH = 20, 9
_NARROWEST = 60
_FULL_ENTRIES = 5
# A pass takes at most so many lines, with its headline and a blank one.
_PASS_LINES = 12
_LINES_OF_A_ROW = {"Warning": 3, "Inputs": 1, "Prompt": 1, "Text": 1, "": 1}
_PASSING_ENTRIES = 5


def render(report: Report, width: int = 100, layers: bool = False, verbose: bool = False) -> str:
    """`verbose` gives the full report. `layers` adds every segment's statistics, and cuts no list short."""
    if several.is_of_several(report):
        return _render_several(report, width, layers, verbose)
    if report.campaign:
        body = as_text(blocks(report, verbose), width)
    elif layers or verbose or report.tuning:
        body = as_text(blocks(report, layers), width)
    elif report.verdict == "pass" and not report.bisection:
        body = "\n".join(_pass_lines(report, width))
    else:
        body = as_text(summary.of_a_failure(report), width)
    return "  ".join(headline(report)) + "\n\n" + body


def _render_several(report: Report, width: int, layers: bool, verbose: bool) -> str:
    parts = ["  ".join(several.several_headline(report)), as_text(several.overview(report, layers or verbose), width)]
    for each in several.worst_first(report):
        text = render(each, width, layers, verbose) if each.reference else as_text(several.without_a_run(each), width)
        parts += [f"== {plain(several.name_of(each, report))} ".ljust(width, "="), text]
    return "\n\n".join(filter(None, parts))


def _pass_lines(report: Report, width: int) -> list[str]:
    """Notes are shown whole or not at all, and the last line counts those that were left out."""
    rows, notes = summary.of_a_pass(report)

    def laid_out(shown: Sequence[Row], most_lines: Callable[[str], int | None] = lambda label: None) -> list[str]:
        found = _rows(rows, width, _SHORT_LABEL_WIDTH, most_lines)
        last = summary.after_a_pass(report, len(shown))
        return found + _rows([*shown, last], width, _SHORT_LABEL_WIDTH)

    def fits(shown: Sequence[Row]) -> bool:
        return len(laid_out(shown)) <= _PASS_LINES - 2

    if not fits([]):
        return laid_out([], lambda label: _LINES_OF_A_ROW.get(label, 2))
    shown: list[Row] = []
    for note in notes:
        if fits([*shown, note]):
            shown.append(note)
    return laid_out(shown)


def render_gate(gate: GateReport, width: int = 100, verbose: bool = False) -> str:
    most = _PASSING_ENTRIES if gate.verdict == "pass" else ROWS
    parts = ["  ".join(gate_headline(gate)), as_text(overview(gate, len(gate.entries) if verbose else most), width)]
    failed = [entry for entry in worst_first(gate) if entry.verdict != "pass" and entry.seconds]
    for entry in failed[:_FULL_ENTRIES]:
        parts += [f"== {plain(entry.name)} ".ljust(width, "="), as_text(entry_blocks(entry, verbose), width)]
    if len(failed) > _FULL_ENTRIES:
        parts += [f"({len(failed) - _FULL_ENTRIES} more entries failed: see --html, --markdown or --json)"]
    return "\n\n".join(parts)


def as_text(content: Iterable[Block], width: int = 100) -> str:
    return "\n\n".join(_text(block, width) for block in content)


def _text(block: Block, width: int) -> str:
    if isinstance(block, Lines):
        return "\n".join(map(readable, block.lines))
    if isinstance(block, Table):
        body = tabulate(block.cells, [plain(each) for each in block.headers], tablefmt="plain", disable_numparse=True)
        return "\n".join(filter(None, (plain(block.title), body, plain(block.footer))))
    return "\n".join(_rows(block, width, _LABEL_WIDTH))


def _rows(
    rows: Sequence[Row], width: int, label_width: int, most_lines: Callable[[str], int | None] = lambda label: None
) -> list[str]:
    found = []
    for label, text in rows:
        room = max(width, _NARROWEST) - label_width
        wrapper = textwrap.TextWrapper(
            room, break_long_words=False, break_on_hyphens=False, max_lines=most_lines(label)
        )
        for at, line in enumerate(wrapper.wrap(readable(text))):
            found.append(f"{plain(label) if at == 0 else '':<{label_width - 1}} {line}")
    return found
