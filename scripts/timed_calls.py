"""Prints the CPU seconds of a compile and of the calls, on one thread. Arguments: the model and how many calls."""

import sys
import time

import numpy as np
import openvino as ov

random, count = np.random.default_rng(0), int(sys.argv[2])
began = time.process_time()
compiled = ov.Core().compile_model(sys.argv[1], "CPU", {"INFERENCE_PRECISION_HINT": "f32", "INFERENCE_NUM_THREADS": 1})
compiling = time.process_time() - began

request, calling = compiled.create_infer_request(), 0.0
for _ in range(count):
    inputs = []
    for port in compiled.inputs:
        # One sample, and any other open dimension is a text of 32 tokens.
        shape = [size.get_length() if size.is_static else 32 if at else 1 for at, size in enumerate(port.partial_shape)]
        most = 2 if port.any_name in ("attention_mask", "token_type_ids") else 255
        inputs.append(random.integers(0, most, shape, np.uint8).astype(port.element_type.to_dtype()))
    began = time.process_time()
    request.infer(inputs, share_inputs=True)
    calling += time.process_time() - began
print(compiling, calling)
