"""Devices that don't round as they say."""

import json

import numpy as np
import pytest

from ovbisect import demo
from ovbisect.compare.dump import Selection, record
from ovbisect.runtimes.engines.openvino.backend import OpenVino
from ovbisect.subject.options import options_from
from reference_models import bodies, healthy, stateful
from reference_models.builder import Builder
from tests.extensions.rounding_worker import Device
from tests.helpers import blamed, command, hunt, kinds, needs_fault, note, save

slow, exhaustive = pytest.mark.slow, pytest.mark.exhaustive


@pytest.fixture
def on(monkeypatch):
    monkeypatch.setattr(OpenVino, "worker_role", "tests.extensions.rounding_worker")

    def hunt_on(device, model, **options):
        monkeypatch.setenv("DEVICE", json.dumps(device))
        return hunt(model, **options)

    return hunt_on


def stages(report):
    return {each.family: (each.data, each.weights, each.sums, each.results) for each in report.arithmetic}


def one_product():
    b = Builder()
    return b.model(b.op("MatMul", "product", b.input("x", b.normal(8, 32)), b.normal(32, 16)))


def test_rounding_to_f16_gets_a_note_and_only_the_wrong_layer_is_blamed(on):
    report = on(Device(factor=1.01, layer="dense1"), healthy.dense_layers(3), locate_only=True)
    (finding,) = report.findings
    assert "dense1" in finding.nodes
    assert stages(report) == {"products with weights": ("f16", "f16", "f32", "f32")}
    assert "states f32, but probes show data and weights in f16" in note(report, "arithmetic").text
    assert [layer.excuse for layer in report.layers].count("arithmetic") == 2


@slow
@pytest.mark.parametrize(
    ("device", "model", "expected"),
    [
        (Device(), healthy.transformer, ("f16", "f16", "f32", "f32")),
        (Device(bits=8, rounds_results=True), healthy.cnn, ("bf16", "bf16", "f32", "bf16")),
        (Device(operands=(), rounds_results=True), one_product, ("f32", "f32", "f32", "f16")),
        pytest.param(Device(operands=(1,)), healthy.recurrent, ("f32", "f16", "f32", "f32"), marks=exhaustive),
    ],
)
def test_a_healthy_model_passes(on, device, model, expected):
    report = on(device, model())
    assert (report.verdict, set(stages(report).values())) == ("pass", {expected})
    assert "arithmetic" in kinds(report)


@slow
@pytest.mark.parametrize(
    "device",
    [
        Device(operands=(), factor=1.01),
        Device(operands=(), factor=1.0002),
        Device(bits=9),
        pytest.param(Device(factor=1.01), marks=exhaustive),
        pytest.param(Device(bits=12), marks=exhaustive),
    ],
)
def test_what_no_hardware_does_is_a_fault(on, device):
    report = on(device, one_product(), locate_only=True)
    assert [finding.nodes for finding in report.findings] == [("product",)]
    assert stages(report)["products with weights"] == (None,) * 4
    assert "excuses nothing" in note(report, "arithmetic").text


@slow
def test_a_family_that_rounds_excuses_no_other(on):
    """The error is of the size that f16 makes, in a layer that the device computes in f32."""
    device = Device(ops=("GroupConvolution",), factor=1.0003, layer="classify/WithoutBiases")
    report = on(device, healthy.cnn(), locate_only=True)
    (finding,) = report.findings
    assert "classify" in finding.nodes
    assert list(stages(report)) == ["grouped convolutions"]


@slow
@pytest.mark.parametrize("bits", [11, pytest.param(8, marks=exhaustive)])
def test_a_fault_of_the_promised_size_is_caught(on, bits):
    (coverage,) = on(Device(bits=bits), one_product()).coverage
    assert coverage.smallest_fault_everywhere < 10 * 2.0**-bits
    device = Device(bits=bits, factor=1 + coverage.smallest_fault_everywhere, layer="product_out")
    assert on(device, one_product(), locate_only=True).verdict == "diverged"


@slow
def test_values_that_no_format_rounds_are_held_to_f32(on):
    """Such a run passes with nothing measured, so the promise of f32 must hold once the probes have run."""
    b = Builder()
    whole_numbers = b.random.integers(-9, 9, (2, 16, 16)).astype(np.float32)
    model = b.model(b.op("MatMul", "product", b.input("x", whole_numbers[0]), whole_numbers[1]))
    report = on(Device(factor=1.0002, layer="product_out"), model, inputs=b.inputs, locate_only=True)
    assert (report.verdict, len(stages(report))) == ("diverged", 1)


