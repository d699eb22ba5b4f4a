"""The yardstick for a model with state: read it, compile it and make the calls of a folder on one request."""

import sys
from pathlib import Path

import numpy as np
import openvino as ov

core = ov.Core()
compiled = core.compile_model(core.read_model(sys.argv[1]), "CPU", {"INFERENCE_PRECISION_HINT": "f32"})
request = compiled.create_infer_request()
for path in sorted(Path(sys.argv[2]).glob("*.npz")):
    request.infer(dict(np.load(path)))
