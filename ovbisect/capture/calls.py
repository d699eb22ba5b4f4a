"""Which of a model's recorded calls can be made again, and those as a Workload."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from ovbisect.capture.reading import Call, Capture
from ovbisect.errors import InputError
from ovbisect.evidence.types import Gap
from ovbisect.model.calls import Calls, Tensors
from ovbisect.model.graph import Graph
from ovbisect.model.paging import BlockTables, is_paged
from ovbisect.results import Input
from ovbisect.subject.subject import Subject
from ovbisect.subject.workload import Label, Workload
from ovbisect.words import counted

# Many processes may each have kept their first calls of one model.
_MOST_RUNS = 48
_URGENT = ("non-finite", "failed")


@dataclass(frozen=True)
class Replayable:
    runs: Sequence[Sequence[Call]]
    """Each starts on a fresh state."""
    gaps: Sequence[Gap]
    """For the recorded calls that can't be made again."""

    @property
    def calls(self) -> list[Call]:
        return [call for run in self.runs for call in run]

    def without_failures(self) -> "Replayable":
        runs = [[*_until_a_failure(run)] for run in self.runs]
        return Replayable([run for run in runs if run], self.gaps)


def _until_a_failure(run: Sequence[Call]) -> Iterator[Call]:
    for call in run:
        if call.result is not None and call.result.error:
            return
        yield call


def inputs_of(capture: Capture, graph: Graph, call: Call) -> Tensors:
    """The caches of a paged model are state here, so the capture and the graph both lack them."""
    given = [tensor for tensor in call.event.inputs if tensor is not None]
    if len(given) != len(graph.inputs):
        raise InputError(f"A call has {len(given)} inputs, and its model {len(graph.inputs)}. Record it again.")
    return {port: capture.tensor(tensor) for port, tensor in zip(graph.inputs.values(), given, strict=True)}


def replayable(capture: Capture, graph: Graph, calls: Sequence[Call]) -> Replayable:
    """A call needs every call since the last reset of its request, and a state that only those have made."""
    runs: list[list[Call]] = []
    current: dict[str, tuple[list[Call], BlockTables]] = {}
    after_a_write = without_history = 0
    for call in calls:
        event = call.event
        if event.step == 0:
            current[event.request] = [], BlockTables()
            runs.append(current[event.request][0])
        run, tables = current.get(event.request, ([], BlockTables()))
        if event.state_writes or event.has_partial_reset:
            after_a_write += 1
        elif len(run) != event.step or (is_paged(graph) and not tables.follow(graph, inputs_of(capture, graph, call))):
            without_history += 1
        else:
            run.append(call)
    runs = [run for run in runs if run]
    urgent = [run for run in runs if any(call.event.why in _URGENT for call in run)]
    chosen = {id(run) for run in [*urgent, *runs][: _MOST_RUNS + len(urgent)]}
    gaps = []
    if after_a_write or without_history:
        how = (
            "The program wrote to the state or reset a part of it"
            if after_a_write
            else "The capture lacks their history"
        )
        text = f"{counted(after_a_write + without_history, 'recorded call')} could not be made again. {how}."
        gaps.append(Gap(text, can_be_accepted=True))
    return Replayable([run for run in runs if id(run) in chosen], gaps)


def workload_of(capture: Capture, subject: Subject, chosen: Replayable) -> Workload:
    graph, feeds, labels, ranges = subject.graph, list[Tensors](), [], []
    requests = list(dict.fromkeys(call.event.request for call in chosen.calls))
    for sample, run in enumerate(chosen.runs):
        ranges.append(range(len(feeds), len(feeds) + len(run)))
        for call in run:
            recorded = inputs_of(capture, graph, call)
            feeds.append({port: subject.pool.store(tensor.load()) for port, tensor in recorded.items()})
            words = f"call {call.event.number + 1}"
            words += f" of request {requests.index(call.event.request) + 1}" if len(requests) > 1 else ""
            inputs = (
                Input(name, graph.tensor(p).element, recorded[p].shape, f"from the program's {words}")
                for name, p in graph.inputs.items()
            )
            labels.append(Label(sample, words, tuple(inputs)))
    resets = frozenset(run.start for run in ranges[1:])
    return Workload(Calls(tuple(feeds), resets), tuple(labels), tuple(ranges))
