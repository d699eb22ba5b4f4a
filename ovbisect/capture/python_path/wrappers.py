"""The recorder for where the native one can't load. It sees only Python's calls, and reads each one as it ends.

It writes the same capture, and keeps the same calls as `recorder/requests.h`.
"""

from __future__ import annotations

import atexit
import collections
import contextlib
import functools
import hashlib
import json
import os
import struct
import sys
import tempfile
import threading
import time
import uuid
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import IO, Any

import numpy as np

FIRST_CALLS, FIRST_RUNS, FIRST_STEPS = 8, 3, 10
MOST_NEW_SHAPES, MOST_ODD_CALLS, MOST_HISTORY_BYTES = 16, 8, 2**28
_MOST_INLINE, _KEPT_BACK = 256, 32768
_READ_BACK = ("INFERENCE_PRECISION_HINT", "EXECUTION_DEVICES")
_CACHES = ("key_cache.", "value_cache.")


class NoRoom(Exception):
    pass


class Store:
    def __init__(self, folder: str) -> None:
        self.folder, self.lock = Path(folder), threading.RLock()

    @contextlib.contextmanager
    def _alone(self) -> Iterator[IO[bytes]]:
        """Yields the file that counts the room, and keeps the program's other threads and processes waiting."""
        with self.lock, (self.folder / "room").open("r+b", buffering=0) as file:
            if sys.platform == "win32":
                import msvcrt

                while True:  # its own way of waiting sleeps a second at a time
                    with contextlib.suppress(PermissionError):
                        msvcrt.locking(file.fileno(), msvcrt.LK_NBLCK, 1)
                        break
                    time.sleep(0.001)
                try:
                    yield file
                finally:
                    file.seek(0)
                    msvcrt.locking(file.fileno(), msvcrt.LK_UNLCK, 1)
            else:
                import fcntl

                fcntl.flock(file, fcntl.LOCK_EX)
                yield file

    def take_room(self, size: int, is_urgent: bool = False) -> None:
        with self._alone() as file:
            left = struct.unpack("<q", file.read(8))[0] - size
            if left < (0 if is_urgent else _KEPT_BACK):
                raise NoRoom
            file.seek(0)
            file.write(struct.pack("<q", left))

    def add_event(self, event: str, is_urgent: bool = False, **fields: Any) -> None:
        line = json.dumps({"event": event, **fields}).encode() + b"\n"
        self.take_room(len(line), is_urgent)
        # On Windows two processes that append at once overwrite each other.
        with self._alone(), (self.folder / "events.jsonl").open("ab", buffering=0) as file:
            file.write(line)

    def add_blob(self, data: bytes) -> dict[str, Any]:
        if len(data) <= _MOST_INLINE:
            return {"size": len(data), "hex": data.hex()}
        path = self.folder / "blobs" / hashlib.blake2b(data, digest_size=16).hexdigest()
        if not path.exists():
            self.take_room(len(data))
            partial = path.with_name(f".partial-{uuid.uuid4().hex}")
            partial.write_bytes(data)
            try:
                partial.replace(path)
            except PermissionError:  # on Windows, while another process writes the same blob
                partial.unlink()
                if not path.exists():
                    raise
        return {"size": len(data), "file": path.name}

    def add_tensor(self, tensor: dict[str, Any] | None) -> dict[str, Any] | None:
        return tensor and {**tensor, "data": self.add_blob(tensor["data"])}


def _copy_of(tensor: Any, **more: str) -> dict[str, Any]:
    element = tensor.element_type.get_type_name()
    return {"type": element, "shape": list(tensor.shape), "data": tensor.data.tobytes(), **more}


def _has_nan_or_inf(tensor: Any) -> bool:
    if tensor.element_type.get_type_name() == "bf16":
        return bool(((tensor.data.view(np.uint16) & 0x7F80) == 0x7F80).any())
    return tensor.data.dtype.kind == "f" and not np.isfinite(tensor.data).all()


def _text(value: Any) -> str:
    if isinstance(value, bool):
        return "YES" if value else "NO"
    if isinstance(value, dict):
        return "{" + ",".join(f"{key}:{_text(each)}" for key, each in value.items()) + "}"
    if isinstance(value, (list, tuple)):
        return " ".join(map(_text, value))
    return value.get_type_name() if hasattr(value, "get_type_name") else str(getattr(value, "name", value))


def _texts(properties: dict[Any, Any]) -> dict[str, str]:
    return {str(key): _text(value) for key, value in properties.items()}


