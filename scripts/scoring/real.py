"""Healthy published models, each on several seeds."""

import subprocess
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import openvino as ov

from reference_models import public
from scripts.scoring.score import Score, Setting, hunted

_SEEDS = 5


def resnet(folder: Path) -> Path:
    if not (path := folder / "resnet.onnx").exists():
        onnx.save(public.resnet50(), path)
    return path


def _quantised_resnet(folder: Path) -> Path:
    quantised = public.quantised_by_nncf(resnet(folder), (1, 3, 224, 224), seven_bits=True)
    ov.save_model(quantised, path := folder / "resnet-int8.xml")
    return path


def _smollm(folder: Path) -> Path:
    return Path(subprocess.check_output([Path(__file__).parents[1] / "export-llm", "f16"], text=True).strip(), "f16")


_MODELS: dict[str, Callable[[Path], Path]] = {
    "MiniLM": lambda folder: public.download("minilm"),
    "MiniLM int8": lambda folder: public.download("minilm-int8"),
    "ResNet-50": resnet,
    "ResNet-50 by NNCF": _quantised_resnet,
    "Piper": lambda folder: public.download("piper"),
    "Kokoro": lambda folder: public.download("kokoro"),
    "SmolLM2": _smollm,
}


def _options(name: str, seed: int) -> dict[str, Any]:
    if name != "Kokoro":
        return {}
    # A voice of realistic size keeps the speech short.
    voice = {"style": 0.1 * np.random.default_rng(seed).standard_normal((1, 256)), "speed": np.ones(1)}
    return {"data_shape": "input_ids[1,12]", "inputs": voice}


def real(setting: Setting) -> Iterator[Score]:
    """One at a time: Kokoro alone takes gigabytes."""
    failed, losses = list[str](), list[str]()
    runs = setting.sample([(name, seed) for name in _MODELS for seed in range(_SEEDS)])
    paths = {name: _MODELS[name](setting.folder) for name in dict(runs)}
    for name, seed in runs:
        result = hunted(paths[name], setting.precision, seed=seed, locate_only=True, **_options(name, seed))
        if result.verdict != "pass":
            kind = losses if result.is_a_loss_of_precision else failed
            kind.append(f"{name}, seed {seed}: {result.verdict}: {result.words}")
    yield Score("Healthy real models that don't pass", len(failed), len(runs), most=0, cases=failed)
    if losses:
        yield Score("  besides those with a loss of precision over the limit", len(losses), len(runs), cases=losses)
