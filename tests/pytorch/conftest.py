import importlib.util
import os

import pytest

from ovbisect.hunt.start import hunt_in
from ovbisect.runtimes.pool import open_pool
from ovbisect.subject.options import options_from

if importlib.util.find_spec("torch") is None and not os.environ.get("OVBISECT_TESTS_NEED_PYTORCH"):
    collect_ignore_glob = ["*.py"]


@pytest.fixture(scope="session")
def judge():
    """A hunt on warm workers, since PyTorch takes seconds to start."""
    with open_pool(120, options_from({}).new_ledger()) as pool:

        def run(model, **options):
            return hunt_in(pool, model, options_from({"device": "CPU", "precision": "f32", **options})).report

        yield run
