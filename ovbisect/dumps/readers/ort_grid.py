"""The grid of values that all of onnxruntime's console dumps print.

It has a line for each row and a blank line after each matrix, and `...` where the middle of an axis is left out.
"""

import math
import re
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from ovbisect.dumps.record import Digits, Values
from ovbisect.dumps.text import Log, Spill, cut_short, untyped_numbers
from ovbisect.errors import InputError
from ovbisect.numerics.rounding import Array

BLOCK = re.compile(r"\[\d+\]:")
_DOTS = "..."
_EIGHT_DIGITS = Digits(relative=5e-8)
_STARTS_A_NUMBER = re.compile(r"-?(\d|nan|inf)")
_NEXT_TENSOR = re.compile(r"Shape: ?\{|(Input|Output) \d+ |-{11}")


class Grid(NamedTuple):
    array: Array
    edges: tuple[int, ...]
    """For each axis, how many items it keeps at each end; 0 if it keeps all."""

    def loader(self, spill: Spill, shape: tuple[int, ...] | None, blocks: bool = False) -> Callable[[], Values]:
        picks: list[Array | None] = [np.r_[:edge, -edge:0] if edge else None for edge in self.edges]
        is_whole = not any(self.edges) and (shape is None or self.array.size == math.prod(shape))
        if blocks and picks:  # their axis is never elided, but the last ones may be missing
            picks[0] = np.arange(len(self.array))
        kept = spill.keep(self.array.reshape(shape) if is_whole and shape is not None else self.array)
        digits = _EIGHT_DIGITS if self.array.dtype.kind == "f" else Digits()
        return lambda: Values(kept(), None if is_whole else picks, digits)


def row_of(line: str) -> Grid | None:
    if not _STARTS_A_NUMBER.match(line):
        return None
    words = [word.strip() for word in line.split(",")]
    edge = words.index(_DOTS) if _DOTS in words else 0
    values = untyped_numbers(words[:edge] + words[edge + 1 :] if edge else words)
    return None if values is None or (edge and values.size != 2 * edge) else Grid(values, (edge,))


def starts_grid(line: str | None) -> bool:
    return line is not None and bool(BLOCK.fullmatch(line) or row_of(line))


def read_shaped(log: Log, shape: tuple[int, ...]) -> Grid:
    """With its shape known, a grid ends by count, and other lines may lie anywhere in it."""
    if not math.prod(shape):
        return Grid(np.zeros(shape), ())
    _skip_others(log)
    if not BLOCK.fullmatch(log.line or ""):
        return _take(log, (math.prod(shape[:-2]), *shape[-2:]) if len(shape) > 2 else shape or (1,))
    blocks, inner = list[Grid](), (1, 1, 1, *shape)[-3:]
    while BLOCK.fullmatch(log.line or "") and len(blocks) < math.prod(shape[:-3]):
        log.advance()
        blocks.append(_take(log, inner))
        log.skip(lambda line: not line)
    return _stacked(log, blocks, 0)


def _skip_others(log: Log) -> None:
    log.skip(lambda line: not (line == _DOTS or _NEXT_TENSOR.match(line) or starts_grid(line)))


def _take(log: Log, sizes: Sequence[int]) -> Grid:
    if len(sizes) == 1:
        _skip_others(log)
        row = row_of(log.line or "")
        is_short = row is None or (row.array.size != sizes[0] if not row.edges[0] else row.array.size >= sizes[0])
        if row is None or is_short or not log.is_whole_line:
            raise cut_short(log.place, f"a whole row of {sizes[0]:,} values should stand here")
        log.advance()
        return row
    parts, edge = list[Grid](), 0
    while len(parts) < (2 * edge or sizes[0]):
        _skip_others(log)
        if log.line == _DOTS and not edge and 0 < 2 * len(parts) < sizes[0]:
            edge = len(parts)
            log.advance()
        else:
            parts.append(_take(log, sizes[1:]))
    return _stacked(log, parts, edge)


def read_unshaped(log: Log) -> Grid | None:
    """Blank lines alone tell the shape. None if it was only a stray number in the log."""
    if not BLOCK.fullmatch(log.line or ""):
        grid = _matrices(log)
        while grid and grid.array.ndim > 1 and len(grid.array) == 1:
            grid = Grid(grid.array[0], grid.edges[1:])
        return grid
    blocks = []
    while BLOCK.fullmatch(log.line or ""):
        log.advance()
        if (block := _matrices(log)) is None:
            raise cut_short(log.place, "a block of values should stand here")
        blocks.append(block)
        log.skip(lambda line: not line)
    return _stacked(log, blocks, 0)


def _matrices(log: Log) -> Grid | None:
    matrices, edge = list[Grid](), 0
    while log.line == _DOTS or row_of(log.line or ""):
        if log.line == _DOTS:
            edge = len(matrices)
            log.advance()
            log.skip(lambda line: not line)
        elif matrix := _matrix(log):
            matrices.append(matrix)
        else:
            break
    return _stacked(log, matrices, edge) if matrices else None


def _matrix(log: Log) -> Grid | None:
    rows, edge = list[Grid](), 0
    while log.line:
        if row := row_of(log.line):
            rows.append(row)
        elif log.line == _DOTS:
            edge = len(rows)
        elif [each.array.size for each in rows] == [1]:
            return None
        log.advance()
    if log.line is None and [each.array.size for each in rows] != [1]:
        raise cut_short(log.place, "the blank line that ends a tensor is missing")
    return None if log.line is None or log.advance() else _stacked(log, rows, edge)


def _stacked(log: Log, parts: Sequence[Grid], edge: int) -> Grid:
    if len({(part.array.shape, part.edges) for part in parts}) > 1 or (edge and len(parts) != 2 * edge):
        raise InputError(f"{log.place}: the tensor that ends here has rows or matrices of unequal size. Dump it again.")
    return Grid(np.stack([part.array for part in parts]), (edge, *parts[0].edges))
