"""The hunt on a suspect, and the name that tells its fault from all others."""

import base64
import functools
import json
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path

from ovbisect.disks import check_temporary_room, using_temporary_files
from ovbisect.fuzzing.case import Case
from ovbisect.fuzzing.screen import Outcome, Screen, as_file, judged_in_f32, named_inputs, node_number, write_model
from ovbisect.fuzzing.target import Target
from ovbisect.fuzzing.triage import CLEARED, SHARED, gist
from ovbisect.hunt.start import hunt_in
from ovbisect.model.calls import Calls
from ovbisect.model.probe import Probe, Record
from ovbisect.numerics.rounding import Array
from ovbisect.report.findings import BUG_REPORT
from ovbisect.results import Finding, Report
from ovbisect.runtimes import engines
from ovbisect.runtimes.engines.openvino.screening import REFERENCE_KERNELS
from ovbisect.runtimes.pool import Pool
from ovbisect.scratch import temporary_folder

CASE_FILE = "case.json"
FOLDER = "$FOLDER"
"""It stands for the finding's folder in the paths and texts of a Finding, until that has its place."""
# Kernels that run any elementwise op, so that only the op tells their faults apart.
_GENERAL_KERNELS = ("Eltwise", "Subgraph", "Reference", "Math")


@dataclass(frozen=True)
class Hunted:
    name: str
    """The fault's, CLEARED or SHARED. Empty if the hunt left a doubt."""
    finding: Finding | None = None
    files: dict[str, str] = field(default_factory=dict)
    """For the finding's folder, in base64."""
    second_reference: str = ""
    right_on: dict[str, str] = field(default_factory=dict)
    """Other devices that get the model right, each with its release."""
    doubt: str = ""


def hunt_suspect(pool: Pool, target: Target, case: Case, outcome: Outcome) -> Hunted:
    """`outcome` is that of a run just before."""
    elsewhere = dict(_outcomes_elsewhere(pool, target, case))
    if target.reference and elsewhere[target.reference].kind not in ("right", "unchecked"):
        return Hunted(SHARED)
    right_on = {
        device: target.screen(pool, device).screener.version
        for device, there in elsewhere.items()
        if there.kind == "right"
    }

    with temporary_folder() as scratch, using_temporary_files():
        path = write_model(case, Path(scratch, "generated"))
        inputs = [{name: call[port] for name, port in case.graph.inputs.items()} for call in case.calls]
        options = replace(target.options(Path(scratch, "out"), len(inputs) > 1), inputs=inputs)
        report = hunt_in(pool, path, options).report
        finding = next((each for each in report.findings if not each.is_loss), None)
        if finding is None:
            return _without_a_fault(report, outcome)

        second = ""
        if finding.cause != "crash":
            opinions = dict(_second_opinions(pool, target, case))
            opinions |= {f"OpenVINO {release}": True for release in right_on.values()}
            second = next((name for name, agrees in opinions.items() if agrees), "")
            if not second and finding.confirmed:
                second = "OpenVINO with the remedy"
            if not second and opinions:
                return Hunted("", doubt=f"The interpreter and {next(iter(opinions))} disagree on the right answer.")
        check_temporary_room(has_failed=not finding.reproducer)  # a full disk costs a hunt its files
        folder = Path(finding.reproducer or Path(finding.repaired or scratch).parent)
        files = _contents(folder) if finding.reproducer or finding.repaired else {}
        if not finding.reproducer:
            files |= _contents(Path(scratch))  # the generated model itself
    files[CASE_FILE] = base64.b64encode(json.dumps(case.to_json()).encode()).decode()
    return Hunted(name_of(finding, case, outcome), moved(finding, str(folder), FOLDER), files, second, right_on)


def _without_a_fault(report: Report, outcome: Outcome) -> Hunted:
    """A hunt explains a difference. It doesn't explain a crash, nor a failure that comes and goes."""
    if report.doubts:
        return Hunted("", doubt=report.doubts[0])
    if outcome.failure is not None:
        return Hunted("", doubt=f"It failed when it was screened, and not in the hunt: {outcome.failure.reason}")
    if outcome.kind == "right":
        return Hunted("", doubt="It was right when it was run again, so its results vary from run to run.")
    return Hunted(CLEARED)


