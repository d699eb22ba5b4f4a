"""Pipelines with the processors and the models of `transformers`."""

import importlib.util
import json

import numpy as np
import openvino as ov
import pytest
import torch
import transformers
from scipy.io import wavfile

from ovbisect import InputError
from reference_models import tiny_exports as tiny
from tests.helpers import hunt

pytestmark = pytest.mark.pytorch

SMALL = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2}


def test_a_sound_is_resampled_and_prepared_by_the_exports_processor(tmp_path):
    stages = {"encoder": tiny.sound_encoder({}), "decoder": tiny.decoder({}, has_an_encoder=True)}
    export, extractor = tiny.write(tmp_path / "export", stages), transformers.WhisperFeatureExtractor(chunk_length=1)
    extractor.save_pretrained(export)

    def chord(rate):
        time = np.arange(2 * rate) / rate
        return sum(np.sin(2 * np.pi * pitch * time) for pitch in range(200, 5000, 100)).astype(np.float32) / 50

    wavfile.write(tmp_path / "chord.wav", 48000, chord(48000))
    report = hunt(export, inputs=tmp_path / "chord.wav", steps=2)
    features = extractor(chord(16000), sampling_rate=16000, return_tensors="np")["input_features"][0]
    hidden = features.T @ tiny.weights("encoder.out", tiny.BANDS)
    assert (report.verdict, report.answers[0].text.split()) == (
        "pass",
        tiny.answer(np.array([tiny.START]), 3, hidden)[0],
    )
    assert report.reports[0].inputs[0].origin.endswith("chord.wav, cut after 1 s")


@pytest.mark.exhaustive
def test_a_processor_of_the_folders_own_is_never_run(tmp_path):
    export = tiny.write(tmp_path, {"encoder": tiny.sound_encoder({}), "decoder": tiny.decoder({}, has_an_encoder=True)})
    (export / "own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    own = {"feature_extractor_type": "Own", "auto_map": {"AutoFeatureExtractor": "own.Own"}}
    (export / "preprocessor_config.json").write_text(json.dumps(own))
    report = hunt(export)
    assert (report.verdict, (tmp_path / "ran").exists()) == ("inconclusive", False)
    assert "needs code of its own, which is never run" in report.doubts[0]


class _Part(torch.nn.Module):
    def __init__(self, llava, function):
        super().__init__()
        self.model, self.lm_head, self.function = llava.model, llava.lm_head, function

    def forward(self, x):
        return self.function(self, x)


def _vision(part, pixels):
    hidden = part.model.vision_tower(pixels, output_hidden_states=True).hidden_states[-2]
    return part.model.multi_modal_projector(hidden[:, 1:])


def _language(part, embeddings):
    return part.lm_head(part.model.language_model(inputs_embeds=embeddings, use_cache=False)[0])


def _converted(module, name, example, output):
    model = ov.convert_model(module, example_input=example)
    model.input().get_tensor().set_names({name})
    model.output().get_tensor().set_names({output})
    return model


@pytest.fixture(scope="module")
def llava(tmp_path_factory):
    """A model, and an export of it in optimum-intel's stages. Its language model has no cache."""
    torch.manual_seed(0)
    config = transformers.LlavaConfig(
        text_config=transformers.LlamaConfig(**SMALL, vocab_size=tiny.WORDS, initializer_range=0.2),
        vision_config=transformers.CLIPVisionConfig(**SMALL, image_size=tiny.SIDE, patch_size=tiny.PATCH),
        image_token_index=tiny.IMAGE,
    )
    model = transformers.LlavaForConditionalGeneration(config).eval()
    pixels, ids = torch.zeros(1, 3, tiny.SIDE, tiny.SIDE), torch.ones(1, 5, dtype=torch.long)
    stages = {
        "vision_embeddings": _converted(_Part(model, _vision), "pixel_values", pixels, "last_hidden_state"),
        "text_embeddings": _converted(model.get_input_embeddings(), "input", ids, "inputs_embeds"),
        "language": _converted(_Part(model, _language), "inputs_embeds", torch.randn(1, 5, 16), "logits"),
    }
    return model, tiny.write(tmp_path_factory.mktemp("export"), stages, tiny.TEMPLATE)


def test_every_stage_is_compared_with_its_part_of_the_original(llava, tmp_path):
    model, export = llava
    weights = {name: values.clone() for name, values in model.state_dict().items()}
    weights["model.multi_modal_projector.linear_1.weight"] *= 1.01
    model.save_pretrained(tmp_path, state_dict=weights)
    report = hunt(export, reference_model=f"hf:{tmp_path}", steps=1)
    assert [each.verdict for each in report.reports] == ["diverged", "pass", "pass"]
    assert [finding.source.module for finding in report.findings] == ["model.multi_modal_projector.linear_1"]
    (answer,) = report.answers
    assert (answer.wrong_stage, answer.error > 1e-4) == (str(export / "openvino_vision_embeddings_model.xml"), True)


@pytest.mark.exhaustive
def test_a_vision_stage_that_ends_elsewhere_than_the_originals_part_is_not_blamed(llava, tmp_path):
    model, _ = llava
    model.save_pretrained(tmp_path / "original")
    tower = _Part(model, lambda part, pixels: part.model.vision_tower(pixels)[0][:, 1:])
    vision = _converted(tower, "pixel_values", torch.zeros(1, 3, tiny.SIDE, tiny.SIDE), "last_hidden_state")
    export = tiny.describer(tmp_path / "export", {}, vision_embeddings=vision)
    with pytest.raises(InputError, match="in an unknown place"):
        hunt(export / "openvino_vision_embeddings_model.xml", reference_model=f"hf:{tmp_path / 'original'}")


@pytest.mark.exhaustive
@pytest.mark.skipif(importlib.util.find_spec("optimum") is None, reason="optimum-intel is not installed")
def test_optimum_intel_feeds_the_stages_that_only_it_knows(tmp_path):
    from optimum.exporters.openvino import main_export

    torch.manual_seed(0)
    rotary = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [2, 1, 1]}
    config = transformers.Qwen2VLConfig(
        text_config={**SMALL, "num_key_value_heads": 2, "vocab_size": tiny.WORDS, "rope_parameters": rotary},
        vision_config={"depth": 1, "embed_dim": 32, "hidden_size": 16, "num_heads": 2},
        image_token_id=tiny.IMAGE,
    )
    transformers.Qwen2VLForConditionalGeneration(config).save_pretrained(tmp_path / "original")
    export = tmp_path / "export"
    main_export(str(tmp_path / "original"), export, task="image-text-to-text", library_name="transformers")
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_file=str(tiny.write(tmp_path / "words", {}) / "tokenizer.json"),
        extra_special_tokens={"image_token": "<image>"},
    )
    pictures = transformers.Qwen2VLImageProcessor(size={"shortest_edge": 56**2, "longest_edge": 56**2})
    transformers.Qwen2VLProcessor(pictures, tokenizer, transformers.Qwen2VLVideoProcessor()).save_pretrained(export)
    files = sorted(export.iterdir())

    report = hunt(export, steps=2)
    assert [each.verdict for each in report.reports] == ["pass"] * 4
    merger = next(each for each in report.reports if "merger" in each.model)
    assert not any(each.is_generated for each in merger.inputs)
    assert (report.answers[0].tokens, sorted(export.iterdir())) == (3, files)
