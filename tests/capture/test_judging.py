"""From a program to a verdict."""

import json
import shutil
import sys
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import onnx
import openvino as ov
import pytest

import ovbisect
from ovbisect.capture.reading import read_capture
from reference_models import healthy, stateful
from reference_models.faults import FAULTS
from tests.capture.programs import NEEDS_THE_LIBRARY, judged, notes, program
from tests.helpers import build_with_openvino, command, needs_fault, only_some
from tests.hunt.checks import assert_repaired, assert_reproduces


def test_a_healthy_queue_passes_with_no_options():
    app = program(
        """
        queue = ov.AsyncInferQueue(compiled("cnn.xml"), 3)
        queue.set_callback(lambda request, data: request.get_output_tensor().data.sum())
        for _ in range(40):
            queue.start_async([normal(1, 3, 32, 32)])
        queue.wait_all()
        compiled("dense.xml")
        """
    )
    run = command("run", "--calls", "8", "--", *app)
    text = " ".join(run.out.split())
    assert (run.status, text[:4]) == (0, "PASS")
    assert run.out.splitlines()[0].endswith("1 passed. That covers 8 of 40 calls.")
    assert "Of 40 calls, 8 were judged" in text
    assert "dense.xml skipped - the program compiled it, and never ran it" in text


def test_a_pass_fault_gets_its_pass_reproducer_and_repair_live_and_from_the_capture():
    model, inputs = FAULTS["softmax_fusion_keepdims0"].build()
    needs_fault(model, inputs)
    onnx.save(model, "faulty.onnx")
    np.savez("inputs.npz", **inputs)
    live = judged('compiled("faulty.onnx")(dict(np.load("inputs.npz")))', save="capture")
    assert live.findings[0].reference.startswith("onnxruntime")
    # As on another machine, which has only the capture.
    Path("faulty.onnx").unlink()
    for report in (live, ovbisect.accuracy(shutil.move("capture", "elsewhere"))):
        (finding,) = report.findings
        assert (report.exit_code, finding.cause, finding.passes) == (1, "transformation", ("SoftmaxFusion",))
        assert_reproduces(finding)
        assert_repaired(finding, model, inputs)


def test_a_program_that_runs_no_model_exits_with_3():
    run = command("run", "--", sys.executable, "-c", "pass")
    assert (run.status, "ran no model" in run.out) == (3, True)


def test_what_was_recorded_before_a_crash_is_judged_and_the_fallback_is_named():
    text = """
        request = compiled("stream.xml").create_infer_request()
        for number in range(6):
            request.infer([normal(1, 32)])
            if number == 2:
                request.reset_state()
        os.kill(os.getpid(), 9)
    """
    report = judged(text, "python")
    status, words = (9, "exited with 9") if sys.platform == "win32" else (-9, "was ended by SIGKILL")
    assert (report.verdict, report.program.exit_status) == ("inconclusive", status)
    assert (report.reports[0].verdict, words in report.doubts[0]) == ("pass", True)
    assert any(text.startswith("All 6 calls") for text in notes(report, "scope"))
    assert "Python's API was wrapped" in notes(report, "unchecked")[0]


UNJUDGED = {
    "exited with 1": "raise SystemExit(1)",
    "its compile failed": "with contextlib.suppress(RuntimeError): core.compile_model('stream.xml', 'NO_SUCH_DEVICE')",
    "the reference refuses its inputs too": (
        "x = ops.parameter([-1], np.float32); pairs = compiled(ov.Model([ops.reshape(x, [-1, 2], False)], [x]))\n"
        "with contextlib.suppress(RuntimeError): pairs(normal(4)), pairs(normal(3))"
    ),
    "it ran when it was made again": (
        "x = ops.parameter([-1], np.float32); request = compiled(ov.Model([ops.relu(x)], [x])).create_infer_request()\n"
        "request.set_output_tensor(ov.Tensor(normal(2), shared_memory=True))\n"
        "with contextlib.suppress(RuntimeError): request.infer([normal(64)])"
    ),
    "takes or gives text": (
        "text, x = ops.parameter([1], ov.Type.string), ops.parameter([2, 2], np.float32); "
        "compiled(ov.Model([ops.tanh(x), ops.shape_of(text)], [text, x]))"
        "([np.array(['a']), normal(2, 2)])"
    ),
}


@pytest.mark.parametrize("words", only_some(list(UNJUDGED), ["exited with 1"], pytest.mark.slow))
def test_what_a_program_did_besides_its_good_calls_is_a_gap(words):
    report = judged(f"import contextlib\ncompiled('dense.xml')(normal(1, 16))\n{UNJUDGED[words]}", save="capture")
    assert (report.verdict, words in " ".join(report.doubts)) == ("inconclusive", True)
    accepted = ovbisect.accuracy("capture", allow_unchecked=True)
    assert (accepted.verdict, words in " ".join(notes(accepted, "unchecked"))) == ("pass", True)


