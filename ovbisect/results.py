"""What a run reports. Every type is frozen, and the JSON has the same field names."""

import dataclasses
import math
from collections.abc import Iterable, Mapping, Sized
from dataclasses import dataclass, field
from typing import Any, Literal

from ovbisect.errors import InputError
from ovbisect.fuzz_results import Campaign
from ovbisect.numerics.spread import Spread
from ovbisect.numerics.statistics import Statistics

SCHEMA_VERSION = 1

Verdict = Literal["pass", "diverged", "inconclusive"]
WORST_FIRST: tuple[Verdict, ...] = ("diverged", "inconclusive", "pass")
EXIT_CODES = {"pass": 0, "diverged": 1, "inconclusive": 3}
Cause = Literal[
    "crash",
    "history",
    "precision",
    "transformation",
    "setting",
    "narrowing",
    "conversion",
    "kernel",
    "fusion",
    "memory",
    "model",
    "program",
    "tolerance",
    "unknown",
]
THE_INPUTS = "the inputs"
"""The text of a finding against saved outputs ends in this: they can't tell a wrong model from wrong inputs."""
NoteKind = Literal["loss", "tie", "random", "reference", "sensitive", "unchecked", "scope", "input"]
Status = Literal["healthy", "faulty", "not exercised", "unchecked", "differs"]
"""The last is for two records without their model, where an error may be inherited."""
Excuse = Literal["tie", "sensitive", "compressed", "quantised", "saturation", "dynamic", "cache", "reference", "digits"]


@dataclass(frozen=True)
class Rewrite:
    """The guilty rewrite, with the ops before and after it as formulas. They are equal if only attributes changed."""

    name: str
    node: str | None
    """The user's node at which the pass matched, if skipping it there alone heals the fault."""
    before: tuple[str, ...]
    after: tuple[str, ...]


@dataclass(frozen=True)
class Experiment:
    """Something that was tried on the fault's smallest model."""

    name: str
    result: Literal["heals", "still wrong", "no effect", "fails"]
    remedy: str


@dataclass(frozen=True)
class TriedRemedy:
    """A remedy for a loss of precision, as measured on the whole model."""

    name: str
    error: float | None
    """The outputs' worst relative L2 error with it. NaN if they hold a NaN or Inf too many; None if it can't run."""
    within_limit: bool


@dataclass(frozen=True)
class LossSource:
    """A tensor whose rounding to 16 bits makes a part of a loss."""

    name: str
    op: str
    what: Literal["result", "weights", "input"]
    output_error: float
    """With only this tensor rounded, and all else in f32."""


@dataclass(frozen=True)
class Share:
    """One of the things that a mixed loss is made of."""

    source: str
    output_error: float
    """With that alone."""


@dataclass(frozen=True)
class Neighbour:
    """A layer at or near a fault."""

    name: str
    op: str
    inputs: tuple[int, ...]
    """The places, in the same list, of the layers that it reads."""
    is_culprit: bool


@dataclass(frozen=True)
class Enclosure:
    """An If, a Loop or a TensorIterator in whose body a fault lies."""

    node: str
    op: str
    part: str
    """`then branch`, `else branch` or `body`."""
    iteration: int | None = None
    """For a loop: the first wrong one, counting from 1."""


@dataclass(frozen=True)
class Source:
    """Where a fault lies in the PyTorch module that the IR was converted from."""

    module: str
    """Its path, as in `named_modules()`; empty for the root."""
    module_type: str
    op: str | None
    """The aten op, such as `aten::round`. None for a line at which tracing baked something in, if no op is known."""
    file: str
    line: int
    code: str


