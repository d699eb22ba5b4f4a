"""Masked positions are no part of a result, and a fault beside them is still found."""

import numpy as np
import openvino as ov
import pytest

from reference_models.stateful import ops
from tests.helpers import hunt, on_openvino

IDS = np.random.default_rng(0).integers(0, 50, (2, 10))
MASK = np.int64(np.arange(10) < [[10], [4]])
PADDED = {"input_ids": IDS, "attention_mask": MASK}


def encoder(clears_padding=False, is_pooled=False, gain=1.0, sees_padding=False):
    """One that `clears_padding` has zeros there after its attention, as some of PyTorch's fast paths do."""
    random = np.random.default_rng(0)
    ids, mask = (ops.parameter([-1, -1], np.int64, name=name) for name in PADDED)
    x = ops.unsqueeze(ops.gather(random.standard_normal((50, 16), np.float32), ids, 0), 1, name="embedded")
    visible = ops.unsqueeze(ops.greater(mask, -1 if sees_padding else 0), [1, 2])
    y = ops.squeeze(ops.scaled_dot_product_attention(x, x, x, visible), 1)
    if clears_padding:
        y = ops.multiply(y, ops.unsqueeze(ops.convert(mask, "f32"), 2))
    y = ops.tanh(ops.matmul(y, random.standard_normal((16, 16), np.float32) / 4, False, False), name="attended")
    y = ops.matmul(y, np.float32(gain) * random.standard_normal((16, 8), np.float32), False, False, name="dense")
    if is_pooled:
        y = ops.gather(ops.sigmoid(y, name="squashed"), 0, 1, name="first")
    for node in ov.Model([y], [ids, mask]).get_ops():
        if node.get_friendly_name() in ("embedded", "attended", "dense", "squashed", "first"):
            node.output(0).get_tensor().set_names({node.get_friendly_name()})
    return ov.Model([y], [ids, mask])


def saved(**changes):
    return on_openvino(encoder(clears_padding=True, **changes), PADDED)[0]


@pytest.mark.slow
def test_saved_outputs_may_hold_anything_at_masked_positions():
    report = hunt(encoder(), inputs=PADDED, expected={"dense": np.where(MASK[..., None], saved(), np.nan)})
    assert (report.verdict, report.outputs[0].statistics.rel_l2 < 1e-5) == ("pass", True)


@pytest.mark.slow
def test_saved_outputs_still_show_a_fault_at_the_real_tokens():
    report = hunt(encoder(), inputs=PADDED, expected={"dense": saved(gain=1.001)})
    assert (report.verdict, report.outputs[0].statistics.rel_l2) == ("diverged", pytest.approx(1e-3, rel=0.01))


@pytest.mark.slow
@pytest.mark.parametrize("is_pooled", [False, True])
def test_a_reference_model_may_fill_them_its_own_way(is_pooled):
    theirs = encoder(clears_padding=True, is_pooled=is_pooled)
    report = hunt(encoder(is_pooled=is_pooled), reference_model=theirs, inputs=PADDED, max_error=1e-4)
    assert report.verdict == "pass"
    assert any("checked with no token masked" in note.text for note in report.notes)


@pytest.mark.slow
def test_a_weight_that_is_off_beside_them_is_the_one_finding():
    report = hunt(encoder(gain=1.001), reference_model=encoder(clears_padding=True), inputs=PADDED, locate_only=True)
    assert [finding.nodes for finding in report.findings] == [("dense",)]


@pytest.mark.slow
def test_a_model_that_attends_to_its_padding_is_wrong():
    ours, theirs = encoder(sees_padding=True), encoder(clears_padding=True)
    report = hunt(ours, reference_model=theirs, inputs=PADDED, locate_only=True)
    assert (report.verdict, report.findings[0].nodes[-1]) == ("diverged", "attended")
