"""OpenVINO's plugin for ARM processors. `scripts/test-on arm64` runs these under qemu."""

import platform

import pytest

from reference_models import healthy
from reference_models.faults import FAULTS
from tests.helpers import command, hunt, needs_fault

pytestmark = pytest.mark.skipif(platform.machine() != "aarch64", reason="this is no ARM processor")


@pytest.mark.parametrize("name", healthy.HEALTHY)
def test_healthy_models_pass_at_the_default_precision(name):
    report = hunt(healthy.HEALTHY[name](), precision=None)
    assert (report.verdict, report.findings) == ("pass", ())


def test_the_demo_names_its_pass():
    needs_fault(*FAULTS["mul_conv_spatial_scale"].build())
    assert "the pass MultiplyConvolutionFusion" in " ".join(command("demo").out.split())
