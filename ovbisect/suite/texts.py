"""Reading a suite's or a baseline's file, however an editor or a shell saved it."""

import json
from pathlib import Path

from ovbisect.errors import InputError, in_units


def read_text(path: Path, most_bytes: int) -> str:
    try:
        with path.open("rb") as file:
            data = file.read(most_bytes + 1)
    except OSError as error:
        raise InputError(f"{path} can't be read: {error.strerror}. Check its path.") from error
    if len(data) > most_bytes:
        raise InputError(f"{path} is over the limit of {in_units(most_bytes)}. Split the suite.")
    try:
        return data.decode(json.detect_encoding(data))
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise InputError(f"{path}, line {line}: this is not UTF-8 text. Save the file as UTF-8.") from error
