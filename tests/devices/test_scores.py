"""A sample of the scoreboard's part `devices`."""

import pytest

from scripts.scoring import devices
from scripts.scoring.score import Setting
from tests.devices.test_npu import needs_npuw

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize(
    "label",
    [
        pytest.param("AUTO:GPU,CPU", marks=pytest.mark.exhaustive),
        pytest.param("NPUW over the CPU", marks=pytest.mark.exhaustive),
        "the new stand-in NPU",
        pytest.param("the old stand-in NPU", marks=pytest.mark.exhaustive),
    ],
)
def test_a_healthy_model_passes_and_a_scale_is_located(gpu_variables, tmp_path, label):
    if "NPUW" in label:
        needs_npuw()
    device = next(each for each in devices.devices_with(gpu_variables) if each.label == label)
    cnn = [path for path in devices.saved_models(tmp_path) if path.stem == "cnn"]
    scores = list(devices.scores(Setting(tmp_path, every=20), device, cnn))
    assert [(each.hits, each.of) for each in scores] == [(1, 1), (1, 1)], scores
