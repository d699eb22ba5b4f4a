"""What a model's graph tells about the values and sizes that an input may have."""

from collections.abc import Iterator
from typing import NamedTuple

from ovbisect.model.graph import Dimension, Graph, Node, Port

# Ops that hand on their first input's values, and those of them that keep its shape too.
_KEEPS_SHAPE = frozenset(
    {"Convert", "ConvertLike", "Identity", "FakeQuantize", "Add", "Subtract", "Multiply", "Divide"}
)
_KEEPS_VALUES = frozenset(
    {"Convert", "ConvertLike", "Identity", "Reshape", "Squeeze", "Unsqueeze", "Transpose", "Broadcast", "Tile"}
    | {"Slice", "StridedSlice", "Split", "VariadicSplit", "Gather", "Pad", "Reverse"}
)
_MERGES_VALUES = frozenset({"Concat", "Select", "Maximum", "Minimum"})
_INDEXED = ("Gather", "GatherElements", "ScatterUpdate", "ScatterElementsUpdate")
_POSITIVE_AT = {"Log": 0, "Sqrt": 0, "Divide": 1, "Mod": 1, "FloorMod": 1, "Power": 0}
_UNIT_INTERVAL = ("Asin", "Acos", "Atanh")
_LENGTHS_AT = {"LSTMSequence": 3, "GRUSequence": 2, "RNNSequence": 2, "ReverseSequence": 1}


class Uses(NamedTuple):
    rows: int | None = None
    """The size of the smallest table that the input indexes."""
    indexed: Port | None = None
    """A tensor of dynamic size that it indexes."""
    positive: bool = False
    is_length: bool = False


def uses(graph: Graph, port: Port) -> Uses:
    rows: list[int] = []
    found = Uses()
    for node, position, offset in _readers(graph, port):
        if node.op in (*_INDEXED, "GatherND", "ScatterNDUpdate") and position == 1:
            sizes = _indexed_dimensions(graph, node)
            rows += [size.least - offset for size in sizes if size.is_static]
            if not sizes or not all(size.is_static for size in sizes):
                found = found._replace(indexed=node.inputs[0])
        elif node.op.startswith("Embedding") and position == 1:
            rows += [size.least for size in (graph.tensor(node.inputs[0]).shape or ())[:1] if size.is_static]
        elif node.op == "OneHot" and position == 0 and (depth := _scalar(graph, node.inputs[1])):
            rows.append(int(depth))
        elif node.op in _UNIT_INTERVAL or _POSITIVE_AT.get(node.op) == position:
            exponent = _scalar(graph, node.inputs[1]) if node.op == "Power" else None
            found = found._replace(positive=found.positive or exponent is None or not float(exponent).is_integer())
        elif _LENGTHS_AT.get(node.op) == position:
            found = found._replace(is_length=True)
    return found._replace(rows=max(1, min(rows)) if rows else None)


def required_sizes(graph: Graph, port: Port) -> dict[int, int]:
    """The sizes that weights fix, by axis, for an input that leaves them dynamic. Axes may be negative."""
    found: dict[int, int] = {}
    pending, seen = [port], {port}
    while pending:
        source = pending.pop()
        for index in graph.consumers[source]:
            node = graph.nodes[index]
            weights = graph.tensor(node.inputs[-1]).shape
            if node.op in _KEEPS_SHAPE and Port(index) not in seen and len(seen) < 8:
                seen.add(Port(index))
                pending.append(Port(index))
            elif node.inputs[0] != source or not weights or not all(size.is_static for size in weights):
                continue
            elif node.op == "Convolution":
                found[1] = weights[1].least
            elif node.op == "GroupConvolution":
                found[1] = weights[0].least * weights[2].least
            elif node.op == "MatMul" and not node.attributes["transpose_a"]:
                found[-1] = weights[-1 if node.attributes["transpose_b"] or len(weights) == 1 else -2].least
    return found


def _readers(graph: Graph, port: Port) -> Iterator[tuple[Node, int, int]]:
    """Each node that reads the input's values, at which position, and the constant added on the way."""
    pending, seen = [(port, 0)], {port}
    is_integer = graph.tensor(port).element[0] in "iu"
    while pending:
        source, offset = pending.pop()
        for index in graph.consumers[source]:
            node = graph.nodes[index]
            position = node.inputs.index(source)
            yield node, position, offset
            added = _scalar(graph, node.inputs[1 - position]) if node.op == "Add" and is_integer else None
            # PyTorch's frontend wraps negative indices with Add and Select; only the Select passes them on.
            if added is not None and any(graph.nodes[c].op == "Select" for c in graph.consumers[Port(index)]):
                continue
            if node.op in _MERGES_VALUES or (node.op in _KEEPS_VALUES and position == 0) or added is not None:
                fresh = [p for p in graph.ports(index) if p not in seen]
                seen.update(fresh)
                pending += [(p, offset + max(int(added or 0), 0)) for p in fresh]


def _indexed_dimensions(graph: Graph, node: Node) -> tuple[Dimension, ...]:
    shape = graph.tensor(node.inputs[0]).shape or ()
    if node.op in ("GatherND", "ScatterNDUpdate"):
        depth, first = (graph.tensor(node.inputs[1]).shape or ())[-1:], node.attributes.get("batch_dims", 0)
        return shape[first : first + depth[0].least] if depth else ()
    axis = node.attributes["axis"] if "axis" in node.attributes else _scalar(graph, node.inputs[-1])
    return (shape[int(axis)],) if shape and axis is not None else ()


def _scalar(graph: Graph, port: Port) -> float | None:
    node = graph.nodes[port.node]
    if node.op in ("Convert", "ConvertLike", "Reshape", "Squeeze", "Unsqueeze"):
        return _scalar(graph, node.inputs[0])
    if node.value is None or node.value.path is not None or node.value.load().size != 1:
        return None
    return float(node.value.load().item())
