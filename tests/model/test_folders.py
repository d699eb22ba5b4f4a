"""What counts as a model of a folder."""

import os
import shutil
import zipfile
from pathlib import Path

import numpy as np
import onnx
import pytest

from ovbisect.errors import InputError
from ovbisect.model.folders import DEEPEST, contents_of, find_model
from reference_models import healthy

IR = b'<?xml version="1.0"?>\n<!-- <not> -->\n<net name="a" version="11"></net>'
POINTER = b"version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 9\n"
SAMPLES = Path(__file__).parents[1] / "samples"


def folder_with(files):
    for name, content in files.items():
        Path("f", name).parent.mkdir(parents=True, exist_ok=True)
        Path("f", name).write_bytes(content)
    return Path("f")


def problems(folder, *other_uses):
    return {member.name: member.problem for member in contents_of(folder, other_uses).members}


def test_every_format_is_found_at_any_depth():
    models = {
        **dict.fromkeys(["a.xml", "B.XML", "x/y/z/a.xml"], IR),
        **dict.fromkeys(["a.onnx", "C.ONNX", "d.tflite", "e.pdmodel", "frozen.pb", "paddle.json", "t.meta"], b"\n1"),
        "graph.json": (SAMPLES / "graph-v1.json").read_bytes(),
        "ngraph.json": b'[{\n "name" : "Function_0",\n "ops" : [',
        "text.pbtxt": b'node {\n  name: "x"\n  op: "Placeholder"',
    }
    parts = ["a.bin", "B.BIN", "paddle.pdiparams", "t.index", "tf/saved_model.pb", "tf/fingerprint.pb"]
    folder = folder_with({**models, **dict.fromkeys(parts, b"\n1")})
    assert problems(folder) == dict.fromkeys([*models, "tf"], "")


def test_other_files_are_no_models():
    folder = folder_with(
        {
            "voc.xml": b"<annotation><cut",
            "chinese.xml": '<?xml version="1.0" encoding="GB2312"?><annotation>猫</annotation>'.encode("gb2312"),
            "wide.xml": "<annotation/>".encode("utf-16"),
            "config.json": b'{"ops": []}',
            "labels.pbtxt": b"item { id: 1 }",
            "data/input_0.pb": onnx.numpy_helper.from_array(np.zeros((300, 2), "f")).SerializeToString(),
            "raw/x.bin": b"1234",
            "y.bin": b"1234",
            "._model.onnx": b"1",
            ".cache/model.onnx": b"1",
        }
    )
    with zipfile.ZipFile(folder / "pytorch_model.bin", "w") as checkpoint:
        checkpoint.writestr("data.pkl", "")
    onnx.save(healthy.cnn(), folder / "m.onnx", save_as_external_data=True, location="weights.bin")
    assert problems(folder, "f/raw", "y:f/y.bin") == {"m.onnx": ""}
    assert list(problems(folder)) == ["m.onnx", "raw/x.bin", "y.bin"]


def test_what_may_be_a_model_has_its_cause():
    deep = "d/" * (DEEPEST + 1)
    pointers = dict.fromkeys(["p.xml", "p.onnx", "w.bin"], POINTER)
    folder = folder_with({"empty.xml": b"", **pointers, "w.xml": IR, "lone.bin": b"1", f"{deep}m.onnx": b"1"})
    (folder / "link.onnx").symlink_to("gone.onnx")
    (folder / "decoder").symlink_to("decoder")
    os.mkfifo(folder / "pipe.xml")
    causes = {
        **dict.fromkeys(["p.xml", "p.onnx", "w.xml"], "git lfs pull"),
        **dict.fromkeys(["link.onnx", "decoder"], "broken link"),
        "empty.xml": "is empty",
        "lone.bin": "no lone.xml",
        "pipe.xml": "not a plain file",
        deep[:-1]: "deep",
    }
    found = problems(folder)
    assert {name: causes[name] in problem for name, problem in found.items()} == dict.fromkeys(causes, True)


@pytest.mark.skipif(os.name == "posix" and os.geteuid() == 0, reason="root can read anything")
def test_what_cannot_be_opened_has_its_cause():
    folder = folder_with({"a.xml": IR, "inner/b.xml": IR})
    for name in ("a.xml", "inner"):
        (folder / name).chmod(0)
    found = problems(folder)
    (folder / "inner").chmod(0o700)
    assert {name: "permissions" in problem for name, problem in found.items()} == {"a.xml": True, "inner": True}


def test_links_are_followed_once_and_never_upwards():
    folder = folder_with({"z/a.xml": IR, "../elsewhere/b.xml": IR, "../neighbour.xml": IR})
    for name, target in {"again": "z", "z/loop": "..", "up": "..", "out": "../elsewhere"}.items():
        (folder / name).symlink_to(target)
    assert list(problems(folder)) == ["out/b.xml", "z/a.xml"]


def test_what_is_left_out_is_named():
    names = ["a.xml", "openvino_tokenizer.xml", "t/tuned.xml", "t/config.json", "finding-1/mine.xml", "env/a.xml"]
    folder = folder_with({**dict.fromkeys(names, IR), "env/pyvenv.cfg": b""})
    shutil.copytree(SAMPLES / "capture-v1", folder / "capture")
    shutil.copytree(SAMPLES / "campaign-v1", folder / "campaign")
    skipped = {each.model for each in contents_of(folder).skipped}
    assert skipped == {"openvino_tokenizer.xml", "t/tuned.xml", "env", "capture", "campaign/finding-1"}
    assert list(problems(folder)) == ["a.xml", "finding-1/mine.xml"]


@pytest.mark.parametrize("other", ["openvino_decoder.xml", "decoder.onnx", "inner/a.xml", "lone.bin"])
def test_one_model_is_never_picked_from_several(other):
    folder = folder_with(dict.fromkeys(["openvino_model.xml", "openvino_model.onnx", "openvino_tokenizer.xml"], IR))
    assert find_model(folder) == folder / "openvino_model.xml"
    with pytest.raises(InputError, match=f"several models .*{other}"):
        find_model(folder_with({other: IR}))