@dataclass(frozen=True)
class Finding:
    """One fault, on one device."""

    device: str
    cause: Cause
    nodes: tuple[str, ...]
    """Names from the user's own file, in order, without constants. Empty if the fault has no known place."""
    ops: tuple[str, ...]
    text: str
    """The evidence for the cause."""
    reference: str = ""
    precision: str | None = None
    """That of the run in which it showed; None if the model never ran."""
    segment: int | None = None
    """Counting from 1, among the coverage's segments."""
    own_error: float | None = None
    """Relative L2, with the target's own inputs fed to the reference."""
    tolerance: float | None = None
    """The own error that rounding explains."""
    symptom: str = ""
    """What is wrong, where one figure can't say it: a shape, integers, NaN, a few elements."""
    reproduced: bool = False
    """Whether these nodes, cut out of the model with their context, are wrong on their own."""
    context: tuple[str, ...] = ()
    """Nodes that were found right, but without which the fault doesn't show."""
    passes: tuple[str, ...] = ()
    """The passes whose skipping heals the fault; without the pass filter, the group that holds the guilty one."""
    rewrite: Rewrite | None = None
    experiments: tuple[Experiment, ...] = ()
    needs: float | None = None
    """For an overflow or an underflow: the magnitude that the node needed."""
    kept_in_f32: tuple[str, ...] = ()
    """The nodes that the repaired model computes in f32."""
    remedies: tuple[TriedRemedy, ...] = ()
    confirmed: bool = False
    """Whether a remedy, applied to the whole model, was seen to heal this fault."""
    confirmation: str = ""
    """What that check showed, or why there was none."""
    workaround: str | None = None
    """One that needs no ovbisect, and was checked on the whole model."""
    repaired: str | None = None
    """The path of the repaired model, if that is the workaround."""
    reproducer: str | None = None
    """The folder that holds `reproduce.py`."""
    reproducer_calls: int | None = None
    """How many calls that script makes. The fault shows in the last."""
    call: int | None = None
    """The first wrong call, counting from 1; None if there was only one."""
    when: str = ""
    """That call in words, such as "decode step 1"."""
    unsteady: bool = False
    """Whether these nodes' results change from run to run."""
    neighbourhood: tuple[Neighbour, ...] = ()
    spread: Spread | None = None
    """With `layers=True`: the graph around it; and the error of its segment, or else of the worst output."""
    inside: tuple[Enclosure, ...] = ()
    """If the nodes lie in a body: the nodes around them, the outermost first."""
    source: Source | None = None
    sources: tuple[LossSource, ...] = ()
    """For a loss of precision: where it is made, the worst first."""
    shares: tuple[Share, ...] = ()
    """For a loss that several things make."""

    @property
    def kind(self) -> Literal["crash", "layer", "outputs"]:
        return "crash" if self.cause == "crash" else "outputs" if self.segment is None else "layer"

    @property
    def is_loss(self) -> bool:
        """Whether every layer is right to its precision, so that there is no bug to report."""
        is_lossy = self.cause in ("precision", "setting", "narrowing", "tolerance")
        return is_lossy and self.kind == "outputs"

    def is_at(self, kind: str, nodes: Iterable[str]) -> bool:
        """Whether another run had it too. Causes and fusions change between releases, and places don't."""
        theirs = set(nodes)
        # The layers named for a loss are only those that amplify it most.
        is_placed = self.kind != "outputs" and bool(self.nodes or theirs)
        # Another run may have blamed the If or the Loop as a whole.
        ours = (*self.nodes, *(each.node for each in self.inside))
        return self.kind == kind and not (is_placed and theirs.isdisjoint(ours))


@dataclass(frozen=True)
class Note:
    """Something to know that is no fault of the target."""

    kind: NoteKind
    text: str
    nodes: tuple[str, ...] = ()
    device: str | None = None


@dataclass(frozen=True)
class Output:
    device: str
    name: str
    sample: int
    statistics: Statistics
    call: int = 1
    """Its place among the calls that share a state, counting from 1."""


@dataclass(frozen=True)
class Step:
    """One call of a language model, with both sides fed the same tokens."""

    device: str
    sample: int
    call: int
    name: str
    tokens: int
    top1_agreement: float
    """The share of its tokens after which both sides find the same next token likeliest."""
    kl_divergence: float
    max_kl_divergence: float
    """KL(reference || target) in nats: the mean over its tokens, and the largest."""


@dataclass(frozen=True)
class ReuseCheck:
    """A way of using the model in which the device was compared with a fresh compile."""

    device: str
    name: str


