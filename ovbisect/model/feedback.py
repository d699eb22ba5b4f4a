"""Streams, in which a call is fed what an earlier one gave out. Each runtime follows its own."""

import functools
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from ovbisect.model.graph import Port
from ovbisect.numerics.rounding import Array

Loaders = Mapping[Port, Callable[[], Array]]


class Span(NamedTuple):
    """So many elements in a row, with their first place in the input and in the output, both flattened."""

    start: int
    source_start: int
    length: int


class Link(NamedTuple):
    """An input of one call that takes an output of an earlier call. Either may be only a part of the other."""

    call: int
    input: Port
    source_call: int
    output: Port
    span: Span

    @staticmethod
    def from_json(fields: list[Any]) -> "Link":
        call, input_port, source_call, output, span = fields
        return Link(call, Port(*input_port), source_call, Port(*output), Span(*span))

    def fed_with(self, given: Array, output: Array) -> Array:
        """Returns a copy of the input with the output's values. An output that is too small for that gives none."""
        start, source_start, length = self.span
        values, carried = np.array(given, order="C"), output.reshape(-1)[source_start : source_start + length]
        if len(carried) == length:
            with np.errstate(over="ignore"):
                values.reshape(-1)[start : start + length] = carried
        return values


class Feeder:
    """Gives a runtime the inputs of its calls, and is told the outputs of each before the next begins."""

    def __init__(self, given: Sequence[Loaders], links: Iterable[Link]) -> None:
        self.loaders = [dict(call) for call in given]
        self._readers: dict[tuple[int, Port], list[Link]] = {}
        self._taken: dict[tuple[int, Port], Array] = {}
        self._given = given
        for link in links:
            if link.input in given[link.call]:  # a reference's file may lack an input that nothing reads
                self._readers.setdefault((link.source_call, link.output), []).append(link)
                self.loaders[link.call][link.input] = functools.partial(self._load, link.call, link.input)

    @property
    def has_links(self) -> bool:
        return bool(self._readers)

    def note(self, call: int, port: Port, values: Array) -> None:
        for link in self._readers.get((call, port), ()):
            self._taken[link.call, link.input] = link.fed_with(self._load(link.call, link.input), values)

    def _load(self, call: int, port: Port) -> Array:
        taken = self._taken.get((call, port))
        return self._given[call][port]() if taken is None else taken
