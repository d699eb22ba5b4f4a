"""Repairs: identities that no pass sees through, and nodes that stay in f32."""

import functools
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
import openvino as ov

from ovbisect.model.probe import Barrier
from ovbisect.runtimes.workers.openvino_names import ops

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
    for key, mark in _marks().items():
        node.set_rt_info(mark, key)


def is_kept_in_f32(node: Any) -> bool:
    return any(key in node.get_rt_info() for key in _marks())


@functools.cache
def _marks() -> dict[str, Any]:
    """Python can set this mark only as text, which plugins ignore until the IR's reader has made an object of it."""
    x = ops.parameter([1], np.float32)
    marked = ops.relu(x)
    marked.get_rt_info()["precise_0"] = ""
    with tempfile.TemporaryDirectory() as folder:
        ov.save_model(ov.Model([marked], [x]), path := Path(folder, "marked.xml"))
        model = ov.Core().read_model(path.read_bytes())
    return dict(model.get_ordered_ops()[1].get_rt_info().items())
