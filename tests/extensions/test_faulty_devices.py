"""Faults that need a certain CPU or release, seeded into the worker."""

import numpy as np
import pytest

from ovbisect.runtimes.engines.openvino.backend import OpenVino
from reference_models import healthy, traps
from tests.helpers import hunt, needs_bf16, on_openvino
from tests.hunt.test_draws import plus_uniform, times_noise


@pytest.fixture
def with_fault(monkeypatch):
    monkeypatch.setattr(OpenVino, "worker_role", "tests.extensions.faulty_worker")
    return lambda name: monkeypatch.setenv("FAULT", name)


@pytest.mark.slow
def test_a_fault_that_needs_shared_inputs_gets_its_condition_and_its_workaround(with_fault):
    with_fault("shared inputs")
    model, inputs = traps.masked_row()
    finding = hunt(model, inputs=inputs).findings[0]
    assert (finding.cause, "share" in finding.text) == ("history", True)
    assert ("cop" in finding.workaround, "(checked)" in finding.workaround) == (True, True)


@pytest.mark.parametrize("precision", ["f32", "bf16"])
def test_a_device_that_only_the_trials_show_to_be_unsteady_is_checked_anew(with_fault, precision):
    if precision == "bf16":
        needs_bf16()
    with_fault("unsteady once used")
    lines = []
    report = hunt(healthy.dense_layers(), precision=precision, locate_only=True, log=lines.append)
    assert any("results change from run to run" in line for line in lines)
    assert report.verdict == "diverged"
    # Every output was right until the trials.
    assert all(output.statistics.rel_l2 > 0.1 for output in report.outputs)
    assert len(report.outputs) == (2 if precision == "bf16" else 1)


def test_a_workaround_for_a_crash_must_also_avoid_the_loss_that_the_crash_hid(with_fault):
    needs_bf16()
    with_fault("crash in bf16")
    model, inputs = traps.rotary(4000)
    (finding,) = hunt(model, inputs=inputs, precision="bf16").findings
    assert (finding.cause, finding.workaround) == ("crash", "set INFERENCE_PRECISION_HINT=f32 (checked)")
    assert any("SNIPPETS" in each.remedy and each.result == "heals" for each in finding.experiments)


@pytest.mark.parametrize(
    ("fault", "model", "cause", "nodes"),
    [
        ("half of each draw", plus_uniform, "kernel", ("noise",)),
        ("one draw for ever", plus_uniform, "unknown", ("noise",)),
        ("none", plus_uniform, None, None),
        ("none", times_noise, None, None),
    ],
)
def test_a_device_whose_draws_are_wrong_does_not_pass(fault, model, cause, nodes, with_fault):
    if not on_openvino(model(), {"x": np.ones((8, 8), np.float32)})[0].any():
        pytest.skip("this OpenVINO really multiplies by zeros in the place of the draws")
    with_fault(fault)
    report = hunt(model())
    assert [(each.cause, each.nodes) for each in report.findings] == ([(cause, nodes)] if cause else [])
    assert report.verdict == ("diverged" if cause else "pass")
