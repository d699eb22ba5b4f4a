"""PyTorch's operator samples through `convert_model`: a plain comparison labels each, and then ovbisect judges it."""

import functools
import multiprocessing
import traceback
import warnings
from collections import Counter
from collections.abc import Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

import ovbisect
from ovbisect.hunt.start import hunt_in
from ovbisect.model.module_source import ModuleSource, write_module
from ovbisect.runtimes.pool import open_pool
from ovbisect.subject.options import options_from
from scripts.scoring.score import Hunted, Score, Setting

_FOR_EACH_OPERATOR = 5
_RTOL, _ATOL = 1e-4, 1e-5
_THE_OP = "op"


class Sample(NamedTuple):
    operator: str
    number: int
    folder: Path
    label: str
    """`right`, `wrong`, or `fails` if the CPU can't run what was converted."""

    def __str__(self) -> str:
        return f"{self.operator} #{self.number}"


@functools.cache
def _operators() -> dict[str, Any]:
    from reference_models.operator_samples import operators

    return operators()


def _names() -> list[str]:
    return list(_operators())


def _prepare(operator: str, folder: Path) -> list[Sample]:
    """Those of its samples that PyTorch runs and that convert, saved with their IRs."""
    from reference_models.operator_samples import samples_of

    found = []
    warnings.simplefilter("ignore")
    for number, (module, inputs) in enumerate(samples_of(_operators()[operator], _FOR_EACH_OPERATOR)):
        (own := folder / f"{operator} {number}").mkdir(exist_ok=True)
        label = _convert(module, inputs, own, is_static=False)
        if label == "fails":  # as a convolution does whose weights have a dynamic shape
            label = _convert(module, inputs, own, is_static=True)
        if label is not None:
            found.append(Sample(operator, number, own, label))
    return found


def _convert(module: Any, inputs: Sequence[Any], folder: Path, is_static: bool) -> str | None:
    """The sample's label; None if it doesn't convert, or if a plain comparison could tell nothing."""
    import openvino as ov
    import torch

    try:
        with torch.no_grad():
            expected = [each.numpy() for each in module(*(each.clone() for each in inputs))]
            shapes = [list(each.shape) for each in inputs] if is_static else None
            model = ov.convert_model(module, example_input=tuple(each.clone() for each in inputs), input=shapes)
        ov.save_model(model, folder / "model.xml", compress_to_fp16=False)
        model = ov.Core().read_model(folder / "model.xml")
        write_module(module, folder / "module")
    except Exception:
        return None
    is_random = any(op.get_type_name() in ("RandomUniform", "Multinomial") for op in model.get_ops())
    is_typed = all(port.element_type.is_static() for port in (*model.inputs, *model.outputs))
    is_real = bool(expected) and all(each.dtype.kind != "c" for each in expected)
    if is_random or not is_typed or not is_real or len(model.inputs) != len(inputs):
        return None
    np.savez(folder / "inputs.npz", *(each.numpy() for each in inputs))
    return _label(folder, expected)


def _label(folder: Path, expected: Sequence[Any]) -> str:
    import openvino as ov

    try:
        compiled = ov.Core().compile_model(folder / "model.xml", "CPU", {"INFERENCE_PRECISION_HINT": "f32"})
        results = compiled(list(np.load(folder / "inputs.npz").values()))
    except Exception:
        return "fails"
    for actual, wanted in zip((results[port] for port in compiled.outputs), expected, strict=True):
        wanted = wanted.astype(float)
        typical = np.abs(wanted[np.isfinite(wanted)]).max(initial=1)
        if actual.shape != wanted.shape or not np.allclose(actual, wanted, _RTOL, _ATOL * typical, equal_nan=True):
            return "wrong"
    return "right"


def _prepare_all(operators: Sequence[str], folder: Path) -> list[Sample]:
    """In another process, since a sample can kill it. That operator is then left out."""
    found, left = [], list(operators)
    while left:
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
            try:
                while left:
                    found += pool.submit(_prepare, left.pop(0), folder).result()
            except BrokenProcessPool:
                continue
    return found


