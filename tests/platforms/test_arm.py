"""OpenVINO's plugin for ARM processors. `scripts/test-on arm64` runs these under qemu."""

import platform
from pathlib import Path

import openvino as ov
import pytest

from ovbisect.hunt.start import hunt_in
from ovbisect.inspection.doctor import check_up
from ovbisect.runtimes.pool import open_pool
from ovbisect.subject.options import options_from
from reference_models import healthy
from reference_models.faults import FAULTS
from tests.capture.programs import judged
from tests.helpers import command, lone_ir, needs_fault, save

ON_ARM = pytest.mark.skipif(platform.machine() != "aarch64", reason="this is no ARM processor")
EMULATED = Path(__file__).parents[2] / ".venv" / "platforms" / "arm64"


@ON_ARM
def test_the_demo_names_its_pass():
    needs_fault(*FAULTS["mul_conv_spatial_scale"].build())
    assert "the pass MultiplyConvolutionFusion" in " ".join(command("demo").out.split())


@ON_ARM
def test_healthy_models_pass_on_the_default_device_at_its_default_precision(tmp_path):
    """They share their workers, since each takes seconds to start under qemu."""
    precision = ov.Core().get_property("CPU", "INFERENCE_PRECISION_HINT").get_type_name()
    options = options_from({})
    with open_pool(options.timeout, options.new_ledger()) as pool:
        for name, build in healthy.HEALTHY.items():
            for path in (save(build(), tmp_path / "model.onnx"), lone_ir(build(), tmp_path)):
                report = hunt_in(pool, path, options).report
                assert (report.verdict, report.findings) == ("pass", ()), name
                assert {each.precision for each in report.coverage} == {precision, "f32"}


@ON_ARM
def test_the_doctor_knows_the_plugin():
    checkup = check_up()
    assert (checkup.pass_filter_problem, checkup.debug["CPU debug capabilities"]) == (None, False)


@ON_ARM
def test_a_program_is_recorded_with_no_native_recorder():
    report = judged('compiled("dense.xml")(normal(1, 16))')
    assert (report.verdict, report.program.recorders) == ("pass", ("python",))


@pytest.mark.slow
@pytest.mark.skipif(not (EMULATED / "python").exists(), reason="`scripts/test-on arm64` has not set ARM up")
def test_a_python_for_another_processor_uses_its_own_pass_filter():
    problem = check_up(str(EMULATED / "python")).pass_filter_problem
    if any(EMULATED.glob("runtime/lib/python*/site-packages/ovbisect")):
        assert problem is None
    else:
        assert "it was built for another processor" in problem
