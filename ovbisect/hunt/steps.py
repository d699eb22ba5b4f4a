"""For a language model: what each call's error means for the next token."""

from collections.abc import Iterator

from ovbisect.hunt.device import DeviceHunt
from ovbisect.model.inputs.decoder import LOGITS, is_decoder
from ovbisect.model.probe import Record
from ovbisect.numerics.tokens import agreement
from ovbisect.results import Step


def steps_of(hunt: DeviceHunt) -> Iterator[Step]:
    graph, seen, expected = hunt.subject.graph, hunt.seen, hunt.reported_against
    if not is_decoder(graph) or LOGITS not in graph.outputs or not isinstance(seen.result, Record) or not expected:
        return
    for run in seen.script.runs:
        for number in run:
            ours, theirs = seen.result.calls[number][graph.outputs[LOGITS]], expected[number, LOGITS]
            if ours.shape == theirs.shape and ours.nbytes:
                line, figures = seen.script.lines[number], agreement(ours.load(), theirs.load())
                yield Step(seen.target.name, line.sample, number - run.start + 1, line.words, *figures)
