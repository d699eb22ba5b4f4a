"""A user's model cache: their run is observed with it, and no experiment reads or writes it."""

import shutil
import sys

import numpy as np
import openvino as ov
import pytest

from reference_models.builder import Builder
from reference_models.faults import FAULTS
from tests.helpers import F32, command, hunt, lone_ir, needs_fault


def contents(folder):
    return {file.name: file.read_bytes() for file in folder.glob("*")}


@pytest.mark.parametrize("key", ["CACHE_DIR", pytest.param("DEVICE_PROPERTIES", marks=pytest.mark.slow)])
def test_a_cache_does_not_hide_a_pass_and_is_not_written_to(tmp_path, key):
    model, inputs = FAULTS["matvec_mul_fusion"].build()
    needs_fault(model, inputs)
    value = tmp_path if key == "CACHE_DIR" else f"{{CPU:{{CACHE_DIR:{tmp_path}}}}}"
    report = hunt(model, inputs=inputs, config={key: value})
    assert [(each.cause, each.passes, each.confirmed) for each in report.findings] == [
        ("transformation", ("MatMulMultiplyFusion",), True)
    ]
    assert "the model cache" in [each.name for each in report.reuse]
    assert contents(tmp_path) == {}


def scaling(factor, folder):
    b = Builder()
    return lone_ir(b.model(b.op("MatMul", "dense", b.input("x", b.normal(2, 8)), factor * b.normal(8, 8))), folder)


@pytest.fixture
def cached(tmp_path):
    path, cache = scaling(1, tmp_path), tmp_path / "cache"
    ov.Core().compile_model(path, "CPU", {**F32, "CACHE_DIR": str(cache)})
    return path, cache


def replace_weights(path, folder):
    shutil.copy(scaling(2, folder).with_suffix(".bin"), path.with_suffix(".bin"))


def test_a_blob_of_other_weights_is_found(cached, tmp_path):
    path, cache = cached
    before = contents(cache)
    replace_weights(path, tmp_path / "other")
    plain = ov.Core().compile_model(path, "CPU", {**F32, "CACHE_DIR": str(cache)})
    if not plain.get_property("LOADED_FROM_CACHE"):
        pytest.skip("this OpenVINO notices the new weights")
    (finding,) = hunt(path, config={"CACHE_DIR": cache}).findings
    assert (finding.cause, finding.confirmed, "stale" in finding.text, "50%" in finding.text) == (
        "history",
        True,
        True,
        True,
    )
    assert contents(cache) == before


@pytest.mark.slow
@pytest.mark.parametrize("is_damaged", [False, True])
def test_a_blob_that_is_right_or_unusable_passes_and_is_left_alone(cached, is_damaged):
    path, cache = cached
    if is_damaged:
        (blob,) = cache.iterdir()
        blob.unlink()
        blob.write_bytes(np.arange(999).tobytes())
    before = contents(cache)
    report = hunt(path, config={"CACHE_DIR": cache})
    assert (report.verdict, report.notes[1:], len(report.reuse)) == ("pass", (), 2 if is_damaged else 3)
    assert contents(cache) == before


@pytest.mark.slow
def test_the_stale_cache_of_a_program_is_found(cached, tmp_path):
    path, cache = cached
    replace_weights(path, tmp_path / "other")
    properties = {**F32, "CACHE_DIR": str(cache)}
    program = (
        f"import numpy, openvino; openvino.Core().compile_model({str(path)!r}, 'CPU', {properties})(numpy.ones((2, 8)))"
    )
    run = command("run", "--", sys.executable, "-c", program, cwd=tmp_path)
    assert (run.status, "stale" in run.out) == (1, True)
