from collections import Counter

from ovbisect.inspection.diff import Diff
from ovbisect.inspection.view import View
from ovbisect.report.text import Block, Table
from ovbisect.words import counted

_MOST_DIFFERENCES = 60


def of_view(view: View) -> list[Block]:
    ops = ", ".join(f"{count} {op}" for op, count in Counter(node.op for node in view.nodes).most_common())
    size = counted(len(view.nodes), "node") + f" of {view.total:,}" * bool(view.total)
    rows = []
    for at, node in enumerate(view.nodes):
        reads = " ".join((*(f"#{source + 1}" for source in node.inputs), *node.constants))
        if view.stage == "executed":
            more = [*(node.attributes[key] for key in ("kernel", "precision", "layout")), node.fusion]
            reads = " ".join(f"#{source + 1}" for source in node.inputs)
        else:
            more = [" ".join(f"{key}={value}" for key, value in node.attributes.items() if key != "auto_broadcast")]
        rows.append((f"{at + 1}{'*' * (at in view.chosen)}", node.name, node.op, reads, " ".join(node.outputs), *more))
    last = ("kernel", "precision", "layout", "fused layers") if view.stage == "executed" else ("attributes",)
    return [
        [("Graph", f"{view.title}: {size}"), ("Ops", ops)],
        Table(rows, ("#", "node", "op", "reads", "outputs", *last)),
    ]


def of_diff(diff: Diff) -> list[Block]:
    counts = Counter(each.kind for each in diff.differences)
    result = ", ".join([f"{diff.same:,} nodes the same", *(f"{count:,} {kind}" for kind, count in counts.items())])
    # What changed in place says more than what came and went, which the counts sum up.
    shown = sorted(diff.differences, key=lambda each: each.kind != "changed")[:_MOST_DIFFERENCES]
    legend = f"({len(diff.differences) - len(shown):,} more: see --json)" * (len(shown) < len(diff.differences))
    return [
        [
            ("DIFFERENT" if counts else "SAME", f"{result}. Large weights are not compared."),
            ("First", diff.first),
            ("Second", diff.second),
        ],
        Table([(op, *both) for op, both in diff.ops.items()], ("op", "first", "second")),
        Table([(each.kind, each.name, each.op, each.text) for each in shown], ("", "node", "op", ""), legend=legend),
    ]
