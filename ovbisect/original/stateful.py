"""A stateful language model as the original of its paged form. The rewrite is all that lies between the two."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from ovbisect.check.baseline import OriginalOutputs
from ovbisect.check.check import Check
from ovbisect.errors import InputError
from ovbisect.evidence.types import Evidence, Gap
from ovbisect.judge import ratios, tolerances
from ovbisect.model.calls import Calls
from ovbisect.model.outputs import Errors, Outputs, errors_between, of_calls, worst
from ovbisect.model.pairing import identity
from ovbisect.model.probe import Unrunnable
from ovbisect.model.stored import Stored
from ovbisect.model.text_lengths import Description
from ovbisect.numerics.metrics import measure
from ovbisect.original.comparison import Comparison, FoundInTheIr
from ovbisect.original.ir_side import IrSide
from ovbisect.original.paged_texts import PagedText, stateful_calls, texts_in
from ovbisect.original.rewrite import Rewritten, rewrite_finding
from ovbisect.original.rewrite_script import rewrite_reproducer
from ovbisect.original.scope import OriginalScope
from ovbisect.runtimes import engines
from ovbisect.subject.reference import Reference
from ovbisect.subject.subject import Subject
from ovbisect.words import as_sentence

# The interpreter computes both forms in float64, so the floor of f32 is far more than their rounding.
_FLOOR = tolerances.floor("f32")


@dataclass(frozen=True)
class StatefulOriginal:
    interpreter: Reference
    """On the file as it is."""

    @staticmethod
    def beside(subject: Subject) -> "StatefulOriginal":
        model = subject.frontend.read(subject.model.path)()
        return StatefulOriginal(Reference(engines.interpreter(subject.pool).runtime(model), identity(model.graph)))

    @property
    def label(self) -> str:
        return f"{self.interpreter.label} on the stateful model"

    def with_inputs(self, subject: Subject) -> Subject:
        return subject

    def described(self) -> Description:
        return self.interpreter.runtime.graph

    def compare(self, checks: Sequence[Check]) -> Comparison:
        ir = IrSide.of(checks)
        scope = OriginalScope(ir, self.label)
        if ir.outputs is None:
            return Comparison(scope.never_ran())
        try:
            expected = self.outputs_beside(ir)
        except InputError as error:
            text = f"The change to PagedAttention was not checked. {error}"
            return Comparison(Evidence(scope.results, gaps=(Gap(text, scope.results, can_be_accepted=True),)))
        paired = {name for _, name in expected}
        compared = scope.samples(number for number, _ in expected) | scope.outputs(paired)
        lost = [name for name in self.interpreter.runtime.graph.outputs if name not in paired]
        evidence = Evidence(scope.results, compared) + scope.of_unpaired_outputs(paired, lost)
        original = OriginalOutputs(self.label, {**ir.outputs, **expected})
        errors = errors_between({key: ir.outputs[key] for key in expected}, expected, "f32")
        wrong = sorted(key for key, error in errors.items() if not _FLOOR.admits(error))
        if not wrong or _device_sides_with(expected, ir, errors):
            return Comparison(evidence, original)
        (call, output), options = wrong[0], ir.subject.options
        sides = self._rewritten(ir, call, expected)
        found = FoundInTheIr(rewrite_finding(sides, self.label))
        is_wanted = not (options.locate_only or options.is_accepted(found.finding))
        if is_wanted and (repair := rewrite_reproducer(sides, output)):
            found = FoundInTheIr(replace(found.finding, reproducer_calls=len(sides.calls)), repair)
        return Comparison(evidence, original, found=(found,))

    def outputs_beside(self, ir: IrSide) -> Outputs:
        """Each text runs alone, in the pieces in which the paged model got it. Its rows go back to their calls."""
        ir.subject.options.progress("Running the stateful model", 0, 0)
        texts, rows = texts_in(ir.graph, ir.calls), dict[tuple[int, str], dict[int, Stored]]()
        for text in texts:
            answer = self.interpreter.start_whole(self._calls(ir, text), "the stateful model")()
            if isinstance(answer, Unrunnable):
                raise InputError(as_sentence(f"{self.label} {answer}"))
            for (at, name), tensor in answer.items():
                call, own = text.pieces[at]
                if tensor.shape[:2] != (1, own.stop - own.start):
                    raise InputError(f"The stateful model's {name} has no row for each token.")
                if name in ir.graph.outputs:
                    rows.setdefault((call, name), {})[own.start] = tensor
        found = {}
        for key, by_start in rows.items():
            # The stateful model has a batch of one before its tokens, and the paged one has it after them.
            parts = [by_start[start].load().swapaxes(0, 1) for start in sorted(by_start)]
            found[key] = ir.subject.pool.store(np.concatenate(parts))
        return found

    def _calls(self, ir: IrSide, text: PagedText) -> Calls:
        return stateful_calls(ir.subject.pool, self.interpreter.runtime.graph, ir.graph, ir.calls, text.pieces)

    def _rewritten(self, ir: IrSide, call: int, expected: Outputs) -> Rewritten:
        """Returns the text that is furthest off in this call, up to there."""
        assert ir.outputs is not None
        actual, wanted = of_calls(ir.outputs, [call]), of_calls(expected, [call])

        def distance(text: PagedText) -> float:
            rows = text.pieces[-1].rows
            pairs = [(actual[key].load()[rows], tensor.load()[rows]) for key, tensor in wanted.items()]
            return max(measure(*pair).size for pair in pairs)

        texts = [each for each in texts_in(ir.graph, ir.calls.until(call)) if each.pieces[-1].call == call]
        text = max(texts, key=distance)
        return Rewritten(ir, self.interpreter, self._calls(ir, text), text.pieces[-1])


def _device_sides_with(stateful: Outputs, ir: IrSide, of_the_reference: Errors) -> bool:
    """Then it is in dispute what the paged graph means, and that is for the check of the device to settle."""
    if ir.baseline.failure:
        return False
    of_the_device = errors_between({key: ir.baseline.actual[key] for key in stateful}, stateful, "f32")
    return ratios.is_far_below(worst(of_the_device), worst(of_the_reference))
