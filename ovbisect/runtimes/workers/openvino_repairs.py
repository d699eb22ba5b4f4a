"""Identities that no pass sees through, placed on an edge so that a faulty pattern no longer matches."""

from typing import Any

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
