"""`--metric`: what `--max-error` limits in place of the relative L2 error."""

import functools
import math
import re
import runpy
import statistics
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from ovbisect.errors import InputError
from ovbisect.model.outputs import Outputs
from ovbisect.numerics import task_errors
from ovbisect.numerics.rounding import Array
from ovbisect.words import choices

Arrays = Mapping[str, Array]
_OfOneOutput = Callable[[Array, Array], float | None]
_BUILT_IN: dict[str, _OfOneOutput] = {
    "cosine": task_errors.cosine_distance,
    "kl": task_errors.kl_divergence,
    "iou": task_errors.mask_distance,
    "boxes": task_errors.unmatched_boxes,
    "psnr": task_errors.noise_over_peak,
}
_TOP_K = re.compile(r"top-?([1-9]\d{0,5})")
_FILE = re.compile(r"(.+\.py)(?::(\w+))?", re.IGNORECASE)
# Their errors never exceed 1, or at 1 the output is noise.
_SHARES = ("top", "iou", "boxes", "psnr")


@dataclass(frozen=True)
class Metric:
    name: str
    of_one_call: Callable[[Arrays, Arrays], float | None]
    """None if the outputs hold nothing that it measures."""
    is_a_rate: bool = False
    """Whether it counts misses. Over several calls it is then their mean, and otherwise their worst."""

    def by_call(self, actual: Outputs, expected: Outputs) -> dict[int, float]:
        calls, names = (dict.fromkeys(part) for part in zip(*actual, strict=True))
        found = {}
        for call in calls:
            sides = ({name: side[call, name].load() for name in names} for side in (actual, expected))
            if (error := self.of_one_call(*sides)) is not None:
                found[call] = math.inf if math.isnan(error) else error
        return found

    def overall(self, errors: Iterable[float]) -> float | None:
        found = list(errors)
        return (statistics.fmean(found) if self.is_a_rate else max(found)) if found else None


def read_metric(given: object, limit: float | None) -> Metric:
    """From a name, `FILE.py:NAME` or a function."""
    if callable(given):
        return _of_the_user(getattr(given, "__name__", "the metric"), given)
    if file := _FILE.fullmatch(str(given)):
        return _of_the_user(file[2] or "metric", _load(Path(file[1]), file[2] or "metric"))
    name = str(given).lower()
    top = _TOP_K.fullmatch(name)
    if not top and name not in _BUILT_IN:
        known = choices(name, ["top1", "top5", *_BUILT_IN])
        raise InputError(f"There is no metric {given}. {known} For your own, write FILE.py:NAME.")
    if name.startswith(_SHARES) and limit is not None and limit >= 1:
        example = "10^(-PSNR/20), so 40 dB is 0.01" if name == "psnr" else "the share that differs, so 5% is 0.05"
        raise InputError(f"--max-error {limit:g} would pass anything. The error of {name} is {example}.")
    measure = functools.partial(task_errors.top_k, k=int(top[1])) if top else _BUILT_IN[name]
    return Metric(name, functools.partial(_of_the_worst_output, measure), is_a_rate=bool(top) or name == "boxes")


def _of_the_worst_output(measure: _OfOneOutput, actual: Arrays, expected: Arrays) -> float | None:
    errors = [_of_one_output(measure, actual[name], expected[name]) for name in actual]
    return max((error for error in errors if error is not None), default=None)


def _of_one_output(measure: _OfOneOutput, actual: Array, expected: Array) -> float | None:
    counts_may_differ = measure is task_errors.unmatched_boxes
    if actual.shape == expected.shape:
        is_finite = np.isfinite(expected)
        if not np.isfinite(actual[is_finite]).all() or not np.array_equal(
            actual[~is_finite], expected[~is_finite], True
        ):
            return math.inf
        if not is_finite.any():
            return None
        if not is_finite.all():  # masks, which both sides share
            lowest = expected[is_finite].min()
            actual, expected = (np.where(is_finite, each, lowest) for each in (actual, expected))
    elif not counts_may_differ:
        return math.inf
    return measure(actual, expected)


def _load(path: Path, name: str) -> Any:
    if not path.is_file():
        raise InputError(f"The metric's file {path} doesn't exist. Check its path.")
    try:
        function = runpy.run_path(str(path)).get(name)
    except (Exception, SystemExit) as error:
        raise InputError(f"{path} failed as it was run: {error!r}. Mend it.") from error
    if not callable(function):
        raise InputError(f"{path} has no function {name}. Write `def {name}(actual, expected)`, or give FILE.py:NAME.")
    return function


def _of_the_user(name: str, function: Callable[..., Any]) -> Metric:
    def of_one_call(actual: Arrays, expected: Arrays) -> float:
        copies = ({key: np.array(values) for key, values in side.items()} for side in (actual, expected))
        try:
            return float(function(*copies))
        except (Exception, SystemExit) as error:
            raise InputError(
                f"The metric {name} failed: {error!r}. It gets two dicts with the outputs {', '.join(actual)}, "
                "and must return one number."
            ) from error

    return Metric(name, of_one_call)
