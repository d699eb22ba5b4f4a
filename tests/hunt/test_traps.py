"""Verdicts, causes and workarounds on models where a plausible answer is wrong."""

from pathlib import Path

import numpy as np
import openvino as ov
import pytest

from ovbisect.report.terminal import render
from reference_models import traps
from reference_models.builder import Builder
from reference_models.faults import FAULTS
from tests.helpers import (
    F32,
    blamed,
    converted,
    hunt,
    lone_ir,
    needs_fault,
    needs_release,
    note,
    on_onnxruntime,
    read,
    save,
)
from tests.hunt.checks import assert_repaired, reproduce


def plain_error(model, calls, properties, against=None):
    """That of the last call's output with these properties, against the same with `against`."""

    def last_output(given):
        request = ov.Core().compile_model(model, "CPU", {**F32, **given}).create_infer_request()
        return [np.array(request.infer(call)[0]) for call in calls][-1]

    actual, expected = last_output(properties), last_output(against or {})
    return np.linalg.norm(actual - expected) / np.linalg.norm(expected)


def test_a_row_that_its_mask_absorbs_passes_with_a_small_error_and_full_coverage(tmp_path):
    model, inputs = traps.masked_row()
    report = hunt(lone_ir(model, tmp_path), inputs=inputs)
    (coverage,) = report.coverage
    assert (report.verdict, report.outputs[0].statistics.rel_l2 < 1e-6) == ("pass", True)
    assert (coverage.nodes_checked, coverage.smallest_fault_everywhere < 1e-3) == (coverage.nodes, True)


def test_attention_with_large_scores_is_no_kernel_fault():
    model, inputs = traps.attention_with_large_scores(2e4)
    report = hunt(model, inputs=inputs)
    assert (report.verdict, note(report, "sensitive").nodes) == ("pass", ("attention",))
    assert report.outputs[0].statistics.rel_l2 > 1e-4


def test_scores_that_a_quantiser_erases_beside_large_boxes_are_a_finding(tmp_path):
    model, inputs = traps.detector(quantised=True)
    original = save(traps.detector(quantised=False)[0], tmp_path / "float.onnx")
    report = hunt(model, inputs=inputs, reference_model=original)
    (finding,), statistics = report.findings, report.outputs[0].statistics
    assert (finding.cause, "quantise" in finding.nodes, "[:, 4:7]" in finding.text) == ("tolerance", True, True)
    assert (statistics.rel_l2 < 0.01, statistics.worst_part.rel_l2) == (True, 1)


def test_frequencies_that_f16_rounds_are_named_and_no_workaround_claims_too_much(tmp_path):
    model, inputs = traps.rotary(4000)
    report = hunt(converted(model, tmp_path, compress=True), inputs=inputs, device=["CPU", "simulated:bf16"])
    of_weights, of_precision = (
        next(each for each in report.findings if each.cause == cause) for cause in ("tolerance", "precision")
    )
    assert (of_weights.nodes, of_weights.confirmed, of_weights.reproducer) == (("angle",), True, None)

    ir = ov.Core().compile_model(tmp_path / "beside" / "model.xml", "CPU", F32)
    actual, expected = ir(inputs)[0], on_onnxruntime(model, inputs)[0]
    error = np.linalg.norm(actual - expected) / np.linalg.norm(expected)
    assert report.outputs[0].statistics.rel_l2 == pytest.approx(error, rel=0.01)
    assert "checked" not in of_precision.workaround
    assert "still off by" in of_precision.workaround


def test_a_loss_spread_over_many_weights_names_none(tmp_path):
    b = Builder()
    x = b.input("x", b.normal(8, 32))
    for at in range(8):
        x = b.op("Tanh", f"tanh{at}", b.op("MatMul", f"dense{at}", x, b.normal(32, 32, scale=0.2)))
    report = hunt(converted(b.model(x), tmp_path, compress=True), inputs=b.inputs, max_error=1e-4)
    assert blamed(report) == [("tolerance", ())]


@pytest.mark.parametrize("precision", ["f32", "bf16"])
def test_dynamic_quantisation_is_the_cause_and_not_the_pass_that_enables_it(precision):
    """In bf16 the plugin doesn't use it, and the finding is that of the further check in f32."""
    model, inputs = traps.outliers_before_compressed_weights()
    if plain_error(model, [inputs], {}, against={"DYNAMIC_QUANTIZATION_GROUP_SIZE": "0"}) < 0.1:
        pytest.skip("this CPU has no dynamic quantisation")
    (finding,) = hunt(model, inputs=inputs, precision=precision).findings
    assert (finding.device, finding.cause, finding.nodes, finding.passes) == ("CPU", "setting", ("dense",), ())
    assert finding.workaround == "set DYNAMIC_QUANTIZATION_GROUP_SIZE=0 (checked)"


