"""The files that a command writes its report to."""

import os
from collections.abc import Iterable
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from ovbisect.cli import console
from ovbisect.cli.options import PATH, together
from ovbisect.errors import InputError

if TYPE_CHECKING:
    from ovbisect.gate_results import GateReport
    from ovbisect.results import Report

# Each has a module of that name in `report`.
_FORMATS = {"json": "JSON", "junit": "JUnit XML", "markdown": "Markdown, for a job summary", "html": "one HTML page"}
_STDOUT = Path("-")
# A report never replaces a file of these kinds: it would be a model or an input, named by mistake.
_NEVER_REPLACED = (
    ".xml",
    ".bin",
    ".onnx",
    ".npz",
    ".npy",
    ".pb",
    ".tflite",
    ".pdmodel",
    ".data",
    ".onnx_data",
    ".toml",
)

REPORTS = together(
    *(
        click.option(f"--{name}", type=PATH, metavar="FILE", help=f"Write the report as {words}; - for stdout.")
        for name, words in _FORMATS.items()
    )
)


class ReportFiles:
    def __init__(self, options: dict[str, Any]) -> None:
        """Takes its own options out of `options`."""
        given = {name: options.pop(name) for name in _FORMATS}
        self._paths: dict[str, Path] = {name: path for name, path in given.items() if path is not None}

    @property
    def takes_stdout(self) -> bool:
        return _STDOUT in self._paths.values()

    @property
    def needs_layers(self) -> bool:
        return "html" in self._paths

    def check(self, read: Iterable[str | Path | None]) -> None:
        """Refuse before the hunt, not after it. `read` are the files that the command reads."""
        places = [os.path.realpath(path) for path in self._paths.values() if path != Path(os.devnull)]
        if len(set(places)) < len(places):
            raise InputError("Two reports would go to one place. Give each format a file of its own.")
        read = list(read)
        for name, path in self._paths.items():
            check_place(path, name, read)

    def write(self, report: "Report | GateReport", is_final: bool = True) -> None:
        """Until a report is final, only the formats that are quick to write again are written, and only to files."""
        from ovbisect.files import is_stream, write_atomically

        for name, path in self._paths.items():
            if is_final or not (name == "html" or path == _STDOUT or is_stream(path)):
                text = getattr(import_module(f"ovbisect.report.{name}"), f"to_{name}")(report)
                if path == _STDOUT:
                    console.print_text(text.rstrip())
                else:
                    write_atomically(path, text)


def check_place(path: Path, option: str, read: Iterable[str | Path | None]) -> None:
    from ovbisect.files import check_writable

    texts = [str(source) for source in read if source]
    given = {each for text in texts for each in (text, *text.split(","), text.rpartition(":")[2])}
    if path != _STDOUT:
        if _is_precious(path, option, given):
            raise InputError(f"The report would replace {path}, a model or an input. Give --{option} another file.")
        check_writable(path)


def _is_precious(path: Path, name: str, read: Iterable[str]) -> bool:
    if any(os.path.realpath(each) == os.path.realpath(path) for each in read):
        return True
    if not path.is_file() or not path.stat().st_size:
        return False
    if name == "junit" and path.suffix.lower() == ".xml" and os.access(path, os.R_OK):
        with path.open("rb") as file:
            return b"<testsuite" not in file.read(1024)
    return path.suffix.lower() in _NEVER_REPLACED or any(os.path.exists(e) and path.samefile(e) for e in read)
