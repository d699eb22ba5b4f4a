"""Constants that 16 bits spoil. One is named only if rounding it alone, on a reference, does about the harm seen."""

import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np

from ovbisect.judge import ratios
from ovbisect.model.calls import Tensors
from ovbisect.model.graph import Graph, Layer, Port
from ovbisect.model.probe import Unrunnable
from ovbisect.model.stored import Stored
from ovbisect.numerics.metrics import is_huge, measure
from ovbisect.numerics.rounding import FORMATS, Array, clamped, round_to
from ovbisect.subject.reference import Reference

# Each costs a run of the reference.
_MOST_TRIED = 8
# OpenVINO numbers the constants that it makes, differently in each run.
_MADE_UP_NAME = re.compile(r"[A-Z]\w*_\d+(_compressed)?")


class SpoiledConstant(NamedTuple):
    name: str
    """Empty if it has none of the user's."""
    readers: tuple[Layer, ...]
    place: tuple[int, ...]
    """That of its worst element; empty for a scalar."""
    value: float
    becomes: float
    precision: str

    @property
    def words(self) -> str:
        which = f"the constant {self.name}" if self.name else "a constant"
        of = f" of {self.readers[0].name}" if self.readers else ""
        at = f" at {list(self.place)}" if self.place else ""
        return f"{which}{of} holds {self.value:.6g}{at}, which becomes {self.becomes:.6g} in {self.precision}"


@dataclass(frozen=True)
class ConstantTrial:
    """Computes `outputs` from `feeds` on a reference that has its own weights, but for one that is rounded."""

    reference: Reference
    outputs: Sequence[Port]
    feeds: Tensors
    precision: str

    def spoiled(self, constants: Iterable[Port], error: float) -> tuple[SpoiledConstant, ...]:
        """Returns those of these constants, of the reference's own graph, that make much of this error."""
        graph, tries = self.reference.runtime.graph, 0
        found = []
        for port in constants:
            values = graph.constant(port.node)
            rounded = round_to(clamped(values, self.precision), self.precision)
            for chosen in _ways_to_spoil(values, rounded, self.precision):
                tries += 1
                if tries > _MOST_TRIED:
                    break
                effect = self._effect_of(port, np.where(chosen, rounded, values).astype(values.dtype))
                if effect and ratios.is_comparable(effect, min(error, 1)):
                    worst = np.unravel_index(np.argmax(_harm(values, rounded) * chosen), values.shape)
                    place = tuple(map(int, worst)) if values.size > 1 else ()
                    figures = float(values[worst]), float(rounded[worst])
                    found.append(
                        SpoiledConstant(_name(graph, port), readers(graph, [port]), place, *figures, self.precision)
                    )
                    break
        return tuple(found)

    @cached_property
    def _exact(self) -> Tensors | None:
        return self._computed_with({})

    def _computed_with(self, constants: dict[Port, Stored]) -> Tensors | None:
        if not all(self.reference.can_compute(port, self.feeds) for port in self.outputs):
            return None
        varied = replace(self.reference, runtime=replace(self.reference.runtime, constants=constants))
        answer = varied.compute(self.outputs, self.feeds, "with one constant rounded" if constants else "exactly")
        return None if isinstance(answer, Unrunnable) else answer

    def _effect_of(self, port: Port, values: Array) -> float:
        if (
            self._exact is None
            or (varied := self._computed_with({port: self.reference.backend.pool.store(values)})) is None
        ):
            return 0.0
        return max(measure(varied[each].load(), self._exact[each].load()).size for each in self.outputs)


def _ways_to_spoil(values: Array, rounded: Array, precision: str) -> Iterator[Array]:
    """Yields masks of the elements that are too large, of those that are too small, and of all that lose digits."""
    changed, sizes = np.isfinite(values) & (values != rounded) & ~is_huge(np.abs(values)), np.abs(values)
    masks = [sizes > FORMATS[precision].largest, sizes < FORMATS[precision].smallest_normal]
    # The rounding of a matrix is noise, in which no element stands out.
    if sum(size > 1 for size in values.shape) <= 1:
        masks.append(~(masks[0] | masks[1]))
    return (mask & changed for mask in masks if (mask & changed).any())


def _harm(values: Array, rounded: Array) -> Array:
    with np.errstate(all="ignore"):
        return np.nan_to_num(np.abs(rounded / values - 1))


def _name(graph: Graph, port: Port) -> str:
    """A constant of an ONNX file belongs to its reader's layer, and has its own name only as a tensor."""
    layer = graph.nodes[port.node].layer
    names = [*graph.tensor(port).names, layer.name if layer not in readers(graph, [port]) else ""]
    return "" if _MADE_UP_NAME.fullmatch(names[0]) else names[0]


def constants_of(graph: Graph, nodes: Iterable[int]) -> list[Port]:
    """Returns the f32 constants that these nodes read, directly or through nodes that are folded."""
    operands = [port for index in nodes for port in graph.nodes[index].inputs if port.node in graph.constant_nodes]
    behind = sorted({*graph.cone(operands).nodes, *(port.node for port in operands)})
    return [Port(index) for index in behind if (value := graph.nodes[index].value) and value.element == "f32"]


def readers(graph: Graph, constants: Sequence[Port]) -> tuple[Layer, ...]:
    """Returns the first layers that combine them with the model's inputs."""
    found, pending = set[int](), list(constants)
    while pending:
        for index in graph.consumers[pending.pop()]:
            if index in graph.constant_nodes:
                pending += graph.ports(index)
            else:
                found.add(index)
    return graph.layers(found)
