import pytest

from reference_models.faults import FAULTS
from tests.helpers import hunt, needs_fault

NAMES = {
    "scale": "</script><script>window.hit=1</script><img src=x onerror=window.hit=1>",
    "conv": 'a|b \x1b[31m`*_[l](u)]]> & "{{7*7}}" \x07\u202e\n# http://example.invalid :smile:',
}


@pytest.fixture(scope="session")
def hostile(tmp_path_factory):
    """A real finding, on two devices, at nodes whose names are markup in every format."""
    model, inputs = FAULTS["mul_conv_spatial_scale"].build()
    needs_fault(model, inputs)
    for node in model.graph.node:
        node.name = NAMES.get(node.name, node.name)
    model.graph.node[-1].output[0] = model.graph.output[0].name = "<b>out|put</b>"
    return hunt(model, inputs=inputs, device=["CPU", "simulated:f16"], layers=True, out=tmp_path_factory.mktemp("out"))