class Model:
    def __init__(self, store: Store) -> None:
        self.store, self.id = store, uuid.uuid4().hex
        self.is_recorded = self.has_state = False
        self.calls = self.runs = self.odd_calls = self.without_room = 0
        self.shapes: set[str] = set()
        atexit.register(_safely(self.write_count))

    def write(self, ov: Any, model: Any, problem: str = "", **fields: Any) -> None:
        fields = {"id": self.id, "release": ov.get_version(), "library": ov.__file__, "recorder": "python", **fields}
        try:
            if not problem:
                with tempfile.TemporaryDirectory() as folder:
                    ov.save_model(model.clone(), path := Path(folder, "model.xml"), compress_to_fp16=False)
                    xml, weights = path.read_bytes(), self.store.add_blob(path.with_suffix(".bin").read_bytes())
                self.store.add_event("model", **fields, xml=self.store.add_blob(xml), weights=[weights])
                self.has_state = b'type="ReadValue"' in xml or b'type="PagedAttentionExtension"' in xml
                self.is_recorded = b'precision="STRING"' not in xml
                return
        except NoRoom:
            problem = "it does not fit the capture's limit"
        except Exception as error:
            problem = f"it could not be saved: {error}"
        self.store.add_event("model", True, **fields, problem=problem[:400])

    def write_count(self) -> None:
        if self.calls:
            counts = {"calls": self.calls, "without_room": self.without_room}
            self.store.add_event("count", True, model=self.id, process=os.getpid(), **counts)


class Request:
    def __init__(self, model: Model) -> None:
        self.model, self.id = model, uuid.uuid4().hex
        self.number, self.run, self.step = -1, 0, 0
        self.is_reset, self.is_running = True, False
        self.fed = "copied"
        self.state_count = 0
        self.reset_states: set[str] = set()
        self.state_writes: dict[str, Any] = {}
        self.batches: dict[int, list[Any]] = {}
        self.history: collections.deque[dict[str, Any]] | None = collections.deque()
        self.history_bytes = 0

    def note_reset(self, state: str | None = None) -> None:
        self.reset_states.add(state or "")
        if state is None or len(self.reset_states) == self.state_count:
            self.is_reset, self.reset_states, self.state_writes = True, set(), {}

    def finish(self, request: Any, is_async: bool, error: str = "") -> None:
        model, store = self.model, self.model.store
        with store.lock:
            model.calls += 1
            if model.calls & (model.calls - 1) == 0:
                model.write_count()
            if not model.is_recorded:
                return
            call = self._new_call(request, is_async)
            outputs = [] if error else request.output_tensors
            if why := self._why(call, error, outputs):
                try:
                    self._keep(call, why, error, outputs)
                    return
                except NoRoom:
                    model.without_room += 1
            self._remember(call)

    def _new_call(self, request: Any, is_async: bool) -> dict[str, Any]:
        names = [min(port.names, default="") for port in request.model_inputs]
        inputs = [None if name.startswith(_CACHES) else self._input(request, at) for at, name in enumerate(names)]
        has_no_past = "past_lens" in names and not request.get_tensor("past_lens").data.any()
        starts_anew = self.is_reset or has_no_past or not self.model.has_state
        if starts_anew and self.model.has_state:
            self.run, self.model.runs = self.model.runs, self.model.runs + 1
            self.history, self.history_bytes = collections.deque(), 0
        self.number, self.step = self.number + 1, 0 if starts_anew else self.step + 1
        call = {"number": self.number, "step": self.step, "is_async": is_async, "inputs": inputs}
        call |= {"has_partial_reset": bool(self.reset_states) and not starts_anew, "state_writes": self.state_writes}
        self.is_reset, self.reset_states, self.state_writes = False, set(), {}
        return call

    def _input(self, request: Any, index: int) -> dict[str, Any]:
        try:
            return _copy_of(request.get_input_tensor(index), fed=self.fed)
        except RuntimeError:  # OpenVINO gives no tensor for an input that was set as several, along the first axis
            parts = [_copy_of(each, fed="shared") for each in self.batches[index]]
        rows, *rest = parts[0]["shape"]
        return {**parts[0], "shape": [rows * len(parts), *rest], "data": b"".join(each["data"] for each in parts)}

    def _why(self, call: dict[str, Any], error: str, outputs: list[Any]) -> str:
        model, shapes = self.model, str([each and each["shape"] for each in call["inputs"]])
        is_new = not self.step and shapes not in model.shapes and len(model.shapes) < FIRST_CALLS + MOST_NEW_SHAPES
        if is_new:
            model.shapes.add(shapes)
        if (self.run < FIRST_RUNS and self.step < FIRST_STEPS) if model.has_state else model.calls <= FIRST_CALLS:
            return "first"
        if is_new:
            return "shape"
        if model.odd_calls < MOST_ODD_CALLS and (error or any(map(_has_nan_or_inf, outputs))):
            model.odd_calls += 1
            return "failed" if error else "non-finite"
        return ""

    def _keep(self, call: dict[str, Any], why: str, error: str, outputs: list[Any]) -> None:
        store = self.model.store
        if self.history is None:
            raise NoRoom
        while self.history and (self.model.has_state or why not in ("first", "shape")):
            self._write(self.history[0], "history")
            self.history.popleft()
        self.history, self.history_bytes = collections.deque(), 0
        self._write(call, why)
        with contextlib.suppress(NoRoom):
            stored = [store.add_tensor(_copy_of(each)) for each in outputs]
            store.add_event("result", request=self.id, number=call["number"], error=error, outputs=stored)

    def _write(self, call: dict[str, Any], why: str) -> None:
        store = self.model.store
        inputs = [store.add_tensor(each) for each in call["inputs"]]
        writes = {name: store.add_tensor(each) for name, each in call["state_writes"].items()}
        fields = {**call, "inputs": inputs, "state_writes": writes}
        store.add_event("call", model=self.model.id, request=self.id, why=why, **fields)

    def _remember(self, call: dict[str, Any]) -> None:
        if not self.model.has_state:
            self.history = collections.deque([call])
        elif self.history is not None:
            self.history.append(call)
            self.history_bytes += sum(len(each["data"]) for each in call["inputs"] if each)
            if self.history_bytes > MOST_HISTORY_BYTES:
                self.history = None


