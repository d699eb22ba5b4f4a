import os
from pathlib import Path

import pytest

from ovbisect.hunt.start import hunt_in
from ovbisect.runtimes.pool import open_pool
from ovbisect.subject.options import options_from
from tests.helpers import LACKS_PYTORCH

if LACKS_PYTORCH:
    collect_ignore_glob = ["*.py"]


@pytest.fixture(scope="session")
def judge():
    """A hunt on warm workers, since PyTorch takes seconds to start."""
    with open_pool(120, options_from({}).new_ledger()) as pool:

        def run(model, **options):
            with pytest.MonkeyPatch.context() as patch:  # a module's file may import the reference models
                patch.setenv("PYTHONPATH", str(Path(__file__).parents[2]), prepend=os.pathsep)
                return hunt_in(pool, model, options_from({"device": "CPU", "precision": "f32", **options})).report

        yield run
