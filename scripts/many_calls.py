"""A program for the recorder's benchmark: 1,000 calls of a text encoder. Argument: the model."""

import sys

import numpy as np
import openvino as ov

request = ov.Core().compile_model(sys.argv[1], "CPU", {"INFERENCE_PRECISION_HINT": "f32"}).create_infer_request()
for ids in np.random.default_rng(0).integers(0, 30522, (1000, 1, 32)):
    request.infer({"input_ids": ids, "attention_mask": np.ones_like(ids), "token_type_ids": np.zeros_like(ids)})
