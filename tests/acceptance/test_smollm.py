"""SmolLM2-135M as optimum-intel exports it. The export needs PyTorch, and each hunt about a minute."""

import subprocess
from pathlib import Path

import openvino as ov
import pytest

from reference_models import planting, seeded_device
from reference_models.faults import FAULTS
from tests.helpers import hunt
from tests.hunt.checks import assert_reproduces

pytestmark = [pytest.mark.download, pytest.mark.exhaustive]
BLOCK_15 = "__module.model.layers.15"


@pytest.fixture(scope="module")
def exports():
    done = subprocess.run([Path(__file__).parents[2] / "scripts" / "export-llm"], capture_output=True, text=True)
    if done.returncode:
        pytest.skip(f"SmolLM2 can't be exported: {done.stderr[-300:]}")
    return Path(done.stdout.strip())


@pytest.mark.parametrize("weights", ["f16", "int8", "int4"])
def test_it_passes_in_accuracy_mode(exports, weights):
    report = hunt(exports / weights, config={"EXECUTION_MODE_HINT": "ACCURACY"})
    assert (report.verdict, report.coverage[0].taps_dropped) == ("pass", 0)
    assert [step.top1_agreement for step in report.steps] == [1] * 11
    assert [(answer.difference, answer.tokens) for answer in report.answers] == [(None, 9)] * 2


def test_a_u8_cache_is_named_with_its_cure(exports):
    (finding,) = hunt(exports / "f16", config={"KV_CACHE_PRECISION": "u8"}, max_error=0.002).findings
    assert (finding.cause, finding.when, set(finding.ops)) == (
        "setting",
        "decode step 1",
        {"ScaledDotProductAttention"},
    )
    assert finding.workaround == "set KV_CACHE_PRECISION=f16 (checked)"
    assert_reproduces(finding)


@pytest.mark.parametrize("paged", [False, True])
def test_a_pass_fault_in_block_15_is_located(exports, paged):
    model = ov.Core().read_model(exports / "f16" / "openvino_model.xml")
    planted = planting.hide_in_ir(FAULTS["softmax_fusion_keepdims0"], model, f"{BLOCK_15}/aten::add/Add")
    # What is planted mixes the tokens of a call, so the paged model differs from the stateful one too.
    (finding,) = [each for each in hunt(planted, paged=paged).findings if each.reference == "numpy"]
    assert (finding.nodes, finding.passes) == (("hidden/exp", "hidden/sum", "hidden/div"), ("SoftmaxFusion",))


def test_the_paged_form_passes_and_an_attention_that_is_off_in_block_15_is_located(exports):
    assert hunt(exports / "f16", paged=True).verdict == "pass"
    attention = f"{BLOCK_15}.self_attn/ov_ext::attention/PagedAttention"
    with seeded_device.seeded(attention, 1.1, also_in_f32=True):
        (finding,) = hunt(exports / "f16", paged=True, locate_only=True).findings
    assert {name[: len(attention)] for name in finding.nodes} == {attention}


def test_a_weight_that_is_off_in_block_15_is_located(exports):
    model = ov.Core().read_model(exports / "f16" / "openvino_model.xml")
    values = f"{BLOCK_15}.self_attn.v_proj/ov_ext::linear/MatMul"
    (finding,) = hunt(planting.scale_weight(model, values, 1.001), reference_model=exports / "f16").findings
    assert (finding.cause, finding.nodes[-1]) == ("model", values)