def name_of(finding: Finding, case: Case, outcome: Outcome) -> str:
    """It errs towards one name for two faults: two names for one would have people read the same report twice."""
    if finding.passes:
        return " and ".join(finding.passes)
    if outcome.failure is not None and outcome.failure.how == "threw":
        return gist(outcome.failure)
    ops = [op for op in finding.ops if op in case.ops] or finding.ops or case.ops
    if finding.cause == "crash":
        # Memory that was overwritten ends a process with any signal.
        return f"{'hang' if outcome.failure and outcome.failure.how == 'hung' else 'death'} in {ops[-1]}"
    kernel = _kernel_of(finding, outcome)
    if finding.cause == "fusion" and kernel:
        return f"fusion into {kernel}"
    if finding.cause == "setting":
        return next((each.name for each in finding.experiments if each.result == "heals"), "a setting")
    tells_little = not kernel or (kernel in _GENERAL_KERNELS and len(ops) == 1)
    return f"wrong {ops[-1] if tells_little else kernel}"


def moved(finding: Finding, old: str, new: str) -> Finding:
    """With another folder in its paths."""

    def in_place(text: str | None) -> str | None:
        return text and text.replace(old, new)

    return replace(
        finding,
        reproducer=in_place(finding.reproducer),
        repaired=in_place(finding.repaired),
        workaround=in_place(finding.workaround),
    )


def _kernel_of(finding: Finding, outcome: Outcome) -> str:
    """The kind of the kernel that holds most of the finding's nodes."""
    numbers = {node_number(name) for name in finding.nodes} - {None}
    held = {kernel.kind: len(numbers.intersection(map(node_number, kernel.names))) for kernel in outcome.kernels}
    return max(sorted(held), key=held.__getitem__) if any(held.values()) else ""


def _contents(folder: Path) -> dict[str, str]:
    files = [each for each in (*folder.iterdir(), *folder.glob(f"{BUG_REPORT}/*")) if each.is_file()]
    return {each.relative_to(folder).as_posix(): base64.b64encode(each.read_bytes()).decode() for each in files}


def _outcomes_elsewhere(pool: Pool, target: Target, case: Case) -> Iterator[tuple[str, Outcome]]:
    """Tries the device of `-r`; and for a target in another release, the same device in the installed one."""
    engine, release = engines.split_device(target.device)
    for device in dict.fromkeys(filter(None, (target.reference, release and engine))):
        yield device, target.screen(pool, device).one(case)


def _second_opinions(pool: Pool, target: Target, case: Case) -> Iterator[tuple[str, bool]]:
    """Each reference that can run the model, with whether it agrees with the interpreter."""
    screen, calls = target.screen(pool, engines.split_device(target.device)[0]), case.without_state()
    for ask in (functools.partial(_by_a_reader_of_onnx, pool), functools.partial(_by_the_reference_kernels, screen)):
        answers = [(call, answer) for call in calls if (answer := ask(call)) is not None]
        if answers and len(answers) == len(calls):
            kinds = {judged_in_f32(call, [outputs]).kind for call, (_, outputs) in answers}
            if "wrong" in kinds or kinds == {"right"}:
                yield answers[0][1][0], kinds == {"right"}
    # Other code of the plugin runs these forms. If that is wrong too, it says nothing.
    has_other_form = bool(calls) and (case.is_dynamic or bool(case.graph.writers))
    if has_other_form and all(screen.one(call).kind == "right" for call in calls):
        yield f"{screen.screener.engine} with static shapes and no state", True


def _by_a_reader_of_onnx(pool: Pool, case: Case) -> tuple[str, list[Array]] | None:
    with as_file(replace(case, form="onnx"), pool) as path:
        backend = engines.independent_reader(pool, path)
        if backend is None:
            return None
        model, (inputs,) = backend.read(path)(), named_inputs(case)
        calls = Calls.of({port: inputs[name] for name, port in model.graph.inputs.items()})
        result = backend.runtime(model).run(Probe((), calls, whole=True), "a second opinion", keep=False)
    if not isinstance(result, Record):
        return None
    return backend.name, [result.last[model.graph.outputs[name]].load() for name in case.graph.outputs]


def _by_the_reference_kernels(screen: Screen, case: Case) -> tuple[str, list[Array]] | None:
    with as_file(replace(case, form="ir"), screen.screener.backend.pool) as path:
        outputs = screen.screener.evaluate(path, named_inputs(case)[0])
    return None if outputs is None else (REFERENCE_KERNELS, outputs)