def _safely(function: Callable[..., Any]) -> Callable[..., Any]:
    def call(*args: Any, **kwargs: Any) -> Any:
        with contextlib.suppress(Exception):
            return function(*args, **kwargs)

    return call


def _after(owner: Any, name: str, note: Callable[..., Any]) -> None:
    """`note` gets the method's result, and then its arguments."""
    original = getattr(owner, name)

    @functools.wraps(original)
    def wrapped(*args: Any, **kwargs: Any) -> Any:
        result = original(*args, **kwargs)
        _safely(note)(result, *args, **kwargs)
        return result

    setattr(owner, name, wrapped)


def wrap(ov: Any, folder: str) -> None:
    store = Store(folder)
    _wrap_cores(ov, store)
    _wrap_requests(ov)
    _wrap_queues(ov)


def _wrap_cores(ov: Any, store: Store) -> None:
    sources: dict[int, str] = {}

    def note_read(result: Any, core: Any, model: Any = None, *rest: Any, **more: Any) -> None:
        if isinstance(model, (str, Path)):
            result._ovbisect_source = os.path.realpath(model)

    def note_built(model: Any, steps: Any) -> None:
        # The model is changed in place, but comes back as another Python object.
        model._ovbisect_source = sources.pop(id(steps), "")

    def note_steps(result: None, steps: Any, model: Any) -> None:
        sources[id(steps)] = getattr(model, "_ovbisect_source", "")

    def note_properties(result: None, core: Any, *given: Any) -> None:
        device = given[0] if len(given) > 1 else ""
        properties = dict([given[-1]] if isinstance(given[-1], tuple) else given[-1])
        vars(core).setdefault("_ovbisect", {}).setdefault(device, {}).update(properties)

    def note_extension(result: None, core: Any, library_path: Any = None, **more: Any) -> None:
        if isinstance(library_path, (str, Path)):
            vars(core).setdefault("_ovbisect_extensions", []).append(os.path.realpath(library_path))

    def note_compiled(
        compiled: Any, core: Any, model: Any, device_name: Any = None, config: Any = None, **more: Any
    ) -> None:
        device, set_before = device_name or "AUTO", vars(core).get("_ovbisect", {})
        if not isinstance(device, str):  # a remote context
            device = device.get_device_name()
        given: dict[Any, Any] = {}
        for each in ("", device.partition(".")[0], device):
            given.update(set_before.get(each, {}))
        if not isinstance(model, ov.Model):
            model = core.read_model(model, **more)
        compiled._ovbisect = recorded = Model(store)
        recorded.write(
            ov,
            model,
            device=device,
            properties=_texts({**given, **(config or {})}),
            core_properties={name: _texts(own) for name, own in set_before.items() if name},
            extensions=vars(core).get("_ovbisect_extensions", []),
            source=getattr(model, "_ovbisect_source", ""),
        )
        used = {key: _safely(compiled.get_property)(key) or "" for key in _READ_BACK}
        store.add_event("compiled", True, model=recorded.id, used=_texts(used))

    def note_imported(compiled: Any, *rest: Any, **more: Any) -> None:
        compiled._ovbisect = Model(store)
        compiled._ovbisect.write(ov, None, "it was imported ready compiled, so its graph is not known")

    _after(ov.Core, "read_model", note_read)
    _after(ov.preprocess.PrePostProcessor, "__init__", note_steps)
    _after(ov.preprocess.PrePostProcessor, "build", note_built)
    _after(ov.Core, "set_property", note_properties)
    _after(ov.Core, "add_extension", note_extension)
    _after(ov.Core, "compile_model", note_compiled)
    _after(ov.Core, "import_model", note_imported)


