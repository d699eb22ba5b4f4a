"""A model's outputs over all the calls of a run, and their errors."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from ovbisect.model.bodies import computed_types
from ovbisect.model.graph import Graph
from ovbisect.model.probe import Record
from ovbisect.model.stored import Stored
from ovbisect.numerics.metrics import Error, measure
from ovbisect.numerics.parts import worst_part
from ovbisect.numerics.rounding import lossiest

Key = tuple[int, str]
"""A call, and the name of an output."""
Outputs = Mapping[Key, Stored]
Errors = Mapping[Key, Error]


def output_precision(graph: Graph, record: Record) -> str:
    """The coarsest float type that the outputs passed through, in the model or on the device."""
    on_the_device = record.arithmetic.coarsest if record.arithmetic else record.precision
    return lossiest([on_the_device, *computed_types(graph)])


def outputs_of(graph: Graph, record: Record) -> Outputs:
    return {(at, name): call[port] for at, call in enumerate(record.calls) for name, port in graph.outputs.items()}


def of_calls(outputs: Outputs, numbers: Sequence[int]) -> Outputs:
    """Those of some calls, numbered anew."""
    places = {number: at for at, number in enumerate(numbers)}
    return {(places[call], name): tensor for (call, name), tensor in outputs.items() if call in places}


def errors_between(actual: Outputs, expected: Outputs, precision: str) -> dict[Key, Error]:
    return {key: measure(actual[key].load(), expected[key].load(), precision) for key in actual}


def errors_in_parts(actual: Outputs, expected: Outputs, precision: str) -> dict[Key, Error]:
    """For each output its error, or that of its part which is furthest off."""
    errors = errors_between(actual, expected, precision)
    for key, whole in errors.items():
        part = worst_part(actual[key].load(), expected[key].load(), precision)
        if part and part.rel_l2 > whole.size:
            errors[key] = replace(whole, rel_l2=part.rel_l2, part=part.subscript)
    return errors


def output_errors(graph: Graph, record: Record, expected: Outputs) -> dict[Key, Error]:
    return errors_between(outputs_of(graph, record), expected, output_precision(graph, record))


def largest(errors: Errors) -> Error:
    return max(errors.values(), key=lambda error: error.size)


def worst(errors: Errors) -> float:
    return largest(errors).size
