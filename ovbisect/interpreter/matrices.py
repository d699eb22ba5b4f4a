"""Matrix products and attention."""

from collections.abc import Callable

import numpy as np

from ovbisect.interpreter.elementwise import add_absorbing
from ovbisect.interpreter.normalisation import softmax_along
from ovbisect.interpreter.registry import ANY, ANY_NUMBER, Flow, Rounds, Unsupported, define, shrinkage
from ovbisect.model import elements
from ovbisect.model.graph import Node
from ovbisect.numerics.rounding import Array

_EXACT_IN_FLOAT = 2.0**53

# An attribute of ours: the last query, and not the first, lines up with a causal mask's corner.
CAUSAL_FROM_THE_END = "causal_from_the_end"


def product(a: Array, b: Array) -> Array:
    """`a @ b`. NumPy has no fast integer product, so floats stand in where they are exact."""
    if a.dtype.kind == "f" and a.size and a.ndim > b.ndim == 2:  # one pass over the weights, not one for each batch
        return (a.reshape(-1, a.shape[-1]) @ b).reshape(*a.shape[:-1], b.shape[1])
    if a.dtype.kind == "f" or not a.size or not b.size:
        return a @ b
    wide_a, wide_b = a.astype(np.float64), b.astype(np.float64)
    if np.abs(wide_a).max() * np.abs(wide_b).max() * a.shape[-1] < _EXACT_IN_FLOAT:
        return np.asarray(wide_a @ wide_b).astype(np.int64)
    return a @ b


def _operands(node: Node, a: Array, b: Array) -> tuple[Array, Array]:
    return (
        a.swapaxes(-1, -2) if node.attributes["transpose_a"] and a.ndim > 1 else a,
        b.swapaxes(-1, -2) if node.attributes["transpose_b"] and b.ndim > 1 else b,
    )


@define(
    "MatMul-1",
    flow=Flow.BILINEAR,
    rounds=Rounds.SUM,
    attributes={"transpose_a": ANY, "transpose_b": ANY},
    terms=lambda node, inputs, result: _operands(node, *inputs)[0].shape[-1],
    sums_in_f32=True,
)
def mat_mul(node: Node, a: Array, b: Array) -> Array:
    return product(*_operands(node, a, b))


@define(
    "Einsum-7", flow=Flow.MIXES, rounds=Rounds.SUM, attributes={"equation": ANY}, inputs=ANY_NUMBER, terms=shrinkage
)
def einsum(node: Node, *operands: Array) -> Array:
    equation = node.attributes["equation"].replace(" ", "")
    sources, arrow, result = equation.partition("->")
    if not arrow or "..." in result or "..." not in sources:
        return np.einsum(equation, *operands, optimize=len(operands) > 1)
    # An ellipsis that the result lacks is summed over, as NumPy won't do by itself.
    kept = np.einsum(f"{equation}...", *operands, optimize=len(operands) > 1)
    return kept.sum(tuple(range(len(result), kept.ndim)))


@define(
    "ScaledDotProductAttention-13",
    flow=Flow.MIXES,
    rounds=Rounds.SUM,
    attributes={"causal": ANY, CAUSAL_FROM_THE_END: ANY},
    types=elements.WIDE_FLOATS,
    terms=lambda node, inputs, result: inputs[1].shape[-2] + inputs[1].shape[-1],
    sums_in_f32=True,
    rounds_inside=True,
)
def attention(
    node: Node,
    query: Array,
    key: Array,
    value: Array,
    mask: Array | None = None,
    scale: Array | None = None,
    sink: Array | None = None,
    *,
    shake: Callable[[Array], Array] = lambda values: values,
) -> Array:
    if key.dtype.kind != "f" or value.dtype.kind != "f":
        raise Unsupported("the specification leaves the meaning of quantised keys and values to the plugin")
    scores = query @ shake(key).swapaxes(-1, -2)
    scores *= query.shape[-1] ** -0.5 if scale is None else scale.item()
    scores = shake(scores)
    if node.attributes["causal"]:
        queries, keys = scores.shape[-2:]
        mask = np.tri(queries, keys, keys - queries if node.attributes.get(CAUSAL_FROM_THE_END) else 0, dtype=bool)
    if mask is not None:
        is_boolean = mask.dtype.kind == "b"
        scores = np.where(mask, scores, -np.inf) if is_boolean else add_absorbing(scores, mask, node.outputs[0].element)
    if sink is None:
        return shake(softmax_along(shake(scores), -1)) @ value
    # The sink is one more score in each row, with no value.
    with_sink = np.concatenate([scores, np.broadcast_to(sink, (*scores.shape[:-1], 1))], -1)
    return shake(softmax_along(shake(with_sink), -1))[..., :-1] @ value
