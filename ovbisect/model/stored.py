"""Tensors that pass between processes: small ones inline, big ones as memory-mapped files."""

import base64
import contextlib
import hashlib
import mmap
import os
import uuid
import weakref
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from ovbisect.model import elements
from ovbisect.numerics.rounding import Array

INLINE_BYTES = 1024
_READ_BYTES = 2**15


@dataclass(frozen=True)
class Stored:
    """Where a tensor's bytes lie. It takes no memory until loaded."""

    element: str
    shape: tuple[int, ...]
    data: bytes = b""
    path: str | None = None
    offset: int = 0

    @property
    def nbytes(self) -> int:
        return elements.byte_size(self.element, self.shape)

    @property
    def has_whole_rows(self) -> bool:
        """Whether each index of the first axis starts at a byte, which packed types needn't."""
        return bool(self.shape) and self.shape[0] * elements.byte_size(self.element, self.shape[1:]) == self.nbytes

    def load(self) -> Array:
        """A read-only array, mapped if the tensor is in a file."""
        return elements.decode(self._raw(), self.element, self.shape)

    def rows(self, which: slice | Array) -> Array:
        """A part of the first axis, without unpacking the rest."""
        raw = self._raw().reshape(self.shape[0], -1)[which]
        return elements.decode(raw.reshape(-1), self.element, (len(raw), *self.shape[1:]))

    def digest(self) -> str:
        found = hashlib.sha256(f"{self.element}{list(self.shape)}".encode())
        found.update(self._raw().data)
        return found.hexdigest()

    def _raw(self) -> Array:
        if self.path is None or not self.nbytes:
            return np.frombuffer(self.data, np.uint8)
        skipped = self.offset % mmap.ALLOCATIONGRANULARITY
        with open(self.path, "rb", buffering=0) as file:
            # A mapping holds a file descriptor, and a long sequence has thousands of small tensors.
            if self.nbytes <= _READ_BYTES:
                file.seek(self.offset)
                return np.frombuffer(file.read(self.nbytes), np.uint8)
            size, start = skipped + self.nbytes, self.offset - skipped
            return np.frombuffer(mmap.mmap(file.fileno(), size, access=mmap.ACCESS_READ, offset=start), np.uint8)[
                skipped:
            ]

    def owned(self) -> "Stored":
        """Delete the file once this object is dropped."""
        if self.path is not None:
            weakref.finalize(self, _remove, self.path)
        return self

    def to_json(self) -> list[Any]:
        return [self.element, self.shape, base64.b64encode(self.data).decode(), self.path, self.offset]

    @staticmethod
    def from_json(fields: list[Any]) -> "Stored":
        element, shape, data, path, offset = fields
        return Stored(element, tuple(shape), base64.b64decode(data), path, offset)


def store(array: Array, folder: Path) -> Stored:
    element, shape = elements.name_of(array.dtype), tuple(array.shape)
    if array.nbytes <= INLINE_BYTES:
        return Stored(element, shape, array.tobytes())
    path = folder / f"{uuid.uuid4().hex}.tensor"
    path.write_bytes(np.ascontiguousarray(array).data.cast("B"))
    return Stored(element, shape, path=str(path))


def _remove(path: str) -> None:
    with contextlib.suppress(OSError):
        os.unlink(path)
