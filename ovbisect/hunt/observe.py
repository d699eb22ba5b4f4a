"""Observe: run the untouched model on the target and on each reference."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from ovbisect.errors import InputError, OvbisectError
from ovbisect.hunt.reference import Reference
from ovbisect.hunt.subject import Subject
from ovbisect.model.graph import Graph
from ovbisect.model.inputs.generate import SIZE_CHOICES, Sizes, complete
from ovbisect.model.inputs.given import Reader, Sample
from ovbisect.model.inputs.shapes import parse_data_shapes, show
from ovbisect.model.probe import Probe, Record, Tensors, Unrunnable
from ovbisect.model.stored import Stored
from ovbisect.numerics.metrics import Error, measure
from ovbisect.numerics.rounding import lossiest
from ovbisect.results import Input, Note
from ovbisect.runtimes.pool import ONNXRUNTIME
from ovbisect.runtimes.runtime import Result, Runtime

Outputs = Mapping[str, Stored]


@dataclass(frozen=True)
class Call:
    """One sample, ready to feed."""

    tensors: Tensors
    inputs: tuple[Input, ...]


@dataclass(frozen=True)
class Observation:
    target: Runtime
    calls: Sequence[Call]
    result: Result
    references: Sequence[Reference]
    expected: Sequence[Sequence[Outputs] | Unrunnable]
    """By reference, then by call."""
    stand_ins: Sequence[Tensors] = field(default=())
    """By call: the target's values for the ops that a reference lacks."""


def output_precision(graph: Graph, record: Record) -> str:
    varying = (node for index, node in enumerate(graph.nodes) if index not in graph.fixed)
    return lossiest([record.precision, *(tensor.element for node in varying for tensor in node.outputs)])


def outputs_of(graph: Graph, tensors: Tensors) -> Outputs:
    return {name: tensors[port] for name, port in graph.outputs.items()}


def errors_between(actual: Outputs, expected: Outputs, precision: str) -> dict[str, Error]:
    return {name: measure(actual[name].load(), expected[name].load(), precision) for name in actual}


def worst(errors: Mapping[str, Error]) -> float:
    return max(error.size for error in errors.values())


class Observer:
    """Holds the samples of a run, so that every device gets the same ones."""

    def __init__(self, subject: Subject) -> None:
        self._subject, options, graph = subject, subject.options, subject.graph
        self._data_shapes = {} if options.data_shape is None else parse_data_shapes(options.data_shape, graph)
        declared = list((subject.onnx.graph if subject.onnx else graph).inputs)
        given = Reader(graph, declared, self._data_shapes).read(options.inputs) or [Sample()]
        # Samples that lack inputs are repeated with other generated values; whole ones can't be.
        partial = [sample for sample in given if len(sample.arrays) < len(graph.inputs)]
        count = options.samples or len(given)
        self._given = given[:count] + [partial[at % len(partial)] for at in range(count - len(given)) if partial]
        self._calls: list[Call] | None = None

    def observe(self, target: Runtime) -> Observation:
        """Dynamic sizes are guesses, so others are tried while neither side can run the model."""
        if self._calls is not None:
            return self._observe(target, self._calls)
        tried: dict[tuple[Input, ...], Observation] = {}
        for sizes in SIZE_CHOICES:
            calls = self._generate(sizes)
            if calls[0].inputs not in tried:
                seen = tried[calls[0].inputs] = self._observe(target, calls)
                if not _both_refuse(seen):
                    self._calls = calls
                    return seen
        first = next(iter(tried.values()))
        shapes = ", ".join(f"{each.name}{show(each.shape)}" for each in first.calls[0].inputs)
        raise InputError(
            f"Neither side can run the model on the inputs {shapes}. {target.name} {first.result} "
            f"{first.references[0].label} {first.expected[0]} Give valid inputs with -i, or shapes with --data-shape."
        )

    def _generate(self, sizes: Sizes) -> list[Call]:
        subject, calls = self._subject, []
        for number, given in enumerate(self._given):
            sample = complete(subject.graph, given, self._data_shapes, sizes, subject.options.seed, number)
            ports = subject.graph.inputs
            inputs = (
                Input(n, subject.graph.tensor(ports[n]).element, a.shape, sample.origins[n])
                for n, a in sample.arrays.items()
            )
            calls.append(Call({ports[n]: subject.pool.store(a) for n, a in sample.arrays.items()}, tuple(inputs)))
        return calls

    def _observe(self, target: Runtime, calls: Sequence[Call]) -> Observation:
        subject, samples = self._subject, tuple(call.tensors for call in calls)
        references = subject.references(target.engine)
        running = target.start(Probe((), samples, whole=True), "the untouched model")
        lacked = tuple(dict.fromkeys(port for reference in references for port in reference.stand_ins))
        stand_ins: Sequence[Tensors] = [{} for _ in calls]
        if lacked and isinstance(running(), Record):
            tapped = target.run(Probe(lacked, samples, whole=True), "the ops that the reference lacks")
            if isinstance(tapped, Record):
                stand_ins = [{port: tensors[port] for port in lacked} for tensors in tapped.calls]
        pending = [
            reference.start_whole(
                [with_stand_ins(reference, *both) for both in zip(samples, stand_ins, strict=True)],
                "the untouched model",
            )
            for reference in references
        ]
        seen = Observation(target, calls, running(), references, [wait() for wait in pending], stand_ins)
        return self._observe(target, calls) if self._replace_failed_reference(seen) else seen

    def _replace_failed_reference(self, seen: Observation) -> bool:
        subject = self._subject
        for reference, failure in zip(seen.references, seen.expected, strict=True):
            if not isinstance(failure, Unrunnable):
                continue
            if failure.how == "hung":
                raise OvbisectError(f"The reference, {reference.label}, {failure}. Raise --timeout.")
            if failure.stage == "infer" and isinstance(seen.result, Unrunnable):
                continue
            asked = subject.options.reference is not None or subject.options.reference_model is not None
            if reference is subject.own and reference.runtime.engine == ONNXRUNTIME:
                text = f"numpy stood in for onnxruntime, so the conversion was not checked. onnxruntime {failure}"
                subject.notes.append(Note("reference", text))
                subject.own = subject.interpreter()
                return True
            if reference is subject.other and not asked:
                subject.notes.append(Note("reference", f"The conversion was not checked: {reference.label} {failure}"))
                subject.other = None
                return True
            if reference is not subject.own and not reference.lacking:
                raise InputError(
                    f"The reference, {reference.label}, {failure} Choose another reference or other inputs."
                )
        return False


def with_stand_ins(reference: Reference, sample: Tensors, stand_ins: Tensors) -> Tensors:
    return {**sample, **{port: stand_ins[port] for port in reference.stand_ins if port in stand_ins}}


def _both_refuse(seen: Observation) -> bool:
    ours, theirs = seen.result, seen.expected[0]
    if not isinstance(ours, Unrunnable) or not isinstance(theirs, Unrunnable):
        return False
    # A reference that lacks ops can't vouch for the inputs either way; a death is a fault whatever they are.
    return ours.stage == "infer" and (ours.how == "threw" or (ours.how == "died" and not seen.references[0].lacking))
