"""The allowances that one segment's own tensors decide. The first whose bound holds accepts the error.

Those that take an experiment on the device follow in `check/allowances/table.py`. docs/method.md explains them all.
"""

from ovbisect.judge import rounding
from ovbisect.judge.allowances import LocalAllowance, NoteText

_TIE = NoteText(
    "tie",
    "Rounding decided a step, such as a quantiser's or a Floor's, in {count}, with an error of up to {error} there.",
)
_UNDEFINED = NoteText(
    "tie",
    "OpenVINO's specification leaves some results of {count} undefined on these inputs, such as a maximum of nothing. "
    "Those elements were not compared, and may differ on another device.",
)
_ANY_ORDER = NoteText(
    "tie", "OpenVINO's specification allows the results of {count} in any order, so they were sorted."
)
_SENSITIVE = NoteText(
    "sensitive",
    "Rounding is amplified within {count}, with an error of up to {error} there.",
    only_above_the_floor=True,
)
_REFERENCE = NoteText("reference", "{reference} is off by up to {error} in {count}: {second} sides with the target.")

ALLOWANCES = [
    LocalAllowance(name="the floor", bound=rounding.floor),
    LocalAllowance(
        name="quantisers that the other file lacks",
        excuse="quantised",
        applies=rounding.adds_quantisers,
        bound=rounding.quantising,
        is_a_loss=True,
    ),
    LocalAllowance(
        name="fused quantisers",
        excuse="tie",
        note=_TIE,
        applies=rounding.has_fused_quantisers,
        bound=rounding.fused_quantisers,
    ),
    LocalAllowance(
        name="weights that only one file has in f16",
        excuse="compressed",
        applies=rounding.has_rounded_weights,
        bound=rounding.noise,
    ),
    LocalAllowance(name="noise", excuse="sensitive", note=_SENSITIVE, bound=rounding.noise),
    LocalAllowance(
        name="ties", excuse="tie", note=_TIE, applies=rounding.ties_are_not_yet_counted, bound=rounding.ties
    ),
    LocalAllowance(name="undefined elements", excuse="tie", note=_UNDEFINED, bound=rounding.undefined),
    LocalAllowance(name="an undefined order", excuse="tie", note=_ANY_ORDER, bound=rounding.any_order),
    LocalAllowance(
        name="ties with no bound",
        excuse="tie",
        note=_TIE,
        applies=rounding.ties_are_not_yet_counted,
        bound=rounding.open_ties,
    ),
    LocalAllowance(
        name="the model's declared types", excuse="sensitive", note=_SENSITIVE, bound=rounding.declared_types
    ),
    LocalAllowance(
        name="a fault of the reference",
        excuse="reference",
        note=_REFERENCE,
        applies=rounding.interpreter_does_not_object,
        bound=rounding.second_opinion,
    ),
]
