"""The taps for a device that shows no execution graph."""

from ovbisect.check.likely_fusions import unlikely_to_be_written
from ovbisect.check.taps import written_tensors
from reference_models import healthy
from reference_models.builder import Builder
from tests.helpers import graph_of


def tapped(model, folder):
    graph = graph_of(model, folder)
    ports = written_tensors(graph, (), {}) - unlikely_to_be_written(graph) - set(graph.outputs.values())
    return {graph.nodes[port.node].layer.name for port in ports}


def test_a_convolution_keeps_its_norm_and_its_activation_and_is_tapped_before_a_residual_sum(tmp_path):
    expected = {"stem_relu", "pool", "block0/relu", "block0/conv_norm", "average"}
    assert tapped(healthy.cnn(1), tmp_path) == expected


def test_attention_and_gelu_stay_whole(tmp_path):
    names = tapped(healthy.transformer(1), tmp_path)
    assert {"block0/query_bias", "block0/context", "block0/residual1", "block0/gelu"} <= names
    inside = ("scores", "scale", "masked", "softmax", "query_heads", "expand_bias", "gelu_erf", "gelu_mul")
    assert not names & {f"block0/{name}" for name in inside}


def test_a_norm_that_is_written_out_is_one_kernel_with_a_tap_before_it(tmp_path):
    b = Builder()
    x = b.op("Add", "bias", b.op("MatMul", "dense", b.input("x", b.normal(2, 8)), b.normal(8, 8)), b.normal(8))
    centred = b.op("Sub", "centred", x, b.op("ReduceMean", "mean", x, axes=[-1]))
    variance = b.op("ReduceMean", "variance", b.op("Pow", "square", centred, 2.0), axes=[-1])
    normal = b.op("Div", "normal", centred, b.op("Sqrt", "root", b.op("Add", "epsilon", variance, 1e-5)))
    assert tapped(b.model(b.op("MatMul", "last", normal, b.normal(8, 8))), tmp_path) == {"bias", "normal"}
