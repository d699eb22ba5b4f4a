"""The worker's end of the protocol: read a request, announce its stages, answer."""

import contextlib
import ctypes
import gc
import importlib
import json
import os
import queue
import re
import shutil
import sys
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

from ovbisect.model.probe import Stage

# Native errors wrap their cause in the places of source files.
_SOURCE_PLACE = re.compile(r"(Exception from|Check '.*?' failed at) \S+:\d+:?|\S+\.(cc|h):\d+ \S.*?\) (const )?")
_LONGEST_REASON = 600
_IDLE_SECONDS = 0.02
_REPORT_SECONDS = 0.25
_CONVERTER = "openvino.tools.ovc"


@dataclass(frozen=True)
class Context:
    folder: Path
    stage: Callable[[Stage], None]
    """Tell the parent what comes next, so that it can place a death or a hang."""
    progress: Callable[[int, int], None]
    """Tell it how many of how many steps of a long action are done. This may be called at every step."""


def serve(role: str, folder: Path) -> None:
    # Runtimes print to stdout, so the protocol takes a private copy of it.
    channel = os.fdopen(os.dup(1), "w", encoding="utf-8")
    os.dup2(2, 1)

    def say(**message: Any) -> None:
        channel.write(json.dumps(message, default=str) + "\n")
        channel.flush()

    last_report = 0.0

    def progress(done: int, total: int) -> None:
        nonlocal last_report
        if not done:
            last_report = time.monotonic()
        elif time.monotonic() - last_report > _REPORT_SECONDS:
            last_report = time.monotonic()
            say(progress=[done, total])

    requests: queue.Queue[bytes] = queue.Queue()
    threading.Thread(target=_listen, args=(sys.stdin.buffer, requests, folder), daemon=True).start()
    # Without this module OpenVINO uses a stub, and can send nothing.
    sys.modules["openvino_telemetry"] = None  # type: ignore[assignment]
    # OpenVINO does without its converter too. That takes a fifth of a worker's start, and few need it.
    sys.modules[_CONVERTER] = None  # type: ignore[assignment]
    try:
        module = importlib.import_module(role if "." in role else f"ovbisect.runtimes.workers.{role}_worker")
        del sys.modules[_CONVERTER]
        actions = module.Actions(Context(folder, lambda stage: say(stage=stage), progress))
    except Exception as error:
        # The parent quotes this last line. An orderly exit would abort on the listener's lock, and bury it.
        print(f"it can't start: {type(error).__name__}: {' '.join(str(error).split())}", flush=True)
        os._exit(1)
    gc.freeze()
    gc.enable()
    while True:
        request = json.loads(_next(requests))
        try:
            result = getattr(actions, request.pop("action"))(**request)
        except Exception as error:
            # A check with no message of its own has only its condition and its place to give.
            words = _SOURCE_PLACE.sub("", str(error)).split() or str(error).strip().rpartition("\n")[2].split()
            reason = " ".join(words) or type(error).__name__
            reason = reason if len(reason) <= _LONGEST_REASON else reason[:_LONGEST_REASON] + "..."
            say(error=reason, lacks_api=isinstance(error, AttributeError))
        else:
            say(result=result)


def _next(requests: "queue.Queue[bytes]") -> bytes:
    """glibc keeps what big tensors freed. A busy worker needs it again, and an idle one would hold it for nothing."""
    with contextlib.suppress(queue.Empty):
        return requests.get(timeout=_IDLE_SECONDS)
    if sys.platform == "linux" and (trim := getattr(ctypes.CDLL(None), "malloc_trim", None)):
        trim(0)
    return requests.get()


def _listen(stream: IO[bytes], requests: "queue.Queue[bytes]", folder: Path) -> None:
    for line in stream:
        requests.put(line)
    # The parent kills its workers before it closes this pipe, so it was killed itself: clean up for it.
    shutil.rmtree(folder, ignore_errors=True)
    os._exit(0)
