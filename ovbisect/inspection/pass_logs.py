"""Saved logs of passes: OV_ENABLE_PROFILE_PASS, on the terminal or in its file; and a debug build's matcher log."""

import re
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from pathlib import Path

from ovbisect.errors import InputError
from ovbisect.files import read_lines
from ovbisect.inspection.steps import Attempt, Passes, Step
from ovbisect.model.trace import short_name

_MOST_DEPTH = 200
_STARTED = re.compile(r"PassManager started:\s*(.*)")
_TIMED = re.compile(r"(PassManager finished:| {20})\s*(\S.*?)\s*(?<!\d)(\d{1,12})ms ([+-])")
_RECORD = re.compile(r"t;(.*);([^;]*);(\d{1,20});([01])|m;(.*);(\d{1,20});([01])")
# The managers of the pipelines themselves, which no pass runs.
_OUTERMOST = re.compile(r"(Plugin|CPU|GPU|Frontend):(?!:)")
_BEGINS = re.compile(r"\{\s+\[(.*?)\] START: trying to start pattern matching with (.*)")
_ENDS = re.compile(r"\}\s+\[(.*?)\] END: (.*)")
_MISMATCH = re.compile(r"DIDN'T MATCH|DOESN'T MATCH|PREDICATE FAILED|NONE OF .* MATCHED|MISMATCH")


@dataclass
class _Node:
    step: Step
    inner: list["_Node"] = field(default_factory=list)
    is_manager: bool = False


def read_pass_log(path: Path) -> Passes:
    lines = (line.rstrip() for line in read_lines(path))
    attempts = tuple(_attempts(lines))
    tree = _from_records(map(str.rstrip, read_lines(path))) or _from_terminal(map(str.rstrip, read_lines(path)), path)
    if not tree and not attempts:
        raise InputError(
            f"{path} has no record of passes. Give what OV_ENABLE_PROFILE_PASS wrote, or a debug build's output with "
            "OV_MATCHER_LOGGING=true."
        )
    steps, pending = [], [(node, 0) for node in reversed(tree)]
    while pending:
        node, depth = pending.pop()
        steps.append(replace(node.step, depth=depth))
        pending += [(inner, depth + 1) for inner in reversed(node.inner)]
    return Passes(path.name, tuple(steps), attempts=attempts, limit="This log has no nodes." * (not attempts))


def _adopt(siblings: list[_Node], step: Step) -> None:
    """A manager's lines come before that of the pass which ran it."""
    inner: list[_Node] = []
    while siblings and siblings[-1].is_manager:
        inner.insert(0, siblings.pop())
    siblings.append(_Node(step, inner))


def _from_terminal(lines: Iterable[str], path: Path) -> list[_Node]:
    stack, count = [_Node(Step("", 0))], 0
    for line in lines:
        if started := _STARTED.match(line):
            if len(stack) > _MOST_DEPTH:
                raise InputError(f"{path} nests over {_MOST_DEPTH} managers. Give the file that the variable named.")
            stack[-1].inner.append(node := _Node(Step(started[1], 0), is_manager=True))
            stack.append(node)
        elif (timed := _TIMED.fullmatch(line)) and len(stack) > 1:
            step, count = Step(short_name(timed[2]), 0, int(timed[3]) / 1e3, timed[4] == "+", finished=count), count + 1
            if timed[1].strip():
                stack.pop().step = replace(step, name=timed[2])
            else:
                _adopt(stack[-1].inner, step)
    return stack[0].inner if count else []


def _from_records(lines: Iterable[str]) -> list[_Node]:
    """Nothing marks where a manager starts. But each pass names its own, and the times tell what lies in what."""
    done: list[tuple[_Node, str]] = []
    for count, line in enumerate(lines):
        if not (match := _RECORD.fullmatch(line)):
            continue
        is_manager = match[1] is None
        name, nanoseconds, changed = (
            (match[5], match[6], match[7]) if is_manager else (short_name(match[1]), match[3], match[4])
        )
        node = _Node(Step(name, 0, int(nanoseconds) / 1e9, changed == "1", finished=count), is_manager=is_manager)
        room = int(nanoseconds) / 1e9
        # What ran inside it came just before, and can't have taken longer.
        while done and done[-1][0].is_manager != is_manager and (not is_manager or done[-1][1] == name):
            if (room := room - (done[-1][0].step.seconds or 0)) < -1e-6 or _OUTERMOST.match(done[-1][0].step.name):
                break
            node.inner.insert(0, done.pop()[0])
        done.append((node, "" if is_manager else match[2]))
    return [node for node, _ in done]


def _attempts(lines: Iterable[str]) -> Iterable[Attempt]:
    """A matcher's callback may run other matchers, so attempts nest."""
    running: list[tuple[str, str, list[tuple[int, str]]]] = []
    for line in lines:
        if begins := _BEGINS.search(line):
            running.append((short_name(begins[1]), begins[2], []))
        elif running and (ends := _ENDS.search(line)):
            matcher, node, mismatches = running.pop()
            reason = max(mismatches, key=lambda each: each[0], default=(0, ""))[1]
            yield Attempt(matcher, node, ends[2], "" if "PATTERN MATCHED" in ends[2] else reason)
        elif running and (found := _MISMATCH.search(line)):
            # A terminal in another code page garbles the bars, and leaves their width in proportion.
            start = next((at for at, letter in enumerate(line) if letter.isascii() and letter.isalpha()), found.start())
            running[-1][2].append((start, line[start:]))
