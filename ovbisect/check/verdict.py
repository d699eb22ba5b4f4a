"""The verdict: a pure function of the Checks and the user's limits. It runs nothing."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from ovbisect import results
from ovbisect.check.accounts import OutputLoss, Overrun, Unexplained, over_the_limit
from ovbisect.check.check import Check, MaskedFault, Reuse
from ovbisect.check.judgement import Gap, SegmentResult, Sweep
from ovbisect.model.outputs import worst
from ovbisect.model.probe import Unrunnable
from ovbisect.numerics import tolerances
from ovbisect.numerics.statistics import Statistics
from ovbisect.subject.options import Options
from ovbisect.words import counted, percent

# How each kind of gap completes "On CPU, 3 nodes ...". The first that a check has is told.
_GAPS = {
    "no reference": (
        "had no independent reference. Give another file of the model with --reference-model, or accept that with "
        "--allow-unchecked."
    ),
    "noisy taps": "went unchecked, since too many taps change the outputs. Accept that with --allow-unchecked.",
    "too sensitive": (
        "went unchecked, since rounding alone can move them too far to tell a fault from it. Try other inputs with -i, "
        "or accept that with --allow-unchecked."
    ),
    "bisection stopped": "went unchecked, since the bisection stops at the first fault.",
}


@dataclass(frozen=True, eq=False)
class Problem:
    """A reason for the verdict `diverged`."""

    check: Check


@dataclass(frozen=True, eq=False)
class Crash(Problem):
    failure: Unrunnable


@dataclass(frozen=True, eq=False)
class FaultySegment(Problem):
    sweep: Sweep
    result: SegmentResult
    number: int
    """Its place in the sweep, counting from 1."""


@dataclass(frozen=True, eq=False)
class FaultyBody(Problem):
    fault: MaskedFault


@dataclass(frozen=True, eq=False)
class ExcessiveLoss(Problem):
    loss: OutputLoss
    overrun: Overrun


@dataclass(frozen=True, eq=False)
class BrokenLimit(Problem):
    """No segment is faulty and no loss is too large, but an output fails a test of its own."""

    text: str


@dataclass(frozen=True, eq=False)
class UnexplainedReuse(Problem):
    """A used model gives other outputs than a fresh one, and no segment shows why."""

    reuse: Reuse


class Doubt(NamedTuple):
    """A reason why a check can't be called a pass, even if nothing was found."""

    check: Check
    text: str
    reuse: Reuse | None = None
    """The trial of a used model that it is about, if any."""


@dataclass(frozen=True)
class Verdict:
    problems: tuple[Problem, ...] = ()
    doubts: tuple[Doubt, ...] = ()
    warnings: tuple[ExcessiveLoss, ...] = ()
    """The losses that would be problems if the inputs were the user's own."""

    @property
    def status(self) -> results.Verdict:
        return results.verdict_of(self.problems, self.doubts)

    def __add__(self, other: "Verdict") -> "Verdict":
        return Verdict(self.problems + other.problems, self.doubts + other.doubts, self.warnings + other.warnings)


def decide(checks: Sequence[Check], options: Options) -> Verdict:
    """`diverged` if there is any problem, else `inconclusive` if there is any doubt, else `pass`."""
    verdict = Verdict()
    for check in checks:
        of_this_check = _on_its_own(check, options)
        for reuse in check.reuse:
            of_this_check += _of_reuse(check, reuse, options, is_clean=of_this_check.status == "pass")
        verdict += of_this_check
    return verdict


def _on_its_own(check: Check, options: Options) -> Verdict:
    faults = _faults(check)
    doubts = list(_doubts_of_coverage(check, options))
    if not faults:
        doubts += _doubts_of_outputs(check, options)
    losses = _excessive_losses(check, options, check.baseline.workload.is_generated)
    problems = faults or losses or _broken_limits(check, options)
    warnings = [] if problems else _excessive_losses(check, options, is_generated=False)
    return Verdict(tuple(problems), tuple(Doubt(check, text) for text in (*doubts, *check.doubts)), tuple(warnings))


def _faults(check: Check) -> list[Problem]:
    if check.baseline.failure:
        return [Crash(check, check.baseline.failure)]
    found: list[Problem] = []
    for sweep in check.sweeps:
        for number, result in enumerate(sweep.results, start=1):
            if result.is_faulty:
                found.append(FaultySegment(check, sweep, result, number))
    return [*found, *(FaultyBody(check, fault) for fault in check.masked)]


def _excessive_losses(check: Check, options: Options, is_generated: bool) -> list[ExcessiveLoss]:
    """One for each source. Where several references show it, the last counts, since the report is against that."""
    if options.metric_limit is not None:
        return _losses_over_the_metric(check, options)
    found = {}
    for account in check.accounts:
        if isinstance(account, OutputLoss) and (overrun := over_the_limit(account.errors, options, is_generated)):
            found[account.kind] = ExcessiveLoss(check, account, overrun)
    return list(found.values())


def _losses_over_the_metric(check: Check, options: Options) -> list[ExcessiveLoss]:
    """The metric is of the whole run, so the largest loss answers for it."""
    losses = [account for account in check.accounts if isinstance(account, OutputLoss)]
    if not losses or not (cost := _over_the_metric(check, options)):
        return []
    loss = max(reversed(losses), key=lambda each: worst(each.errors))
    (_, name), error = max(loss.errors.items(), key=lambda each: each[1].size)
    return [ExcessiveLoss(check, loss, Overrun(error, name, f"--max-error {options.metric_limit:g}", cost))]


