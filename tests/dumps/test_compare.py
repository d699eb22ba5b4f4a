"""Dumps of other tools against one another, and against their model."""

import jsonschema
import numpy as np
import onnx
import openvino as ov
import pytest

from ovbisect.compare.pair_report import compare_sides
from ovbisect.compare.replayed import judge_sides
from ovbisect.compare.sides import open_sides
from ovbisect.dumps.pairing import read_map
from ovbisect.dumps.record import Hints
from ovbisect.errors import InputError, OvbisectError
from ovbisect.subject.options import options_from
from reference_models import planting
from reference_models.builder import Builder
from scripts.schemas import schemas
from tests.dumps import writers
from tests.dumps.writers import written
from tests.helpers import F32, command, note, on_onnxruntime, save


def compare(*paths, model=None, exec_graphs=(), names=None, **options):
    sides, given = open_sides(paths, [Hints()] * 2, exec_graphs), options_from(options)
    return judge_sides(sides, model, given, names or {}) if model else compare_sides(*sides, given, names or {})


def network():
    """Plugins fuse each Relu into the convolution before it. The last results are small, and lose digits as text."""
    b = Builder()
    x = b.input("x", b.normal(1, 3, 6, 5))
    for at, channels in enumerate((3, 20, 20)):
        x = b.op("Conv", f"/b:{at}/Conv", x, b.normal(20, channels, 3, 3, scale=0.01), pads=[1] * 4)
        x = b.op("Relu", f"/b:{at}/Relu", x)
    return b.model(b.op("MaxPool", "pool", x, kernel_shape=[2, 2])), b.inputs


def tensors(altered=None):
    """The input and each node's result, with one convolution's weights scaled by 1.01."""
    model, inputs = network()
    model = onnx.shape_inference.infer_shapes(
        planting.scale_constant(model, f"{altered}_const1", 1.01) if altered else model
    )
    model.graph.output.extend(model.graph.value_info)
    values = zip(model.graph.output, on_onnxruntime(model, inputs), strict=True)
    return {**inputs, **{output.name.removesuffix("_out"): each for output, each in values}}


def kernels(values):
    """A plugin names each file after the first layer of its kernel."""
    yield "Input", "x", values["x"]
    yield from (("Convolution", f"/b:{at}/Conv", values[f"/b:{at}/Relu"]) for at in range(3))
    yield "Pooling", "pool_out", values["pool"]


def cpu_dump(folder, altered=None, write=writers.ieb):
    listed = enumerate(kernels(tensors(altered)), start=8)
    mangle = str.maketrans("/:", "_-")
    return written(folder, {f"#{at}_{op}_{name.translate(mangle)}_out0.ieb": write(v) for at, (op, name, v) in listed})


def gpu_dump(folder, altered=None, write=writers.gpu_binary, cast=np.float32):
    files = (
        write(op.lower().replace("input", "parameter"), name, v.astype(cast))
        for op, name, v in kernels(tensors(altered))
    )
    return written(folder, {name: content for each in files for name, content in each.items()})


@pytest.fixture
def model(tmp_path):
    return save(network()[0], tmp_path / "model.onnx")


def test_a_cpu_folder_and_a_blocked_gpu_folder_compare_to_the_altered_layer(tmp_path):
    cpu = cpu_dump(tmp_path / "cpu")
    assert compare(gpu_dump(tmp_path / "same"), cpu).verdict == "pass"
    run = command("compare", gpu_dump(tmp_path / "gpu", "/b:1/Conv"), cpu, "--json", "-", "--html", "page.html")
    (finding,) = run.json["findings"]
    assert (run.status, finding["nodes"], finding["confirmed"]) == (1, ["_b_1_Conv"], False)
    assert [layer["status"] for layer in run.json["layers"]] == ["healthy"] * 2 + ["differs"] * 3
    assert [(each["paired"], each["unpaired"]) for each in run.json["records"]] == [(5, []), (5, [])]
    assert run.json["outputs"][0]["rel_l2"] == pytest.approx(0.01, rel=1e-3)
    jsonschema.validate(run.json, schemas()["report.schema.json"])


