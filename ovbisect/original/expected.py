"""Outputs that were saved from any framework, as the original."""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from ovbisect.check.baseline import OriginalOutputs
from ovbisect.check.check import Check
from ovbisect.errors import InputError
from ovbisect.judge import tolerances
from ovbisect.judge.symptoms import symptom_of
from ovbisect.model import arrays
from ovbisect.model.calls import Calls
from ovbisect.model.graph import Port
from ovbisect.model.inputs import formats
from ovbisect.model.inputs.given import natural_order
from ovbisect.model.inputs.shapes import show
from ovbisect.model.outputs import Outputs, errors_between, errors_in_parts, of_calls
from ovbisect.model.stored import Stored
from ovbisect.numerics.rounding import Array, lossiest, round_to
from ovbisect.numerics.statistics import describe_output
from ovbisect.original.comparison import Comparison, FoundInTheIr
from ovbisect.original.ir_side import IrSide
from ovbisect.original.judging import Agreement, judge
from ovbisect.original.outputs import pair_outputs
from ovbisect.original.storage import Storage, loss_of_storage
from ovbisect.results import THE_INPUTS, Finding, Note
from ovbisect.subject.options import Expected
from ovbisect.subject.subject import Subject
from ovbisect.words import choices, counted, listed, percent

_ONNX_OUTPUT = re.compile(r"output_\d+\.pb")
_FORMATS = "Give an .npz, an .npy, or ONNX test data with output_N.pb."
# So many values, all of which fit 16 bits, were computed in 16 bits.
_LEAST_TO_TELL = 16

Named = list[tuple[str, Array]]
"""One call's outputs in order. Their names may be empty."""


def read_expected(given: Sequence[Expected]) -> list[Named]:
    """One for each call."""
    found: list[Named] = []
    for each in given:
        if isinstance(each, str):
            try:
                found += _read(Path(each))
            except OSError as error:
                raise InputError(f"{each} can't be read: {error.strerror}. Check the path of --expected.") from error
        else:
            found.append([(name if isinstance(name, str) else "", values) for name, values in each.items()])
    for name, values in (entry for call in found for entry in call):
        if values.dtype.kind not in "biuf":
            raise InputError(f"The expected output {name} has the type {values.dtype}. Give numbers.")
    return found


def _read(path: Path) -> list[Named]:
    if path.is_dir():
        entries = sorted((each for each in path.iterdir() if not each.name.startswith(".")), key=natural_order)
        if protos := [each for each in entries if _ONNX_OUTPUT.fullmatch(each.name)]:
            return [[(name, tensor.load()) for name, tensor in map(arrays.read_proto, protos)]]
        usable = [each for each in entries if each.name.startswith("test_data_set_")]
        usable = usable or [each for each in entries if each.suffix.lower() in (".npz", ".npy")]
        if not usable:
            raise InputError(f"The folder {path} holds no outputs. {_FORMATS}")
        return [call for each in usable for call in _read(each)]
    path.stat()
    if path.suffix.lower() == ".npz":
        return [list(arrays.read_npz(path).items())]
    if path.suffix.lower() in (".npy", ".pb"):
        return [[(path.stem, formats.read_tensor(path, "", None))]]
    raise InputError(f"{path} is in no format that --expected reads; pickles are refused. {_FORMATS}")


@dataclass(frozen=True)
class SavedOriginal:
    label: str
    calls: Sequence[Named]

    @staticmethod
    def read(given: Sequence[Expected]) -> "SavedOriginal":
        names = [Path(each).name for each in given if isinstance(each, str)]
        return SavedOriginal(listed(names[:3]) if names else "the expected outputs", read_expected(given))

    def with_inputs(self, subject: Subject) -> Subject:
        """A stateful model gets no made-up later calls, since no outputs were saved for those."""
        options = subject.options
        if not options.inputs and subject.graph.inputs:
            raise InputError(f"--expected needs the inputs that gave {self.label}. Give them with -i.")
        if options.steps is None and subject.graph.writers:
            return replace(subject, options=replace(options, steps=0))
        return subject

    def compare(self, checks: Sequence[Check]) -> Comparison:
        ir = IrSide.of(checks)
        if ir.outputs is None:
            return Comparison(doubts=(f"Nothing ran the model, so it was not compared with {self.label}.",))
        expected = self._paired(ir, ir.outputs)
        comparison = _Comparer(ir, ir.outputs, expected, self.label).compare()
        if missing := [name for name in ir.graph.outputs if (0, name) not in expected]:
            text = f"{self.label} has no values for {listed(missing[:4])}, so that was not compared with it."
            if not ir.subject.options.allow_unchecked:
                return replace(comparison, doubts=(*comparison.doubts, f"{text} Accept that with --allow-unchecked."))
            return replace(comparison, notes=(Note("unchecked", text), *comparison.notes))
        return replace(comparison, original=OriginalOutputs(self.label, expected))

    def _paired(self, ir: IrSide, of_the_ir: Outputs) -> Outputs:
        graph, labels, calls = ir.graph, ir.baseline.workload.labels, self.calls
        generated = [each.name for label in labels for each in label.inputs if each.origin.startswith("generated")]
        if generated and not graph.writers:  # a decoder's mask and positions follow from its tokens
            raise InputError(f"--expected needs every input that gave {self.label}. Give {generated[0]} with -i too.")
        if len(labels) == 1 < len(calls) <= len(graph.outputs) and all(len(call) == 1 for call in calls):
            calls = [[entry for call in calls for entry in call]]  # one file for each output
        if len(calls) != len(labels):
            raise InputError(
                f"--expected holds the outputs of {counted(len(calls), 'call')}, and -i makes {len(labels)}. "
                "Give one set of outputs for each, in the same order."
            )
        found: dict[tuple[int, str], Stored] = {}
        for number, call in enumerate(calls):
            stored = [
                (name, ir.subject.pool.store(values.astype(values.dtype.newbyteorder("=")))) for name, values in call
            ]
            values = {name: tensor for (_, name), tensor in of_calls(of_the_ir, [number]).items()}
            positions = pair_outputs(graph, stored, values)
            if not positions or (number and positions.keys() != {name for at, name in found if not at}):
                holds = ", ".join(f"{name}{show(tensor.shape)}" for name, tensor in stored[:6])
                raise InputError(
                    f"{self.label} holds {holds}, which can't be paired with the model's outputs. "
                    f"Save each under its name. {choices(stored[0][0] if stored else '', graph.outputs)}"
                )
            found.update({(number, name): stored[at][1] for name, at in positions.items()})
        return found


