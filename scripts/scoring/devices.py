"""AUTO and the NPU: do healthy models pass there, and is a scale in one layer located?"""

import itertools
import os
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

import numpy as np
import openvino as ov

from reference_models import healthy
from reference_models.seeded_device import seeded
from scripts import emulator, stand_in_npu
from scripts.scoring.score import Hunted, Score, Setting, hunted
from scripts.scoring.sixteen_bits import layers_to_seed

_FACTOR = 1.05


class Device(NamedTuple):
    label: str
    options: Mapping[str, Any]
    variables: Mapping[str, str]
    """Those that its workers need."""


class Case(NamedTuple):
    device: Device
    model: Path
    layer: str = ""
    """The one to scale, if any."""

    @property
    def name(self) -> str:
        return f"{self.model.stem} {self.layer}".strip()


def devices_with(gpu_variables: Mapping[str, str]) -> list[Device]:
    found = [
        Device("AUTO:GPU,CPU", {"device": "AUTO:GPU,CPU"}, gpu_variables),
        Device("NPUW over the CPU", {"device": "NPU", "config": stand_in_npu.NPUW_OVER_THE_CPU}, {}),
    ]
    for generation in stand_in_npu.GENERATIONS:
        variables = {**gpu_variables, **stand_in_npu.variables(generation)}
        found.append(Device(f"the {generation} stand-in NPU", {"device": "NPU"}, variables))
    return found


def saved_models(folder: Path) -> list[Path]:
    """As lone IRs, whose nodes keep their names. All have dynamic shapes."""
    models = {name: ov.Core().read_model(build().SerializeToString()) for name, build in healthy.HEALTHY.items()}
    for name, model in models.items():
        ov.save_model(model, folder / "devices" / f"{name}.xml", compress_to_fp16=False)
    return [folder / "devices" / f"{name}.xml" for name in models]


def _hunted(case: Case) -> Hunted:
    return hunted(case.model, None, locate_only=True, **case.device.options)


def miss(case: Case) -> str:
    """Empty if a healthy model passes, or the first finding holds the scaled layer."""
    with mock.patch.dict(os.environ, case.device.variables):
        if case.layer:
            with seeded(case.layer, _FACTOR, also_in_f32=True):
                result = _hunted(case)
            is_right = any(case.layer in each.nodes and not each.is_loss for each in result.findings[:1])
        else:
            result = _hunted(case)
            is_right = result.verdict == "pass"
    return "" if is_right else f"{case.name}: {result.verdict}: {result.words[:300]}"


def scores(setting: Setting, device: Device, models: Sequence[Path]) -> Iterator[Score]:
    sites = list(itertools.chain.from_iterable(((path, layer) for layer in layers_to_seed(path)) for path in models))
    shuffled = [sites[at] for at in np.random.default_rng(0).permutation(len(sites))]
    for words, least, cases in (
        ("the healthy models pass", 1.0, [Case(device, path) for path in models]),
        (f"a scale of {_FACTOR} in one layer is located", 0.95, [Case(device, *at) for at in setting.sample(shuffled)]),
    ):
        missed = list(filter(None, setting.map(miss, cases)))
        yield Score(f"On {device.label}, {words}", len(cases) - len(missed), len(cases), least, 1, missed)


def devices(setting: Setting) -> Iterator[Score]:
    """Each runs at its own default precision, so this part is made only once, beside those in f32."""
    if setting.precision != "f32":
        return
    has_a_gpu = emulator.sees_a_gpu({})
    gpu_variables = emulator.variables() if not has_a_gpu and emulator.SCRIPT.exists() else {}
    models = saved_models(setting.folder)
    for device in devices_with(gpu_variables):
        yield from scores(setting, device, models)
