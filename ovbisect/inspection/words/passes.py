from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence

from ovbisect.inspection.questions import Why
from ovbisect.inspection.steps import Attempt, Passes, Placed, Rewritten, Step, Touched
from ovbisect.report.text import Block, Lines, Row, Table, milliseconds, percentage, shortened
from ovbisect.words import counted

_SLOWEST = _MOST_LISTED = 15
_MOST_ATTEMPTS = 200


def heading(passes: Passes) -> list[Row]:
    total = sum(step.seconds or 0 for step in passes.steps if not step.depth)
    count = sum(bool(each.rewrite.matcher) for each in passes.rewrites)
    text = (
        f"{counted(len(passes.steps), 'pass', 'passes')} in {milliseconds(total)} ms"
        + f", with {counted(count, 'rewrite')}" * bool(count)
    )
    last = next((step.name for step in reversed(passes.steps)), "")
    failure = f"It {passes.failure.rstrip('.')}." + f" The last pass to begin was {last}." * bool(last)
    rows = [("FAILED", failure)] * bool(passes.failure) + [("Passes", f"{passes.title}: {text}")] * bool(passes.steps)
    return rows + [("Note", passes.limit)] * bool(passes.limit)


def _ops(nodes: Iterable[Touched]) -> str:
    counts = Counter(node.op for node in nodes)
    return ", ".join(op if count == 1 else f"{count} {op}" for op, count in counts.most_common(6)) + ", ..." * (
        len(counts) > 6
    )


def _change(rewrite: Rewritten) -> str:
    if not (rewrite.gone or rewrite.new):
        return "in place"
    return f"{_ops(rewrite.gone) or 'nothing'} -> {_ops(rewrite.new) or 'nothing'}"


def tree(passes: Passes, everything: bool) -> list[Block]:
    """Without `everything`: the passes that changed the graph, and those that hold them."""
    steps, shown, outer = passes.steps, set[int](), list[int]()
    has_nodes, told, repeats = any(step.rewrites for step in steps), set[object](), 0
    for at, step in enumerate(steps):
        outer[step.depth :] = [at]
        if everything or step.seconds is None or (at == len(steps) - 1 and passes.failure):
            shown.update(outer)
        elif step.rewrites if has_nodes else step.changed:
            # The inside of each fused kernel goes through the same passes again.
            what = step.name, tuple((each.matcher, _change(each)) for each in step.rewrites)
            is_repeat = has_nodes and not step.depth and what in told
            repeats += is_repeat
            shown.update(() if is_repeat else outer)
            told.add(what)
    lines = [line for at in sorted(shown) for line in _step(steps[at], everything)]
    idle = len(steps) - len(shown) - repeats
    left = [f"{idle} passes changed nothing"] * (idle > 0) + [f"{repeats} repeat a change above"] * (repeats > 0)
    return [heading(passes), Lines(lines + [f"({', and '.join(left)}: see --all)"] * bool(left))]


def _step(step: Step, everything: bool) -> Iterator[str]:
    indent, time = "  " * step.depth, "never ended" if step.seconds is None else f"{milliseconds(step.seconds)} ms"
    yield f"{indent}{step.name}  {time}"
    groups: dict[tuple[str, str], list[Rewritten]] = defaultdict(list)
    for rewrite in step.rewrites:
        groups[rewrite.matcher, _change(rewrite)].append(rewrite)
    for (matcher, change), rewrites in groups.items():
        names = [each.node for each in rewrites] if matcher else [node.name for each in rewrites for node in each.gone]
        yield f"{indent}  * {f'{len(rewrites)} x {matcher}: ' if matcher else ''}{change}"
        # Where no node came or went, a pass only marked nodes or moved an edge.
        is_listed = everything or (matcher and change != "in place" and len(names) <= _MOST_LISTED)
        listed = names if is_listed else [*names[:1], *[f"({len(names) - 1} more)"] * (len(names) > 1)]
        yield from (f"{indent}      {name}" for name in (listed if is_listed else filter(None, [" ".join(listed)])))


