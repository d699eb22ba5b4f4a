"""The yardstick for an IR: read it, compile it and make the calls of a folder on one request.

A third argument is the precision. Without it, the CPU chooses.
"""

import sys
from pathlib import Path

import numpy as np
import openvino as ov

core = ov.Core()
properties = {"INFERENCE_PRECISION_HINT": sys.argv[3]} if sys.argv[3:] else {}
compiled = core.compile_model(core.read_model(sys.argv[1]), "CPU", properties)
request = compiled.create_infer_request()
for path in sorted(Path(sys.argv[2]).glob("*.npz")):
    request.infer(dict(np.load(path)))
