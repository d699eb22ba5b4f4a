"""A program that changes an export before it compiles it, against the model that was exported."""

from pathlib import Path

import pytest

from reference_models import stateful, twins
from reference_models.stateful import Sizes
from tests.capture.paged_programs import scheduling
from tests.capture.programs import judged, notes

pytestmark = pytest.mark.pytorch

CHANGING = """
model = core.read_model("openvino_model.xml")
result = model.output().get_node()
head = result.input_value(0).get_node()
{change}
model.validate_nodes_and_infer_types()
ids = random.integers(0, 999, (1, 8))
given = dict(input_ids=ids, attention_mask=np.ones_like(ids), position_ids=np.arange(8)[None], beam_idx=np.int32([0]))
compiled(model, KV_CACHE_PRECISION="f32")(given)
"""
POOLING = "result.input(0).replace_source_output(ops.reduce_mean(head, [1], False).output(0))"
LAST_TOKEN = "head.input(0).replace_source_output(ops.slice(head.input_value(0), [-1], [-2], [-1], [1]).output(0))"
SCALING = "head.input(0).replace_source_output(ops.multiply(head.input_value(0), np.float32(1.1)).output(0))"


def saved(**settings):
    twins.decoder("Mistral", 1, **settings).save_pretrained("hf")
    return "hf:hf"


def test_the_texts_of_a_paged_program_go_to_the_module():
    text = scheduling("answer(34, [0, 1]); answer(50, [0, 2], cached=32)", Sizes())
    report = judged(text, reference_model=saved(sliding_window=45))
    assert [each.verdict for each in report.reports] == ["pass", "diverged"]
    assert report.findings[0].text.startswith("the module's sliding_window is 45")


@pytest.mark.parametrize(
    ("change", "verdicts", "words"),
    [
        (POOLING, ["pass", "pass"], "The program appended ReduceMean"),
        pytest.param(LAST_TOKEN, ["pass", "pass"], "its last token alone", marks=pytest.mark.exhaustive),
        pytest.param(SCALING, ["diverged"], "", marks=pytest.mark.exhaustive),
    ],
    ids=["pooling", "last token", "scaling"],
)
def test_only_what_a_program_adds_to_the_end_is_no_difference(change, verdicts, words):
    stateful.export(stateful.decoder(1), Path())
    report = judged(CHANGING.format(change=change), reference_model=saved())
    assert [each.verdict for each in report.reports] == verdicts
    assert any(words in text for text in notes(report, "scope"))
