"""Small faults of seven kinds, for any node of an ONNX model. Each works at any shape."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import onnx
from onnx import numpy_helper

from reference_models.builder import Builder
from reference_models.planting import insert_after

_EPSILONS = (1e-12, 1e-6, 1e-5, 1e-3)


class Site(NamedTuple):
    """A node, with the shape of its float output."""

    model: onnx.ModelProto
    node: onnx.NodeProto
    shape: tuple[int, ...]


class Kind(NamedTuple):
    plant: Callable[[Site, np.random.Generator], onnx.ModelProto]
    """Gives a changed copy of the model."""
    fits: Callable[[Site], bool] = lambda site: True


def _followed_by(site: Site, build: Callable[[Builder], object]) -> onnx.ModelProto:
    build(b := Builder())
    return insert_after(site.model, site.node.name, b, "planted/")


def _scaled(site: Site, random: np.random.Generator) -> onnx.ModelProto:
    return _followed_by(site, lambda b: b.op("Mul", "scale", "before", 1.001))


def _is_at(b: Builder, count: str, place: int) -> str:
    return b.op("Equal", "chosen", b.op("Range", "places", 0, count, 1), place)


def _wrong_channel(site: Site, random: np.random.Generator) -> onnx.ModelProto:
    """One slice of the longest axis is lost."""
    axis = int(np.argmax(site.shape))

    def build(b: Builder) -> None:
        size = b.op("Gather", "size", b.op("Shape", "shape", "before"), axis)
        chosen = _is_at(b, size, int(random.integers(site.shape[axis])))
        b.op(
            "Where", "lose", b.op("Reshape", "along", chosen, [-1, *[1] * (len(site.shape) - axis - 1)]), 0.0, "before"
        )

    return _followed_by(site, build)


def _one_element(change: Callable[[Builder], str | float]) -> Callable[[Site, np.random.Generator], onnx.ModelProto]:
    def plant(site: Site, random: np.random.Generator) -> onnx.ModelProto:
        def build(b: Builder) -> None:
            chosen = _is_at(b, b.op("Size", "size", "before"), int(random.integers(np.prod(site.shape))))
            chosen = b.op("Reshape", "fold", chosen, b.op("Shape", "shape", "before"))
            b.op("Where", "replace", chosen, change(b), "before")

        return _followed_by(site, build)

    return plant


def _swapped_axes(site: Site, random: np.random.Generator) -> onnx.ModelProto:
    """The data lie in another order under the same shape, as after a mistaken layout."""
    order = list(range(len(site.shape)))
    first, second = random.choice([axis for axis, size in enumerate(site.shape) if size > 1], 2, replace=False)
    order[first], order[second] = order[second], order[first]

    def build(b: Builder) -> None:
        b.op("Reshape", "fold", b.op("Transpose", "swap", "before", perm=order), b.op("Shape", "shape", "before"))

    return _followed_by(site, build)


def _copy(site: Site) -> tuple[onnx.ModelProto, onnx.NodeProto]:
    changed = onnx.ModelProto.FromString(site.model.SerializeToString())
    return changed, next(node for node in changed.graph.node if node.name == site.node.name)


def _epsilon(site: Site) -> float | None:
    """That of a normalisation; or the tiny constant that one adds, where it is written out."""
    node, graph = site.node, site.model.graph
    if node.op_type in ("BatchNormalization", "LayerNormalization", "InstanceNormalization"):
        return next((each.f for each in node.attribute if each.name == "epsilon"), 1e-5)
    if node.op_type != "Add" or site.shape[-1] != 1:
        return None
    tensors = [tensor for tensor in graph.initializer if tensor.name == node.input[1]]
    tensors += [n.attribute[0].t for n in graph.node if n.op_type == "Constant" and n.output[0] == node.input[1]]
    values = [numpy_helper.to_array(tensor) for tensor in tensors]
    return next((value.item() for value in values if value.size == 1 and 0 < value.item() < 1e-4), None)


def _wrong_epsilon(site: Site, random: np.random.Generator) -> onnx.ModelProto:
    (changed, node), own = _copy(site), _epsilon(site) or 0
    epsilon = float(random.choice([each for each in _EPSILONS if not np.isclose(each, own, atol=0)]))
    if node.op_type == "Add":
        node.input[1] = "planted/epsilon"
        changed.graph.initializer.append(numpy_helper.from_array(np.array(epsilon, np.float32), node.input[1]))
    else:
        kept = [each for each in site.node.attribute if each.name != "epsilon"]
        del node.attribute[:]
        node.attribute.extend([*kept, onnx.helper.make_attribute("epsilon", epsilon)])
    return changed


def _is_padded(site: Site) -> bool:
    pads = next((each.ints for each in site.node.attribute if each.name == "pads"), [0])
    return site.node.op_type in ("Conv", "ConvTranspose") and min(pads) > 0


def _shifted_pad(site: Site, random: np.random.Generator) -> onnx.ModelProto:
    changed, node = _copy(site)
    pads = next(each.ints for each in node.attribute if each.name == "pads")
    axis = int(random.integers(len(pads) // 2))
    pads[axis] += 1
    pads[axis + len(pads) // 2] -= 1
    return changed


KINDS = {
    "a scale of 1.001": Kind(_scaled),
    "one wrong channel": Kind(_wrong_channel),
    "one wrong element": Kind(_one_element(lambda b: b.op("Add", "shift", "before", 1.0))),
    "swapped axes": Kind(_swapped_axes, lambda site: sum(size > 1 for size in site.shape) > 1),
    "a wrong epsilon": Kind(_wrong_epsilon, lambda site: _epsilon(site) is not None),
    "an off-by-one pad": Kind(_shifted_pad, _is_padded),
    "a NaN": Kind(_one_element(lambda b: float("nan"))),
}
