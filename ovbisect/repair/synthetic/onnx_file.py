"""The synthetic copy of a saved ONNX model."""

from collections.abc import Container, Hashable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from ovbisect.model import elements
from ovbisect.model.onnx_schema import CODES, ELEMENTS, schema, tensor_value
from ovbisect.repair.synthetic.rule import NoSyntheticCopy, Wiring, structural_tensors
from ovbisect.repair.synthetic.values import Draw

# Exporters note paths and lines of source code in these, on a model, a node or a tensor.
_METADATA = (
    *("doc_string", "metadata_props", "producer_name", "producer_version", "model_version"),
    *("training_info", "quantization_annotation", "configuration", "device_configurations", "denotation"),
)
# The attributes in which a Constant can hold plain numbers, each with its field and its type.
_NUMBERS = {
    "value_float": ("f", "f32"),
    "value_floats": ("floats", "f32"),
    "value_int": ("i", "i64"),
    "value_ints": ("ints", "i64"),
}


def write_copy(source: Path, copy: Path, draw: Draw) -> list[bool]:
    """Writes the copy, and returns for each input whether it is read only as structure."""
    model = schema().ModelProto.FromString(source.read_bytes())
    model.ClearField("domain")
    model.DiscardUnknownFields()
    for message in _messages(model):
        for field in set(_METADATA).intersection(message.DESCRIPTOR.fields_by_name):
            message.ClearField(field)
    nodes = [message for message in _messages(model) if message.DESCRIPTOR.name == "NodeProto"]
    wirings = [Wiring(node.op_type, node.input, node.output) for node in nodes]
    wirings.append(Wiring("Result", [value.name for value in model.graph.output], ()))
    structural = structural_tensors(wirings)
    for node in nodes:
        if node.op_type == "Constant":
            _name_its_value(node)
    for message in list(_messages(model)):
        if message.DESCRIPTOR.name == "TensorProto":
            _redraw_tensor(message, draw, structural)
        elif message.DESCRIPTOR.name == "AttributeProto" and message.floats:
            real = np.array(message.floats, np.float32)
            message.floats[:] = draw.array(real, is_constant=True, is_structural=True).tolist()
    copy.write_bytes(model.SerializeToString())
    return [value.name in structural for value in model.graph.input]


def _messages(message: Any) -> Iterator[Any]:
    """Yields it and all that it holds, so subgraphs and functions too. What the caller clears is not entered."""
    yield message
    for field in message.DESCRIPTOR.fields:
        if field.message_type is None:
            continue
        held = getattr(message, field.name)
        if not hasattr(held, "DESCRIPTOR"):
            for each in held:
                yield from _messages(each)
        elif message.HasField(field.name):
            yield from _messages(held)


def _name_its_value(node: Any) -> None:
    """Gives a Constant's value the form of an initializer, whichever attribute holds it."""
    (attribute,) = node.attribute
    if attribute.name in ("value_string", "value_strings"):
        raise NoSyntheticCopy("it has a constant that is text")
    if attribute.name in _NUMBERS and not attribute.ref_attr_name:
        field, element = _NUMBERS[attribute.name]
        values = np.array(getattr(attribute, field), elements.NATIVE[element])
        attribute.ClearField(field)
        attribute.name, attribute.type = "value", attribute.TENSOR
        attribute.t.MergeFrom(schema().TensorProto(data_type=CODES[element], dims=values.shape))
        attribute.t.raw_data = values.tobytes()
    if attribute.HasField("t"):
        attribute.t.name = node.output[0]


def _redraw_tensor(tensor: Any, draw: Draw, structural: Container[Hashable]) -> None:
    element = ELEMENTS.get(tensor.data_type, "")
    is_readable = element in elements.COMPUTABLE or tensor.HasField("raw_data")
    real = tensor_value(tensor) if is_readable and not tensor.external_data else None
    if real is None:
        raise NoSyntheticCopy(f"its constant {tensor.name} can't be read")
    fields = {"name": tensor.name, "data_type": tensor.data_type, "dims": list(tensor.dims)}
    tensor.CopyFrom(schema().TensorProto(**fields, raw_data=draw.constant(real, tensor.name in structural)))
