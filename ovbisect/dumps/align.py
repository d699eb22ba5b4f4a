"""Two tensors from different formats, brought to the same elements."""

import itertools
import math
import operator
from dataclasses import dataclass

import numpy as np

from ovbisect.dumps.record import Digits, Item, Unreadable, Values
from ovbisect.model.inputs.shapes import show
from ovbisect.numerics.rounding import Array

_EXACT_IN_F32 = 2**24


@dataclass(frozen=True)
class Sides:
    first: Array
    second: Array
    digits: Digits
    """What both lost when they were printed."""
    is_sample: bool = False

    @property
    def slack(self) -> Array | None:
        return self.digits.slack(self.second) if any(self.digits) and self.first.shape == self.second.shape else None


def is_regrouping(first: tuple[int, ...], second: tuple[int, ...]) -> bool:
    """Whether one shape is the other with axes merged, or with axes of size 1."""
    ours, theirs = ({1, *itertools.accumulate(shape, operator.mul)} for shape in (first, second))
    return math.prod(first) == math.prod(second) and (ours <= theirs or theirs <= ours or 0 in ours)


def align(first: Item, second: Item) -> Sides:
    """Shapes that truly differ stay so. Raises Unreadable."""
    ours, theirs = first.load(), second.load()
    digits = Digits(*map(operator.add, ours.digits, theirs.digits))
    shapes = [item.shape for item in (first, second) if item.shape is not None]
    fits = len(set(shapes)) < 2 or ((first.is_loose or second.is_loose) and is_regrouping(*shapes))
    if ours.picks is None and theirs.picks is None:
        one, other = ours.array, theirs.array
        shape = other.shape if first.is_loose and (not second.is_loose or other.ndim < one.ndim) else one.shape
        return _typed(one.reshape(shape), other.reshape(shape), digits) if fits else Sides(one, other, digits)
    if not fits:
        return Sides(np.broadcast_to(0.0, shapes[0]), np.broadcast_to(0.0, shapes[1]), digits)
    if not shapes:
        if ours.array.shape != theirs.array.shape:
            raise Unreadable(f"{first.place} and {second.place} are elided differently, and neither has its shape.")
        return _typed(ours.array, theirs.array, digits, is_sample=True)
    places = [_places(item, values, shapes[0]) for item, values in ((first, ours), (second, theirs))]
    if places[0] is not None and places[1] is not None:
        _, here, there = np.intersect1d(places[0], places[1], return_indices=True)
        return _typed(ours.array.reshape(-1)[here], theirs.array.reshape(-1)[there], digits, is_sample=True)
    one, other = (
        values.array.reshape(-1)[wanted] if own is None else values.array.reshape(-1)
        for values, own, wanted in zip((ours, theirs), places, places[::-1], strict=True)
    )
    return _typed(one, other, digits, is_sample=True)


def _places(item: Item, values: Values, other: tuple[int, ...]) -> Array | None:
    """Where a sample's elements lie in the whole tensor, in C order."""
    if values.picks is None:
        return None
    shape, rank = other if item.shape is None else item.shape, values.array.ndim
    padded = (*[1] * rank, *shape)
    merged = (math.prod(padded[: len(padded) - rank + 1]), *padded[len(padded) - rank + 1 :])
    indices = []
    for size, held, picks in zip(merged, values.array.shape, values.picks, strict=True):
        if held != size if picks is None else np.abs(picks).max(initial=0) >= size or (held > size and picks.min() < 0):
            raise Unreadable(f"{item.place} has no shape, and its values don't fit {show(shape)}. Dump it in full.")
        indices.append(np.arange(size) if picks is None else picks % size)
    return np.ravel_multi_index(np.ix_(*indices), merged).reshape(-1)


def _typed(first: Array, second: Array, digits: Digits, is_sample: bool = False) -> Sides:
    """Integers that one side has as floats are compared as integers again."""
    for floats, others in ((first, second), (second, first)):
        is_mixed = floats.dtype.kind == "f" and others.dtype.kind in "biu" and (digits.absolute or not any(digits))
        # Beyond this, a printed float has lost digits, and a saved one doesn't fit an integer.
        most = _EXACT_IN_F32 if any(digits) else 2.0**63
        is_mixed = is_mixed and int(others.max(initial=0)) < 2**63  # a larger u64 would wrap around
        if is_mixed and np.all((np.abs(floats, dtype=np.float64) < most) & (floats == np.rint(floats))):
            return Sides(first.astype(np.int64), second.astype(np.int64), Digits(), is_sample)
    return Sides(first, second, digits, is_sample)
