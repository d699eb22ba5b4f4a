"""The runs that a check must make on the device, in plain OpenVINO: a floor under any check's time.

It takes an IR and a folder of calls. Nothing is tapped, stored or compared, and there is no reference.
"""

import sys
from pathlib import Path

import numpy as np
import openvino as ov

core = ov.Core()
model = core.read_model(sys.argv[1])
calls = [dict(np.load(path)) for path in sorted(Path(sys.argv[2]).glob("*.npz"))]


def run(properties: dict[str, str], sequences: list[list[dict[str, np.ndarray]]]) -> None:
    request = core.compile_model(model, "CPU", properties).create_infer_request()
    for sequence in sequences:
        request.reset_state()
        for call in sequence:
            request.infer(call)


for precision in {core.get_property("CPU", "INFERENCE_PRECISION_HINT").get_type_name(), "f32"}:
    hint = {"INFERENCE_PRECISION_HINT": precision}
    run(hint, [calls])  # untouched
    run(hint, [calls])  # in place of the run with taps
    if precision == "f32" and model.get_sinks():  # the proof, without the lossy features
        run({**hint, "DYNAMIC_QUANTIZATION_GROUP_SIZE": "0", "KV_CACHE_PRECISION": "f32"}, [calls])
# Other values and then the first ones again, with the inputs shared and then copied.
run({}, [calls[:3]] * 4)
