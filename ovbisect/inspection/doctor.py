"""What is installed, what its devices really do, and which debugging variables it ignores."""

import contextlib
import importlib.metadata
import mmap
import os
import platform
import re
import shutil
import sys
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import ovbisect
from ovbisect.arithmetic.measure import measure_device
from ovbisect.errors import InputError, OvbisectError
from ovbisect.files import read_lines
from ovbisect.model.probe import Unrunnable
from ovbisect.report.building import build_arithmetic
from ovbisect.results import MeasuredArithmetic
from ovbisect.runtimes.engines import Frontend
from ovbisect.runtimes.ledger import Ledger
from ovbisect.runtimes.pool import open_pool
from ovbisect.runtimes.process import Worker
from ovbisect.runtimes.releases import in_full
from ovbisect.runtimes.variation import IN_F32

_DEBUG_CAPS, _MATCHER_LOG = "-DENABLE_DEBUG_CAPS=ON", "-DENABLE_OPENVINO_DEBUG=ON"
# For each kind of debugging: a part of its library's name, a text that only a debug build has, and its CMake options.
_BUILDS = {
    "CPU debug capabilities": (
        "_cpu_plugin",  # after "intel" or "arm"
        "OV_CPU_BLOB_DUMP_DIR",
        ("ENABLE_DEBUG_CAPS", "ENABLE_CPU_DEBUG_CAPS"),
    ),
    "GPU debug capabilities": ("intel_gpu_plugin", "original format: ", ("ENABLE_DEBUG_CAPS", "ENABLE_GPU_DEBUG_CAPS")),
    "matcher logging": ("openvino", "OV_MATCHER_LOGGING", ("ENABLE_OPENVINO_DEBUG",)),
}
_NEEDS = {
    r"OV_(MATCHER_LOGGING|MATCHERS_TO_LOG|VERBOSE_LOGGING)": _MATCHER_LOG,
    r"OV_CPU_(BLOB_DUMP_.*|VERBOSE|EXEC_GRAPH_PATH|DISABLE|DUMP_IR|INFER_PRC_.*|AVERAGE_COUNTERS)": _DEBUG_CAPS,
    r"OV_CPU_(SUMMARY_PERF|MEMORY_STATISTICS_PATH|DEBUG_LOG.*|SNIPPETS_SEGFAULT_DETECTOR)": _DEBUG_CAPS,
    r"OV_(GPU_.*|VERBOSE|HELP|DEBUG_CONFIG|LOAD_DUMP_RAW_BINARY)": _DEBUG_CAPS,
}
_IN_EVERY_BUILD = ("OV_ENABLE_PROFILE_PASS", "OV_ENABLE_SERIALIZE_TRACING", "OV_ENABLE_VISUALIZE_TRACING")
# A compiler may keep only the first 16 bytes of a text together, and put the rest into instructions.
_KEPT_TOGETHER = 16
_ISA = ("OV_CPU_MAX_ISA", "ONEDNN_MAX_CPU_ISA")


@dataclass(frozen=True)
class Device:
    name: str
    full_name: str
    defaults: Mapping[str, str]
    precisions: Mapping[str, str]
    """For each precision that it accepts, the one that it then uses."""
    arithmetic: Sequence[MeasuredArithmetic] = ()
    """What probes show: by default, and for a device that defaults to 16 bits also in f32."""


@dataclass(frozen=True)
class Variable:
    name: str
    is_read: bool | None
    """None if OpenVINO's libraries were not found."""
    text: str


@dataclass(frozen=True)
class Checkup:
    versions: Mapping[str, str]
    devices: Sequence[Device]
    pass_filter_problem: str | None
    has_graphviz: bool
    debug: Mapping[str, bool | None]
    """From the libraries; None where the one in question wasn't found."""
    build_dir: Mapping[str, bool | str] | None
    variables: Sequence[Variable]


def check_up(release: str = "", build_dir: Path | None = None) -> Checkup:
    configured = None if build_dir is None else _configured(build_dir)
    with open_pool(120, Ledger(0)) as pool:
        frontend = Frontend.of_release(pool, in_full(release))
        frontend.warm_up()  # for the probes
        worker = frontend.worker_for("inspection")
        versions = {"ovbisect": ovbisect.__version__, "openvino": _ask(worker, "version")}
        devices = [_device(worker, name, about["name"]) for name, about in _ask(worker, "devices").items()]
        devices = [_with_arithmetic(frontend, device) for device in devices]
        libraries, problem = _libraries(worker), frontend.filter_problem
    for package in ("onnxruntime", "onnx", "numpy"):
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            versions[package] = importlib.metadata.version(package)
    versions |= {"python": platform.python_version(), "platform": platform.platform()}
    debug = {
        kind: _holds([p for p in libraries if part in p.name], mark[:_KEPT_TOGETHER])
        for kind, (part, mark, _) in _BUILDS.items()
    }
    variables = [
        _variable(name, libraries, debug) for name in sorted(os.environ) if name.startswith(("OV_", "ONEDNN_"))
    ]
    return Checkup(versions, devices, problem, shutil.which("dot") is not None, debug, configured, variables)