@NEEDS_THE_LIBRARY
@pytest.mark.slow
def test_an_input_that_is_overwritten_during_its_call_is_blamed_on_the_program():
    report = judged(
        """
        x = ops.parameter([256, 256], np.float32, name="x")
        y = x
        for _ in range(300):
            y = ops.tanh(ops.matmul(y, x, False, False))
        request = compiled(ov.Model([ops.add(y, x)], [x])).create_infer_request()
        values = normal(256, 256) / 64
        request.start_async([values], share_inputs=True)
        values *= -1
        request.wait()
        """,
        locate_only=True,
    )
    (finding,) = report.findings
    assert (report.verdict, finding.cause, finding.confirmed) == ("diverged", "program", True)
    assert "the memory of x was overwritten" in finding.text


@NEEDS_THE_LIBRARY
def test_inputs_that_look_wrong_are_noted():
    ov.save_model(stateful.decoder(1), "llm.xml", compress_to_fp16=False)
    report = judged(
        """
        pictures = compiled("cnn.xml")
        pictures(random.random((1, 3, 32, 32), np.float32))
        pictures(random.random((1, 3, 32, 32), np.float32) * 255)
        compiled("dense.xml")(np.full((1, 16), np.nan, np.float32))
        compiled("dense.xml", NUM_STREAMS="1")(normal(0, 16))
        request = compiled("stream.xml").create_infer_request()
        request.infer()
        request = compiled("llm.xml").create_infer_request()
        for ids in ([[1, 2]], [[3, 5000]]):
            try:
                request.infer([np.array(ids), np.ones((1, 2), int), np.array([[0, 1]]), np.zeros(1, np.int32)])
            except RuntimeError:
                pass
        """,
        locate_only=True,
    )
    found = "\n".join(notes(report, "input"))
    assert "In call 2, the input image goes from" in found
    assert "In call 1, the input image" not in found
    for words in (
        "holds 16 NaN",
        "is empty",
        "was never set",
        "the id 5000, and its table has 2,304 rows",
        "never reset",
    ):
        assert words in found


@pytest.mark.slow
@NEEDS_THE_LIBRARY
def test_a_cpp_program_passes(tmp_path):
    program("")
    build_with_openvino(Path(__file__).with_name("program.cpp"), tmp_path / "app")
    report = ovbisect.run([tmp_path / "app", "cnn.xml"], save="capture")
    assert (report.verdict, report.program.exit_status, notes(report, "input")) == ("pass", 0, [])
    (model,) = read_capture(Path("capture")).models.values()
    calls = [(call.event.is_async, call.event.inputs[0].fed, len(call.result.outputs)) for call in model.calls]
    assert (model.event.source, report.reports[0].coverage[0].precision) == (str(Path("cnn.xml").absolute()), "f32")
    assert not any("refuses" in text for text in notes(report, "scope"))
    assert calls == [(False, "copied", 1), (True, "copied", 1), (False, "shared", 1)]


def test_a_folder_gives_one_report_of_every_model_in_each_format():
    model, inputs = FAULTS["softmax_fusion_keepdims0"].build()
    needs_fault(model, inputs)
    for name, each in (("encoder_model", healthy.dense_layers()), ("decoder_model", model), ("tokenizer", model)):
        ov.save_model(ov.Core().read_model(each.SerializeToString()), f"export/openvino_{name}.xml", False)
    files = "--json", "r.json", "--junit", "r.xml", "--html", "r.html", "--markdown", "r.md"
    run = command("accuracy", "export", "-d", "CPU", "--precision", "f32", "--locate-only", *files)
    fields = json.loads(Path("r.json").read_text())
    report = ovbisect.Report.from_dict(fields)
    assert (run.status, len(report.findings), report.to_dict()) == (1, 1, fields)
    assert {Path(each.model).name: each.verdict for each in report.reports} == {
        "openvino_decoder_model.xml": "diverged",
        "openvino_encoder_model.xml": "pass",
    }
    cases = ElementTree.parse("r.xml").getroot()
    assert (len(cases.findall(".//failure")), len(cases.findall(".//testcase"))) == (1, 2)
    for text in (run.out, Path("r.html").read_text("utf-8"), Path("r.md").read_text().replace("\\_", "_")):
        assert all(f"openvino_{name}.xml" in text for name in ("decoder_model", "encoder_model", "tokenizer"))
