import numpy as np

from reference_models.builder import Builder


def gelu():
    b = Builder()
    x = b.op("MatMul", "dense", b.input("x", b.normal(2, 8)), b.normal(8, 8))
    gate = b.op("Add", "shift", b.op("Erf", "erf", b.op("Div", "scale", x, float(np.sqrt(2)))), 1.0)
    return b.model(b.op("Mul", "half", b.op("Mul", "gate", x, gate), 0.5))


def one_heavy_layer():
    """`heavy` has 121 times the work of any other layer."""
    b = Builder()
    x = b.input("x", b.normal(1, 32, 64, 64))
    for name, size in {"before": 1, "heavy": 11, "after": 1}.items():
        x = b.op("Conv", name, x, b.normal(32, 32, size, size, scale=0.05), pads=[size // 2] * 4)
        x = b.op("Relu", f"{name}_relu", x)
    return b.model(x)
