"""Several models in one report: those of an export's folder, or of a capture."""

import contextlib
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from ovbisect.errors import InputError, OvbisectError
from ovbisect.evidence.decide import decide
from ovbisect.evidence.types import Evidence, Gap, ScopeItem
from ovbisect.hunt.start import hunt_file, hunt_in
from ovbisect.model import files
from ovbisect.repair.publish import check_folder, unused_folder
from ovbisect.report.building import build_report
from ovbisect.results import WORST_FIRST, Cost, Note, Report, Skipped
from ovbisect.runtimes.pool import open_pool
from ovbisect.subject.options import Options
from ovbisect.words import listed

TOKENIZER = "it only turns text into tokens, or back"


def hunt_folder(folder: Path, options: Options) -> Report:
    """A folder with one model gives that model's own report."""
    models, tokenizers = files.models_in(folder)
    skipped = tuple(Skipped(path.name, TOKENIZER) for path in tokenizers)
    if len(models) < 2:
        report = hunt_file(folder, options)
        if skipped:
            text = (
                f"Skipped, since they only turn text into tokens or back: {listed([each.model for each in skipped])}."
            )
            report = replace(report, notes=(*report.notes, Note("scope", text)))
        return replace(report, reports=(report,), skipped=skipped)

    reports, errors = [], []
    with open_pool(options.timeout, options.new_ledger()) as pool, own_folders(options) as with_own_folder:
        for path in models:
            try:
                reports.append(hunt_in(pool, path, with_own_folder(path.name, len(models))).report)
            except OvbisectError as error:
                reports.append(without_a_verdict(str(path), str(error)))
                errors.append(error)
    if len(errors) == len(models) and all(isinstance(error, InputError) for error in errors):
        raise errors[0]
    return combined(str(folder), reports, skipped)


@contextlib.contextmanager
def own_folders(options: Options) -> Iterator[Callable[[str, int], Options]]:
    """Gives each of so many models its options, with a folder of its own for reproducers."""
    check_folder(options.out)
    root = options.out or unused_folder()

    def for_one(name: str, count: int) -> Options:
        def progress(doing: str, done: int, total: int) -> None:
            options.progress(f"{name}: {doing}", done, total)

        safe = re.sub(r"[^A-Za-z0-9]+", "-", name.removesuffix(".xml")).strip("-")[-80:] or "model"
        return options if count == 1 else replace(options, out=root / safe, progress=progress)

    yield for_one


def without_a_verdict(model: str, why: str) -> Report:
    return build_report(decide(Evidence(gaps=(Gap(why),))), model)


def combined(name: str, reports: Sequence[Report], skipped: Sequence[Skipped], doubts: Sequence[str] = ()) -> Report:
    """It has every model's findings and doubts. Its figures are those of the worst model."""
    worst = min(reports, key=lambda report: WORST_FIRST.index(report.verdict), default=without_a_verdict(name, ""))
    evidence = Evidence(gaps=tuple(map(Gap, doubts)))
    for report in reports:
        evidence += Evidence.in_report(report, ScopeItem("model", report.model), f"{report.model}: ")
    return replace(
        build_report(decide(evidence), name, worst.reference, figures_of=worst),
        layers=(),
        cost=Cost(
            *(sum(getattr(report.cost, part) for report in reports) for part in ("compiles", "probes", "seconds"))
        ),
        reports=tuple(reports),
        skipped=tuple(skipped),
    )
