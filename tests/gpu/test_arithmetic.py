"""The probes and the self-test, on the real GPU plugin."""

import pytest

from tests.helpers import command

pytestmark = [pytest.mark.gpu, pytest.mark.exhaustive]


def test_the_gpu_rounds_as_known_hardware_does_and_passes_its_self_test():
    result = command("doctor", "--self-test", "-d", "GPU", "--json", "-").json
    assert (result["false_alarms"], result["misses"], result["unsettled"]) == (0, 0, 0)
    measured = {(each["claimed"], each["family"]): each for each in result["devices"][0]["arithmetic"]}
    assert [each for each in measured.values() if each["error"] is not None] == []
    for precision in ("f16", "f32"):
        assert measured[precision, "other ops"]["results"] == precision
        assert measured[precision, "convolutions"]["data"] == precision
