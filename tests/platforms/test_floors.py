"""The oldest releases that pyproject.toml allows. `scripts/test-on floors` runs these there."""

import openvino as ov
import pytest

from ovbisect import InputError
from reference_models import stateful
from tests.helpers import hunt


@pytest.mark.skipif(ov.get_version() >= "2025.1", reason="this OpenVINO lays out a paged cache itself")
def test_a_paged_model_is_refused_and_not_called_a_crash():
    with pytest.raises(InputError, match=r"only on OpenVINO 2025\.1 or later"):
        hunt(stateful.decoder(1), paged=True)
