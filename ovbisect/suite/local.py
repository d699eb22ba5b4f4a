"""Entries on this machine. They run in processes of their own, so one that exhausts the memory ends no other."""

import math
import queue
import tempfile
import threading
from collections.abc import Generator, Sequence
from pathlib import Path

import msgspec

from ovbisect.errors import OvbisectError
from ovbisect.model.probe import Unrunnable
from ovbisect.runtimes.process import Worker
from ovbisect.suite.judge import Judged, Task


def run_here(tasks: Sequence[Task], jobs: int) -> Generator[Judged, None, None]:
    """Yield each result as it comes. Closing the generator ends the processes."""
    waiting, finished, stopped = queue.SimpleQueue[Task](), queue.SimpleQueue[Judged](), threading.Event()
    for task in tasks:
        waiting.put(task)

    def work(worker: Worker) -> None:
        while not stopped.is_set():
            try:
                task = waiting.get_nowait()
            except queue.Empty:
                return
            finished.put(_judge_in(worker, task))

    with tempfile.TemporaryDirectory(prefix="ovbisect-", ignore_cleanup_errors=True) as folder:
        # Whatever a process that was killed leaves behind goes with this folder.
        environment = dict.fromkeys(("TMPDIR", "TEMP", "TMP"), folder)
        workers = [Worker("ovbisect.suite.entry_worker", Path(folder), math.inf, environment) for _ in tasks[:jobs]]
        threads = [threading.Thread(target=work, args=(worker,), daemon=True) for worker in workers]
        try:
            for thread in threads:
                thread.start()
            for _ in tasks:
                yield finished.get()
        finally:
            stopped.set()
            for worker, thread in zip(workers, threads, strict=True):
                while thread.is_alive():
                    worker.kill()
                    thread.join(0.05)
                worker.close()


def _judge_in(worker: Worker, task: Task) -> Judged:
    try:
        answer = worker.send("judge", task=msgspec.to_builtins(task)).get()
        if isinstance(answer, Unrunnable):
            return task.failed(f"The process that judged this entry {answer.how}: {answer.reason}")
        return Judged.from_json(answer)
    except OvbisectError as error:
        return task.failed(str(error))
    except Exception as error:  # the gate would otherwise wait for ever
        return task.failed(f"ovbisect failed. Please report this: {error!r}")
