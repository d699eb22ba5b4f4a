"""Which earlier calls a call needs, so that it finds the same state when it is made again."""

import re
from collections.abc import Iterable
from itertools import pairwise

import numpy as np

from ovbisect.capture.live import Keeping, LiveCall
from ovbisect.model import paging

_PARAMETER = re.compile(rb'<layer id="\d+" name="([^"]*)" type="Parameter"')
_TABLES = (b"past_lens", b"subsequence_begins", b"block_indices", b"block_indices_begins")


class Needs:
    def __init__(self, keeping: Keeping, xml: bytes) -> None:
        self._calls = keeping.calls
        self._writers: dict[LiveCall, list[LiveCall | None]] = {}
        names = _PARAMETER.findall(xml)
        self.is_paged = paging.PAGED_ATTENTION.encode() in xml and set(_TABLES) <= set(names)
        if self.is_paged:
            self._follow_the_blocks([names.index(name) for name in _TABLES])

    def of(self, call: LiveCall) -> set[LiveCall] | None:
        """Returns it with all that it needs, or None if one of those was not kept."""
        found, due = {call}, [call]
        while due:
            for earlier in self._directly(due.pop()):
                if earlier is None:
                    return None
                if earlier not in found:
                    found.add(earlier)
                    due.append(earlier)
        return found

    def _directly(self, call: LiveCall) -> Iterable[LiveCall | None]:
        start = call.start
        if call in self._writers:
            return self._writers[call]
        return [self._calls.get((start.request, start.number - 1))] if start.step else []

    def _follow_the_blocks(self, places: list[int]) -> None:
        """A paged call needs the last writer of each block that it reads, whichever text that was for."""
        writers: dict[int, LiveCall] = {}
        for (request, number), call in sorted(self._calls.items()):
            if not call.start.step or (request, number - 1) not in self._calls:
                writers = {}
            tensors = [call.start.inputs[at] for at in places]
            tables = [np.frombuffer(each.read(), np.int32) for each in tensors if each and each.type == "i32"]
            try:
                sequences = list(paging.sequences(*tables))
            except (ValueError, IndexError, TypeError):  # it may have written anywhere, and so needs the call before
                writers = {}
                continue
            read = {block for each in sequences for block in np.unique(each.blocks[: each.past]).tolist()}
            self._writers[call] = list({writers.get(block) for block in read})
            writers.update({block: call for each in sequences for block in each.blocks[each.past :].tolist()})

    def steps(self, calls: Iterable[LiveCall]) -> dict[LiveCall, int]:
        """Returns the step of each of these calls, when they are all that is made again."""
        steps = {call: call.start.step for call in calls}
        if not self.is_paged:
            return steps
        in_order = sorted(steps, key=lambda call: (call.start.request, call.start.number))
        # A new run can start where no call from there on needs an earlier one.
        starts_a_run, needed = set(), set[LiveCall | None]()
        for call in reversed(in_order):
            needed.discard(call)
            needed.update(each for each in self._directly(call) if each in steps)
            if not needed:
                starts_a_run.add(call)
        steps.update(dict.fromkeys(starts_a_run, 0))
        for earlier, call in pairwise(in_order):
            if call not in starts_a_run:
                steps[call] = steps[earlier] + 1
        return steps
