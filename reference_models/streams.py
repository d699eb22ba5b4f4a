"""A model whose program feeds its state back, as a detector of speech has it."""

import numpy as np
import onnx

from reference_models.builder import Builder

SLOW_DECAY = 0.998
"""bf16 makes 0.996 of it, so the state remembers half as long."""


def detector(decay: float, is_joined: bool = False) -> onnx.ModelProto:
    """Its outputs are a score and the next state. With `is_joined` they are one tensor."""
    b = Builder()
    chunk, state = b.input("chunk", b.normal(1, 16)), b.input("state", np.zeros((1, 32), np.float32))
    heard = b.op("MatMul", "hear", chunk, b.normal(16, 32, scale=0.02))
    carried = b.op("MatMul", "carry", state, decay * np.eye(32, dtype=np.float32))
    following = b.op("Add", "next_state", carried, heard)
    score = b.op("MatMul", "score", following, b.normal(32, 1, scale=0.2))
    return b.model(b.op("Concat", "both", score, following, axis=1)) if is_joined else b.model(score, following)
