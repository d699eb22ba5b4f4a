"""What was checked and what was excused, for the Report."""

import statistics
from collections import defaultdict
from collections.abc import Iterable, Sequence

from ovbisect.hunt.findings import named_layers
from ovbisect.hunt.judge import Judgement
from ovbisect.hunt.reference import Reference
from ovbisect.hunt.replay import Checked
from ovbisect.model.graph import Graph
from ovbisect.results import Coverage, Layer, Note

Swept = Sequence[tuple[Reference, Sequence[Checked]]]
_MOST_RANKED = 5


def names(graph: Graph, nodes: Iterable[int]) -> tuple[str, ...]:
    return tuple(layer.name for layer in named_layers(graph, nodes))


def layer_rows(graph: Graph, device: str, reference: Reference, checked: Sequence[Checked]) -> list[Layer]:
    rows = []
    for each in checked:
        layer, judgement = graph.nodes[each.segment.output.node].layer, each.judgement
        rows.append(
            Layer(
                device,
                reference.label,
                layer.name,
                layer.op,
                names(graph, each.segment.nodes),
                judgement.status,
                judgement.error and judgement.error.size,
                judgement.tolerance and judgement.tolerance.rel_l2,
                each.own,
                each.accumulated,
            )
        )
    return rows


def coverage(
    graph: Graph,
    device: str,
    precision: str,
    reference: Reference,
    checked: Sequence[Checked],
    taps: int,
    dropped: int,
    unpaired: int,
) -> Coverage:
    compared = [each for each in checked if each.judgement.status in ("healthy", "faulty")]
    limits = [each.judgement.tolerance.rel_l2 for each in compared if each.judgement.tolerance]
    return Coverage(
        device,
        precision,
        reference.label,
        segments=len(checked),
        not_exercised=sum(each.judgement.status == "not exercised" for each in checked),
        unchecked=sum(each.judgement.status == "unchecked" for each in checked),
        nodes=len(graph.layers(index for index in range(len(graph.nodes)) if index not in graph.fixed)),
        nodes_checked=len(graph.layers({index for each in compared for index in each.segment.nodes} - graph.fixed)),
        smallest_fault=statistics.median(limits) if limits else None,
        smallest_fault_everywhere=max(limits, default=None),
        taps=taps,
        taps_dropped=dropped,
        unpaired=unpaired,
    )


def unchecked_notes(graph: Graph, device: str, swept: Swept) -> list[Note]:
    """One note for each reason. What one reference lacks, another may have checked."""
    vouched = {
        index
        for _, checked in swept
        for each in checked
        if each.judgement.status != "unchecked" and each.judgement.excuse != "quantised"
        for index in each.segment.nodes
    }
    by_reason: dict[str, set[int]] = defaultdict(set)
    for reference, checked in swept:
        for each in checked:
            if each.judgement.status == "unchecked":
                # Only the other file's reference can tell whether the files agree.
                left = set(each.segment.nodes) - (set() if reference.other_file else vouched)
                by_reason[each.judgement.reason] |= {index for index in left if not graph.nodes[index].is_source}
    return [
        Note("unchecked", f"Not checked: {reason.rstrip('.')}.", names(graph, nodes), device)
        for reason, nodes in by_reason.items()
        if nodes
    ]


def excuse_notes(graph: Graph, device: str, reference: Reference, checked: Sequence[Checked]) -> list[Note]:
    texts = {
        "tie": "Rounding decided a step, such as a quantiser's or a Floor's, in {count}; the own error reaches {error:.1e}.",
        "sensitive": "Rounding is amplified within {count}; the own error reaches {error:.1e}.",
        "reference": f"{reference.label} is off by up to {{error:.1e}} in {{count}}: onnx.reference sides with {device}.",
    }
    notes = []
    for kind in ("tie", "sensitive", "reference"):
        if excused := [each.judgement for each in checked if each.judgement.excuse == kind]:
            count = "1 segment" if len(excused) == 1 else f"{len(excused)} segments"
            text = texts[kind].replace("{count}", count).replace("{error:.1e}", f"{_largest(excused):.1e}")
            notes.append(Note(kind, text, names(graph, {i for each in excused for i in each.nodes}), device))  # type: ignore[arg-type]
    return notes


def lossiest_segments(graph: Graph, checked: Sequence[Checked]) -> tuple[str, ...]:
    lossy = [each for each in checked if each.judgement.excuse in ("quantised", "compressed")]
    ranked = sorted(lossy, key=lambda each: -_largest([each.judgement]))[:_MOST_RANKED]
    return tuple(graph.nodes[each.segment.output.node].layer.name for each in ranked)


def _largest(judgements: Iterable[Judgement]) -> float:
    return max(each.error.size if each.error else 0.0 for each in judgements)
