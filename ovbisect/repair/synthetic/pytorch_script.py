"""The synthetic copy of a PyTorch reproducer, whose script builds its few ops from the arrays beside it."""

import re
from pathlib import Path

import numpy as np

from ovbisect.repair.synthetic.search import DRAWS
from ovbisect.repair.synthetic.values import Draw
from ovbisect.runtimes.engines.pytorch import PyTorch
from ovbisect.runtimes.pool import Pool

_ARRAYS = "inputs.npz"
_INPUT_PREFIX = "x"
_CALL_OF_AN_OP = re.compile(r"= torch\.ops\..*")
# A module can hand an op a learned value, such as a quantiser's scale, as a plain number.
_FLOAT = re.compile(r"(?<![\w.])\d+(\.\d+(e[-+]\d+)?|e[-+]\d+)")


def synthetic_script(pool: Pool, script: Path) -> Path | None:
    """Returns a new folder in which the script has made-up values and is still wrong, or None if no draw gives one."""
    for seed in range(DRAWS):
        copy = pool.new_folder() / script.name
        _write_copy(script, copy, Draw(seed))
        if PyTorch(pool).is_wrong_in(copy):
            return copy.parent
    return None


def _write_copy(script: Path, copy: Path, draw: Draw) -> None:
    def with_other_numbers(call: re.Match[str]) -> str:
        return _FLOAT.sub(lambda number: repr(draw.number(float(number[0]))), call[0])

    copy.write_text(_CALL_OF_AN_OP.sub(with_other_numbers, script.read_text("utf-8")), "utf-8")
    with np.load(script.with_name(_ARRAYS)) as real:
        arrays = {name: draw.array(real[name], not name.startswith(_INPUT_PREFIX), False) for name in real}
    np.savez(copy.with_name(_ARRAYS), **arrays)  # type: ignore[arg-type]
