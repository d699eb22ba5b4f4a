"""The folder for reproducers and repairs. Nothing that is already there is replaced."""

import contextlib
import itertools
import os
import shutil
import tempfile
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from ovbisect.errors import InputError
from ovbisect.hunt.fault import Fault
from ovbisect.hunt.handover.repair import REPAIRED
from ovbisect.hunt.handover.reproducer import SCRIPT
from ovbisect.report.issue import issue_text
from ovbisect.results import Note, Report

DEFAULT_FOLDER = "ovbisect-out"


def check_folder(out: Path | None) -> None:
    """Refuse before the hunt, not after it."""
    nearest = out and next(place for place in (out, *out.absolute().parents) if place.exists())
    if nearest is not None and not (nearest.is_dir() and os.access(nearest, os.W_OK)):
        raise InputError(f"Files can't be written to {out}. Give --out a folder that you may write to.")


def publish(report: Report, faults: Sequence[Fault], out: Path | None) -> Report:
    """The report with the paths filled in. A disk that is full costs the files, and never the verdict."""
    findings, repairs = list(report.findings), dict[Path, Path]()
    wanted = [(at, fault) for at, fault in enumerate(faults) if fault.reproducer or fault.repaired]
    notes = report.notes
    try:
        root = _root(out) if wanted else Path()
        for at, fault in wanted:
            folder = next(p for n in itertools.count(at + 1) if not os.path.lexists(p := root / f"finding-{n}"))
            finding = replace(fault.finding, reproducer=str(folder) if fault.reproducer else None)
            staged = [
                fault.reproducer,
                fault.repaired.parent if fault.repaired and fault.repaired not in repairs else None,
            ]
            issue = {}
            if fault.reproducer:
                told = replace(finding, workaround=f"{REPAIRED} {finding.workaround}") if fault.repaired else finding
                issue = {"issue.md": issue_text(report, told, (fault.reproducer / SCRIPT).read_text("utf-8"))}
            _write_whole(folder, [each for each in staged if each], issue)
            if fault.repaired:
                path = repairs.setdefault(fault.repaired, folder / REPAIRED)
                finding = replace(finding, repaired=str(path), workaround=f"{path} {finding.workaround}")
            findings[at] = finding
    except OSError as error:
        notes += (Note("scope", f"Reproducers and repairs can't be written: {error}. Give --out another folder."),)
    lost = {at for at, fault in wanted if fault.repaired and not findings[at].repaired}
    findings = [replace(each, workaround=None) if at in lost else each for at, each in enumerate(findings)]
    return replace(report, findings=tuple(findings), notes=notes)


def _root(out: Path | None) -> Path:
    if out is not None:
        out.mkdir(parents=True, exist_ok=True)
        return out
    while True:
        with contextlib.suppress(FileExistsError):  # another run took the name first
            (folder := unused_folder()).mkdir()
            return folder


def unused_folder() -> Path:
    names = (DEFAULT_FOLDER if number == 1 else f"{DEFAULT_FOLDER}-{number}" for number in itertools.count(1))
    return next(Path(name) for name in names if not os.path.lexists(name))


def _write_whole(folder: Path, sources: Sequence[Path], texts: dict[str, str]) -> None:
    """The folder appears complete or not at all."""
    if not sources:
        return
    with tempfile.TemporaryDirectory(prefix=".partial-", dir=folder.parent) as scratch:
        partial = Path(scratch, "files")
        partial.mkdir()
        for file in (file for source in sources for file in source.iterdir()):
            shutil.move(file, partial)
        for name, text in texts.items():
            (partial / name).write_text(text, "utf-8")
        partial.rename(folder)
