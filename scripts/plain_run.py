"""The yardstick: read, compile and infer once on OpenVINO and once on onnxruntime, keeping both loaded."""

import sys

import numpy as np
import onnxruntime
import openvino as ov

model, inputs = sys.argv[1], dict(np.load(sys.argv[2]))
core = ov.Core()
compiled = core.compile_model(core.read_model(model), "CPU", {"INFERENCE_PRECISION_HINT": "f32"})
ours = compiled(inputs)
session = onnxruntime.InferenceSession(model, providers=["CPUExecutionProvider"])
theirs = session.run(None, inputs)
