"""How far an export is from its PyTorch model, in f32, with optimum-intel's own classes and no part of ovbisect."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch
import transformers
from PIL import Image

from scripts.architectures.configs import SIDE, WINDOW

EXACT = {"INFERENCE_PRECISION_HINT": "f32", "KV_CACHE_PRECISION": "f32", "DYNAMIC_QUANTIZATION_GROUP_SIZE": "0"}
_SENTENCE = "The quick brown fox jumps. "
_STEPS, _RATE = 6, 16000


def samples(takes: str, processor: Any) -> Iterator[tuple[str, Mapping[str, Any]]]:
    """Yields each with its name. The long text is beyond every window of a tiny model."""
    random = np.random.default_rng(0)
    picture = Image.fromarray(random.integers(0, 256, (SIDE, SIDE, 3), np.uint8))
    if takes == "text":
        yield "short", processor(_SENTENCE, return_tensors="pt")
        yield "long", processor((_SENTENCE * WINDOW)[: 3 * WINDOW], return_tensors="pt")
    elif takes == "pictures":
        yield "picture", processor(picture, return_tensors="pt")
    elif takes == "sound":
        yield "sound", processor(random.normal(0, 0.1, _RATE), sampling_rate=_RATE, return_tensors="pt")
    else:
        content = [{"type": "image", "image": picture}, {"type": "text", "text": _SENTENCE}]
        options = {"tokenize": True, "return_dict": True, "return_tensors": "pt"}
        yield "picture", processor.apply_chat_template([{"role": "user", "content": content}], **options)


def error_on(sample: Mapping[str, Any], exported: Any, original: Any, generates: bool) -> float:
    """Returns the relative L2 error. For a text, that is of the worst step while both sides write the same tokens."""
    with torch.no_grad():
        if not generates:
            return _relative(exported(**sample).logits, original(**sample).logits)
        ours, theirs = _scores(exported, sample), _scores(original, sample)
    errors = []
    for actual, expected in zip(ours, theirs, strict=False):
        allowed = expected != -torch.inf
        errors.append(_relative(actual[allowed], expected[allowed]))
        if actual.argmax() != expected.argmax():
            break
    return max(errors)


def _scores(model: Any, sample: Mapping[str, Any]) -> list[Any]:
    """Returns those of each step of a greedy continuation."""
    steps = []

    def keep(tokens: Any, scores: Any) -> Any:
        steps.append(scores.clone())
        return scores

    processors = transformers.LogitsProcessorList([keep])
    model.generate(**sample, min_new_tokens=_STEPS, max_new_tokens=_STEPS, do_sample=False, logits_processor=processors)
    return steps


def _relative(actual: Any, expected: Any) -> float:
    if not expected.isfinite().all() or not expected.norm():
        raise ValueError("PyTorch's own result is zero or not finite")
    return float(((actual - expected).norm() / expected.norm()).nan_to_num(1.0))
