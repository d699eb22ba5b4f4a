"""Generated models that are large in one way."""

from pathlib import Path

import numpy as np
import onnx

from reference_models.builder import Builder

IMAGE = (1, 16, 512, 512)


def many_activations(layers: int = 128, image: tuple[int, ...] = IMAGE) -> onnx.ModelProto:
    """Tiny weights, and 16 MiB from each layer."""
    b, channels = Builder(), image[1]
    x = b.input("image", np.zeros(image, np.float32))
    for layer in range(layers):
        # Close to the identity, so that the signal neither dies nor grows.
        mixing = np.eye(channels, dtype=np.float32) + b.normal(channels, channels, scale=0.02)
        x = b.op("Conv", f"conv{layer}", x, mixing[..., None, None], b.normal(channels, scale=0.02))
        x = b.op("Relu", f"relu{layer}", x)
    return b.model(b.op("GlobalAveragePool", "average", x))


def many_weights(path: Path, layers: int = 36, width: int = 4096) -> Path:
    """Over protobuf's limit of 2 GB by default, so the weights are written beside the model, one at a time."""
    b, weights = Builder(), path.with_suffix(".onnx_data")
    x = b.input("x", b.normal(2, width))
    with weights.open("wb") as file:
        for layer in range(layers):
            tensor = onnx.TensorProto(name=f"weight{layer}", data_type=onnx.TensorProto.FLOAT, dims=[width, width])
            tensor.data_location = onnx.TensorProto.EXTERNAL
            for key, value in {"location": weights.name, "offset": file.tell(), "length": 4 * width**2}.items():
                tensor.external_data.add(key=key, value=str(value))
            (b.random.standard_normal((width, width), np.float32) * np.float32(width**-0.5)).tofile(file)
            b.constants.append(tensor)
            x = b.op("Tanh", f"tanh{layer}", b.op("MatMul", f"product{layer}", x, tensor.name))
    path.write_bytes(b.model(x).SerializeToString())
    return path
