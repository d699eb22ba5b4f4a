"""Reports for a terminal."""

import textwrap
from collections.abc import Iterable

from tabulate import tabulate

from ovbisect.gate_results import GateReport
from ovbisect.report.blocks import blocks, headline
from ovbisect.report.gate import entry_blocks, gate_headline, overview, worst_first
from ovbisect.report.text import Block, Lines, Table, plain, readable
from ovbisect.results import Report

_LABEL_WIDTH = 20
_FULL_ENTRIES = 5


def render(report: Report, width: int = 100, layers: bool = False) -> str:
    """`layers` adds every segment's statistics, and lists everything that is otherwise cut short."""
    return "  ".join(headline(report)) + "\n\n" + as_text(blocks(report, layers), width)


def render_gate(gate: GateReport, width: int = 100) -> str:
    parts = ["  ".join(gate_headline(gate)), as_text(overview(gate), width)]
    failed = [entry for entry in worst_first(gate) if entry.verdict != "pass" and entry.seconds]
    for entry in failed[:_FULL_ENTRIES]:
        parts += [f"== {plain(entry.name)} ".ljust(width, "="), as_text(entry_blocks(entry), width)]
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
    wrapper = textwrap.TextWrapper(max(width, 60) - _LABEL_WIDTH, break_long_words=False, break_on_hyphens=False)
    return "\n".join(
        f"{plain(label) if at == 0 else '':<{_LABEL_WIDTH - 1}} {line}"
        for label, text in block
        for at, line in enumerate(wrapper.wrap(readable(text)))
    )
