"""The probes, on the real CPU and on simulated 16 bits; and their cache."""

import json
import os

import numpy as np
import pytest

from ovbisect.arithmetic import cache
from ovbisect.arithmetic.measure import measure
from ovbisect.arithmetic.probes import OFFSETS, PROBES, Traces
from ovbisect.arithmetic.reading import read
from ovbisect.numerics.arithmetic import Arithmetic, Formats, Reading
from ovbisect.numerics.rounding import round_to
from ovbisect.runtimes import engines
from ovbisect.runtimes.ledger import Ledger
from ovbisect.runtimes.pool import open_pool
from ovbisect.runtimes.variation import Variation
from reference_models import healthy
from tests.helpers import F32, hunt, needs_release

EXACT = Variation({**F32, "DYNAMIC_QUANTIZATION_GROUP_SIZE": "0"})
FAMILY = "products with weights"


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("OVBISECT_CACHE", str(tmp_path))
    return tmp_path / "arithmetic"


def identity(setup=EXACT):
    with open_pool(60, Ledger(0)) as pool:
        return engines.open_frontend(pool).identity("CPU", setup)


def test_the_cpu_is_measured_once_for_each_setup():
    needs_release("2025.0", "may get 4-bit weights wrong, and such a reading is not kept")
    log = []
    with open_pool(60, Ledger(0, log.append)) as pool:
        backend = engines.open_frontend(pool)
        first = measure(backend, "CPU", EXACT, "f32", PROBES)
        assert (len(log), pool.ledger.compiles) == (len(PROBES), 0)
        assert measure(backend, "CPU", EXACT, "f32", PROBES) == first
        assert len(log) == len(PROBES)
        measure(backend, "CPU", Variation(F32), "f32", [FAMILY])
        assert len(log) == len(PROBES) + 1
        # A refusal of ours allows nothing, and is no surprise.
        refused = measure(backend, "CPU", Variation({"NO_SUCH": "1"}), "f32", [FAMILY])
    assert (refused.readings, refused.surprises) == ((Reading(FAMILY),), ())
    # With fast maths, an ARM CPU really does round the operands of a transposed convolution.
    assert {each.family for each in first.readings if each.formats != Formats()} <= {"transposed convolutions"}


@pytest.mark.slow
def test_a_healthy_run_on_an_x86_cpu_makes_no_probe(folder):
    with open_pool(60, Ledger(0)) as pool:
        is_plain = engines.open_frontend(pool).is_true_to_its_precision("CPU")
    assert hunt(healthy.dense_layers()).verdict == "pass"
    assert folder.exists() != is_plain


@pytest.mark.slow
def test_code_that_changes_openvino_gets_entries_of_its_own(tmp_path, monkeypatch):
    found = [identity()]
    monkeypatch.setenv("UNRELATED", "1")
    assert identity() == found[0]
    (tmp_path / "sitecustomize.py").touch()
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)
    found.append(identity())
    monkeypatch.setenv("UNRELATED", "2")
    found.append(identity())
    assert len(set(found)) == 3


@pytest.mark.parametrize("name", ["f32", "f16", "bf16"])
def test_each_format_is_told_from_the_others(name):
    rounded = round_to(1 + OFFSETS, name)
    assert read(FAMILY, Traces(1 + OFFSETS, rounded - 1, OFFSETS, OFFSETS)).formats == Formats(data=name)
    assert read(FAMILY, Traces(rounded, OFFSETS, rounded - 1, OFFSETS)).formats == Formats(weights=name, results=name)


@pytest.mark.parametrize(
    "traces",
    [
        Traces(np.floor((1 + OFFSETS) * 2**10) / 2**10),
        Traces(np.round((1 + OFFSETS) * 2**9) / 2**9),
        Traces(round_to(1 + OFFSETS, "f16") * 1.001),
        Traces(1 + OFFSETS, sums=round_to(1 + OFFSETS, "bf16") - 1),
        Traces(1 + OFFSETS, data=OFFSETS * np.nan),
    ],
    ids=["truncated", "ten bits", "scaled", "sums in bf16", "NaN"],
)
def test_other_arithmetic_allows_nothing(traces):
    arithmetic = Arithmetic("f32", (read(FAMILY, traces),))
    assert (arithmetic.coarser, arithmetic.coarsest) == ({}, "f32")
    assert arithmetic.surprises[0].error > 0


def test_a_finer_device_is_told_of_and_not_judged_more_strictly():
    arithmetic = Arithmetic("f16", (Reading(FAMILY, Formats()), Reading("other ops", Formats())))
    assert (arithmetic.precision, len(arithmetic.surprises)) == ("f16", 2)


@pytest.mark.parametrize(
    "damage",
    [
        lambda text: text[:-9],
        lambda text: "",
        lambda text: "[]",
        lambda text: text.replace("f16", "bf16"),
        lambda text: json.dumps({**json.loads(text), "version": 0}),
        lambda text: json.dumps({**json.loads(text), "formats": 3}),
    ],
)
def test_a_damaged_entry_is_done_without(folder, damage):
    cache.keep("setup", FAMILY, Formats("f16"))
    assert (cache.recall("setup", FAMILY), cache.recall("another", FAMILY)) == (Formats("f16"), None)
    (path,) = folder.iterdir()
    path.write_text(damage(path.read_text()))
    assert cache.recall("setup", FAMILY) is None


def test_a_cache_that_cant_be_written_is_done_without(folder):
    folder.touch()
    cache.keep("setup", FAMILY, Formats())
    assert cache.recall("setup", FAMILY) is None
