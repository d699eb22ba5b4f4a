"""Which of the model's tensors each tensor of a dump is."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np

from ovbisect.compare.names import graph_hash, tensors_of
from ovbisect.dumps.align import is_regrouping
from ovbisect.dumps.pairing import pair_items, renamed
from ovbisect.dumps.record import Digits, Dump, Item, Unreadable
from ovbisect.judge import ratios, tolerances
from ovbisect.model import elements
from ovbisect.model.calls import Tensors
from ovbisect.model.graph import Port
from ovbisect.model.inputs.shapes import fits
from ovbisect.model.probe import Unrunnable
from ovbisect.model.stored import Stored
from ovbisect.numerics.metrics import measure
from ovbisect.numerics.rounding import Array
from ovbisect.subject.subject import Subject

_LONGEST_FUSION = 12


@dataclass
class DumpMatcher:
    subject: Subject
    dump: Dump
    names: Mapping[str, str]
    unreadable: list[str] = field(default_factory=list)
    """Why, for each tensor that is paired and can't be read."""
    unusable: list[str] = field(default_factory=list)
    """The names of those that are samples, or in another form than the model's."""
    digits: dict[Port, Digits] = field(default_factory=dict)
    used: set[Item] = field(default_factory=set)

    def __post_init__(self) -> None:
        self._tensors = tensors_of(self.subject)
        self.dump = renamed(self.dump, list(self._tensors.values()), self.names) if self.names else self.dump

    @cached_property
    def is_same_graph(self) -> bool:
        return self.dump.manifest is not None and self.dump.manifest.graph == graph_hash(self.subject.graph)

    @cached_property
    def by_call(self) -> list[dict[Port, Item]]:
        """By name, and only the tensors that every call has."""
        found = [self._by_name([item for item in self.dump.items if item.call == call]) for call in self.dump.calls]
        common = [port for port in self._tensors if all(port in call for call in found)]
        return [{port: call[port] for port in common} for call in found]

    def _by_name(self, items: Sequence[Item]) -> dict[Port, Item]:
        if self.is_same_graph and not self.names:
            return {Port(*item.node): item for item in items if item.node}
        pairs = pair_items(items, list(self._tensors.values()))
        return {Port(*theirs.node): ours for ours, theirs in pairs.items() if theirs.node}

    def inputs(self) -> list[dict[Port, Stored]]:
        return self._stored({port: port for port in self.subject.graph.inputs.values() if port in self.by_call[0]})

    def results(self, inputs: Tensors) -> list[dict[Port, Stored]]:
        """`inputs` are those of the first call."""
        items = {port: item for port, item in self.by_call[0].items() if port not in inputs}
        places, known = dict[Port, Port](), dict(inputs)
        is_doubtful = any(item.may_be_fused for item in items.values())
        for done, (port, item) in enumerate(items.items()):
            self.subject.options.progress("Placing the tensors", done, len(items))
            place = self._last_fused(port, item, items, known) if item.may_be_fused else port
            if place not in places.values():
                places[port] = place
            if is_doubtful and (values := self._values(item, place, tell=False)) is not None:
                known[place] = self.subject.pool.store(values)
        return self._stored(places)

    def _stored(self, places: Mapping[Port, Port]) -> list[dict[Port, Stored]]:
        found: list[dict[Port, Stored]] = [{} for _ in self.by_call]
        for port, place in places.items():
            tensors = [self._tensor(call[port], place) for call in self.by_call]
            if None not in tensors:
                self.used.update(call[port] for call in self.by_call)
                for call, tensor in zip(found, filter(None, tensors), strict=True):
                    call[place] = tensor
        return found

    def _tensor(self, item: Item, place: Port) -> Stored | None:
        if item.stored and item.element == self.subject.graph.tensor(place).element and self.dump.manifest:
            return item.stored
        values = self._values(item, place)
        return None if values is None else self.subject.pool.store(values)

    def _values(self, item: Item, place: Port, tell: bool = True) -> Array | None:
        declared = self.subject.graph.tensor(place)
        try:
            values = item.load()
        except Unreadable as error:
            self.unreadable += [str(error)] * tell
            return None
        array, is_float = values.array, elements.is_float(declared.element)
        # Integers in the place of floats are a quantiser's codes, whose scale has moved to later layers.
        is_codes = is_float and item.element is not None and array.dtype.kind != "f"
        is_fraction = not is_float and array.dtype.kind == "f" and not np.array_equal(array, np.rint(array))
        shape = self._shape(item, array.shape, place)
        if values.picks is not None or is_codes or is_fraction or shape is None:
            self.unusable += [item.title] * tell
            return None
        if tell and any(values.digits) and is_float:
            self.digits[place] = values.digits
        with np.errstate(all="ignore"):
            is_exact = self.dump.manifest is not None and array.dtype == np.float64
            return array.reshape(shape).astype(
                array.dtype if is_exact else elements.CARRIED[declared.element], copy=False
            )

    def _shape(self, item: Item, shape: tuple[int, ...], place: Port) -> tuple[int, ...] | None:
        declared = self.subject.graph.tensor(place).shape
        if not item.is_loose or declared is None or fits(shape, declared):
            return shape
        rank, static = len(declared), math.prod(size.least for size in declared if size.is_static)
        guesses = [(*shape, *[1] * rank)[:rank], (*[1] * rank, *shape)[len(shape) :]]
        if sum(not size.is_static for size in declared) <= 1 and static:
            guesses.append(tuple(size.least if size.is_static else math.prod(shape) // static for size in declared))
        return next((each for each in guesses if fits(each, declared) and is_regrouping(each, shape)), None)

    def _last_fused(self, port: Port, item: Item, named: Mapping[Port, Item], known: Tensors) -> Port:
        """A plugin writes a file for each kernel, so the layers after this one that have none may lie in its kernel.

        The tensor is taken for the result of the one that it is nearest to on the reference.
        """
        graph, reference, chain = self.subject.graph, self.subject.same_file_reference, [port]
        while len(chain) < _LONGEST_FUSION:
            readers = [index for index in graph.consumers[chain[-1]] if graph.nodes[index].op != "ShapeOf"]
            after = Port(readers[0]) if len(readers) == 1 else None
            if after is None or after not in self._tensors or (after in named and named[after].role != "output"):
                break
            chain.append(after)
        options = {p: v for p in chain if reference.pairs(p) and (v := self._values(item, p, tell=False)) is not None}
        if len(options) < 2:
            return next(iter(options), port)
        if isinstance(answer := reference.compute(list(options), known, "the layers of a kernel"), Unrunnable):
            return port
        errors = {place: measure(values, answer[place].load()).size for place, values in options.items()}
        least, floor = min(errors.values()), tolerances.floor("f32").rel_l2
        if not ratios.is_related(least):  # it resembles none of the layers that it may be of
            return next((place for place in reversed(errors) if math.isfinite(errors[place])), port)
        return next(place for place in reversed(errors) if not ratios.is_clearly_below(least, errors[place] - floor))
