"""The runs that a device makes before they are asked for, while the reference works. None changes a result."""

from collections.abc import Collection
from dataclasses import replace

from ovbisect.check.baseline import Baseline
from ovbisect.check.features import switched_on
from ovbisect.check.tap_plan import candidate_taps, fit_in_one_run, tap_sizes, tapped_run, tapped_run_under
from ovbisect.check.taps import Taps
from ovbisect.judge.allowances import Feature
from ovbisect.model.probe import Probe
from ovbisect.runtimes.runtime import Prefetch, Runtime
from ovbisect.runtimes.variation import together


def start_tapped_run(baseline: Baseline) -> None:
    """Start the run with which the sweep will begin, if that is clear already."""
    if run := _first_tapped_run(baseline):
        run.start()


def start_tapped_run_on(target: Runtime, baseline: Baseline) -> None:
    """The same for a later check of these calls on another target, such as the same device in f32."""
    if _first_tapped_run(baseline):  # otherwise the later one can't be foreseen either
        untouched = target.run(Probe((), baseline.calls, whole=True), "the untouched model")
        start_tapped_run(replace(baseline, target=target, result=untouched).with_tap_forms())


def keep_the_device_busy(baseline: Baseline, taps: Taps, features: Collection[Feature]) -> None:
    """Start the run without these lossy features, which the allowances will ask for, and then what was deferred."""
    target = baseline.target
    proofs = [way for feature, way in switched_on(target, baseline.record).items() if feature in features]
    if proofs and (run := tapped_run_under(baseline, taps, together(proofs))):
        run.start()
    target.ledger.start_deferred()


def _first_tapped_run(baseline: Baseline) -> Prefetch | None:
    if baseline.failure or len(baseline.workload.runs) > 1 or baseline.subject.options.strategy == "bisect":
        return None
    if baseline.calls.feedback:  # the calls to tap are chosen later
        return None
    ports = candidate_taps(baseline, baseline.references)
    if not fit_in_one_run(baseline, Taps(ports, sizes=tap_sizes(baseline, ports))):
        return None
    return tapped_run(baseline, ports)
