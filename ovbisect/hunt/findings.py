"""From faulty segments to findings."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace

from ovbisect.hunt import saturation
from ovbisect.hunt.compression import is_quantised
from ovbisect.hunt.differences import Differences
from ovbisect.hunt.explain import explain
from ovbisect.hunt.judge import Judge
from ovbisect.hunt.judgement import Judgement
from ovbisect.hunt.replay import Checked
from ovbisect.hunt.shrink import Small, shrink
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


def finding_at(layers: Sequence[Layer], device: str, cause: Cause, text: str, reference: str = "") -> Finding:
    return Finding(
        device, cause, tuple(each.name for each in layers), tuple(each.op for each in layers), text, reference
    )


@dataclass(frozen=True)
class Fault:
    """A finding, with what it rests on."""

    layers: tuple[Layer, ...]
    finding: Finding
    checked: Checked
    small: Small | None = None


@dataclass
class Findings:
    """Collects one device's findings. Segments share nodes, so one fault can show in several."""

    subject: Subject
    target: Runtime
    sample: Tensors
    faults: list[Fault] = field(default_factory=list)

    def in_order(self) -> list[Finding]:
        return [fault.finding for fault in sorted(self.faults, key=lambda fault: fault.layers[-1:])]

    def add_device_faults(self, judge: Judge, checked: Sequence[Checked]) -> None:
        options = self.subject.options
        faulty = [(number, each) for number, each in enumerate(checked, start=1) if each.is_faulty]
        for done, (number, each) in enumerate(faulty):
            options.progress("Shrinking", done, len(faulty))
            if each.judgement.excuse == "saturation":
                text = "int8 products saturate, as on CPUs without VNNI: with 7-bit weights the segment is right"
                fault = self._fault(judge, number, each, "setting", text, each.judgement.nodes)
                self._add(replace(fault, finding=replace(fault.finding, confirmed=True, workaround=saturation.REMEDY)))
            elif options.locate_only or done >= MOST_SHRUNK:
                why = "--locate-only was given" if options.locate_only else f"only {MOST_SHRUNK} segments are shrunk"
                self._add(self._fault(judge, number, each, "unknown", f"not looked for, since {why}"))
            else:
                self._add_shrunk(judge, number, each)

    def _add_shrunk(self, judge: Judge, number: int, checked: Checked) -> None:
        graph = self.subject.graph
        blamed = {layer for fault in self.faults if fault.small for layer in fault.layers}
        smalls = shrink(self.target, judge, checked, self.sample, blamed)
        if smalls is None:
            text = "the segment is wrong inside the model, and right when it is cut out"
            self._add(self._fault(judge, number, checked, "unknown", text))
        for small in sorted(smalls or (), key=lambda each: each.layers):
            # The segment's inputs were checked in their own segments, so whatever lies outside it is context.
            nodes = small.region.nodes_of(small.layers)
            inside = [index for index in nodes if index in checked.segment.nodes]
            cause, text = explain(judge, small)
            if cause == "narrowing" and self._inherits_narrowing(inside):
                continue
            fault = self._fault(judge, number, checked, cause, text, inside)
            context = tuple(layer.name for layer in named_layers(graph, nodes) if layer not in fault.layers)
            finding = replace(fault.finding, reproduced=True, context=context)
            if len(smalls or ()) > 1:  # the segment's error belongs to none of its faults alone
                finding = _measured(finding, small.trial.faulty[0].judgement)
            self._add(replace(fault, finding=finding, small=small))

    def _inherits_narrowing(self, nodes: Sequence[int]) -> bool:
        """A value too wide for 32 bits is lost once, not again at each layer that reads it."""
        graph = self.subject.graph
        narrowed = {layer for fault in self.faults if fault.finding.cause == "narrowing" for layer in fault.layers}
        narrow = {port for port in graph.consumers if graph.tensor(port).element not in ("i64", "u64", "u32", "f64")}
        return not narrowed.isdisjoint(graph.layers(graph.cone(graph.ports(nodes[-1]), narrow).nodes))

    def add_differences(self, differences: Differences, checked: Sequence[Checked]) -> None:
        graph, judge = self.subject.graph, differences.judge
        faulty = [(number, each) for number, each in enumerate(checked, start=1) if each.is_faulty]
        on_device = {layer for fault in self.faults for layer in fault.layers}
        for done, (number, each) in enumerate(faulty):
            self.subject.options.progress("Comparing the files", done, len(faulty))
            narrowed = differences.narrow(each) if done < MOST_SHRUNK else None
            if not narrowed and on_device.isdisjoint(graph.layers(each.segment.nodes)):
                text = "the segment differs from the other file; whether the device or the file is at fault is open"
                self._add(self._fault(judge, number, each, "unknown", text))
            for fine in narrowed or ():
                fault = self._fault(judge, number, fine, *differences.cause(fine))
                self._add(replace(fault, finding=replace(fault.finding, reproduced=True)))

    def _fault(
        self, judge: Judge, number: int, checked: Checked, cause: Cause, text: str, nodes: Sequence[int] = ()
    ) -> Fault:
        graph, segment = self.subject.graph, checked.segment
        # An input that is itself an output has no layer but its own.
        layers = named_layers(graph, nodes or segment.nodes) or (graph.nodes[segment.output.node].layer,)
        finding = replace(finding_at(layers, self.target.name, cause, text, judge.reference.label), segment=number)
        return Fault(layers, _measured(finding, checked.judgement), checked)

    def _add(self, fault: Fault) -> None:
        for at, earlier in enumerate(self.faults):
            if earlier.finding.cause == fault.finding.cause and set(earlier.layers).intersection(fault.layers):
                layers = tuple(sorted({*earlier.layers, *fault.layers}))
                names, ops = tuple(each.name for each in layers), tuple(each.op for each in layers)
                self.faults[at] = replace(
                    earlier, layers=layers, finding=replace(earlier.finding, nodes=names, ops=ops)
                )
                return
        self.faults.append(fault)


def _measured(finding: Finding, judgement: Judgement) -> Finding:
    error, tolerance = judgement.error, judgement.tolerance
    assert error is not None
    assert tolerance is not None
    left, symptom = judgement.unexplained or error, ""
    if not left.same_shape:
        symptom = "the output has the wrong shape"
    elif left.mismatches:
        symptom = f"{left.mismatches:,} integer, NaN or Inf element{'s differ' if left.mismatches > 1 else ' differs'}"
    elif left.rel_l2 <= tolerance.rel_l2 and left.peak > tolerance.peak:
        symptom = (
            f"the worst element is off by {left.peak:.1e} of the RMS, where rounding explains {tolerance.peak:.0e}"
        )
    elif left.rel_l2 <= tolerance.rel_l2:
        symptom = (
            f"the median element is off by {left.median:.1e} of the RMS, where rounding explains {tolerance.median:.0e}"
        )
    return replace(finding, own_error=error.size, tolerance=tolerance.rel_l2, symptom=symptom)
