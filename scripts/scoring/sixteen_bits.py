"""Faults that exist only in the 16-bit run, so that the check in f32 can't find them: are they located?"""

import subprocess
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np
import openvino as ov

from reference_models.seeded_device import seeded
from scripts.scoring.real import resnet
from scripts.scoring.score import Score, Setting, hunted

_SST2 = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
_FACTOR = 1.03
_OF_EACH_MODEL = 40
_LAYERS = (
    "MatMul",
    "Convolution",
    "BatchNormInference",
    "Add",
    "Multiply",
    "MVN",
    "Gelu",
    "Relu",
    "ScaledDotProductAttention",
    "MaxPool",
    "ReduceMean",
)


class Seeded(NamedTuple):
    model: Path
    layer: str
    precision: str


def _sst2() -> Path:
    export = [str(Path(__file__).parents[1] / "export-model"), "sst2", _SST2]
    return Path(subprocess.check_output(export, text=True).strip(), "openvino_model.xml")


def _resnet(folder: Path) -> Path:
    ov.save_model(ov.Core().read_model(resnet(folder)), path := folder / "resnet-lone.xml", compress_to_fp16=False)
    return path


def layers_to_seed(path: Path) -> list[str]:
    """Those that compute floats from the inputs' values."""
    reached, names = set[str](), []
    for node in ov.Core().read_model(path).get_ordered_ops():
        op, sources = node.get_type_name(), {each.get_node().get_name() for each in node.input_values()}
        if op == "Parameter" or (op != "ShapeOf" and sources & reached):
            reached.add(node.get_name())
            if op in _LAYERS and node.get_output_element_type(0) == ov.Type.f32:
                names.append(node.get_friendly_name())
    return names


def _miss(case: Seeded) -> str:
    """Empty if the first finding holds the layer."""
    with seeded(case.layer, _FACTOR):
        result = hunted(case.model, case.precision, locate_only=True)
    if result.findings and case.layer in result.findings[0].nodes and not result.findings[0].is_loss:
        return ""
    return f"{case.layer}: {result.verdict}: {result.words[:300]}"


def sixteen_bits(setting: Setting) -> Iterator[Score]:
    if setting.precision == "f32":
        return
    for name, path in (("SST-2", _sst2()), ("ResNet-50", _resnet(setting.folder))):
        layers = np.random.default_rng(0).choice(layers_to_seed(path), _OF_EACH_MODEL, replace=False)
        cases = setting.sample([Seeded(path, str(layer), setting.precision) for layer in layers])
        missed = list(filter(None, setting.map(_miss, cases)))
        words = f"A scale of {_FACTOR} in one layer of {name} is located"
        yield Score(words, len(cases) - len(missed), len(cases), 0.95, 1, missed)
