"""The check that `polygraphy debug reduce` runs on each cut: exits with 1 if OpenVINO and onnxruntime differ."""

import sys

import numpy as np
import onnxruntime
import openvino as ov

model, tensors = sys.argv[1], np.load(sys.argv[2])
session = onnxruntime.InferenceSession(model, providers=["CPUExecutionProvider"])
inputs = {each.name: tensors[each.name] for each in session.get_inputs()}
ours = ov.Core().compile_model(model, "CPU", {"INFERENCE_PRECISION_HINT": "f32"})(inputs)
pairs = zip(ours.values(), session.run(None, inputs), strict=True)
sys.exit(not all(a.shape == b.shape and np.allclose(a, b, rtol=1e-3, atol=1e-3) for a, b in pairs))
