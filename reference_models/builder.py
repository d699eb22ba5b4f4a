"""A short way to write small ONNX models."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

from ovbisect.numerics.rounding import Array


class Builder:
    """Node `name` writes the tensor `name_out`. An operand that is not a tensor's name becomes a constant."""

    def __init__(self, seed: int = 0, opset: int = 17) -> None:
        self.random = np.random.default_rng(seed)
        self.inputs: dict[str, Array] = {}
        self.nodes: list[onnx.NodeProto] = []
        self.constants: list[onnx.TensorProto] = []
        self._declared: list[onnx.ValueInfoProto] = []
        self._opset = opset

    def normal(self, *shape: int, scale: float = 1.0) -> Array:
        return np.asarray(scale * self.random.standard_normal(shape), np.float32)

    def input(self, name: str, values: Array, shape: Sequence[int | str | None] | None = None) -> str:
        """`values` are the model's sample inputs; `shape` may declare dynamic dimensions."""
        self.inputs[name] = values
        element = helper.np_dtype_to_tensor_dtype(values.dtype)
        self._declared.append(helper.make_tensor_value_info(name, element, values.shape if shape is None else shape))
        return name

    def op(self, op: str, name: str, *operands: Any, **attributes: Any) -> str:
        return self.multi(op, name, 1, *operands, **attributes)[0]

    def multi(self, op: str, name: str, count: int, *operands: Any, **attributes: Any) -> list[str]:
        inputs = [x if isinstance(x, str) else self._constant(f"{name}_const{at}", x) for at, x in enumerate(operands)]
        outputs = [f"{name}_out{at or ''}" for at in range(count)]
        self.nodes.append(helper.make_node(op, inputs, outputs, name, **attributes))
        return outputs

    def model(self, *outputs: str) -> onnx.ModelProto:
        graph = helper.make_graph(self.nodes, "model", self._declared, [], self.constants)
        model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", self._opset)], ir_version=8)
        inferred = {
            value.name: value for value in (*onnx.shape_inference.infer_shapes(model).graph.value_info, *graph.input)
        }
        model.graph.output.extend(inferred[name] for name in outputs)
        return model

    def _constant(self, name: str, value: Any) -> str:
        array = np.asarray(value)
        is_plain_float = array.dtype == np.float64 and not isinstance(value, np.ndarray | np.generic)
        self.constants.append(numpy_helper.from_array(array.astype(np.float32) if is_plain_float else array, name))
        return name
