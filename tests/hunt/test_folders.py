"""Every model of a folder is judged, or is a gap."""

import shutil
from pathlib import Path

import openvino as ov
import pytest

from ovbisect.errors import InputError
from ovbisect.report.junit import to_junit
from ovbisect.report.terminal import render
from reference_models import healthy, planting
from reference_models.faults import FAULTS
from tests.helpers import command, hunt, needs_fault, note, read, save


def save_ir(model, path):
    ov.save_model(read(model), path, compress_to_fp16=False)


def verdicts(report):
    return {Path(each.model).relative_to(report.model).as_posix(): each.verdict for each in report.reports}


@pytest.fixture
def faulty():
    model, inputs = FAULTS["softmax_fusion_keepdims0"].build()
    needs_fault(model, inputs)
    return model


def test_an_onnx_beside_an_ir_and_models_in_subfolders_are_judged(faulty):
    save_ir(healthy.dense_layers(), "f/encoder.xml")
    save(healthy.dense_layers(), Path("f/encoder.onnx"))
    save(faulty, Path("f/DECODER.ONNX"))
    save_ir(healthy.dense_layers(), "f/a/b/model.xml")
    save_ir(faulty, "f/c/b/model.xml")
    report = hunt("f", locate_only=True)
    expected = {"encoder.xml": "pass", "DECODER.ONNX": "diverged", "a/b/model.xml": "pass", "c/b/model.xml": "diverged"}
    assert (report.exit_code, verdicts(report)) == (1, expected)
    assert "encoder.onnx" in report.reports[-1].reference
    assert all(name in text for name in expected for text in (render(report), to_junit(report)))


def test_a_file_that_is_no_whole_model_is_a_gap_until_it_is_accepted():
    for name in ("encoder", "cut", "short"):
        save_ir(healthy.dense_layers(), f"f/{name}.xml")
    Path("f/decoder.xml").touch()
    for path in (Path("f/cut.xml"), Path("f/short.bin")):
        path.write_bytes(path.read_bytes()[:200])
    causes = ["cut.xml is not a model", "decoder.xml is empty", "short.bin is truncated"]
    report = hunt("f")
    assert (report.exit_code, verdicts(report)["encoder.xml"]) == (3, "pass")
    assert [cause in doubt for cause, doubt in zip(causes, report.doubts, strict=True)] == [True] * 3

    report = hunt("f", allow_unchecked=True)
    assert (report.exit_code, [each.model for each in report.skipped]) == (0, ["cut.xml", "decoder.xml", "short.xml"])
    assert "cut.xml" in note(report, "unchecked").text
    assert all(words in render(report, width=200) for words in ("Skipped: 3 more.", "decoder.xml is empty"))

    Path("f/encoder.xml").write_text("")
    with pytest.raises(InputError, match=r"decoder\.xml is empty.*encoder\.xml is empty"):
        hunt("f", allow_unchecked=True)


def test_an_onnx_of_the_same_name_is_a_model_of_its_own_unless_it_was_the_reference(faulty):
    save_ir(healthy.dense_layers(), "f/model.xml")
    save(faulty, Path("f/model.onnx"))
    report = hunt("f", reference="numpy", locate_only=True)
    assert verdicts(report) == {"model.xml": "pass", "model.onnx": "diverged"}


@pytest.mark.slow
def test_models_of_one_name_have_their_own_output_folders_which_a_later_run_leaves_out(faulty):
    save_ir(faulty, "f/a/b.xml")
    save_ir(faulty, "f/a-b.xml")
    report = hunt("f", out="f/results")
    assert len({Path(each.reproducer).parent for each in report.findings}) == 2
    again = hunt("f", locate_only=True)
    assert (list(verdicts(again)), len(again.skipped)) == (["a/b.xml", "a-b.xml"], 2)


@pytest.mark.slow
def test_an_export_is_compared_with_another_by_the_names_of_its_files():
    save_ir(healthy.dense_layers(), "float/openvino_model.xml")
    save_ir(healthy.cnn(), "float/openvino_vision.xml")
    shutil.copytree("float", "f")
    assert hunt("f", reference_model="float").verdict == "pass"
    save_ir(planting.scale_node(healthy.cnn(), "block1/conv", 2.0), "f/openvino_vision.xml")
    report = hunt("f", reference_model="float", locate_only=True)
    assert verdicts(report) == {"openvino_model.xml": "pass", "openvino_vision.xml": "diverged"}
    for suffix in ("xml", "bin"):
        Path(f"f/openvino_vision.{suffix}").unlink()
    (doubt,) = hunt("f", reference_model="float").doubts
    assert "openvino_vision.xml is missing" in doubt


@pytest.mark.slow
@pytest.mark.parametrize(
    "arguments",
    [
        ["versions", "f", "--good", "2025.4.1", "--bad", "2026.0.0"],
        ["tune", "f"],
        ["dump", "f", "-o", "d"],
        ["fuzz", "f", "--models", "1"],
        ["compare", *[Path(__file__).parents[1] / "samples" / "dump-v1"] * 2, "--model", "f"],
    ],
    ids=lambda arguments: arguments[0],
)
def test_a_command_for_one_model_refuses_a_folder_with_several(arguments):
    for name in ("model", "decoder"):
        save_ir(healthy.dense_layers(), f"f/openvino_{name}.xml")
    run = command(*arguments)
    assert (run.status, "several models" in run.err, "openvino_decoder.xml" in run.err) == (2, True, True), run
