"""Noticing that a model's weights change after its compile. `recorder/weights.h` is its twin."""

from __future__ import annotations

import contextlib
import ctypes
import os
import sys
import weakref
from collections.abc import Sequence
from typing import Any

# Only the start of each constant is watched, which is what an allocator or a new value overwrites.
WATCHED_BYTES, MOST_WATCHED_CONSTANTS = 256, 1024
MOST_HELD_BYTES = 2**29
"""For all the models of a process. A watch keeps weights in memory that the device may have no more use for."""
_watches: weakref.WeakSet[WeightWatch] = weakref.WeakSet()


class WeightWatch:
    def __init__(self, model: Any, size: int) -> None:
        """While `model` is held, OpenVINO frees none of its constants. So any that changes is the program's memory."""
        self.size = 0
        self._places: list[tuple[int, int]] = []
        if size + sum(each.size for each in list(_watches)) <= MOST_HELD_BYTES:
            self._model, self.size = model, size
            _watches.add(self)
            constants = [node for node in model.get_ops() if node.get_type_name() == "Constant"]
            for node in constants[:: len(constants) // MOST_WATCHED_CONSTANTS + 1]:
                data = node.data
                self._places.append((data.ctypes.data, min(data.nbytes, WATCHED_BYTES)))
        self._before = _read(self._places)

    @property
    def is_watching(self) -> bool:
        return any(self._before)

    def changed_constants(self) -> int:
        return sum(now != self._before[at] for at, now in enumerate(_read(self._places)))


def _read(places: Sequence[tuple[int, int]]) -> list[bytes]:
    """The kernel makes the copies, since memory that was freed may be unmapped. Then a result is empty."""
    found = [b""] * len(places)
    if sys.platform == "win32":
        read, own_process = ctypes.WinDLL("kernel32").ReadProcessMemory, ctypes.c_void_p(-1)
        for at, (address, size) in enumerate(places):
            copy = ctypes.create_string_buffer(size)
            if read(own_process, ctypes.c_void_p(address), copy, ctypes.c_size_t(size), None):
                found[at] = copy.raw
    else:
        with contextlib.suppress(OSError), open("/proc/self/mem", "rb", buffering=0) as memory:
            for at, (address, size) in enumerate(places):
                try:  # noqa: SIM105, since `suppress` would take longer than the read
                    found[at] = os.pread(memory.fileno(), size, address)
                except OSError:
                    pass
    return found
