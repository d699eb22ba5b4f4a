"""The yardstick against PyTorch: load a Hugging Face classifier and its IR, and run each once."""

import sys

import numpy as np
import openvino as ov
import torch
import transformers

model, inputs = sys.argv[1], dict(np.load(sys.argv[2]))
ours = ov.Core().compile_model(model, "CPU", {"INFERENCE_PRECISION_HINT": "f32"})(inputs)
module = transformers.AutoModelForSequenceClassification.from_pretrained(sys.argv[3])
with torch.no_grad():
    theirs = module(**{name: torch.from_numpy(values) for name, values in inputs.items()})
