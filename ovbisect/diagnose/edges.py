"""Changes on a minimal case's edges that may heal it: an identity that a pattern doesn't match, or a tap."""

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple, TypeVar

from ovbisect.diagnose.lab import Lab
from ovbisect.model import elements
from ovbisect.model.graph import STATE_OPS, Graph, Port
from ovbisect.model.naming import names_of
from ovbisect.model.probe import ROUNDING, Barrier, Changes
from ovbisect.runtimes.variation import Variation
from ovbisect.search import Outcome, minimise
from ovbisect.words import listed

Edge = TypeVar("Edge", Barrier, Port)
# In order of how many patterns they broke when tried.
_IDENTITIES = ("Select", "Maximum")
_MOST_TRIED_ALONE = 16
_NO_SETTING = Variation()


def _edges(lab: Lab) -> list[tuple[int, int]]:
    """Returns the inputs of the case's nodes. Patterns span the inner edges, so those come first."""
    graph, inside = lab.minimal.target.graph, lab.minimal.nodes
    inner: list[tuple[int, int]] = []
    outer: list[tuple[int, int]] = []
    for index in inside:
        for position, port in enumerate(graph.nodes[index].inputs):
            if port.node not in graph.constant_nodes and graph.tensor(port).element in elements.CARRIED:
                (inner if port.node in inside else outer).append((index, position))
    return [*inner, *outer]


def healing_barriers(lab: Lab) -> Iterator[Variation]:
    graph = lab.minimal.target.graph
    for op in _IDENTITIES:
        candidates = [Barrier(index, position, op) for index, position in _edges(lab)]
        for found in _healing(lab, candidates, lambda some: Changes(barriers=some), f"a {op}"):
            places = listed(names_of(graph.layers(barrier.node for barrier in found)))
            yield Variation(changes=Changes(barriers=found), description=f"an identity {op} before {places}")


class OmittedRounding(NamedTuple):
    """Tensors that the model declares in 16 bits, and that the device passes on with more."""

    tensors: tuple[Port, ...]
    remedy: Variation


def omitted_rounding(lab: Lab) -> OmittedRounding | None:
    """Shown by the case being right once the rounding is spelled out, and not with a mere identity in its place."""
    graph, record = lab.minimal.target.graph, lab.minimal.trial.record
    candidates = []
    for index, position in _edges(lab) if lab.minimal.nodes else _edges_after_casts(graph):
        if graph.is_rounded_to_16_bits(graph.nodes[index].inputs[position]):
            candidates.append(Barrier(index, position, ROUNDING))
    # The rounding is spelled out in f32, which a 16-bit device must be told to compute in.
    setting = _NO_SETTING if record is None or record.precision == "f32" else lab.minimal.target.in_f32
    found = next(_healing(lab, candidates, lambda some: Changes(barriers=some), "a rounding", setting), None)
    if found is None:
        return None
    identities = Changes(barriers=tuple(each._replace(op=_IDENTITIES[0]) for each in found))
    if lab.attempt(Variation(setting.properties, changes=identities), "an identity in that place").heals:
        return None
    words = f"an explicit rounding before {listed(names_of(graph.layers(each.node for each in found)))}"
    if setting.properties:
        words += f", compiled with {setting.words}"
    tensors = tuple(dict.fromkeys(graph.nodes[each.node].inputs[each.position] for each in found))
    return OmittedRounding(tensors, Variation(setting.properties, changes=Changes(barriers=found), description=words))


def _edges_after_casts(graph: Graph) -> list[tuple[int, int]]:
    """For a loss, which has no layers yet. Each try compiles the whole model, so a model full of casts gets none."""
    found = []
    for index, node in enumerate(graph.nodes):
        for position, port in enumerate(node.inputs):
            if graph.nodes[port.node].op == "Convert" and graph.is_rounded_to_16_bits(port):
                found.append((index, position))
    return found if len(found) <= _MOST_TRIED_ALONE else []


def healing_taps(lab: Lab) -> Iterator[Variation]:
    graph, probe, candidates = lab.minimal.target.graph, lab.minimal.case.probe, []
    for index in lab.minimal.nodes:
        if index in graph.constant_nodes or graph.nodes[index].op in STATE_OPS:
            continue
        for port in graph.ports(index):
            if port not in probe.outputs and graph.consumers[port] and graph.tensor(port).element in elements.CARRIED:
                candidates.append(port)
    for found in _healing(lab, candidates, lambda some: Changes(extras=some), "a tap"):
        places = listed(names_of(graph.layers(port.node for port in found)))
        outputs = "an extra output" if len(found) == 1 else "extra outputs"
        yield Variation(changes=Changes(extras=found), description=f"{outputs} at {places}")


def _healing(
    lab: Lab,
    candidates: Sequence[Edge],
    changes: Callable[[tuple[Edge, ...]], Changes],
    what: str,
    setting: Variation = _NO_SETTING,
) -> Iterator[tuple[Edge, ...]]:
    """Each one that heals alone; failing that, a smallest set."""

    def heals(some: tuple[Edge, ...]) -> bool:
        where = "one edge" if len(some) == 1 else f"{len(some)} edges"
        return lab.attempt(Variation(setting.properties, changes=changes(some)), f"{what} on {where}").heals

    found = False
    for candidate in candidates[:_MOST_TRIED_ALONE]:
        if heals((candidate,)):
            found = True
            yield (candidate,)
    if not found and len(candidates) > 1 and heals(tuple(candidates)):
        yield minimise(candidates, lambda some: Outcome.BAD if heals(some) else Outcome.GOOD)
