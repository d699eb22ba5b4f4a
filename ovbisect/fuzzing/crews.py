"""Who performs a campaign's tasks: processes on this machine, or a Dask cluster."""

import contextlib
import math
import queue
import tempfile
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, Protocol

import msgspec

from ovbisect.errors import OvbisectError
from ovbisect.fuzzing.tasks import Task, perform_json
from ovbisect.model.probe import Unrunnable
from ovbisect.runtimes.machine import ONE_BLAS_THREAD
from ovbisect.runtimes.process import Worker
from ovbisect.suite.cluster import Cluster

Answer = dict[str, Any] | str
"""A task's result, or why it has none."""


class Crew(Protocol):
    models_in_a_task: int

    @property
    def size(self) -> int:
        """How many tasks it performs at once."""

    def start(self, task: Task) -> None: ...

    def next_finished(self) -> tuple[Task, Answer]: ...


@contextlib.contextmanager
def open_crew(jobs: int, scheduler: str | None) -> Iterator[Crew]:
    if scheduler is not None:
        with contextlib.closing(Cluster(scheduler)) as cluster:
            yield _OnACluster(cluster)
        return
    scratch = tempfile.TemporaryDirectory(prefix="ovbisect-", ignore_cleanup_errors=True)
    with scratch as folder, contextlib.closing(_Here(jobs, Path(folder))) as crew:
        yield crew


class _Here:
    # So many fill the compiles that they share, and take a few seconds.
    models_in_a_task = 240

    def __init__(self, jobs: int, folder: Path) -> None:
        # Whatever a process that was killed leaves behind goes with this folder.
        environment = {**dict.fromkeys(("TMPDIR", "TEMP", "TMP"), str(folder)), **ONE_BLAS_THREAD}
        self.size = jobs
        self._workers = [Worker("ovbisect.fuzzing.job_worker", folder, math.inf, environment) for _ in range(jobs)]
        self._idle, self._finished = list(self._workers), queue.SimpleQueue[tuple[Worker, Task, Answer]]()
        self._threads = ThreadPoolExecutor(jobs)

    def start(self, task: Task) -> None:
        worker = self._idle.pop()
        pending = worker.send("perform", task=msgspec.to_builtins(task))

        def wait() -> None:
            try:
                answer = pending.get()
            except Exception as error:  # the campaign would otherwise wait for ever
                answer = str(error)
            self._finished.put((worker, task, answer.reason if isinstance(answer, Unrunnable) else answer))

        self._threads.submit(wait)

    def next_finished(self) -> tuple[Task, Answer]:
        worker, task, answer = self._finished.get()
        self._idle.append(worker)
        return task, answer

    def close(self) -> None:
        for worker in self._workers:
            worker.kill()
        self._threads.shutdown()
        for worker in self._workers:
            worker.close()


class _OnACluster:
    # Each task starts its own workers, so that none outlives the campaign.
    models_in_a_task = 600

    def __init__(self, cluster: Cluster) -> None:
        self._cluster = cluster
        self._pending: dict[Any, Task] = {}

    @property
    def size(self) -> int:
        return max(self._cluster.threads, 1)

    def start(self, task: Task) -> None:
        self._pending[self._cluster.submit(perform_json, msgspec.to_builtins(task))] = task

    def next_finished(self) -> tuple[Task, Answer]:
        future = self._cluster.finished(list(self._pending))[0]
        task = self._pending.pop(future)
        try:
            return task, future.result()
        except OvbisectError as error:
            return task, str(error)
        except Exception as error:
            return task, f"{type(error).__name__}: {error}"
