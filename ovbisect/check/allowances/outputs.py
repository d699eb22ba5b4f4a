"""The rules of the allowances for a model's outputs. With no faulty segment, every difference still needs a reason."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import TYPE_CHECKING, NamedTuple

from ovbisect.check.accounts import Account, Amplification, OutputLoss, Unexplained, over_the_limit
from ovbisect.check.allowances.kinds import OutputAllowance, ProvenAllowance
from ovbisect.check.allowances.sensitivity import Nudged, Sensitivity
from ovbisect.check.judgement import Sweep
from ovbisect.check.sweep import accumulated_errors
from ovbisect.model.graph import Layer
from ovbisect.model.outputs import Errors, Outputs, errors_between, errors_in_parts, worst
from ovbisect.numerics import tolerances
from ovbisect.results import Cause
from ovbisect.runtimes.variation import IN_F32
from ovbisect.words import percent

if TYPE_CHECKING:
    from ovbisect.check.check import Check

_HEALED = 10
_MOST_NAMED = 3
# A nudge that moves the outputs less than this share of their error explains it only if nothing else does.
_CONVINCING = 3


class NarrowType(NamedTuple):
    """The device computes in fewer bits than the reference."""

    cause: Cause
    words: str


@dataclass(frozen=True)
class OutputEvidence:
    """The outputs against one reference. No experiment is run until a rule asks for its result."""

    check: "Check"
    sweep: Sweep
    allowances: Sequence[OutputAllowance]
    actual: Outputs
    expected: Outputs
    without_features: Outputs | None = None
    """The target's outputs with those lossy features off for which segments were excused."""
    weights_are_accounted_for: bool = False

    @property
    def label(self) -> str:
        return self.sweep.reference.label

    @property
    def precision(self) -> str:
        return self.check.baseline.output_precision

    @cached_property
    def errors(self) -> Errors:
        return errors_between(self.actual, self.expected, self.precision)

    @cached_property
    def losses(self) -> Errors:
        """The errors that a user's limit applies to. Small things in an output count as much as large ones."""
        return errors_in_parts(self.actual, self.expected, self.precision)

    @property
    def size(self) -> float:
        return worst(self.errors)

    @cached_property
    def beyond_rounding(self) -> Errors:
        """The errors that are more than the segments' floors add up to."""
        rounding = tolerances.accumulated(self.precision, len(self.sweep.results))
        return {key: error for key, error in self.errors.items() if not rounding.admits(error)}

    @cached_property
    def narrow_type(self) -> NarrowType | None:
        graph = self.check.graph
        if self.precision != "f32":
            return NarrowType("precision", f"computing in {self.precision}")
        for index, node in enumerate(graph.nodes):
            if index not in graph.constant_nodes and node.outputs[0].element == "f64":
                return NarrowType("narrowing", "computing f64 in 32 bits")
        return None

    @cached_property
    def error_in_f32(self) -> float | None:
        """That of a 16-bit target when it is told to compute in f32."""
        if self.check.baseline.record.precision == "f32":
            return None
        in_f32 = self.check.under(IN_F32, segments=()).baseline
        if in_f32.failure:
            return None
        return worst(errors_between(in_f32.actual, self.expected, "f32"))

    @cached_property
    def _sensitivity(self) -> Sensitivity:
        calls, symptoms = self.check.baseline.calls_for(self.sweep.reference), self.beyond_rounding or self.errors
        return Sensitivity(self.check.graph, self.sweep, calls, self.precision, self.actual, self.expected, symptoms)

    @cached_property
    def nudged(self) -> Nudged | None:
        return self._sensitivity.by_nudging()

    @cached_property
    def grafted(self) -> str | None:
        """The evidence, if the excused segments account for the error. Those with lossy features are left out."""
        excused = [each for each in self.sweep.results if each.judgement.excuse]
        return self._sensitivity.by_grafting([each for each in excused if not each.judgement.has_lossy_feature])

    @cached_property
    def grafted_with_features(self) -> str | None:
        return self._sensitivity.by_grafting([each for each in self.sweep.results if each.judgement.excuse])

    @cached_property
    def amplifiers(self) -> tuple[Layer, ...]:
        accumulated = accumulated_errors(self.check.baseline, self.check.taps, self.sweep.reference)
        return self.check.graph.layers(self._sensitivity.amplifiers(accumulated))


