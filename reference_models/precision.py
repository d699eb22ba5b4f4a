"""Small models that are right in f32 and wrong in f16. The known answers are model-labelled."""

from collections.abc import Callable

from reference_models.builder import Builder
from reference_models.faults import Body, Fault

LOSSES: dict[str, Fault] = {}


def _loss(shape: tuple[int, ...], culprit: str) -> Callable[[Body], Body]:
    def register(body: Body) -> Body:
        LOSSES[body.__name__] = Fault(body, shape, ("precision",), (culprit,))
        return body

    return register


@_loss((4, 32), "product")
def overflow_before_a_softmax(b: Builder, x: str) -> str:
    """A product passes 65504 and is scaled back. Softmax makes NaN of the Inf."""
    large = b.op("MatMul", "spread", x, b.normal(32, 32, scale=100))
    product = b.op("Mul", "product", large, b.op("Abs", "magnitude", large))
    back = b.op("MatMul", "back", product, b.normal(32, 32, scale=2e-4))
    return b.op("Softmax", "softmax", b.op("Mul", "temper", back, 4e-3), axis=-1)


@_loss((4, 32), "product")
def overflow_before_a_norm(b: Builder, x: str) -> str:
    """A matrix product passes 65504, and the normalisation that would undo that makes NaN of it."""
    large = b.op("Relu", "gate", b.op("MatMul", "spread", x, b.normal(32, 32, scale=100)))
    product = b.op("MatMul", "product", large, b.normal(32, 32, scale=300))
    centred = b.op("Sub", "centre", product, b.op("ReduceMean", "mean", product, axes=[-1]))
    variance = b.op("ReduceMean", "variance", b.op("Pow", "square", centred, 2.0), axes=[-1])
    return b.op("Div", "norm", centred, b.op("Sqrt", "deviation", b.op("Add", "epsilon", variance, 1e-5)))


@_loss((4, 32), "product")
def underflow(b: Builder, x: str) -> str:
    """A product of small numbers is flushed to zero before it is scaled back."""
    small = b.op("MatMul", "shrink", x, b.normal(32, 32, scale=2e-5))
    product = b.op("Mul", "product", small, b.op("Abs", "magnitude", small))
    back = b.op("Relu", "gate", b.op("MatMul", "back", product, b.normal(32, 32, scale=2e3)))
    return b.op("MatMul", "restore", back, b.normal(32, 32, scale=1e3))


@_loss((4, 32), "shifted")
def cancellation(b: Builder, x: str) -> str:
    """Near 4000, f16 has steps of 2. Every value is in range, and the signal is lost."""
    offset = b.op("Add", "offset", b.op("ReduceMax", "top", x, axes=[-1]), 4000.0)
    shifted = b.op("Add", "shifted", b.op("MatMul", "mix", x, b.normal(32, 32, scale=0.2)), offset)
    return b.op("MatMul", "project", b.op("Sub", "centred", shifted, offset), b.normal(32, 32, scale=0.2))


def long_softmax() -> Fault:
    """Some kernels sum in f16, and stop growing long before a vocabulary's end."""

    def body(b: Builder, x: str) -> str:
        probabilities = b.op("Softmax", "softmax", b.op("MatMul", "logits", x, b.normal(8, 30522, scale=0.05)), axis=-1)
        return b.op("Mul", "gain", b.op("ReduceMax", "confidence", probabilities, axes=[-1]), 3e4)

    return Fault(body, (1, 8), ("precision",), ("softmax",))
