"""Reports as files."""

import json
import os
import uuid
from pathlib import Path

from ovbisect.errors import InputError
from ovbisect.gate_results import GateReport
from ovbisect.results import Report


def to_json(report: Report | GateReport) -> str:
    return json.dumps(report.to_dict(), indent=2, allow_nan=False) + "\n"


def check_writable(path: Path, what: str = "The report") -> None:
    """Refuse before the hunt, not after it."""
    folder = next(parent for parent in path.absolute().parents if parent.exists())
    if path.is_dir() or not folder.is_dir() or not os.access(path if is_stream(path) else folder, os.W_OK):
        raise InputError(f"{what} can't be written to {path}. Give a file in a folder that you may write to.")


def write_atomically(path: Path, text: str) -> None:
    """Readers see the old file or the whole new one."""
    if is_stream(path):
        path.write_text(text, encoding="utf-8")
        return
    path = path.resolve()
    partial = path.with_name(f".{uuid.uuid4().hex}.partial")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        partial.write_text(text, encoding="utf-8", newline="\n")
        partial.replace(path)
    except OSError as error:
        raise InputError(f"{path} can't be written: {error.strerror}. Give another place.") from error
    finally:
        partial.unlink(missing_ok=True)


def is_stream(path: Path) -> bool:
    """A pipe or a device, such as /dev/null, must be written to and never replaced."""
    return path.exists() and not path.is_file() and not path.is_dir()
