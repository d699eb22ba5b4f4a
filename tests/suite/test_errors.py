"""Errors that grow, findings that are accepted, and limits by output."""

import json
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import openvino as ov
import pytest

from ovbisect.results import Note, Report
from ovbisect.results.gate import Known
from ovbisect.suite.errors import Errors, accepts, known
from ovbisect.suite.gate import Gate
from ovbisect.suite.judge import judge
from reference_models import stateful, traps
from reference_models.builder import Builder
from reference_models.faults import FAULTS
from tests.helpers import command, needs_fault, save
from tests.suite.checks import SMALLEST, check, edit_baseline, places, record, suite_in

SAMPLES = Path(__file__).parents[1] / "samples"
SAMPLE = Report.from_dict(json.loads((SAMPLES / "report-v1.json").read_text()))


def run_with(error, own=1e-7, excuse=None, hardware="first", notes=()):
    """The errors of a healthy run with one output and one layer."""
    output, layer = SAMPLE.outputs[0], replace(SAMPLE.layers[0], status="healthy", own_error=own, excuse=excuse)
    environment = {"devices": {"CPU": hardware}, "releases": {"CPU": "2026.5.1"}}
    outputs = (replace(output, statistics=replace(output.statistics, rel_l2=error)),)
    changed = replace(SAMPLE, findings=(), notes=notes, outputs=outputs, layers=(layer,), environment=environment)
    return Errors(changed, "CPU")


def is_regression(before, now):
    recorded = before.record("model", {})
    return bool(now.grown(recorded)) and not now.excuse(recorded)


def test_what_counts_as_growth():
    assert not is_regression(run_with(1e-8), run_with(1e-5))
    assert is_regression(run_with(1e-8), run_with(1e-4))
    assert not is_regression(run_with(1e-3), run_with(1.9e-3))
    assert is_regression(run_with(1e-3), run_with(2.2e-3))


def test_chance_excuses_growth_only_while_no_layer_gets_worse():
    sensitive = (Note("sensitive", "it amplifies rounding"),)
    assert not is_regression(run_with(1e-6), run_with(0.1, 1e-3, "tie", notes=sensitive))
    assert is_regression(run_with(1e-6), run_with(0.1, 1e-2, "cache", notes=sensitive))


def test_only_other_hardware_excuses_a_loss_that_depends_on_it():
    assert not is_regression(run_with(1e-6), run_with(1e-2, 1e-2, "dynamic", "second"))
    assert is_regression(run_with(1e-6), run_with(1e-2, 1e-2, "dynamic", "first"))
    assert is_regression(run_with(1e-6), run_with(1e-2, 1e-2, "cache", "second"))
    assert is_regression(run_with(1e-3, 1e-3, "dynamic"), run_with(1e-2, 1e-2, "dynamic", "second"))


def test_an_update_keeps_a_record_until_it_is_beyond_noise():
    before = run_with(1e-3).record("model", {})
    for error, is_kept in ((1.5e-3, True), (6e-4, True), (3e-3, False), (1e-4, False)):
        now = run_with(error, hardware="second")
        assert (now.settled(before, now.record("model", {})) is before) == is_kept


def test_an_accepted_finding_covers_its_own_place_and_size_only():
    finding = replace(SAMPLE.findings[0], own_error=0.01)
    accepted = [known(finding)]
    assert accepts(accepted, replace(finding, cause="unknown", nodes=("neighbour", finding.nodes[-1]), own_error=0.015))
    assert not accepts(accepted, replace(finding, nodes=("elsewhere",)))
    assert not accepts(accepted, replace(finding, own_error=0.05))
    assert not accepts(accepted, replace(finding, cause="crash"))
    assert not accepts([Known("outputs", "tolerance")], finding)


@pytest.mark.slow
def test_a_finding_is_new_until_accepted_and_announced_once_fixed(tmp_path):
    model, inputs = FAULTS["softmax_fusion_keepdims0"].build()
    needs_fault(model, inputs)
    save(model, tmp_path / "model.onnx")
    record(suite := suite_in(tmp_path, SMALLEST + 'skip_pass = "SoftmaxFusion"'))

    (finding,) = check(suite_in(tmp_path)).report.findings
    assert (finding.passes, finding.confirmed) == (("SoftmaxFusion",), True)
    assert Path(finding.reproducer, "reproduce.py").exists()

    record(suite)
    result = check(suite)
    assert (result.verdict, result.report.findings, result.fixed) == ("pass", (), ())
    assert [(each.nodes, each.reproducer) for each in result.accepted] == [(finding.nodes, None)]

    result = check(suite_in(tmp_path, SMALLEST + 'skip_pass = "SoftmaxFusion"'))
    assert (result.verdict, [each.nodes for each in result.fixed]) == ("pass", [finding.nodes])


