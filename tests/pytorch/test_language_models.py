"""A decoder with a cache against the model of `transformers` that it stands for."""

import pytest

from reference_models import stateful, twins
from reference_models.stateful import Sizes
from tests.helpers import hunt

pytestmark = pytest.mark.pytorch


def export(folder, sizes=None):
    return stateful.export(stateful.decoder(1, sizes=sizes or Sizes()), folder) / "openvino_model.xml"


def saved(folder, kind="Mistral", **settings):
    twins.decoder(kind, 1, **settings).save_pretrained(folder / "hf")
    return f"hf:{folder / 'hf'}"


def test_dynamic_rope_that_tracing_left_out_is_found_at_its_branch(judge, tmp_path):
    rope = {"rope_scaling": {"rope_type": "dynamic", "factor": 4.0, "rope_theta": 1e4}, "max_position_embeddings": 64}
    report = judge(export(tmp_path), reference_model=saved(tmp_path, "Llama", **rope), steps=1)
    (finding,) = report.findings
    assert (report.lengths.failing.tokens, report.lengths.is_the_shortest) == (65, True)
    assert (finding.confirmed, finding.source.module) == (True, "model.rotary_emb")
    assert finding.text.startswith("tracing baked in a branch")
    assert "seq_len >" in finding.source.code


@pytest.mark.parametrize(
    ("window", "words"),
    [
        (None, "a longer sliding window or none"),
        pytest.param(49, "a sliding window of 49", marks=pytest.mark.exhaustive),
    ],
)
def test_a_window_that_the_export_has_lost_or_miscounts_is_named(judge, tmp_path, window, words):
    path = export(tmp_path, Sizes(window=window))
    report = judge(path, reference_model=saved(tmp_path, sliding_window=50), steps=1)
    (finding,) = report.findings
    assert (report.lengths.failing.tokens, finding.confirmed) == ((window or 50) + 1, True)
    assert finding.text == f"the module's sliding_window is 50, and the IR computes as if it had {words}"


def test_a_module_in_memory_works_as_its_folder_does(tmp_path):
    module, path = twins.decoder(blocks=1, sliding_window=50), export(tmp_path, Sizes(window=50))
    report = hunt(path, reference_model=module, steps=2)
    assert (report.verdict, [each.positions for each in report.lengths.tried]) == ("pass", [52, 60, 4096])


@pytest.mark.exhaustive
def test_a_fault_is_located_against_a_module_in_memory(tmp_path):
    module, path = twins.decoder(blocks=1), export(tmp_path)
    module.model.layers[0].mlp.up_proj.weight.data *= 1.01
    (finding,) = hunt(path, reference_model=module, steps=2).findings
    assert finding.source.module == "model.layers.0.mlp.up_proj"
