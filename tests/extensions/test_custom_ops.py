"""`--extension`, with a real library of custom ops."""

import shutil
from pathlib import Path

import onnx
import openvino as ov
import pytest

from ovbisect import InputError
from reference_models.builder import Builder
from reference_models.faults import FAULTS
from tests.capture.programs import RECORDERS, judged
from tests.helpers import blamed, build_with_openvino, command, hunt, needs_fault, note, save
from tests.hunt.checks import reproduce

FAULT = FAULTS["softmax_fusion_keepdims0"]


@pytest.fixture(scope="session")
def library(tmp_path_factory):
    path, source = tmp_path_factory.mktemp("extension") / "libcustom.so", Path(__file__).with_name("custom_op.cpp")
    build_with_openvino(source, path, "-shared", "-fPIC", "-DIMPLEMENT_OPENVINO_EXTENSION_API")
    return path


def around(op, after=lambda b, x: b.op("Sigmoid", "after", x)):
    b = Builder()
    custom = b.op(op, "custom", b.op("Tanh", "before", b.input("x", b.normal(*FAULT.shape))))
    after(b, custom)
    output = onnx.helper.make_tensor_value_info(b.nodes[-1].output[0], onnx.TensorProto.FLOAT, None)
    model = b.model()
    model.graph.output.append(output)
    return model


def as_ir(model, library, folder):
    core = ov.Core()
    core.add_extension(str(library))
    ov.save_model(core.read_model(save(model, folder / "made" / "model.onnx")), folder / "ir.xml", False)
    return folder / "ir.xml"


@pytest.mark.slow
@pytest.mark.parametrize("form", ["onnx", "ir", "ir against onnx"])
def test_a_custom_op_is_unchecked_and_its_neighbours_are_checked(form, library, tmp_path):
    model, options = around("Twice"), {}
    if form == "ir against onnx":
        options["reference_model"] = model
    if form != "onnx":
        model = as_ir(model, library, tmp_path)
    report = hunt(model, extension=library, **options)
    assert (report.verdict, report.findings, note(report, "unchecked").nodes) == ("inconclusive", (), ("custom",))
    assert {(each.nodes_checked, each.nodes) for each in report.coverage} == {(2, 3)}
    assert ("onnxruntime" in report.reference) == (form != "ir")
    assert hunt(model, extension=[library], allow_unchecked=True, **options).verdict == "pass"


@pytest.mark.slow
@pytest.mark.exhaustive
@RECORDERS
def test_a_programs_own_extension_is_loaded_for_its_replay_but_not_for_a_saved_capture(recorder, library, tmp_path):
    text = f"""
        core.add_extension({str(library)!r})
        compiled({str(as_ir(around("Twice"), library, tmp_path))!r})(normal(*{FAULT.shape}))
        """
    assert judged(text, recorder, allow_unchecked=True, save="capture").verdict == "pass"
    assert "--extension" in " ".join(hunt("capture", allow_unchecked=True).doubts)


@pytest.mark.slow
def test_a_fault_after_a_custom_op_is_repaired(library, tmp_path):
    needs_fault(*FAULT.build())
    (finding,) = hunt(as_ir(around("Twice", FAULT.body), library, tmp_path), extension=library).findings
    assert (finding.passes, finding.confirmed, finding.nodes[:2]) == (("SoftmaxFusion",), True, ("exp", "sum"))
    assert finding.repaired
    assert reproduce(finding).returncode == 1
    assert not list(Path(finding.reproducer).glob("*.so"))


@pytest.mark.slow
def test_a_custom_op_that_dies_is_reproduced_with_its_library(library, tmp_path):
    report = hunt(as_ir(around("Fatal"), library, tmp_path), extension=library)
    assert blamed(report) == [("crash", ("custom",))]
    assert Path(report.findings[0].reproducer, library.name).is_file()
    assert reproduce(report.findings[0]).returncode == 1


@pytest.mark.slow
def test_every_command_that_reads_a_model_takes_it(library, tmp_path):
    model, option = as_ir(around("Twice"), library, tmp_path), ("--extension", library, "--precision", "f32")
    for name, *more in (("graph", "--stage", "executed"), ("passes",), ("profile",), ("dump", "-o", tmp_path / "dump")):
        refused = command(name, model, *more)
        assert (refused.status, "--extension" in refused.err) == (2, True)
        assert command(name, model, *more, *option).status == 0
    assert command("compare", tmp_path / "dump", "--model", model, *option, "--allow-unchecked").status == 0
    shutil.copy(library, tmp_path)
    suite = tmp_path / "suite.toml"
    suite.write_text(f'[[model]]\npath = "ir.xml"\nextension = "{library.name}"\nallow_unchecked = true\n')
    assert command("gate", suite, "--update").status == 0
    assert command("gate", suite).status == 0


def test_an_onnx_file_with_an_unknown_op_points_to_the_option():
    with pytest.raises(InputError, match=r"Twice.*--extension"):
        hunt(around("Twice"))


@pytest.mark.parametrize(("content", "cause"), [(None, "is no file"), (b"text", "can't load the extension")])
def test_a_library_that_cannot_be_loaded(content, cause, tmp_path):
    path = tmp_path / "libcustom.so"
    if content:
        path.write_bytes(content)
    with pytest.raises(InputError, match=cause):
        hunt(around("Relu"), extension=path)
