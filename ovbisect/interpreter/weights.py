"""Big weights stay in their files, in their own type. Only the rows that an op needs are widened."""

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from ovbisect.interpreter.matrices import product
from ovbisect.interpreter.threads import for_each, slices
from ovbisect.model import elements
from ovbisect.model.graph import Node
from ovbisect.numerics.rounding import Array, widened

Compute = Callable[[Sequence[Array]], Array]
# In elements. A block stays in the cache through all the steps of its decompression.
BLOCK = 2**17
_MANY_ROWS = 128
_ROW_BY_ROW = ("Convert", "Subtract", "Multiply")


@dataclass
class Weight:
    shape: tuple[int, ...]
    rows: Callable[[slice | Array], Array]
    """Computes a part of the first axis."""

    def parts(self, most_elements: int) -> list[slice]:
        return slices(self.shape[0], most_elements // math.prod(self.shape[1:]))

    @functools.cached_property
    def whole(self) -> Array:
        whole = np.empty(self.shape, self.rows(slice(1)).dtype)
        for part in self.parts(BLOCK):
            whole[part] = self.rows(part)
        return whole


def whole(value: Array | Weight) -> Array:
    return value.whole if isinstance(value, Weight) else value


def derived(node: Node, inputs: Sequence[Array | Weight], compute: Compute | None) -> Weight | None:
    """A step of a weight's decompression, left for later; None if it mixes rows.

    Without `compute`, the step is exact arithmetic in float64.
    """
    first, declared = inputs[0], node.outputs[0].shape
    if not isinstance(first, Weight) or not declared or not all(size.is_static for size in declared):
        return None
    shape = tuple(size.least for size in declared)
    if node.op == "Reshape" and shape[0] == first.shape[0]:
        return Weight(shape, lambda which: first.rows(which).reshape(-1, *shape[1:]))
    if (
        node.op not in _ROW_BY_ROW
        or shape != first.shape
        or node.attributes.get("auto_broadcast", "").lower() == "pdpd"
    ):
        return None

    def part(value: Array | Weight, which: slice | Array) -> Array:
        if len(value.shape) < len(shape) or value.shape[0] != shape[0]:
            return whole(value)
        return value.rows(which) if isinstance(value, Weight) else value[which]

    step = compute or functools.partial(_in_place, node.op)
    return Weight(shape, lambda which: step([part(value, which) for value in inputs]))


def is_exact_step(node: Node, source: str) -> bool:
    """Whether float64 arithmetic is all there is to this node, whose first input has the type `source`."""
    element = node.outputs[0].element
    if element not in ("f16", "f32", "f64") or source not in elements.CARRIED:
        return False
    return node.op != "Convert" or np.can_cast(elements.CARRIED[source], elements.NATIVE[element])


def _in_place(op: str, operands: Sequence[Array]) -> Array:
    """Fresh memory would cost more than the arithmetic. Rows that can be written were made for this one reader."""
    rows = widened(operands[0])
    if op == "Convert":
        return rows
    function = np.subtract if op == "Subtract" else np.multiply
    with np.errstate(all="ignore"):
        return np.asarray(function(rows, operands[1], out=rows if rows.flags.writeable else None))


def looked_up(node: Node, inputs: Sequence[Array | Weight], compute: Compute) -> Array | None:
    """The result of a Gather in a table, which widens only the rows that it uses; None for any other node."""
    if node.op == "Gather" and isinstance(table := inputs[0], Weight) and not node.attributes.get("batch_dims"):
        ids, axis = whole(inputs[1]).astype(np.int64), whole(inputs[2])
        if axis.item() == 0 and ids.size and ids.min() >= 0 and ids.max() < table.shape[0]:
            used, places = np.unique(ids, return_inverse=True)
            return compute([table.rows(used), places.reshape(ids.shape), axis])
    return None


def is_linear_layer(node: Node, inputs: Sequence[Array | Weight]) -> bool:
    """Whether the node multiplies each row of its first input with a Weight."""
    if node.op != "MatMul" or node.attributes["transpose_a"] or not elements.is_float(node.outputs[0].element):
        return False
    x, weight = inputs
    if not isinstance(weight, Weight) or len(weight.shape) != 2:
        return False
    return x.shape[-1:] == (weight.shape[1 if node.attributes["transpose_b"] else 0],)


def linear_layer(node: Node, inputs: Sequence[Array], weight: Weight, most_bytes: float) -> list[Array]:
    """The products of several calls' inputs with one weight, which is read once for all of them."""
    flat = [widened(x).reshape(-1, x.shape[-1]) for x in inputs]
    rows = flat[0] if len(flat) == 1 else np.concatenate(flat)
    with np.errstate(all="ignore"):
        if node.attributes["transpose_b"]:
            result = np.empty((len(rows), weight.shape[0]))
            # With many rows, the BLAS would spend its time on packing them again for each small block.
            parts = weight.parts(BLOCK * (1 if len(rows) < _MANY_ROWS else 4))
            for_each(lambda part: np.matmul(rows, widened(weight.rows(part)).T, out=result[:, part]), parts)
        elif 8 * math.prod(weight.shape) <= most_bytes:
            result = product(rows, widened(weight.whole))
        else:
            result = np.asarray(sum(product(rows[:, at], widened(weight.rows(at))) for at in weight.parts(BLOCK)))
    ends = np.cumsum([len(each) for each in flat])
    by_call = np.split(result, ends[:-1])
    return [each.reshape(*x.shape[:-1], result.shape[1]) for x, each in zip(inputs, by_call, strict=True)]
