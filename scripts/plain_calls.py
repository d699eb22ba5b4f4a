"""The yardstick for an IR: read it, compile it and make the calls of a folder on one request.

Further arguments are a device, and its properties as KEY=VALUE. Without them, the CPU runs it as it likes.
"""

import sys
from pathlib import Path

import numpy as np
import openvino as ov

core = ov.Core()
device, *settings = sys.argv[3:] or ["CPU"]
compiled = core.compile_model(core.read_model(sys.argv[1]), device, dict(each.split("=") for each in settings))
request = compiled.create_infer_request()
for path in sorted(Path(sys.argv[2]).glob("*.npz")):
    request.infer(dict(np.load(path)))