def _over_the_metric(check: Check, options: Options) -> str:
    """The error in words, if it is over its limit."""
    if options.metric is None or options.metric_limit is None:
        return ""
    error = check.whole_baseline.metric_error
    return f"an error of {error:.3g} by {options.metric.name}" if error and error > options.metric_limit else ""


def _broken_limits(check: Check, options: Options) -> list[Problem]:
    """The first, in any sample."""
    if cost := _over_the_metric(check, options):
        return [BrokenLimit(check, f"the outputs have {cost}, over --max-error {options.metric_limit:g}")]
    for outputs in check.samples.outputs if check.samples else ():
        for output in outputs:
            if text := broken_limit(output.name, output.statistics, options):
                return [BrokenLimit(check, text)]
    return []


def broken_limit(name: str, stats: Statistics, options: Options) -> str | None:
    """How an output fails whatever the segments show, in words."""
    limits = options.limits(name)
    if stats.nan > stats.reference_nan or stats.nan + stats.inf > stats.reference_nan + stats.reference_inf:
        theirs = f"{stats.reference_nan:,} and {stats.reference_inf:,}"
        return f"{name} has {stats.nan:,} NaN and {stats.inf:,} Inf, where the reference has {theirs}"
    if limits.are_by_element and stats.outside_limits:
        return f"{100 * stats.outside_limits:.3g}% of {name} lies outside the limits"
    if limits.max_error is not None and stats.shape != stats.reference_shape:
        return f"{name} has another shape than the reference's"
    if limits.max_error is not None and (stats.rel_l2 or 0) > limits.max_error:
        return f"{name} is off by {percent(stats.rel_l2 or 0)}, over {options.words_for_limit(name)}"
    if limits.max_error is not None and (part := stats.worst_part) and part.rel_l2 > limits.max_error:
        return f"{name}{part.subscript} is off by {percent(part.rel_l2)}, over {options.words_for_limit(name)}"
    return None


def _doubts_of_coverage(check: Check, options: Options) -> Iterator[str]:
    for sweep in check.sweeps:
        if sweep.unproven:
            flags = " ".join(f"-c {key}={value}" for key, value in sweep.unproven.items())
            yield (
                f"The errors of {check.device} fit a lossy setting, and a dump can't prove that. Dump it with {flags}."
            )
    if gaps := _doubtful_gaps(check, options):
        count = len({name for _, names in gaps for name in names})
        kinds = {gap.kind for gap, _ in gaps}
        why = next(text for kind, text in _GAPS.items() if kind in kinds)
        yield f"On {check.device}, {counted(count, 'node')} {why}"


def _doubtful_gaps(check: Check, options: Options) -> Sequence[tuple[Gap, tuple[str, ...]]]:
    if options.allow_unchecked or check.baseline.failure:
        return ()
    if check.baseline.record.precision == "f32" or not check.target.backend.can_rerun:
        return check.gaps
    # What 16 bits do to a sensitive layer is a loss, which the outputs' limit judges. The run in f32 checks the layer.
    return [(gap, names) for gap, names in check.gaps if gap.kind != "too sensitive"]


def _doubts_of_outputs(check: Check, options: Options) -> Iterator[str]:
    """With no fault, a pass still needs something compared, and a reason for any difference."""
    statuses = {result.judgement.status for sweep in check.sweeps for result in sweep.results}
    if statuses == {"unchecked"}:  # other inputs wouldn't change that
        if not _doubtful_gaps(check, options):
            yield f"On {check.device} nothing was compared: every segment is unchecked."
    elif "healthy" not in statuses:
        yield (
            f"On {check.device} nothing was compared: every segment is unchecked, or empty, constant or NaN on both "
            "sides. Give inputs that exercise the model with -i."
        )
    elif check.nan_outputs and len(check.nan_outputs) >= len(check.graph.outputs):
        yield f"On {check.device} every output is NaN throughout. Give valid inputs with -i."
    elif check.nan_outputs and not options.allow_unchecked:
        yield (
            f"On {check.device} the output {check.nan_outputs[0]} is NaN throughout, so it could not be compared. "
            "Give valid inputs with -i, or accept that with --allow-unchecked."
        )
    if options.metric is not None and check.whole_baseline.metric_error is None:
        yield f"On {check.device} {options.metric.name} found nothing to compare. Give other inputs or another metric."
    if check.baseline.reported_against is None and not options.allow_unchecked:
        for sweep in check.sweeps:
            yield f"{sweep.reference.label} can't run the whole model, so no output was compared."
    for account in check.accounts:
        if isinstance(account, Unexplained):
            yield (
                f"On {check.device} the outputs differ from {account.reference}'s by {percent(account.size)}, "
                "and no reason was found."
            )


def _of_reuse(check: Check, reuse: Reuse, options: Options, is_clean: bool) -> Verdict:
    """`is_clean` is whether nothing was held against the device so far."""
    if reuse.check is None:
        return Verdict()
    if faults := _faults(reuse.check):
        return Verdict(tuple(faults))
    # A loss or a limit is left to the first check, which judged it on the user's own inputs.
    # It counts here only as a sign that the movement has no harmless reason.
    if not is_clean or _on_its_own(reuse.check, options).status == "pass":
        return Verdict()
    if reuse.moved > options.limits().most_loss:
        return Verdict((UnexplainedReuse(check, reuse),))
    if reuse.moved > tolerances.floor(reuse.check.baseline.output_precision).rel_l2:
        text = f"On {check.device} {reuse.movement}, and no reason was found."
        return Verdict(doubts=(Doubt(check, text, reuse),))
    return Verdict()