def judge_outputs(evidence: OutputEvidence) -> Sequence[Account]:
    """The account of the first allowance that applies."""
    for allowance in evidence.allowances:
        if allowance.applies(evidence):
            return allowance.account(evidence)
    return [Unexplained(evidence.label, evidence.size)]


# The model's own quantisers, against its float original


def is_quantised(evidence: OutputEvidence) -> bool:
    return "quantised" in evidence.sweep.excuses


def quantisation(evidence: OutputEvidence) -> list[Account]:
    """A device can lose less than the file says, where a fused kernel leaves a rounding out. The next may not."""
    on_the_device = as_written = evidence.losses
    if (own_file := evidence.check.baseline.expected[0]) is not None:
        as_written = errors_in_parts(own_file, evidence.expected, "f32")
    source = "the model's own quantisation"
    if worst(as_written) > 2 * worst(on_the_device):
        source += f", of which {evidence.check.device} shows only {percent(worst(on_the_device))},"
    errors = {key: max(error, as_written[key], key=lambda each: each.size) for key, error in on_the_device.items()}
    return [OutputLoss(evidence.label, "tolerance", source, errors, is_of_quantisers=True)]


# Weights that were saved in f16, against a file that has them in full


def has_rounded_weights(evidence: OutputEvidence) -> bool:
    return evidence.sweep.reference.rounds_weights and not evidence.weights_are_accounted_for


def rounded_weights(evidence: OutputEvidence) -> Sequence[Account]:
    """The reference ran with its weights rounded like the target's. The loss is against its own."""
    reference, original = evidence.sweep.reference, evidence.check.baseline.original or evidence.expected
    errors = errors_between(evidence.actual, original, evidence.precision)
    rest: Sequence[Account] = []
    if "compressed" not in evidence.sweep.excuses:
        rest = judge_outputs(replace(evidence, weights_are_accounted_for=True))
    costs_nothing = worst(errors) <= tolerances.floor(evidence.precision).rel_l2
    # In a model that amplifies any rounding, the weights' is not to blame.
    if costs_nothing or (rest and worst(errors) <= 2 * evidence.size):
        return rest
    remark = ""
    if reference.runtime.constants:
        remark = "The table is against the reference with its weights rounded likewise."
    advice = "save the model with compress_to_fp16=False (not checked)"
    losses = errors_in_parts(evidence.actual, original, evidence.precision)
    loss = OutputLoss(evidence.label, "tolerance", "saving the weights in f16", losses, is_of_weights=True)
    return [*rest, replace(loss, remark=remark, advice=advice)]


# Lossy features of the device


def features_make_half(evidence: OutputEvidence) -> bool:
    if not evidence.without_features:
        return False
    return 2 * _without_features(evidence).size < evidence.size


def features_and_the_rest(evidence: OutputEvidence) -> list[Account]:
    rest = _without_features(evidence)
    loss = replace(_loss_of_features(evidence), removed_by=f"Without that the error is {percent(rest.size)}.")
    return [loss, *judge_outputs(rest)]


def _without_features(evidence: OutputEvidence) -> OutputEvidence:
    assert evidence.without_features is not None
    return replace(evidence, actual=evidence.without_features, without_features=None)