def _with_arithmetic(frontend: Frontend, device: Device) -> Device:
    if device.name not in frontend.default_devices:
        return device
    return replace(device, arithmetic=arithmetic_of(frontend, device.name, {}))


def arithmetic_of(
    frontend: Frontend, engine: str, properties: Mapping[str, str], afresh: bool = False
) -> list[MeasuredArithmetic]:
    """Returns every family's arithmetic in the runs that a hunt makes: as asked, and in f32 if that is another."""
    as_asked = measure_device(frontend, engine, properties, afresh)
    if as_asked is None:
        return []
    found = build_arithmetic(engine, as_asked.claimed, as_asked.readings)
    if as_asked.claimed != "f32":
        in_f32 = measure_device(frontend, engine, {**properties, **IN_F32.properties}, afresh)
        if in_f32 is not None and in_f32.claimed == "f32":
            found += build_arithmetic(engine, in_f32.claimed, in_f32.readings)
    return found


def _ask(worker: Worker, action: str) -> Any:
    if isinstance(answer := worker.send(action).get(), Unrunnable):
        raise OvbisectError(f"OpenVINO doesn't work here: {answer.reason}. Reinstall it with pip.")
    return answer


def _device(worker: Worker, name: str, full_name: str) -> Device:
    answer = worker.send("precisions", engine=name).get()
    if isinstance(answer, Unrunnable):
        return Device(name, f"{full_name}; it {answer}", {}, {})
    return Device(name, full_name, answer["defaults"], answer["precisions"])


def _libraries(worker: Worker) -> list[Path]:
    """Those beside the ones that are loaded. A wheel has them in its package, and a build has them elsewhere."""
    import psutil

    folders = {Path(_ask(worker, "home"), "libs")}
    if sys.platform != "darwin":  # which has no such list
        with contextlib.suppress(psutil.Error):
            loaded = (Path(each.path) for each in psutil.Process(worker.pid).memory_maps())
            folders |= {path.parent for path in loaded if re.match(r"(lib)?openvino.*\.(so|dll)", path.name)}
    return sorted(
        {p.resolve() for folder in folders for p in folder.glob("*openvino*") if re.search(r"\.(so|dll|dylib)", p.name)}
    )


def _holds(libraries: Iterable[Path], text: str) -> bool | None:
    found = None
    for path in libraries:
        with (
            contextlib.suppress(OSError, ValueError),
            path.open("rb") as file,
            mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data,
        ):
            if found := data.find(os.fsencode(text)) >= 0:
                break
    return found


def _variable(name: str, libraries: Sequence[Path], debug: Mapping[str, bool | None]) -> Variable:
    """A library that reads a variable holds its name. oneDNN and the GPU's options add the prefix as they run."""
    flag = next((flag for pattern, flag in _NEEDS.items() if re.fullmatch(pattern, name)), None)
    is_option = flag == _DEBUG_CAPS and debug["GPU debug capabilities"] and not name.startswith("OV_CPU_")
    text = name.removeprefix("OV_" if is_option else "ONEDNN_") + "\0"
    is_read = _holds(libraries, text[:_KEPT_TOGETHER] if flag or name in _IN_EVERY_BUILD else text)
    if is_read is None:
        return Variable(name, None, "unknown: OpenVINO's libraries were not found")
    if not is_read:
        why = f"it needs a build with {flag}" if flag and not is_option else "no library here knows this name"
        return Variable(name, False, f"ignored: {why}")
    if name in _ISA and os.environ.get(_ISA[0], "").upper() != os.environ.get(_ISA[1], "").upper():
        return Variable(name, True, f"read, but it reaches only some kernels: set {' and '.join(_ISA)} alike")
    return Variable(name, True, "read")


def _configured(folder: Path) -> dict[str, bool | str]:
    path = folder / "CMakeCache.txt" if folder.is_dir() else folder
    if not path.is_file():
        raise InputError(f"There is no {path}. Give --build-dir the folder in which CMake built OpenVINO.")
    entries = (re.fullmatch(r"(\w+):\w+=(.*)", line.strip()) for line in read_lines(path))
    cache = {entry[1]: entry[2] for entry in entries if entry}
    if not any(key in cache for _, _, keys in _BUILDS.values() for key in keys):
        raise InputError(f"{path} is not from a build of OpenVINO. Give --build-dir the folder of one.")

    def is_on(key: str, default: str) -> bool:
        return cache.get(key, default).upper() in ("ON", "1", "TRUE", "YES", "Y")

    found = {kind: is_on(keys[0], "OFF") and is_on(keys[-1], "ON") for kind, (_, _, keys) in _BUILDS.items()}
    return {"build type": cache.get("CMAKE_BUILD_TYPE") or "not set", **found}
