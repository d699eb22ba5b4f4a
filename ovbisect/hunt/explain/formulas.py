"""A rewrite as formulas, such as Convolution(Multiply(x, const), const)."""

from collections.abc import Mapping

from ovbisect.model.graph import Graph
from ovbisect.model.probe import cut_name
from ovbisect.model.trace import Change

_MOST_TERMS = 40


def layer_names(graph: Graph) -> dict[str, str]:
    """The user's name for whatever a pass calls a node. The frontend names some ONNX nodes after their tensors."""
    return {
        key: node.layer.name
        for node in graph.nodes
        for key in ([node.key] if node.key else [node.layer.name, *(n for t in node.outputs for n in t.names)])
    }


def formulas(graph: Graph, change: Change) -> tuple[tuple[str, ...], tuple[str, ...]]:
    """What the rewrite replaced, and what stands there now."""
    names = layer_names(graph) | {cut_name(port): graph.nodes[port.node].layer.name for port in graph.consumers}
    return _side(change, False, names), _side(change, True, names)


def _side(change: Change, is_after: bool, names: Mapping[str, str]) -> tuple[str, ...]:
    terms, other = (change.after, change.before) if is_after else (change.before, change.after)
    changed = {
        key: term
        for key, term in terms.items()
        if term.op not in ("Constant", "Parameter", "Result")
        if key not in other or other[key].op != term.op or term.name == change.node
    }
    room = _MOST_TERMS

    def spell(key: str) -> str:
        nonlocal room
        term, room = terms[key], room - 1
        if key not in changed:
            constant = "new const" if is_after and key not in other else "const"
            return constant if term.op == "Constant" else names.get(term.name, f"a {term.op}")
        return f"{term.op}({', '.join(map(spell, term.inputs)) if room > 0 else '...'})"

    read = {key for term in changed.values() for key in term.inputs}
    return tuple(spell(key) for key in changed if key not in read)
