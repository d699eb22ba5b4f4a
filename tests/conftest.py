import os
import sys

os.environ.update(OPENVINO_TELEMETRY_OPTOUT="1", ORT_DISABLE_TELEMETRY="1")
# The tests already fill every core, and BLAS's idle threads would spin on them.
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")

import pytest
from hypothesis import settings

from reference_models import public
from scripts import emulator
from tests.platforms.not_on_windows import reason_to_skip

pytest.register_assert_rewrite("tests.hunt.checks", "tests.suite.checks")

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=100)
settings.load_profile("seeded")


@pytest.fixture(scope="session", autouse=sys.platform == "win32")
def _keep_the_cpu_plugin_loaded():
    """Windows unloads it with the last Core. An execution graph that is freed after that crashes the process."""
    import openvino

    core = openvino.Core()
    core.get_versions("CPU")
    return core


def pytest_collection_modifyitems(items):
    for item in items:
        if reason := reason_to_skip(item.nodeid):
            item.add_marker(pytest.mark.skip(reason=reason))


@pytest.fixture(scope="session")
def download():
    def fetch(name):
        try:
            return public.download(name)
        except public.Offline as error:
            pytest.skip(str(error))

    return fetch


@pytest.fixture(autouse=True, scope="session")
def _leave_the_users_cache_alone(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("OVBISECT_CACHE", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture(autouse=True)
def _work_in_a_folder_of_its_own(tmp_path_factory, monkeypatch):
    """A finding writes `ovbisect-out` to the current folder."""
    monkeypatch.chdir(tmp_path_factory.mktemp("cwd"))


@pytest.fixture(scope="session")
def gpu_variables():
    """What a process needs to see a GPU: nothing for a real one, or else the emulator's variables."""
    if emulator.sees_a_gpu({}):
        return {}
    if emulator.SCRIPT.exists() and emulator.sees_a_gpu(variables := emulator.variables()):
        return variables
    stop = pytest.fail if os.environ.get("OVBISECT_TESTS_NEED_A_GPU") else pytest.skip
    return stop(f"OpenVINO finds no GPU. To emulate one, run scripts/emulated-gpu/setup.sh {emulator.SCRIPT.parent}")