@dataclass(frozen=True)
class Layer:
    """A segment, named after the node whose output was compared."""

    device: str
    reference: str
    name: str
    op: str
    nodes: tuple[str, ...]
    status: Status
    own_error: float | None
    tolerance: float | None
    position: int = 0
    """The node's place in the model, which orders the layers of several devices."""
    precision: str = "f32"
    """The lossiest that it ran in: f32, f16, bf16 or int8."""
    headroom: float | None = None
    """With `layers=True`: how many times larger its values could be and still fit f16. Below 1 they overflow."""
    own: Statistics | None = None
    accumulated: Statistics | None = None
    """With `layers=True`: the own error in full, and the error against the reference's own run."""
    call: int = 1
    """The call that these figures are from: the first in which it is faulty, or else its worst."""
    excuse: Excuse | None = None
    """Why an own error above the floor is no fault."""
    error: float | None = None
    """For two records without their model: the relative L2 error between them, which `tolerance` then limits."""


@dataclass(frozen=True)
class Loss:
    """What one quantiser, or one layer's compressed weights, cost against the float model."""

    name: str
    op: str
    nodes: tuple[str, ...]
    own_sqnr_db: float
    """With the float model's tensors as its inputs."""
    accumulated_sqnr_db: float
    """With all the quantisation before it."""
    output_error: float | None = None
    """Of the float model with this loss alone. It is measured for those with the lowest own SQNR."""


@dataclass(frozen=True)
class Coverage:
    device: str
    precision: str
    reference: str
    segments: int
    not_exercised: int
    unchecked: int
    nodes: int
    nodes_checked: int
    """The nodes in at least one segment that was compared and exercised."""
    smallest_fault: float | None
    """The smallest relative error that would have shown in a typical segment."""
    smallest_fault_everywhere: float | None
    """The same for the noisiest segment."""
    taps: int
    taps_dropped: int
    unpaired: int
    """Taps for which the reference has no tensor of that name."""


@dataclass(frozen=True)
class Input:
    name: str
    type: str
    shape: tuple[int, ...]
    origin: str


@dataclass(frozen=True)
class Cost:
    compiles: int
    probes: int
    seconds: float


@dataclass(frozen=True)
class TriedRelease:
    release: str
    result: Literal["good", "bad", "skipped"]
    reason: str = ""
    """Why it was skipped, or what else was found on it."""


@dataclass(frozen=True)
class Bisection:
    """Where a fault came or went, among releases of OpenVINO."""

    change: Literal["broke", "fixed"]
    good: str
    bad: str
    """The nearest two on either side of the change."""
    undecided: tuple[str, ...]
    """Those between them. The change may lie in any of these, which could not be judged."""
    releases: tuple[str, ...]
    tried: tuple[TriedRelease, ...]
    installs: int


@dataclass(frozen=True)
class RecordSummary:
    """A dump that was compared, and how much of it."""

    path: str
    format: str
    tensors: int
    paired: int
    unpaired: tuple[str, ...]


@dataclass(frozen=True)
class Skipped:
    """A model of a folder or a capture that was not judged."""

    model: str
    why: str


@dataclass(frozen=True)
class Program:
    """The one whose calls were recorded."""

    command: tuple[str, ...]
    exit_status: int | None
    """Below 0 if a signal ended it. None if the capture ends before it did."""
    recorders: tuple[str, ...]
    """`library`, or `python` where only Python's API was wrapped."""
    capture: str | None
    """The folder, if it was kept."""
    has_calls: bool


@dataclass(frozen=True)
class MetricResult:
    device: str
    name: str
    error: float | None
    """None if the outputs hold nothing that it measures."""
    limit: float | None


@dataclass(frozen=True)
class Configuration:
    """A saved model with its properties, as plain OpenVINO ran it."""

    name: Literal["default", "tuned", "f32"]
    precision: str
    error: float
    """On the samples of the search."""
    held_out_error: float | None
    seconds: float | None
    """For the first sample. None on a simulated device."""


