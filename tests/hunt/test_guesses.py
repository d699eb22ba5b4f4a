"""Sizes and values that ovbisect made up are never the model's fault."""

import numpy as np
import pytest

import ovbisect
from reference_models.builder import Builder
from tests.helpers import blamed, hunt, lone_ir, note, on_onnxruntime, only_some


def over_time(*layers):
    """A model on [1,8,T], for which the usual T of 32 is too short."""
    b = Builder()
    x = b.input("x", b.normal(1, 8, 128), [1, 8, "T"])
    for number, (op, operands, attributes) in enumerate(layers):
        x = b.multi(op, f"layer{number}", 2 if op == "TopK" else 1, x, *operands, **attributes)[0]
    return b.model(x)


TOO_SHORT = {
    "a wide window": over_time(("MaxPool", [], {"kernel_shape": [64], "strides": [64]})),
    "a wide reflection": over_time(("Pad", [[0, 0, 64, 0, 0, 64]], {"mode": "reflect"})),
    "a long list": over_time(("TopK", [[100]], {})),
    "nothing left": over_time(("Slice", [[64], [9999], [2]], {}), ("Tanh", [], {})),
}


@pytest.mark.parametrize("as_ir", [False, True])
@pytest.mark.parametrize("name", only_some(TOO_SHORT, ["a wide window"], pytest.mark.slow))
def test_a_size_is_chosen_that_the_model_admits(name, as_ir, tmp_path):
    report = hunt(lone_ir(TOO_SHORT[name], tmp_path) if as_ir else TOO_SHORT[name])
    assert (report.verdict, blamed(report)) == ("pass", [])
    assert report.inputs[0].shape[-1] > 100


def test_a_skipped_size_that_onnxruntime_runs_is_told_and_the_users_own_is_judged():
    if not on_onnxruntime(TOO_SHORT["a wide window"], {"x": np.ones((1, 8, 32), np.float32)})[0].size:
        pytest.skip("this onnxruntime gives nothing for that size")
    assert "x[1,8,32]" in note(hunt(TOO_SHORT["a wide window"]), "scope").text
    assert blamed(hunt(TOO_SHORT["a wide window"], data_shape="[1,8,32]", locate_only=True)) == [("crash", ("layer0",))]


@pytest.mark.slow
def test_a_model_that_admits_no_size_is_not_blamed(tmp_path):
    model = over_time(("MaxPool", [], {"kernel_shape": [2**21], "strides": [2**21]}))
    with pytest.raises(ovbisect.InputError, match="--data-shape"):
        hunt(model)


@pytest.mark.parametrize("as_ir", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_other_shapes_that_the_reference_refuses_are_not_history(as_ir, tmp_path):
    """Below 64, nothing is left to resize back. The CPU then returns whatever its memory held."""
    b = Builder()
    x = b.input("x", b.normal(1, 8, 128), [1, 8, "T"])
    small = b.op("Resize", "down", x, "", [1, 1, 1 / 64])
    model = b.model(b.op("Resize", "up", small, "", "", b.op("Shape", "shape", x)))
    report = hunt(lone_ir(model, tmp_path) if as_ir else model, inputs=b.inputs, thorough=True)
    assert (report.verdict, blamed(report)) == ("pass", [])
    assert "other shapes" in [each.name for each in report.reuse]
    generated = hunt(lone_ir(model, tmp_path) if as_ir else model)
    assert (generated.verdict, generated.reference) == ("pass", "numpy" if as_ir else "onnxruntime")
