"""What runs in each process of `--jobs`. Its workers stay warm from task to task."""

import tempfile
from pathlib import Path
from typing import Any

from ovbisect.fuzzing.tasks import perform_json
from ovbisect.runtimes.ledger import Ledger
from ovbisect.runtimes.pool import Pool
from ovbisect.runtimes.workers.serve import Context


class Actions:
    def __init__(self, context: Context) -> None:
        # Its workers end with this process, and the folder with the campaign's. Each task sets its own limits.
        self._pool = Pool(Path(tempfile.mkdtemp(dir=context.folder)), 0, Ledger(0))

    def perform(self, task: dict[str, Any]) -> dict[str, Any]:
        return perform_json(task, self._pool)
