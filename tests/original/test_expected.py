"""`--expected`, and what is refused before PyTorch is needed."""

import importlib.util
from pathlib import Path

import numpy as np
import onnx
import openvino as ov
import pytest

import ovbisect
from reference_models import healthy
from reference_models.faults import FAULTS
from tests.helpers import accuracy_command, command, hunt, lone_ir, needs_fault, note, on_onnxruntime, read, save

IMAGE = {"image": np.random.default_rng(0).standard_normal((1, 3, 32, 32), np.float32)}


@pytest.fixture
def truth():
    return on_onnxruntime(healthy.cnn(), IMAGE)[0]


@pytest.fixture
def model(tmp_path):
    np.savez(tmp_path / "inputs.npz", **IMAGE)
    return lone_ir(healthy.cnn(), tmp_path)


@pytest.mark.parametrize("form", ["named.npz", "unnamed.npz", "one.npy", "test data"])
def test_the_right_outputs_pass_in_every_format(model, truth, tmp_path, form):
    path = tmp_path / form
    if form == "test data":
        (path / "test_data_set_0").mkdir(parents=True)
        onnx.save_tensor(onnx.numpy_helper.from_array(truth), path / "test_data_set_0" / "output_0.pb")
    elif form == "one.npy":
        np.save(path, truth.astype(">f8"))
    else:
        np.savez(path, **{"classify_out" if form == "named.npz" else "arr_0": truth})
    report = hunt(model, inputs=IMAGE, expected=path)
    assert (report.verdict, report.reference) == ("pass", form)
    assert not any("was not checked" in each.text for each in report.notes)


def test_other_outputs_are_put_down_to_the_conversion_or_the_inputs(model, truth, tmp_path):
    np.save(tmp_path / "out.npy", truth * 1.001)
    run = accuracy_command(model, "-i", tmp_path / "inputs.npz", "--expected", tmp_path / "out.npy")
    assert run.status == 1
    assert "the fault lies in the conversion or the inputs" in " ".join(run.out.split())
    (finding,) = hunt(model, inputs=IMAGE, expected=[truth * 1.001]).findings
    assert (finding.cause, finding.confirmed, finding.own_error) == ("conversion", False, pytest.approx(1e-3, rel=0.01))
    assert hunt(model, inputs=IMAGE, expected=[truth * 1.001], max_error=0.01).verdict == "pass"


def test_a_fault_of_the_device_is_not_put_down_to_the_conversion(tmp_path):
    model, inputs = FAULTS["mul_conv_spatial_scale"].build()
    needs_fault(model, inputs)
    report = hunt(save(model, tmp_path / "model.onnx"), inputs=inputs, expected=on_onnxruntime(model, inputs))
    assert [each.cause for each in report.findings] == ["transformation"]


def test_sixteen_bits_on_either_side_are_a_loss(model, truth, tmp_path):
    ov.save_model(read(healthy.cnn()), tmp_path / "f16.xml")
    report = hunt(tmp_path / "f16.xml", inputs=IMAGE, expected=[truth])
    assert report.verdict == "pass"
    assert note(report, "loss").text.startswith("Saving the weights in f16 costs")
    assert hunt(tmp_path / "f16.xml", inputs=IMAGE, expected=[truth * 1.05]).verdict == "diverged"
    assert hunt(model, inputs=IMAGE, expected=[truth.astype(np.float16)]).verdict == "pass"


def test_each_sample_has_its_own_outputs(model, truth):
    other = {"image": -IMAGE["image"]}
    wanted = [{0: truth}, {0: on_onnxruntime(healthy.cnn(), other)[0]}]
    assert hunt(model, inputs=[IMAGE, other], expected=wanted).verdict == "pass"
    assert hunt(model, inputs=[IMAGE, other], expected=[wanted[0]] * 2).findings[0].when == "sample 2"
    with pytest.raises(ovbisect.InputError, match="outputs of 1 call, and -i makes 2"):
        hunt(model, inputs=[IMAGE, other], expected=wanted[:1])


@pytest.mark.slow
def test_the_gate_takes_saved_outputs(model, truth, tmp_path):
    np.save(tmp_path / "out.npy", truth)
    suite = '[[model]]\npath = "lone/model.xml"\ninputs = "inputs.npz"\nexpected = "out.npy"\n'
    (tmp_path / "ovbisect.toml").write_text(suite)
    assert command("gate", tmp_path, "--update").status == 0
    np.save(tmp_path / "out.npy", truth * 1.01)
    assert command("gate", tmp_path).status == 1


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"expected": "out.npy"}, "needs the inputs that gave out.npy"),
        ({"expected": "missing.npy", "inputs": IMAGE}, "missing.npy can't be read"),
        ({"expected": "model.pt", "inputs": IMAGE}, "pickles are refused"),
        ({"expected": [np.zeros(3), np.zeros(4)], "inputs": IMAGE}, "can't be paired"),
        ({"expected": "out.npy", "reference_model": "hf:a/b"}, "Give one of them"),
        ({"reference_model": "out.npy"}, "Give saved outputs with --expected"),
        ({"reference_model": "missing.py"}, "missing.py does not exist"),
        ({"reference_model": "hf:"}, "names no model"),
    ],
)
def test_bad_options_get_their_remedy(model, truth, options, message):
    np.save("out.npy", truth)
    Path("model.pt").write_bytes(b"PK")
    with pytest.raises(ovbisect.InputError, match=message):
        hunt(model, **options)


def test_a_checkpoint_gets_the_lines_to_write(model, tmp_path):
    for arguments in ([model, "--reference-model", "net.pth"], ["net.pth"]):
        run = accuracy_command(*arguments)
        assert run.status == 2
        assert "\n        net.load_state_dict(torch.load('net.pth', weights_only=True))\n" in run.err


def test_without_pytorch_the_error_gives_the_install_command(model, monkeypatch):
    find = importlib.util.find_spec
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: None if name == "torch" else find(name))
    with pytest.raises(ovbisect.InputError, match=r'pip install "\.\[torch\]"'):
        hunt(model, reference_model="hf:a/b")
