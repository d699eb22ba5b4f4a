"""AUTO, on the real plugin with a GPU to choose."""

import numpy as np
import openvino as ov
import pytest

import ovbisect
from ovbisect.model.calls import Calls
from ovbisect.model.probe import Probe
from ovbisect.runtimes import engines
from ovbisect.runtimes.engines.openvino import devices
from ovbisect.runtimes.ledger import Ledger
from ovbisect.runtimes.pool import open_pool
from reference_models import healthy
from reference_models.precision import LOSSES
from tests.helpers import F32, hunt, lone_ir
from tests.hunt.test_cache import scaling

GPU, EXHAUSTIVE = pytest.mark.gpu, pytest.mark.exhaustive
AUTO = {"device": "AUTO:GPU,CPU", "precision": None}


@GPU
def test_it_is_judged_on_the_gpu_that_overflows_and_not_on_the_cpu_that_answers_first(with_a_gpu):
    model, inputs = LOSSES["overflow_before_a_norm"].build()
    report = hunt(model, inputs=inputs, locate_only=True, config={"SNIPPETS_MODE": "DISABLE"}, **AUTO)
    assert [(each.device, each.precision) for each in report.findings[:1]] == [("AUTO:GPU,CPU", "f16")]
    note = "AUTO:GPU,CPU settles on GPU, and was judged there. It doesn't pass SNIPPETS_MODE on to GPU."
    assert note in [each.text for each in report.notes]


@GPU
@EXHAUSTIVE
@pytest.mark.parametrize(
    ("device", "config"), [("AUTO:GPU,CPU", {"PERFORMANCE_HINT": "CUMULATIVE_THROUGHPUT"}), ("MULTI:GPU,CPU", {})]
)
def test_each_device_that_shares_the_calls_is_judged(with_a_gpu, device, config):
    report = hunt(healthy.dense_layers(), device=device, precision=None, config=config, samples=3)
    assert report.verdict == "pass"
    assert {f"{device} on GPU", f"{device} on CPU"} <= {each.device for each in report.coverage}
    assert not any("had no effect" in each.text for each in report.notes)


@GPU
@EXHAUSTIVE
def test_a_precision_for_one_device_does_not_stop_the_check_in_f32(with_a_gpu):
    config = {"DEVICE_PROPERTIES": {"GPU": {"INFERENCE_PRECISION_HINT": "f16"}}}
    report = hunt(healthy.dense_layers(), config=config, thorough=True, **AUTO)
    assert (report.verdict, [each.precision for each in report.coverage]) == ("pass", ["f16", "f32"])


@GPU
@EXHAUSTIVE
def test_it_can_be_tuned(with_a_gpu, tmp_path):
    model, inputs = LOSSES["overflow_before_a_norm"].build()
    default, tuned, _ = ovbisect.tune(model, device=AUTO["device"], inputs=inputs, out=tmp_path).tuning.configurations
    assert (default.precision, tuned.error < 0.05 < default.error, tuned.seconds > 0) == ("f16", True, True)


@GPU
def test_another_vendors_gpu_is_judged_only_when_it_is_named(with_a_gpu, gpu_variables):
    if not gpu_variables:
        pytest.skip("this needs the emulated GPU, whose vendor is PoCL")
    report = ovbisect.accuracy(healthy.dense_layers(), precision="f32")
    assert [each.device for each in report.coverage] == ["CPU"]
    assert any("is not Intel's" in each.text and "-d GPU" in each.text for each in report.notes)


def test_intels_gpus_and_devices_that_name_no_vendor_are_defaults():
    named = ("GPU: vendor=0x8086 arch=v12.55.8", "GPU: vendor=0x10de arch=v8.6.0", "intel64", "arm64", "4000", "")
    assert [each for each in named if devices.is_another_vendors(each)] == [named[1]]


@pytest.mark.parametrize(
    ("engine", "expected"),
    [("GPU", {"A": "zero", "B": "1,2"}), ("GPU.1", {"A": "one", "B": "1,2"}), ("CPU", {"A": "common"})],
)
def test_a_real_device_gets_the_properties_that_are_addressed_to_it(engine, expected):
    given = {"A": "common", "DEVICE_PROPERTIES": "{GPU:{A:any,B:1,2},GPU.0:{A:zero},GPU.1:{A:one}}"}
    assert devices.flattened(engine, given) == expected
    assert devices.flattened("HETERO:GPU,CPU", given) == given


@GPU
@EXHAUSTIVE
def test_a_gpu_that_is_the_reference_has_no_lossy_feature(with_a_gpu, tmp_path):
    with open_pool(60, Ledger(0)) as pool:
        frontend = engines.open_frontend(pool)
        reference = frontend.as_reference(frontend.read(lone_ir(healthy.dense_layers(), tmp_path))(), "GPU")
        calls = Calls.of({reference.graph.inputs["x"]: pool.store(np.ones((4, 16), np.float32))})
        used = reference.run(Probe((), calls, whole=True), "the test").settings
    assert (used["KV_CACHE_PRECISION"], used["DYNAMIC_QUANTIZATION_GROUP_SIZE"]) == ("f32", "0")


@EXHAUSTIVE
@pytest.mark.slow
def test_a_stale_blob_is_found_under_auto(tmp_path):
    path, config = scaling(1, tmp_path), {**F32, "CACHE_DIR": str(tmp_path / "cache")}
    ov.Core().compile_model(path, "AUTO:CPU", config)
    path.with_suffix(".bin").write_bytes(scaling(2, tmp_path / "cache").with_suffix(".bin").read_bytes())
    assert hunt(path, device="AUTO:CPU", config=config).verdict == "diverged"
