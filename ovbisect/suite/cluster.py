"""Entries on a Dask cluster, whose workers have ovbisect and see the same files at the same paths."""

import contextlib
import time
from collections.abc import Generator, Sequence
from typing import Any

import msgspec

from ovbisect.errors import InputError, OvbisectError
from ovbisect.suite.judge import Judged, Task, judge_json

_SECONDS_TO_CONNECT = 10
_SECONDS_WITHOUT_WORKERS = 300
_POLL_SECONDS = 1.0


def run_on_cluster(tasks: Sequence[Task], address: str) -> Generator[Judged, None, None]:
    """Yield each result as it comes. Dask gives a dead worker's entries to another, and gives up on one that kills."""
    try:
        import distributed
    except ImportError as error:
        raise InputError("--scheduler needs Dask. Install ovbisect with the extra [cluster].") from error
    try:
        distributed.comm.get_address_host(address)  # the client would retry a malformed address until its timeout
        client = distributed.Client(address, timeout=_SECONDS_TO_CONNECT)
    except (OSError, ValueError) as error:
        raise InputError(f"The scheduler at {address} can't be reached: {error}. Check its address.") from error
    with client:
        pending = {client.submit(judge_json, msgspec.to_builtins(task), pure=False): task for task in tasks}
        staffed = time.monotonic()
        while pending:
            for future in _finished(distributed, list(pending)):
                yield _result(future, pending.pop(future))
            if not pending or _has_workers(client, address):
                staffed = time.monotonic()
            elif time.monotonic() - staffed > _SECONDS_WITHOUT_WORKERS:
                raise OvbisectError(f"The cluster has had no worker for {_SECONDS_WITHOUT_WORKERS} s. Start some.")


def _finished(distributed: Any, futures: list[Any]) -> list[Any]:
    with contextlib.suppress(distributed.TimeoutError, distributed.CancelledError):
        distributed.wait(futures, _POLL_SECONDS, "FIRST_COMPLETED")
    return [future for future in futures if future.done()]


def _has_workers(client: Any, address: str) -> bool:
    with contextlib.suppress(OSError):
        if client.status == "running":
            return bool(client.nthreads())
    raise OvbisectError(f"The scheduler at {address} is gone. Start it again.")


def _result(future: Any, task: Task) -> Judged:
    try:
        return Judged.from_json(future.result())
    except Exception as error:
        return task.failed(f"The cluster failed on this entry: {type(error).__name__}: {error}")
