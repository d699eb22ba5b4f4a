"""The random choices of one step, and the table of steps.

A step takes a tensor and adds some nodes. A *single op* adds one. A *pattern* adds what a fusion looks for, and each
of its details is changed now and then, since a matcher is wrong where it overlooks such a change.
"""

import math
import random
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar

import numpy as np

from ovbisect.interpreter.program import Operand, Program, Value, require
from ovbisect.numerics.rounding import Array

Option = TypeVar("Option")
Build = Callable[["Maker", Value], Value]
_CHANGE, _REWIRING = 0.14, 0.03
_SIBLINGS = {"Add": "Subtract", "Subtract": "Add", "Multiply": "Add", "Maximum": "Minimum", "Minimum": "Maximum"}
_COMMUTATIVE = ("Add", "Multiply", "Maximum", "Minimum")


class Step(NamedTuple):
    build: Build
    ranks: Sequence[int]
    """Those of the tensors that it takes."""
    is_pattern: bool
    is_essential: bool = False
    """Whether a model is pointless without it."""


STEPS: dict[str, Step] = {}


def _register(ranks: Sequence[int], is_pattern: bool) -> Callable[[Build], Build]:
    def register(build: Build) -> Build:
        STEPS[build.__name__] = Step(build, ranks or (1, 2, 2, 3, 3, 3, 4, 4, 4, 5), is_pattern)
        return build

    return register


def single_op(*ranks: int) -> Callable[[Build], Build]:
    return _register(ranks, is_pattern=False)


def pattern(*ranks: int) -> Callable[[Build], Build]:
    return _register(ranks, is_pattern=True)