def test_a_cache_that_outliers_ruin_gets_a_reproducer_that_prints_why_it_fails():
    (model, calls), coarse = traps.cached_attention(key_bias=60), {"KV_CACHE_PRECISION": "u8"}
    if plain_error(model, calls, coarse, against={"KV_CACHE_PRECISION": "f32"}) < 0.05:
        pytest.skip("this OpenVINO's u8 cache copes with outliers")
    (finding,) = hunt(model, inputs=calls, sequence=True, config=coarse).findings
    assert (finding.cause, "attention" in finding.nodes, "(checked)" in finding.workaround) == ("setting", True, True)
    run = reproduce(finding)
    assert (run.returncode, " 0 of " in run.stdout, "relative L2 error" in run.stdout) == (1, False, True)


def test_a_fused_kernel_that_departs_from_the_specification_is_named_and_not_repaired():
    needs_release("2025.0", "errs here with or without the fusion")
    model, calls = traps.cached_attention(is_causal=True)
    (finding,) = hunt(model, inputs=calls, sequence=True).findings
    assert (finding.cause, finding.passes, "attention" in finding.nodes) == (
        "transformation",
        ("StatefulSDPAFusion",),
        True,
    )
    assert ("departs from the specification" in finding.text, finding.repaired) == (True, None)


@pytest.mark.parametrize("as_ir", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_a_misread_default_is_repaired_by_writing_it_out(as_ir, tmp_path):
    model, inputs = traps.roi_align_by_default()
    needs_fault(model, inputs)
    path = converted(model, tmp_path) if as_ir else save(model, tmp_path / "model.onnx")
    (finding,) = hunt(path, inputs=inputs).findings
    assert (finding.cause, finding.nodes, finding.confirmed) == ("conversion", ("roi",), True)
    assert "sampling_ratio=0" in finding.workaround
    assert_repaired(finding, model, inputs)


def test_onnxs_own_evaluator_stands_in_where_onnxruntime_refuses_the_file():
    model, inputs = traps.batch_first_lstm()
    assert hunt(model, inputs=inputs, locate_only=True).reference == "onnx.reference"


@pytest.mark.parametrize(("inputs", "verdict"), [(None, "inconclusive"), ("given", "diverged")])
def test_a_loss_on_generated_inputs_asks_for_real_ones_and_is_never_a_bug_report(inputs, verdict):
    model, given = traps.shifted_and_back()
    report = hunt(model, device="simulated:bf16", inputs=inputs and given)
    assert 0.05 < report.outputs[0].statistics.rel_l2 < 0.5
    assert (report.verdict, [each.is_loss for each in report.findings]) == (verdict, [True] if inputs else [])
    assert ("Give real ones with -i" in render(report), len(report.warnings)) == (not inputs, int(not inputs))
    assert not list(Path().rglob("issue.md"))


def test_a_pass_that_cancels_a_deliberate_rounding_is_named():
    model, inputs = FAULTS["add_add_rounding_trick"].build()
    needs_fault(model, inputs)
    (finding,) = hunt(model, inputs=inputs).findings
    assert (finding.nodes, finding.passes, finding.confirmed) == (("add_magic", "sub_magic"), ("AddAddFusion",), True)


def test_a_note_names_where_a_nan_begins_that_the_reference_has_too():
    b = Builder()
    x = b.op("Tanh", "tanh", b.input("x", b.normal(4, 8)))
    report = hunt(b.model(b.op("Mul", "double", b.op("Sqrt", "root", x), 2.0)), inputs=b.inputs)
    assert (report.verdict, [each.nodes for each in report.notes if "NaN" in each.text]) == ("pass", [("root",)])


@pytest.mark.parametrize("device", ["AUTO:CPU", "HETERO:CPU"])
def test_a_virtual_device_is_judged_as_the_device_that_runs(device):
    model, inputs = traps.rotary(0)
    reports = [hunt(read(model), inputs=inputs, device=each, precision="bf16") for each in ("CPU", device)]
    assert [each.verdict for each in reports] == ["pass", "pass"]
    on_the_cpu, on_the_other = ([each.precision for each in report.coverage] for report in reports)
    assert on_the_other == on_the_cpu