@dataclass(frozen=True)
class Tuning:
    device: str
    metric: str
    limit: float
    configurations: tuple[Configuration, ...]
    """`tuned` is missing if nothing meets the limit."""
    held_out: tuple[int, ...]
    """The samples that the search never saw."""
    tries: int
    stopped: Literal["", "time", "interrupt"]
    """Why the search ended early."""
    model: str | None = None
    config: str | None = None
    properties: dict[str, str] = field(default_factory=dict)
    kept_in_f32: tuple[str, ...] = ()
    restored: tuple[str, ...] = ()
    """The quantisers that are gone, and the layers that have their float weights back."""
    products: tuple[int, int] = (0, 0)
    """How many convolutions and matrix products the execution graph shows in f32, and how many there are."""
    sources: tuple[LossSource, ...] = ()
    shares: tuple[Share, ...] = ()


@dataclass(frozen=True)
class Report:
    verdict: Verdict
    model: str
    reference: str
    findings: tuple[Finding, ...]
    notes: tuple[Note, ...]
    doubts: tuple[str, ...]
    """Why the run can't be called a pass, even where nothing was found."""
    outputs: tuple[Output, ...]
    layers: tuple[Layer, ...]
    coverage: tuple[Coverage, ...]
    inputs: tuple[Input, ...]
    """Those of the sample that was hunted on."""
    seed: int
    samples: int
    sample: int
    """The one that was hunted on, counting from 0."""
    cost: Cost
    environment: dict[str, Any] = field(default_factory=dict)
    losses: tuple[Loss, ...] = ()
    """For a quantised model against its float original, the worst first."""
    odd_one_out: str | None = None
    """With several devices: the device, or the reference, that disagrees with all the others."""
    comparison: str = ""
    """Who agrees with whom, in words."""
    sequence: bool = False
    """Whether the samples ran in order, as the calls of one sequence."""
    calls: int = 1
    """How many were made in order on one state."""
    call: int = 1
    """The first wrong one among those, or else the worst, counting from 1."""
    steps: tuple[Step, ...] = ()
    reuse: tuple[ReuseCheck, ...] = ()
    bisection: Bisection | None = None
    records: tuple[RecordSummary, ...] = ()
    warnings: tuple[str, ...] = ()
    """Losses of over 5% that are no finding only because the inputs were generated."""
    reports: tuple["Report", ...] = ()
    """For a folder or a capture: that of each model."""
    skipped: tuple[Skipped, ...] = ()
    program: Program | None = None
    metrics: tuple[MetricResult, ...] = ()
    tuning: Tuning | None = None
    models_tried: int = 0
    """By `fuzz`, in this run."""
    campaign: Campaign | None = None

    @property
    def exit_code(self) -> int:
        return EXIT_CODES[self.verdict]

    def to_dict(self) -> dict[str, Any]:
        """Plain data for strict JSON: NaN and the infinities become the strings "nan", "inf" and "-inf"."""
        fields = dataclasses.asdict(dataclasses.replace(self, reports=()))
        fields["reports"] = [report.to_dict() for report in self.reports]
        for output in fields["outputs"]:
            output.update(output.pop("statistics"))
        return {"schema_version": SCHEMA_VERSION, **strict_json(fields)}

    @staticmethod
    def from_dict(fields: Mapping[str, Any]) -> "Report":
        """The reverse of `to_dict`, for a report of this release or an earlier one."""
        import msgspec

        if (version := fields.get("schema_version")) != SCHEMA_VERSION:
            raise InputError(f"The report has schema_version {version!r}, not {SCHEMA_VERSION}. Upgrade ovbisect.")
        try:
            outputs = [{**output, "statistics": output} for output in fields.get("outputs", ())]
            report = msgspec.convert({**fields, "outputs": outputs, "reports": ()}, Report, strict=False)
            return dataclasses.replace(report, reports=tuple(map(Report.from_dict, fields.get("reports", ()))))
        except (msgspec.ValidationError, TypeError, AttributeError, RecursionError) as error:
            raise InputError(f"That is not a whole report: {error}. Give what --json wrote.") from error


def verdict_of(findings: Sized, doubts: Sized) -> Verdict:
    return "diverged" if len(findings) else "inconclusive" if len(doubts) else "pass"


def strict_json(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: strict_json(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [strict_json(item) for item in value]
    return str(value) if isinstance(value, float) and not math.isfinite(value) else value
