"""Every command that gives a verdict exits with 0 on a whole scope, and never once an item is spoiled or removed.

An *entry* is a command with one kind of reference. A *spoiler* changes one item, which Hypothesis chooses.
`versions` never exits with 0, so its entry asks whether it calls the good release checked.
"""

import contextlib
import io
import json
import shutil
import sys
import tempfile
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from pathlib import Path

import pytest
from hypothesis import HealthCheck, Phase, given, settings
from hypothesis import strategies as st

from ovbisect import cli
from reference_models.seeded_device import seeded
from tests.fuzzing.test_campaigns import HEALTHY
from tests.helpers import NEEDS_PYTORCH
from tests.scope.nets import LAYERS, OUTPUTS, SAMPLES, Net, save_samples

ON_THE_CPU = ("-d", "CPU", "--precision", "f32")
CHECKED = (*ON_THE_CPU, "--locate-only")
FACTORS = st.sampled_from([1.01, 0.9, -1.0, 0.0])
LFS_POINTER = b"version https://git-lfs.github.com/spec/v1\noid sha256:" + b"0" * 64 + b"\nsize 1234\n"
DAMAGES = st.sampled_from([lambda data: b"", lambda data: data[: len(data) // 2], lambda data: LFS_POINTER])


@dataclass(frozen=True)
class Given:
    """What the user gives. An entry calls the hooks once it has written the files that they name."""

    net: Net = field(default_factory=Net)
    reference: Net = field(default_factory=Net)
    device: Callable = contextlib.nullcontext
    """Returns the context in which the device runs."""
    change_a_sample: Callable = lambda files: None
    change_a_model: Callable = lambda files: None
    ending: str = ""
    """The program's last line."""
    seeds: tuple[str, ...] = ()


def status_of(*arguments):
    errors = io.StringIO()
    with contextlib.redirect_stderr(errors):
        status = cli._run([str(each) for each in arguments])
    assert "Traceback" not in errors.getvalue(), errors.getvalue()
    return status


def files_in(folder, pattern="*"):
    return sorted(Path(folder).glob(pattern))


# The entries


def accuracy(given, model, *options):
    given.change_a_sample(files_in("samples"))
    given.change_a_model([model])
    with given.device():
        return status_of("accuracy", model, "-i", "samples", *CHECKED, *options)


def against_an_onnx_beside(given):
    given.reference.save("model.onnx")
    return accuracy(given, given.net.save("model.xml"))


def against_saved_outputs(given):
    saved = given.reference.save_outputs("saved")
    given.change_a_sample(files_in(saved))
    return accuracy(
        replace(given, change_a_sample=Given.change_a_sample), given.net.save("model.xml"), "--expected", saved
    )


def write_an_export(given):
    """The last model is the one that may be spoiled. Returns every model's file."""
    given.reference.save("export/decoder/model.onnx")
    return [
        Net().save("export/encoder.xml"),
        Net().save("export/head.onnx"),
        given.net.save("export/decoder/model.xml"),
    ]


def on_a_folder(given):
    given.change_a_model(write_an_export(given))
    with given.device():
        return status_of("accuracy", "export", "-i", "samples", *CHECKED)


def in_the_gate(given):
    Path("ovbisect.toml").write_text('[[model]]\npath = "export"\ninputs = "samples"\n')
    Net().save("export/encoder.xml"), Net().save("export/decoder/model.xml")
    assert status_of("gate", "--update") == 0
    given.change_a_model([Path("export/encoder.xml"), given.net.save("export/decoder/model.xml")])
    given.change_a_sample(files_in("samples"))
    return status_of("gate")


def program(given):
    given.reference.save("model.onnx"), given.net.save("model.xml")
    Path("app.py").write_text(
        "import os, signal, numpy as np, openvino as ov\n"
        "model = ov.compile_model('model.xml', 'CPU', {'INFERENCE_PRECISION_HINT': 'f32'})\n"
        f"for number in {SAMPLES}:\n    model(dict(np.load(f'samples/{{number}}.npz')))\n{given.ending}\n"
    )
    return "--", sys.executable, "app.py"


def on_a_program(given):
    with given.device():
        return status_of("run", "--locate-only", *program(given))


def on_a_capture(given):
    assert status_of("run", "--save", "capture", "--record-only", *program(given)) == 0
    given.change_a_model(files_in("capture/blobs"))
    return status_of("accuracy", "capture", "--locate-only")


def dumped(net, folder):
    assert status_of("dump", net.save(f"{folder}-model/model.xml"), "-i", "samples", "-o", folder, *ON_THE_CPU) == 0
    return folder


def between_dumps(given):
    ours, theirs = dumped(given.net, "ours"), dumped(given.reference, "theirs")
    given.change_a_sample(files_in(ours, "*scores*.npy"))
    return status_of("compare", ours, theirs)


def dump_against_its_model(given):
    ours = dumped(given.net, "ours")
    given.change_a_sample(files_in(ours, "*scores*.npy"))
    return status_of("compare", ours, "--model", given.reference.save("model.xml"))


def in_tuning(given):
    model, reference = given.net.save("model.xml"), given.reference.save("float/model.onnx")
    given.change_a_sample(files_in("samples"))
    limits = "--max-error", 0.001, "--time", 5
    return status_of("tune", model, "--reference-model", reference, "-i", "samples", *ON_THE_CPU, *limits)


def between_releases(given):
    """The bad release is this one, with a fault in one layer."""
    bad = Path("python").absolute()
    bad.write_text(f'#!/bin/sh\nSEEDED_FACTOR=2 exec "{sys.executable}" "$@"\n')
    bad.chmod(0o755)
    given.reference.save("model.onnx")
    given.change_a_model([given.net.save("model.xml")])
    given.change_a_sample(files_in("samples"))
    releases = "--good", sys.executable, "--bad", bad, "--releases", f"{sys.executable},{bad}"
    with seeded("first_tanh", 1.0, also_in_f32=True):
        status = status_of("versions", "model.xml", "-i", "samples", *CHECKED, *releases, "--json", "report.json")
    if status != 1:
        return status
    return int(not json.loads(Path("report.json").read_text())["findings"][0]["workaround"].endswith("(checked)"))


def in_fuzzing(given):
    replays = [word for seed in (*HEALTHY, *given.seeds) for word in ("--replay", seed)]
    return status_of("fuzz", "--precision", "f32", "-j", 1, *replays)


# The spoilers


def one_of(files, place):
    return files[place % len(files)]


def damaging(place, damage):
    return lambda files: one_of(files, place).write_bytes(damage(one_of(files, place).read_bytes()))


def removing(place):
    return lambda files: one_of(files, place).unlink()


def wrong_model(**fields):
    return st.builds(Given, net=st.builds(Net, **fields))


PLACES = st.integers(0, 11)
SPOILERS = {
    "a wrong layer": wrong_model(scaled=st.sampled_from(LAYERS), factor=FACTORS),
    "a lost layer": wrong_model(without_layer=st.sampled_from(LAYERS)),
    "a lost output": wrong_model(without_output=st.sampled_from(OUTPUTS)),
    "wrong on one sample": wrong_model(wrong_on_sample=st.sampled_from(SAMPLES)),
    "an output with no reference": st.builds(Given, reference=st.builds(Net, without_output=st.sampled_from(OUTPUTS))),
    "a layer that the device gets wrong": st.builds(
        lambda layer, factor: Given(device=lambda: seeded(layer, factor, also_in_f32=True)),
        st.sampled_from(["first", "second", "first_tanh", "second_tanh"]),
        FACTORS,
    ),
    "a damaged sample": st.builds(Given, change_a_sample=st.builds(damaging, PLACES, DAMAGES)),
    "a lost sample": st.builds(Given, change_a_sample=st.builds(removing, PLACES)),
    "a damaged model": st.builds(Given, change_a_model=st.builds(damaging, PLACES, DAMAGES)),
    "a lost model": st.builds(Given, change_a_model=st.builds(removing, PLACES)),
    "a failed program": st.builds(
        Given, ending=st.sampled_from(["1 / 0", "os._exit(3)", "os.kill(os.getpid(), signal.SIGSEGV)"])
    ),
    "a seed that gives no model": st.builds(Given, seeds=st.sampled_from([("ir.1/no_such_step.1",), ("ir",)])),
}
OF_ONE_FILE = ["a layer that the device gets wrong", "a damaged sample", "a damaged model"]
OF_A_DIFFERENCE = ["a wrong layer", "a lost layer", "a lost output", "wrong on one sample"]
OF_TWO_MODELS = [*OF_A_DIFFERENCE, "an output with no reference"]
# A folder of inputs with one sample less is a whole scope. A file that something else counts on is not.
ENTRIES = {
    "onnxruntime": (lambda given: accuracy(given, given.net.save("model.onnx")), OF_ONE_FILE),
    "numpy": (lambda given: accuracy(given, given.net.save("model.xml")), OF_ONE_FILE),
    "a device": (lambda given: accuracy(given, given.net.save("model.xml"), "-r", "CPU"), OF_ONE_FILE),
    "an ONNX beside": (against_an_onnx_beside, [*OF_ONE_FILE, *OF_TWO_MODELS]),
    "another IR": (
        lambda given: accuracy(
            given, given.net.save("model.xml"), "--reference-model", given.reference.save("old/model.xml")
        ),
        [*OF_ONE_FILE, *OF_TWO_MODELS],
    ),
    "saved outputs": (against_saved_outputs, [*OF_ONE_FILE, *OF_TWO_MODELS, "a lost sample"]),
    "a module": (
        lambda given: accuracy(
            given, given.net.save("model.xml"), "--reference-model", given.reference.save_module("net.py")
        ),
        [*OF_ONE_FILE, *OF_TWO_MODELS],
    ),
    "a folder": (on_a_folder, ["a layer that the device gets wrong", "a damaged model", *OF_TWO_MODELS]),
    "the gate": (
        in_the_gate,
        [*OF_A_DIFFERENCE, "a damaged sample", "a lost sample", "a damaged model", "a lost model"],
    ),
    "a program": (on_a_program, ["a layer that the device gets wrong", "a failed program", *OF_TWO_MODELS]),
    "a capture": (on_a_capture, ["a failed program", "a damaged model", "a lost model"]),
    "two dumps": (between_dumps, [*OF_TWO_MODELS, "a damaged sample", "a lost sample"]),
    "a dump and its model": (dump_against_its_model, [*OF_TWO_MODELS, "a damaged sample", "a lost sample"]),
    "tune": (in_tuning, [*OF_TWO_MODELS, "a damaged sample"]),
    "versions": (between_releases, [*OF_TWO_MODELS, "a damaged sample", "a damaged model"]),
    "fuzz": (in_fuzzing, ["a seed that gives no model"]),
}
_QUICK = {("another IR", "a lost output"), ("a folder", "a damaged model")}


def marks_of(entry, spoiler=None):
    if entry == "a module":
        return [pytest.mark.pytorch, NEEDS_PYTORCH]
    return [] if (entry, spoiler) in _QUICK else [pytest.mark.slow]


def run_in_a_new_folder(entry, given):
    folder = tempfile.mkdtemp(dir=".")
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        save_samples()
        status = ENTRIES[entry][0](given)
    shutil.rmtree(folder)
    return status


@pytest.mark.parametrize("entry", [pytest.param(entry, marks=marks_of(entry)) for entry in ENTRIES])
def test_a_whole_scope_passes(entry):
    assert run_in_a_new_folder(entry, Given()) == 0


@pytest.mark.parametrize(
    ("entry", "spoiler"),
    [pytest.param(entry, each, marks=marks_of(entry, each)) for entry, (_, own) in ENTRIES.items() for each in own],
)
@settings(max_examples=2, phases=[Phase.generate], suppress_health_check=list(HealthCheck))
@given(data=st.data())
def test_a_scope_with_one_item_spoiled_or_removed_never_passes(entry, spoiler, data):
    assert run_in_a_new_folder(entry, data.draw(SPOILERS[spoiler])) != 0
