"""The reference models as a suite for the gate."""

from collections.abc import Iterable
from pathlib import Path

import numpy as np
import onnx

from reference_models.faults import FAULTS
from reference_models.healthy import HEALTHY

_SUITE = """[[model]]
path = "healthy/*.onnx"

[[model]]
path = "faulty/*.onnx"
inputs = "faulty/{stem}.npz"
"""


def write_suite(folder: Path, faults: Iterable[str] = FAULTS, with_state: bool = True) -> Path:
    """The healthy models with generated inputs, and faulty ones with the inputs that show their faults."""
    for part in ("healthy", "faulty"):
        (folder / part).mkdir(parents=True)
    for name, build in HEALTHY.items():
        onnx.save(build(), folder / "healthy" / f"{name}.onnx")
    for name in faults:
        model, inputs = FAULTS[name].build()
        onnx.save(model, folder / "faulty" / f"{name}.onnx")
        np.savez(folder / "faulty" / name, **inputs)  # type: ignore[arg-type]
    if with_state:
        import openvino as ov

        from reference_models import stateful

        for name, built in (("decoder", stateful.decoder()), ("streaming_rnn", stateful.streaming_rnn())):
            ov.save_model(built, folder / "stateful" / f"{name}.xml", compress_to_fp16=False)
    path = folder / "ovbisect.toml"
    path.write_text(_SUITE + '\n[[model]]\npath = "stateful/*.xml"\n' * with_state)
    return path
