"""Before compressed weights, some devices quantise the activations at run time. Their graphs don't show it."""

from collections.abc import Sequence
from dataclasses import replace

from ovbisect.hunt.compression import are_compressed_weights
from ovbisect.hunt.judge import Judge
from ovbisect.hunt.replay import Checked, healed_by
from ovbisect.model.graph import Graph
from ovbisect.model.probe import Record, Tensors
from ovbisect.numerics import tolerances
from ovbisect.runtimes.runtime import Runtime

KEY, OFF = "DYNAMIC_QUANTIZATION_GROUP_SIZE", "0"


def excuse_dynamic_quantisation(
    target: Runtime, judge: Judge, sample: Tensors, untouched: Record, checked: Sequence[Checked]
) -> list[Checked]:
    """An error of int8's size, which switching the feature off removes, is a loss. A larger one stays a fault."""
    suspects = [each for each in checked if each.is_faulty and _is_small(each) and _products(judge.graph, each)]
    if not suspects or untouched.settings.get(KEY) == OFF:
        return list(checked)
    without = replace(target, properties={**target.properties, KEY: OFF})
    healed = healed_by(without, judge, sample, suspects, f"with {KEY}={OFF}")
    return [_excused(judge.graph, each) if each.segment in healed else each for each in checked]


def _is_small(checked: Checked) -> bool:
    error = checked.judgement.error
    # int8 has about as many digits as bf16.
    return error is not None and not error.mismatches and error.rel_l2 <= tolerances.floor("bf16").rel_l2


def _products(graph: Graph, checked: Checked) -> tuple[int, ...]:
    products = (index for index in checked.segment.nodes if graph.nodes[index].op == "MatMul")
    return tuple(index for index in products if are_compressed_weights(graph, graph.nodes[index].inputs[1:]))


def _excused(graph: Graph, checked: Checked) -> Checked:
    nodes, tolerance = _products(graph, checked), tolerances.floor("bf16")
    judgement = replace(
        checked.judgement, status="healthy", excuse="dynamic", nodes=nodes, tolerance=tolerance, in_int8=True
    )
    return replace(checked, judgement=judgement)