def hunt_all(samples: Sequence[Sample], precision: str) -> list[Hunted]:
    """On one pool, since starting PyTorch takes longer than judging a sample."""
    found = []
    with open_pool(60, options_from({}).new_ledger()) as pool:
        for sample in samples:
            given = {"device": "CPU", "precision": precision, "inputs": sample.folder / "inputs.npz", "timeout": 60}
            module = ModuleSource("object", str(sample.folder / "module"), "Sandwich")
            options = options_from({**given, "reference_model": module, "out": sample.folder / f"out {precision}"})
            try:
                found.append(Hunted.of(hunt_in(pool, sample.folder / "model.xml", options).report))
            except ovbisect.OvbisectError as error:
                found.append(Hunted("refused", str(error)))
            except Exception:
                found.append(Hunted("traceback", traceback.format_exc()))
    return found


def _both_steps(work: tuple[Sequence[str], Setting]) -> list[tuple[Sample, Hunted]]:
    operators, setting = work
    samples = _prepare_all(operators, setting.folder)
    return list(zip(samples, hunt_all(samples, setting.precision), strict=True))


def _is_at_the_op(finding: ovbisect.Finding) -> bool:
    """A fault of the conversion names the module's aten op; one of the device, a node in that module's scope."""
    if finding.source is not None:
        return finding.source.module == _THE_OP and finding.source.op is not None
    return any(node.startswith(f"__module.{_THE_OP}/") for node in finding.nodes)


def scores(results: Sequence[tuple[Sample, Hunted]]) -> Iterator[Score]:
    def cases(chosen: Sequence[tuple[Sample, Hunted]]) -> list[str]:
        return [f"{sample}: {hunted.verdict}: {hunted.words[-200:]}" for sample, hunted in chosen]

    right, wrong, fails = (
        [each for each in results if each[0].label == label] for label in ("right", "wrong", "fails")
    )
    alarms = [each for each in right if each[1].verdict == "diverged" and not each[1].is_a_loss_of_precision]
    unsettled = [each for each in right if each[1].verdict not in ("pass", "diverged")]
    reported = [each for each in wrong if each[1].verdict == "diverged"]
    located = [each for each in reported if _is_at_the_op(each[1].findings[0])]
    tracebacks = [each for each in results if each[1].verdict == "traceback"]
    yield Score(
        "PyTorch's samples that are right: false alarms", len(alarms), len(right), most=0.005, cases=cases(alarms)
    )
    yield Score("  with no verdict, or inconclusive", len(unsettled), len(right), cases=cases(unsettled))
    missed = [each for each in wrong if each not in reported]
    yield Score("Those that are wrong: reported", len(reported), len(wrong), least=1, cases=cases(missed))
    astray = [each for each in reported if each not in located]
    yield Score("  at the right op", len(located), len(reported), least=0.95, cases=cases(astray))
    for cause, count in Counter(hunted.findings[0].cause for _, hunted in reported).most_common():
        operators = Counter(sample.operator for sample, hunted in reported if hunted.findings[0].cause == cause)
        yield Score(f"  with the cause {cause}", count, len(reported), cases=[", ".join(sorted(operators))])
    silent = [each for each in fails if each[1].verdict != "diverged"]
    yield Score("Those that convert and don't run: reported", len(fails) - len(silent), len(fails), cases=cases(silent))
    yield Score("Tracebacks", len(tracebacks), len(results), most=0, cases=cases(tracebacks))


def pytorch_ops(setting: Setting) -> Iterator[Score]:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        names = pool.submit(_names).result()
    chosen = setting.sample([name for name in names if not setting.ops or name in setting.ops])
    shares = [(chosen[job :: setting.jobs], setting) for job in range(setting.jobs)]
    yield from scores([result for share in setting.map(_both_steps, shares) for result in share])
