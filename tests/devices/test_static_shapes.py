"""Only a device's own refusal shows that it takes no dynamic model."""

from types import SimpleNamespace

import pytest

from ovbisect.model.probe import Unrunnable
from ovbisect.runtimes.engines.openvino.backend import OpenVino


@pytest.mark.parametrize(("how", "is_static"), [("threw", True), ("died", False), ("hung", False)])
def test_a_worker_that_dies_on_the_trial_has_refused_nothing(how, is_static):
    def refusal(engine, properties, is_dynamic=False):
        return Unrunnable(how=how, stage="compile", reason="no") if is_dynamic else None

    runtime = SimpleNamespace(engine="CPU", properties={})
    assert OpenVino.takes_only_static_shapes(SimpleNamespace(_refusal=refusal), runtime) == is_static
