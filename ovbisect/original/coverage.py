"""How much of an IR was compared with its module, and what was accepted on the way."""

import statistics
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

from ovbisect.model.graph import Port
from ovbisect.model.module_run import OUTPUT, Step
from ovbisect.model.naming import layer_names
from ovbisect.original.judging import Agreement
from ovbisect.original.search import Differences
from ovbisect.results import Coverage, Layer, Note
from ovbisect.words import counted, percent

_EXCUSES = {
    "tie": (
        "tie",
        "Rounding decided a step, such as a Floor's, in {count}, so {label} differs by up to {error} there.",
    ),
    "sensitive": ("sensitive", "Rounding is amplified within {count}, so {label} differs by up to {error} there."),
}


@dataclass(frozen=True)
class Account:
    differences: Differences
    device: str
    precision: str
    label: str

    @cached_property
    def _pairs(self) -> dict[Port, tuple[Step, Agreement]]:
        """For each tensor, the call in which it is furthest off. Those after the search stopped are left out."""
        followed, found = self.differences.followed, dict[Port, tuple[Step, Agreement]]()
        for step in followed.paired:
            assert step.port is not None
            is_an_input = followed.graph.nodes[step.port.node].op == "Parameter" and step.key.op != OUTPUT
            if not is_an_input and (step.port not in found or step.size > found[step.port][0].size):
                found[step.port] = step, followed.agreement(step)
            if not self.differences.is_complete and step in self.differences.steps[-1:]:
                break
        return found

    def _nodes(self, steps: Sequence[Step]) -> set[int]:
        followed = self.differences.followed
        return {index for step in steps for index in followed.nodes_behind(step)} - followed.graph.constant_nodes

    @cached_property
    def excuses(self) -> set[str]:
        return {agreement.excuse for _, agreement in self._pairs.values() if agreement.excuse}

    @cached_property
    def _unpaired_modules(self) -> list[str]:
        """Those that compute something of which the IR keeps no tensor, as a convolution before a BatchNorm."""
        steps = [step for step in self.differences.followed.run.steps if step.key.op != OUTPUT]
        paired = {step.key.module for step in steps if step.is_paired}
        computing = (step.key.module for step in steps if step.shape is not None and not step.is_view)
        return [module for module in dict.fromkeys(computing) if module and module not in paired]

    @cached_property
    def coverage(self) -> Coverage:
        graph, statuses = self.differences.followed.graph, [each.status for _, each in self._pairs.values()]
        compared = [(step, each) for step, each in self._pairs.values() if each.status in ("healthy", "faulty")]
        # A quantised layer is limited only at the outputs, so nothing is promised.
        limits = [] if "quantised" in self.excuses else [each.tolerance.rel_l2 for _, each in compared]
        return Coverage(
            self.device,
            self.precision,
            self.label,
            segments=len(statuses),
            not_exercised=statuses.count("not exercised"),
            unchecked=statuses.count("unchecked"),
            nodes=len(graph.layers(set(range(len(graph.nodes))) - graph.constant_nodes)),
            nodes_checked=len(graph.layers(self._nodes([step for step, _ in compared]))),
            smallest_fault=statistics.median(limits) if limits else None,
            smallest_fault_everywhere=max(limits, default=None),
            taps=len(statuses),
            taps_dropped=0,
            unpaired=len(self._unpaired_modules),
        )

    def layers(self) -> Iterator[Layer]:
        graph = self.differences.followed.graph
        for port, (step, agreement) in sorted(self._pairs.items()):
            layer = graph.nodes[port.node].layer
            yield Layer(
                self.device,
                self.label,
                layer.name,
                layer.op,
                layer_names(graph, self._nodes([step])),
                agreement.status,
                agreement.error.size,
                agreement.tolerance.rel_l2,
                layer.position,
                call=step.key.call + 1,
                excuse=agreement.excuse,
            )

    def _with(self, status: str, excuse: str | None = None) -> list[tuple[Step, Agreement]]:
        return [
            (s, each) for s, each in self._pairs.values() if each.status == status and excuse in (None, each.excuse)
        ]

    def _names(self, pairs: Sequence[tuple[Step, Agreement]]) -> tuple[str, ...]:
        return layer_names(self.differences.followed.graph, self._nodes([step for step, _ in pairs]))

    def notes(self) -> Iterator[Note]:
        if not self.differences.steps:
            yield from self._on_pairs()
        if not self.differences.is_complete:
            yield Note("unchecked", f"Later layers were not compared with {self.label}: the search ends after a few.")
        if random := self._with("not exercised"):
            text = f"These layers hold random ops, so they were not compared with {self.label}."
            yield Note("random", text, self._names(random))
        for excuse, (kind, template) in _EXCUSES.items():
            if excused := self._with("healthy", excuse):
                error = percent(max(each.error.size for _, each in excused))
                text = template.format(count=counted(len(excused), "segment"), label=self.label, error=error)
                yield Note(kind, text, self._names(excused))  # type: ignore[arg-type]
        if unchecked := self._with("unchecked"):
            text = f"Not checked against {self.label}: rounding alone can move these layers by more than a tenth."
            yield Note("unchecked", text, self._names(unchecked))

    def _on_pairs(self) -> Iterator[Note]:
        text = f"{counted(self.coverage.segments, 'tensor')} of the IR were paired with PyTorch's."
        text = text.replace("1 tensor of the IR were", "1 tensor of the IR was")
        if (limit := self.coverage.smallest_fault_everywhere) is not None:
            text += f" An error above {percent(limit)} in one would have been found."
        if modules := self._unpaired_modules:
            text += f" {counted(len(modules), 'module has', 'modules have')} none, and counted with the next layer."
        yield Note("scope", text, tuple(modules))

    def doubts(self) -> Iterator[str]:
        if unchecked := self._with("unchecked"):
            yield (
                f"{counted(len(self._names(unchecked)), 'node')} could not be compared with {self.label}, since "
                "rounding alone can move them too far. Try other inputs with -i, or accept that with --allow-unchecked."
            )
