"""What turns a text, a picture or a sound into the inputs of a tiny model. None of it is downloaded."""

from typing import Any

import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from scripts.architectures.configs import PATCH, SIDE

_SPECIAL = ("<pad>", "<s>", "</s>", "<|image_pad|>", "<|video_pad|>", "<|vision_start|>", "<|vision_end|>")
_PICTURE = _SPECIAL[3]


def tokenizer() -> Any:
    """It has a token for each byte."""
    tokens = [*_SPECIAL, *sorted(pre_tokenizers.ByteLevel.alphabet())]
    inner = Tokenizer(models.BPE({token: number for number, token in enumerate(tokens)}, []))
    inner.pre_tokenizer, inner.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    inner.add_special_tokens(list(_SPECIAL))
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=inner, pad_token="<pad>", bos_token="<s>", eos_token="</s>"
    )


def for_pictures() -> Any:
    return transformers.ViTImageProcessor(size={"height": SIDE, "width": SIDE})


def for_sound(model_type: str) -> Any:
    own = {"whisper": "WhisperFeatureExtractor", "audio-spectrogram-transformer": "ASTFeatureExtractor"}
    return getattr(transformers, own.get(model_type, "Wav2Vec2FeatureExtractor"))()


def for_text_and_pictures(config: Any) -> Any:
    """Each family wires its processor in its own way. Raises LookupError for those that nobody has written here."""
    name = transformers.models.auto.processing_auto.PROCESSOR_MAPPING_NAMES[config.model_type]
    kind = getattr(transformers, name)
    if name in ("LlavaProcessor", "LlavaNextProcessor"):
        sizes = {"size": {"shortest_edge": SIDE}, "crop_size": SIDE}
        pictures = transformers.CLIPImageProcessor(**sizes)
        if name == "LlavaNextProcessor":
            pictures = transformers.LlavaNextImageProcessor(**sizes, image_grid_pinpoints=config.image_grid_pinpoints)
        return kind(
            pictures,
            tokenizer(),
            patch_size=PATCH,
            vision_feature_select_strategy="default",
            num_additional_image_tokens=1,
            image_token=_PICTURE,
            chat_template=_template(_PICTURE),
        )
    if name in ("Qwen2VLProcessor", "Qwen2_5_VLProcessor", "Qwen3VLProcessor"):
        size = {"shortest_edge": SIDE**2, "longest_edge": 4 * SIDE**2}
        video = transformers.Qwen3VLVideoProcessor if name == "Qwen3VLProcessor" else transformers.Qwen2VLVideoProcessor
        return kind(
            image_processor=transformers.Qwen2VLImageProcessor(patch_size=PATCH, size=size),
            tokenizer=tokenizer(),
            video_processor=video(),
            chat_template=_template(f"<|vision_start|>{_PICTURE}<|vision_end|>"),
        )
    raise LookupError(f"there is no tiny {name}")


def _template(picture: str) -> str:
    part = "{% if part.type == 'image' %}" + picture + "{% else %}{{ part.text }}{% endif %}"
    return "<s>{% for part in messages[0].content %}" + part + "{% endfor %}</s><s>"
