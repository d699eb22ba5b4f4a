"""The allowances that take an experiment, or other segments' results. Each kind is tried in this order."""

from typing import TypeVar

from ovbisect.check.allowances import context, lossy, outputs, saturation
from ovbisect.check.allowances.kinds import ContextAllowance, ProvenAllowance
from ovbisect.check.allowances.outputs import OutputAllowance
from ovbisect.judge.allowances import Allowance, NoteText

Kind = TypeVar("Kind", bound=Allowance)

_DIGITS = NoteText("scope", "The digits that the text lost explain the own error of {count}, of up to {error}.")
_DYNAMIC = NoteText(
    "loss",
    "Dynamic quantisation rounds the activations to 8 bits in {count}, with an error of up to {error} there. "
    "To avoid it, set DYNAMIC_QUANTIZATION_GROUP_SIZE=0.",
)
_CACHE = NoteText(
    "loss",
    "Keys and values are rounded in the cache of {count}, with an error of up to {error} there. "
    "To avoid it, raise KV_CACHE_PRECISION.",
)
_SATURATION = NoteText(
    "loss",
    "A few int8 products saturate in {count}, as on CPUs without VNNI, with an error of up to {error} there. "
    f"To avoid it, {saturation.CAUSE.remedy}.",
)

ALLOWANCES: list[Allowance] = [
    # The segments that are still faulty, once all have been judged.
    ContextAllowance(name="NaN and Inf from an earlier fault", grant=context.inherited_nans),
    ContextAllowance(name="huge values from an earlier fault", grant=context.inherited_magnitudes),
    ContextAllowance(
        name="digits that a text dump lost",
        excuse="digits",
        note=_DIGITS,
        applies=context.was_printed,
        grant=context.lost_digits,
    ),
    ProvenAllowance(
        name="dynamic quantisation",
        excuse="dynamic",
        note=_DYNAMIC,
        applies=lossy.DYNAMIC_QUANTISATION.applies,
        bound=lossy.DYNAMIC_QUANTISATION.bound,
        proof=lossy.DYNAMIC_QUANTISATION.proof,
    ),
    ProvenAllowance(
        name="the KV cache's precision",
        excuse="cache",
        note=_CACHE,
        applies=lossy.KV_CACHE.applies,
        bound=lossy.KV_CACHE.bound,
        proof=lossy.KV_CACHE.proof,
    ),
    ProvenAllowance(
        name="int8 saturation",
        excuse="saturation",
        note=_SATURATION,
        applies=saturation.applies,
        bound=saturation.bound,
        proof=saturation.seven_bit_weights,
        changes_weights=True,
        finding=saturation.CAUSE,
    ),
    ContextAllowance(
        name="the device's lossy features, against another file",
        applies=context.compares_files,
        grant=context.losses_of_the_device,
    ),
    ContextAllowance(
        name="a difference between files that a later layer undoes",
        applies=context.compares_files,
        grant=context.undone_by_a_later_layer,
    ),
    # The model's outputs, if no segment is faulty. The first that applies gives the account.
    OutputAllowance(name="the model's own quantisation", applies=outputs.is_quantised, account=outputs.quantisation),
    OutputAllowance(name="weights saved in f16", applies=outputs.has_rounded_weights, account=outputs.rounded_weights),
    OutputAllowance(name="lossy features", applies=outputs.features_make_half, account=outputs.features_and_the_rest),
    OutputAllowance(
        name="the sum of the floors", applies=outputs.is_within_rounding, account=outputs.accumulated_rounding
    ),
    OutputAllowance(name="16 bits", applies=outputs.is_healed_by_f32, account=outputs.narrow_type),
    OutputAllowance(
        name="excused segments", applies=outputs.comes_from_excused_segments, account=outputs.excused_segments
    ),
    OutputAllowance(
        name="amplified rounding", applies=outputs.reference_amplifies_too, account=outputs.amplified_rounding
    ),
    OutputAllowance(
        name="amplified lossy features", applies=outputs.comes_from_features, account=outputs.amplified_features
    ),
]


def of_kind(kind: type[Kind]) -> list[Kind]:
    return [allowance for allowance in ALLOWANCES if isinstance(allowance, kind)]