def _wrap_requests(ov: Any) -> None:
    owners: dict[int, tuple[Any, Request]] = {}
    infer, set_callback = ov.InferRequest.infer, ov.InferRequest.set_callback

    def note_request(request: Any, compiled: Any) -> None:
        request._ovbisect = Request(compiled._ovbisect)

    def note_feeding(request: Any, inputs: Any, share_inputs: bool) -> None:
        # With no inputs given, the program has set its own tensors or filled the request's.
        request._ovbisect.fed = "shared" if share_inputs or inputs is None else "copied"

    @functools.wraps(infer)
    def wrapped_infer(request: Any, inputs: Any = None, share_inputs: bool = False, *rest: Any, **more: Any) -> Any:
        finish = _safely(lambda error="": request._ovbisect.finish(request, False, error))
        _safely(note_feeding)(request, inputs, share_inputs)
        try:
            result = infer(request, inputs, share_inputs, *rest, **more)
        except RuntimeError as error:
            finish(str(error))
            raise
        finish()
        return result

    def note_started(
        result: None, request: Any, inputs: Any = None, userdata: Any = None, share_inputs: bool = False
    ) -> None:
        note_feeding(request, inputs, share_inputs)
        request._ovbisect.is_running = not hasattr(request, "_ovbisect_has_a_callback")

    def note_waited(has_ended: bool | None, request: Any, *rest: Any, **more: Any) -> None:
        if has_ended is not False and request._ovbisect.is_running:
            request._ovbisect.is_running = False
            request._ovbisect.finish(request, True)

    def wrapped_set_callback(request: Any, callback: Any, userdata: Any = None) -> None:
        def first_record(given: Any) -> Any:
            _safely(lambda: request._ovbisect.finish(request, True))()
            return callback(given)

        request._ovbisect_has_a_callback = True
        set_callback(request, first_record, userdata)

    def note_batch(result: None, request: Any, *given: Any) -> None:
        """The tensors come last, after the input's name, port or position unless it is the only one."""
        which = given[0] if len(given) > 1 else 0
        if not isinstance(which, int):
            names = {which} if isinstance(which, str) else which.names
            which = next(at for at, port in enumerate(request.model_inputs) if names & port.names)
        if isinstance(given[-1], list):
            request._ovbisect.batches[which] = given[-1]

    def note_states(states: list[Any], request: Any) -> None:
        request._ovbisect.state_count = len(states)
        for key in [key for key, (_, owner) in owners.items() if owner is request._ovbisect][: -8 * len(states)]:
            del owners[key]
        owners.update({id(state): (state, request._ovbisect) for state in states})

    def note_write(result: None, state: Any, tensor: Any) -> None:
        owners[id(state)][1].state_writes[state.name] = _copy_of(tensor)

    ov.InferRequest.infer, ov.InferRequest.set_callback = wrapped_infer, wrapped_set_callback
    _after(ov.CompiledModel, "create_infer_request", note_request)
    _after(ov.InferRequest, "start_async", note_started)
    _after(ov.InferRequest, "set_tensors", note_batch)
    _after(ov.InferRequest, "set_input_tensors", note_batch)
    _after(ov.InferRequest, "wait", note_waited)
    _after(ov.InferRequest, "wait_for", note_waited)
    _after(ov.InferRequest, "reset_state", lambda result, request: request._ovbisect.note_reset())
    _after(ov.InferRequest, "query_state", note_states)
    state_class = ov._pyopenvino.VariableState
    _after(state_class, "reset", lambda result, state: owners[id(state)][1].note_reset(state.name))
    read, write = state_class.state.fget, state_class.state.fset

    def wrapped_write(state: Any, tensor: Any) -> None:
        write(state, tensor)
        _safely(note_write)(None, state, tensor)

    state_class.state = property(read, wrapped_write)


def _wrap_queues(ov: Any) -> None:
    """A queue doesn't tell which of its requests ran a call, so with state only the calls are counted."""
    set_callback = ov.AsyncInferQueue.set_callback

    def wrapped_set_callback(queue: Any, callback: Any) -> None:
        recorded = getattr(queue, "_ovbisect", None)

        def first_record(request: Any, userdata: Any) -> Any:
            _safely(lambda: recorded.finish(request, True))()  # type: ignore[union-attr]
            return callback(request, userdata)

        set_callback(queue, first_record)

    def note_queue(result: None, queue: Any, model: Any, *rest: Any, **more: Any) -> None:
        model._ovbisect.is_recorded &= not model._ovbisect.has_state
        queue._ovbisect = Request(model._ovbisect)
        queue.set_callback(lambda request, userdata: None)

    ov.AsyncInferQueue.set_callback = wrapped_set_callback
    _after(ov.AsyncInferQueue, "__init__", note_queue)
