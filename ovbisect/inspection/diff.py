"""Two graphs by structure. Exports and plugins rename nodes freely, so a name is only the last resort."""

from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass

from ovbisect.inspection.view import Box, View

# The same thing under the names of different stages and plugins.
_SYNONYMS = {"input": "parameter", "output": "result"}


@dataclass(frozen=True)
class Difference:
    kind: str
    """removed, added or changed."""
    name: str
    op: str
    text: str = ""


@dataclass(frozen=True)
class Diff:
    first: str
    second: str
    same: int
    ops: dict[str, tuple[int, int]]
    """The counts of each op that the two don't have equally many of."""
    differences: tuple[Difference, ...]


def diff(first: View, second: View) -> Diff:
    pairs, differences = _pairs(first, second), []
    for at, node in enumerate(first.nodes):
        if at not in pairs:
            differences.append(Difference("removed", node.name, node.op))
        elif text := _changes(node, second.nodes[pairs[at]], pairs, first.stage == second.stage):
            differences.append(Difference("changed", node.name, node.op, text))
    same, taken = len(first.nodes) - len(differences), set(pairs.values())
    differences += [Difference("added", n.name, n.op) for at, n in enumerate(second.nodes) if at not in taken]
    ours, theirs = (Counter(node.op for node in view.nodes) for view in (first, second))
    ops = {op: (ours[op], theirs[op]) for op in sorted({*ours, *theirs}) if ours[op] != theirs[op]}
    return Diff(first.title, second.title, same, ops, tuple(differences))


def _op(node: Box) -> str:
    return _SYNONYMS.get(node.op.lower(), node.op.lower())


def _changes(ours: Box, theirs: Box, pairs: dict[int, int], is_same_stage: bool) -> str:
    """Two stages spell attributes and constants differently, so only ops and wiring are compared between them."""
    found = {"op": (ours.op, theirs.op)} if _op(ours) != _op(theirs) else {}
    if is_same_stage:
        keys = dict.fromkeys((*ours.attributes, *theirs.attributes))
        found |= {key: (ours.attributes.get(key, "-"), theirs.attributes.get(key, "-")) for key in keys}
        found["outputs"] = " ".join(ours.outputs), " ".join(theirs.outputs)
        found["constants"] = " ".join(ours.constants), " ".join(theirs.constants)
    texts = [f"{key}: {a or '-'} -> {b or '-'}" for key, (a, b) in found.items() if a != b]
    is_rewired = [pairs.get(source) for source in ours.inputs] != list(theirs.inputs)
    return "; ".join([*texts, *["it reads other nodes"] * is_rewired])


def _pairs(first: View, second: View) -> dict[int, int]:
    """From what is surest to what is least so. Each pair then brings along its neighbours of the same op."""
    pairs: dict[int, int] = {}
    readers = [_readers(view.nodes) for view in (first, second)]
    shapes = [_shapes(view.nodes) for view in (first, second)]

    def unpaired(ours: Sequence[int], theirs: Sequence[int]) -> tuple[list[int], list[int]]:
        return [at for at in dict.fromkeys(ours) if at not in pairs], [
            at for at in dict.fromkeys(theirs) if at not in taken
        ]

    def match(
        ours: Sequence[int], theirs: Sequence[int], key: Callable[[int, int], Hashable], unique: bool
    ) -> list[int]:
        groups: dict[Hashable, tuple[list[int], list[int]]] = defaultdict(lambda: ([], []))
        for side, places in enumerate(unpaired(ours, theirs)):
            for at in places:
                groups[key(side, at)][side].append(at)
        found = [
            both for a, b in groups.values() if not unique or len(a) == len(b) == 1 for both in zip(a, b, strict=False)
        ]
        pairs.update(found)
        taken.update(b for _, b in found)
        return [a for a, _ in found]

    def node(side: int, at: int) -> Box:
        return (first, second)[side].nodes[at]

    def spread(pending: list[int]) -> None:
        for at in pending:
            sides = (first.nodes[at].inputs, second.nodes[pairs[at]].inputs), (readers[0][at], readers[1][pairs[at]])
            for ours, theirs in sides:
                pending += match(ours, theirs, lambda s, i: (_op(node(s, i)), node(s, i).name), unique=True)
                pending += match(ours, theirs, lambda s, i: _op(node(s, i)), unique=True)

    taken: set[int] = set()
    everything = range(len(first.nodes)), range(len(second.nodes))
    surest = match(*everything, lambda s, i: (shapes[s][i], node(s, i).name), unique=True)
    surest += match(*everything, lambda s, i: shapes[s][i], unique=True)
    if "executed" in (first.stage, second.stage):  # a kernel is known by the layers that it computes
        surest += match(*everything, lambda s, i: node(s, i).layers[-1:] or (s, i), unique=True)
    spread(surest)
    spread(match(*everything, lambda s, i: (_op(node(s, i)), node(s, i).name), unique=True))
    spread(match(*everything, lambda s, i: shapes[s][i], unique=False))
    spread(match(*everything, lambda s, i: node(s, i).name, unique=True))
    return pairs


def _readers(nodes: Sequence[Box]) -> list[list[int]]:
    found: list[list[int]] = [[] for _ in nodes]
    for at, node in enumerate(nodes):
        for source in node.inputs:
            found[source].append(at)
    return found


def _shapes(nodes: Sequence[Box]) -> list[int]:
    """For each node, a hash of all that lies before it and of all that lies after it, without names."""
    before, after, readers = [0] * len(nodes), [0] * len(nodes), _readers(nodes)
    for at, node in enumerate(nodes):
        before[at] = hash((_op(node), node.constants, *(before[source] for source in node.inputs)))
    for at in reversed(range(len(nodes))):
        uses = sorted((after[reader], nodes[reader].inputs.index(at)) for reader in readers[at])
        after[at] = hash((_op(nodes[at]), *uses))
    return [hash(both) for both in zip(before, after, strict=True)]
