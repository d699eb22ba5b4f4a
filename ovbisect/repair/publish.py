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
from ovbisect.repair.repair import Repair
from ovbisect.repair.saved import REPAIRED
from ovbisect.report.findings import ISSUE
from ovbisect.report.issue import issue_text
from ovbisect.results import Finding, Note, Report

DEFAULT_FOLDER = "ovbisect-out"


def check_folder(out: Path | None) -> None:
    """Refuse before the hunt, not after it."""
    if out is None:
        return
    nearest = next(place for place in (out, *out.absolute().parents) if place.exists())
    if not (nearest.is_dir() and os.access(nearest, os.W_OK)):
        raise InputError(f"Files can't be written to {out}. Give --out a folder that you may write to.")


def publish(report: Report, repairs: Sequence[Repair], out: Path | None) -> Report:
    """Move the files of each finding's repair to `out`, and fill in their paths.

    A disk that is full costs the files, and never the verdict.
    """
    findings, notes = list(report.findings), report.notes
    with_files = [at for at, repair in enumerate(repairs) if repair.reproducer or repair.model]
    if not with_files:
        return report
    published: dict[Path, Path] = {}
    try:
        root = _root(out)
        for at in with_files:
            folder = _unused(root, at + 1)
            findings[at] = _publish_one(report, findings[at], repairs[at], folder, published)
    except OSError as error:
        notes += (Note("scope", f"Reproducers and repairs can't be written: {error}. Give --out another folder."),)
    for at in with_files:
        if repairs[at].model and not findings[at].repaired:
            findings[at] = replace(findings[at], workaround=None)
    return replace(report, findings=tuple(findings), notes=notes)


def _publish_one(
    report: Report, finding: Finding, repair: Repair, folder: Path, published: dict[Path, Path]
) -> Finding:
    """`published` has the place of each repaired model so far. Several findings can share one."""
    sources, texts = [], {}
    if repair.reproducer:
        finding = replace(finding, reproducer=str(folder))
        sources.append(repair.reproducer)
    if repair.reproducer and not finding.is_loss:
        told = replace(finding, workaround=f"{REPAIRED} {finding.workaround}") if repair.model else finding
        texts[ISSUE] = issue_text(report, told)
    if repair.model and repair.model not in published:
        sources.append(repair.model.parent)
    _write_whole(folder, sources, texts)
    if repair.model is None:
        return finding
    path = published.setdefault(repair.model, folder / REPAIRED)
    return replace(finding, repaired=str(path), workaround=f"{path} {finding.workaround}")


def _unused(root: Path, number: int) -> Path:
    while os.path.lexists(folder := root / f"finding-{number}"):
        number += 1
    return folder


def _root(out: Path | None) -> Path:
    if out is not None:
        out.mkdir(parents=True, exist_ok=True)
        return out
    while True:
        with contextlib.suppress(FileExistsError):  # another run took the name first
            (folder := unused_folder()).mkdir()
            return folder


def unused_folder() -> Path:
    names = itertools.chain([DEFAULT_FOLDER], (f"{DEFAULT_FOLDER}-{number}" for number in itertools.count(2)))
    return next(Path(name) for name in names if not os.path.lexists(name))


def _write_whole(folder: Path, sources: Sequence[Path], texts: dict[str, str]) -> None:
    """The folder appears complete or not at all."""
    if not sources:
        return
    with tempfile.TemporaryDirectory(prefix=".partial-", dir=folder.parent) as scratch:
        partial = Path(scratch, "files")
        partial.mkdir()
        for source in sources:
            for file in source.iterdir():
                shutil.move(file, partial)
        for name, text in texts.items():
            (partial / name).parent.mkdir(exist_ok=True)
            (partial / name).write_text(text, "utf-8")
        partial.rename(folder)