@pytest.mark.slow
def test_a_loss_that_is_only_warned_of_is_shown_and_not_called_fixed(tmp_path):
    save(traps.shifted_and_back()[0], tmp_path / "model.onnx")
    simulated = SMALLEST + 'devices = ["simulated:bf16"]\n'
    assert len(record(suite_in(tmp_path, simulated + "max_error = 0.05")).accepted) == 1
    run = command("gate", suite_in(tmp_path, simulated))
    assert (run.status, "Give real ones" in " ".join(run.out.split()), "is gone" in run.out) == (0, True, False)


@pytest.mark.parametrize("is_stored", [True, pytest.param(False, marks=pytest.mark.slow)])
def test_a_recorded_loss_on_generated_inputs_is_green_until_it_grows(is_stored, tmp_path):
    """The stored baseline is of a release in which such a loss was a pass."""
    save(traps.shifted_and_back(100.0)[0], tmp_path / "model.onnx")
    suite = suite_in(tmp_path, SMALLEST + 'devices = ["simulated:bf16"]\n')
    if is_stored:
        shutil.copy(SAMPLES / "gate-v2" / "with-a-loss.json", tmp_path / "ovbisect.baseline.json")
    else:
        record(suite)
    result = check(suite)
    assert (result.verdict, 0.05 < result.output_error < 0.5, len(result.report.warnings)) == ("pass", True, 1)

    # A little over twice the recorded error is within the allowance for rounding, and is a new loss all the same.
    for share, layers, verdict in ((0.45, None, "inconclusive"), (0.1, {}, "diverged")):
        edits = {"outputs": {"tanh_out": share * result.output_error}}
        if layers is not None:  # growth is put down to chance while no layer got worse
            edits["layers"] = layers
        edit_baseline(suite, lambda entry, edits=edits: entry.update(edits))
        assert check(suite).verdict == verdict


def test_a_loss_that_shows_in_no_output_is_recorded_too():
    small, large = (replace(run_with(1e-7), open_loss=size) for size in (0.0, 0.2))
    before, after = small.record("model", {}), large.record("model", {})
    assert (large.are_recorded_in(before), large.are_recorded_in(after)) == (False, True)
    assert large.settled(before, after) == after


@pytest.mark.slow
def test_an_error_that_grew_is_hunted_to_its_setting(tmp_path):
    ov.save_model(stateful.decoder(), tmp_path / "model.xml")
    text = '[[model]]\npath = "model.xml"\nsteps = 2\nconfig.KV_CACHE_PRECISION = "{}"'
    record(suite_in(tmp_path, text.format("f16")))
    result = check(suite_in(tmp_path, text.format("u8")))
    (finding,) = result.report.findings
    assert (finding.cause, set(finding.ops), finding.confirmed) == ("setting", {"ScaledDotProductAttention"}, True)
    assert "the error of logits grew" in finding.text
    assert "KV_CACHE_PRECISION=f16" in finding.workaround
    assert result.baseline_error < result.output_error < 0.05


def test_limits_for_one_output_tighten_and_loosen(tmp_path):
    b = Builder()
    x = b.input("x", b.normal(16, 16))
    coarse = b.op("Sub", "coarse", b.op("Add", "shift", b.op("Tanh", "tanh", x), 900.0), 900.0)
    save(b.model(coarse, b.op("Sigmoid", "fine", x)), tmp_path / "model.onnx")
    text = SMALLEST + 'devices = "simulated:f16"\n[model.output.coarse_out]\nmax_error = 0.9\n'
    assert record(suite_in(tmp_path, text)).accepted == ()
    assert np.isclose(check(suite_in(tmp_path, text)).output_error, 0.25, atol=0.15)

    result = check(suite_in(tmp_path, text + "[model.output.fine_out]\nmax_error = 1e-6"))
    assert [cause for cause, _ in places(result)] == ["precision"]
    assert "the limit of 1e-06 for fine_out" in result.report.findings[0].text
    assert "Did you mean fine_out" in check(suite_in(tmp_path, text + "[model.output.fine]\natol = 1")).error


def test_a_precision_that_was_not_used_is_no_pass(tmp_path):
    b = Builder()
    save(b.model(b.op("Tanh", "tanh", b.input("x", b.normal(4)))), tmp_path / "model.onnx")
    record(suite := suite_in(tmp_path))
    edit_baseline(suite, lambda entry: entry.update(precision="bf16"))
    assert "The baseline is of a run in bf16" in check(suite).report.doubts[0]
    if "FP16" not in ov.Core().get_property("CPU", "OPTIMIZATION_CAPABILITIES"):
        (task,) = Gate(suite_in(tmp_path, SMALLEST + 'precisions = "f16"'), update=True).tasks
        judged = judge(task)
        assert (judged.result.verdict, judged.recorded) == ("inconclusive", None)
        assert "so f16 was not checked" in judged.result.report.doubts[0]