@dataclass(frozen=True)
class _Comparer:
    ir: IrSide
    of_the_ir: Outputs
    expected: Outputs
    label: str

    def compare(self) -> Comparison:
        storage, excused = Storage.of(self.ir.graph, self.ir.subject.model.path), dict[str, Agreement]()
        for key, agreement in self._agreements(storage):
            if agreement.differs:
                return Comparison(found=(FoundInTheIr(self._finding(key, agreement)),))
            if agreement.status == "unchecked" and not self.ir.subject.options.allow_unchecked:
                doubt = (
                    f"{key[1]} differs from {self.label} by {percent(agreement.error.size)}, and rounding alone can "
                    "move it that far. Try other inputs, or accept that with --allow-unchecked."
                )
                return Comparison(doubts=(doubt,))
            if agreement.excuse:
                excused.setdefault(agreement.excuse, agreement)
        if excused.keys() & {"compressed", "quantised"}:
            errors = errors_in_parts(self._ours, self.expected, "f32")
            remark = "A fault of the conversion that is smaller than that can't be told from it."
            return Comparison(loss=replace(loss_of_storage(self.ir.graph, storage, self.label, errors), remark=remark))
        sizes = [percent(each.error.size) for each in excused.values()]
        texts = [
            f"The outputs differ from {self.label} by {size}, which the model's rounding explains." for size in sizes
        ]
        return Comparison(notes=tuple(Note("sensitive", text) for text in texts[:1]))

    @property
    def _ours(self) -> Mapping[tuple[int, str], Stored]:
        return {key: self.of_the_ir[key] for key in self.expected}

    def _agreements(self, storage: Storage) -> Iterator[tuple[tuple[int, str], Agreement]]:
        """For the outputs that need a reason, the worst first. A limit that the user set is reason enough."""
        ir, options = self.ir, self.ir.subject.options
        errors = errors_between(self._ours, self.expected, "f32")
        for key in sorted(errors, key=lambda each: errors[each].size, reverse=True):
            (number, name), sides = key, (self.of_the_ir[key].load(), self.expected[key].load())
            precision, limits = _precision_of(sides[1]), options.limits(name)
            if tolerances.floor(precision).admits(errors[key]):
                continue
            if limits != (None, None, None):
                statistics = describe_output(*sides, precision, limits.rtol, limits.atol)
                if errors[key].same_shape and not errors[key].lost and not options.breach(name, statistics):
                    continue
            yield key, judge(ir.graph, storage, ir.graph.outputs[name], self._fed(number), sides, precision)

    def _fed(self, number: int) -> Mapping[Port, Stored]:
        """One call's inputs, with the state that it finds."""
        calls, states = self.ir.calls, self.ir.graph.states(range(len(self.ir.graph.nodes)))
        if states and calls.continues[number]:
            answer = self.ir.interpreter.compute_calls(states, calls.until(number), "the model's state")
            if isinstance(answer, Calls):
                return {**calls[number], **answer.last}
        return calls[number]

    def _finding(self, key: tuple[int, str], agreement: Agreement) -> Finding:
        ir, (number, name), labels = self.ir, key, self.ir.baseline.workload.labels
        own = ir.baseline.references[0]
        text = f"{name} differs from {self.label} on {own.label} too, which runs the same file with no device"
        # An independent reader of the file clears OpenVINO's conversion of it.
        where = f"the conversion or {THE_INPUTS}" if own.backend.shares_frontend else f"the export or {THE_INPUTS}"
        return Finding(
            ir.device,
            "conversion" if own.backend.shares_frontend else "model",
            (),
            (),
            f"{text}, so the fault lies in {where}",
            self.label,
            own_error=agreement.error.size,
            tolerance=agreement.tolerance.rel_l2,
            symptom=symptom_of(agreement.error, agreement.tolerance),
            when=labels[number].words if len(labels) > 1 else "",
        )


def _precision_of(values: Array) -> str:
    """The type that saved outputs were computed in, as far as their digits tell."""
    if values.dtype == np.float16:
        return "f16"
    if values.dtype.kind != "f" or len(np.unique(values[values != np.round(values)][:4096])) < _LEAST_TO_TELL:
        return "f32"
    fitting = [each for each in ("f16", "bf16") if np.array_equal(round_to(values, each), values, equal_nan=True)]
    return lossiest(["f32", *fitting])
