"""Which release of OpenVINO broke a model, or fixed it."""

import time
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from ovbisect.errors import InputError, OvbisectError
from ovbisect.hunt.several import hunt_model
from ovbisect.model.folders import find_model
from ovbisect.model.module_source import module_source
from ovbisect.repair.confirm import claim
from ovbisect.report.findings import place
from ovbisect.results import Bisection, Cost, Finding, Report, TriedRelease
from ovbisect.runtimes.engines import is_simulation, split_device
from ovbisect.runtimes.releases import OLDEST, in_full, needs_install, published, version_of
from ovbisect.search import Outcome, first_bad
from ovbisect.subject.options import Options


def bisect_releases(path: Path, options: Options, good: str, bad: str, listed: Sequence[str] = ()) -> Report:
    """The hunt on the bad side of the boundary, with the search that led there."""
    began, good, bad = time.perf_counter(), in_full(good), in_full(bad)
    engine, label = split_device(options.device)
    if label or len(options.devices) > 1 or is_simulation(engine):
        raise InputError("Give -d one real device, without a release: --good and --bad name the releases.")
    if module_source(path) is None:
        find_model(path)
    options.progress("Listing the releases", 0, 0)
    releases = _candidates(good, bad, [in_full(each.strip()) for each in listed])
    towards_bad = releases if releases[0] == good else releases[::-1]
    if not (
        options.names_a_reference or options.has_an_original or module_source(path)
    ) and _is_read_by_a_frontend_alone(path):
        # Each release would pass against its own reading of the file, and the user has said which reading is right.
        options = replace(options, reference=f"{engine}@{good}")
    search = _Search(path, options, engine)
    search.check_ends(good, bad)
    boundary = first_bad(len(releases) - 1, lambda at: search.test(towards_bad[at]), patience=len(releases))
    good, bad = towards_bad[boundary.good], towards_bad[boundary.bad]

    report = search.hunt_on(bad, options.locate_only)
    undecided = set(towards_bad[boundary.good + 1 : boundary.bad])
    bisection = Bisection(
        "broke" if releases.index(good) < releases.index(bad) else "fixed",
        good,
        bad,
        tuple(each for each in releases if each in undecided),
        tuple(releases),
        tuple(sorted(search.tried, key=lambda each: releases.index(each.release))),
        search.installs,
    )
    costs = [each.cost for each in search.reports.values()]
    cost = Cost(sum(c.compiles for c in costs), sum(c.probes for c in costs), time.perf_counter() - began)
    shortfall = "" if search.hunt_on(good).verdict == "pass" else "the model has another fault there"
    remedy = f"use OpenVINO {good} {claim(shortfall)}"
    followed = (replace(f, workaround=f.workaround or remedy) for f in report.findings if search.is_followed(f))
    findings = (*followed, *(finding for finding in report.findings if not search.is_followed(finding)))
    return replace(report, findings=findings, bisection=bisection, cost=cost)


def _is_read_by_a_frontend_alone(path: Path) -> bool:
    """Such as TensorFlow's formats. An IR needs no translation, and ONNX has a reference of its own."""
    return find_model(path).suffix.lower() not in (".xml", ".onnx")


def _candidates(good: str, bad: str, listed: Sequence[str]) -> list[str]:
    """From one end to the other, the oldest first. Builds that have no version keep the order that they were given."""
    if good == bad:
        raise InputError(f"--good and --bad are both {good}. Give two different releases.")
    ends, releases = [good, bad], list(dict.fromkeys(filter(None, listed)))
    if all(map(version_of, (*ends, *releases))):
        first, last = sorted(ends, key=lambda each: version_of(each) or OLDEST)
        releases = sorted({*ends, *(releases or published(first, last))}, key=lambda each: version_of(each) or OLDEST)
    elif not set(ends) <= set(releases):
        raise InputError(
            "A build without a version, such as a path, has no known place among the releases. "
            "List them all in order with --releases, the good and the bad one too."
        )
    start, stop = sorted(map(releases.index, ends))
    return releases[start : stop + 1]


@dataclass
class _Search:
    """It follows the faults that the bad end has and the good end lacks. Other faults don't make a release bad."""

    path: Path
    options: Options
    engine: str
    reports: dict[tuple[str, bool], Report] = field(default_factory=dict)
    tried: list[TriedRelease] = field(default_factory=list)
    installs: int = 0
    _followed: Sequence[Finding] = ()

    def hunt_on(self, release: str, locate_only: bool = True) -> Report:
        if (release, locate_only) not in self.reports:
            given, is_missing = self.options, needs_install(release)
            options = replace(
                given,
                devices=[f"{self.engine}@{release}"],
                locate_only=locate_only,
                layers=given.layers and locate_only == given.locate_only,
                progress=lambda doing, done, total: given.progress(f"{release}: {doing}", done, total),
            )
            try:
                self.reports[release, locate_only] = hunt_model(self.path, options)
            finally:
                self.installs += is_missing and not needs_install(release)
        return self.reports[release, locate_only]

    def is_followed(self, finding: Finding) -> bool:
        return any(finding.is_at(each.kind, each.nodes) for each in self._followed)

    def check_ends(self, good: str, bad: str) -> None:
        """A search between ends that were only said to differ would blame an innocent release."""
        on_bad, on_good = self.hunt_on(bad), self.hunt_on(good)
        if on_bad.verdict == "inconclusive":
            raise OvbisectError(f"The run on {bad}, the bad release, is inconclusive. {on_bad.doubts[0]}")
        if on_bad.verdict == "pass":
            swapped = f"It diverges on {good}: swap --good and --bad." if on_good.findings else ""
            remedy = swapped or "Give the inputs that show the fault with -i, or a limit with --max-error."
            raise InputError(f"The model passes on {bad}, which was given as bad. {remedy}")
        self._followed = [f for f in on_bad.findings if not any(f.is_at(g.kind, g.nodes) for g in on_good.findings)]
        if not self._followed:
            where = place(on_bad.findings[0]) or "the outputs"
            raise InputError(f"The model diverges on {good} too, at {where}. Give --good a release without that fault.")
        self.test(bad)
        if self.test(good) is not Outcome.GOOD:
            raise OvbisectError(f"{good}, the good release, can't be judged: {self.tried[-1].reason}")

    def test(self, release: str) -> Outcome:
        tried = self._judge(release)
        self.tried.append(tried)
        self.options.log(f"{release} is {tried.result}" + (f": {tried.reason}" if tried.reason else ""))
        return {"good": Outcome.GOOD, "bad": Outcome.BAD, "skipped": Outcome.UNRUNNABLE}[tried.result]

    def _judge(self, release: str) -> TriedRelease:
        try:
            report = self.hunt_on(release)
        except OvbisectError as error:
            return TriedRelease(release, "skipped", str(error))
        if any(map(self.is_followed, report.findings)):
            return TriedRelease(release, "bad")
        if report.doubts:
            return TriedRelease(release, "skipped", report.doubts[0])
        if not (other := next(iter(report.findings), None)):
            return TriedRelease(release, "good")
        where = place(other) or "the outputs"
        # A crash hides every layer, and a wrong layer hides what the outputs would have lost without it.
        if other.kind == "crash" or any(each.kind == "outputs" for each in self._followed):
            return TriedRelease(release, "skipped", f"another fault hides this one: {other.cause} at {where}")
        return TriedRelease(release, "good", f"it has another fault, at {where}")
