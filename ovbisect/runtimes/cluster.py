"""Work on a Dask cluster, whose workers have ovbisect and see the same files at the same paths."""

import contextlib
import time
from collections.abc import Callable
from typing import Any

from ovbisect.errors import InputError, OvbisectError

_SECONDS_TO_CONNECT = 10
_SECONDS_WITHOUT_WORKERS = 300
_POLL_SECONDS = 1.0


class Cluster:
    name = "The cluster"

    def __init__(self, address: str) -> None:
        try:
            import distributed
        except ImportError as error:
            raise InputError("--scheduler needs Dask. Install ovbisect with the extra [cluster].") from error
        try:
            distributed.comm.get_address_host(address)  # the client would retry a malformed address until its timeout
            self._client = distributed.Client(address, timeout=_SECONDS_TO_CONNECT)
        except (OSError, ValueError) as error:
            raise InputError(f"The scheduler at {address} can't be reached: {error}. Check its address.") from error
        self._distributed, self._address = distributed, address

    @property
    def threads(self) -> int:
        """Of all its workers."""
        with contextlib.suppress(OSError):
            if self._client.status == "running":
                return sum(self._client.nthreads().values())
        raise OvbisectError(f"The scheduler at {self._address} is gone. Start it again.")

    def submit(self, function: Callable[[Any], Any], argument: object) -> Any:
        """Returns a future. Dask gives a dead worker's calls to another, and gives up on one that kills."""
        return self._client.submit(function, argument, pure=False)

    def finished(self, futures: list[Any]) -> list[Any]:
        """Waits until there is at least one."""
        distributed, staffed = self._distributed, time.monotonic()
        while True:
            with contextlib.suppress(distributed.TimeoutError, distributed.CancelledError):
                distributed.wait(futures, _POLL_SECONDS, "FIRST_COMPLETED")
            if self.threads:
                staffed = time.monotonic()
            elif time.monotonic() - staffed > _SECONDS_WITHOUT_WORKERS:
                raise OvbisectError(f"The cluster has had no worker for {_SECONDS_WITHOUT_WORKERS} s. Start some.")
            if done := [future for future in futures if future.done()]:
                return done

    def close(self) -> None:
        self._client.close()
