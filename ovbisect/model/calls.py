"""Calls in order on one infer request."""

from collections.abc import Callable, Container, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from ovbisect.model.feedback import Link
from ovbisect.model.graph import Port
from ovbisect.model.stored import Stored
from ovbisect.numerics.rounding import Array

Tensors = Mapping[Port, Stored]


class StateWrite(NamedTuple):
    """A program's change to one variable of the state, made just before a call and after any reset."""

    call: int
    variable: str
    value: Stored | None
    """None resets this variable alone."""

    def to_json(self) -> list[Any]:
        return [self.call, self.variable, self.value and self.value.to_json()]

    @staticmethod
    def from_json(fields: list[Any]) -> "StateWrite":
        call, variable, value = fields
        return StateWrite(call, variable, value and Stored.from_json(value))


@dataclass(frozen=True)
class Calls:
    """Each call has values for the same tensors. A model's state carries over from one to the next."""

    feeds: tuple[Tensors, ...]
    resets: frozenset[int] = frozenset()
    """The calls before which the state is reset. The compiled model stays the same."""
    feedback: tuple[Link, ...] = ()
    """The inputs that take an earlier output. Only a run of the whole model with no tap follows these links.

    Any other run is fed the values in `feeds`, and so is a call whose source was left out.
    """
    writes: tuple[StateWrite, ...] = ()
    """In the order of their calls."""

    @staticmethod
    def of(*feeds: Tensors) -> "Calls":
        return Calls(feeds)

    def __len__(self) -> int:
        return len(self.feeds)

    def __iter__(self) -> Iterator[Tensors]:
        return iter(self.feeds)

    def __getitem__(self, number: int) -> Tensors:
        return self.feeds[number]

    @property
    def last(self) -> Tensors:
        return self.feeds[-1]

    @property
    def continues(self) -> list[bool]:
        """For each call, whether it finds the state that the one before it left."""
        return [number > 0 and number not in self.resets for number in range(len(self))]

    @property
    def are_fresh(self) -> list[bool]:
        """For each call, whether it finds the state of a new request."""
        written = {write.call for write in self.writes}
        return [not (continues or number in written) for number, continues in enumerate(self.continues)]

    @property
    def distinct_shapes(self) -> list[list[int]]:
        """For each set of shapes that is fed, the calls that have it."""
        found: dict[frozenset[object], list[int]] = {}
        for number, call in enumerate(self.feeds):
            shapes = frozenset((port, tuple(tensor.shape)) for port, tensor in call.items())
            found.setdefault(shapes, []).append(number)
        return list(found.values())

    @property
    def loaders(self) -> list[dict[Port, Callable[[], Array]]]:
        """For each call, how to get each of its tensors."""
        return [{port: tensor.load for port, tensor in call.items()} for call in self.feeds]

    def map(self, change: Callable[[Tensors], Tensors]) -> "Calls":
        return replace(self, feeds=tuple(map(change, self.feeds)))

    def without_feedback(self) -> "Calls":
        return replace(self, feedback=())

    def with_links_moved(self, ports: Mapping[Port, Port]) -> "Calls":
        """For another graph of the same model. `ports` has its inputs and outputs for those of this one."""
        links = [link for link in self.feedback if link.input in ports and link.output in ports]
        moved = (link._replace(input=ports[link.input], output=ports[link.output]) for link in links)
        return replace(self, feedback=tuple(moved))

    def only(self, ports: Iterable[Port]) -> "Calls":
        wanted = [port for port in ports if port in self.last]
        return self.map(lambda feeds: {port: feeds[port] for port in wanted})

    def without(self, ports: Container[Port]) -> "Calls":
        return self.only(port for port in self.last if port not in ports)

    def plus(self, more: Iterable[Tensors]) -> "Calls":
        """With further tensors for each call. `more` may go on for longer."""
        return replace(self, feeds=tuple({**ours, **theirs} for ours, theirs in zip(self.feeds, more, strict=False)))

    def pick(self, numbers: Sequence[int]) -> "Calls":
        """A reset between two calls that are kept stays between them, and so do the writes after it."""
        gaps = (range(numbers[at - 1] + 1, numbers[at] + 1) for at in range(1, len(numbers)))
        resets = frozenset(at for at, gap in enumerate(gaps, start=1) if not self.resets.isdisjoint(gap))
        places = {number: at for at, number in enumerate(numbers)}
        feeds = tuple(self.feeds[number] for number in numbers)
        return Calls(feeds, resets, self._links_at(places), tuple(self._writes_for(numbers)))

    def _writes_for(self, numbers: Sequence[int]) -> Iterator[StateWrite]:
        for at, number in enumerate(numbers if self.writes else ()):
            last_reset = max((reset for reset in self.resets if reset <= number), default=0)
            since = max(last_reset, numbers[at - 1] + 1 if at else 0)
            yield from (write._replace(call=at) for write in self.writes if min(since, number) <= write.call <= number)

    def _links_at(self, places: Mapping[int, int]) -> tuple[Link, ...]:
        """Returns the links between the calls that have a place, numbered by those places."""
        links = [link for link in self.feedback if link.call in places and link.source_call in places]
        return tuple(link._replace(call=places[link.call], source_call=places[link.source_call]) for link in links)

    def until(self, number: int) -> "Calls":
        """Up to and including that call."""
        return self.pick(range(min(number + 1, len(self))))

    def then(self, later: "Calls") -> "Calls":
        """These calls, a reset, and the later ones."""
        resets = self.resets | {len(self) + at for at in (0, *later.resets)}
        links = later._links_at({at: len(self) + at for at in range(len(later))})
        writes = tuple(write._replace(call=len(self) + write.call) for write in later.writes)
        return Calls(self.feeds + later.feeds, resets, self.feedback + links, self.writes + writes)
