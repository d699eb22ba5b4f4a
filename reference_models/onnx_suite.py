"""ONNX's own node tests, which the `onnx` package builds with their expected outputs. None is stored here."""

import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import onnx

from ovbisect.numerics.rounding import Array

_RTOL, _ATOL, _IN_F16 = 1e-3, 1e-5, 1e-2


class NodeCase(NamedTuple):
    folder: Path

    @property
    def name(self) -> str:
        return self.folder.name

    @property
    def model(self) -> Path:
        return self.folder / "model.onnx"

    @property
    def inputs(self) -> dict[str, Array]:
        return dict(np.load(self.folder / "inputs.npz"))

    def is_right(self, outputs: Sequence[Array]) -> bool:
        expected = list(np.load(self.folder / "expected.npz").values())
        return len(outputs) == len(expected) and all(map(_agree, outputs, expected))


def _agree(actual: Array, expected: Array) -> bool:
    if actual.shape != expected.shape:
        return False
    if expected.dtype.kind != "f":
        return bool(np.array_equal(actual, expected))
    rtol, atol = (_IN_F16, _IN_F16) if expected.dtype == np.float16 else (_RTOL, _ATOL)
    return bool(np.allclose(actual.astype(float), expected.astype(float), rtol, atol, equal_nan=True))


def write_cases(folder: Path) -> list[NodeCase]:
    """Those with plain numeric tensors, without the copies in which a function is expanded."""
    from onnx.backend.test.case.node import collect_testcases

    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        built = collect_testcases(None)
    cases = []
    for test in built:
        assert test.model is not None
        assert test.data_sets is not None
        inputs, outputs = ([_plain(value) for value in side] for side in test.data_sets[0])
        if "_expanded" in test.name or any(value is None for value in (*inputs, *outputs)):
            continue
        cases.append(case := NodeCase(folder / test.name))
        case.folder.mkdir(parents=True, exist_ok=True)
        onnx.save(test.model, case.model)
        named = {each.name: value for each, value in zip(test.model.graph.input, inputs, strict=False)}
        np.savez(case.folder / "inputs.npz", **named)  # type: ignore[arg-type]
        np.savez(case.folder / "expected.npz", *outputs)  # type: ignore[arg-type]
    return sorted(set(cases))


def _plain(value: object) -> Array | None:
    array = onnx.numpy_helper.to_array(value) if isinstance(value, onnx.TensorProto) else value
    if not isinstance(array, np.ndarray | np.generic):
        return None
    # The types of ml_dtypes can have these kinds too.
    return np.asarray(array) if array.dtype.kind in "biuf" and array.dtype.type.__module__ == "numpy" else None
