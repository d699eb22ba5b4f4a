"""The outputs' part in the verdict: the user's limits, and a reason for every difference."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field

from ovbisect.hunt import summary
from ovbisect.hunt.judge import Judge
from ovbisect.hunt.observe import Outputs, errors_between, worst
from ovbisect.hunt.options import Options
from ovbisect.hunt.replay import Checked
from ovbisect.hunt.sensitivity import Sensitivity
from ovbisect.model.graph import Graph, Layer, Port
from ovbisect.model.probe import Tensors
from ovbisect.numerics import tolerances
from ovbisect.numerics.metrics import Error
from ovbisect.results import Cause, Finding, Note, Output


@dataclass
class Account:
    """What explains one reference's symptom, or that nothing does."""

    notes: list[Note] = field(default_factory=list)
    findings: list[Finding] = field(default_factory=list)
    doubts: list[str] = field(default_factory=list)


def broken_limit(output: Output, options: Options) -> str | None:
    """How an output fails whatever the segments show, in words."""
    stats, name = output.statistics, output.name
    if stats.nan > stats.reference_nan or stats.nan + stats.inf > stats.reference_nan + stats.reference_inf:
        return f"{name} has {stats.nan:,} NaN and {stats.inf:,} Inf, and the reference {stats.reference_nan:,} and {stats.reference_inf:,}"
    if (options.rtol is not None or options.atol is not None) and stats.outside_limits:
        passing = "" if stats.passing_atol is None else f"; --atol {stats.passing_atol * 1.05:.2g} would pass"
        return f"{100 * stats.outside_limits:.3g}% of {name} lies outside the limits{passing}"
    if options.max_error is not None and stats.shape != stats.reference_shape:
        return f"{name} has another shape than the reference's"
    if options.max_error is not None and (stats.rel_l2 or 0) > options.max_error:
        return f"{name} is off by {stats.rel_l2:.1e}, over --max-error {options.max_error:g}"
    return None


def account_for(
    device: str,
    judge: Judge,
    options: Options,
    checked: Sequence[Checked],
    sample: Tensors,
    actual: Outputs,
    expected: Outputs,
    accumulated: Callable[[], Mapping[Port, Error]],
) -> Account:
    """For a run in which no segment is faulty."""
    graph, reference = judge.graph, judge.reference
    limit = tolerances.DEFAULT_MAX_ERROR if options.max_error is None else options.max_error
    errors = errors_between(actual, expected, judge.precision)
    rounding = tolerances.accumulated(judge.precision, len(checked))
    symptoms = {name: error for name, error in errors.items() if not rounding.admits(error)}
    excuses = {each.judgement.excuse for each in checked}
    size = worst(errors)

    if "quantised" in excuses or reference.rounds_weights:
        what = "Quantisation costs" if "quantised" in excuses else "Weights saved in f16 cost"
        text = f"{what} the outputs {size:.1e} against {reference.label}"
        nodes = summary.lossiest_segments(graph, checked)
        if size > limit:
            ops = {node.layer.name: node.layer.op for node in graph.nodes}
            text = f"{text[0].lower()}{text[1:]}, over --max-error {limit:g}; the segments named lose most"
            return Account(
                findings=[Finding(device, "tolerance", nodes, tuple(ops[n] for n in nodes), text, reference.label)]
            )
        return Account([Note("loss", f"{text}.", nodes if "quantised" in excuses else (), device)])

    lossy = _lossy_cause(graph, judge.precision)
    if not symptoms and not (lossy and size > limit):
        return Account(
            [Note("loss", f"{lossy[1]} costs the outputs {size:.1e}.", (), device)] if lossy and size else []
        )
    sensitivity = Sensitivity(judge, checked, sample, actual, expected, symptoms or errors)
    evidence = sensitivity.evidence()
    if evidence is None:
        return Account(
            doubts=[f"On {device} the outputs differ from {reference.label}'s by {size:.1e}, and no reason was found."]
        )
    layers: Sequence[Layer] = graph.layers(sensitivity.amplifiers(accumulated()))
    nodes = tuple(layer.name for layer in layers)
    if lossy and size > limit:
        text = f"{lossy[1].lower()} costs the outputs {size:.1e}, over --max-error {limit:g}: {evidence}"
        return Account(
            findings=[Finding(device, lossy[0], nodes, tuple(each.op for each in layers), text, reference.label)]
        )
    if excuses - {None} == {"reference"}:
        return Account()
    text = f"The outputs differ by {size:.1e} because the model amplifies rounding: {evidence}."
    return Account([Note("sensitive", text, nodes, device)])


def _lossy_cause(graph: Graph, precision: str) -> tuple[Cause, str] | None:
    if precision != "f32":
        return "precision", f"Computing in {precision}"
    if any(node.outputs[0].element == "f64" for index, node in enumerate(graph.nodes) if index not in graph.fixed):
        return "narrowing", "Computing f64 in 32 bits"
    return None
