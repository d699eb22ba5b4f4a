"""The GPU plugin's memory layouts, such as bfyx and b_fs_yx_fsv16. A name spells the order, slowest first."""

import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

import numpy as np

from ovbisect.errors import InputError
from ovbisect.numerics.rounding import Array

AXES = "gbfvuwzyx"
"""In logical order."""
Pads = Mapping[str, tuple[int, int]]
"""For an axis, how many elements lie before the tensor and how many after it."""
_PART = re.compile(r"([bf])sv([1-9]\d{0,2})|([bf])s|([gbfvuwzyx]+)")
_AS_DATA = str.maketrans("oi", "bf")


class _Run(NamedTuple):
    """An axis of the memory: a whole logical axis, the index of a block of one, or the place inside that block."""

    axis: str
    block: int = 1
    is_inner: bool = False


@dataclass(frozen=True)
class Layout:
    name: str
    pads: Pads = field(default_factory=dict)

    @cached_property
    def _runs(self) -> list[_Run] | None:
        # Blocked layouts of weights have special cases, and plain ones have none.
        name = self.name if "_" in self.name else self.name.translate(_AS_DATA)
        parts = [_PART.fullmatch(part) for part in name.split("_")]
        blocks = {part[1]: int(part[2]) for part in parts if part and part[1]}
        runs = []
        for part in parts:
            if part is None or (part[3] and part[3] not in blocks):
                return None
            axis = part[1] or part[3]
            runs += [_Run(axis, blocks[axis], bool(part[1]))] if axis else [_Run(letter) for letter in part[4]]
        outer = [run.axis for run in runs if not run.is_inner]
        is_whole = len(set(runs)) == len(runs) and len(set(outer)) == len(outer) and {"b", "f"} <= set(outer)
        is_paired = all(_Run(axis, size) in runs for axis, size in blocks.items())
        return runs if is_whole and is_paired and not (blocks and "g" in outer) else None

    @property
    def is_known(self) -> bool:
        return self._runs is not None

    @property
    def axes(self) -> str:
        """Those that it has, in logical order."""
        return "".join(axis for axis in AXES if any(run.axis == axis for run in self._runs or ()))

    def _extents(self, shape: Sequence[int]) -> list[int]:
        sizes = {axis: size + sum(self.pads.get(axis, ())) for axis, size in zip(self.axes, shape, strict=True)}
        return [run.block if run.is_inner else -(-sizes[run.axis] // run.block) for run in self._runs or ()]

    def count(self, shape: Sequence[int]) -> int:
        """How many elements the memory has, with its padding and the unused ends of its blocks."""
        return math.prod(self._extents(shape))

    def offset(self, shape: Sequence[int], index: Sequence[int]) -> int:
        places = {axis: at + self.pads.get(axis, (0, 0))[0] for axis, at in zip(self.axes, index, strict=True)}
        offset = 0
        for run, extent in zip(self._runs or (), self._extents(shape), strict=True):
            offset = offset * extent + divmod(places[run.axis], run.block)[run.is_inner]
        return offset

    def unblocked(self, memory: Array, shape: Sequence[int]) -> Array:
        """The tensor in C order over its logical axes."""
        runs, extents = self._runs or [], self._extents(shape)
        order = sorted(range(len(runs)), key=lambda at: (AXES.index(runs[at].axis), runs[at].is_inner))
        merged = [math.prod(e for run, e in zip(runs, extents, strict=True) if run.axis == axis) for axis in self.axes]
        starts = (self.pads.get(axis, (0, 0))[0] for axis in self.axes)
        inside = tuple(slice(start, start + size) for start, size in zip(starts, shape, strict=True))
        return np.ascontiguousarray(memory.reshape(extents).transpose(order).reshape(merged)[inside])


def parse_pads(given: Sequence[str]) -> dict[str, Pads]:
    """Each is NAME=y:0:4,x:1:1."""
    found: dict[str, Pads] = {}
    for text in given:
        name, _, axes = text.rpartition("=")
        parts = [re.fullmatch(rf"\s*([{AXES}]):(\d{{1,9}}):(\d{{1,9}})\s*", part) for part in axes.split(",")]
        if not name or not all(parts):
            raise InputError(f"--pad {text} is not understood. Write NAME=AXIS:BEFORE:AFTER, as in conv=y:0:4,x:1:1.")
        found[name] = {part[1]: (int(part[2]), int(part[3])) for part in parts if part}
    return found
