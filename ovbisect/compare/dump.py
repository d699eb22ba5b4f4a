"""`ovbisect dump`: one run on a device or a reference, written as a folder."""

import fnmatch
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import NamedTuple

from ovbisect.check.arithmetic import measured_if_unknown
from ovbisect.check.baseline import Baseline
from ovbisect.check.guesses import first_baseline
from ovbisect.check.tap_plan import tap_sizes
from ovbisect.check.tap_search import TappedModel, try_taps
from ovbisect.check.taps import Taps, written_tensors
from ovbisect.compare.names import file_hash, graph_hash, tensors_of
from ovbisect.disks import writing
from ovbisect.dumps.manifest import Listed, Manifest, Writer, check_new
from ovbisect.dumps.record import Item
from ovbisect.errors import InputError, OvbisectError
from ovbisect.hunt.report import environment_of
from ovbisect.judge import tolerances
from ovbisect.judge.reruns import distance
from ovbisect.model.calls import Calls
from ovbisect.model.files import short_name
from ovbisect.model.graph import Port
from ovbisect.model.probe import Probe, Record, Unrunnable
from ovbisect.runtimes import engines
from ovbisect.runtimes.pool import open_pool
from ovbisect.subject.capacity import check_memory
from ovbisect.subject.generated import workload_from_options
from ovbisect.subject.memory import tensor_windows
from ovbisect.subject.opening import open_subject
from ovbisect.subject.options import Options
from ovbisect.subject.reference import Reference
from ovbisect.subject.subject import Subject
from ovbisect.subject.workload import Workload
from ovbisect.words import choices, percent


@dataclass(frozen=True)
class Selection:
    level: int = 1
    names: Sequence[str] = ()
    """Patterns for the names of tensors or layers."""
    ops: Sequence[str] = ()


def record(path: Path, options: Options, selection: Selection, folder: Path) -> Manifest:
    check_new(folder)
    with open_pool(options.timeout, options.new_ledger()) as pool:
        reference = engines.named_reference(pool, options.device)
        if reference and (options.properties or options.skip_pass):
            raise InputError(f"{options.device} has no precision, properties or passes. Leave those options out.")
        frontend = engines.open_frontend(pool, options.device, options.announce)
        options.progress("Reading the model", 0, 0)
        subject = open_subject(frontend, path, replace(options, reference=reference.name if reference else None))
        engine = reference.name if reference else engines.split_device(options.device)[0]
        recorder = _Recorder(subject, engine, selection, folder)
        with writing("The dump", folder, "give --out another place"):
            return recorder.write(recorder.on_reference() if reference else recorder.on_device())


class _Runs(NamedTuple):
    workload: Workload
    untouched: Record
    tapped: Iterator[Record]
    """One for each window of tensors. Each is run only when the one before it was written."""


