"""Small programs, and ways to record them."""

import os
import sys
import textwrap
from pathlib import Path

import openvino as ov
import pytest

import ovbisect
from ovbisect.capture import recording
from ovbisect.capture.reading import read_capture
from reference_models import healthy, stateful
from tests.helpers import read

HAS_THE_LIBRARY = any((Path(recording.__file__).parent / "recorder").glob("_recorder*.so"))
NEEDS_THE_LIBRARY = pytest.mark.skipif(not HAS_THE_LIBRARY, reason="the native recorder was not built")
RECORDERS = pytest.mark.parametrize("recorder", [pytest.param("library", marks=NEEDS_THE_LIBRARY), "python"])
# CI has time for most cases only with one recorder.
NATIVE_FIRST = pytest.mark.parametrize(
    "recorder", [pytest.param("library", marks=NEEDS_THE_LIBRARY), pytest.param("python", marks=pytest.mark.exhaustive)]
)
PYTHON_FIRST = pytest.mark.parametrize(
    "recorder", ["python", pytest.param("library", marks=[NEEDS_THE_LIBRARY, pytest.mark.exhaustive])]
)

_START = """\
import os, signal, sys, threading
import numpy as np
import openvino as ov

core, random = ov.Core(), np.random.default_rng(0)
ops = (ov if hasattr(ov, "opset13") else ov.runtime).opset13

def compiled(path, **properties):
    return core.compile_model(path, "CPU", {"INFERENCE_PRECISION_HINT": "f32", **properties})

def normal(*shape):
    return random.standard_normal(shape, np.float32)

"""


def program(text):
    """The command for a script in the current folder. It finds cnn.xml, dense.xml and stream.xml there."""
    dense = read(healthy.dense_layers())
    dense.reshape([-1, 16])
    for name, model in (("cnn", read(healthy.cnn(1, 4))), ("dense", dense), ("stream", stateful.streaming_rnn())):
        ov.save_model(model, f"{name}.xml", compress_to_fp16=False)
    Path("app.py").write_text(_START + textwrap.dedent(text))
    return [sys.executable, "app.py"]


def with_recorder(recorder):
    return {**os.environ, "OVBISECT_RECORDER": recorder}


def recorded(text, recorder="library", **options):
    ovbisect.run(program(text), save="capture", record_only=True, env=with_recorder(recorder), **options)
    capture = read_capture(Path("capture"))
    assert not capture.problems
    return capture


def judged(text, recorder="library", **options):
    return ovbisect.run(program(text), env=with_recorder(recorder), **options)


def notes(report, kind):
    return [note.text for each in (report, *report.reports) for note in each.notes if note.kind == kind]