@pytest.mark.parametrize("write", [writers.gpu_binary, writers.gpu_text])
def test_with_the_model_only_the_altered_layer_is_blamed_in_the_dump_that_has_it(tmp_path, model, write):
    cpu, gpu = cpu_dump(tmp_path / "cpu", write=writers.ieb_text), gpu_dump(tmp_path / "gpu", "/b:1/Conv", write)
    report = compare(cpu, gpu, model=model, precision="f32")
    assert [(each.device, each.nodes) for each in report.findings] == [("gpu", ("/b:1/Conv", "/b:1/Relu"))]
    assert (report.odd_one_out, report.doubts) == ("gpu", ())
    assert all(each.nodes_checked == each.nodes for each in report.coverage)


def test_lost_digits_are_no_fault(tmp_path, model):
    text = gpu_dump(tmp_path / "gpu", write=writers.gpu_text)
    report = compare(text, cpu_dump(tmp_path / "cpu", write=writers.ieb_text), rtol=1e-4)
    assert report.verdict == "pass"
    assert max(layer.error for layer in report.layers) > 1e-4
    report = compare(text, model=model)
    assert report.verdict == "pass"
    assert "digits" in {layer.excuse for layer in report.layers}


def test_a_precision_that_is_not_recorded_is_not_guessed(tmp_path, model):
    half, cpu = gpu_dump(tmp_path / "gpu", write=writers.gpu_text, cast=np.float16), cpu_dump(tmp_path / "cpu")
    for report in (compare(half, cpu), compare(half, model=model)):
        assert report.verdict == "inconclusive"
        assert "--precision" in report.doubts[0]
    assert [compare(half, cpu, precision=each).verdict for each in ("f16", "f32")] == ["pass", "inconclusive"]
    assert compare(gpu_dump(tmp_path / "typed", cast=np.float16), cpu).verdict == "pass"


def test_the_real_execution_graph_moves_each_tensor_to_its_last_fused_layer(tmp_path, model):
    executed = ov.Core().compile_model(model, "CPU", F32).get_runtime_model()
    ov.serialize(executed, tmp_path / "exec.xml")
    values, folder = tensors("/b:2/Conv"), {}
    for node in executed.get_ordered_ops():
        info = {key: node.get_rt_info()[key].astype(str) for key in ("layerType", "execOrder", "originalLayersNames")}
        if (last := info["originalLayersNames"].split(",")[-1].removesuffix("_out")) in values:
            name = node.get_friendly_name().translate(str.maketrans("/:", "_-"))
            folder[f"#{info['execOrder']}_{info['layerType']}_{name}_out0.ieb"] = writers.ieb(values[last])
    np.savez(tmp_path / "right.npz", **tensors())

    report = compare(written(tmp_path / "cpu", folder), tmp_path / "right.npz", exec_graphs=[tmp_path / "exec.xml"])
    assert [finding.nodes for finding in report.findings] == [("/b:2/Relu",)]
    # Without it, the first kernel is compared with the convolution alone, and the report says that it may be.
    assert "give --exec-graph" in compare(tmp_path / "cpu", tmp_path / "right.npz").findings[0].text


def test_names_pair_exactly_or_by_a_map(tmp_path):
    values = np.arange(6.0)
    np.savez(first := tmp_path / "a.npz", conv=values, conv1=values + 1, a=values)
    np.savez(second := tmp_path / "b.npz", conv10=values, Conv=values, b=values)
    run = command("compare", first, second)
    assert run.status == 3
    assert "No tensor has the same name" in run.out

    for name, text in (
        ("map.json", '{"a": "b", "conv1": "conv10"}'),
        ("map.csv", '\ufeffa; b\r\n\r\n"conv1";conv10;\r\n'),
        ("swapped.csv", "second,first,remark\nb,a,checked\nconv10,conv1,\n"),
    ):
        report = compare(first, second, names=read_map(written(tmp_path, {name: text})))
        assert [each.nodes for each in report.findings] == [("conv1",)]
        assert [each.unpaired for each in report.records] == [("conv",), ("Conv",)]
    with pytest.raises(InputError, match="Did you mean conv10"):
        compare(first, second, names={"a": "conv100"})


