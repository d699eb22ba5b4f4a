import numpy as np
import pytest

from ovbisect.model.inputs.generate import SIZE_CHOICES, complete
from ovbisect.model.inputs.given import Sample
from reference_models import healthy
from reference_models.builder import Builder
from tests.helpers import graph_of, hunt

INTEGER, FLOAT = np.zeros(1, np.int64), np.zeros(1, np.float32)


@pytest.fixture
def generate(tmp_path):
    def arrays(model, given=None, shapes=None, seed=0):
        return complete(graph_of(model, tmp_path), Sample(given or {}), shapes or {}, SIZE_CHOICES[0], seed).arrays

    return arrays


def test_ids_lie_inside_the_table_and_the_mask_keeps_most_tokens(generate):
    arrays = generate(healthy.transformer(), shapes={"input_ids": (4, 500)})
    assert (arrays["input_ids"].min(), arrays["input_ids"].max()) == (0, 99)
    assert arrays["attention_mask"].sum(1).tolist() == [500, 500, 500, 438]


def test_seeds_repeat_and_differ(generate):
    first, again, other = (generate(healthy.cnn(), seed=seed)["image"] for seed in (1, 1, 2))
    assert np.array_equal(first, again)
    assert not np.array_equal(first, other)


def test_an_offset_on_the_way_to_the_table_counts(generate):
    b = Builder()
    ids = b.op("Add", "offset", b.op("Reshape", "flat", b.input("words", INTEGER, [2, 400]), [-1]), 2)
    assert generate(b.model(b.op("Gather", "embed", b.normal(10, 4), ids)))["words"].max() == 7


def test_lengths_positions_and_control_vectors(generate):
    b = Builder()
    names = {"tokens": ["b", "t"], "position_ids": ["b", "t"], "input_lengths": ["b"]}
    outputs = [b.op("Neg", name + "_neg", b.input(name, INTEGER, shape)) for name, shape in names.items()]
    outputs += [b.op("Neg", "scaled", b.input("scales", FLOAT, [3])), b.op("Log", "log", b.input("power", FLOAT, [50]))]
    arrays = generate(b.model(*outputs), {"tokens": np.ones((3, 9), np.int64)})
    assert arrays["input_lengths"].tolist() == [9, 9, 9]
    assert arrays["position_ids"].tolist() == [list(range(9))] * 3
    assert min(arrays["scales"].min(), arrays["power"].min()) > 0


def test_weights_fix_dynamic_channels_and_features(generate):
    b = Builder()
    conv = b.op("Conv", "conv", b.op("Mul", "gain", b.input("image", FLOAT, [None] * 4), 2.0), b.normal(2, 5, 1, 1))
    arrays = generate(b.model(conv, b.op("MatMul", "dense", b.input("features", FLOAT, [None] * 2), b.normal(7, 2))))
    assert (arrays["image"].shape, arrays["features"].shape) == ((1, 5, 224, 224), (1, 7))


def test_a_shared_dimension_gets_one_size_on_any_axis():
    b = Builder()
    product = b.op("MatMul", "product", b.input("left", FLOAT, ["m", "k"]), b.input("right", FLOAT, ["k", "n"]))
    report = hunt(b.model(product), data_shape="left[3,11]")
    assert (report.verdict, report.inputs[1].shape[0]) == ("pass", 11)


def test_other_sizes_are_tried_when_neither_side_runs():
    b = Builder()
    report = hunt(
        b.model(b.op("Reshape", "one_row", b.op("Tanh", "tanh", b.input("x", FLOAT, ["batch", 6])), [1, 2, 3]))
    )
    assert (report.verdict, report.inputs[0].shape) == ("pass", (1, 6))
