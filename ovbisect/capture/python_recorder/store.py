"""Writing a capture's events and blobs. Many processes do so at once, and any may die."""

from __future__ import annotations

import contextlib
import hashlib
import json
import struct
import sys
import threading
import time
import uuid
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

SPARED = 32768
"""Some room is spared, so that a full capture can still say so."""
_MOST_INLINE, _NAME_LENGTH = 256, 32
_ROOM = struct.Struct("<q")


class NoRoom(Exception):
    """The capture has reached its limit."""


def digest_of(path: Path) -> str:
    digest = hashlib.sha256()
    with path.open("rb") as file:
        while piece := file.read(2**20):
            digest.update(piece)
    return digest.hexdigest()


class Store:
    def __init__(self, folder: str | Path) -> None:
        self.folder, self.lock = Path(folder), threading.RLock()

    @contextlib.contextmanager
    def _alone(self) -> Iterator[IO[bytes]]:
        """Yields the file that counts the room, and keeps the program's other threads and processes waiting."""
        with self.lock, (self.folder / "room").open("r+b", buffering=0) as file:
            if sys.platform == "win32":
                import msvcrt

                while True:  # its own way of waiting sleeps a second at a time
                    with contextlib.suppress(PermissionError):
                        msvcrt.locking(file.fileno(), msvcrt.LK_NBLCK, 1)
                        break
                    time.sleep(0.001)
                try:
                    yield file
                finally:
                    file.seek(0)
                    msvcrt.locking(file.fileno(), msvcrt.LK_UNLCK, 1)
            else:
                import fcntl

                fcntl.flock(file, fcntl.LOCK_EX)
                try:
                    yield file
                finally:  # a child that was forked meanwhile shares the lock
                    fcntl.flock(file, fcntl.LOCK_UN)

    def take_room(self, size: int, spared: int = SPARED) -> None:
        with self._alone() as file:
            left = _ROOM.unpack(file.read(_ROOM.size))[0] - size
            if left < spared:
                raise NoRoom
            file.seek(0)
            file.write(_ROOM.pack(left))

    def give_back_room(self, size: int) -> None:
        self.take_room(-size, 0)

    def add_event(self, event: str, is_urgent: bool = False, **fields: Any) -> None:
        line = json.dumps({"event": event, **fields}).encode() + b"\n"
        self.take_room(len(line), 0 if is_urgent else SPARED)
        # On Windows two processes that append at once overwrite each other.
        with self._alone(), (self.folder / "events.jsonl").open("ab", buffering=0) as file:
            file.write(line)

    def add_blob(self, data: bytes) -> dict[str, Any]:
        """Returns the fields that refer to these bytes. Equal contents share one file."""
        if len(data) <= _MOST_INLINE:
            return {"size": len(data), "hex": data.hex()}
        name = hashlib.sha256(data).hexdigest()[:_NAME_LENGTH]
        if not (self.folder / "blobs" / name).exists():
            self.take_room(len(data))
            partial = self.folder / "blobs" / f".partial-{uuid.uuid4().hex}"
            partial.write_bytes(data)
            self._name(partial, name)
        return {"size": len(data), "file": name}

    def move_in(self, path: Path) -> dict[str, Any]:
        """Does the same for a file on the capture's disk, with no copy."""
        size, name = path.stat().st_size, digest_of(path)[:_NAME_LENGTH]
        if not (self.folder / "blobs" / name).exists():
            self.take_room(size)
            self._name(path, name)
        return {"size": size, "file": name}

    def _name(self, whole: Path, name: str) -> None:
        path = self.folder / "blobs" / name
        try:
            whole.replace(path)
        except PermissionError:  # on Windows, while another process writes the same blob
            whole.unlink()
            if not path.exists():
                raise