@dataclass
class _Recorder:
    subject: Subject
    engine: str
    selection: Selection
    folder: Path
    _warnings: list[str] = field(default_factory=list)
    _moved: float = 0.0

    def __post_init__(self) -> None:
        self._tensors = tensors_of(self.subject)
        self._wanted = _selected(self.subject, self._tensors, self.selection) - set(self.subject.graph.outputs.values())

    def on_device(self) -> _Runs:
        subject, target = self.subject, self.subject.target(self.engine)
        target.backend.validate(self.engine, subject.options.properties, subject.graph)
        # The reference runs too: a tap is quiet if it leaves the outputs' error against it as it is.
        baseline = first_baseline(subject, target, workload_from_options(subject))
        if baseline.failure:
            raise OvbisectError(f"{target.name} {baseline.failure} `ovbisect accuracy` locates that.")
        baseline = measured_if_unknown(baseline)
        tapped = self._quietly(baseline) if self.selection.level == 1 else self._all(baseline)
        return _Runs(baseline.workload, baseline.record, tapped)

    def _quietly(self, baseline: Baseline) -> Iterator[Record]:
        subject, model = self.subject, TappedModel(baseline)
        taps = Taps(frozenset(self._wanted & written_tensors(subject.graph, baseline.record.executed, subject.pins)))
        if not taps.candidates and (self.selection.names or self.selection.ops):
            self._warnings.append("The device writes none of the chosen tensors to memory. --level 2 records them.")
        sizes, done = tap_sizes(baseline, taps.candidates), set[Port]()
        while left := sorted(taps.kept - done):
            window = next(tensor_windows(left, sizes, subject.options.tensor_budget))
            taps, tapped = try_taps(model, taps, window)
            if taps.trouble:
                self._warnings.append(
                    f"{len(left)} tensors were left out, since the outputs change with taps or from run to run. "
                    "--level 2 records them all the same."
                )
                return
            if tapped is not None:
                done.update(window)
                yield tapped

    def _all(self, baseline: Baseline) -> Iterator[Record]:
        target, sizes = baseline.target, tap_sizes(baseline, self._wanted)
        for window in tensor_windows(sorted(self._wanted), sizes, self.subject.options.tensor_budget):
            tapped = target.run(Probe(tuple(window), baseline.calls, whole=True), f"{len(window)} taps", keep=False)
            if isinstance(tapped, Unrunnable):
                raise OvbisectError(f"With every tensor an output, {target.name} {tapped} Use --level 1.")
            self._moved = max(self._moved, distance(baseline.graph, tapped, baseline.record))
            yield tapped
        if self._moved:
            effect = "so a fault may be gone. --level 1 keeps the outputs"
            if self._moved <= tolerances.floor(baseline.record.precision).rel_l2:
                effect = "which is within rounding"
            self._warnings.append(f"Recording every tensor changed the outputs by {percent(self._moved)}, {effect}.")

    def on_reference(self) -> _Runs:
        """A reference fuses nothing, so levels 1 and 2 are the same."""
        reference, graph = self._reference_of(self.subject), self.subject.graph
        if unsupported := sorted({reference.runtime.graph.nodes[index].op for index in reference.unsupported_nodes}):
            raise InputError(
                f"{self.engine} can't run this model: it lacks {', '.join(unsupported)}. Give another device."
            )
        for workload in workload_from_options(self.subject).guesses():
            reference = self._reference_of(check_memory(self.subject, workload.calls))
            outputs = reference.start_whole(workload.calls, "the untouched model")()
            if not isinstance(outputs, Unrunnable):
                calls = range(len(workload.calls))
                ends = tuple({port: outputs[at, name] for name, port in graph.outputs.items()} for at in calls)
                untouched = Record(ends, precision=reference.backend.float_type or "f32")
                return _Runs(workload, untouched, self._computed(reference, workload.calls))
        raise InputError(f"{self.engine} {outputs} Give valid inputs with -i, or shapes with --data-shape.")

    def _reference_of(self, subject: Subject) -> Reference:
        references = filter(None, (subject.same_file_reference, subject.source_reference))
        return next(reference for reference in references if reference.runtime.engine == self.engine)

    def _computed(self, reference: Reference, calls: Calls) -> Iterator[Record]:
        sizes = {port: size * len(calls) for port, size in reference.sizes.items()}
        ports = sorted(filter(reference.pairs, self._wanted))
        for window in tensor_windows(ports, sizes, self.subject.options.tensor_budget):
            answer = reference.start(window, calls, f"{len(window)} tensors")()
            if isinstance(answer, Unrunnable):
                raise OvbisectError(f"{self.engine} {answer} Use --level 0, or choose tensors with --name.")
            yield Record(answer.feeds)

    def write(self, runs: _Runs) -> Manifest:
        subject, options, untouched = self.subject, self.subject.options, runs.untouched
        calls, name = runs.workload.calls, subject.frontend.release.device(self.engine)
        manifest = Manifest(
            complete=False,
            model=short_name(subject.model.path),
            sha256=file_hash(subject.model.path),
            graph=graph_hash(subject.graph),
            device=name,
            level=self.selection.level,
            seed=options.seed,
            precision=untouched.precision,
            arithmetic=untouched.arithmetic,
            shape=options.shape if isinstance(options.shape, str) else None,
            resets=tuple(sorted(number + 1 for number in calls.resets)),
            inputs={each.name: each.origin for each in runs.workload.labels[0].inputs},
            is_generated=runs.workload.is_generated,
            environment=environment_of(subject, {name: (subject, self.engine)}),
            settings={key: value for key, value in untouched.settings.items() if key != "SUPPORTED_PROPERTIES"},
        )
        writer, numbers = Writer(self.folder, manifest), {port: at for at, port in enumerate(self._tensors)}
        listed: dict[tuple[int, int], Listed] = {}

        def add(tensors: Calls, run: Record) -> None:
            kernels = {each.writes: each.precision for each in run.executed}
            for call, values in enumerate(tensors):
                for port, tensor in values.items():
                    options.progress("Writing the tensors", len(listed), 0)
                    item = self._tensors[port]
                    file = writer.add(numbers[port], call, item.title, tensor.load())
                    what = item.title, item.role, call + 1, item.layer, item.op, str(item.element), tensor.shape
                    listed[call, numbers[port]] = Listed(file, *what, kernels.get(port.node), item.names[1:], port)

        add(calls, untouched)
        outputs, last = set(subject.graph.outputs.values()), untouched
        for tapped in runs.tapped:
            add(Calls(tapped.calls).without(outputs), tapped)
            last = tapped if outputs <= tapped.last.keys() else last
        # The outputs are those of the last run with taps, so that they follow from its tensors.
        add(Calls(last.calls).only(outputs), last)
        tensors = tuple(listed[key] for key in sorted(listed))
        manifest = replace(
            manifest,
            complete=True,
            moved=min(self._moved, 1.0),
            warnings=tuple(self._warnings),
            executed=last.executed,
            tensors=tensors,
        )
        writer.finish(manifest)
        return manifest


def _selected(subject: Subject, tensors: Mapping[Port, Item], selection: Selection) -> set[Port]:
    """The inner tensors to record. A filter that matches nothing is a mistake."""
    inner = {port: item for port, item in tensors.items() if item.role != "input"}

    def is_named(port: Port, pattern: str) -> bool:
        names = (inner[port].layer, *(name.text for name in inner[port].names))
        return any(name == pattern or fnmatch.fnmatchcase(name, pattern) for name in names)

    def is_op(port: Port, op: str) -> bool:
        return op.lower() in (inner[port].op.lower(), subject.graph.nodes[port.node].op.lower())

    chosen = set(inner)
    for given, test, what in ((selection.names, is_named, "name"), (selection.ops, is_op, "op")):
        matches = {each: {port for port in inner if test(port, each)} for each in given}
        for each in (each for each, ports in matches.items() if not ports):
            known = dict.fromkeys(item.op if what == "op" else item.title for item in inner.values())
            raise InputError(f"--{what} {each} matches no tensor. {choices(each, known, nearest=True)}")
        chosen &= set().union(*matches.values()) if given else chosen
    if not selection.level and (selection.names or selection.ops):
        raise InputError("--level 0 records only the outputs, so there is nothing to filter. Leave it out.")
    if not chosen:
        raise InputError("No tensor matches both --name and --op. Leave one of them out.")
    return chosen if selection.level else set()
