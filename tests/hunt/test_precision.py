"""Losses in 16 bits, on the simulated device."""

import numpy as np
import openvino as ov
import pytest

import ovbisect
from ovbisect.report.terminal import render
from reference_models import healthy, ranges
from reference_models.builder import Builder
from reference_models.precision import LOSSES
from tests.acceptance.test_processes import endless
from tests.helpers import blamed, hunt, kinds, lone_ir, note

F16, BF16 = "simulated:f16", "simulated:bf16"


@pytest.mark.parametrize("mask_value", [-1e9, -3.4028235e38])
def test_a_mask_beyond_f16_is_no_overflow_and_the_report_says_that_it_simulates(mask_value):
    report = hunt(healthy.transformer(1, mask_value=mask_value), device=F16)
    assert (report.verdict, "This is a simulation" in note(report, "scope").text) == ("pass", True)
    assert 1e-4 < report.outputs[0].statistics.rel_l2 < 1e-2


def test_the_op_that_overflows_is_named_and_its_repair_passes():
    model, inputs = LOSSES["overflow_before_a_softmax"].build()
    report = hunt(model, device=["CPU", F16], inputs=inputs, layers=True)
    (finding,) = report.findings
    assert (finding.cause, finding.nodes, finding.kept_in_f32) == ("precision", ("product",), ("product", "back"))
    assert (report.odd_one_out, finding.reproducer, "simulation" in finding.workaround) == (F16, None, True)

    weights = next(each for each in model.graph.initializer if each.name == "spread_const1").raw_data
    spread = (inputs["x"] + np.tanh(inputs["x"])) @ np.frombuffer(weights, np.float32).reshape(32, 32)
    assert finding.needs == pytest.approx((spread**2).max(), rel=0.01)
    headroom = {layer.name: layer.headroom for layer in report.layers if layer.device == F16}
    assert headroom["product"] == pytest.approx(65504 / (spread**2).max(), rel=1e-3)
    assert [name for name, times in headroom.items() if times and times < 1] == ["product"]
    assert all(word in render(report, layers=True) for word in ("f16 headroom", "OVERFLOWS", "WRONG"))

    repaired = hunt(finding.repaired, device=F16, inputs=inputs)
    layers = {layer.name: layer for layer in repaired.layers}
    assert (repaired.verdict, layers["spread"].precision, layers["product"].precision) == ("pass", "f16", "f32")
    assert layers["product"].tolerance < layers["spread"].tolerance / 100


def test_bf16_has_the_range_that_f16_lacks_and_fewer_digits():
    report = hunt(ranges.build("gated_product", 5e6), device=[F16, BF16], locate_only=True)
    assert [finding.device for finding in report.findings] == [F16]
    assert 2e-3 < report.outputs[1].statistics.rel_l2 < 5e-2


def test_an_underflow_is_named_where_it_costs_the_outputs_and_passes_where_it_does_not():
    model, inputs = LOSSES["underflow"].build()
    (finding,) = hunt(model, inputs=inputs, device=F16).findings
    assert (finding.cause, finding.nodes, finding.needs < 1e-7) == ("precision", ("product",), True)
    b = Builder()
    x = b.input("x", b.normal(4, 32))
    tiny = b.op("Mul", "tiny", b.op("Mul", "small", x, 1e-4), 1e-4)
    assert hunt(b.model(b.op("Add", "join", x, tiny)), device=F16).verdict == "pass"


def test_a_loss_within_range_is_placed_where_it_is_made_and_cured_with_its_reader():
    model, inputs = LOSSES["cancellation"].build()
    (finding,) = hunt(model, inputs=inputs, device=F16).findings
    assert (finding.nodes, finding.kept_in_f32, finding.needs) == (("shifted",), ("shifted", "centred"), None)
    assert [each.within_limit for each in finding.remedies] == [True, True]


def test_a_constant_that_f16_clamps_is_blamed_on_its_reader():
    b = Builder()
    small = b.op("Tanh", "small", b.input("x", b.normal(4, 8, scale=1e-3)))
    (finding,) = hunt(
        b.model(b.op("Neg", "neg", b.op("Mul", "gain", small, 3e5))), device=F16, inputs=b.inputs
    ).findings
    assert (finding.nodes, finding.needs, "a constant" in finding.text) == (("gain",), 3e5, True)


def test_an_overflow_behind_another_is_cured_with_it():
    b = Builder()
    x = b.input("x", b.normal(8, 32))
    for name in ("first", "second"):
        large = b.op(
            "Mul",
            name,
            b.op("Relu", f"{name}_relu", b.op("MatMul", f"{name}_up", x, b.normal(32, 32, scale=40))),
            500.0,
        )
        x = b.op("MatMul", f"{name}_down", b.op("Abs", f"{name}_abs", large), b.normal(32, 32, scale=2e-6))
    (finding,) = hunt(b.model(x), device=F16).findings
    assert (finding.nodes, {"first", "second"} < set(finding.kept_in_f32)) == (("first",), True)


@pytest.mark.parametrize("block", ["squares_in_an_rms_norm", "cube_in_a_gelu", "exponentials"])
def test_large_values_inside_what_plugins_fuse_are_no_overflow(block):
    report = hunt(ranges.build(block, 5e6), device=F16, layers=True)
    assert (report.verdict, "loss" in kinds(report)) == ("pass", True)
    assert min(layer.headroom for layer in report.layers if layer.headroom) > 1


def test_what_the_simulation_cannot_run_is_refused_and_not_blamed(tmp_path):
    with pytest.raises(ovbisect.InputError, match="lacks Loop"):
        hunt(lone_ir(endless("RandomUniformLike"), tmp_path), device=F16)


def test_a_missing_gpu_gets_what_to_install():
    if any(name.startswith("GPU") for name in ov.Core().available_devices):
        pytest.skip("this machine has a GPU")
    with pytest.raises(ovbisect.InputError, match=r"intel-opencl-icd.*simulated:f16"):
        hunt(healthy.cnn(), device="GPU")


@pytest.mark.download
def test_minilm_whose_scores_push_its_mask_to_infinity_passes(download):
    assert hunt(download("minilm"), device=F16).verdict == "pass"


def test_a_product_that_a_plugin_may_or_may_not_fuse_with_its_scale_gets_a_warning():
    assert blamed(hunt(ranges.build("product_then_a_scale", 2e5), device=F16)) == [("precision", ("up",))]
