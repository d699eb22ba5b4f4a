"""A reference as the hunt sees it: asked and answering in the target's ports."""

from collections.abc import Callable, Container, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

from ovbisect.interpreter.run import lacks
from ovbisect.model.graph import RANDOM_INSIDE, Cone, Node, Port
from ovbisect.model.pairing import Pairing
from ovbisect.model.probe import Probe, Tensors, Unrunnable
from ovbisect.model.stored import Stored
from ovbisect.runtimes.pool import NUMPY, ONNX_REFERENCE, ONNXRUNTIME
from ovbisect.runtimes.runtime import Runtime

Answer = Tensors | Unrunnable


@dataclass(frozen=True)
class Reference:
    runtime: Runtime
    pairing: Pairing
    other_file: Path | None = None
    """The file that it runs, if that is not the target's."""
    compressed: frozenset[int] = frozenset()
    """The target's 16-bit constants whose rounding the reference doesn't share."""
    rounds_weights: bool = False
    """Whether the target's file has weights in 16 bits that this one has in full."""

    @property
    def label(self) -> str:
        return f"{self.runtime.name} on {self.other_file.name}" if self.other_file else self.runtime.name

    @cached_property
    def ours(self) -> dict[Port, Port]:
        return {theirs: ours for ours, theirs in self.pairing.ports.items()}

    @cached_property
    def lacking(self) -> frozenset[int]:
        """The nodes of its own graph that it can't compute, or not as the target would."""
        is_numpy = self.runtime.engine == NUMPY
        nodes = enumerate(self.runtime.graph.nodes)
        return frozenset(i for i, node in nodes if node.attributes.get(RANDOM_INSIDE) or (is_numpy and lacks(node)))

    @cached_property
    def stand_ins(self) -> tuple[Port, ...]:
        """The outputs of those nodes, which take the target's values."""
        graph = self.runtime.graph
        used = (
            p for i in sorted(self.lacking) for p in graph.ports(i) if graph.consumers[p] or p in graph.outputs.values()
        )
        return tuple(self.ours[port] for port in used if port in self.ours)

    @cached_property
    def before_stand_ins(self) -> tuple[Port, ...]:
        """The inputs of those nodes, up to which the model can still be checked."""
        graph = self.runtime.graph
        inputs = (p for i in sorted(self.lacking) for p in graph.nodes[i].inputs if p.node not in graph.fixed)
        return tuple(self.ours[p] for p in inputs if p in self.ours and not graph.nodes[p.node].is_source)

    def pairs(self, port: Port) -> bool:
        return port in self.pairing.ports

    def cone(self, outputs: Iterable[Port], cuts: Container[Port]) -> Cone:
        """Its own nodes behind these tensors, and the target's tensors that they read."""
        cone = self.runtime.graph.cone([self.pairing.ports[port] for port in outputs], _Through(self.ours, cuts))
        return Cone(cone.nodes, tuple(self.ours[port] for port in cone.inputs if port in self.ours))

    def lacks_in(self, cone: Cone) -> list[Node]:
        return [self.runtime.graph.nodes[index] for index in cone.nodes if index in self.lacking]

    def start(
        self, outputs: Sequence[Port], feeds: Tensors, purpose: str, nudges: Tensors | None = None
    ) -> Callable[[], Answer]:
        """Begin computing `outputs`, from whichever of `feeds` lie nearest to them."""
        needed = self.theirs({port: feeds[port] for port in self.cone(outputs, feeds).inputs if port in feeds})
        probe = Probe(tuple(self.pairing.ports[port] for port in outputs), (needed,), nudges=self.theirs(nudges or {}))
        pending = self.runtime.start(probe, purpose, keep=False)

        def wait() -> Answer:
            result = pending()
            return (
                result if isinstance(result, Unrunnable) else {p: result.last[self.pairing.ports[p]] for p in outputs}
            )

        return wait

    def compute(self, outputs: Sequence[Port], feeds: Tensors, purpose: str, nudges: Tensors | None = None) -> Answer:
        return self.start(outputs, feeds, purpose, nudges)()

    def start_whole(
        self, samples: Sequence[Tensors], purpose: str, nudges: Tensors | None = None
    ) -> Callable[[], list[dict[str, Stored]] | Unrunnable]:
        """Begin running the whole model. Inner tensors in a sample stand in for its own, as outputs too."""
        calls = tuple(self.theirs(sample) for sample in samples)
        outputs = tuple(port for port in self.pairing.outputs.values() if port not in calls[0])
        pending = (
            self.runtime.start(Probe(outputs, calls, nudges=self.theirs(nudges or {})), purpose) if outputs else None
        )

        def wait() -> list[dict[str, Stored]] | Unrunnable:
            result = pending() if pending else None
            if isinstance(result, Unrunnable):
                return result
            answers = result.calls if result else calls
            return [
                {name: fed[port] if port in fed else answer[port] for name, port in self.pairing.outputs.items()}
                for fed, answer in zip(calls, answers, strict=True)
            ]

        return wait

    def second_opinion(self) -> "Reference | None":
        """onnxruntime has faults too, and ONNX's own evaluator can tell."""
        if self.runtime.engine != ONNXRUNTIME:
            return None
        return replace(self, runtime=replace(self.runtime, name=ONNX_REFERENCE, engine=ONNX_REFERENCE))

    def with_pins(self, pins: Tensors) -> "Reference":
        return replace(self, runtime=replace(self.runtime, pins=self.theirs(pins)))

    def theirs(self, tensors: Tensors) -> dict[Port, Stored]:
        return {self.pairing.ports[port]: tensor for port, tensor in tensors.items() if self.pairs(port)}


@dataclass(frozen=True)
class _Through:
    """A set of the target's ports, seen from the reference's side."""

    ours: dict[Port, Port]
    ports: Container[Port]

    def __contains__(self, theirs: object) -> bool:
        return theirs in self.ours and self.ours[theirs] in self.ports
