"""Reports as Markdown, for a job's summary. Names from a model stay text."""

import re
from collections.abc import Iterable

from ovbisect.report import several
from ovbisect.report.blocks import blocks, headline
from ovbisect.report.gate import entry_blocks, gate_headline, overview, worst_first
from ovbisect.report.text import Block, Lines, Table, plain, readable
from ovbisect.results import Report
from ovbisect.results.gate import GateReport

# An underscore inside a word is no markup. GitHub makes links of addresses, and pictures of :words:.
_SPECIAL = re.compile(r"[\\`*\[\]|~#$@]|(?<![^\W_])_|_(?![^\W_])|:(?=//|[\w+-]+:)|(?<=www)\.")
_ENTITIES = str.maketrans({"<": "&lt;", "&": "&amp;"})
# GitHub drops a summary of more than 1 MiB.
_MOST_ROWS, _MOST_BYTES = 500, 900_000


def escaped(text: str) -> str:
    return _SPECIAL.sub(r"\\\g<0>", plain(text)).translate(_ENTITIES)


def fenced(text: str, language: str = "") -> str:
    fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", text))])
    return f"{fence}{language}\n{text.rstrip()}\n{fence}"


def to_markdown(report: Report | GateReport) -> str:
    if isinstance(report, Report) and several.is_of_several(report):
        parts = [_section("##", *several.several_headline(report), several.overview(report))]
        for each in several.worst_first(report):
            content = blocks(each) if each.reference else several.without_a_run(each)
            parts.append(_section("###", each.verdict.upper(), several.name_of(each, report), content))
        return "\n".join(parts)
    if isinstance(report, Report):
        return _section("##", *headline(report), blocks(report))
    parts = [_section("##", *gate_headline(report), overview(report, _MOST_ROWS))]
    failed, size = [entry for entry in worst_first(report) if entry.verdict != "pass"], len(parts[0].encode())
    for at, entry in enumerate(failed):
        part = _section("###", entry.verdict.upper(), entry.name, entry_blocks(entry))
        if (size := size + len(part.encode())) > _MOST_BYTES:
            parts.append(f"{len(failed) - at} more entries failed. The JSON and HTML reports have them.\n")
            break
        parts.append(part)
    return "\n".join(parts)


def _section(level: str, word: str, title: str, content: Iterable[Block]) -> str:
    return "\n\n".join([f"{level} {word}: {escaped(title)}", *map(_block, content)]) + "\n"


def _block(block: Block) -> str:
    if isinstance(block, Lines):
        return fenced("\n".join(map(readable, block.lines)))
    if isinstance(block, Table):
        head, *body = ([escaped(cell) for cell in row] for row in (block.headers, *block.cells))
        lines = (f"| {' | '.join(row)} |" for row in (head, ["---"] * len(head), *body))
        return "\n".join(lines) + f"\n\n{escaped(block.footer)}" * bool(block.footer)
    items: list[str] = []
    for label, text in block:
        if label or not items:
            items.append(f"- **{label.strip()}:** {escaped(readable(text))}")
        else:
            items[-1] += f"<br>{escaped(readable(text))}"
    return "\n".join(items)
