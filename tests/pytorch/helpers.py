import warnings
from pathlib import Path

import numpy as np
import openvino as ov
import pytest
import torch

from tests.helpers import on_openvino
from tests.pytorch import modules

FILE = Path(modules.__file__)


def named(builder):
    return f"{FILE}:{builder}"


def example():
    return modules.inputs()["x"]


def line_of(mark):
    return next(at for at, line in enumerate(FILE.read_text().splitlines(), 1) if line.endswith(f"# mark: {mark}"))


def convert(module, folder, compress=False, route="trace"):
    with warnings.catch_warnings(), torch.no_grad():
        warnings.simplefilter("ignore")
        source = torch.export.export(module, (example(),)) if route == "export" else module
        model = ov.convert_model(source, example_input=None if route == "export" else (example(),))
    ov.save_model(model, folder / "model.xml", compress_to_fp16=compress)
    return folder / "model.xml"


def needs_a_difference(path, module, x):
    """A test of an OpenVINO bug first checks by a plain run that the bug is there."""
    with torch.no_grad():
        returned = module(x)
    wanted = next(iter(returned.values())) if isinstance(returned, dict) else returned
    if np.allclose(on_openvino(ov.Core().read_model(path), [x.numpy()])[0], wanted, atol=1e-4):
        pytest.skip(f"OpenVINO {ov.get_version()} doesn't have this fault")


def places(report):
    return [(each.cause, each.source.module, each.source.op, each.source.line) for each in report.findings]
