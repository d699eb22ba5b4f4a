"""Which of an IR's tensors is a step's result? The values tell, whatever the names."""

from collections.abc import Sequence

from ovbisect.judge import likeness, ratios, tolerances
from ovbisect.judge.parts import keeps_its_parts_to_an_output, parts_above_the_floor
from ovbisect.model.calls import Tensors
from ovbisect.model.graph import Graph, Port
from ovbisect.numerics.lookalikes import Lookalikes
from ovbisect.numerics.metrics import Error, measure
from ovbisect.numerics.rounding import Array

_MOST_MEASURED = 4


class IrTensors:
    """By call. Later calls may have none."""

    def __init__(self, graph: Graph, calls: Sequence[Tensors]) -> None:
        self._graph, self._calls = graph, calls
        self._lookalikes = Lookalikes[Port]()
        for call, tensors in enumerate(calls):
            for port, tensor in tensors.items():
                if tensor.nbytes:
                    self._lookalikes.add((call, tensor.shape or (1,)), port, tensor.load())

    def has(self, call: int, port: Port) -> bool:
        return call < len(self._calls) and port in self._calls[call]

    def values(self, call: int, port: Port, like: Array) -> Array:
        """`convert_model` may turn a scalar into a vector of one element. Only an output must keep its rank."""
        found = self._calls[call][port].load()
        return found.reshape(like.shape) if {found.shape, like.shape} == {(), (1,)} else found

    def agrees(self, call: int, port: Port, values: Array, error: Error) -> bool:
        """Whether the error is below the floor, also in each small part of an output to be, such as its scores."""
        if not tolerances.floor("f32").admits(error):
            return False
        if not keeps_its_parts_to_an_output(self._graph, port):
            return True
        return not any(parts_above_the_floor(self.values(call, port, values), values, "f32"))

    def nearest(self, call: int, values: Array, op: str, taken: set[tuple[int, Port]]) -> tuple[Port, Error] | None:
        """Among equal tensors, one that no step has `taken` comes first; then one that is named after the op."""
        found = self._lookalikes.nearest(
            (call, values.shape or (1,)), values, likeness.reach_of_a_search(for_weights=False)
        )
        if not found:
            return None
        # An estimate comes from a few elements, so it scatters.
        plausible = [(port, estimate) for port, estimate in found if ratios.is_within_scatter(estimate, found[0][1])]

        def preference(entry: tuple[Port, float]) -> tuple[object, ...]:
            port, estimate = entry
            is_named_so = f"{op}/" in self._graph.nodes[port.node].layer.name
            return estimate, (call, port) in taken, not is_named_so, not self._graph.tensor(port).names

        measured = []
        for port, _ in sorted(plausible, key=preference)[:_MOST_MEASURED]:
            measured.append((port, measure(self.values(call, port, values), values)))
            if tolerances.floor("f32").admits(measured[-1][1]):
                return measured[-1]
        return min(measured, key=lambda entry: entry[1].size)
