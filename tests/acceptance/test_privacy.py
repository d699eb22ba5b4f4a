"""Only its owner can read a capture or a temporary folder, whatever the umask is."""

import os
import sys
import tempfile
from pathlib import Path

import pytest

import ovbisect
from reference_models.faults import FAULTS
from tests.helpers import needs_fault, save

PROGRAM = """
import openvino as ov, numpy as np, os, pathlib
ov.compile_model("model.onnx", "CPU", {"INFERENCE_PRECISION_HINT": "f32"})(np.eye(6, dtype="f") + 1)
modes = [each.stat().st_mode & 0o777 for each in pathlib.Path(os.environ["TMPDIR"]).iterdir()]
pathlib.Path("modes").write_text(repr(sorted(set(modes))))
"""


def is_open(path):
    return bool(path.stat().st_mode & 0o077)


@pytest.fixture
def temporary(monkeypatch):
    (folder := Path("temporary").absolute()).mkdir()
    monkeypatch.setenv("TMPDIR", str(folder))
    monkeypatch.setattr(tempfile, "tempdir", str(folder))
    before = os.umask(0)
    yield folder
    os.umask(before)


def test_a_recorded_hunt_opens_nothing_to_others_until_its_files_are_whole(temporary, monkeypatch):
    model, inputs = FAULTS["matvec_mul_fusion"].build()
    needs_fault(model, inputs)
    save(model, Path("model.onnx"))
    seen, rename = {}, Path.rename

    def look(*_):
        seen.update({each: is_open(each) for each in (*temporary.iterdir(), *Path().glob("out/**/.partial-*"))})

    def look_and_rename(path, target):
        look()
        return rename(path, target)

    monkeypatch.setattr(Path, "rename", look_and_rename)
    report = ovbisect.run([sys.executable, "-c", PROGRAM], save="capture", out="out", log=look)
    assert report.findings[0].reproducer
    assert {each.name.partition("-")[0] for each in seen} >= {"ovbisect", ".partial"}
    assert [each for each, was_open in seen.items() if was_open] == []
    assert Path("modes").read_text() == repr([0o700])
    captured = [Path("capture"), *Path("capture").rglob("*")]
    assert (len(captured) > 5, list(filter(is_open, captured))) == (True, [])