def test_a_name_that_mangling_makes_ambiguous_pairs_nothing_and_a_cut_one_pairs_by_its_end(tmp_path):
    values, long = np.arange(6, dtype=np.float32), "/".join(["block"] * 50)
    np.savez(tmp_path / "a.npz", **{"a/b": values, "a b": values + 1, long: values, "Constant_5": values})
    tail = f"Add_{long.replace('/', '_')}_out0.ieb"[-240:]
    names = ("#1_Add_a_b_out0.ieb", f"#2_{tail}", "#3_Input_Constant_5_out0.ieb")
    report = compare(tmp_path / "a.npz", written(tmp_path / "cpu", dict.fromkeys(names, writers.ieb(values))))
    assert (report.verdict, report.records[0].unpaired) == ("pass", ("a/b", "a b", "Constant_5"))


def test_what_was_not_compared_is_no_pass(tmp_path, model):
    cpu, gpu = cpu_dump(tmp_path / "cpu"), gpu_dump(tmp_path / "gpu")
    (padded := next(gpu.glob("*b_1*"))).write_bytes(padded.read_bytes() * 2)
    assert "--pad" in compare(gpu, cpu).doubts[0]
    assert "--pad" in note(compare(gpu, cpu, allow_unchecked=True), "unchecked").text

    (first := next(cpu.glob("*Input*"))).write_bytes(writers.ieb(tensors()["x"] * 2))
    report = compare(gpu_dump(tmp_path / "whole"), cpu)
    assert (report.verdict, report.doubts[0][:33]) == ("inconclusive", "The dumps are not of the same run")

    first.unlink()
    next(cpu.glob("*Pooling*")).unlink()
    with pytest.raises(InputError, match="doesn't have the input x"):
        compare(cpu, model=model)
    report = compare(cpu, model=model, inputs=network()[1])
    assert (report.verdict, note(report, "unchecked").nodes) == ("inconclusive", ("pool",))

    np.savez(tmp_path / "zeros.npz", y=np.zeros(4))
    assert compare(tmp_path / "zeros.npz", tmp_path / "zeros.npz").verdict == "inconclusive"
    with pytest.raises(OvbisectError, match="nothing was compared"):
        compare(tmp_path / "zeros.npz", model=model)


def test_without_an_order_no_tensor_is_called_the_first(tmp_path):
    report = compare(gpu_dump(tmp_path / "a", "/b:1/Conv"), gpu_dump(tmp_path / "b"))
    (finding,) = report.findings
    assert (len(finding.nodes), finding.segment) == (3, None)
    assert "the first is unknown" in finding.text


def test_an_elided_log_and_onnxs_test_data_against_the_model(tmp_path, model):
    values = tensors()
    log = "".join(
        f"-----------\nRelu node: /b:{at}/Relu\n-----------\nOutput 0 Name: t{at}\n Shape: {{1,20,6,5}}\n"
        + writers.ort_grid(each, edge=3)
        for at in range(3)
        for each in [values[f"/b:{at}/Relu"]]
    )
    np.savez(tmp_path / "altered.npz", **tensors("/b:2/Conv"))
    report = compare(written(tmp_path, {"ort.log": log}), tmp_path / "altered.npz", precision="f32")
    assert [finding.nodes for finding in report.findings] == [("/b:2/Relu",)]
    assert [len(each.nodes) for each in report.notes if "leaves values out" in each.text] == [3]

    ends = {"input_0.pb": values["x"], "output_0.pb": values["pool"]}
    data = written(
        tmp_path / "data", {name: onnx.numpy_helper.from_array(v).SerializeToString() for name, v in ends.items()}
    )
    assert compare(data, model=model).verdict == "pass"


