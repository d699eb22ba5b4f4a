import shutil

import pytest

from reference_models.suite import write_suite
from tests.helpers import command


@pytest.fixture(scope="session")
def _recorded_suite(tmp_path_factory):
    path = write_suite(tmp_path_factory.mktemp("suite"), ["matvec_mul_fusion"], with_state=False)
    run = command("gate", path, "--update", "--jobs", 2)
    assert (run.status, run.out.split()[0]) == (0, "UPDATED"), run
    return path


@pytest.fixture
def suite(_recorded_suite, tmp_path):
    """Three healthy models and a faulty one, moved to another folder since their baseline was recorded."""
    return shutil.copytree(_recorded_suite.parent, tmp_path / "suite") / _recorded_suite.name
