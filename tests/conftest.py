import os

os.environ.update(OPENVINO_TELEMETRY_OPTOUT="1", ORT_DISABLE_TELEMETRY="1")

import pytest
from hypothesis import settings

from reference_models import public

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=100)
settings.load_profile("seeded")


@pytest.fixture(scope="session")
def download():
    def fetch(name):
        try:
            return public.download(name)
        except public.Offline as error:
            pytest.skip(str(error))

    return fetch
