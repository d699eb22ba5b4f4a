"""`--metric`."""

import math
from pathlib import Path

import numpy as np
import pytest

from ovbisect import InputError
from ovbisect.subject.metric import read_metric
from reference_models import healthy, traps
from reference_models.faults import FAULTS
from tests.helpers import command, hunt, needs_fault, save

BOX = [10.0, 10, 20, 20]
MASK = np.array([[0.9, 0.9], [0.1, 0.1]])


def yolo(*columns):
    return np.pad(np.array(columns, float).T, [(0, 0), (0, 10)])[None]


@pytest.mark.parametrize(
    ("name", "actual", "expected", "error"),
    [
        ("top1", [[1.0, 2, 3], [3, 2, 1]], [[1.0, 3, 2], [3, 1, 2]], 0.5),
        ("top2", [[1.0, 2, 3], [3, 2, 1]], [[1.0, 3, 2], [3, 1, 2]], 0),
        ("top1", [[1.0, 2]], [[2.0, 2]], 0),
        ("top5", [[1.0, 2]], [[2.0, 1]], None),
        ("top1", [[math.nan, 1]], [[2.0, 1]], math.inf),
        ("top1", [[1.0, 2, 3]], [[1.0, 2]], math.inf),
        ("cosine", [[2.0, 0], [1, 1]], [[1.0, 0], [1, 0]], 1 - 0.5**0.5),
        ("cosine", [[0.0, 0]], [[1.0, 0]], 1),
        ("kl", np.log([[0.25, 0.75]]), np.log([[0.5, 0.5]]) + 3, 0.5 * math.log(4 / 3)),
        ("kl", [[-math.inf, 1, 2]], [[-math.inf, 1, 2]], 0),
        ("iou", MASK.T, MASK, 2 / 3),
        ("iou", MASK * 0, MASK * 0, None),
        ("iou", [[1, 2], [2, 2]], [[1, 1], [2, 2]], 1 - (1 / 2 + 2 / 3) / 2),
        ("psnr", [[0.01, 1.01]], [[0.0, 1]], 0.01),
        ("boxes", [[*BOX, 0.4, 1]], [[*BOX, 0.6, 1]], 0),
        ("boxes", [[*BOX, 0.9, 2]], [[*BOX, 0.9, 1]], 1),
        ("boxes", [[*BOX, 0.9]], [[*BOX, 0.9], [50, 50, 60, 60, 0.8]], 1 / 3),
        ("boxes", [[0, 1, 0.9, *BOX]], [[0, 1, 0.9, 11, 11, 21, 21]], 0),
        ("boxes", yolo([*BOX, 0, 0]), yolo([*BOX, 0.1, 0.9]), 1),
    ],
)
def test_each_metric_on_plain_data(name, actual, expected, error):
    found = read_metric(name, None).of_one_call({"y": np.array(actual)}, {"y": np.array(expected)})
    assert found == (error if error is None else pytest.approx(error, abs=1e-12))


def test_the_metric_decides_in_place_of_the_plain_error():
    model, inputs = traps.rotary(4000)
    options = {"device": "simulated:bf16", "inputs": inputs}
    assert hunt(model, metric=lambda actual, expected: 0, max_error=0.01, **options).verdict == "pass"
    report = hunt(model, metric="top1", max_error=0.1, **options)
    (finding,) = report.findings
    assert (finding.cause, "by top1" in finding.text, report.metrics[0].error > 0.1) == ("precision", True, True)
    assert finding.workaround.endswith("(checked in the simulation)")


def test_no_metric_excuses_a_fault_and_one_with_nothing_to_compare_passes_nothing():
    assert hunt(healthy.cnn(1), metric="top1000", max_error=0.1).verdict == "inconclusive"
    model, inputs = FAULTS["softmax_fusion_keepdims0"].build()
    needs_fault(model, inputs)
    assert hunt(model, inputs=inputs, metric=lambda *sides: 0, max_error=1, locate_only=True).verdict == "diverged"


@pytest.mark.slow
def test_the_users_own_function_in_the_gate():
    save(healthy.dense_layers(), Path("suite/model.onnx"))
    Path("suite/mine.py").write_text("def size(actual, expected):\n    return len(actual) + len(expected)\n")
    Path("suite/ovbisect.toml").write_text('[[model]]\npath = "model.onnx"\nmetric = "mine.py:size"\nmax_error = 2.5\n')
    assert command("gate", "suite/ovbisect.toml", "--update").status == 0
    Path("suite/mine.py").write_text("def size(actual, expected):\n    return 3\n")
    run = command("gate", "suite/ovbisect.toml")
    assert (run.status, "an error of 3 by size" in " ".join(run.out.split())) == (1, True)


def test_bad_metrics_are_refused():
    Path("mine.py").write_text("def broken(actual, expected):\n    return actual['nothing']\n")
    for metric, limit, words in (
        ("cosin", 1, "cosine"),
        ("psnr", 40, "40 dB is 0.01"),
        ("none.py:f", 1, "doesn't exist"),
        ("mine.py:f", 1, "has no function f"),
        ("mine.py:broken", 1, "KeyError"),
        ("kl", -1, "0 or more"),
    ):
        with pytest.raises(InputError, match=words):
            hunt(healthy.dense_layers(), metric=metric, max_error=limit)
