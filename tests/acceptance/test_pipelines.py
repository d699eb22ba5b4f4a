"""Real pipelines under `ovbisect run`. Each has an environment of its own, with the OpenVINO that it needs."""

import subprocess
import sys

import pytest

import ovbisect
from reference_models import exports
from tests.capture.programs import NEEDS_THE_LIBRARY

pytestmark = [pytest.mark.download, pytest.mark.exhaustive, NEEDS_THE_LIBRARY]

GENERATE = """
import sys, openvino_genai
pipeline = openvino_genai.LLMPipeline(sys.argv[1], "CPU", INFERENCE_PRECISION_HINT="f32")
print(pipeline.generate("The capital of France is", max_new_tokens=12))
"""
TRANSCRIBE = """
import sys, numpy as np, transformers
from optimum.intel import OVModelForSpeechSeq2Seq
model = OVModelForSpeechSeq2Seq.from_pretrained(sys.argv[1], ov_config={"INFERENCE_PRECISION_HINT": "f32"})
parts = transformers.AutoProcessor.from_pretrained(sys.argv[1])
pipeline = transformers.pipeline(
    "automatic-speech-recognition", model=model, tokenizer=parts.tokenizer, feature_extractor=parts.feature_extractor
)
time = np.arange(32000, dtype=np.float32) / 16000
print(pipeline(0.3 * np.sin(1400 * time) * np.sin(3 * time), generate_kwargs={"max_new_tokens": 8}))
"""


def assert_all_pass(report, count):
    assert (report.program.exit_status, [each.verdict for each in report.reports]) == (0, ["pass"] * count)
    # The zeros that a state starts with show nothing, so they are not counted as checked.
    for coverage in (coverage for each in report.reports for coverage in each.coverage):
        assert (coverage.unchecked, coverage.nodes - coverage.nodes_checked <= 1) == (0, True)


def test_genai_on_smollm_passes_in_its_paged_form(tmp_path):
    uv, python = (sys.executable, "-m", "uv"), tmp_path / "genai" / "bin" / "python"
    subprocess.run([*uv, "venv", "--python", sys.executable, tmp_path / "genai"], check=True)
    subprocess.run([*uv, "pip", "install", "--python", python, "openvino-genai"], check=True)
    report = ovbisect.run([python, "-c", GENERATE, exports.export("smollm").parent], layers=True)
    assert_all_pass(report, 1)
    assert any("PagedAttention" in layer.op for layer in report.reports[0].layers)
    assert (report.skipped, report.reports[0].reference) == ((), "numpy on the stateful model")
    assert "The capital of France is" in report.reports[0].answers[0].prompt


def test_optimums_whisper_pipeline_passes():
    folder = exports.export("whisper", "encoder").parent
    python = folder.parent / "exporter" / "bin" / "python"
    assert_all_pass(ovbisect.run([python, "-c", TRANSCRIBE, folder]), 2)
