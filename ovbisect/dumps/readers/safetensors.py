"""A .safetensors file: the length of a JSON header, that header, and the data."""

import json
from collections.abc import Iterator, Sequence
from pathlib import Path

import msgspec

from ovbisect.dumps.record import Dump, Hints, Item, Name, Unreadable, Values
from ovbisect.dumps.text import cut_short
from ovbisect.errors import InputError
from ovbisect.model import elements
from ovbisect.model.arrays import checked_shape
from ovbisect.model.stored import Stored

_MOST_HEADER_BYTES = 100_000_000
_ELEMENTS = {"bool": "boolean", "f8_e4m3": "f8e4m3", "f8_e5m2": "f8e5m2"}


class _Entry(msgspec.Struct):
    dtype: str
    shape: tuple[int, ...]
    data_offsets: tuple[int, int]


def owns(file: Path) -> bool:
    return file.suffix.lower() == ".safetensors"


def read(path: Path, files: Sequence[Path], hints: Hints) -> Dump:
    items = [item for file in files for item in _items(file)]
    return Dump(path, "safetensors", items, is_ordered=len(items) == 1)  # its writers sort by type and name


def _items(file: Path) -> Iterator[Item]:
    size = file.stat().st_size
    with file.open("rb") as opened:
        length = int.from_bytes(opened.read(8), "little")
        if length > min(size - 8, _MOST_HEADER_BYTES):
            raise cut_short(f"{file}, byte 0", f"its header is said to take {length:,} of its {size:,} bytes")
        try:
            header = msgspec.convert(json.loads(opened.read(length)), dict[str, object])
            header.pop("__metadata__", None)
            entries = msgspec.convert(header, dict[str, _Entry])
        except (ValueError, RecursionError, msgspec.ValidationError) as error:
            raise InputError(f"{file}, byte 8: its header is damaged: {error}. Save it again.") from error
    for name, entry in entries.items():
        yield _item(file, name, entry, 8 + length, size)


def _item(file: Path, name: str, entry: _Entry, data: int, size: int) -> Item:
    where, (start, stop) = f"{name} in {file}", entry.data_offsets
    element = _ELEMENTS.get(entry.dtype.lower(), entry.dtype.lower())
    stored = Stored(element, checked_shape(entry.shape, where), path=str(file.absolute()), offset=data + start)
    is_known = element in elements.DECODABLE
    if start < 0 or data + stop > size or (is_known and stop - start != stored.nbytes):
        raise cut_short(where, f"its shape doesn't fit bytes {data + start:,} to {data + stop:,} of the {size:,}")

    def load() -> Values:
        if not is_known:
            raise Unreadable(f"{where} has the type {entry.dtype}, which can't be compared. Save real numbers.")
        return Values(stored.load())

    return Item((Name(name),), where, load, entry.shape, element)
