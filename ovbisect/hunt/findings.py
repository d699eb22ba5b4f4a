"""From faulty segments to findings."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace

from ovbisect.hunt.compression import is_quantised
from ovbisect.hunt.differences import Differences
from ovbisect.hunt.explain import explain
from ovbisect.hunt.judge import Judge, Judgement
from ovbisect.hunt.replay import Checked
from ovbisect.hunt.shrink import shrink
from ovbisect.hunt.subject import Subject
from ovbisect.model.graph import Graph, Layer
from ovbisect.model.probe import Tensors
from ovbisect.results import Cause, Finding
from ovbisect.runtimes.runtime import Runtime

# Beyond so many faulty segments, the rest are reported whole.
MOST_SHRUNK = 24


def named_layers(graph: Graph, nodes: Iterable[int]) -> tuple[Layer, ...]:
    """The layers to name: without those that only decompress a weight, unless there are no others."""
    inside = [index for index in nodes if not graph.nodes[index].is_source]
    working = [index for index in inside if index not in graph.fixed or not _decompresses(graph, index)]
    return graph.layers(working or inside)


def _decompresses(graph: Graph, index: int) -> bool:
    behind = graph.cone(graph.ports(index)).nodes
    is_half = graph.nodes[index].op == "Convert" and len(behind) == 2
    return is_half or is_quantised(graph, behind)


@dataclass
class Findings:
    """Collects one device's findings. Segments share nodes, so one fault can show in several."""

    subject: Subject
    target: Runtime
    sample: Tensors
    found: list[tuple[frozenset[Layer], Finding]] = field(default_factory=list)

    def in_order(self) -> list[Finding]:
        return [
            finding for _, finding in sorted(self.found, key=lambda entry: max(entry[0], default=Layer(-1, "", "")))
        ]

    def add_device_faults(self, judge: Judge, checked: Sequence[Checked]) -> None:
        options, graph = self.subject.options, self.subject.graph
        faulty = [(number, each) for number, each in enumerate(checked, start=1) if each.is_faulty]
        for done, (number, each) in enumerate(faulty):
            options.progress("Shrinking", done, len(faulty))
            layers = named_layers(graph, each.segment.nodes or [each.segment.output.node])
            if options.locate_only or done >= MOST_SHRUNK:
                why = "--locate-only" if options.locate_only else f"only the first {MOST_SHRUNK} segments are shrunk"
                self._add(judge, layers, number, each.judgement, "unknown", f"not looked for: {why}")
                continue
            blamed = {layer for layers, finding in self.found if finding.reproduced for layer in layers}
            smalls = shrink(self.target, judge, each, self.sample, blamed)
            if smalls is None:
                text = "the segment is wrong inside the model, and right when it is cut out"
                self._add(judge, layers, number, each.judgement, "unknown", text)
            for small in smalls or ():
                layers = named_layers(graph, small.region.nodes_of(small.layers))
                # With several faults in one segment, its error belongs to none of them alone.
                judgement = each.judgement if len(smalls or ()) == 1 else small.trial.faulty[0].judgement
                self._add(judge, layers, number, judgement, *explain(judge, small), reproduced=True)

    def add_differences(self, differences: Differences, checked: Sequence[Checked]) -> None:
        graph, judge = self.subject.graph, differences.judge
        faulty = [(number, each) for number, each in enumerate(checked, start=1) if each.is_faulty]
        for done, (number, each) in enumerate(faulty):
            self.subject.options.progress("Comparing the files", done, len(faulty))
            narrowed = differences.narrow(each) if done < MOST_SHRUNK else None
            on_device = any(not layers.isdisjoint(graph.layers(each.segment.nodes)) for layers, _ in self.found)
            if not narrowed and not on_device:
                text = "the segment differs from the other file, and whether the device or the file is at fault is open"
                self._add(judge, named_layers(graph, each.segment.nodes), number, each.judgement, "unknown", text)
            for fine in narrowed or ():
                layers = named_layers(graph, fine.segment.nodes)
                self._add(judge, layers, number, fine.judgement, *differences.cause(fine), reproduced=True)

    def _add(
        self,
        judge: Judge,
        layers: Sequence[Layer],
        number: int,
        judgement: Judgement,
        cause: Cause,
        text: str,
        reproduced: bool = False,
    ) -> None:
        for at, (earlier, finding) in enumerate(self.found):
            if finding.cause == cause and not earlier.isdisjoint(layers):
                joined = sorted(earlier.union(layers))
                self.found[at] = frozenset(joined), replace(finding, **_names(joined))  # type: ignore[arg-type]
                return
        assert judgement.error is not None
        finding = Finding(
            self.target.name,
            cause,
            text=text,
            reference=judge.reference.label,
            segment=number,
            own_error=judgement.error.size,
            tolerance=judgement.tolerance and judgement.tolerance.rel_l2,
            symptom=_symptom(judgement),
            reproduced=reproduced,
            **_names(layers),  # type: ignore[arg-type]
        )
        self.found.append((frozenset(layers), finding))


def _names(layers: Sequence[Layer]) -> dict[str, tuple[str, ...]]:
    return {"nodes": tuple(layer.name for layer in layers), "ops": tuple(layer.op for layer in layers)}


def _symptom(judgement: Judgement) -> str:
    error, tolerance = judgement.error, judgement.tolerance
    assert error is not None
    if not error.same_shape:
        return "the output has the wrong shape"
    if error.mismatches:
        return f"{error.mismatches:,} integer, NaN or Inf element{'s differ' if error.mismatches > 1 else ' differs'}"
    if tolerance is not None and error.rel_l2 <= tolerance.rel_l2:
        if error.peak > tolerance.peak:
            return (
                f"the worst element is off by {error.peak:.1e} of the RMS, where rounding explains {tolerance.peak:.0e}"
            )
        return "the typical element is off by more than rounding explains"
    return ""
