"""NumPy's .npy and .npz files."""

import functools
import math
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from ovbisect.dumps.record import Dump, Hints, Item, Name, Unreadable, Values
from ovbisect.model import arrays, elements
from ovbisect.model.stored import Stored
from ovbisect.numerics.rounding import Array


def owns(file: Path) -> bool:
    return file.suffix.lower() in (".npy", ".npz")


def read(path: Path, files: Sequence[Path], hints: Hints) -> Dump:
    """Each .npz of a folder is a call."""
    archives = [file for file in files if file.suffix.lower() == ".npz"]
    items = [npy_item(file, (Name(file.stem),)) for file in files if file not in archives]
    items += [item for call, file in enumerate(archives) for item in _npz_items(file, call)]
    return Dump(path, "NumPy", items, is_ordered=len(files) == len(archives) or len(items) == 1)


def npy_item(file: Path, names: tuple[Name, ...], **more: Any) -> Item:
    with file.open("rb") as opened:
        header = arrays.npy_header(opened, file.stat().st_size, str(file))
    element = element_of(header.dtype)
    is_plain = element is not None and header.dtype.isnative and not header.is_fortran and math.prod(header.shape) > 0
    stored = Stored(str(element), header.shape, path=str(file.absolute()), offset=header.offset) if is_plain else None

    def load() -> Values:
        if stored:
            return Values(stored.load())
        with file.open("rb") as opened:
            return as_numbers(arrays.read_npy(opened, file.stat().st_size, str(file)), str(file))

    fields: dict[str, Any] = {"element": element, "stored": stored, "is_fortran": header.is_fortran, **more}
    return Item(names, str(file), load, header.shape, **fields)


def _npz_items(file: Path, call: int) -> Iterator[Item]:
    def load(place: int, where: str) -> Values:
        with arrays.open_npz(file, str(file)) as archive:
            return as_numbers(arrays.npz_member(archive, archive.infolist()[place], str(file)), where)

    with arrays.open_npz(file, str(file)) as archive:
        for place, entry in enumerate(archive.infolist()):
            name = entry.filename.removesuffix(".npy")
            with archive.open(entry) as member:
                header = arrays.npy_header(member, entry.file_size, where := f"{name} in {file}")
            loader, element = functools.partial(load, place, where), element_of(header.dtype)
            yield Item((Name(name),), where, loader, header.shape, element, call=call, is_fortran=header.is_fortran)


def element_of(dtype: np.dtype[Any]) -> str | None:
    return name if dtype.kind in "biuf" and (name := elements.name_of(dtype)) in elements.NATIVE else None


def as_numbers(array: Array, where: str) -> Values:
    if element_of(array.dtype) is None:
        raise Unreadable(f"{where} has the type {array.dtype}, which can't be compared. Save real numbers.")
    return Values(array.astype(array.dtype.newbyteorder("="), copy=False))
