"""Repairs: identities that no pass sees through, and nodes that stay in f32."""

import tempfile
from pathlib import Path
from typing import Any

import openvino as ov

from ovbisect.model.paging import PAGED_ATTENTION
from ovbisect.model.probe import Barrier
from ovbisect.runtimes.workers.openvino_names import ops
from ovbisect.runtimes.workers.paged_reader import read_paged_model

# As it is set, and as newer releases read it back.
_MARKS = ("precise_0", "DisablePrecisionConversion_0")
_IDENTITIES = {
    # Both branches are x, so this holds for NaN too.
    "Select": lambda x: ops.select(ops.equal(x, x), x, x),
    "Maximum": lambda x: ops.maximum(x, x),
}


def insert(node: Any, barrier: Barrier) -> None:
    identity = _IDENTITIES[barrier.op](node.input_value(barrier.position))
    identity.set_friendly_name(f"{node.get_friendly_name()}/barrier{barrier.position}")
    node.input(barrier.position).replace_source_output(identity.output(0))


def keep_in_f32(node: Any) -> None:
    node.get_rt_info()[_MARKS[0]] = ""


def is_kept_in_f32(node: Any) -> bool:
    return any(key in node.get_rt_info() for key in _MARKS)


def with_marks_in_effect(core: Any, model: Any, folder: Path) -> Any:
    """Python can set the mark only as text, which plugins ignore until the IR's reader has made an object of it."""
    with tempfile.TemporaryDirectory(dir=folder) as scratch:
        ov.save_model(model, path := Path(scratch, "marked.xml"), compress_to_fp16=False)
        if any(op.get_type_name() == PAGED_ATTENTION for op in model.get_ops()):
            return read_paged_model(path)
        return core.read_model(path.read_bytes(), path.with_suffix(".bin").read_bytes())