class Maker:
    def __init__(self, program: Program, seed: int, sizes: Sequence[int], rewires: bool = False) -> None:
        """New axes take their lengths from the few `sizes`, so that those often coincide."""
        self.program, self._sizes, self._rewires = program, sizes, rewires
        self.random, self._arrays = random.Random(seed), np.random.default_rng(seed)

    # Choices

    def chance(self, share: float) -> bool:
        return self.random.random() < share

    def pick(self, *options: Option) -> Option:
        return self.random.choice(options)

    def vary(self, usual: Option, *others: Option) -> Option:
        return self.pick(*others) if self.chance(_CHANGE) else usual

    def size(self) -> int:
        return self.random.choice(self._sizes)

    def shape(self, rank: int) -> list[int]:
        return [self.size() for _ in range(rank)]

    def spelled(self, axis: int, rank: int) -> int:
        """The same axis, counted from either end."""
        return axis % rank - rank * self.chance(0.35)

    def axis(self, x: Value) -> int:
        require(x.rank)
        return self.spelled(self.random.randrange(x.rank), x.rank)

    def axes(self, x: Value) -> list[int]:
        require(x.rank)
        count = min(self.pick(1, 1, 1, 2, 2, 3), x.rank)
        chosen = self.order(x.rank)[:count]
        return [self.spelled(axis, x.rank) for axis in self.vary(sorted(chosen), chosen)]

    def order(self, rank: int) -> list[int]:
        return self.random.sample(range(rank), rank)

    def factors(self, count: int, rank: int) -> list[int]:
        """A shape with so many elements."""
        shape = []
        for _ in range(rank - 1):
            shape.append(self.pick(*(each for each in range(1, min(count, 64) + 1) if count % each == 0)))
            count //= shape[-1]
        return self.random.sample([*shape, count], rank)

    # Values

    def normal(self, shape: Sequence[int], scale: float = 1.0) -> Array:
        return np.asarray(scale * self._arrays.standard_normal(tuple(shape)), np.float32)

    def away_from_zero(self, shape: Sequence[int]) -> Array:
        signs = self._arrays.choice([-1, 1], tuple(shape)) if self.chance(0.5) else 1
        return np.asarray(signs * self._arrays.uniform(0.5, 2, tuple(shape)), np.float32)

    def integers(self, low: int, high: int, shape: Sequence[int]) -> Array:
        return np.asarray(self._arrays.integers(low, high, tuple(shape)))

    def given(self, values: Operand) -> Value:
        """A constant, or now and then an input."""
        return self.vary(self.program.constant, self.program.input)(values)

    def weights(self, shape: Sequence[int], terms: int) -> Value:
        return self.given(self.normal(shape, terms**-0.5))

    def along(self, x: Value, axis: int) -> list[int]:
        """The shape of a tensor that broadcasts against x, and varies only along one axis."""
        shape = [size if at == axis % x.rank else 1 for at, size in enumerate(x.shape)]
        return shape[self.random.randint(0, axis % x.rank) :] if x.rank else []

    def broadcastable(self, x: Value) -> list[int]:
        """A shape that broadcasts against x. It may have more axes than x, or be longer where x has 1."""
        if not x.rank:
            return self.shape(self.pick(0, 1))
        some = [size if self.chance(0.5) else 1 for size in x.shape]
        usual = [[], list(x.shape), some, self.along(x, self.axis(x)), self.along(x, 1), self.along(x, -1)]
        wider = [self.size() if size == 1 else self.pick(size, 1) for size in x.shape]
        return self.vary(self.pick(*usual), [1] * (x.rank + 1), [self.size(), *some], wider, [1] * x.rank)

    def per_channel(self, x: Value, axis: int = 1) -> Value:
        """A factor or a bias for one axis, as a fusion expects it."""
        require(x.rank)
        return self.given(self.away_from_zero(self.vary(self.along(x, axis), *[self.broadcastable(x)] * 3, [])))

    def number(self, value: float, x: Value) -> Value:
        """The scalar that a formula has, to go with x."""
        shape = self.vary([], [1], [1] * x.rank, [1] * (x.rank + 1), self.broadcastable(x))
        values = np.full(shape, value, np.float32)
        if self.chance(_CHANGE / 2):
            values = values * self.away_from_zero(shape)
        return self.program.input(values) if self.chance(_REWIRING) else self.program.constant(values)

    def other(self, x: Value) -> Value:
        """A second tensor of x's shape that is no constant: an earlier one if there is any, or a new input."""
        alike = [
            each
            for each in (*self.program.inputs, *self.program.results)
            if (each.shape, each.element) == (x.shape, x.element) and each.port != x.port
        ]
        if alike and self.chance(0.6):
            return self.pick(*alike)
        require(x.element == "f32")
        return self.program.input(self.normal(x.shape))

    # Nodes

    def op(self, name: str, *operands: Operand, to: Any = "", **attributes: Any) -> Value:
        """A node with one output, of the type `to` or else of its first operand's."""
        listed = list(operands)
        if name in _COMMUTATIVE and self.chance(0.3):
            listed.reverse()
        if self._rewires:
            name = self._rewired(name, listed)
        (result,) = self.program.add(name, listed, [to], attributes)
        if self._rewires and self.chance(_REWIRING):
            self.program.extra_outputs.append(self.pick(result, self.program.add("Sin", [result], [""], {})[0]))
        return result

    def _rewired(self, name: str, operands: list[Operand]) -> str:
        """The changes that fit any pattern: a similar op, swapped operands, or another tensor of the same shape."""
        if name in _SIBLINGS and self.chance(_REWIRING):
            name = _SIBLINGS[name]
        if name in ("Subtract", "Divide") and self.chance(_REWIRING):
            operands.reverse()
        if len(operands) == 2 and self.chance(_REWIRING):
            at = self.pick(0, 1)
            if isinstance(operand := operands[at], Value) and operand.element == "f32":
                operands[at] = self.other(operand)
        return name

    def reshape(self, x: Value, shape: Sequence[int]) -> Value:
        """The shape may be written with -1, or with 0 for a size that stays."""
        written = list(shape)
        if written and self.chance(0.3):
            written[self.random.randrange(len(written))] = -1
        copies = self.chance(0.3)
        if copies:
            written = [0 if x.shape[at : at + 1] == (size,) else size for at, size in enumerate(written)]
        return self.op("Reshape", x, written, special_zero=copies)

    def of_rank(self, x: Value, ranks: Sequence[int]) -> Value:
        if x.rank in ranks:
            return x
        return self.reshape(x, self.factors(math.prod(x.shape), self.pick(*ranks)))

    def transpose(self, x: Value, order: Sequence[int]) -> Value:
        return self.op("Transpose", x, list(order))

    def positive(self, x: Value) -> Value:
        return x if x.array.min() > 0.1 else self.op("Add", self.op("Abs", x), 0.5)

    def slice(self, x: Value, axis: int, start: int, stop: int, step: int = 1) -> Value:
        return self.op("Slice", x, [start], [stop], [step], [axis])

    def step(self, x: Value, *builds: Build) -> Value:
        """One of these steps, as a part of this one."""
        build = self.pick(*builds)
        return build(self, self.of_rank(x, STEPS[build.__name__].ranks))