def slowest(passes: Passes) -> list[Block]:
    """A group's time goes to its matchers, as far as they account for it."""
    seconds, runs, tries = Counter[str](), Counter[str](), Counter[str]()
    for step, own in zip(passes.steps, passes.own_seconds(), strict=True):
        inner = [matcher for matcher in step.matchers if matcher.name != step.name]
        seconds[step.name] += max(own - sum(matcher.seconds for matcher in inner), 0)  # type: ignore[assignment]
        runs.update([step.name, *(matcher.name for matcher in inner)])
        for matcher in step.matchers:
            seconds[matcher.name] += matcher.seconds * (matcher in inner)  # type: ignore[assignment]
            tries[matcher.name] += matcher.tries
    fired, total = Counter(each.rewrite.matcher for each in passes.rewrites), sum(seconds.values()) or 1
    rows = [
        (
            name,
            milliseconds(time),
            percentage(time / total),
            runs[name],
            f"{tries[name]:,}" if tries[name] else "-",
            fired[name] or "-",
        )
        for name, time in seconds.most_common(_SLOWEST)
    ]
    rest = []
    if passes.seconds is not None:
        text = f"{milliseconds(passes.seconds)} ms. The rest goes into kernels, layouts and copies of weights."
        rest.append(("Whole compile", text))
    return [heading(passes) + rest, Table(rows, ("pass", "own ms", "share", "runs", "nodes tried", "rewrites"))]


def history(passes: Passes, layer: str, events: Sequence[Placed]) -> list[Block]:
    rows = []
    for step, rewrite in events:
        own = [node for node in rewrite.gone if node.name == layer]
        change = (
            _change(rewrite)
            if rewrite.matcher
            else f"{_ops(own) or 'it'} is replaced or folded, among {counted(len(rewrite.gone), 'node')}"
        )
        rows.append(
            (
                rewrite.matcher or step.name,
                step.name if rewrite.matcher not in ("", step.name) else "",
                rewrite.node,
                change,
            )
        )
    heirs = [layer, *(node.name for each in reversed(events) if each.rewrite.matcher for node in each.rewrite.new)]
    home = next(
        (f"it runs in the kernel {passes.kernels[name]}" for name in heirs if name in passes.kernels),
        "no kernel names it",
    )
    told = f"{layer}: {counted(len(events), 'rewrite')}" + f"; {home}" * bool(passes.kernels)
    return [[("Layer", told), *heading(passes)], Table(rows, ("pass", "in", "matched at", "change"))]


def reasons(answers: Sequence[Why]) -> list[Block]:
    return [_reason(each) for each in answers]


def _reason(why: Why) -> list[Row]:
    nodes = counted(len(why.nodes), "node")
    others = (
        f" Skipping any one of {counted(why.rivals_tried, 'earlier pass', 'earlier passes')} doesn't make it fire"
        * bool(why.rivals_tried)
    )
    others += f"; {why.rivals_left} more were not tried." if why.rivals_left else "." * bool(others)
    text = {
        "fired": f"It did fire, on {nodes}.",
        "pre-empted": f"Its nodes were rewritten earlier by {why.rival}: with that skipped, it fires on {nodes}.",
        "declined": _declined(why) + others,
        "never tried": "It is in the pipeline, but no node of its kind was there when its turn came." + others,
        "disabled": "The plugin switches it off, so it was tried on no node.",
        "not reached": "Compilation failed before any pass of this name.",
        "not in this pipeline": "No pass of this name runs here. A group inside another goes by its members' names.",
    }[why.answer]
    rows = [
        (why.answer.upper(), f"{why.name}: {text}"),
        ("Nodes", shortened(why.nodes) * (why.closest != "root")),
        ("Similar names", ", ".join(why.similar)),
    ]
    more = "A build with -DENABLE_OPENVINO_DEBUG=ON logs each mismatch; give its output to --log."
    return [row for row in rows if row[1]] + [("For the mismatch", more)] * (why.closest == "part")


def _declined(why: Why) -> str:
    if not why.tried:
        return "It ran, and changed no node."
    nodes = counted(len(why.nodes), "node")
    how = {
        "whole": f" Its pattern matched at {nodes}, and its own or the plugin's condition refused.",
        "part": f" Its pattern matched nowhere, and got furthest at {nodes}.",
        "root": " None fits the root of its pattern.",
    }
    return f"It was tried on {counted(why.tried, 'node')}, and declined each." + how.get(why.closest, "")


def of_attempts(attempts: Sequence[Attempt]) -> list[Block]:
    """Alike attempts are told once."""
    groups: dict[tuple[str, str, str], list[str]] = defaultdict(list)
    for each in attempts:
        groups[each.matcher, each.result, each.reason].append(each.node)
    rows = [(matcher, len(nodes), nodes[0], result, reason) for (matcher, result, reason), nodes in groups.items()]
    legend = f"({len(rows) - _MOST_ATTEMPTS} more: see --why, --node or --json)" * (len(rows) > _MOST_ATTEMPTS)
    return [
        Table(rows[:_MOST_ATTEMPTS], ("matcher", "tries", "first node", "result", "innermost reason"), legend=legend)
    ]
