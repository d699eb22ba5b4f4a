"""Inputs that look wrong, as far as the graph tells. A model can compute them rightly and still give nonsense."""

from collections.abc import Iterator, Sequence

import numpy as np

from ovbisect.capture.calls import inputs_of
from ovbisect.capture.reading import Call, Capture
from ovbisect.model.graph import Graph, Port
from ovbisect.model.inputs.ranges import raw_range
from ovbisect.model.inputs.uses import readings, uses
from ovbisect.model.paging import is_paged
from ovbisect.numerics.rounding import Array
from ovbisect.results import Note

_BYTE, _BRIGHT = 255, 32
_CHANNELS, _LEAST_SIDE = (1, 3, 4), 8
_POSITIONS = ("position_ids", "cache_position")
_MASK = "attention_mask"


def notes_on_inputs(capture: Capture, graph: Graph, calls: Sequence[Call]) -> list[Note]:
    """One for each input and each kind of oddity, from the first call that has it."""
    found: dict[tuple[str, str], Note] = {}
    for call in calls:
        tensors = inputs_of(capture, graph, call)
        arrays = {name: tensors[port].load() for name, port in graph.inputs.items()}
        feeding = [tensor.fed for tensor in call.event.inputs if tensor is not None]
        oddities = [
            each for name, fed in zip(arrays, feeding, strict=True) for each in _of_one(graph, name, arrays[name], fed)
        ]
        if arrays and not any(values.size for values in arrays.values()):
            oddities.append(("", "empty", "every input is empty. A tensor of a dynamic shape needs set_shape() first."))
        if call.event.step and not call.event.state_writes and not is_paged(graph):
            oddities += _of_the_state(arrays)
        for name, kind, text in oddities:
            found.setdefault((name, kind), Note("input", f"In call {call.event.number + 1}, {text}"))
    return list(found.values())


def _of_one(graph: Graph, name: str, values: Array, fed: str) -> Iterator[tuple[str, str, str]]:
    port = graph.inputs[name]
    if fed == "never" and graph.consumers[port]:
        yield name, "unset", f"the input {name} was never set, so the model read whatever its memory held."
    elif values.dtype.kind == "f" and (count := int(np.isnan(values).sum())):
        yield name, "NaN", f"the input {name} holds {count:,} NaN."
    elif values.dtype.kind == "f" and values.size and (text := _on_pixels(graph, port, values)):
        yield name, "pixels", f"the input {name} {text}"
    elif values.dtype.kind in "iu" and values.size and (rows := uses(graph, port).rows) is not None:
        outside = values[(values >= rows) | (values.astype(np.int64) < -rows)]
        if outside.size:
            yield name, "ids", f"the input {name} holds the id {outside.flat[0]}, and its table has {rows:,} rows."


def _on_pixels(graph: Graph, port: Port, values: Array) -> str:
    """A model that takes bytes starts by scaling them. One that starts with a convolution mostly expects about 1."""
    if values.ndim != 4 or values.min() < 0 or values.max() > _BYTE:
        return ""
    if not any(
        values.shape[axis] in _CHANNELS and min(np.delete(values.shape, [0, axis])) >= _LEAST_SIDE for axis in (1, 3)
    ):
        return ""
    if raw_range(graph, port) == (0, _BYTE):
        is_scaled = 0 < values.max() <= 1
        return "goes from 0 to 1, and the model scales it as if it went to 255." if is_scaled else ""
    starts_with_a_product = any(each.node.op.endswith(("Convolution", "MatMul")) for each in readings(graph, port))
    if values.max() < _BRIGHT or not starts_with_a_product:
        return ""
    return (
        f"goes from {values.min():.3g} to {values.max():.3g}, as raw pixels do, and the model doesn't scale it. "
        "Most such models expect values of about 1."
    )


def _of_the_state(now: dict[str, Array]) -> Iterator[tuple[str, str, str]]:
    """A language model's own inputs tell when a new text begins."""
    restarted = [name for name in _POSITIONS if name in now and now[name].size and now[name].flat[0] == 0]
    if _MASK in now and "input_ids" in now and now[_MASK].ndim == 2:  # it covers the earlier tokens too
        restarted = [_MASK] if now[_MASK].shape[-1] == now["input_ids"].shape[-1] else []
    if restarted:
        yield "", "state", f"{restarted[0]} starts a new text, but the state was never reset. Call reset_state() first."