def _loss_of_features(evidence: OutputEvidence) -> OutputLoss:
    """At the layers that lose most, the worst first."""
    excused = [result.judgement for result in evidence.sweep.results if result.judgement.has_lossy_feature]
    features = sorted({each.allowance for each in excused if isinstance(each.allowance, ProvenAllowance)}, key=_name)
    excused.sort(key=lambda judgement: judgement.size, reverse=True)
    layers = [layer for each in excused[:_MOST_NAMED] for layer in evidence.check.graph.layers(each.nodes)]
    return OutputLoss(
        evidence.label,
        "setting",
        " together with ".join(feature.name for feature in features),
        evidence.losses,
        tuple(dict.fromkeys(layers)),
        more_layers=max(len(excused) - _MOST_NAMED, 0),
        advice=next((feature.finding.remedy for feature in features if feature.finding), ""),
    )


def _name(allowance: ProvenAllowance) -> str:
    return allowance.name


# Rounding, and what the model makes of it


def is_within_rounding(evidence: OutputEvidence) -> bool:
    """A loss over its limit goes on to the later rules, which find its layers."""
    if evidence.beyond_rounding:
        return False
    return evidence.narrow_type is None or not over_the_limit(evidence.losses, evidence.check.subject.options)


def accumulated_rounding(evidence: OutputEvidence) -> list[Account]:
    if evidence.narrow_type is None or not evidence.size:
        return []
    return [OutputLoss(evidence.label, evidence.narrow_type.cause, evidence.narrow_type.words, evidence.losses)]


def is_healed_by_f32(evidence: OutputEvidence) -> bool:
    if evidence.narrow_type is None or evidence.error_in_f32 is None:
        return False
    return evidence.error_in_f32 * _HEALED < evidence.size


def narrow_type(evidence: OutputEvidence) -> list[Account]:
    assert evidence.narrow_type is not None
    cause, words = evidence.narrow_type
    removed_by = ""
    if evidence.error_in_f32 is not None and is_healed_by_f32(evidence):
        removed_by = f"With {IN_F32.words} the error is {percent(evidence.error_in_f32)}."
    return [OutputLoss(evidence.label, cause, words, evidence.losses, evidence.amplifiers, removed_by=removed_by)]


def _is_due_to_the_type(evidence: OutputEvidence) -> bool:
    """Once something else showed the error to be amplified rounding: is it the narrow type's rounding?"""
    if evidence.narrow_type is None:
        return False
    is_as_wrong_in_f32 = evidence.error_in_f32 is not None and evidence.size <= 2 * evidence.error_in_f32
    return not is_as_wrong_in_f32


def _amplified(evidence: OutputEvidence, reason: str) -> list[Account]:
    if _is_due_to_the_type(evidence):
        return narrow_type(evidence)
    return [
        Amplification(evidence.label, f"The outputs differ by {percent(evidence.size)} {reason}.", evidence.amplifiers)
    ]


def comes_from_excused_segments(evidence: OutputEvidence) -> bool:
    is_explained_by_nudging = evidence.nudged is not None and evidence.nudged.moved * _CONVINCING >= evidence.size
    return not is_explained_by_nudging and evidence.grafted is not None


def excused_segments(evidence: OutputEvidence) -> list[Account]:
    if evidence.sweep.excuses == {"reference"}:  # the note on those segments says it all
        return []
    return _amplified(evidence, f"only through the segments that were excused: {evidence.grafted}")


def reference_amplifies_too(evidence: OutputEvidence) -> bool:
    return evidence.nudged is not None


def amplified_rounding(evidence: OutputEvidence) -> list[Account]:
    assert evidence.nudged is not None
    return _amplified(evidence, f"because the model amplifies rounding: {evidence.nudged.evidence}")


def comes_from_features(evidence: OutputEvidence) -> bool:
    return evidence.sweep.has_lossy_features and evidence.grafted_with_features is not None


def amplified_features(evidence: OutputEvidence) -> list[Account]:
    if _is_due_to_the_type(evidence):
        return narrow_type(evidence)
    if evidence.without_features is None:
        return [_loss_of_features(evidence)]
    # Most of the error stays without the features, so they answer only for how far they move the outputs.
    moved = errors_in_parts(evidence.actual, evidence.without_features, evidence.precision)
    return [replace(_loss_of_features(evidence), errors=moved), *judge_outputs(_without_features(evidence))]
