"""Giving a module's random ops the values that the IR's are pinned to, so that later layers can be compared."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field

from ovbisect.judge import likeness
from ovbisect.model.calls import Calls
from ovbisect.model.graph import Port
from ovbisect.model.module_run import OUTPUT, Key, Step
from ovbisect.model.probe import Unrunnable
from ovbisect.model.stored import Stored
from ovbisect.original.following import Followed
from ovbisect.original.ir_side import IrSide

# OpenVINO folds these into the bounds of a RandomUniform, if their other operand is a number.
_FOLDED = ("aten::mul", "aten::add", "aten::sub", "aten::rsub", "aten::div", "aten::mul_", "aten::add_", "aten::sub_")
_MOST_SWAPS = 16


@dataclass(frozen=True)
class Draws:
    """The IR's tensor for each of the module's random results. The keys are those of a first call."""

    ports: Mapping[Key, Port] = field(default_factory=dict)
    unsure: frozenset[Port] = frozenset()
    """Those that may be another step's. A difference right after one of them proves nothing."""
    is_complete: bool = True
    """Whether every random step has one."""

    def pairs(self, calls: int) -> dict[Key, Port]:
        return {key._replace(call=call): port for call in range(calls) for key, port in self.ports.items()}

    def values(self, ir: IrSide, calls: Calls) -> tuple[tuple[Key, Stored], ...]:
        """Returns the results for a run of the module on its own."""
        if not self.ports:
            return ()
        drawn = ir.interpreter.compute_calls(sorted(self.ports.values()), calls, "the IR's random values")
        if isinstance(drawn, Unrunnable):
            return ()
        return tuple((key, drawn[key.call][port]) for key, port in self.pairs(len(calls)).items())


def pair_draws(followed: Followed) -> Draws:
    """`followed` is a run in which the module drew its own values."""
    random = [step for step in _behind_the_outputs(followed) if step.is_random and not step.key.call]
    chains = [list(_with_folded_steps(followed, step)) for step in random]
    own = followed.again(pairs=(), kept=tuple(step.key for chain in chains for step in chain))
    ends, ports, options = list(_random_results(followed)), dict[Key, Port](), dict[Key, list[Port]]()
    for chain in chains:
        for step in chain:
            fitting = [port for port in ends if _could_be(own, step, port)]
            if free := [port for port in fitting if port not in ports.values()]:
                ports[step.key], options[step.key] = free[0], fitting
                break
    unsure = {port for fitting in options.values() if len(fitting) > 1 for port in fitting}
    unsure |= {port for port in ports.values() if followed.follower.scopes.of(port.node) is None}
    return Draws(_in_the_best_order(followed, ports, options), frozenset(unsure), len(ports) == len(random))


def _behind_the_outputs(followed: Followed) -> list[Step]:
    """A module may draw a number that it uses only in training, as for dropping a layer."""
    steps = followed.run.steps
    needed = {at for at, step in enumerate(steps) if step.key.op == OUTPUT}
    for at in reversed(range(len(steps))):
        if at in needed:
            needed.update(steps[at].reads)
    return [steps[at] for at in sorted(needed)]


def _with_folded_steps(followed: Followed, step: Step) -> Iterator[Step]:
    """Yields the random step, and then those that only scale or shift its values."""
    yield step
    at = followed.places[step.key]
    readers = [each for each in followed.run.steps[at:] if at in each.reads and each.key.op != OUTPUT]
    if len(readers) == 1 and readers[0].key.op in _FOLDED and readers[0].numbers and readers[0].reads == (at,):
        yield from _with_folded_steps(followed, readers[0])


def _random_results(followed: Followed) -> Iterator[Port]:
    """Yields the IR's tensors at which its random ops end. The frontend builds a normal draw of several nodes."""
    graph, scopes, seen = followed.graph, followed.follower.scopes, set[Port]()
    for pin in sorted(followed.follower.original.pins):
        scope, pending = scopes.of(pin.node), [pin]
        is_one_node = scope is None or f"aten::{scope.op}" in _FOLDED
        while pending:
            if (port := pending.pop()) in seen or not graph.is_used(port):
                continue
            seen.add(port)
            readers = [index for index in graph.consumers.get(port, ()) if graph.nodes[index].op != "ShapeOf"]
            inner = [] if is_one_node else [index for index in readers if scopes.of(index) == scope]
            if len(inner) < len(readers) or port in graph.outputs.values():
                yield port
            pending += [each for index in inner for each in graph.ports(index)]


def _could_be(own: Followed, step: Step, port: Port) -> bool:
    """The name must fit if the IR has one. So must the mean and the spread, or a wrong distribution would be hidden."""
    scopes, tensor, drawn = own.follower.scopes, own.follower.tensors[0].get(port), own.step(step.key)
    if tensor is None or drawn is None or drawn.kept is None or tensor.shape != step.shape:
        return False
    if scopes.of(port.node) is not None and not scopes.is_named_after(port.node, step.key):
        return False
    # A Multinomial is pinned to its first class.
    is_a_choice = own.graph.nodes[port.node].op == "Multinomial"
    return is_a_choice or likeness.are_drawn_alike(drawn.kept.load(), tensor.load())


def _in_the_best_order(
    followed: Followed, ports: dict[Key, Port], options: Mapping[Key, Sequence[Port]]
) -> dict[Key, Port]:
    """Two draws of one shape change places if more of the module's steps then agree with the IR."""

    def agreeing(pairs: Mapping[Key, Port]) -> int:
        return sum(step.value is None for step in followed.with_pairs(pairs).paired)

    swaps = [(a, b) for a in ports for b in ports if a < b and ports[b] in options[a] and ports[a] in options[b]]
    most = agreeing(ports) if swaps else 0
    for first, second in swaps[:_MOST_SWAPS]:
        swapped = {**ports, first: ports[second], second: ports[first]}
        if (count := agreeing(swapped)) > most:
            ports, most = swapped, count
    return ports
