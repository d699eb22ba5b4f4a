"""The files that a finding comes with."""

import os
from pathlib import Path

import numpy as np
import openvino as ov
import pytest

import ovbisect
from ovbisect.repair import reproducer
from reference_models import healthy
from reference_models.faults import FAULTS
from tests.helpers import hunt, needs_fault
from tests.hunt.checks import assert_private, assert_repaired, private_values, reproduce


@pytest.fixture
def case():
    model, inputs = FAULTS["matvec_mul_fusion"].build()
    needs_fault(model, inputs)
    return model, inputs


@pytest.mark.slow
def test_a_reproducer_tells_the_fault_from_its_absence_and_from_a_broken_folder(case):
    (finding,) = hunt(case[0], inputs=case[1]).findings
    folder = Path(finding.reproducer)
    assert "elements are wrong" in reproduce(finding).stdout
    # With the product as a second output the pass doesn't fire, as if it had been fixed.
    model = ov.Core().read_model(folder / "model.xml")
    model.add_outputs(next(op for op in model.get_ops() if op.get_type_name() == "MatMul").output(0))
    ov.save_model(model, folder / "fixed.xml", compress_to_fp16=False)
    for suffix in (".xml", ".bin"):
        (folder / f"fixed{suffix}").replace(folder / f"model{suffix}")
    assert reproduce(finding).returncode == 0
    (folder / "inputs.npz").unlink()
    assert reproduce(finding).returncode == 2


@pytest.mark.slow
def test_no_folder_or_file_is_ever_reused(case):
    Path("ovbisect-out").mkdir()
    Path("mine/finding-1").mkdir(parents=True)
    Path("mine/finding-1/issue.md").write_text("mine")
    folders = [hunt(case[0], inputs=case[1], out=out).findings[0].reproducer for out in (None, "mine")]
    assert folders == [str(Path("ovbisect-out-2/finding-1")), str(Path("mine/finding-2"))]
    assert (os.listdir("ovbisect-out"), Path("mine/finding-1/issue.md").read_text()) == ([], "mine")
    with pytest.raises(ovbisect.InputError, match="--out"):
        hunt(case[0], out="mine/finding-1/issue.md")


@pytest.mark.slow
def test_a_cut_that_is_right_in_a_fresh_process_gives_way_to_the_whole_model(case, monkeypatch):
    def write(minimal, device, saved):
        is_written = really_write(minimal, device, saved)
        if not minimal.is_whole:
            saved.path.with_name(reproducer.SCRIPT).write_text("")
        return is_written

    really_write = reproducer._write_the_rest
    monkeypatch.setattr(reproducer, "_write_the_rest", write)
    (finding,) = hunt(case[0], inputs=case[1]).findings
    assert (finding.reproduced, reproduce(finding).returncode) == (False, 1)
    assert_private(finding, *private_values(*case))


def test_a_pass_and_a_mere_location_write_nothing(case):
    assert hunt(healthy.cnn(), out="out").verdict == "pass"
    assert hunt(case[0], inputs=case[1], locate_only=True).verdict == "diverged"
    assert os.listdir() == []


def test_names_stay_text_in_the_script_the_issue_and_the_paths(case, tmp_path):
    model, inputs = case
    odd = '../../up"""\n\x1b<script>a|b`$device'
    model.graph.node[2].name = odd
    for node in model.graph.node:
        node.input[:] = [odd if name == "x" else name for name in node.input]
    model.graph.input[0].name = odd
    (finding,) = hunt(model, inputs={odd: inputs["x"]}, out=tmp_path).findings
    folder = Path(finding.reproducer)
    assert (odd in finding.nodes, reproduce(finding).returncode, os.listdir(tmp_path)) == (True, 1, ["finding-1"])
    assert_repaired(finding, model, {odd: inputs["x"]})
    assert_private(finding, *private_values(model, inputs))
    issue = (folder / "bug-report/issue.md").read_text()
    assert "&lt;script>a\\|b\\`" in issue
    assert [part for part in ("MatMulMultiplyFusion", ov.get_version()) if part not in issue] == []
    assert str(tmp_path) not in issue
    assert all(name.replace("_", "").isalnum() for name in np.load(folder / "inputs.npz"))