@slow
@pytest.mark.parametrize("weights", ["u4", pytest.param("u8 by row", marks=exhaustive)])
def test_only_compressed_weights_are_rounded(on, weights, tmp_path):
    model = stateful.export(stateful.decoder(1, weights), tmp_path)
    report = on(Device(ops=("MatMul",), needs_compressed_weights=True), model, steps=1)
    assert (report.verdict, list(stages(report))) == ("pass", [f"products with {weights[1]}-bit weights"])


@slow
@exhaustive
def test_attention_is_rounded(on, tmp_path):
    report = on(Device(), stateful.export(stateful.decoder(1), tmp_path), steps=2)
    assert (report.verdict, stages(report)["attention"]) == ("pass", ("f16", "f16", "f32", "f32"))


@slow
@exhaustive
def test_a_product_in_a_loop_is_rounded(on):
    def body(b, x):
        return b.op("Tanh", "tanh", b.op("MatMul", "product", x, b.normal(16, 16, scale=0.25)))

    report = on(Device(), bodies.looping(body, (4, 16)))
    assert (report.verdict, list(stages(report))) == ("pass", ["products with weights"])


@slow
def test_a_device_that_rounds_every_op_is_judged_in_16_bits(on):
    device = Device(ops=("MatMul", "Add", "Tanh", "Softmax"), operands=(), rounds_results=True)
    report = on(device._replace(lacks="DYNAMIC_QUANTIZATION_GROUP_SIZE"), healthy.dense_layers())
    assert (report.verdict, [each.precision for each in report.coverage]) == ("pass", ["f16"])
    assert any("has no f32" in each.text for each in report.notes)


@slow
def test_an_overflow_in_a_rounded_product_is_no_fault_of_the_kernel(on):
    inputs = {"x": np.linspace(-1e5, 1e5, 8 * 32, dtype=np.float32).reshape(8, 32)}
    report = on(Device(), one_product(), inputs=inputs)
    assert blamed(report) == [("precision", ("product",))]
    assert report.findings[0].needs == pytest.approx(1e5)


@slow
@exhaustive
def test_a_real_fault_still_gets_its_checked_workaround(on):
    needs_fault(demo.build(), {"image": Builder().normal(1, 3, 16, 3)})
    (finding,) = on(Device(ops=("MatMul",)), demo.build()).findings
    assert (finding.passes, finding.confirmed) == (("MultiplyConvolutionFusion",), True)
    assert "checked" in finding.workaround
    assert "not checked" not in finding.workaround


@slow
@exhaustive
def test_an_experiment_in_f32_is_held_to_the_arithmetic_measured_there(on):
    report = on(Device(factor=1.2, layer="product_out", is_wrong_only_in_f16=True), one_product(), precision="f16")
    assert blamed(report) == [("precision", ("product",))]


@slow
@exhaustive
def test_a_bisection_promises_only_what_the_rounding_leaves(on):
    report = on(Device(), healthy.dense_layers(), strategy="bisect")
    assert report.verdict == "pass"
    assert report.coverage[0].smallest_fault > 2.0**-11


@slow
def test_a_dump_keeps_the_arithmetic_by_which_it_is_judged_elsewhere(monkeypatch, tmp_path):
    model = save(healthy.dense_layers(3), tmp_path / "model.onnx")
    with monkeypatch.context() as patch:
        patch.setattr(OpenVino, "worker_role", "tests.extensions.rounding_worker")
        patch.setenv("ONEDNN_DEFAULT_FPMATH_MODE", "STRICT")  # any value makes an x86 CPU one to measure first
        for name, device in (("healthy", Device()), ("faulty", Device(factor=1.01, layer="dense1"))):
            patch.setenv("DEVICE", json.dumps(device))
            record(model, options_from({"device": "CPU", "precision": "f32"}), Selection(), tmp_path / name)
    healthy_one, faulty_one = (
        command("compare", tmp_path / name, "--model", model, "--json", "-").json for name in ("healthy", "faulty")
    )
    assert healthy_one["verdict"] == "pass"
    (finding,) = faulty_one["findings"]
    assert "dense1" in finding["nodes"]
