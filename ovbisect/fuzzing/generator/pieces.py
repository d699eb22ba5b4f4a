"""Pieces of the user's own model, as steps."""

import functools
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from ovbisect.fuzzing.case import Case
from ovbisect.fuzzing.generator import quantised, single_ops
from ovbisect.fuzzing.generator.maker import STEPS, Maker, Step
from ovbisect.interpreter.program import Value, require
from ovbisect.model.graph import Node, Port

PIECE = "piece_"
MOST_ELEMENTS = 2**19
_ARITHMETIC = ("Add", "Subtract", "Multiply", "Divide", "Maximum", "Minimum")
_CHANGE = 0.12


def steps_with_pieces(folder: Path | None) -> Mapping[str, Step]:
    """The usual steps, and one for each file in the folder."""
    found = dict(STEPS)
    for path in sorted(folder.iterdir()) if folder else ():
        found[path.stem] = Step(functools.partial(_varied, path), (1,), is_pattern=True, is_essential=True)
    return found


def write_piece(folder: Path, number: int, case: Case) -> None:
    (folder / f"{PIECE}{number}.json").write_text(json.dumps(case.to_json()))


@functools.lru_cache(maxsize=64)
def _read(path: Path) -> Case:
    return Case.from_json(json.loads(path.read_text()))


def _varied(path: Path, m: Maker, unused: Value) -> Value:
    """The piece on its own inputs, with a few things changed."""
    piece, made = _read(path), dict[Port, Value]()
    graph = piece.graph
    require(all(values.size for values in piece.calls[0].values()))
    # A real model has larger tensors than a generated one, and masks of any size.
    m.program.most_elements, m.program.largest = 8 * MOST_ELEMENTS, float("inf")
    for index, node in enumerate(graph.nodes):
        if node.op == "Parameter":
            results = [_input(m, m.program.input(piece.calls[0][Port(index)]))]
        elif node.op == "Constant":
            results = [m.program.constant(graph.constant(index), node.outputs[0].element)]
        else:
            results = _node(m, node, [made[port] for port in node.inputs], index in graph.constant_nodes)
        made.update(zip(graph.ports(index), results, strict=True))
    result = made[next(iter(graph.outputs.values()))]
    require(np.isfinite(result.array).all())
    return result


def _input(m: Maker, x: Value) -> Value:
    is_ordinary = x.element == "f32" and x.rank and np.isfinite(x.array).all()
    if not is_ordinary or not m.chance(2 * _CHANGE):
        return x
    changed = m.step(x, single_ops.with_constant, single_ops.unary, single_ops.transpose, quantised.quantiser)
    return changed if changed.shape == x.shape else x


def _node(m: Maker, node: Node, operands: list[Value], is_constant: bool) -> list[Value]:
    attributes: dict[str, Any] = dict(node.attributes)
    if not is_constant and node.op in _ARITHMETIC and operands[0].element == "f32" and m.chance(2 * _CHANGE):
        smaller = min((0, 1), key=lambda at: operands[at].array.size)
        operands[smaller] = m.given(m.away_from_zero(m.broadcastable(operands[1 - smaller])))
    if not is_constant and "keep_dims" in attributes and m.chance(_CHANGE):
        attributes["keep_dims"] = not attributes["keep_dims"]
    if not is_constant and "axis" in attributes and m.chance(_CHANGE):
        attributes["axis"] = m.axis(operands[0]) % operands[0].rank
    if node.op == "Transpose" and m.chance(_CHANGE):
        operands[1] = m.program.constant(m.order(operands[0].rank))
    types = [tensor.element for tensor in node.outputs]
    results = m.program.add(f"{node.op}-{node.version}", operands, types, attributes)
    if not is_constant and m.chance(_CHANGE / 2):
        m.program.extra_outputs.append(results[0])
    return results
