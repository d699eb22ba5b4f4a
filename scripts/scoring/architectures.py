"""Exports of many model types: do the healthy ones pass, are the wrong ones reported, and is a scaled weight located?

`scripts/export-architectures` makes the models, and labels each by a plain comparison with PyTorch.
"""

import json
import shutil
import subprocess
import zlib
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
from safetensors.numpy import load_file, save_file

from scripts.scoring.score import Hunted, Score, Setting, hunted

_FACTOR = 1.01
# In f32 the exports lie far to either side of this.
_WRONG = 1e-3
_WEIGHTS = "model.safetensors"


class Architecture(NamedTuple):
    folder: Path
    group: str
    error: float
    """That of the export against PyTorch, on the worst sample."""

    @property
    def is_held_out(self) -> bool:
        """A third of the types are scored only on request, so that no change is tuned to them."""
        return zlib.crc32(self.folder.name.encode()) % 3 == 0


class Case(NamedTuple):
    architecture: Architecture
    precision: str
    scratch: Path | None = None
    """If given, the source is copied there with one weight scaled."""


def labelled(names: Sequence[str]) -> list[Architecture]:
    """Returns those of these types that could be exported, or of all if none is named."""
    script = Path(__file__).parents[1] / "export-architectures"
    root, found = Path(subprocess.check_output([script, *names], text=True).strip()), []
    for path in sorted(root.glob("*/label.json")):
        label = json.loads(path.read_text())
        if "errors" in label and (not names or path.parent.name in names):
            found.append(Architecture(path.parent, label["group"], max(label["errors"].values())))
    return found


def _with_a_scaled_weight(source: Path, scratch: Path) -> tuple[Path, np.ndarray]:
    """Returns a copy of the source, and the new values. The weight is a matrix or a kernel from the model's middle."""
    copy = Path(shutil.copytree(source, scratch, dirs_exist_ok=True))
    weights = load_file(copy / _WEIGHTS)
    unused = ("embed", "pooler", "position", "token_type")  # a sample may read only rows that are zero, or none
    names = [name for name, values in weights.items() if values.ndim > 1 and not any(each in name for each in unused)]
    name = names[zlib.crc32(source.parent.name.encode()) // 3 % len(names)]
    weights[name] = weights[name] * np.float32(_FACTOR)
    save_file(weights, copy / _WEIGHTS, {"format": "pt"})
    return copy, weights[name]


def _modules_with(source: Path, values: np.ndarray) -> set[str]:
    """A checkpoint's names may differ from the modules', so the weight is found by its values."""
    import transformers

    transformers.logging.disable_progress_bar()
    config = transformers.AutoConfig.from_pretrained(source)
    model = getattr(transformers, config.architectures[0]).from_pretrained(source)
    found = set()
    for name, weight in model.named_parameters(remove_duplicate=False):
        if np.isin(values.flat[:8], weight.detach().numpy()).all():
            found.add(name.rpartition(".")[0])
    return found


def outcome(case: Case) -> tuple[Hunted, bool]:
    """Returns the hunt, and whether its first finding is in the module of the scaled weight."""
    folder = case.architecture.folder
    source, modules = folder / "source", set[str]()
    if case.scratch:
        source, values = _with_a_scaled_weight(source, case.scratch / folder.name)
        modules = _modules_with(source, values)
    result = hunted(folder / "export", case.precision, reference_model=f"hf:{source}")
    # A part of a pipeline names its modules from its own root.
    blamed = [each.source.module for each in result.findings[:1] if each.source]
    return result, any(f".{module}".endswith(f".{name}") for module in modules for name in blamed)


def _scores(setting: Setting, label: str, chosen: Sequence[Architecture]) -> Iterator[Score]:
    healthy = [each for each in chosen if each.error < _WRONG]
    results = dict(zip(chosen, setting.map(outcome, [Case(each, setting.precision) for each in chosen]), strict=True))

    def told(among: Sequence[Architecture]) -> list[str]:
        return [f"{each.folder.name}: {results[each][0].verdict}: {results[each][0].words[:300]}" for each in among]

    for group in sorted({each.group for each in chosen}):
        yield Score(f"{label}: {group}", sum(each.group == group for each in chosen), len(chosen))
    alarms = [each for each in healthy if results[each][0].findings and not results[each][0].is_a_loss_of_precision]
    yield Score(f"{label}: a healthy export gets a finding", len(alarms), len(healthy), 0, 0.02, told(alarms))
    unsettled = [each for each in healthy if results[each][0].verdict not in ("pass", "diverged")]
    yield Score(f"{label}: it is inconclusive or refused", len(unsettled), len(healthy), 0, 0.05, told(unsettled))
    if wrong := [each for each in chosen if each not in healthy]:
        reported = sum(results[each][0].verdict == "diverged" for each in wrong)
        yield Score(f"{label}: a wrong export is reported", reported, len(wrong), 1, 1, told(wrong))

    seeded = [Case(each, setting.precision, setting.folder / "architectures") for each in healthy]
    results = dict(zip(healthy, setting.map(outcome, seeded), strict=True))
    missed = [each for each in healthy if not results[each][1]]
    words = f"{label}: a weight scaled by {_FACTOR} is located"
    yield Score(words, len(healthy) - len(missed), len(healthy), 0.95, 1, told(missed))


def architectures(setting: Setting) -> Iterator[Score]:
    chosen = [each for each in labelled(setting.ops) if not each.is_held_out]
    return _scores(setting, "Model types", setting.sample(chosen))


def held_out(setting: Setting) -> Iterator[Score]:
    chosen = [each for each in labelled(setting.ops) if each.is_held_out]
    return _scores(setting, "Held-out types", setting.sample(chosen))
