"""One small model with two outputs and three samples, in every form that a command takes, whole or spoiled."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
import onnx
import openvino as ov

from reference_models.builder import Builder
from tests.helpers import on_onnxruntime, read

LAYERS, OUTPUTS, SAMPLES = ("first", "second", "scores", "boxes"), ("scores", "boxes"), (0, 1, 2)
WEIGHTS = dict(zip(LAYERS, Builder().normal(4, 8, 8, scale=0.4), strict=True))

MODULE = """
import numpy as np, torch

class Net(torch.nn.Module):
    def __init__(self):
        super().__init__()
        for name, values in np.load({weights!r}).items():
            setattr(self, name, torch.nn.Parameter(torch.from_numpy(values)))

    def forward(self, x):
        hidden = torch.tanh(torch.tanh(x @ self.first) @ self.second)
        return {{name + "_out": hidden @ getattr(self, name) for name in {outputs!r}}}

def model():
    return Net()
"""


@dataclass(frozen=True)
class Net:
    """Each field that is set spoils it."""

    scaled: str | None = None
    factor: float = 1.0
    without_layer: str | None = None
    without_output: str | None = None
    wrong_on_sample: int | None = None

    @property
    def outputs(self):
        return [name for name in OUTPUTS if name != self.without_output]

    def proto(self):
        b = Builder()

        def product(name, data):
            if name == self.without_layer:
                return b.op("Identity", name, data)
            return b.op("MatMul", name, data, WEIGHTS[name] * np.float32(self.factor if name == self.scaled else 1))

        hidden = x = b.input("x", sample(0))
        if self.wrong_on_sample is not None:
            # Only that sample has its number as its smallest value, so this adds 0 to the others.
            distance = b.op(
                "Abs", "distance", b.op("Add", "offset", b.op("ReduceMin", "least", x), 10.0 + self.wrong_on_sample)
            )
            hidden = b.op("Add", "moved", x, b.op("Relu", "nearness", b.op("Sub", "within", 0.5, distance)))
        for name in LAYERS[:2]:
            hidden = b.op("Tanh", f"{name}_tanh", product(name, hidden))
        return b.model(*(product(name, hidden) for name in self.outputs))

    def save(self, name):
        """As ONNX or as an IR, by the suffix."""
        path = Path(name)
        path.parent.mkdir(parents=True, exist_ok=True)
        if path.suffix == ".onnx":
            onnx.save(self.proto(), path)
        else:
            ov.save_model(read(self.proto()), path, compress_to_fp16=False)
        return path

    def save_outputs(self, folder):
        Path(folder).mkdir()
        for number in SAMPLES:
            values = on_onnxruntime(self.proto(), {"x": sample(number)})
            np.savez(
                Path(folder, f"{number}.npz"),
                **{f"{name}_out": each for name, each in zip(self.outputs, values, strict=True)},
            )
        return Path(folder)

    def save_module(self, name):
        np.savez("weights.npz", **WEIGHTS)
        Path(name).write_text(MODULE.format(weights=str(Path("weights.npz").absolute()), outputs=self.outputs))
        return Path(name)


def sample(number):
    values = Builder(seed=number + 1).normal(4, 8)
    values[0, 0] = -10 - number
    return values


def save_samples():
    Path("samples").mkdir()
    for number in SAMPLES:
        np.savez(f"samples/{number}.npz", x=sample(number))
