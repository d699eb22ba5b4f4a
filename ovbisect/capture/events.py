"""A capture's files as they are written. docs/programs.md describes them."""

import hashlib
from typing import Annotated, Literal

import msgspec
import numpy as np

CAPTURE_VERSION = 1
MANIFEST, EVENTS, BLOBS, ROOM = "capture.json", "events.jsonl", "blobs", "room"
Count = Annotated[int, msgspec.Meta(ge=0)]


class Manifest(msgspec.Struct):
    capture_version: int
    command: list[str]
    limit: int
    processor: str
    """Tells CPUs apart that may run other kernels."""
    exit_status: int | None = None
    """Below 0 for a signal. None while the program runs."""


def this_processor() -> str:
    features = (getattr(np, "_core", None) or np.core)._multiarray_umath.__cpu_features__
    wanted = ("AVX2", "AVX512F", "AVX512VNNI", "AVX512BF16", "AVX512FP16", "ASIMD", "SVE")
    return hashlib.sha256(str([bool(features.get(name)) for name in wanted]).encode()).hexdigest()[:12]


class Blob(msgspec.Struct, frozen=True):
    size: Count
    hex: str | None = None
    file: Annotated[str, msgspec.Meta(pattern="^[0-9a-f]{32}$")] | None = None


class TensorEvent(msgspec.Struct, frozen=True):
    type: str
    shape: Annotated[tuple[Count, ...], msgspec.Meta(max_length=32)]
    data: Blob
    fed: Literal["shared", "copied", "never", ""] = ""


class _Event(msgspec.Struct, tag_field="event"):
    pass


class ModelEvent(_Event, tag="model"):
    """Written before the compile."""

    id: str
    release: str
    library: str = ""
    recorder: str = "library"
    device: str = "AUTO"
    properties: dict[str, str] = {}
    core_properties: dict[str, dict[str, str]] = {}
    """What was set on the Core, for each device. `properties` holds those of the model's own device too."""
    extensions: tuple[str, ...] = ()
    source: str = ""
    xml: Blob | None = None
    weights: tuple[Blob, ...] = ()
    problem: str = ""


class Compiled(_Event, tag="compiled"):
    model: str
    used: dict[str, str] = {}


class CallEvent(_Event, tag="call"):
    model: str
    request: str
    number: Count
    """Among the calls of its request."""
    step: Count
    """How many calls the state has been through. It is 0 after a reset, and always for a model with none."""
    why: Literal["first", "shape", "non-finite", "failed", "history"]
    inputs: tuple[TensorEvent | None, ...]
    is_async: bool = False
    has_partial_reset: bool = False
    state_writes: dict[str, TensorEvent] = {}


class Result(_Event, tag="result"):
    request: str
    number: Count
    outputs: tuple[TensorEvent, ...]
    error: str = ""
    changed_inputs: tuple[Count, ...] = ()


class Counts(_Event, tag="count"):
    model: str
    process: int
    calls: Count
    without_room: Count


class Problem(_Event, tag="problem"):
    text: str


Event = ModelEvent | Compiled | CallEvent | Result | Counts | Problem
