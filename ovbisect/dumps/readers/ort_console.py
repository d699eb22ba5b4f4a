"""What onnxruntime's DUMP_TENSOR and DUMP_CPU_TENSOR print: a name, perhaps a shape, and a grid."""

import re
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

from ovbisect.dumps.readers.ort_grid import BLOCK, read_shaped, read_unshaped, starts_grid
from ovbisect.dumps.record import Dump, Hints, Item, Name
from ovbisect.dumps.text import Log, Spill, sizes

MARK = re.compile(r"^Shape:\{")
HINT = "It is in no format that ovbisect reads; docs/dumps.md lists them."
_SHAPE = re.compile(r"Shape:\{(.*)\}")
_NO_NAME = re.compile(r"Thread ID:|OrtMemoryInfo:|$")


def read(path: Path, files: Sequence[Path], hints: Hints) -> Dump:
    """Names repeat, and each time is taken for another call."""
    log, spill, items, seen, name = Log(path), Spill(), list[Item](), Counter[str](), ""
    while log.line is not None:
        place, match = log.place, _SHAPE.fullmatch(log.line)
        if not match and not starts_grid(log.line):
            line = log.advance()
            name = name if _NO_NAME.match(line) else line
            continue
        shape = sizes(match[1].split(","), place) if match else None
        if match:
            log.advance()
            log.skip(_NO_NAME.match)
        blocks = bool(BLOCK.fullmatch(log.line or ""))
        if grid := read_unshaped(log) if shape is None else read_shaped(log, shape):
            shape = grid.array.shape if shape is None and not any(grid.edges) else shape
            title, name = name or "unnamed", ""
            load = grid.loader(spill, shape, blocks)
            items.append(Item((Name(title),), place, load, shape, call=seen[title], is_loose=not match))
            seen[title] += 1
    return Dump(path, "onnxruntime's DUMP_TENSOR", items)
