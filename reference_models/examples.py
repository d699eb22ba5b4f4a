"""The files that the manual's examples use: python -m reference_models.examples FOLDER"""

from pathlib import Path

import click
import numpy as np
import onnx
import openvino as ov
from PIL import Image

from ovbisect import demo
from reference_models import bodies, healthy, pipelines, stateful, tiny_exports, traps
from reference_models.faults import FAULTS
from reference_models.precision import LOSSES

_MODULE = """import torch


class Scores(torch.nn.Module):
    def forward(self, x):
        return torch.round(torch.sigmoid(x), decimals=2)


def model():
    torch.manual_seed(0)
    return torch.nn.Sequential(torch.nn.Linear(8, 8), Scores())


def inputs():
    return {"input": torch.linspace(-2, 2, 32).reshape(4, 8)}
"""
_PROGRAM = """import numpy as np
import openvino as ov
from PIL import Image

model = ov.compile_model("model.xml", "CPU")
for name in ("a", "b", "c"):
    picture = np.array(Image.open(f"photos/{name}.png").resize((32, 32)), np.float32)
    print(name, model(picture.transpose(2, 0, 1)[None])[0].argmax())
"""


def write_examples(folder: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    _classifier(folder)
    _faults(folder)
    _losses(folder)
    _with_state(folder)
    (folder / "net.py").write_text(_MODULE)
    (folder / "app.py").write_text(_PROGRAM)
    (folder / "preprocessed").mkdir()
    pipelines.save_with_preprocessing(pipelines.image_model(), folder / "preprocessed", _bytes_in_nhwc)


def _classifier(folder: Path) -> None:
    """A healthy one as a lone IR, with inputs in several forms."""
    model = ov.Core().read_model(healthy.cnn().SerializeToString())
    ov.save_model(model, folder / "model.xml", compress_to_fp16=False)
    random = np.random.default_rng(0)
    np.savez(folder / "inputs.npz", image=random.standard_normal((1, 3, 32, 32), np.float32))
    # As from a run that read the picture's channels in the other order.
    compiled = ov.Core().compile_model(model, "CPU", {"INFERENCE_PRECISION_HINT": "f32"})
    np.save(folder / "outputs.npy", compiled(np.load(folder / "inputs.npz")["image"][:, ::-1])[0])
    (folder / "photos").mkdir()
    for name in ("a", "b", "c"):
        Image.fromarray(random.integers(0, 256, (48, 64, 3), np.uint8)).save(folder / "photos" / f"{name}.png")
    onnx.save(healthy.transformer(), folder / "transformer.onnx")


def _faults(folder: Path) -> None:
    onnx.save(demo.build(), folder / "faulty.onnx")
    onnx.save(FAULTS["old_abs_of_constants"].build()[0], folder / "old_fault.onnx")
    softmax = FAULTS["softmax_fusion_keepdims0"]
    onnx.save(bodies.branching(bodies.healthy, softmax.body, softmax.shape), folder / "branches.onnx")


def _losses(folder: Path) -> None:
    model, inputs = LOSSES["overflow_before_a_softmax"].build()
    onnx.save(model, folder / "overflow.onnx")
    np.savez(folder / "overflow.npz", **inputs)  # type: ignore[arg-type]
    model, inputs = traps.rotary(4000)
    onnx.save(model, folder / "rotary.onnx")
    np.savez(folder / "rotary.npz", **inputs)  # type: ignore[arg-type]
    (original, inputs), (quantised, _) = traps.detector(quantised=False), traps.detector(quantised=True)
    onnx.save(original, folder / "float.onnx")
    onnx.save(quantised, folder / "int8.onnx")
    np.savez(folder / "detector.npz", **inputs)  # type: ignore[arg-type]


def _with_state(folder: Path) -> None:
    stateful.export(stateful.decoder(), folder / "llm")
    tiny_exports.translator(folder / "translator", {})
    tiny_exports.translator(folder / "edited", {"encoder.out": 1.3})
    ov.save_model(stateful.streaming_rnn(), folder / "stream.xml", compress_to_fp16=False)


def _bytes_in_nhwc(given: "ov.preprocess.InputInfo") -> None:
    given.tensor().set_element_type(ov.Type.u8).set_layout(ov.Layout("NHWC"))
    given.preprocess().convert_element_type(ov.Type.f32).scale(255.0)


@click.command()
@click.argument("folder", type=click.Path(path_type=Path))
def main(folder: Path) -> None:
    """Write the files of the manual's examples to FOLDER, which must be new."""
    if folder.exists():
        raise click.ClickException(f"{folder} exists. Give a new folder.")
    write_examples(folder)


if __name__ == "__main__":
    main()