def saved_npz(path, **arrays):
    path.parent.mkdir(exist_ok=True)
    np.savez(path, **arrays)
    return path


X = np.linspace(1, 2, 6, dtype=np.float32)


def test_outputs_with_different_names_are_no_pass_until_they_are_paired(tmp_path):
    first, second = saved_npz(tmp_path / "a.npz", x=X, logits=X), saved_npz(tmp_path / "b.npz", x=X, output=-X)
    report = compare(first, second)
    assert report.verdict == "inconclusive"
    assert ["logits" in report.doubts[0], "output" in report.doubts[1]] == [True, True]
    assert compare(first, second, names={"logits": "output"}).verdict == "diverged"
    assert "logits" in note(compare(first, second, allow_unchecked=True), "unchecked").text


def test_a_call_or_an_output_that_only_one_side_has_is_no_pass(tmp_path):
    for call in range(3):
        saved_npz(tmp_path / "three" / f"{call}.npz", y=X + call, z=X)
        saved_npz(tmp_path / "gap" / f"{call}.npz", y=X + call, **({} if call == 1 else {"z": X}))
    one = saved_npz(tmp_path / "one" / "0.npz", y=X, z=X)
    assert compare(tmp_path / "three", tmp_path / "three").verdict == "pass"
    assert "three has 3 calls and one has 1" in compare(tmp_path / "three", one.parent).doubts[0]
    assert "Only three has z" in compare(tmp_path / "gap", tmp_path / "three").doubts[0]


def test_a_plugins_dump_that_stops_early_is_no_pass(tmp_path):
    cpu, gpu = cpu_dump(tmp_path / "cpu"), gpu_dump(tmp_path / "gpu")
    next(gpu.glob("*pool*")).unlink()
    assert "Only cpu has pool" in compare(gpu, cpu).doubts[0]


def test_an_output_that_is_nan_on_both_sides_is_no_pass(tmp_path):
    both = saved_npz(tmp_path / "a.npz", y=X, z=X * np.nan, empty=X[:0], zeros=0 * X)
    assert [doubt[:33] for doubt in compare(both, both).doubts] == ["z is NaN throughout on both sides"]


@pytest.mark.parametrize(
    ("floats", "verdict"), [(200001.0, "pass"), (200000.0, "diverged"), (200001.25, "diverged"), (np.nan, "diverged")]
)
def test_an_integer_owes_nothing_to_rounding(floats, verdict, tmp_path):
    first = saved_npz(tmp_path / "a.npz", y=np.array([200001, 7]))
    second = saved_npz(tmp_path / "b.npz", y=np.array([floats, 7], np.float32))
    assert (compare(first, second).verdict, compare(second, first).verdict) == (verdict, verdict)


def test_the_largest_u64_is_not_minus_one(tmp_path):
    np.save(tmp_path / "a.npy", np.array([2**64 - 1, 3], np.uint64))
    np.save(tmp_path / "b.npy", np.array([-1, 3], np.float32))
    assert compare(tmp_path / "a.npy", tmp_path / "b.npy").verdict == "diverged"


def test_an_integer_that_no_float_can_hold_differs_from_the_nearest(tmp_path):
    first = saved_npz(tmp_path / "a.npz", y=np.array([2**53 + 1, 7]))
    assert compare(first, saved_npz(tmp_path / "b.npz", y=np.array([2.0**53, 7]))).verdict == "diverged"


def test_two_files_of_one_tensor_pair_whatever_they_are_called(tmp_path):
    for name, values in (("cpu", X), ("gpu", X), ("wrong", X * 1.1)):
        np.save(tmp_path / name, values)
    assert command("compare", tmp_path / "cpu.npy", tmp_path / "gpu.npy").status == 0
    assert compare(tmp_path / "cpu.npy", tmp_path / "wrong.npy").verdict == "diverged"
    assert compare(saved_npz(tmp_path / "a.npz", y=X), saved_npz(tmp_path / "b.npz", z=X)).verdict == "inconclusive"
